"""Each token's best `top_k` keys by the indexer's scores, as a list of cache slots.

Such lists are a block table with a row for each token and pages of one slot, so `paged_attention` reads them as they
are. Of equal scores the earlier wins.

On the GPU one program selects for a token, exactly, and reads its scores twice. It deals them to 2 * top_k *lanes*.
The median of the lanes' maxima is a bound that top_k scores reach, and only about 1.5 times as many do, however long
the context. That *shortlist* fits in registers, where bisection finds the last rank to keep.

For a few tokens that leaves the GPU idle. So a long context's keys are first dealt to several *shares*, whose programs
each list somewhat more than their part of top_k. The token's program takes that shortlist if it provably holds the
best, and else makes its own. A list's order follows from the token's scores, and from whether it has shares.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch, start_next
from .indexer import IndexQueries, index_scores
from .paged_attention import PagedQueries, plan_splits

SCORE_BYTES = 1 << 30  # the most that scores and their shortlists take at a time: a step's tokens are scored in slices
HIGHEST = tl.constexpr(2**63 - 1)  # rank
FEW_TOKENS = 16  # a step of so many selects in shares
LONG = tl.constexpr(8)  # keys a lane, above which that pays
SHARE_ROOM = 256  # in the shortlist
RUN = tl.constexpr(8)  # keys that go to one share: a sector of memory
ALIGN = 16  # compiled kernels assume it of a slice's first token, and of the scores' width


def plan_selected(slots: Tensor, counts: Tensor, budget: int) -> PagedQueries:
    """Attention of each token over its first `counts` of `slots` [tokens, top_k].

    A few tokens share `budget` KV splits. More have one each, which is also batch-invariant.
    """
    token = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    if block_for(len(slots), 1) < budget:  # the warm-up meets each power of two
        return plan_splits(token, counts, slots, 1, 1, budget)
    splits = torch.stack([token, torch.zeros_like(token), counts, torch.ones_like(token)], dim=1)
    return PagedQueries(rows=token, seq_lens=counts, block_table=slots, page_size=1, group_size=1, splits=splits)


def keep_best_torch(scores: Tensor, keys: PagedQueries, slots: Tensor, in_shares: bool = False) -> None:
    """Fill slots[token, :min(seq_len, top_k)]. A token that sees no more keys than that has no scores."""
    top_k = slots.shape[1]
    for token, (row, seq_len) in enumerate(zip(keys.rows.tolist(), keys.seq_lens.tolist(), strict=True)):
        kept = torch.arange(seq_len, device=slots.device)
        if seq_len > top_k:
            kept = scores[token, :seq_len].argsort(descending=True, stable=True)[:top_k].sort().values
        pages = keys.block_table[row, kept // keys.page_size]
        slots[token, : len(kept)] = pages * keys.page_size + kept % keys.page_size


@triton.jit
def _ranks(scores: Value, position: Value) -> Value:
    """Distinct integers from 0 up, in the order of the scores and then against the positions. Both zeros are equal."""
    bits = scores.to(tl.uint32, bitcast=True)
    order = tl.where(bits >> 31 == 1, 0 - bits, bits | 0x80000000)
    return (order.to(tl.int64) << 31) | (0x7FFFFFFF - position)


@triton.jit
def _listed_ranks(scores: Pointer, shortlist: Pointer, first: Value, size: Value, LANES: constexpr) -> Value:
    """Those of LANES keys of the shortlist, with -1 in its gaps and past its end."""
    index = first + tl.arange(0, LANES)
    position = tl.load(shortlist + index, index < size, -1)
    return tl.where(position >= 0, _ranks(tl.load(scores + tl.maximum(position, 0)), position), -1)


@triton.jit
def _bisect(
    ranks: Value, scores: Pointer, shortlist: Pointer, size: Value, LEAST: constexpr, MOST: constexpr
) -> Value:  # fmt: skip
    """A rank that LEAST to MOST of `size` keys reach. The first are in `ranks`, and any more in the shortlist."""
    lanes: constexpr = ranks.shape[0]
    low = tl.where(size > lanes, 0, tl.min(tl.where(ranks < 0, HIGHEST, ranks)))
    high = tl.where(size > lanes, HIGHEST, tl.max(ranks))
    reach = size
    while reach > MOST:
        middle = high - (high - low) // 2
        count = tl.sum((ranks >= middle).to(tl.int32))
        for first in range(lanes, size, lanes):
            count += tl.sum((_listed_ranks(scores, shortlist, first, size, lanes) >= middle).to(tl.int32))
        enough = count >= LEAST
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
        reach = tl.where(low < high, tl.where(enough, count, reach), 0)
    return low


@triton.jit
def _count_bits(word: Value) -> Value:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _dealt(index: Value, share: Value, SHARES: constexpr) -> Value:
    """The position of a share's key."""
    return index if SHARES == 1 else (index // RUN * SHARES + share) * RUN + index % RUN


@triton.jit
def _list_promising(
    scores: Pointer, seq_len: Value, share: Value, shortlist: Pointer, ROOM: constexpr,
    SHARES: constexpr, TOP_K: constexpr, LANES: constexpr, DEPTH: constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Store the positions of a share's scores that reach a bound, as its best TOP_K do, while they have ROOM.

    Returns their number and the bound. The masks of the loads are in whole vectors of 4.
    """
    if SHARES > 1:
        last_round = tl.minimum(tl.maximum(seq_len % (SHARES * RUN) - share * RUN, 0), RUN)
        seq_len = seq_len // (SHARES * RUN) * RUN + last_round
    lane = tl.arange(0, LANES)
    line = tl.arange(0, DEPTH)[:, None]
    tile = line * LANES + lane[None, :]
    cells = scores + _dealt(tile, share, SHARES)
    best = tl.full([LANES], -float("inf"), tl.float32)
    for first in range(0, seq_len, DEPTH * LANES):
        values = tl.load(cells + first * SHARES, first + tile < seq_len // 4 * 4, -float("inf"))
        best = tl.maximum(best, tl.max(values, 0))
    ranks = _ranks(best, lane)
    lowest = _bisect(ranks, scores, shortlist, tl.full([], LANES, tl.int32), TOP_K, TOP_K + TOP_K // 8)
    bound = tl.min(tl.where(ranks >= lowest, best, float("inf")))

    size = 0
    for start in range(0, seq_len, 32 * LANES):
        word = tl.zeros([LANES], tl.uint32)  # a bit for each of the lane's next 32 keys
        for first in range(start, tl.minimum(start + 32 * LANES, seq_len), DEPTH * LANES):
            values = tl.load(cells + first * SHARES, first + tile < (seq_len + 3) // 4 * 4, 0.0)
            bits = tl.sum(tl.where(values < bound, 0, 1 << line), 0)  # NaN passes, so any scores give TOP_K
            word |= bits.to(tl.uint32) << tl.cast((first - start) // LANES, tl.uint32)
        present = tl.minimum(tl.maximum(seq_len - start - lane + LANES - 1, 0) // LANES, 32)
        word &= ((1 << present.to(tl.int64)) - 1).to(tl.uint32)
        count = _count_bits(word)
        place = size + tl.cumsum(count) - count
        for taken in range(tl.max(count)):
            rest = word & (word - 1)
            position = _dealt(start + _count_bits((word ^ rest) - 1) * LANES + lane, share, SHARES)
            tl.store(shortlist + place + taken, position, (word != 0) & (place + taken < ROOM))
            word = rest
        size += tl.sum(count)
    return size, bound


@triton.jit
def _list_shares(
    scores: Pointer, shortlist: Pointer, bounds: Pointer, seq_lens: Pointer,
    WIDTH: constexpr, SHARES: constexpr, ROOM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program fills its share's ROOM places, the unused ones with -1. No key that it leaves out reaches its bound."""
    token = tl.program_id(0).to(tl.int64)
    share = tl.program_id(1)
    seq_len = tl.load(seq_lens + token)
    start_next(PDL)
    await_inputs(PDL)
    if seq_len > LONG * SHARES * ROOM:
        shortlist += token * WIDTH + share * ROOM
        least: constexpr = ROOM * 23 // 32  # its part of the best is half the room, give or take some
        size, bound = _list_promising(
            scores + token * WIDTH, seq_len, share, shortlist, ROOM, SHARES, least, 8 * ROOM, 4
        )
        place = tl.arange(0, ROOM)
        tl.store(shortlist + place, -1, place >= size)
        tl.store(bounds + token * SHARES + share, tl.where(size > ROOM, float("inf"), bound))


@triton.jit
def _shares_suffice(
    scores: Pointer, shortlist: Pointer, bounds: Pointer, SHARES: constexpr, TOP_K: constexpr, LANES: constexpr
) -> Value:
    """They have listed all of the best TOP_K if so many reach every share's bound."""
    bound = tl.max(tl.load(bounds + tl.arange(0, SHARES)))
    ranks = _listed_ranks(scores, shortlist, 0, LANES, LANES)
    return (tl.sum((ranks >= _ranks(bound, 0x7FFFFFFF)).to(tl.int32)) >= TOP_K) & (bound < float("inf"))


@triton.jit
def _keep_best(
    scores: Pointer, shortlist: Pointer, bounds: Pointer, slots: Pointer, block_table: Pointer, rows: Pointer,
    seq_lens: Pointer,
    WIDTH: constexpr, TABLE_ROW: constexpr, PAGE: constexpr, TOP_K: constexpr, LANES: constexpr, DEPTH: constexpr,
    SHARES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    seq_len = tl.load(seq_lens + token)
    block_table += tl.load(rows + token) * TABLE_ROW
    scores += token * WIDTH
    shortlist += token * WIDTH
    slots += token * TOP_K
    lane = tl.arange(0, LANES)
    await_inputs(PDL)
    if seq_len <= TOP_K:
        tl.store(
            slots + lane, tl.load(block_table + lane // PAGE, lane < seq_len, 0) * PAGE + lane % PAGE, lane < seq_len
        )
        return

    size = seq_len
    if seq_len <= LANES:
        tl.store(shortlist + lane, lane, lane < seq_len)
    else:
        size = 0
        if bounds is not None:  # noqa: SIM102 (the first test is made at compile time)
            if seq_len > LONG * LANES:
                suffice = _shares_suffice(scores, shortlist, bounds + token * SHARES, SHARES, TOP_K, LANES)
                size = tl.where(suffice, LANES, 0)
        if size == 0:
            size = _list_promising(scores, seq_len, 0, shortlist, WIDTH, 1, TOP_K, LANES, DEPTH)[0]
    tl.debug_barrier()  # threads read what others listed
    ranks = _listed_ranks(scores, shortlist, 0, size, LANES)
    lowest = _bisect(ranks, scores, shortlist, size, TOP_K, TOP_K)
    for first in range(0, size, LANES):
        if first > 0:
            ranks = _listed_ranks(scores, shortlist, first, size, LANES)
        kept = ranks >= lowest
        position = 0x7FFFFFFF - (ranks & 0x7FFFFFFF).to(tl.int32)
        slot = tl.load(block_table + position // PAGE, kept, 0) * PAGE + position % PAGE
        tl.store(slots + tl.cumsum(kept.to(tl.int32)) - 1, slot, kept)
        slots += tl.sum(kept.to(tl.int32))


def keep_best_triton(scores: Tensor, keys: PagedQueries, slots: Tensor, in_shares: bool = False) -> None:
    tokens, top_k = slots.shape
    lanes = 2 * block_for(top_k)
    shortlist = slots.new_empty(scores.shape)  # if a token's scores are all equal, all its keys are listed
    shares = lanes // SHARE_ROOM
    bounds = None
    if in_shares and shares > 1 and scores.shape[1] > LONG.value * lanes:
        bounds = scores.new_empty(tokens, shares)
        launch(
            _list_shares, (tokens, shares), scores, shortlist, bounds, keys.seq_lens,
            WIDTH=scores.shape[1], SHARES=shares, ROOM=SHARE_ROOM, num_warps=8, num_stages=1,
        )  # fmt: skip
    launch(
        _keep_best, (tokens,), scores, shortlist, bounds, slots, keys.block_table, keys.rows, keys.seq_lens,
        WIDTH=scores.shape[1], TABLE_ROW=keys.block_table.stride(0), PAGE=keys.page_size, TOP_K=top_k, LANES=lanes,
        DEPTH=min(8, 32768 // lanes), SHARES=shares, num_warps=min(16, max(1, lanes // 256)), num_stages=1,
    )  # fmt: skip


keep_best = by_device(keep_best_triton, keep_best_torch)


def scores_shape(tokens: int, context: int) -> tuple[int, int]:
    """Of the scores that are held at a time, for a step of `tokens` whose rows may have `context` keys."""
    width = ceil_div(context, ALIGN) * ALIGN
    return min(tokens, max(1, SCORE_BYTES // (8 * width * ALIGN)) * ALIGN), width


def select_keys(
    queries: IndexQueries, cache: Tensor, keys: PagedQueries, slots: Tensor, batch_invariant: bool = False
) -> None:
    """Fill `slots` [tokens, top_k] from the index keys in `cache`. Memory and launches follow from the shapes alone."""
    tokens, top_k = slots.shape
    scores = queries.weights.new_empty(scores_shape(tokens, keys.block_table.shape[1] * keys.page_size))
    for first in range(0, tokens, len(scores)):
        part = slice(first, min(first + len(scores), tokens))
        seen = replace(keys, rows=keys.rows[part], seq_lens=keys.seq_lens[part])
        index_scores(queries.values[part], queries.weights[part], cache, seen, top_k, scores, batch_invariant)
        keep_best(scores, seen, slots[part], tokens <= FEW_TOKENS and not batch_invariant)
