"""Variable-length flash attention over contiguous keys and values, with log-sum-exp.

A first, causal pass covers a step's own tokens. Each later pass covers one chunk of cached prefix and
merges into the running output by its log-sum-exp, so memory does not grow with the prefix.

A few queries on a long prefix would leave most SMs idle, so such a pass splits its keys (split-KV). Split s of tile t
then writes the TILE_QUERIES rows of slot t * splits + s in a scratch output, and `_merge_splits` folds those in.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr

from .attention_common import HEADS_TOGETHER, TILE_QUERIES, prefix_split, softmax_step
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    is_hopper,
    launch,
    multiprocessors,
    runs_gluon,
)

LEAST_SPLIT_KEYS = 512
MERGE_QUERIES = 16


class Segment(NamedTuple):
    """One sequence's queries and keys in a pass. In the causal pass they are the same tokens."""

    first_query: int
    queries: int
    first_key: int
    keys: int


class Keys(NamedTuple):
    key: Tensor  # [keys, kv heads, width]
    rope: Tensor | None  # [keys, rope], shared by all heads: MLA's second part of the key
    value: Tensor  # [keys, kv heads, value width]


def tile_segments(segments: Iterable[Segment], causal: bool) -> NDArray[np.int32]:
    """[tiles, (first query, queries, first key, keys that the first query sees)], heaviest first."""
    tiles = [
        (first_query + done, min(TILE_QUERIES, queries - done), first_key, done + 1 if causal else keys)
        for first_query, queries, first_key, keys in segments
        for done in range(0, queries, TILE_QUERIES)
    ]
    return np.array(sorted(tiles, key=lambda tile: -tile[3]), np.int32).reshape(-1, 4)


def prefill_attention_torch(
    q: Tensor, keys: Keys, tiles: Tensor, softmax_scale: float, causal: bool, out: Tensor, lse: Tensor
) -> None:
    """q [tokens, heads, width | rope]; out [tokens, heads, value width]; lse [tokens, heads], base 2.

    The causal pass sets `out` and `lse`; the others update them.
    """
    sharing = q.shape[1] // keys.key.shape[1]
    for first_query, count, first_key, seen in tiles.tolist():
        mine = slice(first_query, first_query + count)
        span = slice(first_key, first_key + (seen + count - 1 if causal else seen))
        key, value = (x[span].float().repeat_interleave(sharing, 1).transpose(0, 1) for x in (keys.key, keys.value))
        if keys.rope is not None:
            key = torch.cat([key, keys.rope[span].float().expand(len(key), -1, -1)], dim=-1)
        scores = q[mine].float().transpose(0, 1) @ key.mT * softmax_scale
        if causal:
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(seen), -math.inf)
        result = (scores.softmax(-1) @ value).transpose(0, 1)
        new_lse = scores.logsumexp(-1).T / math.log(2)
        if not causal:
            share = torch.sigmoid((new_lse - lse[mine]) * math.log(2))[..., None]
            result = torch.lerp(out[mine].float(), result, share)
            new_lse = torch.logaddexp2(new_lse, lse[mine])
        out[mine] = result
        lse[mine] = new_lse


@triton.jit
def _load_block(
    base: Pointer, live: Value, STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
) -> Value:
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH if live is None else live[:, None] & (column < WIDTH)
    return tl.load(base + tl.arange(0, ROWS)[:, None] * STRIDE + column, inside, 0.0)


