"""The indexer of sparse attention: its keys and queries, and the score of each key for each token.

score(t, s) = sum over heads of weight[t, head] * relu(query[t, head] . key[s])

The type of the key cache decides the arithmetic. Over an FP8 cache, keys and queries take a Hadamard transform, which
keeps their products and spreads their outliers, and are then rounded to e4m3 with a scale for each vector.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, quantize_activations_torch, scale_for
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    has_e4m3,
    is_hopper,
    launch,
    multiprocessors,
)
from .cache import EntryShape, plain_entries, scale_of
from .fp8 import from_e4m3, to_e4m3
from .paged_attention import PagedQueries
from .rope import rotate_torch

KEY_NORM_EPS = 1e-6
HEADS_PER_PROGRAM = 16
TILE_HEADS = 128  # tokens x heads that share a read of the keys
BLOCK_KEYS = 64
LEAST_KEYS = 256  # of a program


@dataclass(frozen=True, kw_only=True)
class IndexRule:
    """From the indexer's projections to its vectors."""

    gain: Tensor | None = None  # of the key's LayerNorm. Without one the keys come normed and rotated
    bias: Tensor | None = None
    cos_sin: Tensor | None = None  # turns as many columns as it is wide,
    first_rotary: int = 0  # from this one on
    interleaved: bool = True
    power_of_two: bool  # FP8 scales are rounded up to one (UE8M0)


class IndexQueries(NamedTuple):
    values: Tensor  # [tokens, heads, width], in the cache's type: e4m3 is held as bytes
    weights: Tensor  # [tokens, heads] in fp32, with every factor of the score but the key's scale


def _butterflies(width: int) -> int:
    """The transform mixes runs of the largest power of two that divides `width`: all of a published vector."""
    return (width & -width).bit_length() - 1


def _rounded_torch(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """(e4m3 bytes [vectors, width], scales [vectors])"""
    steps = _butterflies(x.shape[1])
    for step in range(steps):
        low, high = x.unflatten(1, (-1, 2, 1 << step)).unbind(2)
        x = torch.stack([low + high, low - high], dim=2).flatten(1)
    rounding = ActQuant(torch.float8_e4m3fn, power_of_two=power_of_two)
    values, scales = quantize_activations_torch(x * 2 ** (-steps / 2), rounding)
    return values.view(torch.uint8), scales[0]


def prepare_index_torch(
    q: Tensor, key: Tensor, weights: Tensor, rule: IndexRule, positions: Tensor, slot_mapping: Tensor, cache: Tensor
) -> IndexQueries:
    """Store each token's key, and return its queries.

    q [tokens, heads, width]; key [tokens, width]; weights [tokens, heads]; cache [slots, 1, entry].
    """
    _, heads, width = q.shape
    is_ready = rule.gain is None
    key = key.float() if is_ready else F.layer_norm(key.float(), (width,), rule.gain, rule.bias, KEY_NORM_EPS)
    vectors = torch.cat([key[:, None], q.float()], dim=1)
    if rule.cos_sin is not None:
        rotary = vectors[:, int(is_ready) :].narrow(2, rule.first_rotary, rule.cos_sin.shape[1])
        rotate_torch(rotary, rule.cos_sin[positions], rule.interleaved)
    weights = weights * (heads * width) ** -0.5
    if cache.dtype == torch.uint8:
        values, scales = _rounded_torch(vectors.flatten(0, 1), rule.power_of_two)
        vectors, scales = values.view(vectors.shape), scales.view(vectors.shape[:2])
        cache.view(torch.float32)[slot_mapping, 0, -4] = scales[:, 0]
        weights = weights * scales[:, 1:]
    vectors = vectors.to(cache.dtype)
    cache[slot_mapping, 0, :width] = vectors[:, 0]
    return IndexQueries(vectors[:, 1:].contiguous(), weights)


@triton.jit
def _butterfly(x: Value, STRIDE: constexpr) -> Value:
    """Each pair (a, b) of columns STRIDE apart becomes (a + b, a - b)."""
    pairs = tl.reshape(x, [x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE])
    high = tl.arange(0, 2)[None, None, :, None] == 1
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - tl.where(high, 2 * pairs, 0.0), x.shape)


