"""Products with quantised weights: 8-bit values with scales, or 4-bit values with scales and zero points.

One kernel serves dense layers and both expert GEMMs. It takes one group of input columns at a time:
an exact product of the stored values, which is then scaled and added up in fp32.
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
    NO_ACT_QUANT,
    ActQuant,
    QuantizedActs,
    dequantize_activations,
    quantize_activations_torch,
    quantize_activations_triton,
    scale_for,
    to_eight_bits,
)
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    has_e4m3,
    is_hopper,
    launch,
    multiprocessors,
)
from .expert_tiles import Tile, find_tile, most_tiles
from .fp8 import from_e4m3
from .matrices import Encoding, QuantizedMatrix
from .routing import Assignment

DEPTH = 128  # columns a step; FP8 tensor cores keep too few bits to add up many more
LIBRARY_TOKENS = 132  # from here on, cuBLAS's block-scaled product is the faster


def product_torch(x: Tensor, matrix: QuantizedMatrix, index: int = 0) -> Tensor:
    """x, rounded as the format asks, times one matrix of the stack: fp32."""
    if act_quant := matrix.act_quant:
        if act_quant.static is not None:
            act_quant = replace(act_quant, static=act_quant.static[index])
        x = dequantize_activations(quantize_activations_torch(x, act_quant), act_quant)
    return x.float() @ matrix.dequantize(index).T


def quantized_matmul_torch(
    out: Tensor, x: Tensor | QuantizedActs, matrix: QuantizedMatrix, batch_invariant: bool = False
) -> Tensor:
    """Fill and return `out`. x may come rounded already, by `matrix.act_quant`."""
    if isinstance(x, Tensor):
        return out.copy_(product_torch(x, matrix))
    assert matrix.act_quant
    return out.copy_(dequantize_activations(x, matrix.act_quant) @ matrix.dequantize().T)


@triton.jit
def _dot(a: Value, b: Value, WEIGHTS_FIRST: constexpr) -> Value:
    if WEIGHTS_FIRST:
        a, b = b, a
    if a.dtype == tl.int8:
        return tl.dot(a, tl.trans(b), out_dtype=tl.int32).to(tl.float32)
    else:
        return tl.dot(a, tl.trans(b), input_precision="ieee")


@triton.jit
def scale_and_add(total: Value, product: Value, scale: Value, PINNED: constexpr) -> Value:
    """PINNED keeps it in place: sunk below the next product, it would need registers for both."""
    if PINNED:
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, scale, total], tl.float32, False, 1
        )
    else:
        return total + product * scale


@triton.jit
def _add_group(
    total: Value, a: Value, a_high: Value, a_scale: Value, values: Pointer, scales: Pointer, zeros: Pointer,
    expert: Value, first_row: Value, step: Value,
    ROWS: constexpr, K: constexpr, DEPTH: constexpr, ROW_GROUP: constexpr, COLUMN_GROUP: constexpr,
    SCALE_ROW: constexpr, SCALE_COLUMN: constexpr, ONE_SCALE: constexpr, BLOCK_N: constexpr, WEIGHTS_FIRST: constexpr,
    DESCRIPTORS: constexpr, NATIVE: constexpr, UINT4: constexpr,
) -> Value:  # fmt: skip
    """Add the product of one group of columns with BLOCK_N rows of weights."""
    row, k = tl.minimum(first_row + tl.arange(0, BLOCK_N), ROWS - 1), tl.arange(0, a.shape[1])[None, :]
    cell = (tl.minimum(first_row, ROWS - 1) if ONE_SCALE else row) // ROW_GROUP * SCALE_ROW
    cell += step * DEPTH // COLUMN_GROUP * SCALE_COLUMN
    if UINT4:
        line = (expert.to(tl.int64) * (K // DEPTH) + step) * ROWS + row[:, None]
        packed = tl.load(values + line * (DEPTH // 2) + k, k < DEPTH // 2, 0).to(tl.int16)
        zero = tl.load(zeros + cell).to(tl.int16)[:, None]
        product = _dot(a, ((packed & 15) - zero).to(a.dtype), WEIGHTS_FIRST)
        product += _dot(a_high, ((packed >> 4) - zero).to(a.dtype), WEIGHTS_FIRST)
    else:
        if DESCRIPTORS:
            b = values.load([expert * ROWS + first_row, step * DEPTH])
        else:
            inside = k < (DEPTH if K % DEPTH == 0 else tl.minimum(DEPTH, K - step * DEPTH))
            b = tl.load(values + (expert.to(tl.int64) * ROWS + row[:, None]) * K + step * DEPTH + k, inside, 0.0)
        if b.dtype == tl.uint8:
            b = from_e4m3(b, NATIVE)
        product = _dot(a, b.to(a.dtype), WEIGHTS_FIRST)
    scale = tl.load(scales + cell).to(tl.float32)
    if not ONE_SCALE:
        scale = scale[:, None] if WEIGHTS_FIRST else scale[None, :]
    scale *= a_scale[None, :] if WEIGHTS_FIRST else a_scale[:, None]
    return scale_and_add(total, product, scale, NATIVE and DESCRIPTORS)


@triton.jit(do_not_specialize=["tokens", "x_rows"])
def _quantized_gemm(
    x: Pointer, x_scales: Pointer, x_static: Pointer, values: Pointer, scales: Pointer, zeros: Pointer, out: Pointer,
    out_scales: Pointer, out_static: Pointer, counts: Pointer, members: Pointer, weights: Pointer, tokens: Value,
    x_rows: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, X_STRIDE: constexpr, OUT_STRIDE: constexpr,
    GATED: constexpr, DEPTH: constexpr, X_GROUP: constexpr, X_LIMIT: constexpr, ROW_GROUP: constexpr,
    COLUMN_GROUP: constexpr, SCALE_STACK: constexpr, SCALE_ROW: constexpr, SCALE_COLUMN: constexpr,
    ONE_SCALE: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK_E: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, STAGES: constexpr, WEIGHTS_FIRST: constexpr,
    DESCRIPTORS: constexpr, X_DESCRIPTOR: constexpr, NATIVE: constexpr, DTYPE: constexpr, SPLITS: constexpr,
    UINT4: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program multiplies two blocks of BLOCK_N weight rows: gate and up if GATED, else neighbours.

    x comes rounded with `x_scales`; or is rounded here by its expert's `x_static`; or stays as it is.
    With `out_scales` the result is rounded for the next GEMM. With SPLITS, a program takes a part of the
    columns, and `out` is [SPLITS, tokens, N].
    """
    columns: constexpr = BLOCK_N if GATED else 2 * BLOCK_N
    rows: constexpr = 2 * N if GATED else N
    m = tl.arange(0, BLOCK_M)
    await_inputs(PDL)
    if counts is None:  # tokens vary fastest, so that the weights are read once
        tile, block = tl.program_id(0) % tl.cdiv(tokens, BLOCK_M), tl.program_id(0) // tl.cdiv(tokens, BLOCK_M)
        expert, first_row = 0 * tile, tile * BLOCK_M
        live, pick = first_row + m < tokens, first_row + m
    else:
        tile, block = tl.program_id(0) // tl.cdiv(N, columns), tl.program_id(0) % tl.cdiv(N, columns)
        expert, first_row, live, pick = find_tile(tile, counts, members, tokens, EXPERTS, BLOCK_E, BLOCK_M)
        if expert >= EXPERTS:
            return
    first_column = block * columns
    second_column = first_column + (N if GATED else BLOCK_N)
    x_row = pick // PICKS if GATED else first_row + m
    scales += expert * SCALE_STACK
    if UINT4:
        zeros += expert * SCALE_STACK
    a_scale = tl.full([BLOCK_M], 1.0, tl.float32)
    if x_static is not None:
        a_scale *= tl.load(x_static + expert)

    k = tl.arange(0, BLOCK_K)[None, :]
    first = tl.zeros([BLOCK_N, BLOCK_M] if WEIGHTS_FIRST else [BLOCK_M, BLOCK_N], tl.float32)
    second = tl.zeros_like(first)
    steps, split = tl.cdiv(K, DEPTH), tl.program_id(1) if SPLITS > 1 else 0
    for step in tl.range(split * steps // SPLITS, (split + 1) * steps // SPLITS, num_stages=STAGES):
        if X_DESCRIPTOR:
            a = x.load([first_row, step * DEPTH])
            a_high = a
        else:
            start = x + x_row.to(tl.int64)[:, None] * X_STRIDE + step * DEPTH + k
            if UINT4:
                a = tl.load(start, live[:, None] & (k < DEPTH // 2), 0.0)
                a_high = tl.load(start + DEPTH // 2, live[:, None] & (k < DEPTH // 2), 0.0)
            else:
                inside = k < (DEPTH if K % DEPTH == 0 else tl.minimum(DEPTH, K - step * DEPTH))
                a = tl.load(start, live[:, None] & inside, 0.0)
                if x_static is not None:
                    a = to_eight_bits(tl.div_rn(a.to(tl.float32), a_scale[:, None]), values.dtype.element_ty, X_LIMIT)
                a_high = a
        if x_scales is not None:
            a_scale = tl.load(x_scales + step * DEPTH // X_GROUP * x_rows + x_row, live, 0.0)
        first = _add_group(
            first, a, a_high, a_scale, values, scales, zeros, expert, first_column, step, rows, K, DEPTH, ROW_GROUP,
            COLUMN_GROUP, SCALE_ROW, SCALE_COLUMN, ONE_SCALE, BLOCK_N, WEIGHTS_FIRST, DESCRIPTORS, NATIVE, UINT4,
        )  # fmt: skip
        second = _add_group(
            second, a, a_high, a_scale, values, scales, zeros, expert, second_column, step, rows, K, DEPTH, ROW_GROUP,
            COLUMN_GROUP, SCALE_ROW, SCALE_COLUMN, ONE_SCALE, BLOCK_N, WEIGHTS_FIRST, DESCRIPTORS, NATIVE, UINT4,
        )  # fmt: skip
    if WEIGHTS_FIRST:
        first, second = tl.trans(first), tl.trans(second)

    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    out += (first_row + m if GATED else split * tokens + pick).to(tl.int64)[:, None] * OUT_STRIDE + column
    if GATED:
        inner = tl.where(column < N, first * tl.sigmoid(first) * second, 0.0)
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
        weight = 1.0 if weights is None else tl.load(weights + pick, live, 0.0)[:, None]
        tl.store(out, first * weight, live[:, None] & (column < N))
        tl.store(out + BLOCK_N, second * weight, live[:, None] & (column + BLOCK_N < N))


def choose_tile(tokens: float, matrix: QuantizedMatrix, products: int, fp32: bool, batch_invariant: bool) -> Tile:
    """For `products` matrices of the stack that each meet about `tokens`. `outputs` counts both blocks."""
    if fp32 or not is_hopper():
        return Tile(16 if tokens <= 16 or batch_invariant else 64, 64, DEPTH, 4, 2)
    if tokens <= (16 if products == 1 else 2) and not batch_invariant:  # these use other instructions
        if products == 1:
            return Tile(16, 128, DEPTH, 4, 4, weights_first=True)
        if products * matrix.rows < 128 * multiprocessors():
            return Tile(16, 32, DEPTH, 2, 8)
        return Tile(16, 128, DEPTH, 4, 3, weights_first=True, descriptors=True)
    if tokens <= 64 or matrix.act_quant is None or matrix.act_quant.static is not None:
        return Tile(64, 128, DEPTH, 4, 3, descriptors=True)
    return Tile(128, 128, DEPTH, 8, 3, descriptors=True)


def launch_gemm(
    x: Tensor | QuantizedActs,
    matrix: QuantizedMatrix,
    out: Tensor | QuantizedActs,
    tile: Tile,
    assignment: Assignment | None = None,
    gated: bool = False,
    out_quant: ActQuant | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """A result that is rounded goes through `dtype` first, as it would if another kernel rounded it."""
    a, a_scales = x if isinstance(x, QuantizedActs) else (x, None)
    result, out_scales = out if isinstance(out, QuantizedActs) else (out, None)
    act_quant, n, k, block_n = matrix.act_quant, result.shape[-1], matrix.columns, tile.outputs // 2
    packed = matrix.encoding is Encoding.UINT4
    x_group = (act_quant.group if act_quant else 0) or block_for(k, DEPTH)
    column_group = matrix.column_group if matrix.column_group < k or packed else block_for(k, DEPTH)
    depth = column_group if packed else min(DEPTH, column_group, x_group)
    static = act_quant.static if act_quant and a_scales is None else None
    values: Any = matrix.values
    if act_quant is None and values.dtype == torch.float8_e4m3fn:
        values = values.view(torch.uint8)

    descriptors = tile.descriptors and not packed and static is None and depth == DEPTH and k % 16 == 0
    source: Any = a
    if descriptors:
        values = TensorDescriptor(values, [values.shape[0] * matrix.rows, k], [k, 1], [block_n, DEPTH])
        source = a if gated else TensorDescriptor.from_tensor(a, [tile.tokens, DEPTH])
    splits = result.shape[0] if result.dim() == 3 and not assignment else 1
    tokens, picks = assignment.topk_ids.shape if assignment else (a.shape[0], 1)
    tiles = most_tiles(assignment, tile) if assignment else ceil_div(tokens, tile.tokens)
    routing = (assignment.counts, assignment.members, assignment.topk_weights) if assignment else (None, None, None)
    stack, (scale_stack, scale_row, scale_column) = matrix.scales.shape[0], matrix.scales.stride()
    launch(
        _quantized_gemm, (tiles * ceil_div(n, block_n if gated else tile.outputs), splits),
        source, a_scales, static, values, matrix.scales, matrix.zeros,
        result, out_scales, out_quant.static if out_quant else None, *routing, tokens, a.shape[0],
        EXPERTS=stack, PICKS=picks, N=n, K=k, X_STRIDE=a.stride(0), OUT_STRIDE=result.stride(-2), GATED=gated,
        DEPTH=depth, X_GROUP=x_group, X_LIMIT=act_quant.constants()["LIMIT"] if act_quant else 0.0,
        ROW_GROUP=matrix.row_group, COLUMN_GROUP=column_group, SCALE_STACK=scale_stack, SCALE_ROW=scale_row,
        SCALE_COLUMN=scale_column, ONE_SCALE=matrix.row_group % block_n == 0, BLOCK_E=block_for(stack),
        BLOCK_M=tile.tokens, BLOCK_N=block_n, STAGES=tile.stages, NATIVE=has_e4m3(),
        DTYPE=getattr(tl, str(dtype).removeprefix("torch.")), SPLITS=splits, UINT4=packed,
        BLOCK_K=block_for(depth, 32) if not packed else block_for(depth // 2),
        WEIGHTS_FIRST=tile.weights_first, DESCRIPTORS=descriptors, X_DESCRIPTOR=descriptors and not gated,
        num_warps=tile.warps, num_stages=tile.stages, **(out_quant.constants() if out_quant else NO_ACT_QUANT),
    )  # fmt: skip


def _suits_library(x: QuantizedActs, matrix: QuantizedMatrix, out: Tensor) -> bool:
    tokens, groups = out.shape[0], (matrix.row_group, matrix.column_group, matrix.act_quant and matrix.act_quant.group)
    return (
        tokens >= LIBRARY_TOKENS
        and groups == (128, 128, 128)
        and (tokens % 4, matrix.rows % 16, matrix.columns % 512) == (0, 0, 0)
        and (x.values.dtype, out.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
        and out.is_contiguous()
        and is_hopper()
        and torch.cuda.get_device_capability()[0] == 9
        and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    )


def _count_splits(tokens: int, matrix: QuantizedMatrix, tile: Tile) -> int:
    """Few tokens and few rows make too few programs to keep the memory busy, unless the columns are split too."""
    if tokens > tile.tokens:
        return 1
    return max(1, min(2 * multiprocessors() // ceil_div(matrix.rows, tile.outputs), matrix.columns // (4 * DEPTH)))


@triton.jit
def _add_splits(
    parts: Pointer, out: Pointer, N: constexpr, OUT_STRIDE: constexpr, SPLITS: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    await_inputs(PDL)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tl.num_programs(0) + token) * N + column, column < N, 0.0)
    tl.store(out + token * OUT_STRIDE + column, total, column < N)


def quantized_matmul_triton(
    out: Tensor, x: Tensor | QuantizedActs, matrix: QuantizedMatrix, batch_invariant: bool = False
) -> Tensor:
    if matrix.act_quant and isinstance(x, Tensor):
        x = quantize_activations_triton(x, matrix.act_quant)
    if isinstance(x, QuantizedActs) and not batch_invariant and _suits_library(x, matrix, out):
        values, scales = matrix.values[0].T, matrix.scales[0].T
        return torch._scaled_mm(x.values, values, x.scales.T, scales, out_dtype=out.dtype, out=out)
    (tokens, n), tile = out.shape, choose_tile(out.shape[0], matrix, 1, out.dtype == torch.float32, batch_invariant)
    splits = 1 if batch_invariant else _count_splits(tokens, matrix, tile)
    if splits == 1:
        launch_gemm(x, matrix, out, tile)
        return out
    parts = out.new_empty(splits, tokens, n, dtype=torch.float32)
    launch_gemm(x, matrix, parts, tile)
    launch(_add_splits, (tokens, ceil_div(n, 512)), parts, out, N=n, OUT_STRIDE=out.stride(0), SPLITS=splits, BLOCK=512)
    return out


quantized_matmul = by_device(quantized_matmul_triton, quantized_matmul_torch)
