"""`prefill_attention` in 16 bits, for heads of 64 or 128 columns.

The kernel is persistent: a program takes one tile and head after another. One warp is the TMA producer. Two consumer
warpgroups have half of the tile's queries each: while one works out a softmax, the other runs the WGMMAs for a block's
scores and for the values of the block before. Only a tile's last block of keys needs a mask, and it comes first.
"""

import math
from typing import NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..attention_common import HEADS_TOGETHER, TILE_QUERIES, prefix_split, softmax_step
from ..backend import Pointer, Value, await_inputs, ceil_div, launch, multiprocessors
from .rings import Shared, await_empty, await_full, mma_layout, new_barriers, signal, tma_descriptor, tma_load

BLOCK = gl.constexpr(TILE_QUERIES)  # also of keys
HALF = gl.constexpr(TILE_QUERIES // 2)
KEYS_TOGETHER = 1 << 16  # keys x heads that the L2 cache holds. The more heads run together, the more even the load.


class Ring(NamedTuple):
    """Of queries, keys or values."""

    main: Shared
    rope: Shared  # with no rope part, `main` again
    full: Shared
    empty: Shared


class Schedule(NamedTuple):
    tiles: Pointer  # from `tile_segments`
    slots: Value  # tiles x splits
    splits: Value
    waves: Value
    together: Value  # heads


@gluon.jit
def _find_work(
    schedule: Schedule, wave: Value, HEADS: constexpr, CAUSAL: constexpr
) -> tuple[Value, Value, Value, Value, Value, Value, Value]:
    """(head, first query, first output, queries, first key, keys that the first and that the last query sees)

    Tiles come heaviest first, so every other wave takes them backwards.
    """
    tiles, slots, splits, _, together = schedule
    programs = gl.num_programs(0)
    item = wave * programs + gl.where(wave % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    head = item // (slots * together) * together + item % together
    slot = item // together % slots
    tile = tiles + (slot if CAUSAL else slot // splits) * 4
    count = gl.load(tile + 1, head < HEADS, 0)
    seen = gl.load(tile + 3)
    first_query = gl.load(tile)
    first_key = gl.load(tile + 2)
    first_output = first_query
    if not CAUSAL:
        before, seen = prefix_split(seen, slot % splits, splits)
        first_key += before
        count = gl.where(seen > 0, count, 0)
        first_output = gl.where(splits > 1, slot * BLOCK, first_query)
    return head, first_query, first_output, count, first_key, seen, seen + (count - 1) * CAUSAL


@gluon.jit
def _new_ring(STAGES: constexpr, main: Pointer, rope: Pointer) -> Ring:
    buffers = gl.allocate_shared_memory(main.dtype, [STAGES, 1, BLOCK, main.block_shape[2]], main.layout)
    ropes = buffers
    if rope is not None:
        ropes = gl.allocate_shared_memory(rope.dtype, [STAGES, 1, BLOCK, rope.block_shape[2]], rope.layout)
    return Ring(main=buffers, rope=ropes, full=new_barriers(STAGES, 1), empty=new_barriers(STAGES, 2))


@gluon.jit
def _fill(
    ring: Ring, turn: Value, main: Pointer, rope: Pointer, first: Value, rows: Value, column: Value, rope_column: Value
) -> None:
    """Fewer `rows` than a block are shifted to the buffer's end. TMA fills in zeros before them."""
    stage = await_empty(ring.empty, turn)
    row = gl.minimum(rows - BLOCK, 0)
    landed = ring.full.index(stage)
    mbarrier.expect(landed, main.block_type.nbytes + (0 if rope is None else rope.block_type.nbytes))
    tma_load(main, [first, row, column], landed, ring.main.index(stage))
    if rope is not None:
        tma_load(rope, [first, row, rope_column], landed, ring.rope.index(stage))


@gluon.jit
def _producer(
    rings: Shared, schedule: Schedule, q: Pointer, q_rope: Pointer, key: Pointer, rope: Pointer, value: Pointer,
    K_HEAD: constexpr, V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, CAUSAL: constexpr,
) -> None:  # fmt: skip
    queries, keys, values = rings
    width: constexpr = q.block_shape[2]
    q_head: constexpr = width + (0 if rope is None else rope.block_shape[2])
    tile_turn = 0
    turn = 0
    for wave in range(schedule.waves):
        head, first_query, _output, count, first_key, _, end = _find_work(schedule, wave, HEADS, CAUSAL)
        if count > 0:
            _fill(queries, tile_turn, q, q_rope, first_query, count, head * q_head, head * q_head + width)
            for first in range((end - 1) // BLOCK * BLOCK, -1, -BLOCK):
                _fill(keys, turn, key, rope, first_key + first, end - first, head // SHARING * K_HEAD, 0)
                _fill(values, turn, value, None, first_key + first, end - first, head // SHARING * V_HEAD, 0)
                turn += 1
            tile_turn += 1


@gluon.jit
def _matrix(buffers: Shared, stage: Value) -> Shared:
    return buffers.index(stage).reshape([BLOCK, buffers.shape[3]])


@gluon.jit
def _start_scores(queries: Ring, keys: Ring, turn: Value, SKIP: constexpr, ROPE: constexpr) -> Value:
    stage = await_full(keys.full, turn)
    scores = gl.zeros([HALF, BLOCK], gl.float32, mma_layout(BLOCK))
    for part in gl.static_range(2 if ROPE else 1):
        q = _matrix(queries.rope if part else queries.main, 0).slice(SKIP, HALF)
        k = _matrix(keys.rope if part else keys.main, stage).permute((1, 0))
        scores = warpgroup_mma(q, k, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _consumer(
    rings: Shared, schedule: Schedule, out: Pointer, lse: Pointer, SKIP: constexpr,
    HEADS: constexpr, ROPE: constexpr, SCALE: constexpr, CAUSAL: constexpr,
) -> None:  # fmt: skip
    """Takes each tile's HALF rows after the first SKIP."""
    queries, keys, values = rings
    width: constexpr = values.main.shape[3]
    dtype: constexpr = out.dtype.element_ty
    by_query: constexpr = gl.SliceLayout(1, mma_layout(BLOCK))
    layout: constexpr = mma_layout(width)
    by_row: constexpr = gl.SliceLayout(1, layout)
    operand: constexpr = gl.DotOperandLayout(0, layout, 2)
    tile_turn = 0
    turn = 0
    for wave in range(schedule.waves):
        head, _query, first_output, count, _, seen, end = _find_work(schedule, wave, HEADS, CAUSAL)
        if count > 0:
            await_full(queries.full, tile_turn)
            scores = _start_scores(queries, keys, turn, SKIP, ROPE)
            query = gl.arange(0, HALF, by_query) + (SKIP - BLOCK + count)  # negative: the row is not this tile's
            index = (first_output + query).to(gl.int64) * HEADS + head
            cells = out + gl.convert_layout(index, by_row)[:, None] * width
            cells += gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
            live = gl.convert_layout(query >= 0, by_row)[:, None]
            if CAUSAL:
                row_max = gl.full([HALF], -1e30, gl.float32, by_query)
                row_sum = gl.zeros([HALF], gl.float32, by_query)
                acc = gl.zeros([HALF, width], gl.float32, layout)
            else:
                row_max = gl.load(lse + index, (query >= 0) & (schedule.splits == 1), -1e30)
                row_sum = gl.full([HALF], 1.0, gl.float32, by_query)
                acc = gl.load(cells, live & (schedule.splits == 1), 0.0).to(gl.float32)
            first = (end - 1) // BLOCK * BLOCK
            key = gl.arange(0, BLOCK, gl.SliceLayout(0, mma_layout(BLOCK)))[None, :] + (end - BLOCK)
            scores = warpgroup_mma_wait(0, [scores])
            signal(keys.empty, turn)
            scores = gl.where((key >= first) & (key < seen + query[:, None] * CAUSAL), scores, -float("inf"))
            probs, rescale, row_max = softmax_step(scores, row_max, SCALE)
            row_sum = row_sum * rescale + gl.sum(probs, 1)
            short_probs = gl.convert_layout(probs.to(dtype), operand)
            acc *= gl.convert_layout(rescale, by_row)[:, None]
            for _block in range(first // BLOCK):
                next_scores = _start_scores(queries, keys, turn + 1, SKIP, ROPE)
                v = _matrix(values.main, await_full(values.full, turn))
                next_acc = warpgroup_mma(short_probs, v, acc, is_async=True)
                scores = warpgroup_mma_wait(1, [next_scores])
                signal(keys.empty, turn + 1)
                probs, rescale, row_max = softmax_step(scores, row_max, SCALE)
                row_sum = row_sum * rescale + gl.sum(probs, 1)
                acc, short_probs = warpgroup_mma_wait(0, [next_acc, short_probs])
                signal(values.empty, turn)
                short_probs = gl.convert_layout(probs.to(dtype), operand)
                acc *= gl.convert_layout(rescale, by_row)[:, None]
                turn += 1
            signal(queries.empty, tile_turn)
            acc = warpgroup_mma(short_probs, _matrix(values.main, await_full(values.full, turn)), acc)
            signal(values.empty, turn)
            gl.store(cells, (acc * gl.convert_layout(1 / row_sum, by_row)[:, None]).to(dtype), live)
            gl.store(lse + index, row_max + gl.log2(row_sum), query >= 0)
            tile_turn += 1
            turn += 1


@gluon.jit(do_not_specialize=["slots", "splits", "together"])
def _pipelined_prefill(
    q: Pointer, q_rope: Pointer, key: Pointer, rope: Pointer, value: Pointer, tiles: Pointer, out: Pointer,
    lse: Pointer, slots: Value, splits: Value, together: Value,
    K_HEAD: constexpr, V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, SCALE: constexpr, CAUSAL: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    rings = _new_ring(1, q, q_rope), _new_ring(2, key, rope), _new_ring(2, value, None)
    waves = gl.cdiv(slots * gl.cdiv(HEADS, together) * together, gl.num_programs(0))
    schedule = Schedule(tiles=tiles, slots=slots, splits=splits, waves=waves, together=together)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consumer, (rings, schedule, out, lse, 0, HEADS, rope is not None, SCALE, CAUSAL)),
            (_consumer, (rings, schedule, out, lse, HALF, HEADS, rope is not None, SCALE, CAUSAL)),
            (_producer, (rings, schedule, q, q_rope, key, rope, value, K_HEAD, V_HEAD, HEADS, SHARING, CAUSAL)),
        ],
        [4, 1], [232, 40],
    )  # fmt: skip


def _windows(x: Tensor | None, width: int) -> TensorDescriptor | None:
    """[first token, a block of tokens from there, all heads' columns]: the windows overlap."""
    if x is None or not width:
        return None
    row = x.shape[-1] + ((x.shape[1] - 1) * x.stride(1) if x.dim() == 3 else 0)
    return tma_descriptor(x, [x.shape[0], TILE_QUERIES, row], [x.stride(0), x.stride(0), 1], [1, TILE_QUERIES, width])


def pipelined_prefill(
    q: Tensor,
    keys: tuple[Tensor, Tensor | None, Tensor],
    tiles: Tensor,
    softmax_scale: float,
    causal: bool,
    splits: int,
    out: Tensor,
    lse: Tensor,
) -> None:
    key, rope, value = keys
    heads = q.shape[1]
    width = key.shape[2]
    rope_width = q.shape[2] - width
    slots = tiles.shape[0] * splits
    head_groups = min(ceil_div(heads, HEADS_TOGETHER), ceil_div(heads * key.shape[0], KEYS_TOGETHER))
    launch(
        _pipelined_prefill, (min(multiprocessors(), slots * heads),),
        _windows(q, width), _windows(q, rope_width), _windows(key, width), _windows(rope, rope_width),
        _windows(value, value.shape[2]), tiles, out, lse, slots, splits, ceil_div(heads, head_groups),
        K_HEAD=key.stride(1), V_HEAD=value.stride(1), HEADS=heads, SHARING=heads // key.shape[1],
        SCALE=softmax_scale * math.log2(math.e), CAUSAL=int(causal), num_warps=4, maxnreg=168,
    )  # fmt: skip
