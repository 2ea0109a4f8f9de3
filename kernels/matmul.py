"""Dense GEMMs: a GEMV kernel for one token, a skinny or a tiled kernel for a few, cuBLAS for more.

Each adds up a row's terms in an order of its own, so batch-invariant GEMMs always take the tiled one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, QuantizedActs
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    is_hopper,
    is_skinny,
    launch,
    multiprocessors,
)
from .gemm_tiles import GemmTile
from .split_k import can_quantize, sum_splits


def matmul_torch(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool = False) -> Tensor:
    """Fill `out` with x @ weight.T, and return it.

    Plain: x [tokens, k], weight [n, k], out [tokens, n]; for a 16-bit x, `out` may be fp32, and so may both
    `out` and the weight.
    Per head: x [tokens, heads, k], weight [heads, n, k], out [tokens, heads, n].
    """
    if x.dim() == 3:
        return out.copy_(torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1))
    return torch.mm(x.to(out.dtype), weight.to(out.dtype).T, out=out)


@triton.jit
def _gemv(
    x: Pointer, weight: Pointer, out: Pointer,
    N: constexpr, K: constexpr, X_HEAD: constexpr, W_HEAD: constexpr, W_ROW: constexpr, W_COLUMN: constexpr,
    OUT_HEAD: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    rows = (n < N)[:, None]
    weight += head * W_HEAD + n[:, None].to(tl.int64) * W_ROW + k * W_COLUMN
    x += head * X_HEAD + k
    # The first block of weights loads while the previous kernel still runs.
    block = tl.load(weight, rows & (k < K), 0.0)
    await_inputs(PDL)
    acc = tl.sum(block.to(tl.float32) * tl.load(x, k < K, 0.0).to(tl.float32), 1)
    for start in tl.static_range(BLOCK_K, K, BLOCK_K):
        block = tl.load(weight + start * W_COLUMN, rows & (k < K - start), 0.0)
        acc += tl.sum(block.to(tl.float32) * tl.load(x + start, k < K - start, 0.0).to(tl.float32), 1)
    tl.store(out + head * OUT_HEAD + n, acc, n < N)


def gemv_tile(heads: int, n: int, k: int, k_contiguous: bool) -> tuple[int, int, int]:
    """(rows, columns, warps): 8 KB a program or one long row, less where SMs would stand idle."""
    columns = min(block_for(k), 8192 if heads * n <= 4 * multiprocessors() else 2048)  # few rows: all load early
    rows = max(1, 4096 // columns)
    least = 1 if k_contiguous else 32
    while rows > least and heads * n < 2 * multiprocessors() * rows:
        rows //= 2
    return rows, columns, 8 if columns > 4096 else 4


@triton.jit(do_not_specialize=["tokens"])
def _tiled_gemm(
    x: Pointer, weight: Pointer, out: Pointer, tokens: Value,
    N: constexpr, K: constexpr, X_TOKEN: constexpr, X_HEAD: constexpr, W_HEAD: constexpr, W_ROW: constexpr,
    W_COLUMN: constexpr, OUT_TOKEN: constexpr, OUT_HEAD: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    BLOCK_K: constexpr, SWAP_AB: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """No split-K: one accumulator runs over all of K from the left, so the tile's shape changes no bit."""
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    head = tl.program_id(2)
    x += m * X_TOKEN + head * X_HEAD + k
    weight += head * W_HEAD + n[:, None].to(tl.int64) * W_ROW + k * W_COLUMN
    acc = tl.zeros([BLOCK_N, BLOCK_M] if SWAP_AB else [BLOCK_M, BLOCK_N], tl.float32)
    await_inputs(PDL)
    for start in range(0, K, BLOCK_K):
        inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        b = tl.load(weight + start * W_COLUMN, (n < N)[:, None] & inside, 0.0)
        a = tl.load(x + start, (m < tokens) & inside, 0.0).to(b.dtype)
        if SWAP_AB:
            acc = tl.dot(b, tl.trans(a), acc, input_precision="ieee")
        else:
            acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
    if SWAP_AB:
        acc = tl.trans(acc)
    tl.store(out + m * OUT_TOKEN + head * OUT_HEAD + n[None, :], acc, (m < tokens) & (n < N)[None, :])


