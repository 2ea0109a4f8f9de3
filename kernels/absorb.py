"""The per-head GEMMs of absorbed MLA: queries go into the latent space, and attention's results come back from it.

For a few tokens, the queries' GEMM shares RoPE's launch, and the results' GEMM quantises for the output projection.
More tokens take `matmul`.
"""

from typing import Any, NamedTuple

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
    multiprocessors,
    runs_gluon,
)
from .matmul import matmul_torch, matmul_triton

TOKENS = tl.constexpr(16)  # of a program
MOST_COLUMNS = 512  # that fit the shared memory


class HeadGemm(NamedTuple):
    """out = x @ weight.T for each head."""

    x: Tensor  # [tokens, heads, k]
    weight: Tensor  # [heads, n, k]
    out: Tensor  # [tokens, heads, n], contiguous
    batch_invariant: bool = False

    @property
    def tiles(self) -> int:
        return ceil_div(len(self.x), TOKENS.value) * len(self.weight)

    @property
    def is_small(self) -> bool:
        return (
            is_hopper()
            and not self.batch_invariant
            and self.x.element_size() == 2
            and self.x.shape[2] <= MOST_COLUMNS
            and self.tiles <= multiprocessors()
        )

    def arguments(self, block_n: int) -> dict[str, Any]:
        """Those of `head_product`."""
        heads, n, k = self.weight.shape
        return {
            "x": self.x,
            "weight": self.weight,
            "out": self.out,
            "tokens": len(self.x),
            "SIZES": (heads, n, k, block_n, block_for(k)),
            "STRIDES": (*self.x.stride()[:2], *self.weight.stride()),
        }


@triton.jit
def head_product(
    program: Value, x: Pointer, weight: Pointer, out: Pointer, tokens: Value,
    SIZES: constexpr, STRIDES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One tile. It awaits the inputs."""
    heads: constexpr = SIZES[0]
    block_n: constexpr = SIZES[3]
    blocks: constexpr = (SIZES[1] + block_n - 1) // block_n
    head = program // blocks % heads
    n = (program % blocks * block_n + tl.arange(0, block_n))[:, None]
    m = program // (blocks * heads) * TOKENS + tl.arange(0, TOKENS)
    k = tl.arange(0, SIZES[4])[None, :]
    a = tl.load(weight + head * STRIDES[2] + n * STRIDES[3] + k * STRIDES[4], (n < SIZES[1]) & (k < SIZES[2]), 0.0)
    await_inputs(PDL)
    b = tl.load(x + m[:, None] * STRIDES[0] + head * STRIDES[1] + k, (m < tokens)[:, None] & (k < SIZES[2]), 0.0)
    product = tl.dot(a, tl.trans(b)).to(out.dtype.element_ty)
    tl.store(out + (m[None, :] * heads + head) * SIZES[1] + n, product, (m < tokens)[None, :] & (n < SIZES[1]))


def absorb_values_torch(
    mixed: Tensor, weight: Tensor, out: Tensor, act_quant: ActQuant | None, batch_invariant: bool = False
) -> QuantizedActs | None:
    """Fill `out` [tokens, heads, value]. Where that costs no kernel, also returns it as `act_quant` quantises it."""
    matmul_torch(mixed, weight, out)
    return None


def absorb_values_triton(
    mixed: Tensor, weight: Tensor, out: Tensor, act_quant: ActQuant | None, batch_invariant: bool = False
) -> QuantizedActs | None:
    gemm = HeadGemm(mixed, weight, out, batch_invariant)
    if gemm.is_small and runs_gluon():
        from .hopper.values import absorb_few_values, suits

        if suits(weight):
            return absorb_few_values(mixed, weight, out, act_quant, TOKENS.value)
    matmul_triton(*gemm)
    return None


absorb_values = by_device(absorb_values_triton, absorb_values_torch)
