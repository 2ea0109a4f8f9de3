"""SwiGLU for dense MLPs, fused with the quantisation of the next GEMM's input."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import (
    ActQuant,
    QuantizedActs,
    quant_constants,
    quantize_activations_torch,
    row_block,
    store_quantized,
    values_and_scales,
)
from .backend import Pointer, Value, await_inputs, by_device, ceil_div, launch


def silu_and_mul_torch(gate_up: Tensor, clamp: float) -> Tensor:
    """silu(gate) * up, from [tokens, gate | up]. Any `clamp` first bounds the gate from above, and up on both sides."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate.clamp(max=clamp)) * up.clamp(-clamp, clamp) if clamp else F.silu(gate) * up


def swiglu_torch(gate_up: Tensor, act_quant: ActQuant | None = None, clamp: float = 0.0) -> Tensor | QuantizedActs:
    inner = silu_and_mul_torch(gate_up, clamp)
    return quantize_activations_torch(inner, act_quant) if act_quant else inner.to(gate_up.dtype)


@triton.jit
def softplus(x: Value) -> Value:
    """Far below zero, 1 + exp(x) would round the result away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def silu_and_mul(gate: Value, up: Value, CLAMP: constexpr) -> Value:
    """The epilogue of every gated GEMM, in fp32. NaN passes the clamp."""
    if CLAMP > 0:
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: Pointer, out: Pointer, scales: Pointer, static: Pointer, tokens: Value,
    WIDTH: constexpr, CLAMP: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    if CLAMP > 0:
        inner = silu_and_mul(
            gate, tl.load(gate_up + (token * 2 + 1) * WIDTH + column, inside, 0.0).to(tl.float32), CLAMP
        )
    else:  # loading `up` ahead of the sigmoid takes more registers
        inner = gate * tl.sigmoid(gate)
        inner *= tl.load(gate_up + (token * 2 + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    if scales is None:
        tl.store(out + token * WIDTH + column, inner, inside)
    else:
        store_quantized(inner, first, token, tokens, out, scales, static, WIDTH, LIMIT, GROUP, POWER_OF_TWO)


def swiglu_triton(gate_up: Tensor, act_quant: ActQuant | None = None, clamp: float = 0.0) -> Tensor | QuantizedActs:
    tokens = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = act_quant.allocate(gate_up, tokens, width) if act_quant else gate_up.new_empty(tokens, width)
    block, warps = row_block(width, act_quant)
    launch(
        _swiglu, (tokens, ceil_div(width, block)),
        gate_up, *values_and_scales(out), act_quant.static if act_quant else None, tokens,
        WIDTH=width, CLAMP=clamp, BLOCK=block, num_warps=warps, **quant_constants(act_quant),
    )  # fmt: skip
    return out


swiglu = by_device(swiglu_triton, swiglu_torch)
