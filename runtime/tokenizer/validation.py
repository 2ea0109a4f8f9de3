"""Every check on a request. What passes here cannot harm the scheduler or a worker."""

import re
from collections.abc import Collection

import msgspec

from latentserve.errors import ContextLengthError, RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import MAX_FRAME_BYTES, VERSION, Generate, Refused, Request

from .text import TextCodec

MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_KEY_LENGTH = 1024  # of a salt or a caller
MIN_ID_LIMIT = 1 << 16  # a list of ids may be this long, whatever the vocabulary
MAX_SPELLED_TOKENS = 4096
MAX_SAMPLE_IDS = 1 << 22
MAX_REPEATED_BYTES = 32 << 20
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


def _check_strings(field: str, strings: list[str], most: int, longest: int) -> None:
    if len(strings) > most or not all(0 < len(each) <= longest for each in strings):
        raise RequestError(f"give at most {most} strings of 1 to {longest} characters", field=field)


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else params.stop or []


def check_params(params: SamplingParams, vocab_size: int, max_queue: int, prompts: int = 1) -> None:
    """All that can be said without the prompt. `prompts` is how many of them will be sent with these parameters."""
    most_logprobs = min(MAX_TOP_LOGPROBS, vocab_size)
    for field, low, high in (
        ("n", 1, MAX_SAMPLES),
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
        ("priority", -(2**63), 2**63 - 1),
        ("truncate_prompt_tokens", -1, 2**31 - 1),
        ("thinking_token_budget", 0, 2**31 - 1),
    ):
        _check_range(field, getattr(params, field), low, high)
    for field in ("top_p", "truncate_prompt_tokens"):
        if getattr(params, field) == 0:
            raise RequestError("must be above 0", field=field)
    if (samples := params.n * prompts) > max_queue:
        reason = f"{samples} samples are more than the server's --max-queue of {max_queue}"
        raise RequestError(reason, "too_large", field="n" if params.n > max_queue else "prompt")
    if params.cache_salt is not None and not 0 < len(params.cache_salt) <= MAX_KEY_LENGTH:
        raise RequestError(f"give 1 to {MAX_KEY_LENGTH} characters", field="cache_salt")
    _check_strings("stop", stop_strings(params), MAX_STOPS, MAX_STOP_LENGTH)
    _check_strings("bad_words", params.bad_words or [], MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
    if params.allowed_token_ids is not None and not params.allowed_token_ids:
        raise RequestError("is empty", field="allowed_token_ids")
    for field in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        ids = getattr(params, field) or ()
        if len(ids) > max(vocab_size, MIN_ID_LIMIT):
            raise RequestError(f"has more ids than the vocabulary of {vocab_size}", "too_large", field=field)
        _check_ids(field, ids, vocab_size)
    for bias in (params.logit_bias or {}).values():
        _check_range("logit_bias", bias, -100, 100)
    # A worker reads these for each sample that it admits, and every prompt is sent with all of the parameters.
    for field in ("logit_bias", "stop_token_ids"):
        if (ids := len(getattr(params, field) or ()) * samples) > MAX_SAMPLE_IDS:
            reason = f"its ids x samples are {ids}, and may be {MAX_SAMPLE_IDS} at most"
            raise RequestError(reason, "too_large", field=field)
    if prompts > 1 and (size := len(msgspec.msgpack.encode(params)) * prompts) > MAX_REPEATED_BYTES:
        reason = f"prompts x bytes of parameters is {size}, and may be {MAX_REPEATED_BYTES} at most"
        raise RequestError(reason, "too_large", field="prompt")


def check_token_list(ids: list[int], vocab_size: int) -> None:
    if len(ids) > MAX_SPELLED_TOKENS:
        raise RequestError(f"give at most {MAX_SPELLED_TOKENS}", "too_large", field="token_ids")
    _check_ids("token_ids", ids, vocab_size)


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
        raise ContextLengthError.of(max_model_len, "the prompt is far longer", field)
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
        raise ContextLengthError.of(max_model_len, f"the prompt has {len(ids)}", field)
    _check_ids(field, ids, vocab_size)
    return ids


def answer_room(context: int, prompt_tokens: int, max_tokens: int | None) -> int:
    """The most tokens that the answer may have."""
    room = context - prompt_tokens
    if room < 0:
        raise ContextLengthError.of(context, f"the prompt has {prompt_tokens}", "prompt")
    if max_tokens is None and not room:
        raise ContextLengthError.of(context, "the prompt fills it and leaves no room for an answer", "prompt")
    if max_tokens is not None and max_tokens > room:
        excess = f"{max_tokens} is more than the {room} that the prompt's {prompt_tokens} leave of it"
        raise ContextLengthError.of(context, excess, "max_tokens")
    _check_range("max_tokens", max_tokens, 0, room)
    return room if max_tokens is None else max_tokens


def resolved_params(
    params: SamplingParams, codec: TextCodec, vocab_size: int, context: int, prompt_tokens: int
) -> SamplingParams:
    """`params` with max_tokens set, stop as a list, the EOS among the stop tokens, and no grammar."""
    max_tokens = answer_room(context, prompt_tokens, params.max_tokens)
    _check_range("min_tokens", params.min_tokens, 0, max_tokens)
    stops = stop_strings(params)
    if stops and not codec.has_tokenizer:
        raise RequestError("this model has no tokenizer; use stop_token_ids", field="stop")
    stop_ids = set(params.stop_token_ids or ())
    if not params.ignore_eos:
        stop_ids |= {token for token in codec.eos_ids if 0 <= token < vocab_size}
    if params.min_tokens and len(stop_ids) == vocab_size:
        raise RequestError("every token is a stop token", field="min_tokens")
    resolved = {"max_tokens": max_tokens, "stop": stops, "stop_token_ids": sorted(stop_ids)}
    return msgspec.structs.replace(params, **resolved, json_schema=None, regex=None, grammar=None)
