"""A generation's response, whole or as server-sent events. The client's leaving aborts it."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from latentserve.errors import EngineError, RequestError
from latentserve.protocol import Delta

from .backend import Backend, off_loop
from .bodies import Generation, StreamOptions
from .errors import ApiError
from .feed import Feed, Job, Origin

Json = dict[str, Any]
BYTES_PER_LOGPROB = 16  # writing one costs about as much as tokenising these
LINE_ENDS = {end.encode(): b"\\u%04x" % ord(end) for end in "\x85\u2028\u2029"}  # to some clients, though not to JSON
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the events
]


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _event(content: Json) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():
        for raw, escaped in LINE_ENDS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


class Choice(Protocol):
    """Writes one sample as an entry of `choices`."""

    def chunk(self, delta: Delta) -> Json: ...

    def whole(self, delta: Delta) -> Json: ...


class Kind(NamedTuple):
    id_prefix: str
    whole: str  # the `object` of a response, and
    chunk: str  # of an event


class _Usage:
    def __init__(self, jobs: list[Job]) -> None:
        self._prompt = sum(len(job.prompt) for job in jobs)
        self._samples = jobs[0].params.n
        self._cached = self._generated = 0

    def add(self, delta: Delta) -> None:
        self._generated += len(delta.token_ids)
        if delta.index % self._samples == 0:  # a prompt counts once, whatever n is
            self._cached += delta.cached_tokens

    def as_json(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


class AnswerPlan(NamedTuple):
    """What a route makes of its body."""

    kind: Kind
    jobs: list[Job]
    choices: Sequence[Choice]  # n for each job
    aliases: dict[str, str]  # the request's names for the engine's fields, where they differ


class Answer(Response):
    def __init__(self, backend: Backend, body: Generation, plan: AnswerPlan, origin: Origin) -> None:
        self._backend = backend
        self._body = body
        self._plan = plan
        self._origin = origin
        self._usage = _Usage(plan.jobs)
        self._head = {
            "id": f"{plan.kind.id_prefix}-{uuid.uuid4().hex}",
            "object": plan.kind.chunk if body.stream else plan.kind.whole,
            "created": int(time.time()),
            "model": backend.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read: only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._backend.generate(self._plan.jobs, self._origin, self._body.stream)) as feed:
            try:
                deltas = await feed.take()  # even a stream's status waits, so that a refusal is an HTTP error
            except RequestError as error:
                field = error.field and self._plan.aliases.get(error.field, error.field)
                raise RequestError(error.reason, error.code, field=field) from None
            if self._body.stream:
                return await self._stream(deltas, feed, send)
        scored = sum(len(delta.logprobs or ()) + len(delta.prompt_logprobs or ()) for delta in deltas)
        response = await off_loop(scored * BYTES_PER_LOGPROB, self._whole, deltas)
        await response(scope, receive, send)

    def _entry(self, delta: Delta) -> Json:
        self._usage.add(delta)
        choice = self._plan.choices[delta.index]
        entry = choice.chunk(delta) if self._body.stream else choice.whole(delta)
        if self._body.return_token_ids:
            entry["token_ids"] = delta.token_ids
        return entry

    def _whole(self, deltas: list[Delta]) -> Response:
        choices = [self._entry(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return json_response(self._head | {"choices": choices, "usage": self._usage.as_json()})

    async def _stream(self, deltas: list[Delta], feed: Feed, send: Send) -> None:
        options = self._body.stream_options or StreamOptions()
        chunk = self._head | ({"usage": None} if options.include_usage else {})  # each event's, in turn
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            while deltas:
                events = []
                for delta in deltas:
                    chunk["choices"] = [self._entry(delta)]
                    if options.continuous_usage_stats:
                        chunk["usage"] = self._usage.as_json()
                    events.append(_event(chunk))
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
                deltas = await feed.take()
            last = _event(chunk | {"choices": [], "usage": self._usage.as_json()}) if options.include_usage else b""
        except (RequestError, EngineError) as error:
            last = _event(ApiError.of(error).body)
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
