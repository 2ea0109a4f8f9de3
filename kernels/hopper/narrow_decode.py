"""`paged_attention`'s KV splits for DeepSeek's latent cache, when 32 queries or fewer share their keys.

This is bound by memory, and for short contexts by latency. The keys are the WGMMA's A operand, so scores and results
are transposed, and one warpgroup holds them all. A block of an FP8 cache is widened in shared memory first.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..backend import Pointer, Value, await_inputs, launch
from ..cache import scale_of
from ..fp8 import from_e4m3
from .latent_keys import BLOCK, LATENT, ROPE, Split, key_windows, load_keys, load_queries, new_key_ring, slot_of
from .rings import Shared, await_full, mma_layout, swizzled, sync_warps

BY_KEY = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [2, 2], [1, 0]))  # a thread has one key, and so one scale


@gluon.jit
def _prefetch_block(cache: Pointer, slot: Value, left: Value, ENTRY: constexpr, PDL: constexpr) -> None:
    """Have one thread ask TMA to bring keys into the L2 cache. Shared memory must wait: the newest are not written."""
    entry_bytes: constexpr = ENTRY * cache.dtype.element_ty.primitive_bitwidth // 8
    if PDL:
        gl.inline_asm_elementwise(
            """{
            .reg .pred asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 asks, $0, 0;
            setp.gt.and.s32 asks, $2, 0, asks;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [(cache + slot.to(gl.int64) * ENTRY).to(gl.int64), gl.minimum(left, BLOCK) * entry_bytes],
            gl.int32, False, 1,
        )  # fmt: skip


@gluon.jit
def _scales_of(cache: Pointer, slot: Value, left: Value, ENTRY: constexpr) -> tuple[Value, Value]:
    """Of a block's latents, and of its rope keys."""
    key = gl.arange(0, BLOCK, gl.SliceLayout(1, BY_KEY))
    entries = cache + (slot + key).to(gl.int64) * ENTRY
    return gl.load(scale_of(entries, 0, ENTRY), key < left, 0.0), gl.load(scale_of(entries, 1, ENTRY), key < left, 0.0)


@gluon.jit
def _store_wide(bits: Value, scale: Value, target: Shared) -> None:
    target.store((from_e4m3(bits, True).to(gl.float32) * scale[:, None]).to(target.dtype))


@gluon.jit
def _widen(latent: Shared, rope: Shared, scales: Value, wide_latent: Shared, wide_rope: Shared) -> None:
    for column in gl.static_range(0, LATENT, 128):
        _store_wide(latent.slice(column, 128, 1).load(BY_KEY), scales[0], wide_latent.slice(column, 128, 1))
    bits, _ = gl.split(gl.permute(gl.reshape(rope.load(BY_KEY), [BLOCK, 2, ROPE]), [0, 2, 1]))
    _store_wide(gl.convert_layout(bits, BY_KEY, assert_trivial=True), scales[1], wide_rope)
    fence_async_shared()
    sync_warps()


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
    first_token = gl.load(splits + 4 * number) * GROUP_SIZE
    start = gl.load(splits + 4 * number + 1)
    end = gl.load(splits + 4 * number + 2)
    alone = gl.load(splits + 4 * number + 3) == 1
    pages = block_table + gl.load(rows + first_token, end > 0, 0) * TABLE_ROW
    split = Split(pages=pages, start=start, end=end, stripe=number)
    query = gl.arange(0, QUERIES, by_query)
    seq_len = gl.minimum(gl.load(seq_lens + first_token + query // HEADS, query < live, 0), end)
    first_slot = slot_of(split, start, PAGE, 0)
    second_slot = slot_of(split, start + BLOCK, PAGE, 0)
    _prefetch_block(cache, first_slot, end - start, ENTRY, PDL)
    _prefetch_block(cache, second_slot, end - start - BLOCK, ENTRY, PDL)
    keys = new_key_ring(latent_windows, rope_windows)
    fp8: constexpr = cache.dtype.element_ty == gl.uint8
    if fp8:
        wide_latent = gl.allocate_shared_memory(q.dtype.element_ty, [BLOCK, LATENT], swizzled(16))
        wide_rope = gl.allocate_shared_memory(q.dtype.element_ty, [BLOCK, ROPE], swizzled(16))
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
        if fp8:
            scales = _scales_of(cache, first_slot, end - start, ENTRY)
        for turn in range(gl.cdiv(end - start, BLOCK)):
            first = start + turn * BLOCK
            later_slot = slot_of(split, first + 2 * BLOCK, PAGE, 0)
            stage = await_full(keys.full, turn)
            latent = keys.latents.index(stage).reshape([BLOCK, LATENT])
            rope = keys.ropes.index(stage).reshape([BLOCK, keys.ropes.shape[3]])
            if fp8:
                _widen(latent, rope, scales, wide_latent, wide_rope)
                load_keys(keys, windows, later_slot, end - first - 2 * BLOCK, stage)
                scales = _scales_of(cache, second_slot, end - first - BLOCK, ENTRY)
                second_slot = later_slot
                latent = wide_latent
                rope = wide_rope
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
            if not fp8:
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
