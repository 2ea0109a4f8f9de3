"""Dense products: a matrix-vector kernel for one token, a tiled one for a few, the BLAS library for more.

Each adds up a row's terms in an order of its own, so batch-invariant products always take the tiled one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    is_hopper,
    launch,
    multiprocessors,
)
from .expert_tiles import Tile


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
def _matvec(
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
    total = tl.sum(block.to(tl.float32) * tl.load(x, k < K, 0.0).to(tl.float32), 1)
    for start in tl.static_range(BLOCK_K, K, BLOCK_K):
        block = tl.load(weight + start * W_COLUMN, rows & (k < K - start), 0.0)
        total += tl.sum(block.to(tl.float32) * tl.load(x + start, k < K - start, 0.0).to(tl.float32), 1)
    tl.store(out + head * OUT_HEAD + n, total, n < N)


def matvec_tile(heads: int, n: int, k: int, k_contiguous: bool) -> tuple[int, int, int]:
    """(rows, columns, warps): up to 8 KB a program, less where multiprocessors would stand idle."""
    columns = min(block_for(k), 2048)
    rows, least = 4096 // columns, 1 if k_contiguous else 32
    while rows > least and heads * n < 2 * multiprocessors() * rows:
        rows //= 2
    return rows, columns, 4


@triton.jit(do_not_specialize=["tokens"])
def _tiled_matmul(
    x: Pointer, weight: Pointer, out: Pointer, tokens: Value,
    N: constexpr, K: constexpr, X_TOKEN: constexpr, X_HEAD: constexpr, W_HEAD: constexpr, W_ROW: constexpr,
    W_COLUMN: constexpr, OUT_TOKEN: constexpr, OUT_HEAD: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    BLOCK_K: constexpr, WEIGHTS_FIRST: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One accumulator runs over all of K from the left, so the tile's shape changes no bit."""
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n, k, head = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :], tl.program_id(2)
    x += m * X_TOKEN + head * X_HEAD + k
    weight += head * W_HEAD + n[:, None].to(tl.int64) * W_ROW + k * W_COLUMN
    total = tl.zeros([BLOCK_N, BLOCK_M] if WEIGHTS_FIRST else [BLOCK_M, BLOCK_N], tl.float32)
    await_inputs(PDL)
    for start in range(0, K, BLOCK_K):
        inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        b = tl.load(weight + start * W_COLUMN, (n < N)[:, None] & inside, 0.0)
        a = tl.load(x + start, (m < tokens) & inside, 0.0).to(b.dtype)
        if WEIGHTS_FIRST:
            total = tl.dot(b, tl.trans(a), total, input_precision="ieee")
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    if WEIGHTS_FIRST:
        total = tl.trans(total)
    tl.store(out + m * OUT_TOKEN + head * OUT_HEAD + n[None, :], total, (m < tokens) & (n < N)[None, :])


def choose_tile(tokens: int, outputs: int, depth: int, element_bytes: int) -> Tile:
    """On Hopper every tile has a side of 64 or more, and so uses the same kind of tensor core instruction."""
    if element_bytes == 4 or not is_hopper():
        return Tile(32, 64, 32, 4, 2)
    if tokens <= 16:
        return Tile(16, 64, min(block_for(depth), 256), 4, 5 if depth > 512 else 2, weights_first=True)
    if outputs < 1024 or tokens <= (64 if outputs >= 16384 else 512):
        return Tile(64, 64, 128, 4, 5 if depth > 512 else 2)
    return Tile(128, 256, 64, 8, 4) if depth > 512 else Tile(128, 128, 64, 4, 2)


def _sizes_and_strides(x: Tensor, weight: Tensor, out: Tensor) -> dict[str, int]:
    heads = (x.stride(1), weight.stride(0), out.stride(1)) if x.dim() == 3 else (0, 0, 0)
    names = "N", "K", "W_ROW", "W_COLUMN", "X_HEAD", "W_HEAD", "OUT_HEAD"
    return dict(zip(names, (*weight.shape[-2:], *weight.stride()[-2:], *heads), strict=True))


def matmul_triton(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool = False) -> Tensor:
    tokens, (n, k), per_head = x.shape[0], weight.shape[-2:], x.dim() == 3
    heads = weight.shape[0] if per_head else 1
    # The library's kernels start late, but it can split a long side over more multiprocessors.
    few = 1 < tokens <= 16 and x.element_size() == weight.element_size() == 2 and (k <= 2048 or n >= 16384)
    if batch_invariant or (few and is_hopper()):
        tile = choose_tile(tokens, heads * n, k, weight.element_size())
        launch(
            _tiled_matmul, (ceil_div(n, tile.outputs), ceil_div(tokens, tile.tokens), heads), x, weight, out, tokens,
            **_sizes_and_strides(x, weight, out), X_TOKEN=x.stride(0), OUT_TOKEN=out.stride(0), BLOCK_M=tile.tokens,
            BLOCK_N=tile.outputs, BLOCK_K=tile.depth, WEIGHTS_FIRST=tile.weights_first,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    elif tokens == 1:
        rows, columns, warps = matvec_tile(heads, n, k, weight.stride(-1) == 1)
        launch(
            _matvec, (ceil_div(n, rows), heads), x, weight, out,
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
