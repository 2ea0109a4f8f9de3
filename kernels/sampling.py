"""Sampling with every setting, without a sort and without the host.

The sample is the token with the highest score plus Gumbel noise. The noise is a hash of (seed,
position, token), so ranks agree without talking and a resumed request goes on as it would have.
Top-k, top-p and min-p each keep the tokens above some score. A winner outside that set rules out all
tokens at or below its own score, and the best of the rest is tried: exact, and mostly one round.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch


class FloatParams(NamedTuple):
    """A row of `SamplingState.float_params`."""

    temperature: float  # 0: greedy
    top_p: float
    log_min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float


class IntParams(NamedTuple):
    """A row of `SamplingState.int_params`."""

    top_k: int  # 0: all
    seed_low: int
    seed_high: int
    first_stop_position: int  # stop tokens are banned before it
    flags: int  # ADJUSTED, MASKED, RESCORED and FILTERED
    truncated: int  # whether any of top-k, top-p and min-p applies


def _column(fields: tuple[str, ...], name: str) -> constexpr:
    return tl.constexpr(fields.index(name))


FLOAT_FIELDS = tl.constexpr(len(FloatParams._fields))
TEMPERATURE = _column(FloatParams._fields, "temperature")
TOP_P = _column(FloatParams._fields, "top_p")
LOG_MIN_P = _column(FloatParams._fields, "log_min_p")
FREQUENCY_PENALTY = _column(FloatParams._fields, "frequency_penalty")
PRESENCE_PENALTY = _column(FloatParams._fields, "presence_penalty")
REPETITION_PENALTY = _column(FloatParams._fields, "repetition_penalty")

INT_FIELDS = tl.constexpr(len(IntParams._fields))
TOP_K = _column(IntParams._fields, "top_k")
SEED_LOW = _column(IntParams._fields, "seed_low")
SEED_HIGH = _column(IntParams._fields, "seed_high")
FIRST_STOP_POSITION = _column(IntParams._fields, "first_stop_position")
FLAGS = _column(IntParams._fields, "flags")
TRUNCATED = _column(IntParams._fields, "truncated")

ADJUSTED = tl.constexpr(1)  # a row's flag: its token counts and bias apply
MASKED = tl.constexpr(2)  # a row's flag: its mask applies
RESCORED = tl.constexpr(4)  # a row's flag: its logprobs are of the scores, which also replace its logits
FILTERED = tl.constexpr(8)  # a row's flag, with RESCORED: of only those tokens that could be drawn

# An entry of `token_counts` is these two bits plus GENERATED times the number of times that the token was generated.
IN_PROMPT = tl.constexpr(1)
STOPS = tl.constexpr(2)
GENERATED = tl.constexpr(4)

# Columns of a sample, all int32: the logprob is stored as its bits. Kernels can read only the constexpr forms.
TOKEN, LOGPROB, KEPT = _SAMPLE_COLUMNS = range(3)
TOKEN_COLUMN, LOGPROB_COLUMN, KEPT_COLUMN = map(tl.constexpr, _SAMPLE_COLUMNS)
SAMPLE_FIELDS = tl.constexpr(len(_SAMPLE_COLUMNS))

# Columns of the fp32 report that each block of the vocabulary leaves for `_pick_token`. SUM_EXP is relative to
# MAX_LOGIT. BEST_SCORE includes the noise. The last two do not, and are set only if a row needs them.
MAX_LOGIT, SUM_EXP, BEST_SCORE, BEST_TOKEN, MAX_SCORE, MIN_SCORE = _REPORT_COLUMNS = [*map(tl.constexpr, range(6))]
REPORT_FIELDS = tl.constexpr(len(_REPORT_COLUMNS))

BLOCK = 4096


@dataclass(frozen=True)
class SamplingState:
    float_params: Tensor  # [rows, FloatParams] fp32
    int_params: Tensor  # [rows, IntParams] int32
    token_counts: Tensor  # [rows, vocab] int32
    bias: Tensor  # [rows, vocab] fp32
    next_ids: Tensor | None = None  # [rows, queries] the last sample, which is in `token_counts`, and the drafts
    masks: Tensor | None = None  # [rows, vocab / 32] int32: a bit for each token, lowest first; at least one is set


def _mix_torch(x: Tensor) -> Tensor:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * multiplier & 0xFFFFFFFF
    return x ^ (x >> 16)


def _noise_torch(seed_low: int, seed_high: int, position: int, token: Tensor) -> Tensor:
    low, high, at = (token.new_tensor(value & 0xFFFFFFFF) for value in (seed_low, seed_high, position))
    inner = _mix_torch(low ^ _mix_torch(at))
    outer = _mix_torch(high ^ _mix_torch(inner ^ 0x5BD1E995))  # unrelated to `inner`, or one token would cancel it
    bits = _mix_torch(_mix_torch(token ^ inner) ^ outer)
    return -torch.log(-torch.log1p(-((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)))


def sample_torch(
    logits: Tensor, rows: Tensor, positions: Tensor, state: SamplingState, out: Tensor, num_decodes: int = 0
) -> None:
    """Fill out[:, TOKEN] and out[:, LOGPROB] from fp32 logits [samples, vocab].

    The first `num_decodes` rows have a sample for each query, and sample j counts j drafts as generated.
    """
    ids = torch.arange(logits.shape[1], device=rows.device)
    for index, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        floats = FloatParams(*state.float_params[row].tolist())
        ints = IntParams(*state.int_params[row].tolist())
        scores = logits[index].nan_to_num(-1e30)
        if ints.flags & ADJUSTED.value:
            token_counts = state.token_counts[row]
            count = token_counts // GENERATED.value
            if (next_ids := state.next_ids) is not None and index < num_decodes * next_ids.shape[1]:
                count += next_ids[row, 1 : 1 + index % next_ids.shape[1]].bincount(minlength=len(count))
            seen = (count > 0) | (token_counts & IN_PROMPT.value > 0)
            repetition = floats.repetition_penalty
            scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
            scores = scores - floats.frequency_penalty * count - floats.presence_penalty * (count > 0)
            scores = scores + state.bias[row]
            if position < ints.first_stop_position:
                scores = scores.masked_fill(token_counts & STOPS.value > 0, -math.inf)
        if state.masks is not None and ints.flags & MASKED.value:
            scores = scores.masked_fill((state.masks[row, ids // 32] >> ids % 32) & 1 == 0, -math.inf)
        if floats.temperature:
            scores = drawable = scores / floats.temperature
            if ints.truncated:
                ranked = scores.sort(descending=True).values
                ranked = ranked[ranked >= ranked[ints.top_k - 1]]
                mass = ranked.double().softmax(0)
                nucleus = ranked[: int((mass.cumsum(0) < floats.top_p).sum()) + 1] if floats.top_p < 1 else ranked
                is_out = (scores < nucleus[-1]) | (scores < ranked[0] + floats.log_min_p)
                drawable = scores.masked_fill(is_out, -math.inf)
            token = (drawable + _noise_torch(ints.seed_low, ints.seed_high, position, ids)).argmax()
        else:
            token = scores.argmax()
            drawable = scores.masked_fill(ids != token, -math.inf)
        if ints.flags & RESCORED.value and logits[index].log_softmax(0)[token].isfinite():
            logits[index] = drawable if ints.flags & FILTERED.value else scores
        out[index, TOKEN] = token
        out[index, LOGPROB] = logits[index].log_softmax(0)[token].view(torch.int32)


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(int_params: Pointer, position: Value, token: Value) -> Value:
    low = tl.load(int_params + SEED_LOW).to(tl.uint32)
    high = tl.load(int_params + SEED_HIGH).to(tl.uint32)
    inner = _mix(low ^ _mix(position.to(tl.uint32)))
    outer = _mix(high ^ _mix(inner ^ 0x5BD1E995))
    bits = _mix(_mix(token.to(tl.uint32) ^ inner) ^ outer)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round: the smallest u pick the rarest tokens.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit(do_not_specialize=["num_decodes"])
def _score_block(
    logits: Pointer, rows: Pointer, positions: Pointer, float_params: Pointer, int_params: Pointer,
    token_counts: Pointer, bias: Pointer, next_ids: Pointer, masks: Pointer, scores: Pointer, reports: Pointer,
    num_decodes: Value,
    QUERIES: constexpr, VOCAB: constexpr, BLOCKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCAB
    await_inputs(PDL)
    row = tl.load(rows + sample).to(tl.int64)
    position = tl.load(positions + sample)
    float_params += row * FLOAT_FIELDS
    int_params += row * INT_FIELDS
    logit = tl.load(logits + sample * VOCAB + token, inside, -float("inf"))
    reports += (sample * BLOCKS + block) * REPORT_FIELDS
    max_logit = tl.max(logit)
    tl.store(reports + MAX_LOGIT, max_logit)
    tl.store(reports + SUM_EXP, tl.sum(tl.exp(logit - max_logit)))

    score = tl.where(logit > -1e30, tl.minimum(logit, 1e30), -1e30)  # NaN must not trap the search
    flags = tl.load(int_params + FLAGS)
    if (flags & ADJUSTED) != 0:
        entry = tl.load(token_counts + row * VOCAB + token, inside, 0)
        count = entry // GENERATED
        repetition = tl.load(float_params + REPETITION_PENALTY)
        for query in tl.static_range(1, QUERIES):
            before = (sample // QUERIES < num_decodes) & (query <= sample % QUERIES)
            count += (token == tl.load(next_ids + row * QUERIES + query, before, -1)).to(tl.int32)
        seen = (count > 0) | ((entry & IN_PROMPT) != 0)
        score = tl.where(seen, tl.where(score > 0, score / repetition, score * repetition), score)
        score -= tl.load(float_params + FREQUENCY_PENALTY) * count + tl.where(
            count > 0, tl.load(float_params + PRESENCE_PENALTY), 0.0
        )
        score += tl.load(bias + row * VOCAB + token, inside, 0.0)
        score = tl.where(
            ((entry & STOPS) != 0) & (position < tl.load(int_params + FIRST_STOP_POSITION)), -float("inf"), score
        )
    if masks is not None:  # noqa: SIM102 (this one is decided at compile time)
        if (flags & MASKED) != 0:
            word = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, inside, 0)
            score = tl.where(((word >> (token % 32)) & 1) != 0, score, -float("inf"))
    score = tl.where(inside, score, -float("inf"))
    temperature = tl.load(float_params + TEMPERATURE)
    if temperature > 0:
        score /= temperature
        if (tl.load(int_params + TRUNCATED) | (flags & RESCORED)) != 0:
            tl.store(scores + sample * VOCAB + token, score, inside)
            tl.store(reports + MAX_SCORE, tl.max(score))
            tl.store(reports + MIN_SCORE, tl.min(tl.where(score > -float("inf"), score, float("inf"))))
        score += _noise(int_params, position, token)
    elif (flags & RESCORED) != 0:
        tl.store(scores + sample * VOCAB + token, score, inside)
    best, index = tl.max(score, 0, return_indices=True)
    tl.store(reports + BEST_SCORE, best)
    tl.store(reports + BEST_TOKEN, tl.minimum(block * BLOCK + index, VOCAB - 1).to(tl.float32))


@triton.jit
def _kth_score(scores: Pointer, k: Value, low: Value, high: Value, VOCAB: constexpr, BLOCK: constexpr) -> Value:
    """The k-th highest score, by bisection between bounds that snap to actual scores."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle < high) & (middle > low), middle, low)
        above = tl.zeros([BLOCK], tl.int32)
        least_above = tl.full([BLOCK], float("inf"), tl.float32)
        most_below = tl.full([BLOCK], -float("inf"), tl.float32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(scores + token, token < VOCAB, -float("inf"))
            above += (score > middle).to(tl.int32)
            least_above = tl.where(score > middle, tl.minimum(least_above, score), least_above)
            most_below = tl.where(score > middle, most_below, tl.maximum(most_below, score))
        count = tl.sum(above)
        low = tl.where(count >= k, tl.min(least_above), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(most_below)))
    return low


