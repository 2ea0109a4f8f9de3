"""What a line of a batch file asks for.

It is a prompt (text or token ids); an object with "prompt" or "messages" and other fields of an HTTP body; or an HTTP
request in OpenAI's batch form.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

import msgspec

from latentserve.async_client import AsyncClient, Messages
from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import Delta
from latentserve.runtime.chat.bodies import BODY_OF_URL, NEUTRAL, Body, ChatBody, CompletionBody, Json

# Results files hold digests of these as `params`, so the list cannot change. All other fields go in `body`.
PARAMS = {
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids", "ignore_eos"),
    *("min_tokens", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("logprobs", "prompt_logprobs", "json_schema", "regex", "grammar"),
}
STREAMING = {"stream", "stream_options"}  # a file gets whole answers
BODY_FIELDS = {
    kind: {*kind.__struct_fields__, *NEUTRAL} - {*Body.__struct_fields__, *STREAMING} for kind in BODY_OF_URL.values()
}
# Data sets have columns of these names too. They are fields only where they have the type that a body has for them.
COLUMNS: dict[str, Any] = {
    "reasoning": dict,
    "thinking": dict,
    "tools": list[dict],
    "functions": list[dict],
    "documents": list[dict],
    "priority": int,
}

NUMBER_TYPES = {
    field.name: field.type
    for field in (*msgspec.structs.fields(ChatBody), *msgspec.structs.fields(CompletionBody))
    if field.type in (int, int | None, float | None)
}


def with_numbers(body: Json) -> Json:
    """Tables write 7 as 7.0 or "7". What is no number is left for the server to refuse."""
    body = body.copy()
    for name in body.keys() & NUMBER_TYPES.keys():
        with contextlib.suppress(msgspec.ValidationError):
            body[name] = msgspec.convert(body[name], NUMBER_TYPES[name], strict=False)
    return body


class HttpRequest(msgspec.Struct):
    url: str
    body: Json
    method: str | None = None
    custom_id: Any = None


class Job(NamedTuple):
    line: int
    prompt: str | list[int] | None
    messages: Messages | None
    params: SamplingParams
    extra: Json  # the line's other fields, such as an id
    body: Json | None = None  # fields for the server to read
    request: HttpRequest | None = None  # of a line in OpenAI's form

    def stream(self, client: AsyncClient, stream: bool = True) -> AsyncGenerator[Delta, None]:
        given = {"messages": self.messages or []} if self.prompt is None else {"prompt": self.prompt}
        return client._deltas(self.params, body=self.body and with_numbers(self.body), stream=stream, **given)


class _Text(msgspec.Struct):
    prompt: str | list[int] | None = None
    messages: Messages | None = None


def read_job(line: int, value: Any, defaults: SamplingParams, typed: Json) -> Job:
    """`defaults` are the sampling flags. A line in OpenAI's form takes only those that were `typed`."""
    fields = value if isinstance(value, dict) else {"prompt": value}
    if fields.get("body") is None or fields.get("prompt") is not None or fields.get("messages") is not None:
        return _plain_job(line, fields, defaults)
    request = msgspec.convert(fields, HttpRequest)
    request.url = "/v1" + request.url.removeprefix("/v1")  # Azure's files leave it out
    if request.url not in BODY_OF_URL or (request.method or "POST").upper() != "POST":
        raise RequestError(f"a batch takes a POST to {' or '.join(BODY_OF_URL)}", field="url")
    request.body = typed | {
        key: each for key, each in request.body.items() if each is not None and key not in STREAMING
    }
    request.body = with_numbers(request.body)
    job = Job(line=line, prompt=None, messages=None, params=defaults, extra={})
    with contextlib.suppress(msgspec.ValidationError, RequestError):  # only `bench` sends the line in this form
        job = _plain_job(line, request.body, defaults)
    extra = {name: each for name, each in fields.items() if name not in HttpRequest.__struct_fields__}
    return job._replace(extra=extra, request=request)


def _plain_job(line: int, fields: Json, defaults: SamplingParams) -> Job:
    if isinstance(prompt := fields.get("prompt"), list) and prompt and isinstance(prompt[0], str | list):
        raise RequestError("give each prompt a line, or give the request in OpenAI's form", field="prompt")
    text = msgspec.convert(fields, _Text)
    if (text.prompt is None) == (text.messages is None):
        raise RequestError('needs one of "prompt" and "messages", or "url" and "body"')
    own: dict[str, Any] = {}
    body: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    known = BODY_FIELDS[ChatBody if text.prompt is None else CompletionBody]
    for name, value in fields.items():
        if name in PARAMS and not (name == "logprobs" and isinstance(value, bool)):  # a chat's is a switch
            own |= {} if value is None else {name: value}
        elif name not in _Text.__struct_fields__:
            (body if name in known and _is_field(name, value) else extra)[name] = value
    params = msgspec.convert(msgspec.structs.asdict(defaults) | own, SamplingParams, strict=False)
    return Job(line=line, prompt=text.prompt, messages=text.messages, params=params, extra=extra, body=body or None)


def _is_field(name: str, value: Any) -> bool:
    try:
        msgspec.convert(value, COLUMNS.get(name, Any), strict=False)
    except msgspec.ValidationError:
        return False
    return value is not None
