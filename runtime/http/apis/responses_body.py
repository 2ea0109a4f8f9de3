"""A request to OpenAI's Responses API, as a chat. Keys of an item that are not named here are hints."""

import json
from collections.abc import Collection
from typing import Any, ClassVar, Literal

from msgspec import Struct

from latentserve.errors import RequestError
from latentserve.runtime.chat.bodies import AnyObject, AnyText, ChatBody, Effort, Json, NamedSchema, checked

from .responses_tools import SEARCH, Offer, Tool, full_name, offers_of
from .translation import ToolName, TranslatedBody

STATELESS = "this server stores nothing; send the whole conversation as `input`, with `store: false`"


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.refusal is None:
            raise ValueError(f"only parts with text are supported, not this {self.type!r:.50}")


def _text(content: str | list[Part] | None) -> str:
    return (
        "\n".join(part.text or part.refusal or "" for part in content) if isinstance(content, list) else content or ""
    )


class Message(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class Thought(Struct, tag="reasoning"):
    content: list[Part] | None = None
    summary: list[Part] | None = None


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class SearchCall(Struct, tag="tool_search_call"):
    arguments: Json
    call_id: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    output: str | list[Part]
    call_id: str | None = None


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class SearchOutput(Struct, tag="tool_search_output"):
    tools: list[Tool]
    call_id: str | None = None


class MoreTools(Struct, tag="additional_tools"):
    tools: list[Tool]


Call = FunctionCall | CustomCall | SearchCall
Item = Message | Thought | Call | FunctionOutput | CustomOutput | SearchOutput | MoreTools


class _Typed(Struct):
    """The body keeps these as they came: it gives its tools back, and a message may lack its `type`."""

    input: list[Item]
    tools: list[Tool]


class GivenSchema(NamedSchema, tag="json_schema"):
    pass


class TextOptions(Struct, forbid_unknown_fields=True):
    format: AnyText | AnyObject | GivenSchema | None = None
    verbosity: str | None = None  # a hint


class ReasoningOptions(Struct):
    effort: Effort | None = None


class NamedChoice(Struct):
    name: ToolName
    namespace: str | None = None


class FunctionChoice(NamedChoice, tag="function"):
    pass


class CustomChoice(NamedChoice, tag="custom"):
    pass


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice | CustomChoice]


class ResponsesBody(TranslatedBody, kw_only=True):
    OWN_NAMES: ClassVar = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

    input: str | list[Json] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | CustomChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    metadata: Json | None = None
    # Refused, unless they ask for nothing.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    top_logprobs: int = 0
    include: list[str] = []
    # Hints.
    truncation: Literal["auto", "disabled"] | None = None
    stream_options: Any = None
    max_tool_calls: Any = None  # of built-in tools
    client_metadata: Any = None

    def as_chat(self, ignored: Collection[str]) -> tuple[ChatBody, dict[str, Offer]]:
        """With its tools, by the names that the model sees."""
        self._check()
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for at, item in enumerate(given):
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                raise RequestError(STATELESS, field=f"input[{at}]")
        typed = checked({"input": [{"type": "message"} | item for item in given], "tools": self.tools}, _Typed)
        later = [tool for item in typed.input if isinstance(item, SearchOutput | MoreTools) for tool in item.tools]
        offers = offers_of([*typed.tools, *later], ignored)
        choice: Any = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = {full_name(each.name, each.namespace) for each in choice.tools}
            offers = {name: offer for name, offer in offers.items() if name in allowed}
            choice = choice.mode
        elif isinstance(choice, NamedChoice):
            choice = {"type": "function", "function": {"name": full_name(choice.name, choice.namespace)}}
        form: Any = self.text and self.text.format
        if isinstance(form, GivenSchema):
            form = {"type": "json_schema", "json_schema": {"schema": form.schema, "strict": form.strict}}
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {
            "messages": system + _turns(typed.input),
            "tools": [offer.as_function(name) for name, offer in offers.items()],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": form,
        }
        return self.chat(fields), offers

    def _check(self) -> None:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise RequestError(STATELESS, field=name)
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            field = "top_logprobs" if self.top_logprobs else "include"
            raise RequestError("only chats and completions give logprobs", field=field)


def _call(item: Call) -> Json:
    if isinstance(item, SearchCall):
        return {"id": item.call_id, "function": {"name": SEARCH, "arguments": item.arguments}}
    arguments = item.arguments if isinstance(item, FunctionCall) else {"input": item.input}
    return {"id": item.call_id, "function": {"name": full_name(item.name, item.namespace), "arguments": arguments}}


def _turns(items: list[Item]) -> list[Json]:
    """The assistant's items that follow one another are one turn."""
    turns: list[Json] = []

    def assistant() -> Json:
        if not turns or turns[-1]["role"] != "assistant":
            turns.append({"role": "assistant", "content": [], "tool_calls": []})
        return turns[-1]

    for item in items:
        match item:
            case Thought() if text := _text(item.content or item.summary):
                assistant()["content"].append({"type": "thinking", "thinking": text})
            case Message(role="assistant"):
                assistant()["content"].append({"type": "text", "text": _text(item.content)})
            case Message():
                turns.append({"role": item.role, "content": _text(item.content)})
            case FunctionCall() | CustomCall() | SearchCall():
                assistant()["tool_calls"].append(_call(item))
            case FunctionOutput():
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            case SearchOutput():
                found = json.dumps({"tools": list(offers_of(item.tools, ["web_search"]))}, ensure_ascii=False)
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": found})
    return turns
