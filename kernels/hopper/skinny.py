"""Skinny GEMMs: a few tokens against weights in 16 bits or in 128 x 128 block FP8, dense or by expert.

These are bound by latency. So a program asks TMA for its weights while the kernels before it still run, and a matrix
of some megabytes is in shared memory by the time that its input exists. The weights are the WGMMA's A operand.
A K step is 128 bytes of each row, and a stage of the ring holds a few steps.
"""

from functools import partial
from typing import NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..act_quant import QuantizedActs, values_and_scales
from ..backend import Pointer, Value, await_inputs, block_for, ceil_div, launch, multiprocessors
from ..matrices import Matrices, is_block_fp8
from ..routing import Assignment
from ..split_k import new_partials, sum_splits
from .rings import (
    PLAIN,
    Shared,
    await_full,
    cp_async,
    mma_layout,
    new_barriers,
    swizzled,
    sync_warps,
)
from .skinny_tiles import EXPERT_TOKENS, MOST_TOKENS, ROWS, STEP_BYTES, find_tile, load_stage, picks_of, steps_of

SCALE_BLOCK = gl.constexpr(128)
SM_BYTES = 216 << 10  # of shared memory, less the scales and what CUDA keeps
MOST_INPUT_BYTES = 128 << 10  # a program holds all of its input
MOST_DENSE_BYTES = 32 << 20  # of a matrix
SPLIT_COLUMNS = 2048  # a longer K is split
MOST_TOGETHER = 4  # programs on an SM that are counted on


class Schedule(NamedTuple):
    tokens: int  # the MMA's N
    steps: int  # of a stage
    turns: int  # a program's stages in all
    stages: int
    splits: int  # of K


@gluon.jit
def _add_products(acc: Value, a: Shared, b: Shared, factors: Shared, turn: Value) -> Value:
    """One stage. `factors` are the scales of the weights and of the tokens, each [turns, steps x tokens]."""
    tokens: constexpr = acc.shape[1]
    steps: constexpr = b.shape[0] // tokens
    products = ()
    for step in gl.static_range(steps):
        weights = a.slice(step * ROWS, ROWS)
        inputs = b.slice(step * tokens, tokens).permute((1, 0))
        if factors is None:
            acc = warpgroup_mma(weights, inputs, acc, is_async=True)
        else:
            product = warpgroup_mma(weights, inputs, gl.zeros_like(acc), use_acc=False, is_async=True)
            products += (product,)  # type: ignore[assignment]
    if factors is None:
        acc = warpgroup_mma_wait(0, [acc])
    else:
        by_token: constexpr = gl.SliceLayout(0, acc.type.layout)
        scales = ()
        for step in gl.static_range(steps):
            scale = factors[0].index(turn).slice(step * tokens, tokens).load(by_token)
            scale *= factors[1].index(turn).slice(step * tokens, tokens).load(by_token)
            scales += (scale,)  # type: ignore[assignment]
        products = warpgroup_mma_wait(0, products)
        for step in gl.static_range(steps):
            acc += products[step] * scales[step][None, :]
    return acc


