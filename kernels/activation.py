"""SwiGLU for dense MLPs, with the next layer's activation rounding."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import NO_ACT_QUANT, ActQuant, QuantizedActs, quantize_activations_torch, row_block, store_quantized
from .backend import Pointer, Value, await_inputs, by_device, ceil_div, launch


def swiglu_torch(gate_up: Tensor, act_quant: ActQuant | None = None) -> Tensor | QuantizedActs:
    """silu(gate) * up, from [tokens, gate | up]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (
        quantize_activations_torch(F.silu(gate) * up, act_quant) if act_quant else (F.silu(gate) * up).to(gate_up.dtype)
    )


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: Pointer, out: Pointer, scales: Pointer, static: Pointer, tokens: Value,
    WIDTH: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    inner = gate * tl.sigmoid(gate) * tl.load(gate_up + (token * 2 + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    if scales is None:
        tl.store(out + token * WIDTH + column, inner, inside)
    else:
        store_quantized(inner, first, token, tokens, out, scales, static, WIDTH, LIMIT, GROUP, POWER_OF_TWO)


def swiglu_triton(gate_up: Tensor, act_quant: ActQuant | None = None) -> Tensor | QuantizedActs:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = act_quant.allocate(gate_up, tokens, width) if act_quant else gate_up.new_empty(tokens, width)
    block, warps = row_block(width, act_quant)
    launch(
        _swiglu, (tokens, ceil_div(width, block)), gate_up, *(out if act_quant else (out, None)),
        act_quant.static if act_quant else None, tokens,
        WIDTH=width, BLOCK=block, num_warps=warps, **(act_quant.constants() if act_quant else NO_ACT_QUANT),
    )  # fmt: skip
    return out


swiglu = by_device(swiglu_triton, swiglu_torch)
