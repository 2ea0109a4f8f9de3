"""What the Responses and Messages APIs share: one sample, written as a list of blocks."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from latentserve.errors import RequestError
from latentserve.protocol import Delta
from latentserve.runtime.chat.bodies import ChatBody, Generation, Json, checked
from latentserve.runtime.chat.events import CallArguments, CallStart, Content, Event, Reasoning
from latentserve.runtime.chat.model import ChatModel, Job, in_terms_of
from latentserve.runtime.chat.parser import AnswerParser
from latentserve.runtime.chat.writer import Usage
from latentserve.runtime.http.delivery import named_event
from latentserve.runtime.http.errors import ApiError

ToolName = Annotated[str, Meta(pattern=r"^[\w.-]+\Z", max_length=256)]
BlockKind = Literal["thinking", "text", "call"]
KIND_OF_EVENT: dict[type, BlockKind] = {Reasoning: "thinking", Content: "text", CallArguments: "call"}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class TranslatedBody(Generation, kw_only=True):
    """It also takes the chat's sampling fields, under their own names."""

    OWN_NAMES: ClassVar[dict[str, str]] = {}  # by the chat's

    n: Literal[1] = 1
    prompt_logprobs: None = None
    chat_template_kwargs: Json = {}

    def chat(self, fields: Json) -> ChatBody:
        """`fields` outrank the shared ones, where they are not None."""
        if self.return_token_ids:
            raise RequestError("only chats and completions give them", field="return_token_ids")
        shared = {name: getattr(self, name) for name in TranslatedBody.__struct_fields__ if name != "stream_options"}
        try:
            return checked(shared | {name: value for name, value in fields.items() if value is not None}, ChatBody)
        except RequestError as error:
            raise self.in_own_terms(error) from None

    def in_own_terms(self, error: RequestError) -> RequestError:
        """Without any index: the chat's lists are not the request's."""
        name = re.sub(r"\[.*", "", error.field or "")
        return error.reworded(field=self.OWN_NAMES.get(name, name))

    def prepare(self, model: ChatModel, chat: ChatBody) -> Job:
        try:
            return model.prepare_chat(chat)
        except RequestError as error:
            raise self.in_own_terms(in_terms_of(chat, error)) from None

    def count(self, model: ChatModel, chat: ChatBody) -> int:
        try:
            return len(model.chat_prompt(chat))
        except RequestError as error:
            raise self.in_own_terms(error) from None


@dataclass
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of a call's tool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # for its ids: a model's own repeat from turn to turn
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A `Writer`. An API gives the events for each change, and `_response` for the answer so far."""

    def __init__(self, job: Job) -> None:
        assert job.answer
        self._parser = AnswerParser(job.answer)
        self._usage = Usage([job])
        self._blocks: list[Block] = []
        self._begun = False
        self._end: Delta | None = None

    def whole(self, deltas: list[Delta]) -> Json:
        for _ in self._read(*deltas):
            pass
        return self._response()

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self._encoded, self._read(*deltas)))

    def last(self, error: ApiError | None) -> bytes:
        return b"".join(map(self._encoded, self._failed(error) if error else self._ended()))

    def _encoded(self, event: Json) -> bytes:
        return named_event(event)

    def _read(self, delta: Delta) -> Iterator[Json]:
        self._usage.add(delta)
        if not self._begun:
            self._begun = True
            yield from self._began()
        reason = delta.finish_reason
        self._parser.token_ends += delta.tag_ends
        for event in self._parser.finish(delta.text, reason == "stop") if reason else self._parser.push(delta.text):
            yield from self._add(event)
        if reason:
            self._end = delta
            if not self._blocks:
                yield from self._open("text")
            last = self._blocks[-1]
            last.is_cut = reason == "length" or (last.kind == "call" and not self._parser.ends_with_calls)
            yield from self._closed(last)

    def _add(self, event: Event) -> Iterator[Json]:
        if isinstance(event, CallStart):
            yield from self._open("call", event.name)
            return
        kind = KIND_OF_EVENT[type(event)]
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(kind)
        self._blocks[-1].pieces.append(event.text)
        yield from self._grew(self._blocks[-1], event.text)

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), name))
        yield from self._opened(self._blocks[-1])

    @abstractmethod
    def _response(self) -> Json: ...

    @abstractmethod
    def _began(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: ApiError) -> Iterator[Json]: ...
