"""`paged_attention`'s pieces for DeepSeek's latent cache in 16 bits, when 64 queries or so share their keys.

The result is too wide for one group of warps, so two take half of its columns each. The first computes the
scores and passes their weights on; the second also loads. The queries and two blocks of keys fill the shared memory.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, warpgroup_mma

from ..backend import Pointer, Value, await_inputs, launch
from ..paged_attention import keys_of_turn, keys_skipped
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
def _slot_of(span: Pointer, first: Value, PAGE: constexpr, STRIPED: constexpr) -> Value:
    """Where the piece's key `first` lies in the cache."""
    block_table, _, end, stripe = span
    key = first + keys_skipped(first, stripe, STRIPED) if STRIPED else first
    return gl.load(block_table + key // PAGE, first < end, 0) * PAGE + key % PAGE


@gluon.jit
def _load_keys(keys: Shared, source: Pointer, slot: Value, left: Value, stage: Value) -> None:
    """With fewer keys `left` than a block, the copy runs off the end of an earlier window, and fills in zeros."""
    latents, ropes, full, _ = keys
    if left > 0:
        gap, landed = gl.maximum(BLOCK - left, 0), full.index(stage)
        mbarrier.expect(landed, 2 * BLOCK * (LATENT + ROPE))
        bulk_load(source[0], [slot - gap, gap, 0], landed, latents.index(stage))
        bulk_load(source[1], [slot - gap, gap, LATENT], landed, ropes.index(stage))


@gluon.jit
def _places(query: Value, first_query: Value, HEADS: constexpr, STRIPED: constexpr) -> Value:
    """Of queries' results, from the first one's. A token's striped pieces lie together."""
    tokens_on = (first_query % HEADS + query) // HEADS
    return query + tokens_on * (STRIPED - 1) * HEADS if STRIPED else query


@gluon.jit
def _store_half(result: Value, targets: Pointer, COLUMN: constexpr, HEADS: constexpr, STRIPED: constexpr) -> None:
    out, partial, _, first_query, live, alone = targets
    query = gl.arange(0, BLOCK, gl.SliceLayout(1, result.type.layout))[:, None]
    column = COLUMN + gl.arange(0, HALF, gl.SliceLayout(0, result.type.layout))[None, :]
    cell = _places(query, first_query, HEADS, STRIPED) * LATENT + column
    if alone:
        gl.store(out + cell, result.to(out.dtype.element_ty), query < live)
    else:
        gl.store(partial + cell, result, query < live)


@gluon.jit
def _score_and_mix(
    q: Shared, keys: Shared, passed: Shared, targets: Pointer, span: Pointer, seq_lens: Pointer,
    HEADS: constexpr, SCALE: constexpr, STRIPED: constexpr,
) -> None:  # fmt: skip
    latents, ropes, full, empty = keys
    passed_weights, passed_factors, given, taken = passed
    start, end, first_query, live = span[1], span[2], targets[3], targets[4]
    narrow: constexpr = product_layout(BLOCK)
    wide: constexpr = product_layout(HALF)
    by_query: constexpr = gl.SliceLayout(1, narrow)
    query, column = gl.arange(0, BLOCK, by_query), gl.arange(0, BLOCK, gl.SliceLayout(0, narrow))[None, :]
    seq_lens = gl.load(seq_lens + (first_query + query) // HEADS, query < live, 0)[:, None]
    if STRIPED:
        seq_lens = keys_of_turn(seq_lens, span[3], STRIPED)
    seq_lens = gl.minimum(seq_lens, end)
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
            scores = gl.where(first + column < seq_lens, scores, -float("inf"))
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
    _store_half(total * gl.convert_layout(1 / mass, gl.SliceLayout(1, wide))[:, None], targets, 0, HEADS, STRIPED)
    gl.store(targets[2] + _places(query, first_query, HEADS, STRIPED), peak + gl.log2(mass), query < live)


@gluon.jit
def _mix_and_load(
    keys: Shared, passed: Shared, targets: Pointer, span: Pointer, source: Pointer,
    HEADS: constexpr, PAGE: constexpr, STRIPED: constexpr,
) -> None:  # fmt: skip
    latents, _ropes, full, empty = keys
    passed_weights, passed_factors, given, taken = passed
    start, end = span[1], span[2]
    wide: constexpr = product_layout(HALF)
    total, turns = gl.zeros([BLOCK, HALF], gl.float32, wide), gl.cdiv(end - start, BLOCK)
    for turn in range(turns):
        later = start + (turn + 2) * BLOCK
        slot = _slot_of(span, later, PAGE, STRIPED)
        await_full(given, turn)
        total *= passed_factors.load(gl.SliceLayout(1, wide))[:, None]
        latent = latents.index(await_full(full, turn)).reshape([BLOCK, LATENT])
        total = warpgroup_mma(passed_weights, latent.slice(HALF, HALF, 1), total)
        signal(taken, turn)
        _load_keys(keys, source, slot, end - later, await_full(empty, turn))
    await_full(given, turns)
    _store_half(total * passed_factors.load(gl.SliceLayout(1, wide))[:, None], targets, HALF, HEADS, STRIPED)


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
    q: Pointer, q_rope: Pointer, latent_windows: Pointer, rope_windows: Pointer, block_table: Pointer,
    rows: Pointer, seq_lens: Pointer, splits: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, GROUP_SIZE: constexpr, PAGE: constexpr, SCALE: constexpr, STRIPED: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The arguments are `_attend_piece`'s. Queries are counted by token and then by head."""
    blocks: constexpr = (GROUP_SIZE * HEADS + BLOCK - 1) // BLOCK
    piece, skipped = gl.program_id(0) // blocks, gl.program_id(0) % blocks * BLOCK
    if STRIPED:
        first_token, stripe = gl.load(splits + piece // STRIPED), piece % STRIPED
        size = gl.load(splits + piece // STRIPED + 1) - first_token
        start, alone = 0 * size, size < 0
        end = keys_of_turn(gl.load(seq_lens + first_token + size - 1, size > 0, 0), stripe, STRIPED)
        place = ((first_token + skipped // HEADS).to(gl.int64) * STRIPED + stripe) * HEADS + skipped % HEADS
    else:
        first_token, start = gl.load(splits + 4 * piece) * GROUP_SIZE, gl.load(splits + 4 * piece + 1)
        end, alone, size, stripe = (
            gl.load(splits + 4 * piece + 2),
            gl.load(splits + 4 * piece + 3) == 1,
            GROUP_SIZE,
            piece,
        )
        place = piece.to(gl.int64) * GROUP_SIZE * HEADS + skipped
    span = block_table + gl.load(rows + first_token, end > 0, 0) * TABLE_ROW, start, end, stripe
    first_slot, second_slot = _slot_of(span, start, PAGE, STRIPED), _slot_of(span, start + BLOCK, PAGE, STRIPED)
    first_query, live = first_token * HEADS + skipped, size * HEADS - skipped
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
    if (end > 0) & (live > 0):
        source = latent_windows, rope_windows
        _load_keys(keys, source, first_slot, end - start, 0)
        both = (
            _load_queries(q, first_query, live, Q_TOKEN, Q_HEAD, HEADS, LATENT),
            _load_queries(q_rope, first_query, live, ROPE_TOKEN, ROPE_HEAD, HEADS, ROPE),
        )
        async_copy.commit_group()
        _load_keys(keys, source, second_slot, end - start - BLOCK, 1)
        async_copy.wait_group(0)
        fence_async_shared()
        targets = out + first_query * LATENT, partial + place * LATENT, partial_lse + place, first_query, live, alone
        gl.warp_specialize(
            [
                (_score_and_mix, (both, keys, passed, targets, span, seq_lens, HEADS, SCALE, STRIPED)),
                (_mix_and_load, (keys, passed, targets, span, source, HEADS, PAGE, STRIPED)),
            ],
            [4], [232],
        )  # fmt: skip


def attend_wide_pieces(
    programs: int, q: Tensor, q_rope: Tensor, cache: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    slots, _, entry = cache.shape
    # [first slot, a block of slots from there, columns]: the windows overlap.
    windows = [
        describe(cache, [slots, BLOCK.value, entry], [entry, entry, 1], [1, BLOCK.value, part.shape[2]])
        for part in (q, q_rope)
    ]
    launch(_attend_wide_piece, (programs,), q, q_rope, *windows, *tensors, num_warps=4, **constants)
