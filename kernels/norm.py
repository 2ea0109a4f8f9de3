"""Residual add, RMSNorm or LayerNorm, and the quantisation of the next GEMM's input, in one pass."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, QuantizedActs, quant_constants, quantize_activations_torch, store_quantized
from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch


class Mixer(NamedTuple):
    """Hyper-connections' weights before a norm, in fp32. They give pre | post | matrix, or only pre at the end."""

    streams: int
    weight: Tensor  # [products, streams x hidden]
    bias: Tensor  # [products]
    scale: Tensor  # one for each part
    eps: float
    iterations: int = 0  # of Sinkhorn's

    @property
    def is_last(self) -> bool:
        return len(self.weight) == self.streams


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    centered: bool = False  # LayerNorm without a bias; otherwise RMSNorm
    mixer: Mixer | None = None  # of a residual that has several streams


class Terms(NamedTuple):
    """An input of `add_norm` that is still to be summed, such as the outputs of a token's experts."""

    values: Tensor  # [tokens, terms, hidden], to be summed over terms
    dtype: torch.dtype | None = None  # of the sum, if it is not the terms'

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


def terms_of(x: Tensor | Terms) -> tuple[Tensor, torch.dtype]:
    """[tokens, terms, hidden], and the type of their sum."""
    if isinstance(x, Terms):
        assert x.values.dim() == 3, f"Terms holds [tokens, terms, hidden], not {tuple(x.values.shape)}"
        return x.values, x.dtype or x.values.dtype
    assert x.dim() == 2, f"add_norm takes [tokens, hidden], not {tuple(x.shape)}; wrap terms of a sum in Terms"
    return x[:, None], x.dtype


def norm_torch(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float() - x.float().mean(-1, keepdim=True) if norm.centered else x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.weight.float()).to(x.dtype)


def add_norm_torch(
    x: Tensor | Terms, residual: Tensor | None, norm: Norm, scale: float = 1.0, act_quant: ActQuant | None = None
) -> Normed:
    """The norm of residual + scale * x, for x [tokens, hidden] or the sum of its terms.

    Without a residual, x may be wider than the norm: its further columns are only summed.
    """
    terms, dtype = terms_of(x)
    total = (terms.float().sum(1) if isinstance(x, Terms) else x.float()) * scale
    total = (total if residual is None else total + residual).to(dtype)
    values = norm_torch(total[:, : len(norm.weight)], norm)
    quantized = quantize_activations_torch(values, act_quant) if act_quant else None
    return Normed(values=values, quantized=quantized, act_quant=act_quant, residual=total)


class AddNorm(NamedTuple):
    """The arguments of `add_norm` after x, for a kernel that makes x itself and ends in `finish_norm`."""

    residual: Tensor | None
    norm: Norm
    scale: float = 1.0
    act_quant: ActQuant | None = None

    def prepare(self, like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> tuple[Normed, dict[str, Any]]:
        """The outputs, and the kernel's arguments by name."""
        width = len(self.norm.weight)
        act_quant = self.act_quant
        quantized = act_quant.allocate(like, tokens, width) if act_quant else None
        total = like.new_empty(tokens, like.shape[-1], dtype=dtype)
        normed = Normed(total.new_empty(tokens, width), quantized, act_quant, residual=total)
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
    X_STRIDE: constexpr, TERMS: constexpr, X_WIDTH: constexpr, WIDTH: constexpr, EPS: constexpr, CENTERED: constexpr,
    SCALE: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A token's first program takes the norm's columns, and any others take the rest."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1) if X_WIDTH > WIDTH else 0
    column = tl.where(part > 0, WIDTH + (part - 1) * BLOCK, 0) + tl.arange(0, BLOCK)
    inside = column < tl.where(part > 0, X_WIDTH, WIDTH)
    gamma = tl.load(weight + column, column < WIDTH, 0.0)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(x + token * X_STRIDE + term * X_WIDTH + column, inside, 0.0).to(tl.float32)
    total *= SCALE
    if residual is not None:
        total += tl.load(residual + token * WIDTH + column, inside, 0.0).to(tl.float32)
    if part > 0:
        tl.store(new_residual + token * X_WIDTH + column, total, inside)
    else:
        finish_norm(
            total, gamma, token, tokens, normed, new_residual + token * (X_WIDTH - WIDTH), quantized, scales, static,
            WIDTH, EPS, CENTERED, LIMIT, GROUP, POWER_OF_TWO,
        )  # fmt: skip


def add_norm_triton(
    x: Tensor | Terms, residual: Tensor | None, norm: Norm, scale: float = 1.0, act_quant: ActQuant | None = None
) -> Normed:
    terms, dtype = terms_of(x)
    tokens, count, x_width = terms.shape
    width = len(norm.weight)
    if x_width > width and isinstance(x, Tensor) and scale == 1:  # it is its own sum
        return add_norm_triton(x[:, :width], None, norm, act_quant=act_quant)._replace(residual=x)
    block = block_for(width)
    normed, arguments = AddNorm(residual, norm, scale, act_quant).prepare(terms, tokens, dtype)
    launch(
        _add_norm, (tokens, 1 + ceil_div(x_width - width, block)), terms, tokens, X_STRIDE=terms.stride(0), TERMS=count,
        X_WIDTH=x_width, WIDTH=width, BLOCK=block, num_warps=min(16, max(1, block // 256)), **arguments,
    )  # fmt: skip
    return normed


add_norm = by_device(add_norm_triton, add_norm_torch)