@gluon.jit(do_not_specialize=["tokens", "x_rows"])
def _skinny_gemm(
    x: Pointer, x_scales: Pointer, values: Pointer, scales: Pointer, out: Pointer, tokens: Value, x_rows: Value,
    topk_ids: Pointer, topk_weights: Pointer, counts: Pointer, members: Pointer,
    N: constexpr, K: constexpr, X_STRIDE: constexpr, OUT_STRIDE: constexpr, PICKS: constexpr, BLOCK_M: constexpr,
    TURNS: constexpr, STAGES: constexpr, GROUP_ROWS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid is (picks, blocks of rows, splits), and `out` is [tokens or picks, splits, N].

    PICKS picks share a row of x. Each GROUP_ROWS rows of the matrix take their own K columns of it.
    """
    steps: constexpr = values.block_shape[0]
    block_k: constexpr = values.block_shape[2]
    all_steps: constexpr = K // block_k
    ring = gl.allocate_shared_memory(values.dtype, [STAGES, steps, ROWS, block_k], values.layout)
    input_layout: constexpr = swizzled(values.dtype.primitive_bitwidth)
    inputs = gl.allocate_shared_memory(values.dtype, [TURNS, steps * BLOCK_M, block_k], input_layout)
    if scales is None:
        factors: constexpr = None
    else:
        factors = (
            gl.allocate_shared_memory(gl.float32, [TURNS, steps * BLOCK_M], PLAIN),
            gl.allocate_shared_memory(gl.float32, [TURNS, steps * BLOCK_M], PLAIN),
        )
    full = new_barriers(STAGES, 1)
    fence_async_shared()
    sync_warps()

    first_row = gl.program_id(1) * ROWS
    first_step = gl.program_id(2) * (TURNS * steps)
    x += first_row // GROUP_ROWS * K
    # The down GEMM may read the routing early: the first GEMM has waited for that.
    if topk_ids is not None and topk_weights is None:
        await_inputs(PDL)
    if topk_ids is None:
        expert = 0 * first_row
        live = tokens
    else:
        expert, members, live = find_tile(topk_ids, counts, members, tokens)
    if expert < 0:
        await_inputs(PDL)
    else:
        # Small loads go first: behind the weights they would take microseconds.
        cell = gl.arange(0, steps * BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
        if scales is not None:
            row_scales = scales + (expert * gl.cdiv(N, SCALE_BLOCK) + first_row // SCALE_BLOCK) * all_steps
            for turn in range(TURNS):
                group = first_step + turn * steps + cell // BLOCK_M
                cp_async(factors[0].index(turn), row_scales + group, group < all_steps)
        by_row: constexpr = gl.BlockedLayout([1, block_k // 8], [4, 8], [4, 1], [1, 0])
        line = gl.arange(0, steps * BLOCK_M, gl.SliceLayout(1, by_row))
        k = gl.arange(0, block_k, gl.SliceLayout(0, by_row))[None, :]
        layout: constexpr = mma_layout(BLOCK_M, block_k // 4)
        m = gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))
        x_row = picks_of(members, line % BLOCK_M, live) // PICKS
        scale_row = picks_of(members, cell % BLOCK_M, live) // PICKS
        out_row = picks_of(members, m, live)
        for turn in range(STAGES):
            load_stage(values, ring, full, turn, first_step, expert * N + first_row)
        weight = 1.0 if topk_weights is None else gl.load(topk_weights + out_row)[None, :]
        await_inputs(PDL)
        for turn in range(TURNS):
            step = first_step + turn * steps + line // BLOCK_M
            inside = (line % BLOCK_M < live) & (step < all_steps)
            cp_async(inputs.index(turn), x + (x_row * X_STRIDE + step * block_k)[:, None] + k, inside[:, None])
            if scales is not None:
                group = first_step + turn * steps + cell // BLOCK_M
                inside_cell = (cell % BLOCK_M < live) & (group < all_steps)
                cp_async(factors[1].index(turn), x_scales + group * x_rows + scale_row, inside_cell)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()

        acc = gl.zeros([ROWS, BLOCK_M], gl.float32, layout)
        for turn in range(TURNS):
            stage = ring.index(await_full(full, turn)).reshape([steps * ROWS, block_k])
            acc = _add_products(acc, stage, inputs.index(turn), factors, turn)
            if STAGES < TURNS:  # noqa: SIM102 (the first test is made at compile time)
                if turn + STAGES < TURNS:
                    sync_warps()
                    load_stage(values, ring, full, turn + STAGES, first_step, expert * N + first_row)

        n = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        target = out + out_row[None, :] * OUT_STRIDE + gl.program_id(2) * N + n
        gl.store(target, (acc * weight).to(out.dtype.element_ty), (m < live)[None, :] & (n < N))


def _values(matrix: Matrices) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.values


def suits(x: Tensor, matrix: Matrices) -> bool:
    values = _values(matrix)
    return (
        (
            values.element_size() == 2
            if isinstance(matrix, Tensor)
            else is_block_fp8(matrix) and matrix.scales.is_contiguous()
        )
        and x.dtype == values.dtype
        and values.is_contiguous()
        and values.shape[-1] * values.element_size() % STEP_BYTES == 0
        and x.data_ptr() % 16 == values.data_ptr() % 16 == x.stride(0) * x.element_size() % 16 == 0
    )


def _schedule(values: Tensor, *, tokens: int, steps: int, splits: int, together: int) -> Schedule:
    """About `splits`, with as many stages as leave an SM room for `together` programs."""
    all_steps = values.shape[-1] * values.element_size() // STEP_BYTES
    steps = steps if all_steps > 2 else 2
    all_turns = ceil_div(all_steps, steps)
    input_bytes = steps * tokens * STEP_BYTES
    turns = min(ceil_div(all_turns, splits), MOST_INPUT_BYTES // input_bytes)
    stages = (SM_BYTES // together - turns * input_bytes) // (steps * ROWS.value * STEP_BYTES)
    return Schedule(
        tokens=tokens, steps=steps, turns=turns, stages=min(turns, max(2, stages)), splits=ceil_div(all_turns, turns)
    )


def _dense_schedule(values: Tensor, tokens: int) -> Schedule:
    """All programs are resident at once if they can be. A K that is split anyway is split until they fill the GPU."""
    rows, columns = values.shape[-2:]
    blocks = ceil_div(rows, ROWS.value)
    splits = ceil_div(columns, SPLIT_COLUMNS)
    if splits > 1:
        splits = max(splits, min(multiprocessors() // blocks, 4 * splits))
    together = min(ceil_div(blocks * splits, multiprocessors()), MOST_TOGETHER - 1)
    steps = 4 if tokens <= 32 else 2  # in FP8 each has an accumulator
    return _schedule(values, tokens=block_for(tokens, 8), steps=steps, splits=splits, together=together)


def _launch_gemm(
    x: Tensor | QuantizedActs,
    matrix: Matrices,
    out: Tensor,
    schedule: Schedule,
    assignment: Assignment | None = None,
    weighted: bool = False,
) -> None:
    a, a_scales = values_and_scales(x)
    values = _values(matrix)
    n, k = values.shape[-2:]
    topk_ids, topk_weights, counts, members = assignment or (None,) * 4
    picks = 1 if topk_ids is None else topk_ids.numel()
    launch(
        _skinny_gemm, (picks, ceil_div(n, ROWS.value), schedule.splits),
        a, a_scales, steps_of(values, schedule.steps), None if isinstance(matrix, Tensor) else matrix.scales, out,
        len(a if topk_ids is None else topk_ids), len(a), topk_ids, topk_weights if weighted else None, counts, members,
        N=n, K=k, X_STRIDE=a.stride(0), OUT_STRIDE=out.stride(0), PICKS=max(1, picks // len(a)),
        BLOCK_M=schedule.tokens, TURNS=schedule.turns, STAGES=schedule.stages, GROUP_ROWS=n * k // a.shape[1],
        num_warps=4,
    )  # fmt: skip


def suits_dense(x: Tensor | QuantizedActs, matrix: Matrices) -> bool:
    a, scales = values_and_scales(x)
    streams = scales is not None and len(a) <= 16  # here alone it beats the general kernels at any size
    return (streams or _values(matrix).nbytes <= MOST_DENSE_BYTES) and suits(a, matrix)


def skinny_matmul(out: Tensor, x: Tensor | QuantizedActs, matrix: Matrices) -> Tensor | None:
    """Fills `out`, or returns the partial sums of split-K."""
    schedule = _dense_schedule(_values(matrix), len(out))
    partials = new_partials(out, len(out), out.shape[1], schedule.splits) if schedule.splits > 1 else None
    _launch_gemm(x, matrix, out if partials is None else partials, schedule)
    return partials


def suits_experts(x: Tensor | QuantizedActs, gate_up: Matrices, down: Matrices, out: Tensor) -> bool:
    inner = _values(down)
    row_bytes = inner.shape[2] * inner.element_size()
    return (
        out.element_size() == 2
        and suits(values_and_scales(x)[0], gate_up)
        and suits(inner[0], down)
        and len(out) <= MOST_TOKENS
        and (inner.dtype == out.dtype or not isinstance(down, Tensor))
        and EXPERT_TOKENS.value * row_bytes <= MOST_INPUT_BYTES
    )


def skinny_experts(
    x: Tensor | QuantizedActs, gate_up: Matrices, down: Matrices, assignment: Assignment, out: Tensor, clamp: float
) -> Tensor:
    """Fill and return `out`, [tokens, picks, hidden]."""
    picks = assignment.topk_ids.numel()
    hidden, width = _values(down).shape[1:]
    schedule_for = partial(_schedule, tokens=EXPERT_TOKENS.value, steps=2)
    # Few stages leave room for the down GEMM's programs, which start as soon as they can.
    schedule = schedule_for(_values(gate_up), splits=ceil_div(hidden, SPLIT_COLUMNS), together=MOST_TOGETHER)
    partials = new_partials(out, picks, 2 * width, schedule.splits)
    _launch_gemm(x, gate_up, partials, schedule, assignment)
    act_quant = None if isinstance(down, Tensor) else down.act_quant
    inner = act_quant.allocate(out, picks, width) if act_quant else out.new_empty(picks, width)
    sum_splits(partials, inner, gated=True, clamp=clamp, act_quant=act_quant, dtype=out.dtype)
    together = min(ceil_div(out.shape[1] * hidden, ROWS.value * multiprocessors()), MOST_TOGETHER)
    schedule = schedule_for(_values(down), splits=1, together=together)
    _launch_gemm(inner, down, out.view(picks, -1), schedule, assignment, weighted=True)
    return out
