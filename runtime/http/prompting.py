"""From OpenAI's messages and tools to a prompt, through templates that differ in what they expect."""

import itertools
import json
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.markers import (
    CALL_FORMATS,
    DEEPSEEK,
    DEEPSEEK_FENCED,
    THINKING,
    CallFormat,
    Spelling,
    Tags,
)
from latentserve.runtime.tokenizer.text import TextCodec

from .answer import Json
from .bodies import ChatBody, ChatMessage, FunctionCall, TokenizeBody, Tool, ToolCall

OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}  # these have fields of their own
NO_TOOLS = "this model's chat template does not show tools; serve it with --chat-template"
PROBE = ChatMessage("assistant", tool_calls=[ToolCall(FunctionCall("probe", '{"probe_key": 1}'), "functions.probe:0")])


class CallStyle(NamedTuple):
    """How a template wants an earlier turn with tool calls."""

    decoded: bool  # arguments as a dict, and not as JSON text
    alone: bool  # in a turn of their own, whose content is None


def _text(message: ChatMessage, field: str) -> str | None:
    if not isinstance(message.content, list):
        return message.content
    for part in message.content:
        if part.type != "text" or part.text is None:
            raise RequestError(f"only parts of text are supported, not {part.type!r:.50}", field=f"{field}.content")
    return "\n".join(part.text or "" for part in message.content)


def _arguments(given: str | Json, decoded: bool, field: str) -> str | Json:
    if not isinstance(given, str):
        return given if decoded else json.dumps(given, ensure_ascii=False)
    try:
        return msgspec.json.decode(given or "{}", type=dict) if decoded else given
    except (msgspec.DecodeError, RecursionError):
        raise RequestError(
            "this model's template needs arguments that are a JSON object", field=f"{field}.tool_calls"
        ) from None


def _for_template(message: ChatMessage, field: str, style: CallStyle | None) -> list[Json]:
    text = _text(message, field)
    if text is None and message.role != "assistant":
        raise RequestError("is required", field=f"{field}.content")
    turn: Json = {"role": "system" if message.role == "developer" else message.role, "content": text or ""}
    turn |= {key: value for key in ("name", "reasoning_content", "tool_call_id") if (value := getattr(message, key))}
    if message.tool_calls:
        if style is None:
            raise RequestError("this model's chat template does not show tool calls", field=f"{field}.tool_calls")
        calls = msgspec.to_builtins(message.tool_calls)
        for call in calls:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"], style.decoded, field)
        if style.alone:
            return [*([turn] if text else []), turn | {"content": None, "tool_calls": calls}]
        turn["tool_calls"] = calls
    return [turn]


class Prompter:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec

    @cached_property
    def thinking(self) -> Tags | None:
        return next((tags for tags in THINKING if self._knows(tags.close)), None)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The template has the first word: a vocabulary may be another model's."""
        tests = itertools.product((self._codec.template_has, self._codec.has_token), CALL_FORMATS)
        return next((each for has, each in tests if has(each.call.open)), None)

    def spelling(self, form: CallFormat) -> Spelling:
        return DEEPSEEK_FENCED if form is DEEPSEEK and self._codec.template_has("```json") else form.spelling

    def encode(self, body: ChatBody | TokenizeBody, tools: list[Tool]) -> list[int]:
        if not body.messages:
            raise RequestError("is empty", field="messages")
        if not self._codec.has_tokenizer:
            return self._codec.encode_chat([])  # refuses, with the reason
        style = self._call_style if any(message.tool_calls for message in body.messages) else None
        messages = [
            turn for at, each in enumerate(body.messages) for turn in _for_template(each, f"messages[{at}]", style)
        ]
        variables: dict[str, Any] = {"add_generation_prompt": body.add_generation_prompt}
        known = self._codec.template_variables
        for name, value in body.chat_template_kwargs.items():
            if name not in known - OWN_VARIABLES:
                others = ", ".join(sorted(known - OWN_VARIABLES)) or "none"
                raise RequestError(
                    f"the template does not read {name!r:.50}; it reads: {others}", field="chat_template_kwargs"
                )
            variables[name] = value
        if tools and "tools" in known:
            variables["tools"] = msgspec.to_builtins(tools)
        elif tools and self.call_format is DEEPSEEK:
            messages = self._with_tools_described(messages, tools)
        elif tools:
            raise RequestError(NO_TOOLS, field="tools")
        return self._codec.encode_chat(messages, variables)

    def opens_thinking(self, prompt: list[int]) -> bool:
        """Whether the template has begun the model's thinking for it."""
        return self.thinking is not None and self._codec.decode(prompt[-32:]).rstrip().endswith(self.thinking.open)

    def _knows(self, marker: str) -> bool:
        return self._codec.template_has(marker) or self._codec.has_token(marker)

    def _shown_call(self, style: CallStyle) -> str:
        messages = [{"role": "user", "content": "?"}, *_for_template(PROBE, "probe", style)]
        try:
            return self._codec.render_chat(messages)
        except RequestError:
            return ""

    @cached_property
    def _call_style(self) -> CallStyle | None:
        """The first in which the template shows a call's arguments, and does not escape them a second time."""
        for style in itertools.starmap(CallStyle, itertools.product((False, True), repeat=2)):
            shown = self._shown_call(style)
            if "probe_key" in shown and 'probe_key\\"' not in shown:
                return style
        return None

    def _with_tools_described(self, messages: list[Json], tools: list[Tool]) -> list[Json]:
        """DeepSeek's templates leave it to the system prompt to list the tools and to show a call."""
        shown = self._shown_call(self._call_style) if self._call_style else ""
        if DEEPSEEK.section is None or DEEPSEEK.section.open not in shown:
            raise RequestError(NO_TOOLS, field="tools")
        example = shown[shown.index(DEEPSEEK.section.open) :].partition(DEEPSEEK.section.close)
        call = "".join(example[:2]).replace('{"probe_key": 1}', "ARGUMENTS").replace("probe", "NAME")
        parts = ["## Tools\nThese tools can be called:"]
        for function in (tool.function for tool in tools):
            schema = json.dumps(function.parameters or {}, ensure_ascii=False)
            parts.append(f"### {function.name}\nDescription: {function.description or ''}\n\nParameters: {schema}")
        parts.append(
            f"Write a call in exactly this form:\n{call}\n\nNAME is a tool's name, and ARGUMENTS a JSON object "
            "that fits its parameters. Several calls stand one after another between the two outer markers."
        )
        if messages[0]["role"] == "system":
            return [messages[0] | {"content": "\n\n".join([messages[0]["content"], *parts])}, *messages[1:]]
        return [{"role": "system", "content": "\n\n".join(parts)}, *messages]
