"""GEMMs with quantised weights: FP8 or INT8 values with scales. Four-bit ones go on to `four_bit_gemm.py`.

One kernel serves dense layers and both expert GEMMs. Each K step lies within one group of scales: an exact dot of
the stored values, which is then scaled and accumulated in fp32.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from .act_quant import (
    LIMITS,
    ActQuant,
    QuantizedActs,
    dequantize_activations,
    quant_constants,
    quantize_activations_torch,
    quantize_activations_triton,
    scale_for,
    to_eight_bits,
    values_and_scales,
)
from .activation import silu_and_mul
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    has_e4m3,
    is_hopper,
    is_skinny,
    launch,
    multiprocessors,
    runs_gluon,
    triton_dtype,
)
from .four_bit_gemm import four_bit_gemm
from .fp8 import from_e4m3
from .gemm_tiles import GemmTile, find_tile, most_tiles
from .matrices import FOUR_BITS, Encoding, QuantizedMatrix, is_block_fp8
from .norm import Terms
from .routing import Assignment
from .split_k import new_partials, sum_splits

K_STEP = 128  # FP8 tensor cores accumulate in too few bits to add up many more columns
CUBLAS_TOKENS = 132  # from here on, cuBLAS's block-scaled GEMM beats the general kernel


def gemm_torch(x: Tensor, matrix: QuantizedMatrix, index: int = 0) -> Tensor:
    """x, quantised as the format asks, times one matrix of the stack: fp32."""
    if act_quant := matrix.act_quant:
        if act_quant.static is not None:
            act_quant = replace(act_quant, static=act_quant.static[index])
        x = dequantize_activations(quantize_activations_torch(x, act_quant), act_quant)
    return x.float() @ matrix.dequantize(index).T


def quantized_matmul_torch(
    out: Tensor,
    x: Tensor | QuantizedActs,
    matrix: QuantizedMatrix,
    batch_invariant: bool = False,
    leave_terms: bool = False,
) -> Tensor | Terms:
    """Fill and return `out`. x may come quantised already, by `matrix.act_quant`.

    With `leave_terms`, a split-K GEMM returns its partial sums instead, for the norm that follows.
    """
    if isinstance(x, Tensor):
        return out.copy_(gemm_torch(x, matrix))
    assert matrix.act_quant
    return out.copy_(dequantize_activations(x, matrix.act_quant) @ matrix.dequantize().T)


@triton.jit
def _dot(a: Value, b: Value, SWAP_AB: constexpr) -> Value:
    if SWAP_AB:
        a, b = b, a
    if a.dtype == tl.int8:
        return tl.dot(a, tl.trans(b), out_dtype=tl.int32).to(tl.float32)
    else:
        return tl.dot(a, tl.trans(b), input_precision="ieee")


@triton.jit
def scale_and_add(acc: Value, product: Value, scale: Value, PINNED: constexpr) -> Value:
    """PINNED keeps it in place: sunk below the next dot, it would need registers for both products."""
    if PINNED:
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, scale, acc], tl.float32, False, 1
        )
    else:
        return acc + product * scale


@triton.jit
def _k_step(
    acc: Value, a: Value, a_scale: Value, values: Pointer, scales: Pointer, expert: Value, first_row: Value,
    step: Value,
    ROWS: constexpr, K: constexpr, STEP: constexpr, ROW_GROUP: constexpr, COLUMN_GROUP: constexpr,
    SCALE_ROW: constexpr, SCALE_COLUMN: constexpr, ONE_SCALE: constexpr, BLOCK_N: constexpr, SWAP_AB: constexpr,
    TMA: constexpr, NATIVE: constexpr,
) -> Value:  # fmt: skip
    """Add the product of STEP columns of x with BLOCK_N rows of weights."""
    row = tl.minimum(first_row + tl.arange(0, BLOCK_N), ROWS - 1)
    k = tl.arange(0, a.shape[1])[None, :]
    cell = (tl.minimum(first_row, ROWS - 1) if ONE_SCALE else row) // ROW_GROUP * SCALE_ROW
    cell += step * STEP // COLUMN_GROUP * SCALE_COLUMN
    if TMA:
        b = values.load([expert * ROWS + first_row, step * STEP])
    else:
        inside = k < (STEP if K % STEP == 0 else tl.minimum(STEP, K - step * STEP))
        b = tl.load(values + (expert.to(tl.int64) * ROWS + row[:, None]) * K + step * STEP + k, inside, 0.0)
    if b.dtype == tl.uint8:
        b = from_e4m3(b, NATIVE)
    product = _dot(a, b.to(a.dtype), SWAP_AB)
    scale = tl.load(scales + cell).to(tl.float32)
    if not ONE_SCALE:
        scale = scale[:, None] if SWAP_AB else scale[None, :]
    scale *= a_scale[None, :] if SWAP_AB else a_scale[:, None]
    return scale_and_add(acc, product, scale, NATIVE and TMA)


@triton.jit(do_not_specialize=["tokens", "x_rows"])
def _quantized_gemm(
    x: Pointer, x_scales: Pointer, x_static: Pointer, values: Pointer, scales: Pointer, out: Pointer,
    out_scales: Pointer, out_static: Pointer, counts: Pointer, members: Pointer, topk_weights: Pointer, tokens: Value,
    x_rows: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, X_STRIDE: constexpr, OUT_STRIDE: constexpr,
    GATED: constexpr, STEP: constexpr, X_GROUP: constexpr, X_LIMIT: constexpr, ROW_GROUP: constexpr,
    COLUMN_GROUP: constexpr, SCALE_STACK: constexpr, SCALE_ROW: constexpr, SCALE_COLUMN: constexpr,
    ONE_SCALE: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK_E: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, STAGES: constexpr, SWAP_AB: constexpr,
    TMA: constexpr, X_TMA: constexpr, NATIVE: constexpr, DTYPE: constexpr, SPLIT_K: constexpr, CLAMP: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A program multiplies two blocks of BLOCK_N weight rows: gate and up if GATED, else neighbours.

    x comes quantised with `x_scales`; or is quantised here by its expert's `x_static`; or stays as it is.
    With `out_scales` the result is quantised for the next GEMM. With SPLIT_K above 1, `out` is [tokens, SPLIT_K, N].
    """
    columns: constexpr = BLOCK_N if GATED else 2 * BLOCK_N
    rows: constexpr = 2 * N if GATED else N
    m = tl.arange(0, BLOCK_M)
    await_inputs(PDL)
    if counts is None:  # tokens vary fastest, so that the weights are read once
        tile = tl.program_id(0) % tl.cdiv(tokens, BLOCK_M)
        block = tl.program_id(0) // tl.cdiv(tokens, BLOCK_M)
        expert = 0 * tile
        first_row = tile * BLOCK_M
        live = first_row + m < tokens
        pick = first_row + m
    else:
        tile = tl.program_id(0) // tl.cdiv(N, columns)
        block = tl.program_id(0) % tl.cdiv(N, columns)
        expert, first_row, live, pick = find_tile(tile, counts, members, tokens, EXPERTS, BLOCK_E, BLOCK_M)
        if expert >= EXPERTS:
            return
    first_column = block * columns
    second_column = first_column + (N if GATED else BLOCK_N)
    x_row = pick // PICKS if GATED else first_row + m
    scales += expert * SCALE_STACK
    a_scale = tl.full([BLOCK_M], 1.0, tl.float32)
    if x_static is not None:
        a_scale *= tl.load(x_static + expert)

    k = tl.arange(0, BLOCK_K)[None, :]
    first = tl.zeros([BLOCK_N, BLOCK_M] if SWAP_AB else [BLOCK_M, BLOCK_N], tl.float32)
    second = tl.zeros_like(first)
    steps = tl.cdiv(K, STEP)
    split = tl.program_id(1) if SPLIT_K > 1 else 0
    for step in tl.range(split * steps // SPLIT_K, (split + 1) * steps // SPLIT_K, num_stages=STAGES):
        if X_TMA:
            a = x.load([first_row, step * STEP])
        else:
            start = x + x_row.to(tl.int64)[:, None] * X_STRIDE + step * STEP + k
            inside = k < (STEP if K % STEP == 0 else tl.minimum(STEP, K - step * STEP))
            a = tl.load(start, live[:, None] & inside, 0.0)
            if x_static is not None:
                a = to_eight_bits(tl.div_rn(a.to(tl.float32), a_scale[:, None]), values.dtype.element_ty, X_LIMIT)
        if x_scales is not None:
            a_scale = tl.load(x_scales + step * STEP // X_GROUP * x_rows + x_row, live, 0.0)
        first = _k_step(
            first, a, a_scale, values, scales, expert, first_column, step, rows, K, STEP, ROW_GROUP, COLUMN_GROUP,
            SCALE_ROW, SCALE_COLUMN, ONE_SCALE, BLOCK_N, SWAP_AB, TMA, NATIVE,
        )  # fmt: skip
        second = _k_step(
            second, a, a_scale, values, scales, expert, second_column, step, rows, K, STEP, ROW_GROUP, COLUMN_GROUP,
            SCALE_ROW, SCALE_COLUMN, ONE_SCALE, BLOCK_N, SWAP_AB, TMA, NATIVE,
        )  # fmt: skip
    if SWAP_AB:
        first = tl.trans(first)
        second = tl.trans(second)

    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    out += (first_row + m if GATED else pick * SPLIT_K + split).to(tl.int64)[:, None] * OUT_STRIDE + column
    if GATED:
        inner = tl.where(column < N, silu_and_mul(first, second, CLAMP), 0.0)
        if out_scales is not None:
            inner = inner.to(DTYPE).to(tl.float32)
            if out_static is None:
                scale = scale_for(tl.max(tl.abs(inner), 1), LIMIT, POWER_OF_TWO)
            else:
                scale = tl.load(out_static + expert + 0 * m)
            tl.store(out_scales + (block * tokens * PICKS if GROUP else 0) + first_row + m, scale, live)
            inner = to_eight_bits(tl.div_rn(inner, scale[:, None]), out.dtype.element_ty, LIMIT)
        tl.store(out, inner, live[:, None] & (column < N))
    else:
        weight = 1.0 if topk_weights is None else tl.load(topk_weights + pick, live, 0.0)[:, None]
        tl.store(out, first * weight, live[:, None] & (column < N))
        tl.store(out + BLOCK_N, second * weight, live[:, None] & (column + BLOCK_N < N))


def choose_tile(tokens: float, matrix: QuantizedMatrix, *, gemms: int, fp32: bool, batch_invariant: bool) -> GemmTile:
    """For `gemms` matrices of the stack that each meet about `tokens`. The tile's n counts both blocks."""
    if fp32 or not is_hopper():
        return GemmTile(m=16 if tokens <= 16 or batch_invariant else 64, n=64, k=K_STEP, warps=4, stages=2)
    if tokens <= (16 if gemms == 1 else 2) and not batch_invariant:  # these use other MMA instructions
        if gemms == 1:
            return GemmTile(m=16, n=128, k=K_STEP, warps=4, stages=4, swap_ab=True)
        if gemms * matrix.rows < 128 * multiprocessors():
            return GemmTile(m=16, n=32, k=K_STEP, warps=2, stages=8)
        return GemmTile(m=16, n=128, k=K_STEP, warps=4, stages=3, swap_ab=True, tma=True)
    if tokens <= 64 or matrix.act_quant is None or matrix.act_quant.static is not None:
        return GemmTile(m=64, n=128, k=K_STEP, warps=4, stages=3, tma=True)
    if gemms == 1 and tokens <= 128 and matrix.rows <= 64 * multiprocessors() and not batch_invariant:
        return GemmTile(m=128, n=64, k=K_STEP, warps=8, stages=6, tma=True)
    return GemmTile(m=128, n=128, k=K_STEP, warps=8, stages=3, tma=True)


def launch_gemm(
    x: Tensor | QuantizedActs,
    matrix: QuantizedMatrix,
    *,
    out: Tensor | QuantizedActs,
    tile: GemmTile,
    assignment: Assignment | None = None,
    gated: bool = False,
    clamp: float = 0.0,
    out_quant: ActQuant | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Dense, or grouped by `assignment`. With `out_quant` the result is cast to `dtype` and then quantised, as it
    would be if another kernel quantised it.
    """
    # An encoding that needs another inner loop gets a kernel of its own, not a mode of this.
    assert matrix.encoding in (Encoding.FP8, Encoding.INT8)
    a, a_scales = values_and_scales(x)
    result, out_scales = values_and_scales(out)
    act_quant = matrix.act_quant
    n = result.shape[-1]
    k = matrix.columns
    block_n = tile.n // 2
    x_group = (act_quant.group if act_quant else 0) or block_for(k, K_STEP)
    column_group = matrix.column_group if matrix.column_group < k else block_for(k, K_STEP)
    step = min(K_STEP, column_group, x_group)
    static = act_quant.static if act_quant and a_scales is None else None
    values: Any = matrix.values
    if act_quant is None and values.dtype == torch.float8_e4m3fn:
        values = values.view(torch.uint8)

    tma = tile.tma and static is None and step == K_STEP and k % 16 == 0
    source: Any = a
    if tma:
        values = TensorDescriptor(values, [values.shape[0] * matrix.rows, k], [k, 1], [block_n, K_STEP])
        source = a if gated else TensorDescriptor.from_tensor(a, [tile.m, K_STEP])
    split_k = result.shape[1] if result.dim() == 3 and not assignment else 1
    tokens, picks = assignment.topk_ids.shape if assignment else (a.shape[0], 1)
    tiles = most_tiles(assignment, tile) if assignment else ceil_div(tokens, tile.m)
    routing = (assignment.counts, assignment.members, assignment.topk_weights) if assignment else (None, None, None)
    stack = matrix.scales.shape[0]
    scale_stack, scale_row, scale_column = matrix.scales.stride()
    launch(
        _quantized_gemm, (tiles * ceil_div(n, block_n if gated else tile.n), split_k),
        source, a_scales, static, values, matrix.scales,
        result, out_scales, out_quant.static if out_quant else None, *routing, tokens, a.shape[0],
        EXPERTS=stack, PICKS=picks, N=n, K=k, X_STRIDE=a.stride(0), OUT_STRIDE=result.stride(-2), GATED=gated,
        STEP=step, X_GROUP=x_group, X_LIMIT=LIMITS[act_quant.dtype] if act_quant else 0.0,
        ROW_GROUP=matrix.row_group, COLUMN_GROUP=column_group, SCALE_STACK=scale_stack, SCALE_ROW=scale_row,
        SCALE_COLUMN=scale_column, ONE_SCALE=matrix.row_group % block_n == 0, BLOCK_E=block_for(stack),
        BLOCK_M=tile.m, BLOCK_N=block_n, BLOCK_K=block_for(step, 32),
        STAGES=tile.stages, NATIVE=has_e4m3(), DTYPE=triton_dtype(dtype),
        SPLIT_K=split_k, SWAP_AB=tile.swap_ab, TMA=tma, X_TMA=tma and not gated, CLAMP=clamp,
        num_warps=tile.warps, num_stages=tile.stages, **quant_constants(out_quant),
    )  # fmt: skip


def _suits_cublas(matrix: QuantizedMatrix, out: Tensor) -> bool:
    tokens = out.shape[0]
    return (
        tokens >= CUBLAS_TOKENS
        and is_block_fp8(matrix)
        and (tokens % 4, matrix.rows % 16, matrix.columns % 512) == (0, 0, 0)
        and out.dtype == torch.bfloat16
        and out.is_contiguous()
        and is_hopper()
        and torch.cuda.get_device_capability()[0] == 9
        and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    )


def _choose_split_k(tokens: int, matrix: QuantizedMatrix, tile: GemmTile) -> int:
    """Without split-K, few tokens and few rows make too few programs to keep the memory busy."""
    if tokens > tile.m:
        return 1
    programs = multiprocessors() * (2 if tile.m <= 64 else 1)  # more tokens have larger partial sums
    return max(1, min(programs // ceil_div(matrix.rows, tile.n), matrix.columns // (4 * K_STEP)))


def _multiply(out: Tensor, x: Tensor | QuantizedActs, matrix: QuantizedMatrix, batch_invariant: bool) -> Tensor | None:
    """Fills `out`, or returns the partial sums of split-K."""
    tokens, n = out.shape
    if matrix.encoding in FOUR_BITS:
        assert isinstance(x, Tensor)
        four_bit_gemm(x, matrix, out=out, tokens_per_matrix=tokens, batch_invariant=batch_invariant)
        return None
    if matrix.act_quant and isinstance(x, Tensor):
        x = quantize_activations_triton(x, matrix.act_quant)
    if runs_gluon() and out.element_size() == 2 and not batch_invariant:  # FP8 WGMMA adds too coarsely for fp32
        from .hopper import one_wave, skinny

        if is_skinny(tokens):
            if skinny.suits_dense(x, matrix):
                return skinny.skinny_matmul(out, x, matrix)
        elif isinstance(x, QuantizedActs) and one_wave.suits(x, matrix):
            return one_wave.one_wave_matmul(out, x, matrix)
    if isinstance(x, QuantizedActs) and not batch_invariant and _suits_cublas(matrix, out):
        torch._scaled_mm(x.values, matrix.values[0].T, x.scales.T, matrix.scales[0].T, out_dtype=out.dtype, out=out)
        return None
    tile = choose_tile(tokens, matrix, gemms=1, fp32=out.dtype == torch.float32, batch_invariant=batch_invariant)
    split_k = 1 if batch_invariant else _choose_split_k(tokens, matrix, tile)
    partials = new_partials(out, tokens, n, split_k) if split_k > 1 else None
    launch_gemm(x, matrix, out=out if partials is None else partials, tile=tile)
    return partials


def quantized_matmul_triton(
    out: Tensor,
    x: Tensor | QuantizedActs,
    matrix: QuantizedMatrix,
    batch_invariant: bool = False,
    leave_terms: bool = False,
) -> Tensor | Terms:
    partials = _multiply(out, x, matrix, batch_invariant)
    if partials is not None:
        if leave_terms:
            return Terms(partials, out.dtype)
        sum_splits(partials, out)
    return out


quantized_matmul = by_device(quantized_matmul_triton, quantized_matmul_torch)