@triton.jit
def _rounded(x: Value, STEPS: constexpr, POWER_OF_TWO: constexpr, NATIVE: constexpr) -> tuple[Value, Value]:
    for step in tl.static_range(STEPS):
        x = _butterfly(x, 1 << step)
    x *= 2.0 ** (-STEPS / 2)
    scales = scale_for(tl.max(tl.abs(x), 1), 448.0, POWER_OF_TWO)
    return to_e4m3(x / scales[:, None], NATIVE), scales


@triton.jit
def _swap_pairs(x: Value) -> Value:
    """Interleaved partners. As a gathered load they would take another layout, and microseconds to convert."""
    first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(second, first), x.shape)


@triton.jit
def _prepare_index(
    q: Pointer, key: Pointer, weights: Pointer, gain: Pointer, bias: Pointer, cos_sin: Pointer, positions: Pointer,
    slot_mapping: Pointer, cache: Pointer, q_out: Pointer, weights_out: Pointer,
    Q_TOKEN: constexpr, KEY_TOKEN: constexpr, WEIGHTS_TOKEN: constexpr, HEADS: constexpr, WIDTH: constexpr,
    PAIRS: constexpr, FIRST: constexpr, INTERLEAVED: constexpr, EPS: constexpr, STEPS: constexpr,
    POWER_OF_TWO: constexpr, ENTRY: constexpr, NATIVE: constexpr, BLOCK_H: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A token's first program takes its key, and the others its queries."""
    fp8: constexpr = cache.dtype.element_ty == tl.uint8
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    if cos_sin is not None:
        turned = column - FIRST
        rotary = (turned >= 0) & (turned < 2 * PAIRS) if FIRST else turned < 2 * PAIRS
        pair = turned // 2 if INTERLEAVED else turned % PAIRS
        partner = tl.where(rotary, FIRST + (turned ^ 1 if INTERLEAVED else (turned + PAIRS) % (2 * PAIRS)), column)
        cos_sin += tl.load(positions + token) * 2 * PAIRS + pair
        cos = tl.load(cos_sin, rotary, 1.0)
        sin = tl.load(cos_sin + PAIRS, rotary, 0.0)
        sin = tl.where(column < partner, -sin, sin)
    entry = cache + tl.load(slot_mapping + token).to(tl.int64) * ENTRY
    await_inputs(PDL)
    if part == 0:
        stored = tl.load(key + token * KEY_TOKEN + column, inside, 0.0).to(tl.float32)
        if gain is not None:
            if not INTERLEAVED:
                other = tl.load(key + token * KEY_TOKEN + partner, inside, 0.0).to(tl.float32)
            mean = tl.sum(stored) / WIDTH
            own = tl.where(inside, stored - mean, 0.0)
            factor = tl.rsqrt(tl.sum(own * own) / WIDTH + EPS)
            own = own * factor * tl.load(gain + column, inside, 0.0) + tl.load(bias + column, inside, 0.0)
            if INTERLEAVED:
                other = _swap_pairs(own)
            else:
                other = (other - mean) * factor
                other = other * tl.load(gain + partner, inside, 0.0) + tl.load(bias + partner, inside, 0.0)
            stored = own * cos + other * sin
        if fp8:
            stored, key_scale = _rounded(stored, STEPS, POWER_OF_TWO, NATIVE)
            tl.store(scale_of(entry, 0, ENTRY) + tl.arange(0, 1), key_scale)
        tl.store(entry + column, stored, inside)
    else:
        head = (part - 1) * BLOCK_H + tl.arange(0, BLOCK_H)
        live = (head < HEADS)[:, None] & inside
        heads = q + token * Q_TOKEN + head[:, None] * WIDTH
        queries = tl.load(heads + column, live, 0.0).to(tl.float32)
        weight = tl.load(weights + token * WEIGHTS_TOKEN + head, head < HEADS, 0.0) * (HEADS * WIDTH) ** -0.5
        if cos_sin is not None:
            partners = _swap_pairs(queries) if INTERLEAVED else tl.load(heads + partner, live, 0.0).to(tl.float32)
            queries = queries * cos + partners * sin
        if fp8:
            queries, scales = _rounded(queries, STEPS, POWER_OF_TWO, NATIVE)
            weight *= scales
        tl.store(q_out + (token * HEADS + head[:, None]) * WIDTH + column, queries, live)
        tl.store(weights_out + token * HEADS + head, weight, head < HEADS)


def prepare_index_triton(
    q: Tensor, key: Tensor, weights: Tensor, rule: IndexRule, positions: Tensor, slot_mapping: Tensor, cache: Tensor
) -> IndexQueries:
    tokens, heads, width = q.shape
    out = IndexQueries(cache.new_empty(q.shape), weights.new_empty(tokens, heads))
    launch(
        _prepare_index, (tokens, 1 + ceil_div(heads, HEADS_PER_PROGRAM)),
        q, key, weights, rule.gain, rule.bias, rule.cos_sin, positions, slot_mapping, cache, *out,
        Q_TOKEN=q.stride(0), KEY_TOKEN=key.stride(0), WEIGHTS_TOKEN=weights.stride(0), HEADS=heads, WIDTH=width,
        PAIRS=0 if rule.cos_sin is None else rule.cos_sin.shape[1] // 2, FIRST=rule.first_rotary,
        INTERLEAVED=rule.interleaved, EPS=KEY_NORM_EPS, STEPS=_butterflies(width), POWER_OF_TWO=rule.power_of_two,
        ENTRY=cache.shape[2], NATIVE=has_e4m3(), BLOCK_H=HEADS_PER_PROGRAM, BLOCK=block_for(width),
    )  # fmt: skip
    return out


def index_scores_torch(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    keys: PagedQueries,
    top_k: int,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    """Fill out[token, :seq_len] in fp32, for the tokens that see more than `top_k` keys: the others need no scores."""
    shape = EntryShape(1, q.shape[2], 0)
    q = (q.view(torch.float8_e4m3fn) if q.dtype == torch.uint8 else q).float()
    for token, (row, seq_len) in enumerate(zip(keys.rows.tolist(), keys.seq_lens.tolist(), strict=True)):
        if seq_len > top_k:
            pages = keys.block_table[row, : ceil_div(seq_len, keys.page_size)]
            entries = cache.unflatten(0, (-1, keys.page_size))[pages].flatten(0, 1)[:seq_len]
            products = plain_entries(entries, shape, torch.float32)[:, 0] @ q[token].T
            out[token, :seq_len] = (products.relu() * weights[token]).sum(1)


@triton.jit
def _load_vectors(starts: Pointer, present: Value, column: Value, WIDTH: constexpr, NATIVE: constexpr) -> Value:
    """[len(starts), columns] in a type that a dot takes, without their scales."""
    fp8: constexpr = starts.dtype.element_ty == tl.uint8
    if fp8 and NATIVE:
        starts = starts.to(tl.pointer_type(tl.float8e4nv))
    vectors = tl.load(starts[:, None] + column, present[:, None] & (column < WIDTH), 0.0)
    if fp8 and not NATIVE:
        vectors = from_e4m3(vectors, NATIVE)
    return vectors


@triton.jit(do_not_specialize=["tokens"])
def _index_scores(
    q: Pointer, weights: Pointer, cache: Pointer, block_table: Pointer, rows: Pointer, seq_lens: Pointer, out: Pointer,
    tokens: Value,
    TABLE_ROW: constexpr, OUT_TOKEN: constexpr, PAGE: constexpr, HEADS: constexpr, WIDTH: constexpr, ENTRY: constexpr,
    TOP_K: constexpr, LEAST: constexpr, NATIVE: constexpr, TILE: constexpr, BLOCK_H: constexpr, BLOCK_K: constexpr,
    BLOCK_W: constexpr, STAGES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, shares of the keys). In each TILE of tokens, a row's first scores for the others too."""
    first = tl.program_id(0)
    row = tl.load(rows + first)
    leads = tl.load(rows + first - 1, first % TILE > 0, -1) != row
    stop = tl.where(leads, tl.minimum(first - first % TILE + TILE, tokens), 0)
    token = first + tl.arange(0, TILE)
    same_row = tl.load(rows + token, token < stop, -1) == row
    seq_len = tl.load(seq_lens + token, same_row, 0)
    seq_len = tl.where(seq_len > TOP_K, seq_len, 0)
    longest = tl.max(seq_len)
    share = tl.maximum(tl.cdiv(longest, tl.num_programs(1) * BLOCK_K), LEAST // BLOCK_K) * BLOCK_K
    start = tl.program_id(1) * share
    end = tl.minimum(start + share, longest)
    await_inputs(PDL)
    if start >= end:
        return

    column = tl.arange(0, BLOCK_W)[None, :]
    member = tl.arange(0, TILE * BLOCK_H) // BLOCK_H
    head = tl.arange(0, TILE * BLOCK_H) % BLOCK_H
    live = (first + member < stop) & (head < HEADS)
    query = (first + member).to(tl.int64) * HEADS + head
    queries = tl.trans(_load_vectors(q + query * WIDTH, live, column, WIDTH, NATIVE))
    weight = tl.load(weights + query, live, 0.0)[None, :]
    block_table += row * TABLE_ROW
    out += token[None, :].to(tl.int64) * OUT_TOKEN
    for block in tl.range(start, end, BLOCK_K, num_stages=STAGES):
        key = block + tl.arange(0, BLOCK_K)
        if PAGE % BLOCK_K == 0:
            page = tl.load(block_table + block // PAGE)
        else:
            page = tl.load(block_table + key // PAGE, key < end, 0)
        entries = cache + (page.to(tl.int64) * PAGE + key % PAGE) * ENTRY
        keys = _load_vectors(entries, key < end, column, WIDTH, NATIVE)
        # Heads lie along the dot's columns, so most of their sum stays within a thread.
        terms = tl.maximum(tl.dot(keys, queries, input_precision="ieee"), 0.0) * weight
        scores = tl.sum(tl.reshape(terms, [BLOCK_K, TILE, BLOCK_H]), 2)
        if cache.dtype.element_ty == tl.uint8:
            scores *= tl.load(scale_of(entries, 0, ENTRY), key < end, 0.0)[:, None]
        tl.store(out + key[:, None], scores, key[:, None] < seq_len[None, :])


def index_scores_triton(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    keys: PagedQueries,
    top_k: int,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    tokens, heads, width = q.shape
    wide = q.element_size() == 4
    block_h = block_for(heads)
    # Several waves, because the rows' lengths differ and the host does not know them.
    shares = min(ceil_div(16 * multiprocessors(), tokens), 4 * multiprocessors(), ceil_div(out.shape[1], LEAST_KEYS))
    tile = 1 if wide or (tokens == 1 and not batch_invariant) else max(1, TILE_HEADS // block_h)
    launch(
        _index_scores, (tokens, shares), q, weights, cache, keys.block_table, keys.rows, keys.seq_lens, out, tokens,
        TABLE_ROW=keys.block_table.stride(0), OUT_TOKEN=out.stride(0), PAGE=keys.page_size, HEADS=heads, WIDTH=width,
        ENTRY=cache.shape[2], TOP_K=top_k, LEAST=LEAST_KEYS, NATIVE=has_e4m3(),
        TILE=tile, BLOCK_H=block_h, BLOCK_K=16 if wide else BLOCK_KEYS,
        BLOCK_W=block_for(width, 32), STAGES=5 if is_hopper() and not wide else 2,
    )  # fmt: skip


prepare_index = by_device(prepare_index_triton, prepare_index_torch)
index_scores = by_device(index_scores_triton, index_scores_torch)
