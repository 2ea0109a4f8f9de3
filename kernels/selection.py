"""Each token's best `top_k` keys by the indexer's scores, as a list of cache slots.

Such lists are a block table with a row for each token and pages of one slot, so `paged_attention` reads them as they
are. They are in the order of the positions, and of equal scores the earlier wins: a selection follows from the token's
own scores alone.

On the GPU it is a tournament. In each round a program holds a *heat* of scores in registers and keeps its best, until
a token has one heat left. Launches follow from the longest context allowed, and a short row's programs return at once.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch, multiprocessors
from .indexer import IndexQueries, index_scores
from .paged_attention import PagedQueries, plan_splits

SCORE_BYTES = 1 << 30  # the most that scores take at a time: a step's tokens are scored in slices
HEAT_RATIO = 8  # of a heat to what it keeps
ALIGN = 16  # compiled kernels assume it of a slice's first token, and of the scores' width


def plan_selected(slots: Tensor, counts: Tensor, budget: int) -> PagedQueries:
    """Attention of each token over its first `counts` of `slots` [tokens, top_k].

    Fewer tokens than `budget` share that many KV splits. Others have one each, which is also batch-invariant.
    """
    token = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    if len(slots) < budget:
        return plan_splits(token, counts, slots, 1, 1, budget)
    splits = torch.stack([token, torch.zeros_like(token), counts, torch.ones_like(token)], dim=1)
    return PagedQueries(rows=token, seq_lens=counts, block_table=slots, page_size=1, group_size=1, splits=splits)


def keep_best_torch(scores: Tensor, keys: PagedQueries, slots: Tensor) -> None:
    """Fill slots[token, :min(seq_len, top_k)]. A token that sees no more keys than that has no scores."""
    top_k = slots.shape[1]
    for token, (row, seq_len) in enumerate(zip(keys.rows.tolist(), keys.seq_lens.tolist(), strict=True)):
        kept = torch.arange(seq_len, device=slots.device)
        if seq_len > top_k:
            kept = scores[token, :seq_len].argsort(descending=True, stable=True)[:top_k].sort().values
        pages = keys.block_table[row, kept // keys.page_size]
        slots[token, : len(kept)] = pages * keys.page_size + kept % keys.page_size


@triton.jit
def _list_best(scores: Pointer, size: Value, out: Pointer, TOP_K: constexpr, BLOCK: constexpr) -> None:
    """Store the indices of the best TOP_K of `size` scores, in rising order. Any bits give exactly so many."""
    index = tl.arange(0, BLOCK)
    bits = tl.load(scores + index, index < (size + 3) // 4 * 4, 0.0).to(tl.uint32, bitcast=True)  # in whole vectors
    # Integers in the order of the floats, with both zeros equal. Only what is absent is 0.
    order = tl.where(bits >> 31 == 1, 0 - bits, bits | 0x80000000)
    order = tl.where(index < size, order, 0)
    # From the top bit down: the largest threshold that TOP_K scores reach, or one that exactly so many do.
    threshold = tl.full([], 0, tl.uint32)
    bit = tl.full([], 0x80000000, tl.uint32)
    reach = size
    while (bit > 0) & (reach > TOP_K):
        count = tl.sum((order >= (threshold | bit)).to(tl.int32))
        if count >= TOP_K:
            threshold |= bit
            reach = count
        bit >>= 1
    # One scan counts the scores above it in the low half, and those equal to it in the high half.
    marks = tl.where(order > threshold, 1, tl.where(order == threshold, 1 << 16, 0)).to(tl.uint32)
    room = TOP_K - (tl.sum(marks) & 0xFFFF).to(tl.int32)
    counts = tl.cumsum(marks)
    ties = (counts >> 16).to(tl.int32)
    place = (counts & 0xFFFF).to(tl.int32) + tl.minimum(ties, room) - 1
    tl.store(out + place, index, (order > threshold) | ((order == threshold) & (ties <= room)))


@triton.jit(do_not_specialize=["stage"])
def _keep_best(
    scores: Pointer, positions: Pointer, next_scores: Pointer, next_positions: Pointer, slots: Pointer,
    block_table: Pointer, rows: Pointer, seq_lens: Pointer, stage: Value, width: Value, next_width: Value,
    TABLE_ROW: constexpr, PAGE: constexpr, TOP_K: constexpr, HEAT: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Round number `stage`, from 0. In the first, a score's position is its index."""
    token = tl.program_id(0).to(tl.int64)
    left = tl.load(seq_lens + token)
    for _ in range(stage):
        left = tl.where(left > HEAT, left // HEAT * TOP_K + tl.minimum(left % HEAT, TOP_K), 0)
    block_table += tl.load(rows + token) * TABLE_ROW
    place = tl.arange(0, BLOCK)
    await_inputs(PDL)
    for heat in range(tl.program_id(1), tl.cdiv(left, HEAT), tl.num_programs(1)):
        first = token * width + heat * HEAT
        size = tl.minimum(left - heat * HEAT, HEAT)
        inside = place < tl.minimum(size, TOP_K)
        onward = token * next_width + heat * TOP_K
        out = slots + token * TOP_K if left <= HEAT else next_positions + onward
        index = place
        if size > TOP_K:  # `out` holds the indices for a moment
            if size <= 2 * BLOCK:
                _list_best(scores + first, size, out, TOP_K, 2 * BLOCK)
            else:
                _list_best(scores + first, size, out, TOP_K, HEAT)
            tl.debug_barrier()
            index = tl.load(out + place, inside, 0)
            tl.debug_barrier()
        position = tl.where(stage > 0, tl.load(positions + first + index, inside & (stage > 0), 0), heat * HEAT + index)
        if left <= HEAT:
            tl.store(out + place, tl.load(block_table + position // PAGE, inside, 0) * PAGE + position % PAGE, inside)
        else:
            tl.store(out + place, position, inside)
            tl.store(next_scores + onward + place, tl.load(scores + first + index, inside, 0.0), inside)


def keep_best_triton(scores: Tensor, keys: PagedQueries, slots: Tensor) -> None:
    tokens, top_k = slots.shape
    block = block_for(top_k)
    heat = HEAT_RATIO * block
    positions = slots  # not read in the first round
    stage = 0
    while True:
        width = scores.shape[1]
        heats = ceil_div(width, heat)
        next_width = ceil_div(heats * top_k, ALIGN) * ALIGN
        next_scores = scores.new_empty(tokens, next_width) if heats > 1 else scores
        next_positions = slots.new_empty(tokens, next_width) if heats > 1 else slots
        launch(
            _keep_best, (tokens, min(heats, ceil_div(2 * multiprocessors(), tokens))),
            scores, positions, next_scores, next_positions, slots, keys.block_table, keys.rows, keys.seq_lens,
            stage, width, next_width,
            TABLE_ROW=keys.block_table.stride(0), PAGE=keys.page_size, TOP_K=top_k, HEAT=heat, BLOCK=block,
            num_warps=min(16, max(1, heat // 1024)), num_stages=1,
        )  # fmt: skip
        if heats == 1:
            return
        scores, positions, stage = next_scores, next_positions, stage + 1


keep_best = by_device(keep_best_triton, keep_best_torch)


def scores_shape(tokens: int, context: int) -> tuple[int, int]:
    """Of the scores that are held at a time, for a step of `tokens` whose rows may have `context` keys."""
    width = ceil_div(context, ALIGN) * ALIGN
    return min(tokens, max(1, SCORE_BYTES // (4 * width * ALIGN)) * ALIGN), width


def select_keys(queries: IndexQueries, cache: Tensor, keys: PagedQueries, slots: Tensor) -> None:
    """Fill `slots` [tokens, top_k] from the index keys in `cache`. Memory and launches follow from the shapes alone."""
    tokens, top_k = slots.shape
    scores = queries.weights.new_empty(scores_shape(tokens, keys.block_table.shape[1] * keys.page_size))
    for first in range(0, tokens, len(scores)):
        part = slice(first, min(first + len(scores), tokens))
        seen = replace(keys, rows=keys.rows[part], seq_lens=keys.seq_lens[part])
        index_scores(queries.values[part], queries.weights[part], cache, seen, top_k, scores)
        keep_best(scores, seen, slots[part])
