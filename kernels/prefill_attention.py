"""Attention of many queries over keys and values that lie side by side, with log-sum-exp.

A first, causal pass covers a step's own tokens. Each later pass covers one chunk of cached prefix and
merges into the running output by its log-sum-exp, so memory does not grow with the prefix.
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

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, is_hopper, launch, runs_gluon

TILE_QUERIES = 128
HEADS_TOGETHER = 8  # heads that run at one time, so that their keys stay in the L2 cache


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
        span = slice(first_key, first_key + seen + (count - 1) * causal)
        key, value = (x[span].float().repeat_interleave(sharing, 1).transpose(0, 1) for x in (keys.key, keys.value))
        if keys.rope is not None:
            key = torch.cat([key, keys.rope[span].float().expand(len(key), -1, -1)], dim=-1)
        scores = q[mine].float().transpose(0, 1) @ key.mT * softmax_scale
        if causal:
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(seen), -math.inf)
        result, total = (scores.softmax(-1) @ value).transpose(0, 1), scores.logsumexp(-1).T / math.log(2)
        if not causal:
            share = torch.sigmoid((total - lse[mine]) * math.log(2))[..., None]
            result, total = torch.lerp(out[mine].float(), result, share), torch.logaddexp2(total, lse[mine])
        out[mine], lse[mine] = result, total


@triton.jit
def _load_block(
    base: Pointer, live: Value, STRIDE: constexpr, WIDTH: constexpr, ROWS: constexpr, BLOCK: constexpr
) -> Value:
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH if live is None else live[:, None] & (column < WIDTH)
    return tl.load(base + tl.arange(0, ROWS)[:, None] * STRIDE + column, inside, 0.0)


@triton.jit
def _prefill_attention(
    q: Pointer, key: Pointer, rope: Pointer, value: Pointer, tiles: Pointer, out: Pointer, lse: Pointer,
    Q_TOKEN: constexpr, K_TOKEN: constexpr, K_HEAD: constexpr, ROPE_TOKEN: constexpr, V_TOKEN: constexpr,
    V_HEAD: constexpr, HEADS: constexpr, SHARING: constexpr, WIDTH: constexpr, ROPE: constexpr, V_WIDTH: constexpr,
    SCALE: constexpr, CAUSAL: constexpr, TOGETHER: constexpr, SPLITS: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr,
    BLOCK_W: constexpr, BLOCK_R: constexpr, BLOCK_V: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(2) * TOGETHER + tl.program_id(0)
    tiles += tl.program_id(1) // SPLITS * 4
    skipped = tl.program_id(1) % SPLITS * BLOCK_Q
    first_query, count = (tl.load(tiles) + skipped).to(tl.int64), tl.minimum(tl.load(tiles + 1) - skipped, BLOCK_Q)
    first_key, seen = tl.load(tiles + 2).to(tl.int64), tl.load(tiles + 3) + skipped * CAUSAL
    await_inputs(PDL)
    if (head >= HEADS) | (count <= 0):
        return

    query = tl.arange(0, BLOCK_Q)
    live = query < count
    q += first_query * Q_TOKEN + head * (WIDTH + ROPE)
    q_main = _load_block(q, live, Q_TOKEN, WIDTH, BLOCK_Q, BLOCK_W)
    if rope is not None:
        q_rope = _load_block(q + WIDTH, live, Q_TOKEN, ROPE, BLOCK_Q, BLOCK_R)
    out += (first_query * HEADS + head) * V_WIDTH
    lse += (first_query + query) * HEADS + head
    if CAUSAL:
        peak = tl.full([BLOCK_Q], -float("inf"), tl.float32)
        mass = tl.zeros([BLOCK_Q], tl.float32)
        total = tl.zeros([BLOCK_Q, BLOCK_V], tl.float32)
    else:
        peak = tl.load(lse, live, 0.0)
        mass = tl.full([BLOCK_Q], 1.0, tl.float32)
        total = _load_block(out, live, HEADS * V_WIDTH, V_WIDTH, BLOCK_Q, BLOCK_V).to(tl.float32)

    whole, end = seen // BLOCK_K * BLOCK_K, seen + (count - 1) * CAUSAL
    for ragged in tl.static_range(2):  # the blocks that every query sees whole need no mask
        for first in range(whole if ragged else 0, end if ragged else whole, BLOCK_K):
            index = first + tl.arange(0, BLOCK_K)
            present = index < end if ragged else None
            at, k_head, v_head = first_key + first, head // SHARING * K_HEAD, head // SHARING * V_HEAD
            k = _load_block(key + at * K_TOKEN + k_head, present, K_TOKEN, WIDTH, BLOCK_K, BLOCK_W)
            v = _load_block(value + at * V_TOKEN + v_head, present, V_TOKEN, V_WIDTH, BLOCK_K, BLOCK_V)
            if rope is not None:
                k_rope = _load_block(rope + at * ROPE_TOKEN, present, ROPE_TOKEN, ROPE, BLOCK_K, BLOCK_R)
            scores = tl.dot(q_main, tl.trans(k), input_precision="ieee")
            if rope is not None:
                scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if ragged:
                scores = tl.where(index[None, :] < seen + query[:, None] * CAUSAL, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            fade = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores * SCALE - new_peak[:, None])
            mass = mass * fade + tl.sum(weights, 1)
            total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
            peak = new_peak

    column = tl.arange(0, BLOCK_V)[None, :]
    tl.store(out + query[:, None] * HEADS * V_WIDTH + column, total / mass[:, None], live[:, None] & (column < V_WIDTH))
    tl.store(lse, peak + tl.log2(mass), live)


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
    if _suits_pipeline(q, keys):
        from .hopper.prefill import pipelined_prefill

        return pipelined_prefill(q, keys, tiles, softmax_scale, causal, out, lse)
    key, rope, value = keys
    heads, width, v_width = q.shape[1], key.shape[2], value.shape[2]
    block_q, block_k, warps, stages = choose_tile(q.element_size(), q.shape[2])
    together, splits = min(heads, HEADS_TOGETHER), TILE_QUERIES // block_q
    launch(
        _prefill_attention, (together, tiles.shape[0] * splits, ceil_div(heads, together)),
        q, key, rope, value, tiles, out, lse,
        Q_TOKEN=q.stride(0), K_TOKEN=key.stride(0), K_HEAD=key.stride(1),
        ROPE_TOKEN=0 if rope is None else rope.stride(0), V_TOKEN=value.stride(0), V_HEAD=value.stride(1),
        HEADS=heads, SHARING=heads // key.shape[1], WIDTH=width, ROPE=q.shape[2] - width, V_WIDTH=v_width,
        SCALE=softmax_scale * math.log2(math.e), CAUSAL=int(causal), TOGETHER=together, SPLITS=splits,
        BLOCK_Q=block_q, BLOCK_K=block_k, BLOCK_W=block_for(width), BLOCK_R=block_for(q.shape[2] - width),
        BLOCK_V=block_for(v_width), num_warps=warps, num_stages=stages,
    )  # fmt: skip


prefill_attention = by_device(prefill_attention_triton, prefill_attention_torch)
