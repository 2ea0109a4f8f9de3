"""What requests may hold. A field that is not named here is refused, and null is the same as absent."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from latentserve.errors import RequestError

T = TypeVar("T")

# These only label a request, and no answer depends on them.
LABELS = {"metadata", "prompt_cache_key"}
# Features that we lack, each with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "use_beam_search": [False],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "continue_final_message": [False],
}


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    user: Any = None  # this and its successor tell apart the callers at one address
    safety_identifier: Any = None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # the usage so far, in every chunk
    include_obfuscation: bool | None = None


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    pass


class AnyText(_Format, tag="text"):
    pass


class AnyObject(_Format, tag="json_object"):
    pass


class NamedSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is enforced


class GivenSchema(_Format, tag="json_schema"):
    json_schema: NamedSchema


class Generation(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    response_format: AnyText | AnyObject | GivenSchema | None = None
    # From here on, the fields of SamplingParams. The engine checks their ranges.
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    regex: str | None = None

    def __post_init__(self) -> None:
        if self.stream_options and self.stream_options.include_obfuscation:
            raise RequestError("only false is supported", field="stream_options.include_obfuscation")


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str = ""
    type: Literal["function"] = "function"


class ChatMessage(msgspec.Struct):
    """Other keys pass: clients send our answers back with keys of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]+\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class ChatBody(Generation, kw_only=True):
    messages: list[ChatMessage]
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] = []
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def parse(content: bytes, kind: type[T]) -> T:
    try:
        given = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object in UTF-8: {error}") from None
    fields = {name: value for name, value in given.items() if value is not None and name not in LABELS}
    for name in fields.keys() & NEUTRAL.keys():
        if fields.pop(name) not in NEUTRAL[name]:
            raise RequestError(f"only {msgspec.json.encode(NEUTRAL[name][0]).decode()} is supported", field=name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _refusal(str(error)) from None


def _refusal(complaint: str) -> RequestError:
    """msgspec gives the field only within its text."""
    reason, _, path = complaint.partition(" - at `$.")
    path = path.removesuffix("`")
    if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", reason, re.DOTALL):
        path = f"{path}.{named[2]}" if path else named[2]
        reason = "is required" if named[1] == "missing required" else "is not supported"
    return RequestError(reason[:200], field=path[:100] or "body")
