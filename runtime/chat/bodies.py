"""What requests may hold. A field that is not named here is refused, and null is the same as absent."""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from latentserve.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]

MAX_TOOLS = 2048
MAX_MESSAGES = 16384

# No answer depends on these.
HINTS = {
    *("metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("request_id", "rid", "session_id", "stream_interval", "guided_decoding_backend"),
}
# Features that we lack, or that a route lacks, each with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    # OpenAI's
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "context_management": [[]],
    # Anthropic's
    "mcp_servers": [[]],
    # vLLM's
    "use_beam_search": [False],
    "length_penalty": [1],
    "echo": [False],
    "add_special_tokens": [False],
    "continue_final_message": [False],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "spaces_between_special_tokens": [True],
    "truncation_side": ["left"],
    "watermarking": [False],
    "logprob_token_ids": [[]],
    "return_tokens_as_token_ids": [False],
    "return_token_offsets": [False],
    "return_prompt_text": [False],
    "return_weight_versions": [False],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "vllm_xargs": [{}],
    # SGLang's
    "no_stop_trim": [False],
    "stop_regex": [[]],
    "separate_reasoning": [True],
    "stream_reasoning": [True],
    "return_hidden_states": [False],
    "return_routed_experts": [False],
    "return_cached_tokens_details": [False],
    "return_prompt_token_ids": [False],
    "return_meta_info": [False],
    "custom_params": [{}],
}


class _Closed(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Body(_Closed, kw_only=True):
    model: str | None = None
    user: Any = None  # this and its successor tell apart the callers at one address
    safety_identifier: Any = None


class StreamOptions(_Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None  # the usage so far, in every chunk
    include_obfuscation: bool | None = None  # a hint


class AnyText(_Closed, tag="text"):
    pass


class AnyObject(_Closed, tag="json_object"):
    pass


class NamedSchema(_Closed):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # otherwise a keyword that cannot be enforced is passed over


class GivenSchema(_Closed, tag="json_schema"):
    json_schema: NamedSchema


class StructuredOutputs(_Closed):
    json: Json | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None  # JSON is on one line either way
    disable_additional_properties: bool | None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class Generation(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    # Structured output, in OpenAI's form, vLLM's two and SGLang's. One at most, with the last three fields below.
    response_format: AnyText | AnyObject | GivenSchema | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    ebnf: str | None = None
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
    prompt_logprobs: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None  # -1: no limit
    json_schema: Json | str | None = None
    regex: str | None = None
    grammar: str | None = None


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Function(_Closed, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]+\Z", max_length=256)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(msgspec.Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(_Closed):
    """The switch of DeepSeek's and Anthropic's APIs."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None  # a hint


class ReasoningOptions(_Closed):
    effort: Effort | None = None
    enabled: bool | None = None
    summary: str | None = None  # a hint


class ChatBody(Generation, kw_only=True):
    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]  # history.py reads them
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: Thinking | None = None
    include_reasoning: bool = True
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.thinking:
            return self.thinking.type != "disabled"
        if self.effort:
            return self.effort != "none"
        return self.reasoning.enabled if self.reasoning else None


class TokenizeBody(ChatBody, kw_only=True):
    """A prompt, or a chat's whole body."""

    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


BODY_OF_URL: dict[str, type[ChatBody] | type[CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


def convert(given: Json, kind: type[T], ignored: Collection[str] = ()) -> T:
    """A body from its decoded JSON. `ignored` is what --ignore-fields names."""
    own = getattr(kind, "__struct_fields__", ())
    hints = HINTS.difference(own)
    fields = {name: _whole(value) for name, value in given.items() if value is not None and name not in hints}
    for path in ignored:
        fields = _without(fields, *path.split("."))
    for name in (fields.keys() & NEUTRAL.keys()).difference(own):
        if fields.pop(name) not in NEUTRAL[name]:
            raise RequestError(f"only {msgspec.json.encode(NEUTRAL[name][0]).decode()} is supported", field=name)
    return checked(fields, kind)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 20.0 is a count too."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _without(fields: Any, name: str, *inner: str) -> Any:
    """A copy that lacks the field at this path. A list on the way stands for each of its items."""
    if not isinstance(fields, dict) or name not in fields:
        return fields
    if not inner:
        return {key: value for key, value in fields.items() if key != name}
    value = fields[name]
    kept = [_without(each, *inner) for each in value] if isinstance(value, list) else _without(value, *inner)
    return fields | {name: kept}


def checked(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _refusal(str(error)) from None


def _refusal(complaint: str) -> RequestError:
    """msgspec gives the field only within its text."""
    reason, _, path = complaint.partition(" - at `$.")
    path = path.removesuffix("`")
    if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", reason, re.DOTALL):
        unknown = "is not supported; the server's --ignore-fields can let it pass"
        path = f"{path}.{named[2]}" if path else named[2]
        reason = "is required" if named[1] == "missing required" else unknown
    elif reason.startswith("Expected `null`"):
        reason = "is not supported"
    elif path.endswith(".type") and (tag := re.fullmatch(r"Invalid (?:enum )?value (.*)", reason, re.DOTALL)):
        reason = f"{tag[1]:.100} is not supported"
    return RequestError(reason[:200], field=path[:100] or "body")