@triton.jit
def _outside_nucleus(
    scores: Pointer, mine: Value, kth: Value, top: Value, top_p: Value, VOCAB: constexpr, BLOCK: constexpr
) -> Value:
    """Whether the tokens that outscore `mine` already hold top_p of the top-k's mass."""
    ahead = tl.zeros([BLOCK], tl.float32)
    kept = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < VOCAB, -float("inf"))
        mass = tl.exp(score - top)
        ahead += tl.where(score > mine, mass, 0.0)
        kept += tl.where(score >= kth, mass, 0.0)
    return (mine < top) & (tl.sum(ahead) >= top_p * tl.sum(kept))


@triton.jit
def _nucleus_floor(scores: Pointer, kth: Value, top: Value, top_p: Value, VOCAB: constexpr, BLOCK: constexpr) -> Value:
    """The lowest score of the nucleus, by bisection as in `_kth_score`."""
    low = kth
    high = top
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle < high) & (middle > low), middle, low)
        ahead = 0.0
        kept = 0.0
        least_above = high
        most_below = low
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(scores + token, token < VOCAB, -float("inf"))
            mass = tl.exp(score - top)
            ahead += tl.sum(tl.where(score > middle, mass, 0.0))
            kept += tl.sum(tl.where(score >= kth, mass, 0.0))
            least_above = tl.minimum(least_above, tl.min(tl.where(score > middle, score, high)))
            most_below = tl.maximum(most_below, tl.max(tl.where(score > middle, low, score)))
        low = tl.where(ahead >= top_p * kept, least_above, low)
        high = tl.where(ahead >= top_p * kept, high, most_below)
    return low


