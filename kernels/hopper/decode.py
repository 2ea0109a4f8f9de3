"""`paged_attention`'s KV splits for DeepSeek's latent cache in 16 bits, when 64 queries or so share their keys.

The accumulator is too wide for one warpgroup, so two take half of its columns each. The first also computes the
scores and the softmax, and hands the probs over; the second is also the TMA producer. The queries and two stages of
keys fill the shared memory.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..attention_common import keys_in_split, softmax_step
from ..backend import Pointer, Value, await_inputs, launch
from .latent_keys import (
    BLOCK,
    HALF,
    LATENT,
    ROPE,
    Handover,
    KeyRing,
    Split,
    Targets,
    key_windows,
    load_keys,
    load_queries,
    new_key_ring,
    planned_split,
    slot_of,
    targets_at,
)
from .rings import (
    PLAIN,
    Shared,
    await_empty,
    await_full,
    mma_layout,
    new_barriers,
    signal,
    swizzled,
    sync_warps,
)


@gluon.jit
def _result_rows(query: Value, first_query: Value, HEADS: constexpr, FIXED_SPLITS: constexpr) -> Value:
    """Counted from the first query's. A token's fixed splits lie together."""
    tokens_on = (first_query % HEADS + query) // HEADS
    return query + tokens_on * (FIXED_SPLITS - 1) * HEADS if FIXED_SPLITS else query


@gluon.jit
def _store_half(result: Value, targets: Targets, COLUMN: constexpr, HEADS: constexpr, FIXED_SPLITS: constexpr) -> None:
    query = gl.arange(0, BLOCK, gl.SliceLayout(1, result.type.layout))[:, None]
    column = COLUMN + gl.arange(0, HALF, gl.SliceLayout(0, result.type.layout))[None, :]
    cell = _result_rows(query, targets.first_query, HEADS, FIXED_SPLITS) * LATENT + column
    if not FIXED_SPLITS and targets.alone:
        gl.store(targets.out + cell, result.to(targets.out.dtype.element_ty), query < targets.live)
    else:
        gl.store(targets.partial + cell, result, query < targets.live)


@gluon.jit
def _softmax_and_first_half(
    queries: Shared, keys: KeyRing, handover: Handover, targets: Targets, split: Split, seq_lens: Pointer,
    HEADS: constexpr, SCALE: constexpr, FIXED_SPLITS: constexpr,
) -> None:  # fmt: skip
    q_latent, q_rope = queries
    narrow: constexpr = mma_layout(BLOCK)
    wide: constexpr = mma_layout(HALF)
    by_query: constexpr = gl.SliceLayout(1, narrow)
    query = gl.arange(0, BLOCK, by_query)
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, narrow))[None, :]
    seq_len = gl.load(seq_lens + (targets.first_query + query) // HEADS, query < targets.live, 0)[:, None]
    if FIXED_SPLITS:
        seq_len = keys_in_split(seq_len, split.stripe, FIXED_SPLITS)
    seq_len = gl.minimum(seq_len, split.end)
    row_max = gl.full([BLOCK], -1e30, gl.float32, by_query)  # finite: a query may see none of this split
    row_sum = gl.zeros([BLOCK], gl.float32, by_query)
    acc = gl.zeros([BLOCK, HALF], gl.float32, wide)
    turns = gl.cdiv(split.end - split.start, BLOCK)
    for turn in range(turns):
        stage = await_full(keys.full, turn)
        first = split.start + turn * BLOCK
        latent = keys.latents.index(stage).reshape([BLOCK, LATENT])
        rope = keys.ropes.index(stage).reshape([BLOCK, ROPE])
        zero = first >> 30  # not to the compiler, which would keep every address of the queries in a register
        scores = gl.zeros([BLOCK, BLOCK], gl.float32, narrow)
        scores = warpgroup_mma(q_rope.index(zero), rope.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(q_latent.index(zero), latent.permute((1, 0)), scores)
        if first + 2 * BLOCK > split.end:  # a group's queries see all but its last few keys
            scores = gl.where(first + column < seq_len, scores, -float("inf"))
        probs, rescale, row_max = softmax_step(scores, row_max, SCALE)
        short_probs = probs.to(latent.dtype)
        await_empty(handover.empty, turn)
        handover.probs.store(short_probs)
        handover.factors.store(rescale)
        fence_async_shared()
        signal(handover.full, turn)
        row_sum = row_sum * rescale + gl.sum(probs, 1)  # after the handover, for which the other warpgroup waits
        acc *= gl.convert_layout(rescale, gl.SliceLayout(1, wide))[:, None]
        short_probs = gl.convert_layout(short_probs, gl.DotOperandLayout(0, wide, 2))
        acc = warpgroup_mma(short_probs, latent.slice(0, HALF, 1), acc)
        signal(keys.empty, turn)
    row_sum = gl.maximum(row_sum, 1e-30)
    await_empty(handover.empty, turns)
    handover.factors.store(1 / row_sum)
    signal(handover.full, turns)
    acc *= gl.convert_layout(1 / row_sum, gl.SliceLayout(1, wide))[:, None]
    _store_half(acc, targets, 0, HEADS, FIXED_SPLITS)
    lse = targets.partial_lse + _result_rows(query, targets.first_query, HEADS, FIXED_SPLITS)
    gl.store(lse, row_max + gl.log2(row_sum), query < targets.live)


@gluon.jit
def _second_half_and_loads(
    keys: KeyRing, handover: Handover, targets: Targets, split: Split, windows: Pointer,
    HEADS: constexpr, PAGE: constexpr, FIXED_SPLITS: constexpr,
) -> None:  # fmt: skip
    wide: constexpr = mma_layout(HALF)
    acc = gl.zeros([BLOCK, HALF], gl.float32, wide)
    turns = gl.cdiv(split.end - split.start, BLOCK)
    for turn in range(turns):
        later = split.start + (turn + 2) * BLOCK
        slot = slot_of(split, later, PAGE, FIXED_SPLITS)
        await_full(handover.full, turn)
        acc *= handover.factors.load(gl.SliceLayout(1, wide))[:, None]
        latent = keys.latents.index(await_full(keys.full, turn)).reshape([BLOCK, LATENT])
        acc = warpgroup_mma(handover.probs, latent.slice(HALF, HALF, 1), acc)
        signal(handover.empty, turn)
        # This warpgroup is done with the stage; the barrier opens when the first one is too.
        load_keys(keys, windows, slot, split.end - later, await_full(keys.empty, turn))
    await_full(handover.full, turns)
    acc *= handover.factors.load(gl.SliceLayout(1, wide))[:, None]
    _store_half(acc, targets, HALF, HEADS, FIXED_SPLITS)


@gluon.jit
def _attend_wide_split(
    q: Pointer, q_rope: Pointer, latent_windows: Pointer, rope_windows: Pointer, block_table: Pointer,
    rows: Pointer, seq_lens: Pointer, splits: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, GROUP_SIZE: constexpr, PAGE: constexpr, SCALE: constexpr, FIXED_SPLITS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """The arguments are `_attend_split`'s. Queries are counted by token and then by head."""
    blocks: constexpr = (GROUP_SIZE * HEADS + BLOCK - 1) // BLOCK
    number = gl.program_id(0) // blocks
    skipped = gl.program_id(0) % blocks * BLOCK
    if FIXED_SPLITS:
        first_token = gl.load(splits + number // FIXED_SPLITS)
        stripe = number % FIXED_SPLITS
        size = gl.load(splits + number // FIXED_SPLITS + 1) - first_token
        alone = False
        end = keys_in_split(gl.load(seq_lens + first_token + size - 1, size > 0, 0), stripe, FIXED_SPLITS)
        index = ((first_token + skipped // HEADS).to(gl.int64) * FIXED_SPLITS + stripe) * HEADS + skipped % HEADS
        pages = block_table + gl.load(rows + first_token, end > 0, 0) * TABLE_ROW
        split = Split(pages=pages, start=0 * size, end=end, stripe=stripe)
    else:
        split, first_token, alone = planned_split(splits, number, rows, block_table, GROUP_SIZE, TABLE_ROW)
        size = GROUP_SIZE
        index = number.to(gl.int64) * GROUP_SIZE * HEADS + skipped
    start, end = split.start, split.end
    first_slot = slot_of(split, start, PAGE, FIXED_SPLITS)
    second_slot = slot_of(split, start + BLOCK, PAGE, FIXED_SPLITS)
    first_query = first_token * HEADS + skipped
    live = size * HEADS - skipped
    dtype: constexpr = q.dtype.element_ty
    keys = new_key_ring(latent_windows, rope_windows)
    handover = Handover(
        probs=gl.allocate_shared_memory(dtype, [BLOCK, BLOCK], swizzled(16)),
        factors=gl.allocate_shared_memory(gl.float32, [BLOCK], PLAIN),
        full=new_barriers(1, 1),
        empty=new_barriers(1, 1),
    )
    fence_async_shared()
    sync_warps()
    await_inputs(PDL)
    if (end > 0) & (live > 0):
        windows = latent_windows, rope_windows
        load_keys(keys, windows, first_slot, end - start, 0)
        queries = (
            load_queries(q, first_query, live, Q_TOKEN, Q_HEAD, HEADS, BLOCK, LATENT),
            load_queries(q_rope, first_query, live, ROPE_TOKEN, ROPE_HEAD, HEADS, BLOCK, ROPE),
        )
        async_copy.commit_group()
        load_keys(keys, windows, second_slot, end - start - BLOCK, 1)
        async_copy.wait_group(0)
        fence_async_shared()
        targets = targets_at(out, partial, partial_lse, index, first_query, live, alone)
        gl.warp_specialize(
            [
                (
                    _softmax_and_first_half,
                    (queries, keys, handover, targets, split, seq_lens, HEADS, SCALE, FIXED_SPLITS),
                ),
                (_second_half_and_loads, (keys, handover, targets, split, windows, HEADS, PAGE, FIXED_SPLITS)),
            ],
            [4], [232],
        )  # fmt: skip


def attend_wide_splits(
    programs: int, q: Tensor, q_rope: Tensor, cache: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    launch(_attend_wide_split, (programs,), q, q_rope, *key_windows(cache), *tensors, num_warps=4, **constants)
