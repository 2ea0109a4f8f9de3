"""Activation quantisation to FP8 or INT8.

The Triton helpers here are also the epilogue of the norm, SwiGLU and expert kernels.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch, start_next

LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
MIN_AMAX = tl.constexpr(1e-10)  # keeps a scale above zero


@dataclass(frozen=True, eq=False)
class ActQuant:
    dtype: torch.dtype
    group: int = 0  # the columns that share a scale, a power of two; 0 for one scale a token
    power_of_two: bool = False  # scales are rounded up to one (UE8M0)
    static: Tensor | None = None  # the scale is fixed: [1], or one for each expert

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.group, self.power_of_two, id(self.static)

    def __eq__(self, other: object) -> bool:
        """By value, but `static` by identity: it may not be loaded yet, and reading it would wait for the device."""
        return isinstance(other, ActQuant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def allocate(self, like: Tensor, tokens: int, width: int) -> "QuantizedActs":
        scales = like.new_empty(ceil_div(width, self.group or width), tokens, dtype=torch.float32)
        return QuantizedActs(like.new_empty(tokens, width, dtype=self.dtype), scales)


class QuantizedActs(NamedTuple):
    values: Tensor  # [tokens, width]
    scales: Tensor  # [groups, tokens]


def values_and_scales(x: Tensor | QuantizedActs) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, QuantizedActs) else (x, None)


def quant_constants(act_quant: ActQuant | None) -> dict[str, Any]:
    """The constexprs of a kernel that can quantise its output."""
    if act_quant is None:
        return {"LIMIT": 0.0, "GROUP": 0, "POWER_OF_TWO": False}
    return {"LIMIT": LIMITS[act_quant.dtype], "GROUP": act_quant.group, "POWER_OF_TWO": act_quant.power_of_two}


def quantize_activations_torch(x: Tensor, act_quant: ActQuant) -> QuantizedActs:
    tokens, width = x.shape
    limit = LIMITS[act_quant.dtype]
    group = act_quant.group or width
    groups = F.pad(x.float(), (0, -width % group)).view(tokens, -1, group)
    # By a tensor: on a GPU, torch divides by a number through its reciprocal, and 16-bit inputs often tie.
    scales = groups.abs().amax(-1).clamp(min=MIN_AMAX.value) / groups.new_full((), limit)
    if act_quant.static is not None:
        scales = act_quant.static.expand_as(scales)
    elif act_quant.power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = (groups / scales[..., None]).clamp(-limit, limit).flatten(1)[:, :width]
    values = values if act_quant.dtype.is_floating_point else values.round()
    return QuantizedActs(values.to(act_quant.dtype).contiguous(), scales.T.contiguous())


def dequantize_activations(quantized: QuantizedActs, act_quant: ActQuant) -> Tensor:
    """The fp32 values that `quantized` stands for."""
    width = quantized.values.shape[1]
    return quantized.values.float() * quantized.scales.T.repeat_interleave(act_quant.group or width, dim=1)[:, :width]


def _blocks_and_scales(matrix: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """([blocks down, height, blocks across, width] in the matrix's own type; fp32 scales)"""
    height, width = block
    padded = F.pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    blocks = padded.reshape(padded.shape[0] // height, height, padded.shape[1] // width, width)
    amax = blocks.abs().amax((1, 3)).float().clamp(min=MIN_AMAX.value)
    # By a tensor: a GPU divides by a number through its reciprocal, and would round ties unlike the host.
    return blocks, amax / amax.new_full((), LIMITS[torch.float8_e4m3fn])


def block_scales(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """The scales of `quantize_blocks` alone."""
    return _blocks_and_scales(matrix, block)[1]


def quantize_blocks(matrix: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """A weight matrix as (e4m3 values, padded to whole blocks; an fp32 scale for each block)."""
    blocks, scales = _blocks_and_scales(matrix, block)
    values = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return values.flatten(2).flatten(0, 1), scales


@triton.jit
def to_eight_bits(scaled: Value, dtype: constexpr, LIMIT: constexpr) -> Value:
    """To nearest, ties to even."""
    scaled = tl.minimum(tl.maximum(scaled, -LIMIT), LIMIT)
    if dtype == tl.int8:
        whole = tl.floor(scaled + 0.5)
        scaled = tl.where(whole - scaled == 0.5, 2 * tl.floor(whole / 2), whole)
    return scaled.to(dtype)


@triton.jit
def divide(x: Value, by: Value) -> Value:
    """What `div_rn` gives, with one division for each scale: a product by the reciprocal, corrected once."""
    reciprocal = tl.div_rn(1.0, by)
    estimate = x * reciprocal
    return tl.fma(tl.fma(-estimate, by, x), reciprocal, estimate)


@triton.jit
def scale_for(amax: Value, LIMIT: constexpr, POWER_OF_TWO: constexpr) -> Value:
    scale = tl.div_rn(tl.maximum(amax, MIN_AMAX), LIMIT)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def store_quantized(
    x: Value, first: Value, token: Value, tokens: Value, values: Pointer, scales: Pointer, static: Pointer,
    WIDTH: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
) -> None:  # fmt: skip
    """x is a token's fp32 columns from `first` on, with zeros past WIDTH; all of them if GROUP is 0."""
    size: constexpr = GROUP if GROUP > 0 and x.shape[0] > GROUP else x.shape[0]
    groups = tl.reshape(x, [x.shape[0] // size, size])
    start = first + tl.arange(0, x.shape[0] // size) * size
    scale = scale_for(tl.max(tl.abs(groups), 1), LIMIT, POWER_OF_TWO) if static is None else tl.load(static + 0 * start)
    column = start[:, None] + tl.arange(0, size)[None, :]
    # A fixed scale must clip an infinity, of which `divide` makes a NaN.
    scaled = divide(groups, scale[:, None]) if static is None else tl.div_rn(groups, scale[:, None])
    quantized = to_eight_bits(scaled, values.dtype.element_ty, LIMIT)
    tl.store(values + token * WIDTH + column, quantized, column < WIDTH)
    tl.store(scales + start // size * tokens + token, scale, start < WIDTH)


def row_block(width: int, act_quant: ActQuant | None) -> tuple[int, int]:
    """(columns, warps) of a program that works along one token."""
    block = block_for(width) if act_quant and not act_quant.group else min(block_for(width), 2048)
    return block, min(16, max(1, block // 512))


@triton.jit(do_not_specialize=["tokens"])
def _quantize_activations(
    x: Pointer, values: Pointer, scales: Pointer, static: Pointer, tokens: Value,
    X_STRIDE: constexpr, WIDTH: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    start_next(PDL)
    await_inputs(PDL)
    row = tl.load(x + token * X_STRIDE + column, column < WIDTH, 0.0).to(tl.float32)
    store_quantized(row, first, token, tokens, values, scales, static, WIDTH, LIMIT, GROUP, POWER_OF_TWO)


def quantize_activations_triton(x: Tensor, act_quant: ActQuant) -> QuantizedActs:
    tokens, width = x.shape
    quantized = act_quant.allocate(x, tokens, width)
    block, warps = row_block(width, act_quant)
    launch(
        _quantize_activations, (tokens, ceil_div(width, block)), x, *quantized, act_quant.static, tokens,
        X_STRIDE=x.stride(0), WIDTH=width, BLOCK=block, num_warps=warps, **quant_constants(act_quant),
    )  # fmt: skip
    return quantized


quantize_activations = by_device(quantize_activations_triton, quantize_activations_torch)
