"""Messages as any server or framework writes them, brought into one form."""

import json
import unicodedata
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from latentserve.errors import RequestError

from .bodies import Json, checked
from .markers import Tags

ROLES = {"system", "developer", "user", "assistant", "tool", "function"}
SAME_ROLE = {"developer": "system", "function": "tool"}
MEDIA_KEYS = ("audio", "images")
TEXT_PARTS = {"text", "input_text", "output_text"}


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(msgspec.Struct):
    function: _Function | None = None
    id: str | int | None = None
    type: Literal["function"] | None = None
    name: str | None = None  # the SDK's `Output` has this and the next in place of `function`
    arguments: str | Json | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None  # in any form but text, only a template may know it
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None  # OpenAI's older form of one call
    tool_call_id: str | int | None = None
    prefix: Any = None  # DeepSeek's word for "continue this message", and
    partial: Any = None  # Moonshot's


class _Messages(msgspec.Struct):
    messages: list[_Message]


@dataclass(eq=False)
class Call:
    id: str
    name: str
    arguments: str  # JSON, unless it was cut short


@dataclass(kw_only=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of a tool's result, and
    answers: Call | None = None  # the call that has it
    is_prefix: bool = False
    others: Json = field(default_factory=dict)  # keys that only a template may know, such as `name`


def read_history(messages: list[Json], any_role: bool) -> list[Turn]:
    """The results of a turn's calls come in the order of the calls: many templates show no ids."""
    if not messages:
        raise RequestError("is empty", field="messages")
    turns = []
    for at, message in enumerate(checked({"messages": messages}, _Messages).messages):
        if message.role not in ROLES:
            if not any_role:
                raise RequestError(f"{message.role!r:.50} is no role", field=f"messages[{at}].role")
            plain = unicodedata.normalize("NFKC", message.role[:50]).strip().removesuffix(".").lower()
            message.role = plain if plain in ROLES else message.role
        turns.append(_turn(message, messages[at], f"messages[{at}]"))
    for at, turn in enumerate(turns):
        if turn.calls:
            end = next((each for each in range(at + 1, len(turns)) if turns[each].role != "tool"), len(turns))
            turns[at + 1 : end] = _paired(turn.calls, turns[at + 1 : end])
    return turns


def take_inline_thinking(turn: Turn, tags: Tags) -> None:
    """A server without a reasoning parser leaves the thinking in the content."""
    if turn.role == "assistant" and not turn.reasoning and turn.content.lstrip().startswith(tags.open):
        turn.reasoning, _, content = turn.content.lstrip().removeprefix(tags.open).partition(tags.close)
        turn.reasoning = turn.reasoning.strip()
        turn.content = content.lstrip()


def _turn(message: _Message, given: Json, path: str) -> Turn:
    role = SAME_ROLE.get(message.role, message.role)
    if message.content is None and role not in ("assistant", "tool"):
        raise RequestError("is required", field=f"{path}.content")
    content, thought = _texts(message, path)
    calls = message.tool_calls or ([_ToolCall(message.function_call)] if message.function_call else [])
    if media := next((key for key in MEDIA_KEYS if given.get(key)), None):
        raise RequestError("this server serves models as text", field=f"{path}.{media}")
    if calls and role != "assistant":
        raise RequestError("only the assistant makes calls", field=f"{path}.tool_calls")
    others = {key: value for key, value in given.items() if key not in _Message.__struct_fields__ and value is not None}
    if isinstance(message.reasoning, str):
        thought = message.reasoning or thought
    elif message.reasoning is not None:
        others["reasoning"] = message.reasoning
    flags = {key: value for key in ("prefix", "partial") if (value := _flag(getattr(message, key)))}
    return Turn(
        role=role,
        content=content or message.refusal or "",
        reasoning=message.reasoning_content or thought,
        calls=[_call(call, f"{path}.tool_calls") for call in calls],
        call_id=None if message.tool_call_id is None else str(message.tool_call_id),
        is_prefix=any(value is True for value in flags.values()),
        others=others | flags,
    )


def _flag(value: Any) -> Any:
    """A boolean, also from a number or a word. Anything else is a client's own use of the key, and stays as it is."""
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        return value


def _texts(message: _Message, path: str) -> tuple[str, str]:
    """The content, and the thinking that stands among its parts."""
    if not isinstance(message.content, list):
        return message.content or "", ""
    texts = []
    thoughts = []
    for part in message.content:
        if part.type in TEXT_PARTS and part.text is not None:
            texts.append(part.text)
        elif part.type == "refusal" and part.refusal is not None:
            texts.append(part.refusal)
        elif part.type == "thinking" and part.thinking is not None and message.role == "assistant":
            thoughts.append(part.thinking)
        else:
            reason = f"this server serves models as text, and takes no part of type {part.type!r:.50}"
            raise RequestError("a part lacks its text" if part.type in TEXT_PARTS else reason, field=f"{path}.content")
    return "\n".join(texts), "\n".join(thoughts)


def _call(given: _ToolCall, path: str) -> Call:
    function = given.function or given
    if function.name is None:
        raise RequestError("each needs a `function` with a name", field=path)
    call_id = "" if given.id is None else str(given.id)
    if isinstance(function.arguments, str) and function.arguments.strip():
        return Call(call_id, function.name, function.arguments)
    arguments = function.arguments if isinstance(function.arguments, dict) else {}
    return Call(call_id, function.name, json.dumps(arguments, ensure_ascii=False))


def _paired(calls: list[Call], results: list[Turn]) -> list[Turn]:
    """A result whose id names no call answers the first that no other result names."""
    by_id = defaultdict[str | None, deque[Call]](deque)
    for call in calls:
        by_id[call.id].append(call)
    for result in results:
        result.answers = by_id[result.call_id].popleft() if by_id[result.call_id] else None
    named = {result.answers for result in results}
    unnamed = (call for call in calls if call not in named)
    for result in results:
        result.answers = result.answers or next(unnamed, None)
    place: dict[Call | None, int] = {call: at for at, call in enumerate(calls)}
    return sorted(results, key=lambda result: place.get(result.answers, len(calls)))
