"""The second half of a split-K GEMM: the sum of its partial results, with SwiGLU and quantisation if they follow."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, QuantizedActs, quant_constants, store_quantized, values_and_scales
from .activation import silu_and_mul
from .backend import Pointer, Value, await_inputs, ceil_div, launch, loads_first, start_next, triton_dtype

BLOCK = 256  # columns
TOGETHER = 8  # splits that load at one time


def new_partials(like: Tensor, tokens: int, width: int, splits: int) -> Tensor:
    return like.new_empty(tokens, splits, width, dtype=torch.float32)


def can_quantize(act_quant: ActQuant) -> bool:
    """Whether a program of `sum_splits` has all that a scale depends on."""
    return act_quant.static is None and bool(act_quant.group) and BLOCK % act_quant.group == 0


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partials: Pointer, out: Pointer, scales: Pointer, splits: Value,
    N: constexpr, OUT_STRIDE: constexpr, GATED: constexpr, CLAMP: constexpr, DTYPE: constexpr, LIMIT: constexpr,
    GROUP: constexpr, POWER_OF_TWO: constexpr, TOGETHER: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    width: constexpr = 2 * N if GATED else N
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    partials += token * splits * width + column
    start_next(PDL)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    up = tl.zeros([BLOCK], tl.float32)
    for done in range(0, splits, TOGETHER):
        for split in tl.static_range(TOGETHER):
            inside = column < tl.where(done + split < splits, N, 0)
            total += tl.load(partials + (done + split) * width, inside, 0.0)
            if GATED:
                up += tl.load(partials + (done + split) * width + N, inside, 0.0)
    if GATED:
        total = silu_and_mul(total, up, CLAMP)
    if scales is None:
        tl.store(out + token * OUT_STRIDE + column, total, column < N)
    else:
        rounded = total.to(DTYPE).to(tl.float32)
        store_quantized(rounded, first, token, tl.num_programs(0), out, scales, None, N, LIMIT, GROUP, POWER_OF_TWO)


def sum_splits(
    partials: Tensor,
    out: Tensor | QuantizedActs,
    *,
    gated: bool = False,
    clamp: float = 0.0,
    act_quant: ActQuant | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """`partials` is [tokens, splits, n], or [tokens, splits, gate | up] if `gated`. A row of garbage stays garbage.

    With an `act_quant` that it `can_quantize` with, the sum is cast to `dtype` and then quantised.
    """
    result, scales = values_and_scales(out)
    tokens, n = result.shape
    launch(
        _sum_splits, (tokens, ceil_div(n, BLOCK)), partials, result, scales, partials.shape[1],
        N=n, OUT_STRIDE=result.stride(0), GATED=gated, CLAMP=clamp, DTYPE=triton_dtype(dtype), TOGETHER=TOGETHER,
        BLOCK=BLOCK, num_warps=2, **quant_constants(act_quant), **loads_first(),
    )  # fmt: skip
