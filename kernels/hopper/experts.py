"""Both expert GEMMs, in 16 bits or in DeepSeek's 128 x 128 block FP8, where the first quantises for the second.

The bits are those of the general kernels. A tile is 128 tokens by two blocks of weight rows: smaller ones are
bound by the L2 cache. One producer warpgroup loads weights with TMA and gathers tokens with cp.async; two consumers
run the WGMMAs. The kernel is persistent, and programs draw tiles from one counter, so that tiles which share weights
run at the same time. The down GEMM does not wait for all of the first: it starts on each SM that falls free, with
the experts that are finished.
"""

from typing import Any, NamedTuple

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

from ..act_quant import LIMITS, QuantizedActs, divide, scale_for, to_eight_bits, values_and_scales
from ..activation import silu_and_mul
from ..backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    launch,
    multiprocessors,
    prefetch,
    start_next,
    triton_dtype,
)
from ..matrices import Matrices, is_block_fp8
from ..quantized_gemm import scale_and_add
from ..routing import Assignment
from .rings import (
    PLAIN,
    Shared,
    await_empty,
    await_full,
    cp_async,
    mma_layout,
    new_barriers,
    signal,
    swizzled,
    sync_warps,
    tma_descriptor,
    tma_load,
)

BLOCK = gl.constexpr(128)  # of weight rows; also a tile's tokens
HALF = gl.constexpr(64)  # the tokens of one consumer
STAGES = gl.constexpr(4)
STEP_BYTES = 128  # a stage holds this much of each row
TOGETHER = gl.constexpr(8)  # tiles that take a block of weights in turn
LIMIT = gl.constexpr(LIMITS[torch.float8_e4m3fn])
NOTE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Ring(NamedTuple):
    inputs: Shared
    input_scales: Shared
    weights: Shared
    notes: Shared  # a tile's first stage carries (tokens, first packed row, first member, first weight row)
    full: Shared
    empty: Shared


class ConsumerTensors(NamedTuple):
    """A tuple in a kernel cannot hold None, so `out` stands in for scales that are not there."""

    out: Pointer
    out_scales: Pointer
    weight_scales: Pointer
    members: Pointer
    topk_weights: Pointer
    finished: Pointer  # [experts] the halves of tiles that the first GEMM has stored


class ProducerTensors(NamedTuple):
    counts: Pointer
    members: Pointer
    matrices: Pointer  # what the TMA descriptor describes
    tickets: Pointer
    finished: Pointer


@gluon.jit
def _add(a: Value, b: Value) -> Value:
    return a + b