def choose_tile(tokens: int, n: int, k: int, element_bytes: int) -> GemmTile:
    """On Hopper every tile has a side of 64 or more, and so all use WGMMA."""
    if element_bytes == 4 or not is_hopper():
        return GemmTile(m=32, n=64, k=32, warps=4, stages=2)
    if tokens <= 16:
        return GemmTile(m=16, n=64, k=min(block_for(k), 256), warps=4, stages=5 if k > 512 else 2, swap_ab=True)
    if n < 1024 or tokens <= (64 if n >= 16384 else 512):
        return GemmTile(m=64, n=64, k=128, warps=4, stages=5 if k > 512 else 2)
    if k > 512:
        return GemmTile(m=128, n=256, k=64, warps=8, stages=4)
    return GemmTile(m=128, n=128, k=64, warps=4, stages=2)


def _sizes_and_strides(x: Tensor, weight: Tensor, out: Tensor) -> dict[str, int]:
    per_head = x.dim() == 3
    return {
        "N": weight.shape[-2],
        "K": weight.shape[-1],
        "W_ROW": weight.stride(-2),
        "W_COLUMN": weight.stride(-1),
        "X_HEAD": x.stride(1) if per_head else 0,
        "W_HEAD": weight.stride(0) if per_head else 0,
        "OUT_HEAD": out.stride(1) if per_head else 0,
    }


def matmul_triton(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool = False) -> Tensor:
    tokens = x.shape[0]
    n, k = weight.shape[-2:]
    per_head = x.dim() == 3
    heads = weight.shape[0] if per_head else 1
    if tokens > 1 and is_skinny(tokens) and not per_head and not batch_invariant:
        from .hopper.skinny import skinny_matmul, suits_dense

        if suits_dense(x, weight):
            if (partials := skinny_matmul(out, x, weight)) is not None:
                sum_splits(partials, out)
            return out
    # cuBLAS's kernels start late, but it can use split-K for a long K.
    few = 1 < tokens <= 16 and x.element_size() == weight.element_size() == 2 and (k <= 2048 or n >= 16384)
    if batch_invariant or (few and is_hopper()):
        tile = choose_tile(tokens, heads * n, k, weight.element_size())
        launch(
            _tiled_gemm, (ceil_div(n, tile.n), ceil_div(tokens, tile.m), heads), x, weight, out, tokens,
            **_sizes_and_strides(x, weight, out), X_TOKEN=x.stride(0), OUT_TOKEN=out.stride(0), BLOCK_M=tile.m,
            BLOCK_N=tile.n, BLOCK_K=tile.k, SWAP_AB=tile.swap_ab,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    elif tokens == 1:
        rows, columns, warps = gemv_tile(heads, n, k, weight.stride(-1) == 1)
        launch(
            _gemv, (ceil_div(n, rows), heads), x, weight, out,
            **_sizes_and_strides(x, weight, out), BLOCK_N=rows, BLOCK_K=columns, num_warps=warps,
        )  # fmt: skip
    elif per_head:
        torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    elif out.dtype == weight.dtype:
        torch.mm(x if x.dtype == out.dtype else x.to(out.dtype), weight.T, out=out)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    return out


matmul = by_device(matmul_triton, matmul_torch)


def grouped_matmul(
    x: Tensor, weight: Tensor, act_quant: ActQuant | None, batch_invariant: bool = False
) -> Tensor | QuantizedActs:
    """`matmul` per head for a few deep ones, as [tokens, groups x n]: quantised, where that takes no launch."""
    groups, n, _ = weight.shape
    out = x.new_empty(len(x), groups * n)
    if x.is_cuda and is_skinny(len(x)) and not batch_invariant:
        from .hopper.skinny import ROWS, skinny_matmul, suits_dense

        inputs, matrix = x.flatten(1), weight.flatten(0, 1)
        if n % ROWS.value == 0 and suits_dense(inputs, matrix):
            if (partials := skinny_matmul(out, inputs, matrix)) is None:
                return out
            fused = act_quant if act_quant and can_quantize(act_quant) else None
            result = fused.allocate(x, *out.shape) if fused else out
            sum_splits(partials, result, act_quant=fused, dtype=x.dtype)
            return result
    matmul(x, weight, out.unflatten(1, (groups, n)), batch_invariant)
    return out
