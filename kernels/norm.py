"""Residual add, RMSNorm or LayerNorm, and the next layer's activation rounding, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import NO_ACT_QUANT, ActQuant, QuantizedActs, quantize_activations_torch, store_quantized
from .backend import Pointer, Value, await_inputs, block_for, by_device, launch


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    centered: bool = False  # LayerNorm without a bias; otherwise RMSNorm


class Terms(NamedTuple):
    """An input of `add_norm` that is still to be summed, such as the outputs of a token's experts."""

    values: Tensor  # [tokens, terms, hidden], to be summed over terms

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda


class Normed(NamedTuple):
    values: Tensor
    quantized: QuantizedActs | None = None  # the same values, if quantisation was asked for
    act_quant: ActQuant | None = None  # what made `quantized`
    residual: Tensor | None = None  # the sum, before the norm

    def quantized_for(self, act_quant: ActQuant | None) -> QuantizedActs | None:
        """`quantized`, if it is what `act_quant` would make."""
        return self.quantized if act_quant == self.act_quant else None


def _terms_of(x: Tensor | Terms) -> Tensor:
    """[tokens, terms, hidden]"""
    if isinstance(x, Terms):
        assert x.values.dim() == 3, f"Terms holds [tokens, terms, hidden], not {tuple(x.values.shape)}"
        return x.values
    assert x.dim() == 2, f"add_norm takes [tokens, hidden], not {tuple(x.shape)}; wrap terms of a sum in Terms"
    return x[:, None]


def norm_torch(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight.float()).to(x.dtype)


def add_norm_torch(
    x: Tensor | Terms, residual: Tensor | None, norm: Norm, scale: float = 1.0, act_quant: ActQuant | None = None
) -> Normed:
    """The norm of residual + scale * x, for x [tokens, hidden] or the sum of its terms."""
    terms = _terms_of(x)
    total = (terms.float().sum(1) if isinstance(x, Terms) else x.float()) * scale
    total = (total if residual is None else total + residual).to(terms.dtype)
    values = norm_torch(total, norm)
    quantized = quantize_activations_torch(values, act_quant) if act_quant else None
    return Normed(values=values, quantized=quantized, act_quant=act_quant, residual=total)


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    x: Pointer, residual: Pointer, weight: Pointer, normed: Pointer, totals: Pointer, quantized: Pointer,
    scales: Pointer,
    static: Pointer, tokens: Value,
    X_STRIDE: constexpr, TERMS: constexpr, WIDTH: constexpr, EPS: constexpr, CENTERED: constexpr, SCALE: constexpr,
    LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0.0)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(x + token * X_STRIDE + term * WIDTH + column, inside, 0.0).to(tl.float32)
    total *= SCALE
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, inside, 0.0).to(tl.float32)
    stored = total.to(totals.dtype.element_ty)
    tl.store(totals + token * WIDTH + column, stored, inside)
    total = stored.to(tl.float32)
    if CENTERED:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    result = (total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gain.to(tl.float32)).to(stored.dtype)
    tl.store(normed + token * WIDTH + column, result, inside)
    if quantized is not None:
        store_quantized(
            result.to(tl.float32), 0, token, tokens, quantized, scales, static, WIDTH, LIMIT, GROUP, POWER_OF_TWO
        )


def add_norm_triton(
    x: Tensor | Terms, residual: Tensor | None, norm: Norm, scale: float = 1.0, act_quant: ActQuant | None = None
) -> Normed:
    terms = _terms_of(x)
    tokens, count, width = terms.shape
    block = block_for(width)
    values = terms.new_empty(tokens, width)
    total = terms.new_empty(tokens, width)
    quantized = act_quant.allocate(terms, tokens, width) if act_quant else None
    launch(
        _add_norm, (tokens,), terms, residual, norm.weight, values, total, *(quantized or (None, None)),
        act_quant.static if act_quant else None, tokens,
        X_STRIDE=terms.stride(0), TERMS=count, WIDTH=width, EPS=norm.eps,
        CENTERED=norm.centered, SCALE=scale, BLOCK=block, num_warps=min(16, max(1, block // 256)),
        **(act_quant.constants() if act_quant else NO_ACT_QUANT),
    )  # fmt: skip
    return Normed(values=values, quantized=quantized, act_quant=act_quant, residual=total)


add_norm = by_device(add_norm_triton, add_norm_torch)
