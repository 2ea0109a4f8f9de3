"""Dense GEMMs in 128 x 128 block FP8 that are too large to be skinny, but have no more tiles than there are SMs.

They last some microseconds, so the start matters: a program leaves room for the kernel before it, and asks for its
first weights while that still runs. One warp is the producer; two consumer warpgroups have half of the tokens each.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..act_quant import QuantizedActs
from ..backend import Pointer, Value, await_inputs, block_for, ceil_div, launch, multiprocessors, prefetch
from ..matrices import QuantizedMatrix
from ..quantized_gemm import scale_and_add
from ..split_k import new_partials
from . import skinny
from .rings import PLAIN, Shared, await_empty, await_full, cp_async, mma_layout, new_barriers, signal, sync_warps
from .skinny_tiles import load_stage, steps_of

TOKENS = gl.constexpr(128)  # of a tile
HALF = gl.constexpr(64)  # the tokens of one consumer
ROWS = 64  # of weights in a tile, or half as many if that fills more SMs
BLOCK = gl.constexpr(128)  # of scales; also a K step's columns
STEPS = gl.constexpr(2)  # of a stage
STAGES = 4


class Ring(NamedTuple):
    inputs: Shared
    input_scales: Shared
    weights: Shared
    full: Shared
    empty: Shared


@gluon.jit
def _producer(
    ring: Ring, x: Pointer, x_scales: Pointer, values: Pointer, tokens: Value, K: constexpr, TURNS: constexpr
) -> None:
    first_token = gl.program_id(0) * TOKENS
    first_row = gl.program_id(1) * ring.weights.shape[2]
    first_step = gl.program_id(2) * (TURNS * STEPS)
    cell = gl.arange(0, STEPS * TOKENS, gl.BlockedLayout([1], [32], [1], [0]))
    token = first_token + cell % TOKENS
    for turn in range(TURNS):
        stage = await_empty(ring.empty, turn)
        if turn >= ring.weights.shape[0]:
            load_stage(values, ring.weights, ring.full, turn, first_step, first_row)
        load_stage(x, ring.inputs, ring.full, turn, first_step, first_token)
        group = first_step + turn * STEPS + cell // TOKENS
        inside = (token < tokens) & (group < K // BLOCK)
        cp_async(ring.input_scales.index(stage), x_scales + group * tokens + token, inside)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _consumer(
    ring: Ring, row_scales: Pointer, out: Pointer, tokens: Value,
    SKIP: constexpr, N: constexpr, K: constexpr, OUT_STRIDE: constexpr, TURNS: constexpr,
) -> None:  # fmt: skip
    """Takes the tile's HALF tokens after the first SKIP."""
    rows: constexpr = ring.weights.shape[2]
    layout: constexpr = mma_layout(rows, 32)
    first_step = gl.program_id(2) * (TURNS * STEPS)
    acc = gl.zeros([HALF, rows], gl.float32, layout)
    for turn in range(TURNS):
        factors = ()
        for step in gl.static_range(STEPS):
            group = first_step + turn * STEPS + step
            factors += (gl.load(row_scales + group, group < K // BLOCK, 0.0),)  # type: ignore[assignment]
        stage = await_full(ring.full, turn)
        for step in gl.static_range(STEPS):
            a = ring.inputs.index(stage).reshape([STEPS * TOKENS, BLOCK]).slice(step * TOKENS + SKIP, HALF)
            b = ring.weights.index(stage).reshape([STEPS * rows, BLOCK]).slice(step * rows, rows)
            a_scale = ring.input_scales.index(stage).slice(step * TOKENS + SKIP, HALF).load(gl.SliceLayout(1, layout))
            product = warpgroup_mma(a, b.permute((1, 0)), gl.zeros_like(acc), use_acc=False)
            acc = scale_and_add(acc, product, (a_scale * factors[step])[:, None], True)
        signal(ring.empty, turn)

    # A thread's two neighbouring columns are a fair store only in fp32.
    is_wide: constexpr = out.dtype.element_ty == gl.float32
    stored: constexpr = layout if is_wide else gl.BlockedLayout([1, 8], [256 // rows, rows // 8], [4, 1], [1, 0])
    m = gl.program_id(0) * TOKENS + SKIP + gl.arange(0, HALF, gl.SliceLayout(1, stored))[:, None]
    n = gl.program_id(1) * rows + gl.arange(0, rows, gl.SliceLayout(0, stored))[None, :]
    result = gl.convert_layout(acc.to(out.dtype.element_ty), stored)
    gl.store(out + m * OUT_STRIDE + gl.program_id(2) * N + n, result, (m < tokens) & (n < N))


@gluon.jit(do_not_specialize=["tokens"])
def _one_wave_gemm(
    x: Pointer, x_scales: Pointer, values: Pointer, scales: Pointer, out: Pointer, tokens: Value,
    N: constexpr, K: constexpr, OUT_STRIDE: constexpr, TURNS: constexpr, STAGES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of tokens, blocks of rows, splits), and `out` is [tokens, splits, N]."""
    rows: constexpr = values.block_shape[1]
    ring = Ring(
        inputs=gl.allocate_shared_memory(values.dtype, [STAGES, STEPS, TOKENS, BLOCK], x.layout),
        input_scales=gl.allocate_shared_memory(gl.float32, [STAGES, STEPS * TOKENS], PLAIN),
        weights=gl.allocate_shared_memory(values.dtype, [STAGES, STEPS, rows, BLOCK], values.layout),
        full=new_barriers(STAGES, 32 + 2),  # each producer thread's cp.async, and the TMA loads
        empty=new_barriers(STAGES, 2),
    )
    fence_async_shared()
    sync_warps()
    first_row = gl.program_id(1) * rows
    row_scales = scales + first_row // BLOCK * (K // BLOCK)
    prefetch(row_scales + gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), K // BLOCK - 1), PDL)
    for turn in range(STAGES):
        load_stage(values, ring.weights, ring.full, turn, gl.program_id(2) * (TURNS * STEPS), first_row)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consumer, (ring, row_scales, out, tokens, 0, N, K, OUT_STRIDE, TURNS)),
            (_consumer, (ring, row_scales, out, tokens, HALF, N, K, OUT_STRIDE, TURNS)),
            (_producer, (ring, x, x_scales, values, tokens, K, TURNS)),
        ],
        [4, 1], [96, 48],
    )  # fmt: skip


def _tiles(tokens: int, matrix: QuantizedMatrix, rows: int) -> int:
    """Of the next power of two: warm-up runs sizes that double."""
    return ceil_div(block_for(tokens), TOKENS.value) * ceil_div(matrix.rows, rows)


def suits(x: QuantizedActs, matrix: QuantizedMatrix) -> bool:
    return _tiles(len(x.values), matrix, ROWS) <= multiprocessors() and skinny.suits(x.values, matrix)


def one_wave_matmul(out: Tensor, x: QuantizedActs, matrix: QuantizedMatrix) -> Tensor | None:
    """Fills `out`, or returns the partial sums of split-K."""
    tokens, n = out.shape
    rows = ROWS // 2 if _tiles(tokens, matrix, ROWS // 2) <= multiprocessors() else ROWS
    most_splits = min(multiprocessors() // _tiles(tokens, matrix, rows), ceil_div(matrix.columns, skinny.SPLIT_COLUMNS))
    all_turns = ceil_div(matrix.columns, STEPS.value * BLOCK.value)
    turns = ceil_div(all_turns, most_splits)
    splits = ceil_div(all_turns, turns)
    partials = new_partials(out, tokens, n, splits) if splits > 1 else None
    target = out if partials is None else partials
    launch(
        _one_wave_gemm, (ceil_div(tokens, TOKENS.value), ceil_div(n, rows), splits),
        steps_of(x.values, STEPS.value, TOKENS.value), x.scales, steps_of(matrix.values, STEPS.value, rows),
        matrix.scales, target, tokens,
        N=n, K=matrix.columns, OUT_STRIDE=target.stride(0), TURNS=turns, STAGES=min(turns, STAGES), num_warps=4,
        maxnreg=80,
    )  # fmt: skip
    return partials
