"""Residual add, RMSNorm or LayerNorm, and the quantisation of the next GEMM's input, in one pass."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, QuantizedActs, quant_constants, quantize_activations_torch, store_quantized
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


class AddNorm(NamedTuple):
    """The arguments of `add_norm` after x, for a kernel that makes x itself and ends in `finish_norm`."""

    residual: Tensor | None
    norm: Norm
    scale: float = 1.0
    act_quant: ActQuant | None = None

    def prepare(self, like: Tensor, tokens: int) -> tuple[Normed, dict[str, Any]]:
        """The outputs, and the kernel's arguments by name."""
        width = like.shape[-1]
        act_quant = self.act_quant
        quantized = act_quant.allocate(like, tokens, width) if act_quant else None
        normed = Normed(like.new_empty(tokens, width), quantized, act_quant, residual=like.new_empty(tokens, width))
        return normed, {
            "residual": self.residual,
            "weight": self.norm.weight,
            "normed": normed.values,
            "new_residual": normed.residual,
            "quantized": quantized and quantized.values,
            "scales": quantized and quantized.scales,
            "static": act_quant and act_quant.static,
            "EPS": self.norm.eps,
            "CENTERED": self.norm.centered,
            "SCALE": self.scale,
            **quant_constants(act_quant),
        }


@triton.jit
def finish_norm(
    total: Value, gamma: Value, token: Value, tokens: Value, normed: Pointer, new_residual: Pointer,
    quantized: Pointer, scales: Pointer, static: Pointer, WIDTH: constexpr, EPS: constexpr, CENTERED: constexpr,
    LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
) -> None:  # fmt: skip
    """`total` is a token's new residual in fp32, with zeros past WIDTH."""
    column = tl.arange(0, total.shape[0])
    inside = column < WIDTH
    stored = total.to(new_residual.dtype.element_ty)
    tl.store(new_residual + token * WIDTH + column, stored, inside)
    total = stored.to(tl.float32)
    if CENTERED:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    result = (total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * gamma.to(tl.float32)).to(stored.dtype)
    tl.store(normed + token * WIDTH + column, result, inside)
    if quantized is not None:
        store_quantized(
            result.to(tl.float32), 0, token, tokens, quantized, scales, static, WIDTH, LIMIT, GROUP, POWER_OF_TWO
        )


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    x: Pointer, tokens: Value, residual: Pointer, weight: Pointer, normed: Pointer, new_residual: Pointer,
    quantized: Pointer, scales: Pointer, static: Pointer,
    X_STRIDE: constexpr, TERMS: constexpr, WIDTH: constexpr, EPS: constexpr, CENTERED: constexpr, SCALE: constexpr,
    LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gamma = tl.load(weight + column, inside, 0.0)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(x + token * X_STRIDE + term * WIDTH + column, inside, 0.0).to(tl.float32)
    total *= SCALE
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, inside, 0.0).to(tl.float32)
    finish_norm(
        total, gamma, token, tokens, normed, new_residual, quantized, scales, static,
        WIDTH, EPS, CENTERED, LIMIT, GROUP, POWER_OF_TWO,
    )  # fmt: skip


def add_norm_triton(
    x: Tensor | Terms, residual: Tensor | None, norm: Norm, scale: float = 1.0, act_quant: ActQuant | None = None
) -> Normed:
    terms = _terms_of(x)
    tokens, count, width = terms.shape
    block = block_for(width)
    normed, arguments = AddNorm(residual, norm, scale, act_quant).prepare(terms, tokens)
    launch(
        _add_norm, (tokens,), terms, tokens, X_STRIDE=terms.stride(0), TERMS=count, WIDTH=width, BLOCK=block,
        num_warps=min(16, max(1, block // 256)), **arguments,
    )  # fmt: skip
    return normed


add_norm = by_device(add_norm_triton, add_norm_torch)
