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
BLOCK_COLUMNS = 256  # in fp32, which takes no tensor cores, a quarter as many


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
    """A program makes a block of one stream. `partials` is [tokens, programs, BLOCK_P]: the PRODUCTS, and then the
    sum of squares.

    All its inputs have one shape, and so one layout: a conversion between two loads would put them in series.
    """
    stream = tl.program_id(0) % STREAMS
    token = (tl.program_id(0) // STREAMS * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    product = tl.arange(0, BLOCK_P)
    live = token < tokens
    inside = live & (column < WIDTH)
    weight += (product[:, None] * STREAMS + stream) * WIDTH + column
    weights = tl.trans(tl.load(weight, (product < PRODUCTS)[:, None] & (column < WIDTH), 0.0))
    high = weights.to(new.dtype.element_ty)
    await_inputs(PDL)
    x = tl.zeros([TILE, BLOCK], tl.float32)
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
    stored = tl.where(inside, x, 0.0).to(high.dtype)  # without a mask, Triton converts each load for the dot
    tl.store(new + (token * STREAMS + stream) * WIDTH + column, stored, inside)
    partials += ((token * tl.num_programs(1) + tl.program_id(1)) * STREAMS + stream) * BLOCK_P
    x = stored.to(tl.float32)
    tl.store(partials + PRODUCTS, tl.sum(x * x, 1, keep_dims=True), live)
    products = tl.dot(stored, high, input_precision="ieee")
    if stored.dtype != tl.float32:  # the fp32 weights are two 16-bit terms, for the tensor cores
        products += tl.dot(stored, (weights - high.to(tl.float32)).to(stored.dtype))
    tl.store(partials + product[None, :], products, live & (product < PRODUCTS)[None, :])


@triton.jit
def _parts(partials: Pointer, present: Value, FIRST: constexpr, COUNT: constexpr) -> Value:
    """[programs, COUNT]"""
    return tl.load(partials[:, None] + FIRST + tl.arange(0, COUNT)[None, :], present[:, None], 0.0)


@triton.jit
def _scalars(x: Value) -> Value:
    """A tuple of the elements, which every thread then has."""
    if x.shape[0] == 2:
        return tl.split(x)
    else:
        first, second = tl.split(tl.trans(tl.reshape(x, [2, x.shape[0] // 2])))
        return _scalars(first) + _scalars(second)


@triton.jit
def _reciprocal(x: Value, PTX: constexpr) -> Value:
    if PTX:  # within an ulp. A division checks its range first, which doubles the latency
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1 / x


@triton.jit
def _next_divisors(
    cells: Value, own: Value, others: Value, BY_ROW: constexpr, EPS: constexpr, PTX: constexpr
) -> Value:  # fmt: skip
    """Those of the rows or the columns, after each line of cells / own / others is divided by its sum + EPS."""
    size: constexpr = len(own)
    factors = ()
    for other in tl.static_range(size):
        factors += (_reciprocal(others[other], PTX),)  # type: ignore[assignment]
    divisors = ()
    for line in tl.static_range(size):
        total = EPS * own[line]
        for other in tl.static_range(size):
            total += cells[line * size + other if BY_ROW else other * size + line] * factors[other]
        divisors += (total,)  # type: ignore[assignment]
    return divisors


@triton.jit
def _store_balanced(target: Pointer, matrix: Value, ITERATIONS: constexpr, EPS: constexpr, PTX: constexpr) -> None:
    """Sinkhorn's iteration is a long chain, so each thread runs all of it rather than wait for shuffles."""
    size: constexpr = matrix.shape[0]
    cells = _scalars(tl.reshape(matrix, [size * size]))
    rows = _scalars(tl.full([size], 1.0, tl.float32))
    columns = _next_divisors(cells, rows, rows, False, EPS, PTX)
    for _ in range(ITERATIONS - 1):
        rows = _next_divisors(cells, rows, columns, True, EPS, PTX)
        columns = _next_divisors(cells, columns, rows, False, EPS, PTX)
    for row in tl.static_range(size):
        for column in tl.static_range(size):
            factor = _reciprocal(rows[row], PTX) * _reciprocal(columns[column], PTX)
            tl.store(target + row * size + column, cells[row * size + column] * factor)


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
    if tl.program_id(1) == 0:
        column = tl.arange(0, BLOCK)
        gamma = tl.load(weight + column, column < WIDTH, 0.0)
        pre_scale = tl.load(mixer_scale)
        pre_bias = tl.load(mixer_bias + stream)
        await_inputs(PDL)
        own = ()
        for source in tl.static_range(STREAMS):  # every load goes ahead of the first sum
            own += (tl.load(streams + (token * STREAMS + source) * WIDTH + column, column < WIDTH, 0.0),)  # type: ignore[assignment]
        pre_parts = _parts(partials, present, 0, STREAMS)
        pre_scale *= tl.rsqrt(tl.sum(tl.load(partials + PRODUCTS, present, 0.0)) / (STREAMS * WIDTH) + EPS)
        pre = tl.sigmoid(tl.sum(pre_parts, 0) * pre_scale + pre_bias) + MIXER_EPS
        total = tl.zeros([BLOCK], tl.float32)
        for source in tl.static_range(STREAMS):
            total += tl.sum(tl.where(stream == source, pre, 0.0)) * own[source].to(tl.float32)
        finish_norm(
            total, gamma, token, tokens, normed, new_residual, quantized, scales, static, WIDTH, EPS, CENTERED, LIMIT,
            GROUP, POWER_OF_TWO,
        )  # fmt: skip
    elif mix is not None:
        post_scale = tl.load(mixer_scale + 1)
        post_bias = tl.load(mixer_bias + STREAMS + stream)
        matrix_scale = tl.load(mixer_scale + 2)
        matrix_bias = tl.load(mixer_bias + 2 * STREAMS + tl.arange(0, STREAMS * STREAMS))
        await_inputs(PDL)
        post_parts = _parts(partials, present, STREAMS, STREAMS)
        matrix_parts = _parts(partials, present, 2 * STREAMS, STREAMS * STREAMS)
        factor = tl.rsqrt(tl.sum(tl.load(partials + PRODUCTS, present, 0.0)) / (STREAMS * WIDTH) + EPS)
        post = tl.sum(post_parts, 0) * factor * post_scale + post_bias
        flat = tl.sum(matrix_parts, 0) * factor * matrix_scale + matrix_bias
        matrix = tl.reshape(flat, [STREAMS, STREAMS])
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = matrix / tl.sum(matrix, 1, keep_dims=True) + MIXER_EPS
        shares = mix + token * (1 + STREAMS) * STREAMS
        tl.store(shares + stream, 2 * tl.sigmoid(post))
        _store_balanced(shares + STREAMS, matrix, ITERATIONS, MIXER_EPS, PDL)


def hyper_norm_triton(
    output: Tensor | Terms, streams: Streams, norm: Norm, act_quant: ActQuant | None = None
) -> tuple[Normed, Streams]:
    mixer = norm.mixer
    assert mixer
    count = mixer.streams
    terms, dtype = terms_of(output)
    tokens, _, width = terms.shape
    columns = min(block_for(width), BLOCK_COLUMNS // 4 if dtype == torch.float32 else BLOCK_COLUMNS)
    blocks = count * ceil_div(width, columns)
    sizes = {
        "STREAMS": count,
        "WIDTH": width,
        "PRODUCTS": len(mixer.weight),
        "BLOCK_P": block_for(len(mixer.weight) + 1),
    }
    new = terms.new_empty(tokens, count, width, dtype=dtype)
    partials = mixer.weight.new_empty(tokens, blocks, sizes["BLOCK_P"])
    launch(
        _mix_streams, (count * ceil_div(tokens, TILE_TOKENS), blocks // count),
        terms, *streams, mixer.weight, new, partials, tokens,
        OUTPUT_TOKEN=terms.stride(0), TERMS=terms.shape[1], TILE=TILE_TOKENS, BLOCK=columns, num_warps=8, **sizes,
    )  # fmt: skip
    mix = None if mixer.is_last else partials.new_empty(tokens, 1 + count, count)
    normed, arguments = AddNorm(None, norm, act_quant=act_quant).prepare(new, tokens)
    block = block_for(width)
    launch(
        _collapse_streams, (tokens, 1 if mix is None else 2), new, partials, mixer.scale, mixer.bias, mix, tokens,
        BLOCKS=blocks, MIXER_EPS=mixer.eps, ITERATIONS=mixer.iterations, BLOCK=block, BLOCK_B=block_for(blocks, 2),
        num_warps=min(8, max(1, block // 1024)), **sizes, **arguments,
    )  # fmt: skip
    return normed, Streams(new, mix)


hyper_norm = by_device(hyper_norm_triton, hyper_norm_torch)
