"""Every check on a request. What passes here cannot harm the scheduler or a worker."""

import re
from collections.abc import Collection

import msgspec

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import MAX_FRAME_BYTES, VERSION, Generate, Refused, Request

from .text import TextCodec

MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
# No token is this long on average; a longer text is refused without the cost of encoding it.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_REQUEST_VOLUME = 1 << 24  # prompt tokens, times n, times prompt_logprobs

_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)
_decode_request = msgspec.msgpack.Decoder(Request).decode


class _Envelope(msgspec.Struct):
    """What a request has in every version of the protocol."""

    id: int = -1
    version: int = 1


def _check_range(field: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise RequestError(f"{value} is outside the range {low} to {high}", field=field)


def _check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise RequestError(f"token id {token} is outside the vocabulary of {vocab_size}", field=field)


def read_request(frame: bytes) -> Request | Refused:
    """The request in a client's frame, or the reply to a frame that holds none."""
    if len(frame) > MAX_FRAME_BYTES:
        refusal = RequestError(
            f"it is larger than the {MAX_FRAME_BYTES >> 20} MiB that it may have", "too_large", field="frame"
        )
    else:
        try:
            if (request := _decode_request(frame)).version == VERSION:
                return request
            refusal = _other_version(request.version)
        except _UNREADABLE as error:
            refusal = _unreadable(error)
    try:
        envelope = msgspec.msgpack.decode(frame, type=_Envelope)
    except _UNREADABLE:
        return Refused.of(-1, refusal)
    return Refused.of(envelope.id, refusal if envelope.version == VERSION else _other_version(envelope.version))


def _other_version(version: int) -> RequestError:
    return RequestError(
        f"the client speaks protocol {version} and this server {VERSION}; update the older", field="version"
    )


def check_samples(n: int, max_queue: int) -> None:
    _check_range("n", n, 1, MAX_SAMPLES)
    if n > max_queue:
        raise RequestError(f"{n} is more than the server's --max-queue of {max_queue}", "too_large", field="n")


def check_volume(params: SamplingParams, prompt_tokens: int) -> None:
    if (volume := prompt_tokens * params.n * (params.prompt_logprobs or 1)) > MAX_REQUEST_VOLUME:
        raise RequestError(
            f"prompt tokens x n x prompt_logprobs is {volume}, and may be {MAX_REQUEST_VOLUME} at most",
            "too_large",
            field="prompt_logprobs" if params.prompt_logprobs else "n",
        )


def _unreadable(error: Exception) -> RequestError:
    """msgspec's complaint, led by the field's name as every other refusal is."""
    named = re.search(r"unknown field `(.{1,80}?)`|`\$\.(?:params\.)?(\w+)", str(error))
    if not named:
        return RequestError(f"malformed request: {str(error)[:500]}")
    return RequestError(str(error)[:500], field=named[1] or named[2])


def prompt_ids(request: Generate, codec: TextCodec, vocab_size: int, max_model_len: int) -> list[int]:
    field, given = ("prompt", request.prompt) if request.messages is None else ("messages", request.messages)
    if request.prompt is not None and request.messages is not None:
        raise RequestError("give a prompt or messages, not both", field="prompt")
    if not given:
        raise RequestError("is empty", field=field)
    if not isinstance(request.prompt, list) and len(str(given)) > MAX_CHARACTERS_PER_TOKEN * max(max_model_len, 1024):
        raise RequestError(f"is far longer than the context of {max_model_len} tokens", "too_large", field=field)
    if request.messages is not None:
        for index, message in enumerate(request.messages):
            has_body = isinstance(message.get("content"), str) or message.get("tool_calls")
            if not isinstance(message.get("role"), str) or not has_body:
                raise RequestError(f"number {index} needs a `role` and a `content`, both strings", field="messages")
        ids = codec.encode_chat(request.messages)
    else:
        ids = codec.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt or []
    if not ids:
        raise RequestError("has no tokens", field=field)
    if len(ids) > max_model_len:
        raise RequestError(
            f"its {len(ids)} tokens are more than the context of {max_model_len}", "too_large", field=field
        )
    _check_ids(field, ids, vocab_size)
    return ids


def resolved_params(params: SamplingParams, codec: TextCodec, vocab_size: int, room: int) -> SamplingParams:
    """`params` with max_tokens set, stop as a list, the EOS among the stop tokens, and no grammar: masks stand for it.

    `room` is what the prompt leaves of the context.
    """
    if params.max_tokens is None and not room:
        raise RequestError("it fills the context and leaves no room for an answer", field="prompt")
    max_tokens = room if params.max_tokens is None else params.max_tokens
    if max_tokens > room:
        raise RequestError(
            f"{max_tokens} is more than the {room} that the prompt leaves of the context", field="max_tokens"
        )
    most_logprobs = min(MAX_TOP_LOGPROBS, vocab_size)
    for field, low, high in (
        ("max_tokens", 0, room),
        ("min_tokens", 0, max_tokens),
        ("temperature", 0, 1000),
        ("top_p", 0, 1),
        ("top_k", -1, 2**31 - 1),
        ("min_p", 0, 1),
        ("seed", -(2**63), 2**64 - 1),
        ("frequency_penalty", -2, 2),
        ("presence_penalty", -2, 2),
        ("repetition_penalty", 0.01, 100),
        ("logprobs", 0, most_logprobs),
        ("prompt_logprobs", 0, most_logprobs),
    ):
        _check_range(field, getattr(params, field), low, high)
    if params.top_p == 0:
        raise RequestError("must be above 0", field="top_p")
    _check_ids("logit_bias", params.logit_bias or (), vocab_size)
    for bias in (params.logit_bias or {}).values():
        _check_range("logit_bias", bias, -100, 100)

    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"give at most {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters", field="stop")
    if stops and not codec.has_tokenizer:
        raise RequestError("this model has no tokenizer; use stop_token_ids", field="stop")
    stop_ids = set(params.stop_token_ids or ())
    _check_ids("stop_token_ids", stop_ids, vocab_size)
    if not params.ignore_eos:
        stop_ids |= {token for token in codec.eos_ids if 0 <= token < vocab_size}
    if params.min_tokens and len(stop_ids) == vocab_size:
        raise RequestError("every token is a stop token", field="min_tokens")
    resolved = {"max_tokens": max_tokens, "stop": stops, "stop_token_ids": sorted(stop_ids)}
    return msgspec.structs.replace(params, **resolved, json_schema=None, regex=None, grammar=None)