@triton.jit(do_not_specialize=["splits"])
def _prefill_attention(
    q: Pointer, key: Pointer, rope: Pointer, value: Pointer, tiles: Pointer, out: Pointer, lse: Pointer,
    splits: Value,
    Q_TOKEN: constexpr, K_TOKEN: constexpr, K_HEAD: constexpr, ROPE_TOKEN: constexpr, V_TOKEN: constexpr,
    V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, WIDTH: constexpr, ROPE: constexpr, V_WIDTH: constexpr,
    SCALE: constexpr, CAUSAL: constexpr, TOGETHER: constexpr, PARTS: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr,
    BLOCK_W: constexpr, BLOCK_R: constexpr, BLOCK_V: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A tile is PARTS programs of BLOCK_Q queries. SCALE is softmax_scale * log2(e)."""
    head = tl.program_id(2) * TOGETHER + tl.program_id(0)
    slot = tl.program_id(1) // PARTS
    tiles += slot // splits * 4
    skipped = tl.program_id(1) % PARTS * BLOCK_Q
    first_query = (tl.load(tiles) + skipped).to(tl.int64)
    count = tl.minimum(tl.load(tiles + 1) - skipped, BLOCK_Q)
    first_key = tl.load(tiles + 2).to(tl.int64)
    seen = tl.load(tiles + 3) + skipped * CAUSAL
    first_output = first_query
    if not CAUSAL:
        before, seen = prefix_split(seen, slot % splits, splits)
        first_key += before
        first_output = tl.where(splits > 1, slot * (PARTS * BLOCK_Q) + skipped, first_query)
    await_inputs(PDL)
    if (head >= HEADS) | (count <= 0) | (seen <= 0):
        return

    query = tl.arange(0, BLOCK_Q)
    live = query < count
    q += first_query * Q_TOKEN + head * (WIDTH + ROPE)
    q_main = _load_block(q, live, Q_TOKEN, WIDTH, BLOCK_Q, BLOCK_W)
    if rope is not None:
        q_rope = _load_block(q + WIDTH, live, Q_TOKEN, ROPE, BLOCK_Q, BLOCK_R)
    out += (first_output * HEADS + head) * V_WIDTH
    lse += (first_output + query) * HEADS + head
    if CAUSAL:
        row_max = tl.full([BLOCK_Q], -float("inf"), tl.float32)
        row_sum = tl.zeros([BLOCK_Q], tl.float32)
        acc = tl.zeros([BLOCK_Q, BLOCK_V], tl.float32)
    else:
        resumed = query < tl.where(splits > 1, 0, count)
        row_max = tl.load(lse, resumed, -1e30)
        row_sum = tl.full([BLOCK_Q], 1.0, tl.float32)
        acc = _load_block(out, resumed, HEADS * V_WIDTH, V_WIDTH, BLOCK_Q, BLOCK_V).to(tl.float32)

    whole = seen // BLOCK_K * BLOCK_K
    end = seen + (count - 1) * CAUSAL
    for ragged in tl.static_range(2):  # the blocks that every query sees whole need no mask
        for first in range(whole if ragged else 0, end if ragged else whole, BLOCK_K):
            index = first + tl.arange(0, BLOCK_K)
            present = index < end if ragged else None
            at = first_key + first
            k_head = head // SHARING * K_HEAD
            v_head = head // SHARING * V_HEAD
            k = _load_block(key + at * K_TOKEN + k_head, present, K_TOKEN, WIDTH, BLOCK_K, BLOCK_W)
            v = _load_block(value + at * V_TOKEN + v_head, present, V_TOKEN, V_WIDTH, BLOCK_K, BLOCK_V)
            if rope is not None:
                k_rope = _load_block(rope + at * ROPE_TOKEN, present, ROPE_TOKEN, ROPE, BLOCK_K, BLOCK_R)
            scores = tl.dot(q_main, tl.trans(k), input_precision="ieee")
            if rope is not None:
                scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if ragged:
                scores = tl.where(index[None, :] < seen + query[:, None] * CAUSAL, scores, -float("inf"))
            probs, rescale, row_max = softmax_step(scores, row_max, SCALE)
            row_sum = row_sum * rescale + tl.sum(probs, 1)
            acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    column = tl.arange(0, BLOCK_V)[None, :]
    tl.store(
        out + query[:, None] * HEADS * V_WIDTH + column, acc / row_sum[:, None], live[:, None] & (column < V_WIDTH)
    )
    tl.store(lse, row_max + tl.log2(row_sum), live)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    split_out: Pointer, split_lse: Pointer, tiles: Pointer, out: Pointer, lse: Pointer, splits: Value,
    HEADS: constexpr, V_WIDTH: constexpr, TILE: constexpr, BLOCK_Q: constexpr, BLOCK_V: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    head = tl.program_id(1)
    query = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    index = (tl.load(tiles + tile * 4).to(tl.int64) + query) * HEADS + head
    count = tl.load(tiles + tile * 4 + 1)
    live = query < count
    keys = tl.load(tiles + tile * 4 + 3)
    column = tl.arange(0, BLOCK_V)[None, :]
    await_inputs(PDL)
    total_lse = tl.load(lse + index, live, 0.0)
    total = tl.load(out + index[:, None] * V_WIDTH + column, live[:, None] & (column < V_WIDTH), 0.0).to(tl.float32)
    for split in range(splits):
        _, split_keys = prefix_split(keys, split, splits)
        written = query < tl.where(split_keys > 0, count, 0)
        source = ((tile * splits + split) * TILE + query) * HEADS + head
        part_lse = tl.load(split_lse + source, written, -float("inf"))
        part = tl.load(split_out + source[:, None] * V_WIDTH + column, written[:, None] & (column < V_WIDTH), 0.0)
        top = tl.maximum(total_lse, part_lse)
        old, new = tl.exp2(total_lse - top), tl.exp2(part_lse - top)
        total = (total * old[:, None] + part.to(tl.float32) * new[:, None]) / (old + new)[:, None]
        total_lse = top + tl.log2(old + new)
    tl.store(out + index[:, None] * V_WIDTH + column, total, live[:, None] & (column < V_WIDTH))
    tl.store(lse + index, total_lse, live)


def choose_splits(tile_heads: int, keys: int) -> int:
    """Enough for two waves of programs, if that at least triples them."""
    splits = min(2 * multiprocessors() // tile_heads, keys // LEAST_SPLIT_KEYS)
    return splits if splits >= 3 else 1


def choose_tile(element_bytes: int, width: int) -> tuple[int, int, int, int]:
    """(queries, keys, warps, stages)"""
    if element_bytes == 4:
        return 32, 32, 4, 1
    return (128, 64, 8, 3) if is_hopper() and width <= 192 else (64, 32, 4, 2)


def _suits_pipeline(q: Tensor, keys: Keys) -> bool:
    aligned = all((x.stride(0) * x.element_size() | x.data_ptr()) % 16 == 0 for x in (q, *keys) if x is not None)
    widths = keys.key.shape[2], q.shape[2] - keys.key.shape[2], keys.value.shape[2]
    return q.element_size() == 2 and widths in ((128, 64, 128), (128, 0, 128), (64, 0, 64)) and aligned and runs_gluon()


def prefill_attention_triton(
    q: Tensor, keys: Keys, tiles: Tensor, softmax_scale: float, causal: bool, out: Tensor, lse: Tensor
) -> None:
    heads = q.shape[1]
    v_width = keys.value.shape[2]
    splits = 1 if causal else choose_splits(len(tiles) * heads, len(keys.key))
    if splits == 1:
        return _attend(q, keys, tiles, softmax_scale, causal, 1, out, lse)
    split_out = out.new_empty(len(tiles) * splits * TILE_QUERIES, heads, v_width)
    split_lse = lse.new_empty(split_out.shape[:2])
    _attend(q, keys, tiles, softmax_scale, causal, splits, split_out, split_lse)
    launch(
        _merge_splits, (len(tiles), heads, TILE_QUERIES // MERGE_QUERIES),
        split_out, split_lse, tiles, out, lse, splits,
        HEADS=heads, V_WIDTH=v_width, TILE=TILE_QUERIES, BLOCK_Q=MERGE_QUERIES, BLOCK_V=block_for(v_width),
    )  # fmt: skip


def _attend(
    q: Tensor, keys: Keys, tiles: Tensor, softmax_scale: float, causal: bool, splits: int, out: Tensor, lse: Tensor
) -> None:
    if _suits_pipeline(q, keys):
        from .hopper.prefill import pipelined_prefill

        return pipelined_prefill(q, keys, tiles, softmax_scale, causal, splits, out, lse)
    key, rope, value = keys
    heads = q.shape[1]
    width = key.shape[2]
    v_width = value.shape[2]
    block_q, block_k, warps, stages = choose_tile(q.element_size(), q.shape[2])
    together = min(heads, HEADS_TOGETHER)
    parts = TILE_QUERIES // block_q
    launch(
        _prefill_attention, (together, tiles.shape[0] * splits * parts, ceil_div(heads, together)),
        q, key, rope, value, tiles, out, lse, splits,
        Q_TOKEN=q.stride(0), K_TOKEN=key.stride(0), K_HEAD=key.stride(1),
        ROPE_TOKEN=0 if rope is None else rope.stride(0), V_TOKEN=value.stride(0), V_HEAD=value.stride(1),
        HEADS=heads, SHARING=heads // key.shape[1], WIDTH=width, ROPE=q.shape[2] - width, V_WIDTH=v_width,
        SCALE=softmax_scale * math.log2(math.e), CAUSAL=int(causal), TOGETHER=together, PARTS=parts,
        BLOCK_Q=block_q, BLOCK_K=block_k, BLOCK_W=block_for(width), BLOCK_R=block_for(q.shape[2] - width),
        BLOCK_V=block_for(v_width), num_warps=warps, num_stages=stages,
    )  # fmt: skip


prefill_attention = by_device(prefill_attention_triton, prefill_attention_torch)
