"""Kimi delta attention (KDA), before and after the recurrence: the terms of each token, and the gated norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .activation import softplus
from .backend import Pointer, await_inputs, block_for, by_device, ceil_div, launch, start_next
from .history import History, look_back, look_back_torch, remember_block, remember_torch
from .norm import Norm, norm_torch
from .states import BLOCK_TOKENS

L2_EPS = tl.constexpr(1e-6)
HEADS_PER_PROGRAM = 4
# A head's terms are q | k | v | log decay | beta and spare columns, which the chunked scan uses.
TAIL = tl.constexpr(BLOCK_TOKENS)


@dataclass(frozen=True, kw_only=True)
class KdaRule:
    """All in fp32."""

    convolution: Tensor  # [q | k | v channels, taps], oldest tap first
    decay_bias: Tensor  # [heads x width]
    log_rate: Tensor  # [heads]
    lower_bound: float  # of the log decay; 0 for none


def kda_terms_torch(inputs: History, decays: Tensor, betas: Tensor, rule: KdaRule) -> Tensor:
    """[tokens, heads, terms] in fp32, from projections: inputs [q | k | v], decays [heads x width], betas [heads]."""
    tokens, heads = betas.shape
    taps, _ = look_back_torch(inputs, torch.arange(tokens, device=betas.device), rule.convolution.shape[1])
    q, k, v = F.silu((taps * rule.convolution.flip(1).T).sum(1)).view(tokens, 3, heads, -1).unbind(1)
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS.value) for x in (q, k))
    z = (decays.float() + rule.decay_bias).view_as(q)
    rate = rule.log_rate.exp()[:, None]
    log_decay = rule.lower_bound * (rate * z).sigmoid() if rule.lower_bound else -rate * F.softplus(z)
    tail = betas.float().sigmoid()[..., None].expand(-1, -1, TAIL.value)
    return torch.cat([q * q.shape[2] ** -0.5, k, v, log_decay, tail], dim=2)


@triton.jit
def _kda_terms(
    decays: Pointer, betas: Pointer, convolution: Pointer, decay_bias: Pointer, log_rate: Pointer, terms: Pointer,
    values: Pointer, ring: Pointer, rows: Pointer, positions: Pointer,
    HISTORY: constexpr, DECAY_TOKEN: constexpr, BETA_TOKEN: constexpr, HEADS: constexpr, WIDTH: constexpr,
    TAPS: constexpr, LOWER_BOUND: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A warp takes one of a head's q, k, v and decay. In one dimension its loads share a layout, and go together."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    part = tl.program_id(2)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    channel = head * WIDTH + column
    terms += (token.to(tl.int64) * HEADS + head) * (4 * WIDTH + TAIL) + part * WIDTH
    if part < 3:
        row = tl.load(rows + token)
        position = tl.load(positions + token)
        own = part * HEADS * WIDTH + channel
        taps = ()
        sources = ()
        for back in tl.static_range(TAPS):
            taps += (tl.load(convolution + own * TAPS + (TAPS - 1 - back), inside, 0.0),)  # type: ignore[assignment]
            sources += (look_back(values, ring, rows, token, row, position, back, HISTORY),)  # type: ignore[assignment]
        await_inputs(PDL)
        x = tl.zeros([BLOCK], tl.float32)
        for back in tl.static_range(TAPS):
            present = column < tl.where((back <= position) & (row > 0), WIDTH, 0)
            x += taps[back] * tl.load(sources[back] + own, present, 0.0).to(tl.float32)
        x *= tl.sigmoid(x)
        if part < 2:
            x *= tl.rsqrt(tl.sum(x * x) + L2_EPS) * tl.where(part == 0, WIDTH**-0.5, 1.0)
        tl.store(terms + column, x, inside)
    else:
        z = tl.load(decay_bias + channel, inside, 0.0)
        rate = tl.exp(tl.load(log_rate + head))
        await_inputs(PDL)
        z += tl.load(decays + token.to(tl.int64) * DECAY_TOKEN + channel, inside, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(betas + token.to(tl.int64) * BETA_TOKEN + head).to(tl.float32))
        log_decay = LOWER_BOUND * tl.sigmoid(rate * z) if LOWER_BOUND != 0 else -rate * softplus(z)
        tl.store(terms + column, log_decay, inside)
        tl.store(terms + WIDTH + tl.arange(0, TAIL), beta)


def kda_terms_triton(inputs: History, decays: Tensor, betas: Tensor, rule: KdaRule) -> Tensor:
    tokens, heads = betas.shape
    width = decays.shape[1] // heads
    terms = decays.new_empty(tokens, heads, 4 * width + TAIL.value, dtype=torch.float32)
    launch(
        _kda_terms, (tokens, heads, 4),
        decays, betas, rule.convolution, rule.decay_bias, rule.log_rate, terms, **inputs.arguments(),
        DECAY_TOKEN=decays.stride(0), BETA_TOKEN=betas.stride(0), HEADS=heads, WIDTH=width,
        TAPS=rule.convolution.shape[1], LOWER_BOUND=rule.lower_bound, BLOCK=block_for(width), num_warps=1,
    )  # fmt: skip
    return terms


def gated_norm_torch(x: Tensor, gates: Tensor, norm: Norm, inputs: History, terms: History) -> Tensor:
    """norm(x) * sigmoid(gates), like `gates` [tokens, heads x width], from x [tokens, heads, width].

    Padding, whose x is undefined, gives zeros. The two histories are remembered, which saves their launches.
    """
    remember_torch(inputs)
    remember_torch(terms)
    gated = norm_torch(x, norm).flatten(1) * gates.float().sigmoid()
    return torch.where(inputs.tokens.rows[:, None] > 0, gated, 0).to(gates.dtype)


@triton.jit
def _gated_norm(
    x: Pointer, gates: Pointer, weight: Pointer, out: Pointer, inputs: Pointer, input_ring: Pointer, terms: Pointer,
    term_ring: Pointer, rows: Pointer, positions: Pointer,
    INPUTS: constexpr, TERMS: constexpr, INPUT_BLOCKS: constexpr, GATE_TOKEN: constexpr, HEADS: constexpr,
    WIDTH: constexpr, EPS: constexpr, BLOCK_H: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A token's first programs take its heads. The next remember its inputs, and the last its terms."""
    block = tl.program_id(1) - tl.cdiv(HEADS, BLOCK_H)
    if block >= INPUT_BLOCKS:
        remember_block(block - INPUT_BLOCKS, terms, term_ring, rows, positions, TERMS, PDL)
        return
    if block >= 0:
        remember_block(block, inputs, input_ring, rows, positions, INPUTS, PDL)
        return
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < WIDTH)
    cell = (token * HEADS + head) * WIDTH + column
    gamma = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    real = inside & (column < tl.where(tl.load(rows + token) > 0, WIDTH, 0))
    start_next(PDL)
    await_inputs(PDL)
    own = tl.load(x + cell, real, 0.0)
    gate = tl.load(gates + token * GATE_TOKEN + head * WIDTH + column, real, 0.0).to(tl.float32)
    own *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / WIDTH + EPS) * gamma
    tl.store(out + cell, own * tl.sigmoid(gate), inside)


def gated_norm_triton(x: Tensor, gates: Tensor, norm: Norm, inputs: History, terms: History) -> Tensor:
    tokens, heads, width = x.shape
    out = gates.new_empty(gates.shape)
    launch(
        _gated_norm, (tokens, ceil_div(heads, HEADS_PER_PROGRAM) + inputs.blocks + terms.blocks),
        x, gates, norm.weight, out, inputs.values, inputs.ring, terms.values, terms.ring, inputs.tokens.rows,
        inputs.tokens.positions,
        INPUTS=inputs.layout, TERMS=terms.layout, INPUT_BLOCKS=inputs.blocks, GATE_TOKEN=gates.stride(0), HEADS=heads,
        WIDTH=width, EPS=norm.eps, BLOCK_H=HEADS_PER_PROGRAM, BLOCK=block_for(width),
    )  # fmt: skip
    return out


kda_terms = by_device(kda_terms_triton, kda_terms_torch)
gated_norm = by_device(gated_norm_triton, gated_norm_torch)
