"""Manifold-constrained hyper-connections (mHC): all that happens to the residual streams between two sublayers.

The first kernel spreads a sublayer's output over the streams and mixes them, and multiplies each block of columns with
the next mixer's weight. The second adds up those products, which give the next sublayer's input and its *mix*.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant
from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch
from .norm import AddNorm, Norm, Normed, Terms, add_norm_torch, finish_norm, terms_of

TILE_TOKENS = 16
BLOCK_COLUMNS = 64  # of each stream


class Streams(NamedTuple):
    values: Tensor | None  # [tokens, streams, hidden]; None stands for zeros
    # [tokens, 1 + streams, streams] in fp32: what each new stream takes of the output, and of each old stream.
    mix: Tensor | None = None  # None: all of the output, and of its own old self


def hyper_norm_torch(
    output: Tensor | Terms, streams: Streams, norm: Norm, act_quant: ActQuant | None = None
) -> tuple[Normed, Streams]:
    """Add a sublayer's `output` to the streams. Returns the norm of their collapse by `norm.mixer`, and them."""
    mixer = norm.mixer
    assert mixer
    count = mixer.streams
    terms, dtype = terms_of(output)
    added = terms.float().sum(1, keepdim=True)
    old = added.new_zeros(len(added), count, 1) if streams.values is None else streams.values.float()
    new = (added + old if streams.mix is None else streams.mix.mT @ torch.cat([added, old], dim=1)).to(dtype)
    flat = new.float().flatten(1)
    products = flat @ mixer.weight.T * torch.rsqrt(flat.square().mean(1, keepdim=True) + norm.eps)
    pre = (products[:, :count] * mixer.scale[0] + mixer.bias[:count]).sigmoid() + mixer.eps
    normed = add_norm_torch((pre[..., None] * new.float()).sum(1).to(dtype), None, norm, act_quant=act_quant)
    if mixer.is_last:
        return normed, Streams(new)
    post = 2 * (products[:, count : 2 * count] * mixer.scale[1] + mixer.bias[count : 2 * count]).sigmoid()
    logits = products[:, 2 * count :] * mixer.scale[2] + mixer.bias[2 * count :]
    matrix = logits.view(-1, count, count).softmax(2) + mixer.eps
    for iteration in range(mixer.iterations):
        if iteration:
            matrix = matrix / (matrix.sum(2, keepdim=True) + mixer.eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + mixer.eps)
    return normed, Streams(new, torch.cat([post[:, None], matrix], dim=1))


