"""Compression by pooling: a group of tokens becomes one entry, each channel by its own softmax over the tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, await_inputs, block_for, by_device, has_e4m3, launch
from .cache import store_part, write_entries_torch
from .history import History, look_back, look_back_torch
from .indexer import KEY_NORM_EPS
from .norm import Norm, norm_torch
from .paged_attention import PagedQueries
from .rope import last_angles, rotate_last_torch, rotate_pairs

TILE_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class PoolRule:
    """A token brings values | gates. If groups overlap, each has two halves: for the next entry, and for its own."""

    position_bias: Tensor  # [ratio, width or two halves] in fp32, added to the gates
    overlaps: bool = False
    layer_norm: tuple[Tensor, Tensor] | None = None  # the gain and bias for each token's values
    norm: Norm | None = None  # of the entry
    cos_sin: Tensor | None = None  # turns its last columns by its group's first position

    @property
    def ratio(self) -> int:
        return len(self.position_bias)

    @property
    def width(self) -> int:
        return self.position_bias.shape[1] // (1 + self.overlaps)

    @property
    def span(self) -> int:
        """The tokens in an entry."""
        return self.ratio * (1 + self.overlaps)


def pool_torch(history: History, rule: PoolRule, slot_mapping: Tensor | None, entries: Tensor) -> None:
    """Each token that ends a group writes its slot of `entries` [slots, 1, entry].

    Without `slot_mapping` the slots are the tokens, and the other tokens write zeros.
    """
    positions = history.tokens.positions
    [token] = (((positions + 1) % rule.ratio == 0) & (history.tokens.rows > 0)).nonzero(as_tuple=True)
    if slot_mapping is None:
        entries.zero_()
    if not len(token):
        return
    found, exists = look_back_torch(history, token, rule.span)
    values, gates = found.chunk(2, dim=2)
    gates = gates + rule.position_bias.flip(0).repeat(1 + rule.overlaps, 1)
    if rule.overlaps:
        own, previous = (slice(None), slice(rule.ratio)), (slice(None), slice(rule.ratio, None))
        values, gates = (torch.cat([x[own].chunk(2, 2)[1], x[previous].chunk(2, 2)[0]], 1) for x in (values, gates))
    if rule.layer_norm:
        values = F.layer_norm(values, (rule.width,), *rule.layer_norm, KEY_NORM_EPS)
    pooled = (gates.masked_fill(~exists[..., None], -torch.inf).softmax(1) * values).sum(1, keepdim=True)
    if rule.norm:
        pooled = norm_torch(pooled, rule.norm)
    if rule.cos_sin is not None:
        rotate_last_torch(pooled, rule.cos_sin[positions[token] + 1 - rule.ratio])
    if entries.dtype != torch.uint8:
        pooled = pooled.to(entries.dtype)
    write_entries_torch(entries, token if slot_mapping is None else slot_mapping[token], pooled, pooled[..., :0])


@triton.jit
def _pool(
    position_bias: Pointer, gain: Pointer, bias: Pointer, norm_weight: Pointer, cos_sin: Pointer,
    slot_mapping: Pointer, entries: Pointer, values: Pointer, ring: Pointer, rows: Pointer, positions: Pointer,
    HISTORY: constexpr, RATIO: constexpr, SPAN: constexpr, WIDTH: constexpr, ROPE: constexpr, KEY_EPS: constexpr,
    EPS: constexpr, ENTRY: constexpr, NATIVE: constexpr, TILE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    halves: constexpr = SPAN // RATIO
    token = tl.program_id(0)
    column = tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    entry = entries + (token if slot_mapping is None else tl.load(slot_mapping + token)).to(tl.int64) * ENTRY
    if ((position + 1) % RATIO > 0) | (row == 0):
        if slot_mapping is None:
            tl.store(entry + column, 0.0, column < WIDTH)
        return

    largest = tl.full([1, BLOCK], -1e30, tl.float32)
    total = tl.zeros([1, BLOCK], tl.float32)
    pooled = tl.zeros([1, BLOCK], tl.float32)
    for done in range(0, SPAN, TILE):
        back = done + tl.arange(0, TILE)
        present = ((back < SPAN) & (back <= position))[:, None] & (column < WIDTH)
        half = ((halves - 1 - back // RATIO) * WIDTH)[:, None] + column
        source = look_back(values, ring, rows, token, row, position, back, HISTORY)[:, None] + half
        x = tl.load(source, present, 0.0)
        if gain is not None:
            x = tl.where(present, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
            x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + KEY_EPS)
            x = x * tl.load(gain + column, column < WIDTH, 0.0) + tl.load(bias + column, column < WIDTH, 0.0)
        gates = tl.load(source + halves * WIDTH, present, -float("inf"))
        gates += tl.load(position_bias + (RATIO - 1 - back % RATIO)[:, None] * halves * WIDTH + half, present, 0.0)
        new_largest = tl.maximum(largest, tl.max(gates, 0, keep_dims=True))
        rescale = tl.exp(largest - new_largest)
        shares = tl.exp(gates - new_largest)
        total = total * rescale + tl.sum(shares, 0, keep_dims=True)
        pooled = pooled * rescale + tl.sum(shares * x, 0, keep_dims=True)
        largest = new_largest
    pooled /= tl.where(column < WIDTH, total, 1.0)
    if norm_weight is not None:
        gamma = tl.load(norm_weight + column, column < WIDTH, 0.0).to(tl.float32)
        pooled *= tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + EPS) * gamma
    if cos_sin is not None:
        cos, sin = last_angles(cos_sin, position + 1 - RATIO, WIDTH, ROPE, BLOCK)
        pooled = rotate_pairs(pooled, cos, sin)
    store_part(entry, pooled, column, 0, 0, WIDTH, ENTRY, NATIVE)


def pool_triton(history: History, rule: PoolRule, slot_mapping: Tensor | None, entries: Tensor) -> None:
    launch(
        _pool, (len(history.values),), rule.position_bias, *rule.layer_norm or (None, None),
        rule.norm and rule.norm.weight, rule.cos_sin, slot_mapping, entries, **history.arguments(),
        RATIO=rule.ratio, SPAN=rule.span, WIDTH=rule.width, ROPE=0 if rule.cos_sin is None else rule.cos_sin.shape[1],
        KEY_EPS=KEY_NORM_EPS, EPS=rule.norm.eps if rule.norm else 0.0, ENTRY=entries.shape[2], NATIVE=has_e4m3(),
        TILE=min(TILE_TOKENS, block_for(rule.span, 2)), BLOCK=block_for(rule.width), num_stages=1,
    )  # fmt: skip


def list_pooled_torch(pools: Tensor, keys: PagedQueries, ratio: int, slots: Tensor) -> None:
    """From each token's selected `pools` [tokens, top_k] to the slots of their tokens, and of the unfinished pool's."""
    members = torch.arange(ratio, device=slots.device)
    for token, (row, seq_len) in enumerate(zip(keys.rows.tolist(), keys.seq_lens.tolist(), strict=True)):
        tail = seq_len - seq_len % ratio + members[: seq_len % ratio]
        tail = keys.block_table[row, tail // keys.page_size] * keys.page_size + tail % keys.page_size
        listed = torch.cat([(pools[token, : seq_len // ratio, None] * ratio + members).flatten(), tail])
        slots[token, : len(listed)] = listed


@triton.jit
def _list_pooled(
    pools: Pointer, block_table: Pointer, rows: Pointer, seq_lens: Pointer, slots: Pointer,
    TABLE_ROW: constexpr, PAGE: constexpr, SLOTS_ROW: constexpr, RATIO: constexpr, TOP_K: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    await_inputs(PDL)
    seq_len = tl.load(seq_lens + token)
    tail = seq_len % RATIO
    pooled = tl.minimum(seq_len // RATIO, TOP_K) * RATIO
    page = tl.load(block_table + tl.load(rows + token) * TABLE_ROW + (seq_len - tail) // PAGE, tail > 0, 0)
    first = tl.load(pools + token * TOP_K + index // RATIO, index < pooled, 0) * RATIO
    first = tl.where(index < pooled, first, page * PAGE + (seq_len - tail) % PAGE)
    tl.store(slots + token * SLOTS_ROW + index, first + index % RATIO, index < pooled + tail)


def list_pooled_triton(pools: Tensor, keys: PagedQueries, ratio: int, slots: Tensor) -> None:
    tokens, top_k = pools.shape
    launch(
        _list_pooled, (tokens,), pools, keys.block_table, keys.rows, keys.seq_lens, slots,
        TABLE_ROW=keys.block_table.stride(0), PAGE=keys.page_size, SLOTS_ROW=slots.stride(0), RATIO=ratio, TOP_K=top_k,
        BLOCK=block_for(slots.shape[1]),
    )  # fmt: skip


pool = by_device(pool_triton, pool_torch)
list_pooled = by_device(list_pooled_triton, list_pooled_torch)
