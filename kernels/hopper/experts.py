"""Both expert GEMMs, in 16 bits or in DeepSeek's FP8 with blocks of 128 x 128, where the first rounds for the second.

The bits are those of the general kernels. A tile is 128 tokens by two blocks of weight rows: smaller ones are
bound by the L2 cache. Programs draw tiles from one counter, so that tiles which share weights run at the same time.
"""

from typing import Any

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

from ..act_quant import LIMITS, QuantizedActs, scale_for, to_eight_bits
from ..backend import Pointer, Value, await_inputs, block_for, launch, multiprocessors
from ..matrices import Matrices
from ..quantized_gemm import scale_and_add
from ..routing import Assignment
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

BLOCK = gl.constexpr(128)  # of weight rows; also a tile's tokens
HALF = gl.constexpr(64)  # the tokens of one multiplying group
STAGES, STEP_BYTES = gl.constexpr(4), 128  # a stage holds this much of each row
TOGETHER = gl.constexpr(8)  # tiles that take a block of weights in turn
LIMIT = gl.constexpr(LIMITS[torch.float8_e4m3fn])
# A tile's first stage carries a note: (tokens, first packed row, place among the members, first weight row).
NOTE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _add(a: Value, b: Value) -> Value:
    return a + b


@gluon.jit
def _load_tiles(
    ring: Shared, x: Pointer, x_scales: Pointer, values: Pointer, routing: Pointer, tokens: Value,
    EXPERTS: constexpr, BLOCK_E: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr,
) -> None:  # fmt: skip
    inputs, input_scales, weights, notes, full, empty = ring
    counts, members, counter = routing
    blocks: constexpr = N // BLOCK if GATED else N // (2 * BLOCK)
    depth: constexpr = inputs.shape[2]
    by_row: constexpr = gl.BlockedLayout([1, depth // 8], [4, 8], [4, 1], [1, 0])
    m, k = gl.arange(0, BLOCK, gl.SliceLayout(1, by_row)), gl.arange(0, depth, gl.SliceLayout(0, by_row))
    one_each, field = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0])), gl.arange(0, 4, NOTE)
    every = gl.arange(0, BLOCK_E, gl.BlockedLayout([1], [32], [4], [0]))
    ends = gl.associative_scan(gl.cdiv(gl.load(counts + every, every < EXPERTS, 0), BLOCK) * blocks, 0, _add)
    turn, total, drawn = 0, gl.max(ends, 0), gl.program_id(0)
    while drawn < total:
        # Shared experts come last and are bound by arithmetic: every fourth tile is from the end, so that they
        # run beside tiles that are bound by memory.
        ticket = gl.where(drawn % 4 == 3, total - 1 - drawn // 4, drawn - drawn // 4)
        before = ends <= ticket
        expert, rows_before = gl.sum(before.to(gl.int32), 0), gl.sum(gl.load(counts + every, before, 0), 0)
        count, ticket = gl.load(counts + expert), ticket - gl.max(gl.where(before, ends, 0), 0)
        tiles_before, ticket = ticket // (TOGETHER * blocks) * TOGETHER, ticket % (TOGETHER * blocks)
        together = gl.minimum(gl.cdiv(count, BLOCK) - tiles_before, TOGETHER)
        done, block = (tiles_before + ticket % together) * BLOCK, ticket // together
        left, first_row, place = count - done, rows_before + done, expert * tokens + done
        weight_row = expert * 2 * N + block * BLOCK if GATED else expert * N + block * 2 * BLOCK
        if GATED:
            rows = gl.load(members + place + m, m < left, 0) // PICKS
            scale_rows = gl.load(members + place + one_each, one_each < left, 0) // PICKS
        else:
            rows, scale_rows = first_row + m, first_row + one_each
        source = x + rows.to(gl.int64)[:, None] * K + k[None, :]
        matrix, matrix_row = (2 * expert, block * BLOCK) if GATED else (weight_row // BLOCK, 0)
        note = gl.where(field < 2, gl.where(field == 0, left, first_row), gl.where(field == 2, place, weight_row))
        notes.index(await_empty(empty, turn)).store(note)
        sync_warps()
        for column in range(0, K, depth):
            stage = await_empty(empty, turn)
            landed = full.index(stage)
            mbarrier.expect(landed, values.block_type.nbytes)
            bulk_load(values, [matrix, matrix_row, column], landed, weights.index(stage))
            scattered_load(inputs.index(stage), source + column, (m < left)[:, None])
            if x_scales is not None:
                scattered_load(input_scales.index(stage), x_scales + scale_rows, one_each < left)
                scale_rows += tokens if GATED else tokens * PICKS
            async_copy.mbarrier_arrive(landed, increment_count=False)
            turn += 1
        drawn = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    stage = await_empty(empty, turn)  # a note of no tokens ends the other groups
    notes.index(stage).store(0 * field)
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
    signal(full, turn)


@gluon.jit
def _read_note(notes: Shared, full: Shared, turn: Value) -> tuple[Value, Value, Value, Value]:
    note, field = notes.index(await_full(full, turn)).load(NOTE), gl.arange(0, 4, NOTE)
    return (
        gl.sum(gl.where(field == 0, note, 0), 0), gl.sum(gl.where(field == 1, note, 0), 0),
        gl.sum(gl.where(field == 2, note, 0), 0), gl.sum(gl.where(field == 3, note, 0), 0),
    )  # fmt: skip


@gluon.jit
def _divide(x: Value, by: Value) -> Value:
    """What `div_rn` gives, with one division for each row: a product by the reciprocal, corrected once."""
    reciprocal = gl.div_rn(gl.full_like(by, 1.0), by)
    estimate = x * reciprocal
    return gl.fma(gl.fma(-estimate, by, x), reciprocal, estimate)


@gluon.jit
def _plain_products(ring: Shared, turn: Value, SKIP: constexpr, STEPS: constexpr) -> tuple[Value, Value]:
    inputs, _, weights, _notes, full, empty = ring
    total = gl.zeros([HALF, 2 * BLOCK], gl.float32, product_layout(2 * BLOCK))
    for step in range(STEPS):
        stage = await_full(full, turn + step)
        b = weights.index(stage).reshape([2 * BLOCK, inputs.shape[2]])
        total = warpgroup_mma(inputs.index(stage).slice(SKIP, HALF), b.permute((1, 0)), total)
        signal(empty, turn + step)
    first, second = gl.split(gl.permute(gl.reshape(total, [HALF, 2, BLOCK]), [0, 2, 1]))
    return gl.convert_layout(first, product_layout(BLOCK)), gl.convert_layout(second, product_layout(BLOCK))


@gluon.jit
def _scaled_products(
    ring: Shared, turn: Value, first_scales: Pointer, second_scales: Pointer, SKIP: constexpr, STEPS: constexpr
) -> tuple[Value, Value]:
    inputs, input_scales, weights, _notes, full, empty = ring
    layout: constexpr = product_layout(BLOCK, 32)
    unset = gl.zeros([HALF, BLOCK], gl.float32, layout)
    first, second = unset, unset
    for step in range(STEPS):
        first_scale, second_scale = gl.load(first_scales + step), gl.load(second_scales + step)
        stage = await_full(full, turn + step)
        a, b = inputs.index(stage).slice(SKIP, HALF), weights.index(stage).reshape([2 * BLOCK, BLOCK])
        a_scale = input_scales.index(stage).slice(SKIP, HALF).load(gl.SliceLayout(1, layout))[:, None]
        product = warpgroup_mma(a, b.slice(0, BLOCK).permute((1, 0)), unset, use_acc=False)
        first = scale_and_add(first, product, a_scale * first_scale, True)
        product = warpgroup_mma(a, b.slice(BLOCK, BLOCK).permute((1, 0)), unset, use_acc=False)
        signal(empty, turn + step)
        second = scale_and_add(second, product, a_scale * second_scale, True)
    return first, second


@gluon.jit
def _multiply_tiles(
    ring: Shared, tensors: Pointer, tokens: Value, SKIP: constexpr, PICKS: constexpr, N: constexpr, K: constexpr,
    GATED: constexpr, POWER_OF_TWO: constexpr, DTYPE: constexpr,
) -> None:  # fmt: skip
    """Takes each tile's HALF tokens after the first SKIP."""
    inputs, _, _weights, notes, full, empty = ring
    out, members, routing_weights = tensors[0], tensors[3], tensors[4]
    steps: constexpr = K // inputs.shape[2]
    layout: constexpr = product_layout(BLOCK, inputs.shape[2] // 4)
    stored: constexpr = gl.BlockedLayout([1, 128 // out.dtype.element_ty.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    m = SKIP + gl.arange(0, HALF, gl.SliceLayout(1, layout))
    row, n = SKIP + gl.arange(0, HALF, gl.SliceLayout(1, stored)), gl.arange(0, BLOCK, gl.SliceLayout(0, stored))
    turn = 0
    count, first_row, place, weight_row = _read_note(notes, full, turn)
    while count > 0:
        if count <= SKIP:
            for step in range(steps):
                await_full(full, turn + step)
                signal(empty, turn + step)
        else:
            if not GATED:
                weight = gl.load(routing_weights + gl.load(members + place + m, m < count, 0))[:, None]
            if inputs.dtype == DTYPE:
                first, second = _plain_products(ring, turn, SKIP, steps)
            else:
                scales = tensors[2] + weight_row // BLOCK * steps
                apart: constexpr = (N // BLOCK if GATED else 1) * steps
                first, second = _scaled_products(ring, turn, scales, scales + apart, SKIP, steps)

            column, live = gl.multiple_of(weight_row % N, BLOCK), (row < count)[:, None]
            if GATED:
                inner = (first * (1 / (1 + gl.exp(-first))) * second).to(DTYPE)
                if inputs.dtype != DTYPE:
                    scale = scale_for(gl.max(gl.abs(inner.to(gl.float32)), 1), LIMIT, POWER_OF_TWO)
                    gl.store(tensors[1] + column // BLOCK * tokens * PICKS + first_row + m, scale, m < count)
                    inner = to_eight_bits(_divide(inner.to(gl.float32), scale[:, None]), gl.float8e4nv, LIMIT)
                target = out + (first_row + row).to(gl.int64)[:, None] * N + column + n[None, :]
                gl.store(target, gl.convert_layout(inner, stored), live)
            else:
                pick = gl.load(members + place + row, row < count, 0)
                target = out + pick.to(gl.int64)[:, None] * N + column + n[None, :]
                gl.store(target, gl.convert_layout((first * weight).to(DTYPE), stored), live)
                gl.store(target + BLOCK, gl.convert_layout((second * weight).to(DTYPE), stored), live)
        turn += steps
        count, first_row, place, weight_row = _read_note(notes, full, turn)


@gluon.jit(do_not_specialize=["tokens"])
def _pipelined_expert_gemm(
    x: Pointer, x_scales: Pointer, values: Pointer, scales: Pointer, out: Pointer, out_scales: Pointer,
    counts: Pointer, members: Pointer, routing_weights: Pointer, counter: Pointer, tokens: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr, POWER_OF_TWO: constexpr,
    DTYPE: constexpr, BLOCK_E: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """GATED: gathers tokens and writes rows packed by expert. Otherwise: reads those, scatters to picks."""
    depth: constexpr = values.block_shape[2]
    ring = (
        gl.allocate_shared_memory(values.dtype, [STAGES, BLOCK, depth], swizzled(values.dtype.primitive_bitwidth)),
        gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], PLAIN),
        gl.allocate_shared_memory(values.dtype, [STAGES, 2, BLOCK, depth], values.layout),
        gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN),
        new_barriers(STAGES, 128 + 1),  # each loading thread's copies, and the bulk copy
        new_barriers(STAGES, 2),
    )
    # A tuple cannot hold None, so `out` stands in for scales that are not there.
    tensors = (
        out,
        out if out_scales is None else out_scales,
        out if scales is None else scales,
        members,
        routing_weights,
    )
    routing = counts, members, counter
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_multiply_tiles, (ring, tensors, tokens, 0, PICKS, N, K, GATED, POWER_OF_TWO, DTYPE)),
            (_multiply_tiles, (ring, tensors, tokens, HALF, PICKS, N, K, GATED, POWER_OF_TWO, DTYPE)),
            (_load_tiles, (ring, x, x_scales, values, routing, tokens, EXPERTS, BLOCK_E, PICKS, N, K, GATED)),
        ],
        [4, 4], [224, 56],
    )  # fmt: skip


def _is_block_fp8(matrix: Matrices) -> bool:
    if isinstance(matrix, Tensor) or not (act_quant := matrix.act_quant):
        return False
    groups = matrix.row_group, matrix.column_group, act_quant.group
    return act_quant.dtype == torch.float8_e4m3fn and act_quant.static is None and groups == (BLOCK.value,) * 3


def suits(x: Tensor, gate_up: Matrices, down: Matrices) -> bool:
    plain = isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    if x.element_size() != 2 or not (plain or (_is_block_fp8(gate_up) and _is_block_fp8(down))):
        return False
    hidden, width = (down if isinstance(down, Tensor) else down.values).shape[1:]
    return hidden % (2 * BLOCK.value) == width % BLOCK.value == 0


def _launch_gemm(
    x: Tensor | QuantizedActs, matrix: Matrices, out: Tensor | QuantizedActs, assignment: Assignment, counter: Tensor,
    **constants: Any,
) -> None:  # fmt: skip
    values, scales = (matrix, None) if isinstance(matrix, Tensor) else (matrix.values, matrix.scales)
    sources, results = (part if isinstance(part, QuantizedActs) else (part, None) for part in (x, out))
    (tokens, picks), (experts, rows, k), n = assignment.topk_ids.shape, values.shape, results[0].shape[-1]
    apart = n if constants["GATED"] else BLOCK.value  # the rows between a tile's two blocks
    block = [2, BLOCK.value, STEP_BYTES // values.element_size()]
    launch(
        _pipelined_expert_gemm, (multiprocessors(),),
        *sources, describe(values, [experts * rows // apart, apart, k], [apart * k, k, 1], block), scales, *results,
        assignment.counts, assignment.members, assignment.topk_weights, counter, tokens,
        EXPERTS=experts, PICKS=picks, N=n, K=k, BLOCK_E=block_for(experts, 128), num_warps=4, maxnreg=168, **constants,
    )  # fmt: skip


def pipelined_experts(
    x: Tensor | QuantizedActs, gate_up: Matrices, down: Matrices, assignment: Assignment, out: Tensor
) -> Tensor:
    """Fill and return `out`, [tokens, picks, hidden]."""
    rows, act_quant = assignment.topk_ids.numel(), None if isinstance(down, Tensor) else down.act_quant
    width = down.shape[2] if isinstance(down, Tensor) else down.columns
    inner = act_quant.allocate(out, rows, width) if act_quant else out.new_empty(rows, width)
    counters = assignment.counts.new_zeros(2, 4)  # each on 16 bytes
    constants = {
        "POWER_OF_TWO": bool(act_quant and act_quant.power_of_two),
        "DTYPE": getattr(gl, str(out.dtype).removeprefix("torch.")),
    }
    _launch_gemm(x, gate_up, inner, assignment, counters[0], GATED=True, **constants)
    _launch_gemm(inner, down, out, assignment, counters[1], GATED=False, **constants)
    return out