@triton.jit(do_not_specialize=["tokens"])
def _mix_streams(
    output: Pointer, old: Pointer, mix: Pointer, weight: Pointer, new: Pointer, partials: Pointer, tokens: Value,
    OUTPUT_TOKEN: constexpr, TERMS: constexpr, STREAMS: constexpr, WIDTH: constexpr, PRODUCTS: constexpr,
    TILE: constexpr, BLOCK: constexpr, BLOCK_P: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """`partials` is [tokens, blocks, BLOCK_P]: the PRODUCTS, and then the sum of squares.

    A warp takes a stream, as one of a batch of GEMMs. In one GEMM every warp would hold the whole tile, and spill.
    """
    stream = tl.arange(0, STREAMS)[:, None, None]
    tile = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    token = tile[None, :, :]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, None, :]
    product = tl.arange(0, BLOCK_P)
    live = token < tokens
    inside = live & (column < WIDTH)
    weight += (product[None, :, None] * STREAMS + stream) * WIDTH + column
    weights = tl.load(weight, (product < PRODUCTS)[None, :, None] & (column < WIDTH), 0.0)
    await_inputs(PDL)
    x = tl.zeros([STREAMS, TILE, BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        x += tl.load(output + token * OUTPUT_TOKEN + term * WIDTH + column, inside, 0.0).to(tl.float32)
    if mix is not None:
        mix += token * (1 + STREAMS) * STREAMS + stream
        x *= tl.load(mix, live, 0.0)
        for source in tl.static_range(STREAMS):
            share = tl.load(mix + (1 + source) * STREAMS, live, 0.0)
            x += share * tl.load(old + (token * STREAMS + source) * WIDTH + column, inside, 0.0).to(tl.float32)
    elif old is not None:
        x += tl.load(old + (token * STREAMS + stream) * WIDTH + column, inside, 0.0).to(tl.float32)
    stored = x.to(new.dtype.element_ty)
    tl.store(new + (token * STREAMS + stream) * WIDTH + column, stored, inside)
    weights = tl.permute(weights, 0, 2, 1)
    high = weights.to(stored.dtype)
    products = tl.dot(stored, high, input_precision="ieee")
    if stored.dtype != tl.float32:  # the fp32 weights are two 16-bit terms, for the tensor cores
        products = tl.dot(stored, (weights - high.to(tl.float32)).to(stored.dtype), products)
    x = stored.to(tl.float32)
    products = tl.where(product[None, None, :] == PRODUCTS, tl.sum(x * x, 2, keep_dims=True), products)
    partials += (tile * tl.num_programs(1) + tl.program_id(1)) * BLOCK_P
    tl.store(partials + product[None, :], tl.sum(products, 0), tile < tokens)


@triton.jit
def _logits(
    partials: Pointer, present: Value, scale: Value, bias: Pointer, FIRST: constexpr, COUNT: constexpr
) -> Value:
    product = FIRST + tl.arange(0, COUNT)
    summed = tl.sum(tl.load(partials[:, None] + product[None, :], present[:, None], 0.0), 0)
    return summed * scale + tl.load(bias + product)


@triton.jit(do_not_specialize=["tokens"])
def _collapse_streams(
    streams: Pointer, partials: Pointer, mixer_scale: Pointer, mixer_bias: Pointer, mix: Pointer, tokens: Value,
    residual: Pointer, weight: Pointer, normed: Pointer, new_residual: Pointer, quantized: Pointer, scales: Pointer,
    static: Pointer,
    STREAMS: constexpr, WIDTH: constexpr, PRODUCTS: constexpr, BLOCKS: constexpr, MIXER_EPS: constexpr,
    ITERATIONS: constexpr, EPS: constexpr, CENTERED: constexpr, SCALE: constexpr, LIMIT: constexpr, GROUP: constexpr,
    POWER_OF_TWO: constexpr, BLOCK: constexpr, BLOCK_B: constexpr, BLOCK_P: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A token's first program takes the norm, and its second runs Sinkhorn's iteration beside that."""
    token = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, STREAMS)
    present = tl.arange(0, BLOCK_B) < BLOCKS
    partials += (token * BLOCKS + tl.arange(0, BLOCK_B)) * BLOCK_P
    await_inputs(PDL)
    factor = tl.rsqrt(tl.sum(tl.load(partials + PRODUCTS, present, 0.0)) / (STREAMS * WIDTH) + EPS)
    if tl.program_id(1) == 0:
        pre = tl.sigmoid(_logits(partials, present, factor * tl.load(mixer_scale), mixer_bias, 0, STREAMS)) + MIXER_EPS
        column = tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for source in tl.static_range(STREAMS):
            x = tl.load(streams + (token * STREAMS + source) * WIDTH + column, column < WIDTH, 0.0)
            total += tl.sum(tl.where(stream == source, pre, 0.0)) * x.to(tl.float32)
        finish_norm(
            total, tl.load(weight + column, column < WIDTH, 0.0), token, tokens, normed, new_residual, quantized,
            scales, static, WIDTH, EPS, CENTERED, LIMIT, GROUP, POWER_OF_TWO,
        )  # fmt: skip
    elif mix is not None:
        post = _logits(partials, present, factor * tl.load(mixer_scale + 1), mixer_bias, STREAMS, STREAMS)
        flat = _logits(partials, present, factor * tl.load(mixer_scale + 2), mixer_bias, 2 * STREAMS, STREAMS * STREAMS)
        matrix = tl.reshape(flat, [STREAMS, STREAMS])
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = matrix / tl.sum(matrix, 1, keep_dims=True) + MIXER_EPS
        matrix /= tl.sum(matrix, 0, keep_dims=True) + MIXER_EPS
        for _ in range(ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + MIXER_EPS
            matrix /= tl.sum(matrix, 0, keep_dims=True) + MIXER_EPS
        own = mix + token * (1 + STREAMS) * STREAMS
        tl.store(own + stream, 2 * tl.sigmoid(post))
        tl.store(own + (1 + stream[:, None]) * STREAMS + stream[None, :], matrix)


def hyper_norm_triton(
    output: Tensor | Terms, streams: Streams, norm: Norm, act_quant: ActQuant | None = None
) -> tuple[Normed, Streams]:
    mixer = norm.mixer
    assert mixer
    count = mixer.streams
    terms, dtype = terms_of(output)
    tokens, _, width = terms.shape
    blocks = ceil_div(width, BLOCK_COLUMNS)
    sizes = {
        "STREAMS": count,
        "WIDTH": width,
        "PRODUCTS": len(mixer.weight),
        "BLOCK_P": block_for(len(mixer.weight) + 1),
    }
    new = terms.new_empty(tokens, count, width, dtype=dtype)
    partials = mixer.weight.new_empty(tokens, blocks, sizes["BLOCK_P"])
    launch(
        _mix_streams, (ceil_div(tokens, TILE_TOKENS), blocks), terms, *streams, mixer.weight, new, partials, tokens,
        OUTPUT_TOKEN=terms.stride(0), TERMS=terms.shape[1], TILE=TILE_TOKENS, BLOCK=BLOCK_COLUMNS, num_warps=count,
        **sizes,
    )  # fmt: skip
    mix = None if mixer.is_last else partials.new_empty(tokens, 1 + count, count)
    normed, arguments = AddNorm(None, norm, act_quant=act_quant).prepare(new, tokens)
    block = block_for(width)
    launch(
        _collapse_streams, (tokens, 1 if mix is None else 2), new, partials, mixer.scale, mixer.bias, mix, tokens,
        BLOCKS=blocks, MIXER_EPS=mixer.eps, ITERATIONS=mixer.iterations, BLOCK=block, BLOCK_B=block_for(blocks, 2),
        num_warps=min(8, max(1, block // 512)), **sizes, **arguments,
    )  # fmt: skip
    return normed, Streams(new, mix)


hyper_norm = by_device(hyper_norm_triton, hyper_norm_torch)