@gluon.jit
def _prefetch_step(first: Pointer, APART: constexpr, K: constexpr, BLOCK_K: constexpr, PDL: constexpr) -> None:
    """A tile's weights for one K step, from the `first` of them on."""
    thread = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    cells = first + (thread // 2 * K + thread % 2 * (BLOCK_K // 2))
    for part in gl.static_range(4):
        prefetch(cells + (part // 2 * APART + part % 2 * HALF) * K, PDL)


@gluon.jit
def _producer(
    ring: Ring, x: Pointer, x_scales: Pointer, values: Pointer, tensors: ProducerTensors, tokens: Value,
    EXPERTS: constexpr, BLOCK_E: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    counts, members, matrices, tickets, finished = tensors
    blocks: constexpr = N // BLOCK if GATED else N // (2 * BLOCK)
    block_k: constexpr = ring.inputs.shape[2]
    by_row: constexpr = gl.BlockedLayout([1, block_k // 8], [4, 8], [4, 1], [1, 0])
    m = gl.arange(0, BLOCK, gl.SliceLayout(1, by_row))
    k = gl.arange(0, block_k, gl.SliceLayout(0, by_row))
    one_each = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    field = gl.arange(0, 4, NOTE)
    every = gl.arange(0, BLOCK_E, gl.BlockedLayout([1], [32], [4], [0]))
    ends = gl.associative_scan(gl.cdiv(gl.load(counts + every, every < EXPERTS, 0), BLOCK) * blocks, 0, _add)
    turn = 0
    overlaps = turn == 0  # the first GEMM may still be running
    total = gl.max(ends, 0)
    drawn = gl.program_id(0)
    while drawn < total:
        # Shared experts come last and are compute-bound: every fourth tile is from the end, so that they run beside
        # tiles that are memory-bound.
        ticket = gl.where(drawn % 4 == 3, total - 1 - drawn // 4, drawn - drawn // 4)
        before = ends <= ticket
        expert = gl.sum(before.to(gl.int32), 0)
        rows_before = gl.sum(gl.load(counts + every, before, 0), 0)
        count = gl.load(counts + expert)
        ticket -= gl.max(gl.where(before, ends, 0), 0)
        tiles_before = ticket // (TOGETHER * blocks) * TOGETHER
        ticket %= TOGETHER * blocks
        together = gl.minimum(gl.cdiv(count, BLOCK) - tiles_before, TOGETHER)
        done = (tiles_before + ticket % together) * BLOCK
        block = ticket // together
        left = count - done
        first_row = rows_before + done
        member = expert * tokens + done
        weight_row = expert * 2 * N + block * BLOCK if GATED else expert * N + block * 2 * BLOCK
        if GATED:
            rows = gl.load(members + member + m, m < left, 0) // PICKS
            scale_rows = gl.load(members + member + one_each, one_each < left, 0) // PICKS
        else:
            rows = first_row + m
            scale_rows = first_row + one_each
            if overlaps:
                # Asking takes time, so it ends after the steps of one tile of the first GEMM.
                stored = gl.atomic_add(finished + expert, 0, sem="acquire")
                overlaps = (stored == gl.cdiv(count, HALF) * (K // BLOCK)) & (turn < N // block_k)
                if not overlaps:
                    await_inputs(PDL)
        source = x + rows.to(gl.int64)[:, None] * K + k[None, :]
        matrix, matrix_row = (2 * expert, block * BLOCK) if GATED else (weight_row // BLOCK, 0)
        note = gl.where(field < 2, gl.where(field == 0, left, first_row), gl.where(field == 2, member, weight_row))
        ring.notes.index(await_empty(ring.empty, turn)).store(note)
        sync_warps()
        for column in range(0, K, block_k):
            stage = await_empty(ring.empty, turn)
            landed = ring.full.index(stage)
            # Where memory is the limit, it is 4% faster if it is asked for two steps of a long row at once.
            if (column % (2 * block_k) == 0) & (column + block_k < K) & (count <= BLOCK) & (2 * block_k < K):
                following = matrices + weight_row.to(gl.int64) * K + column + block_k
                _prefetch_step(following, N if GATED else BLOCK, K, block_k, PDL)
            mbarrier.expect(landed, values.block_type.nbytes)
            tma_load(values, [matrix, matrix_row, column], landed, ring.weights.index(stage))
            cp_async(ring.inputs.index(stage), source + column, (m < left)[:, None])
            if x_scales is not None:
                cp_async(ring.input_scales.index(stage), x_scales + scale_rows, one_each < left)
                scale_rows += tokens if GATED else tokens * PICKS
            async_copy.mbarrier_arrive(landed, increment_count=False)
            turn += 1
        drawn = gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed")
    stage = await_empty(ring.empty, turn)  # a note of no tokens ends the consumers
    ring.notes.index(stage).store(0 * field)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    signal(ring.full, turn)


@gluon.jit
def _read_note(ring: Ring, turn: Value) -> tuple[Value, Value, Value, Value]:
    note = ring.notes.index(await_full(ring.full, turn)).load(NOTE)
    field = gl.arange(0, 4, NOTE)
    return (
        gl.sum(gl.where(field == 0, note, 0), 0), gl.sum(gl.where(field == 1, note, 0), 0),
        gl.sum(gl.where(field == 2, note, 0), 0), gl.sum(gl.where(field == 3, note, 0), 0),
    )  # fmt: skip


@gluon.jit
def _plain_mainloop(ring: Ring, turn: Value, SKIP: constexpr, STEPS: constexpr) -> tuple[Value, Value]:
    acc = gl.zeros([HALF, 2 * BLOCK], gl.float32, mma_layout(2 * BLOCK))
    for step in range(STEPS):
        stage = await_full(ring.full, turn + step)
        b = ring.weights.index(stage).reshape([2 * BLOCK, ring.inputs.shape[2]])
        acc = warpgroup_mma(ring.inputs.index(stage).slice(SKIP, HALF), b.permute((1, 0)), acc)
        signal(ring.empty, turn + step)
    first, second = gl.split(gl.permute(gl.reshape(acc, [HALF, 2, BLOCK]), [0, 2, 1]))
    return gl.convert_layout(first, mma_layout(BLOCK)), gl.convert_layout(second, mma_layout(BLOCK))


@gluon.jit
def _scaled_mainloop(
    ring: Ring, turn: Value, first_scales: Pointer, second_scales: Pointer, SKIP: constexpr, STEPS: constexpr
) -> tuple[Value, Value]:
    layout: constexpr = mma_layout(BLOCK, 32)
    unset = gl.zeros([HALF, BLOCK], gl.float32, layout)
    first = unset
    second = unset
    for step in range(STEPS):
        first_scale = gl.load(first_scales + step)
        second_scale = gl.load(second_scales + step)
        stage = await_full(ring.full, turn + step)
        a = ring.inputs.index(stage).slice(SKIP, HALF)
        b = ring.weights.index(stage).reshape([2 * BLOCK, BLOCK])
        a_scale = ring.input_scales.index(stage).slice(SKIP, HALF).load(gl.SliceLayout(1, layout))[:, None]
        product = warpgroup_mma(a, b.slice(0, BLOCK).permute((1, 0)), unset, use_acc=False)
        first = scale_and_add(first, product, a_scale * first_scale, True)
        product = warpgroup_mma(a, b.slice(BLOCK, BLOCK).permute((1, 0)), unset, use_acc=False)
        signal(ring.empty, turn + step)
        second = scale_and_add(second, product, a_scale * second_scale, True)
    return first, second


@gluon.jit
def _consumer(
    ring: Ring, tensors: ConsumerTensors, tokens: Value, SKIP: constexpr, PICKS: constexpr, N: constexpr, K: constexpr,
    GATED: constexpr, CLAMP: constexpr, POWER_OF_TWO: constexpr, DTYPE: constexpr,
) -> None:  # fmt: skip
    """Takes each tile's HALF tokens after the first SKIP."""
    out, out_scales, weight_scales, members, topk_weights, finished = tensors
    steps: constexpr = K // ring.inputs.shape[2]
    layout: constexpr = mma_layout(BLOCK, ring.inputs.shape[2] // 4)
    stored: constexpr = gl.BlockedLayout([1, 128 // out.dtype.element_ty.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    m = SKIP + gl.arange(0, HALF, gl.SliceLayout(1, layout))
    row = SKIP + gl.arange(0, HALF, gl.SliceLayout(1, stored))
    n = gl.arange(0, BLOCK, gl.SliceLayout(0, stored))
    turn = 0
    count, first_row, member, weight_row = _read_note(ring, turn)
    while count > 0:
        if count <= SKIP:
            for step in range(steps):
                await_full(ring.full, turn + step)
                signal(ring.empty, turn + step)
        else:
            if not GATED:
                weight = gl.load(topk_weights + gl.load(members + member + m, m < count, 0))[:, None]
            if ring.inputs.dtype == DTYPE:
                first, second = _plain_mainloop(ring, turn, SKIP, steps)
            else:
                scales = weight_scales + weight_row // BLOCK * steps
                apart: constexpr = (N // BLOCK if GATED else 1) * steps
                first, second = _scaled_mainloop(ring, turn, scales, scales + apart, SKIP, steps)

            column = gl.multiple_of(weight_row % N, BLOCK)
            live = (row < count)[:, None]
            if GATED:
                inner = silu_and_mul(first, second, CLAMP).to(DTYPE)
                if ring.inputs.dtype != DTYPE:
                    scale = scale_for(gl.max(gl.abs(inner.to(gl.float32)), 1), LIMIT, POWER_OF_TWO)
                    gl.store(out_scales + column // BLOCK * tokens * PICKS + first_row + m, scale, m < count)
                    inner = to_eight_bits(divide(inner.to(gl.float32), scale[:, None]), gl.float8e4nv, LIMIT)
                target = out + (first_row + row).to(gl.int64)[:, None] * N + column + n[None, :]
                gl.store(target, gl.convert_layout(inner, stored), live)
                sync_warps()
                gl.atomic_add(finished + weight_row // (2 * N), 1, sem="release")
            else:
                pick = gl.load(members + member + row, row < count, 0)
                target = out + pick.to(gl.int64)[:, None] * N + column + n[None, :]
                gl.store(target, gl.convert_layout((first * weight).to(DTYPE), stored), live)
                gl.store(target + BLOCK, gl.convert_layout((second * weight).to(DTYPE), stored), live)
        turn += steps
        count, first_row, member, weight_row = _read_note(ring, turn)


@gluon.jit(do_not_specialize=["tokens"])
def _pipelined_expert_gemm(
    x: Pointer, x_scales: Pointer, values: Pointer, matrices: Pointer, scales: Pointer, out: Pointer,
    out_scales: Pointer, counts: Pointer, members: Pointer, topk_weights: Pointer, counters: Pointer, tokens: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr, POWER_OF_TWO: constexpr,
    CLAMP: constexpr, DTYPE: constexpr, BLOCK_E: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """GATED: gathers tokens and writes rows packed by expert. Otherwise: reads those, scatters to picks."""
    block_k: constexpr = values.block_shape[2]
    input_layout: constexpr = swizzled(values.dtype.primitive_bitwidth)
    ring = Ring(
        inputs=gl.allocate_shared_memory(values.dtype, [STAGES, BLOCK, block_k], input_layout),
        input_scales=gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK], PLAIN),
        weights=gl.allocate_shared_memory(values.dtype, [STAGES, 2, BLOCK, block_k], values.layout),
        notes=gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN),
        full=new_barriers(STAGES, 128 + 1),  # each producer thread's cp.async, and the TMA load
        empty=new_barriers(STAGES, 2),
    )
    finished = counters + 2
    consumed = ConsumerTensors(
        out=out,
        out_scales=out if out_scales is None else out_scales,
        weight_scales=out if scales is None else scales,
        members=members,
        topk_weights=topk_weights,
        finished=finished,
    )
    produced = ProducerTensors(counts, members, matrices, tickets=counters + GATED, finished=finished)
    if GATED:
        await_inputs(PDL)
    else:  # the first GEMM has waited for the routing, and for the last reader of the memory of `out`
        start_next(PDL)
    gl.warp_specialize(
        [
            (_consumer, (ring, consumed, tokens, 0, PICKS, N, K, GATED, CLAMP, POWER_OF_TWO, DTYPE)),
            (_consumer, (ring, consumed, tokens, HALF, PICKS, N, K, GATED, CLAMP, POWER_OF_TWO, DTYPE)),
            (_producer, (ring, x, x_scales, values, produced, tokens, EXPERTS, BLOCK_E, PICKS, N, K, GATED, PDL)),
        ],
        [4, 4], [224, 56],
    )  # fmt: skip
    if not GATED:
        await_inputs(PDL)


@gluon.jit
def _clear(counters: Pointer, COUNT: constexpr, BLOCK_E: constexpr, PDL: constexpr) -> None:
    """torch's own kernel would break the chain of dependent launches."""
    every = gl.arange(0, BLOCK_E, gl.BlockedLayout([1], [32], [4], [0]))
    start_next(PDL)
    await_inputs(PDL)
    gl.store(counters + every, 0, every < COUNT)


def suits(x: Tensor, gate_up: Matrices, down: Matrices) -> bool:
    plain = isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    if x.element_size() != 2 or not (plain or (is_block_fp8(gate_up) and is_block_fp8(down))):
        return False
    hidden, width = (down if isinstance(down, Tensor) else down.values).shape[1:]
    return hidden % (2 * BLOCK.value) == width % BLOCK.value == 0


def _launch_gemm(
    x: Tensor | QuantizedActs,
    matrix: Matrices,
    out: Tensor | QuantizedActs,
    assignment: Assignment,
    counters: Tensor,
    **constants: Any,
) -> None:
    values, scales = (matrix, None) if isinstance(matrix, Tensor) else (matrix.values, matrix.scales)
    result, out_scales = values_and_scales(out)
    tokens, picks = assignment.topk_ids.shape
    experts, rows, k = values.shape
    n = result.shape[-1]
    apart = n if constants["GATED"] else BLOCK.value  # the rows between a tile's two blocks
    block = [2, BLOCK.value, STEP_BYTES // values.element_size()]
    weights = tma_descriptor(values, [experts * rows // apart, apart, k], [apart * k, k, 1], block)
    launch(
        _pipelined_expert_gemm, (multiprocessors(),), *values_and_scales(x), weights, values, scales, result,
        out_scales, assignment.counts, assignment.members, assignment.topk_weights, counters, tokens,
        EXPERTS=experts, PICKS=picks, N=n, K=k, BLOCK_E=block_for(experts, 128), num_warps=4, maxnreg=168, **constants,
    )  # fmt: skip


def pipelined_experts(
    x: Tensor | QuantizedActs, gate_up: Matrices, down: Matrices, assignment: Assignment, out: Tensor, clamp: float
) -> Tensor:
    """Fill and return `out`, [tokens, picks, hidden]."""
    rows = assignment.topk_ids.numel()
    act_quant = None if isinstance(down, Tensor) else down.act_quant
    width = down.shape[2] if isinstance(down, Tensor) else down.columns
    inner = act_quant.allocate(out, rows, width) if act_quant else out.new_empty(rows, width)
    counters = assignment.counts.new_empty(2 + len(assignment.counts))  # each GEMM's tickets, then `finished`
    launch(_clear, (1,), counters, COUNT=len(counters), BLOCK_E=block_for(len(counters), 128))
    constants = {
        "POWER_OF_TWO": bool(act_quant and act_quant.power_of_two),
        "DTYPE": triton_dtype(out.dtype),
    }
    _launch_gemm(x, gate_up, inner, assignment, counters, GATED=True, CLAMP=clamp, **constants)
    _launch_gemm(inner, down, out, assignment, counters, GATED=False, CLAMP=0.0, **constants)
    return out
