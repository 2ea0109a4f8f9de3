"""`paged_attention`'s KV splits for DeepSeek's latent cache in 16 bits, when 32 queries or fewer share their keys.

This is bound by memory, and for short contexts by latency. The keys are the WGMMA's A operand, so scores and results
are transposed, and one warpgroup holds them all.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..backend import Pointer, await_inputs, launch
from .latent_keys import (
    BLOCK,
    LATENT,
    ROPE,
    key_windows,
    load_keys,
    load_queries,
    new_key_ring,
    planned_split,
    prefetch_block,
    slot_of,
)
from .rings import await_full, mma_layout, swizzled, sync_warps


@gluon.jit
def _attend_narrow_split(
    q: Pointer, q_rope: Pointer, cache: Pointer, latent_windows: Pointer, rope_windows: Pointer, block_table: Pointer,
    rows: Pointer, seq_lens: Pointer, splits: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, GROUP_SIZE: constexpr, PAGE: constexpr, SCALE: constexpr, QUERIES: constexpr,
    ENTRY: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The arguments are `_attend_split`'s. Queries are counted by token and then by head."""
    live: constexpr = GROUP_SIZE * HEADS
    layout: constexpr = mma_layout(QUERIES)
    by_query: constexpr = gl.SliceLayout(0, layout)
    number = gl.program_id(0)
    split, first_token, alone = planned_split(splits, number, rows, block_table, GROUP_SIZE, TABLE_ROW)
    start, end = split.start, split.end
    query = gl.arange(0, QUERIES, by_query)
    seq_len = gl.minimum(gl.load(seq_lens + first_token + query // HEADS, query < live, 0), end)
    first_slot = slot_of(split, start, PAGE, 0)
    second_slot = slot_of(split, start + BLOCK, PAGE, 0)
    prefetch_block(cache, first_slot, end - start, ENTRY, PDL)
    prefetch_block(cache, second_slot, end - start - BLOCK, ENTRY, PDL)
    keys = new_key_ring(latent_windows, rope_windows)
    shared_probs = gl.allocate_shared_memory(q.dtype.element_ty, [QUERIES, BLOCK], swizzled(16))
    fence_async_shared()
    sync_warps()
    await_inputs(PDL)
    if end > 0:
        windows = latent_windows, rope_windows
        load_keys(keys, windows, first_slot, end - start, 0)
        q_latent = load_queries(q, first_token * HEADS, live, Q_TOKEN, Q_HEAD, HEADS, QUERIES, LATENT).index(0)
        q_tail = load_queries(q_rope, first_token * HEADS, live, ROPE_TOKEN, ROPE_HEAD, HEADS, QUERIES, ROPE).index(0)
        async_copy.commit_group()
        load_keys(keys, windows, second_slot, end - start - BLOCK, 1)
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()

        key = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
        row_max = gl.full([QUERIES], -1e30, gl.float32, by_query)  # finite: a query may see none of this split
        lane_sums = gl.zeros([BLOCK, QUERIES], gl.float32, layout)
        acc = gl.zeros([LATENT, QUERIES], gl.float32, layout)
        for turn in range(gl.cdiv(end - start, BLOCK)):
            first = start + turn * BLOCK
            later_slot = slot_of(split, first + 2 * BLOCK, PAGE, 0)
            stage = await_full(keys.full, turn)
            latent = keys.latents.index(stage).reshape([BLOCK, LATENT])
            rope = keys.ropes.index(stage).reshape([BLOCK, ROPE])
            scores = warpgroup_mma(rope, q_tail.permute((1, 0)), gl.zeros_like(lane_sums), use_acc=False, is_async=True)
            scores = warpgroup_mma(latent, q_latent.permute((1, 0)), scores)
            scores = gl.where(first + key < seq_len[None, :], scores * SCALE, -float("inf"))
            new_max = gl.maximum(row_max, gl.max(scores, 0))
            rescale = gl.exp2(row_max - new_max)[None, :]
            probs = gl.exp2(scores - new_max[None, :])
            shared_probs.store(gl.permute(probs.to(latent.dtype), [1, 0]))
            fence_async_shared()
            sync_warps()
            acc = warpgroup_mma(latent.permute((1, 0)), shared_probs.permute((1, 0)), acc * rescale)
            lane_sums = lane_sums * rescale + probs
            row_max = new_max
            sync_warps()
            load_keys(keys, windows, later_slot, end - first - 2 * BLOCK, stage)

        row_sum = gl.maximum(gl.sum(lane_sums, 0), 1e-30)
        acc *= (1 / row_sum)[None, :]
        cell = query[None, :] * LATENT + gl.arange(0, LATENT, gl.SliceLayout(1, layout))[:, None]
        if alone:
            gl.store(out + first_token * (HEADS * LATENT) + cell, acc.to(out.dtype.element_ty), query[None, :] < live)
        else:
            gl.store(partial + number * (live * LATENT) + cell, acc, query[None, :] < live)
            gl.store(partial_lse + number * live + query, row_max + gl.log2(row_sum), query < live)


def attend_narrow_splits(
    programs: int, q: Tensor, q_rope: Tensor, cache: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    launch(
        _attend_narrow_split, (programs,), q, q_rope, cache, *key_windows(cache), *tensors, num_warps=4,
        ENTRY=cache.shape[2], **constants,
    )  # fmt: skip
