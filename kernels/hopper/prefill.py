"""`prefill_attention` in 16 bits, for heads of 64 or 128 columns.

A program stays on its multiprocessor and takes one tile and head after another. Two groups of warps have half of
the tile's queries each: while one works out a softmax, the other has the tensor cores, for a block's scores and the
values of the block before. Only a tile's last block of keys needs a mask, and it comes first.
"""

import math

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..backend import Pointer, Value, await_inputs, ceil_div, launch, multiprocessors
from ..prefill_attention import HEADS_TOGETHER, TILE_QUERIES, Keys
from .rings import Shared, await_empty, await_full, bulk_load, describe, new_barriers, product_layout, signal

BLOCK = gl.constexpr(TILE_QUERIES)  # also of keys
HALF = gl.constexpr(TILE_QUERIES // 2)
KEYS_TOGETHER = 1 << 16  # keys x heads that the L2 cache holds. The more heads run together, the more even the load.


@gluon.jit
def _find_work(
    work: Pointer, round: Value, HEADS: constexpr, CAUSAL: constexpr
) -> tuple[Value, Value, Value, Value, Value, Value]:
    """(head, first query, queries, first key, keys that the first query sees, keys that the last one sees)

    Tiles come heaviest first, so every other round deals them backwards.
    """
    tiles, tile_count, _, together = work
    programs = gl.num_programs(0)
    item = round * programs + gl.where(round % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    head = item // (tile_count * together) * together + item % together
    tile = tiles + item // together % tile_count * 4
    count, seen = gl.load(tile + 1, head < HEADS, 0), gl.load(tile + 3)
    return head, gl.load(tile), count, gl.load(tile + 2), seen, seen + (count - 1) * CAUSAL


@gluon.jit
def _new_ring(STAGES: constexpr, main: Pointer, rope: Pointer) -> Shared:
    """(buffers, the rope part's buffers, full, empty). With no rope part, the buffers stand twice."""
    buffers = gl.allocate_shared_memory(main.dtype, [STAGES, 1, BLOCK, main.block_shape[2]], main.layout)
    ropes = buffers
    if rope is not None:
        ropes = gl.allocate_shared_memory(rope.dtype, [STAGES, 1, BLOCK, rope.block_shape[2]], rope.layout)
    return buffers, ropes, new_barriers(STAGES, 1), new_barriers(STAGES, 2)


@gluon.jit
def _fill(
    ring: Shared, turn: Value, main: Pointer, rope: Pointer, first: Value, rows: Value, column: Value,
    rope_column: Value,
) -> None:  # fmt: skip
    """Fewer `rows` than a block are shifted to the buffer's end. The copy fills in zeros before them."""
    stage, row = await_empty(ring[3], turn), gl.minimum(rows - BLOCK, 0)
    landed = ring[2].index(stage)
    mbarrier.expect(landed, main.block_type.nbytes + (0 if rope is None else rope.block_type.nbytes))
    bulk_load(main, [first, row, column], landed, ring[0].index(stage))
    if rope is not None:
        bulk_load(rope, [first, row, rope_column], landed, ring[1].index(stage))


@gluon.jit
def _load_blocks(
    rings: Shared, work: Pointer, q: Pointer, q_rope: Pointer, key: Pointer, rope: Pointer, value: Pointer,
    K_HEAD: constexpr, V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, CAUSAL: constexpr,
) -> None:  # fmt: skip
    width: constexpr = q.block_shape[2]
    q_head: constexpr = width + (0 if rope is None else rope.block_shape[2])
    tile_turn, turn = 0, 0
    for round in range(work[2]):
        head, first_query, count, first_key, _, end = _find_work(work, round, HEADS, CAUSAL)
        if count > 0:
            _fill(rings[0], tile_turn, q, q_rope, first_query, count, head * q_head, head * q_head + width)
            for first in range((end - 1) // BLOCK * BLOCK, -1, -BLOCK):
                _fill(rings[1], turn, key, rope, first_key + first, end - first, head // SHARING * K_HEAD, 0)
                _fill(rings[2], turn, value, None, first_key + first, end - first, head // SHARING * V_HEAD, 0)
                turn += 1
            tile_turn += 1


@gluon.jit
def _matrix(buffers: Shared, stage: Value) -> Shared:
    return buffers.index(stage).reshape([BLOCK, buffers.shape[3]])


@gluon.jit
def _start_scores(queries: Shared, keys: Shared, turn: Value, SKIP: constexpr, ROPE: constexpr) -> Value:
    stage, scores = await_full(keys[2], turn), gl.zeros([HALF, BLOCK], gl.float32, product_layout(BLOCK))
    for part in gl.static_range(1 + ROPE):
        q, k = _matrix(queries[part], 0).slice(SKIP, HALF), _matrix(keys[part], stage).permute((1, 0))
        scores = warpgroup_mma(q, k, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _soften(scores: Value, peak: Value, mass: Value, SCALE: constexpr) -> tuple[Value, Value, Value, Value]:
    """(weights, what earlier terms fade by, peak, mass)"""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
    fade, weights = gl.exp2(peak - new_peak), gl.exp2(scores * SCALE - new_peak[:, None])
    return weights, fade, new_peak, mass * fade + gl.sum(weights, 1)


@gluon.jit
def _attend_tiles(
    rings: Shared, work: Pointer, out: Pointer, lse: Pointer, SKIP: constexpr,
    HEADS: constexpr, ROPE: constexpr, SCALE: constexpr, CAUSAL: constexpr,
) -> None:  # fmt: skip
    """Takes each tile's HALF rows after the first SKIP."""
    queries, keys, values = rings
    width: constexpr = values[0].shape[3]
    dtype: constexpr = out.dtype.element_ty
    by_query: constexpr = gl.SliceLayout(1, product_layout(BLOCK))
    layout: constexpr = product_layout(width)
    by_row: constexpr = gl.SliceLayout(1, layout)
    operand: constexpr = gl.DotOperandLayout(0, layout, 2)
    tile_turn, turn = 0, 0
    for round in range(work[2]):
        head, first_query, count, _, seen, end = _find_work(work, round, HEADS, CAUSAL)
        if count > 0:
            await_full(queries[2], tile_turn)
            scores = _start_scores(queries, keys, turn, SKIP, ROPE)
            query = gl.arange(0, HALF, by_query) + (SKIP - BLOCK + count)  # negative: the row is not this tile's
            place = (first_query + query).to(gl.int64) * HEADS + head
            cells = out + gl.convert_layout(place, by_row)[:, None] * width
            cells += gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
            live = gl.convert_layout(query >= 0, by_row)[:, None]
            if CAUSAL:
                peak, mass = gl.full([HALF], -1e30, gl.float32, by_query), gl.zeros([HALF], gl.float32, by_query)
                total = gl.zeros([HALF, width], gl.float32, layout)
            else:
                peak, mass = gl.load(lse + place, query >= 0, 0.0), gl.full([HALF], 1.0, gl.float32, by_query)
                total = gl.load(cells, live, 0.0).to(gl.float32)
            first = (end - 1) // BLOCK * BLOCK
            key = gl.arange(0, BLOCK, gl.SliceLayout(0, product_layout(BLOCK)))[None, :] + (end - BLOCK)
            scores = warpgroup_mma_wait(0, [scores])
            signal(keys[3], turn)
            scores = gl.where((key >= first) & (key < seen + query[:, None] * CAUSAL), scores, -float("inf"))
            weights, fade, peak, mass = _soften(scores, peak, mass, SCALE)
            short = gl.convert_layout(weights.to(dtype), operand)
            total *= gl.convert_layout(fade, by_row)[:, None]
            for _block in range(first // BLOCK):
                pending = _start_scores(queries, keys, turn + 1, SKIP, ROPE)
                mixing = warpgroup_mma(short, _matrix(values[0], await_full(values[2], turn)), total, is_async=True)
                scores = warpgroup_mma_wait(1, [pending])
                signal(keys[3], turn + 1)
                weights, fade, peak, mass = _soften(scores, peak, mass, SCALE)
                total, short = warpgroup_mma_wait(0, [mixing, short])
                signal(values[3], turn)
                short = gl.convert_layout(weights.to(dtype), operand)
                total *= gl.convert_layout(fade, by_row)[:, None]
                turn += 1
            signal(queries[3], tile_turn)
            total = warpgroup_mma(short, _matrix(values[0], await_full(values[2], turn)), total)
            signal(values[3], turn)
            gl.store(cells, (total * gl.convert_layout(1 / mass, by_row)[:, None]).to(dtype), live)
            gl.store(lse + place, peak + gl.log2(mass), query >= 0)
            tile_turn, turn = tile_turn + 1, turn + 1


@gluon.jit(do_not_specialize=["tile_count", "together"])
def _pipelined_prefill(
    q: Pointer, q_rope: Pointer, key: Pointer, rope: Pointer, value: Pointer, tiles: Pointer, out: Pointer,
    lse: Pointer, tile_count: Value, together: Value,
    K_HEAD: constexpr, V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, SCALE: constexpr, CAUSAL: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    rings = _new_ring(1, q, q_rope), _new_ring(2, key, rope), _new_ring(2, value, None)
    rounds = gl.cdiv(tile_count * gl.cdiv(HEADS, together) * together, gl.num_programs(0))
    work = tiles, tile_count, rounds, together
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_attend_tiles, (rings, work, out, lse, 0, HEADS, rope is not None, SCALE, CAUSAL)),
            (_attend_tiles, (rings, work, out, lse, HALF, HEADS, rope is not None, SCALE, CAUSAL)),
            (_load_blocks, (rings, work, q, q_rope, key, rope, value, K_HEAD, V_HEAD, HEADS, SHARING, CAUSAL)),
        ],
        [4, 1], [232, 40],
    )  # fmt: skip


def _windows(x: Tensor | None, width: int) -> TensorDescriptor | None:
    """[first token, a block of tokens from there, all heads' columns]: the windows overlap."""
    if x is None or not width:
        return None
    row = x.shape[-1] + ((x.shape[1] - 1) * x.stride(1) if x.dim() == 3 else 0)
    return describe(x, [x.shape[0], TILE_QUERIES, row], [x.stride(0), x.stride(0), 1], [1, TILE_QUERIES, width])


def pipelined_prefill(
    q: Tensor, keys: Keys, tiles: Tensor, softmax_scale: float, causal: bool, out: Tensor, lse: Tensor
) -> None:
    (key, rope, value), heads = keys, q.shape[1]
    width, rope_width = key.shape[2], q.shape[2] - key.shape[2]
    turns = min(ceil_div(heads, HEADS_TOGETHER), ceil_div(heads * key.shape[0], KEYS_TOGETHER))
    launch(
        _pipelined_prefill, (min(multiprocessors(), tiles.shape[0] * heads),),
        _windows(q, width), _windows(q, rope_width), _windows(key, width), _windows(rope, rope_width),
        _windows(value, value.shape[2]), tiles, out, lse, tiles.shape[0], ceil_div(heads, turns),
        K_HEAD=key.stride(1), V_HEAD=value.stride(1), HEADS=heads, SHARING=heads // key.shape[1],
        SCALE=softmax_scale * math.log2(math.e), CAUSAL=int(causal), num_warps=4, maxnreg=168,
    )  # fmt: skip