@triton.jit
def _rescore(
    logits: Pointer, scores: Pointer, drawn: Value, floor: Value, top: Value, VOCAB: constexpr, BLOCK: constexpr
) -> Value:
    """Replace the logits by the scores from `floor` up, and that of the `drawn` token.

    Returns their logsumexp, less `top`.
    """
    total = tl.zeros([BLOCK], tl.float32)
    tl.debug_barrier()  # all threads have read their logit
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < VOCAB, -float("inf"))
        score = tl.where((score >= floor) | (token == drawn), score, -float("inf"))
        total += tl.exp(score - top)
        tl.store(logits + token, score, token < VOCAB)
    return tl.log(tl.sum(total))


@triton.jit
def _best_above(
    scores: Pointer,
    beaten: Value,
    floor: Value,
    int_params: Pointer,
    position: Value,
    VOCAB: constexpr,
    BLOCK: constexpr,
) -> Value:
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    winner = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < VOCAB, -float("inf"))
        noisy = tl.where(
            (score > beaten) & (score >= floor), score + _noise(int_params, position, token), -float("inf")
        )
        winner = tl.where(noisy > best, token, winner)
        best = tl.maximum(best, noisy)
    return tl.min(tl.where(best == tl.max(best), winner, VOCAB - 1))


@triton.jit
def _pick_token(
    logits: Pointer, rows: Pointer, positions: Pointer, float_params: Pointer, int_params: Pointer, scores: Pointer,
    reports: Pointer, out: Pointer,
    VOCAB: constexpr, BLOCKS: constexpr, BLOCK_B: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, BLOCK_B)
    await_inputs(PDL)
    row = tl.load(rows + sample)
    position = tl.load(positions + sample)
    float_params += row * FLOAT_FIELDS
    int_params += row * INT_FIELDS
    scores += sample * VOCAB
    reports += (sample * BLOCKS + block) * REPORT_FIELDS
    exists = block < BLOCKS
    block_maxes = tl.load(reports + MAX_LOGIT, exists, -float("inf"))
    bests = tl.load(reports + BEST_SCORE, exists, -float("inf"))
    max_logit = tl.max(block_maxes)
    logsumexp = max_logit + tl.log(tl.sum(tl.load(reports + SUM_EXP, exists, 0.0) * tl.exp(block_maxes - max_logit)))
    winners = tl.load(reports + BEST_TOKEN, exists, 0.0).to(tl.int32)
    token = tl.min(tl.where(exists & (bests == tl.max(bests)), winners, VOCAB - 1))

    flags = tl.load(int_params + FLAGS)
    temperature = tl.load(float_params + TEMPERATURE)
    least_drawable = tl.where(temperature > 0, -float("inf"), float("inf"))  # a score
    if (temperature > 0) & (tl.load(int_params + TRUNCATED) != 0):
        top = tl.max(tl.load(reports + MAX_SCORE, exists, -float("inf")))
        kth = tl.min(tl.load(reports + MIN_SCORE, exists, float("inf")))
        top_k = tl.load(int_params + TOP_K)
        top_p = tl.load(float_params + TOP_P)
        if top_k > 0:
            kth = _kth_score(scores, top_k, kth, top, VOCAB, BLOCK)
        floor = tl.maximum(kth, top + tl.load(float_params + LOG_MIN_P))
        mine = tl.load(scores + token)
        unsettled = mine < top
        while unsettled:
            rejected = mine < floor
            if (mine >= floor) & (top_p < 1):
                rejected = _outside_nucleus(scores, mine, kth, top, top_p, VOCAB, BLOCK)
            beaten = mine
            if rejected:
                token = _best_above(scores, beaten, floor, int_params, position, VOCAB, BLOCK)
                mine = tl.load(scores + token)
            unsettled = (mine > beaten) & (mine < top)
        least_drawable = floor
        if ((flags & FILTERED) != 0) & (top_p < 1):
            least_drawable = tl.maximum(floor, _nucleus_floor(scores, kth, top, top_p, VOCAB, BLOCK))

    logprob = tl.load(logits + sample * VOCAB + token) - logsumexp
    if ((flags & RESCORED) != 0) & (logprob > -float("inf")):  # NaN stays, and fails the request
        best = tl.load(scores + token)
        if temperature > 0:
            best = tl.max(tl.load(reports + MAX_SCORE, exists, -float("inf")))
        least = tl.where((flags & FILTERED) != 0, least_drawable, -float("inf"))
        spread = _rescore(logits + sample * VOCAB, scores, token, least, best, VOCAB, BLOCK)
        logprob = tl.load(scores + token) - best - spread
    tl.store(out + sample * SAMPLE_FIELDS + TOKEN_COLUMN, token)
    tl.store(out + sample * SAMPLE_FIELDS + LOGPROB_COLUMN, logprob.to(tl.int32, bitcast=True))


def sample_triton(
    logits: Tensor, rows: Tensor, positions: Tensor, state: SamplingState, out: Tensor, num_decodes: int = 0
) -> None:
    samples, vocab = logits.shape
    block = min(BLOCK, block_for(vocab))
    blocks = ceil_div(vocab, block)
    scores = torch.empty_like(logits)
    reports = logits.new_empty(samples, blocks, REPORT_FIELDS.value)
    shared = (logits, rows, positions, state.float_params, state.int_params)
    next_ids = state.next_ids
    launch(
        _score_block, (samples, blocks), *shared, state.token_counts, state.bias, next_ids, state.masks,
        scores, reports, num_decodes, QUERIES=1 if next_ids is None else next_ids.shape[1],
        VOCAB=vocab, BLOCKS=blocks, BLOCK=block, num_warps=8,
    )  # fmt: skip
    launch(
        _pick_token, (samples,), *shared, scores, reports, out,
        VOCAB=vocab, BLOCKS=blocks, BLOCK_B=block_for(blocks), BLOCK=2 * block, num_warps=16,
    )  # fmt: skip


sample = by_device(sample_triton, sample_torch)
