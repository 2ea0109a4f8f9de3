"""`paged_attention`'s pieces for DeepSeek's latent cache in 16 bits, when 64 queries or so share their keys.

The result is too wide for one group of warps, so two take half of its columns each. The first computes the
scores and passes their weights on; the second also loads. The queries and two blocks of keys fill the shared memory.
"""

import math

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, warpgroup_mma

from ..backend import Pointer, Value, await_inputs, ceil_div, launch
from ..paged_attention import PagedQueries
from .rings import (
    PLAIN,
    Shared,
    await_empty,
    await_full,
    bulk_load,
    describe,
    new_barriers,
    product_layout,
    scattered_load,
    signal,
    swizzled,
    sync_warps,
)

BLOCK = gl.constexpr(64)  # queries, and keys
LATENT, ROPE, HALF = gl.constexpr(512), gl.constexpr(64), gl.constexpr(256)


@gluon.jit
def _block_of(page_table: Pointer, first: Value, end: Value, PAGE: constexpr) -> Value:
    """Which of the cache's blocks holds key `first`."""
    return gl.load(page_table + first // PAGE, first < end, 0) * (PAGE // BLOCK) + first % PAGE // BLOCK


@gluon.jit
def _load_keys(keys: Shared, source: Pointer, block: Value, left: Value, stage: Value) -> None:
    """A block with fewer keys `left` is shifted to the buffer's end. The copy fills in zeros before it."""
    latents, ropes, full, _ = keys
    if left > 0:
        row, landed = gl.minimum(left - BLOCK, 0), full.index(stage)
        mbarrier.expect(landed, 2 * BLOCK * (LATENT + ROPE))
        bulk_load(source[0], [block, row, 0], landed, latents.index(stage))
        bulk_load(source[1], [block, row, LATENT], landed, ropes.index(stage))


@gluon.jit
def _store_half(result: Value, targets: Pointer, COLUMN: constexpr) -> None:
    out, partial, _, live, alone = targets
    query = gl.arange(0, BLOCK, gl.SliceLayout(1, result.type.layout))[:, None]
    cell = query * LATENT + COLUMN + gl.arange(0, HALF, gl.SliceLayout(0, result.type.layout))[None, :]
    if alone:
        gl.store(out + cell, result.to(out.dtype.element_ty), query < live)
    else:
        gl.store(partial + cell, result, query < live)


@gluon.jit
def _score_and_mix(
    q: Shared, keys: Shared, passed: Shared, targets: Pointer, lengths: Pointer, first_query: Value, start: Value,
    end: Value, HEADS: constexpr, SCALE: constexpr,
) -> None:  # fmt: skip
    latents, ropes, full, empty = keys
    passed_weights, passed_factors, given, taken = passed
    narrow: constexpr = product_layout(BLOCK)
    wide: constexpr = product_layout(HALF)
    by_query: constexpr = gl.SliceLayout(1, narrow)
    query, column = gl.arange(0, BLOCK, by_query), gl.arange(0, BLOCK, gl.SliceLayout(0, narrow))[None, :]
    visible = gl.load(lengths + (first_query + query) // HEADS, query < targets[3], end)[:, None]
    peak = gl.full([BLOCK], -1e30, gl.float32, by_query)  # finite: a query may see none of this piece
    mass, total = gl.zeros([BLOCK], gl.float32, by_query), gl.zeros([BLOCK, HALF], gl.float32, wide)
    turns = gl.cdiv(end - start, BLOCK)
    for turn in range(turns):
        stage, first = await_full(full, turn), start + turn * BLOCK
        latent, rope = latents.index(stage).reshape([BLOCK, LATENT]), ropes.index(stage).reshape([BLOCK, ROPE])
        zero = first >> 30  # not to the compiler, which would keep every address of the queries in a register
        scores = gl.zeros([BLOCK, BLOCK], gl.float32, narrow)
        scores = warpgroup_mma(q[1].index(zero), rope.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(q[0].index(zero), latent.permute((1, 0)), scores)
        if first + 2 * BLOCK > end:  # a group's queries see all but its last few keys
            key = gl.minimum(first, end - BLOCK) + column
            scores = gl.where((key >= first) & (key < visible), scores, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
        fade, weights = gl.exp2(peak - new_peak), gl.exp2(scores * SCALE - new_peak[:, None])
        short = weights.to(latent.dtype)
        await_empty(taken, turn)
        passed_weights.store(short)
        passed_factors.store(fade)
        fence_async_shared()
        signal(given, turn)
        mass, peak = mass * fade + gl.sum(weights, 1), new_peak
        total *= gl.convert_layout(fade, gl.SliceLayout(1, wide))[:, None]
        short = gl.convert_layout(short, gl.DotOperandLayout(0, wide, 2))
        total = warpgroup_mma(short, latent.slice(0, HALF, 1), total)
        signal(empty, turn)
    mass = gl.maximum(mass, 1e-30)
    await_empty(taken, turns)
    passed_factors.store(1 / mass)
    signal(given, turns)
    _store_half(total * gl.convert_layout(1 / mass, gl.SliceLayout(1, wide))[:, None], targets, 0)
    gl.store(targets[2] + query, peak + gl.log2(mass), query < targets[3])


@gluon.jit
def _mix_and_load(
    keys: Shared, passed: Shared, targets: Pointer, source: Pointer, page_table: Pointer, start: Value, end: Value,
    PAGE: constexpr,
) -> None:  # fmt: skip
    latents, _ropes, full, empty = keys
    passed_weights, passed_factors, given, taken = passed
    wide: constexpr = product_layout(HALF)
    total, turns = gl.zeros([BLOCK, HALF], gl.float32, wide), gl.cdiv(end - start, BLOCK)
    for turn in range(turns):
        later = start + (turn + 2) * BLOCK
        block = _block_of(page_table, later, end, PAGE)
        await_full(given, turn)
        total *= passed_factors.load(gl.SliceLayout(1, wide))[:, None]
        latent = latents.index(await_full(full, turn)).reshape([BLOCK, LATENT])
        total = warpgroup_mma(passed_weights, latent.slice(HALF, HALF, 1), total)
        signal(taken, turn)
        _load_keys(keys, source, block, end - later, await_full(empty, turn))
    await_full(given, turns)
    _store_half(total * passed_factors.load(gl.SliceLayout(1, wide))[:, None], targets, HALF)


@gluon.jit
def _load_queries(
    q: Pointer, first_query: Value, live: Value, TOKEN: constexpr, HEAD: constexpr, HEADS: constexpr, WIDTH: constexpr
) -> Shared:
    layout: constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row, column = gl.arange(0, BLOCK, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    q += ((first_query + row) // HEADS * TOKEN + (first_query + row) % HEADS * HEAD)[:, None] + column[None, :]
    buffer = gl.allocate_shared_memory(q.dtype.element_ty, [1, BLOCK, WIDTH], swizzled(16))
    scattered_load(buffer.index(0), q, (row < live)[:, None])
    return buffer


@gluon.jit
def _attend_wide_piece(
    q: Pointer, q_rope: Pointer, latent_blocks: Pointer, rope_blocks: Pointer, page_table: Pointer,
    rows: Pointer, lengths: Pointer, pieces: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, GROUP_SIZE: constexpr, PAGE: constexpr, SCALE: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    queries: constexpr = GROUP_SIZE * HEADS  # of a group, counted by token and then by head
    blocks: constexpr = (queries + BLOCK - 1) // BLOCK
    piece, skipped = gl.program_id(0) // blocks, gl.program_id(0) % blocks * BLOCK
    group, start = gl.load(pieces + 4 * piece), gl.load(pieces + 4 * piece + 1)
    end, siblings = gl.load(pieces + 4 * piece + 2), gl.load(pieces + 4 * piece + 3)
    page_table += gl.load(rows + group * GROUP_SIZE) * TABLE_ROW
    first_block, second_block = _block_of(page_table, start, end, PAGE), _block_of(page_table, start + BLOCK, end, PAGE)
    dtype: constexpr = q.dtype.element_ty
    keys = (
        gl.allocate_shared_memory(dtype, [2, 1, BLOCK, LATENT], swizzled(16, 3)),
        gl.allocate_shared_memory(dtype, [2, 1, BLOCK, ROPE], swizzled(16, 3)),
        new_barriers(2, 1),
        new_barriers(2, 1),
    )
    passed = (
        gl.allocate_shared_memory(dtype, [BLOCK, BLOCK], swizzled(16)),
        gl.allocate_shared_memory(gl.float32, [BLOCK], PLAIN),
        new_barriers(1, 1),
        new_barriers(1, 1),
    )
    fence_async_shared()
    sync_warps()
    await_inputs(PDL)
    source, first_query = (latent_blocks, rope_blocks), group * queries + skipped
    live = gl.where(siblings > 0, queries - skipped, 0)
    _load_keys(keys, source, first_block, end - start, 0)
    both = (
        _load_queries(q, first_query, live, Q_TOKEN, Q_HEAD, HEADS, LATENT),
        _load_queries(q_rope, first_query, live, ROPE_TOKEN, ROPE_HEAD, HEADS, ROPE),
    )
    async_copy.commit_group()
    _load_keys(keys, source, second_block, end - start - BLOCK, 1)
    async_copy.wait_group(0)
    fence_async_shared()
    place = piece * queries + skipped
    targets = out + first_query * LATENT, partial + place * LATENT, partial_lse + place, live, siblings == 1
    gl.warp_specialize(
        [
            (_score_and_mix, (both, keys, passed, targets, lengths, first_query, start, end, HEADS, SCALE)),
            (_mix_and_load, (keys, passed, targets, source, page_table, start, end, PAGE)),
        ],
        [4], [232],
    )  # fmt: skip


def attend_wide_pieces(
    q: Tensor, q_rope: Tensor, cache: Tensor, plan: PagedQueries, scale: float, partial: Tensor, partial_lse: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    assert plan.pieces is not None
    heads, block, entry = q.shape[1], BLOCK.value, cache.shape[2]
    shape, strides = [cache.shape[0] // block, block, entry], [block * entry, entry, 1]
    launch(
        _attend_wide_piece, (ceil_div(plan.group_size * heads, block) * plan.pieces.shape[0],),
        q, q_rope, *(describe(cache, shape, strides, [1, block, part.shape[2]]) for part in (q, q_rope)),
        plan.page_table, plan.rows, plan.lengths, plan.pieces, partial, partial_lse, out,
        Q_TOKEN=q.stride(0), Q_HEAD=q.stride(1), ROPE_TOKEN=q_rope.stride(0), ROPE_HEAD=q_rope.stride(1),
        TABLE_ROW=plan.page_table.stride(0), HEADS=heads, GROUP_SIZE=plan.group_size, PAGE=plan.page_size,
        SCALE=scale * math.log2(math.e), num_warps=4,
    )  # fmt: skip
