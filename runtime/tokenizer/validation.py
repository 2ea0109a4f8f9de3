"""Every check on a request. What passes here cannot harm the scheduler or a worker."""

import contextlib
import struct
from collections.abc import Collection

import msgspec
import numpy as np

from latentserve.errors import ContextLengthError, RequestError
from latentserve.params import SamplingParams
from latentserve.runtime.messages import packed_ids
from latentserve.runtime.settings import RoutingShape

from .text import TextCodec

MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_KEY_LENGTH = 1024  # of a salt or a caller
MIN_ID_LIMIT = 1 << 16  # a list of ids may be this long, whatever the vocabulary
MAX_SAMPLE_IDS = 1 << 22
MAX_REPEATED_BYTES = 32 << 20
# No token is this long on average; a longer text is refused without the cost of encoding it.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_REQUEST_VOLUME = 1 << 24  # prompt tokens, times n, times prompt_logprobs
MAX_ROUTED_BYTES = 1 << 30  # of a prompt, times n: one step may bring them all


def _check_range(field: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        raise RequestError(f"{value} is outside the range {low} to {high}", field=field)


def _outside_vocabulary(field: str, ids: Collection[int], vocab_size: int) -> RequestError:
    token = min(ids) if min(ids) < 0 else max(ids)
    return RequestError(f"token id {token} is outside the vocabulary of {vocab_size}", field=field)


def check_caller(caller: str) -> None:
    if len(caller) > MAX_KEY_LENGTH:
        raise RequestError(f"give at most {MAX_KEY_LENGTH} characters", field="caller")


def check_samples(n: int, max_queue: int, prompts: int = 1) -> None:
    _check_range("n", n, 1, MAX_SAMPLES)
    if n * prompts > max_queue:
        reason = f"{n * prompts} samples are more than the server's --max-queue of {max_queue}"
        raise RequestError(reason, "too_large", field="n" if n > max_queue else "prompt")


def _check_strings(field: str, strings: list[str], most: int, longest: int) -> None:
    if len(strings) > most or not all(0 < len(each) <= longest for each in strings):
        raise RequestError(f"give at most {most} strings of 1 to {longest} characters", field=field)


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else params.stop or []


def check_params(params: SamplingParams, vocab_size: int, max_queue: int, prompts: int = 1) -> None:
    """All that can be said without the prompt. `prompts` is how many of them will be sent with these parameters."""
    check_samples(params.n, max_queue, prompts)
    most_logprobs = min(MAX_TOP_LOGPROBS, vocab_size)
    for field, low, high in (
        ("max_tokens", 0, 2**64 - 1),
        ("min_tokens", 0, 2**31 - 1),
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
        if ids and (min(ids) < 0 or max(ids) >= vocab_size):
            raise _outside_vocabulary(field, ids, vocab_size)
    for bias in (params.logit_bias or {}).values():
        _check_range("logit_bias", bias, -100, 100)
    # A worker reads these for each sample that it admits, and every prompt is sent with all of the parameters.
    for field in ("logit_bias", "stop_token_ids"):
        if (ids := len(getattr(params, field) or ()) * params.n * prompts) > MAX_SAMPLE_IDS:
            reason = f"its ids x samples are {ids}, and may be {MAX_SAMPLE_IDS} at most"
            raise RequestError(reason, "too_large", field=field)
    if prompts > 1 and (size := len(msgspec.msgpack.encode(params)) * prompts) > MAX_REPEATED_BYTES:
        reason = f"prompts x bytes of parameters is {size}, and may be {MAX_REPEATED_BYTES} at most"
        raise RequestError(reason, "too_large", field="prompt")


def check_volume(params: SamplingParams, prompt_tokens: int) -> None:
    if (volume := prompt_tokens * params.n * (params.prompt_logprobs or 1)) > MAX_REQUEST_VOLUME:
        raise RequestError(
            f"prompt tokens x n x prompt_logprobs is {volume}, and may be {MAX_REQUEST_VOLUME} at most",
            "too_large",
            field="prompt_logprobs" if params.prompt_logprobs else "n",
        )


def check_routed_experts(routing: RoutingShape | None, prompt_tokens: int) -> None:
    """`prompt_tokens` are those of all samples."""
    if not routing:
        raise RequestError("needs an engine with --return-routed-experts", field="routed_experts")
    if (size := prompt_tokens * routing.token_bytes) > MAX_ROUTED_BYTES:
        reason = f"those of the prompt x n take {size} bytes, and may take {MAX_ROUTED_BYTES} at most"
        raise RequestError(reason, "too_large", field="routed_experts")


def kept_tokens(tokens: int, params: SamplingParams, context: int) -> int:
    kept = params.truncate_prompt_tokens or tokens
    if kept < 0:
        kept = max(1, context - (1 if params.max_tokens is None else params.max_tokens))
    return min(kept, tokens)


def truncated(ids: list[int], params: SamplingParams, context: int) -> list[int]:
    kept = kept_tokens(len(ids), params, context)
    return ids if kept == len(ids) else ids[-kept:]


def short_enough(text: str, codec: TextCodec, context: int, field: str, truncates: bool = False) -> str:
    """Spares the cost of encoding what cannot fit."""
    longest = MAX_CHARACTERS_PER_TOKEN * max(context, 1024)
    if truncates:
        return codec.tail(text[-longest:])
    if len(text) > longest:
        raise ContextLengthError.of(context, "the prompt is far longer", field)
    return text


def prompt_ids(prompt: str | list[int] | None, params: SamplingParams, codec: TextCodec, context: int) -> list[int]:
    if not prompt:
        raise RequestError("is empty", field="prompt")
    if isinstance(prompt, str):
        prompt = codec.encode(short_enough(prompt, codec, context, "prompt", bool(params.truncate_prompt_tokens)))
    return truncated(prompt, params, context)


def packed_prompt(ids: list[int], field: str, vocab_size: int, context: int) -> bytes:
    if not ids:
        raise RequestError("has no tokens", field=field)
    if len(ids) > context:
        raise ContextLengthError.of(context, f"the prompt has {len(ids)}", field)
    with contextlib.suppress(struct.error):  # an id that int32 cannot hold
        packed = packed_ids(ids)
        if np.frombuffer(packed, np.uint32).max() < vocab_size:  # a negative id is then a large one
            return packed
    raise _outside_vocabulary(field, ids, vocab_size)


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
    return room if max_tokens is None else max_tokens


def resolved_params(
    params: SamplingParams, codec: TextCodec, vocab_size: int, context: int, prompt_tokens: int
) -> SamplingParams:
    """`params` with max_tokens set, and no grammar: masks stand for it."""
    max_tokens = answer_room(context, prompt_tokens, params.max_tokens)
    _check_range("min_tokens", params.min_tokens, 0, max_tokens)
    if not codec.has_tokenizer and (params.stop or params.bad_words):
        field, instead = ("stop", "stop_token_ids") if params.stop else ("bad_words", "logit_bias")
        raise RequestError(f"this model has no tokenizer; use {instead}", field=field)
    stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else codec.eos_ids)}
    if params.min_tokens and len(stop_ids) >= vocab_size and stop_ids.issuperset(range(vocab_size)):
        raise RequestError("every token is a stop token", field="min_tokens")
    return msgspec.structs.replace(params, max_tokens=max_tokens, json_schema=None, regex=None, grammar=None)
