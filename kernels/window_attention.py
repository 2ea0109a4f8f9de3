"""DeepSeek-V4's attention: one softmax over a sliding window, paged entries and a sink. A key is also its own value.

So the output holds its keys' rotations, and is turned back by the query's position. A few tokens deal their key blocks
to several splits, whose number follows from the step's size alone.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .attention_common import softmax_step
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
    prefetch,
    start_next,
)
from .cache import EntryShape, load_part, plain_entries
from .history import History, look_back, look_back_torch, ring_place
from .paged_attention import PagedQueries
from .rope import last_angles, rotate_last_torch, rotate_pairs

MOST_SPLITS = 32
MERGED_VALUES = 2048  # of one program
LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True, kw_only=True)
class WindowRule:
    window: int  # tokens, with the query's own
    sinks: Tensor  # [heads] in fp32: a logit with no value
    cos_sin: Tensor
    block: int = 1  # the step's tokens come in blocks of this many, and each sees what its block's last one does
    batch_invariant: bool = False


def window_attention_torch(
    q: Tensor, keys: History, rule: WindowRule, cache: Tensor | None, plan: PagedQueries | None, out: Tensor
) -> None:
    """Fill `out`, which is shaped like q: [tokens, heads, width]. Padding gets zeros.

    `plan` has the entries of `cache` [slots, 1, entry] that each real token sees.
    """
    tokens, _, width = q.shape
    token = torch.arange(tokens, device=q.device)
    windows, exists = look_back_torch(keys, token - token % rule.block + rule.block - 1, rule.window)
    mixed = torch.zeros_like(q, dtype=torch.float32)
    for index in keys.tokens.rows.nonzero()[:, 0].tolist():
        seen = windows[index, exists[index]]
        if plan and cache is not None:
            count = int(plan.seq_lens[index])
            pages = plan.block_table[plan.rows[index], : ceil_div(count, plan.page_size)]
            entries = cache.unflatten(0, (-1, plan.page_size))[pages].flatten(0, 1)[:count]
            seen = torch.cat([seen, plain_entries(entries, EntryShape(1, width, 0), torch.float32)[:, 0]])
        logits = torch.cat([rule.sinks[:, None], q[index].float() @ seen.T * width**-0.5], dim=1)
        mixed[index] = logits.softmax(1)[:, 1:] @ seen
    rotate_last_torch(mixed, rule.cos_sin[keys.tokens.positions], sign=-1)
    out.copy_(mixed)


@triton.jit
def _attend_block(
    queries: Value, keys: Value, present: Value, acc: Value, row_max: Value, row_sum: Value, SCALE: constexpr
) -> tuple[Value, Value, Value]:
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    probs, rescale, row_max = softmax_step(tl.where(present[None, :], scores, -float("inf")), row_max, SCALE)
    acc = tl.dot(probs.to(keys.dtype), keys, acc * rescale[:, None], input_precision="ieee")
    return acc, row_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit
def _attend_window(
    q: Pointer, sinks: Pointer, cos_sin: Pointer, cache: Pointer, block_table: Pointer, table_rows: Pointer,
    seq_lens: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer, values: Pointer, ring: Pointer,
    rows: Pointer, positions: Pointer,
    HISTORY: constexpr, OUT_TOKEN: constexpr, TABLE_ROW: constexpr, PAGE: constexpr, ENTRY: constexpr,
    HEADS: constexpr, WIDTH: constexpr, ROPE: constexpr, WINDOW: constexpr, TOGETHER: constexpr, NATIVE: constexpr,
    BLOCK_H: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The window's blocks go to the splits from the first on, and the entries' from the last on."""
    scale: constexpr = WIDTH**-0.5 * LOG2_E
    token = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    head = tl.program_id(2) * BLOCK_H + tl.arange(0, BLOCK_H)
    column = tl.arange(0, BLOCK_W)[None, :]
    inside = (head < HEADS)[:, None] & (column < WIDTH)
    # The sink starts the first split's softmax.
    row_max = tl.where(split == 0, tl.load(sinks + head, head < HEADS, 0.0) * LOG2_E, -1e30)
    row_sum = tl.where(split == 0, tl.full([BLOCK_H], 1.0, tl.float32), 0.0)
    acc = tl.zeros([BLOCK_H, BLOCK_W], tl.float32)
    row = tl.load(rows + token)
    last = token - token % TOGETHER + (TOGETHER - 1)
    position = tl.load(positions + last)
    cos, sin = last_angles(cos_sin, tl.load(positions + token), WIDTH, ROPE, BLOCK_W)
    if cache is not None:
        count = tl.load(seq_lens + token, row > 0, 0)
        block_table += tl.load(table_rows + token, row > 0, 0).to(tl.int64) * TABLE_ROW
    if partial is not None:
        places = ring_place(ring, row, position - split * BLOCK_K - tl.arange(0, BLOCK_K), HISTORY)
        prefetch(places[:, None] + tl.arange(0, 16)[None, :] * WIDTH // 16, PDL)
        start_next(PDL)
    await_inputs(PDL)
    queries = tl.load(q + (token.to(tl.int64) * HEADS + head[:, None]) * WIDTH + column, inside, 0.0)
    seen = tl.where(row > 0, tl.minimum(position + 1, WINDOW), 0)
    for first in range(split * BLOCK_K, seen, splits * BLOCK_K):
        back = first + tl.arange(0, BLOCK_K)
        starts = look_back(values, ring, rows, last, row, position, back, HISTORY)
        keys = tl.load(starts[:, None] + column, (back < seen)[:, None] & (column < WIDTH), 0.0)
        acc, row_max, row_sum = _attend_block(queries, keys, back < seen, acc, row_max, row_sum, scale)
    if cache is not None:
        for first in range((splits - 1 - split) * BLOCK_K, count, splits * BLOCK_K):
            index = first + tl.arange(0, BLOCK_K)
            slot = tl.load(block_table + index // PAGE, index < count, 0).to(tl.int64) * PAGE + index % PAGE
            entries = load_part(cache + slot * ENTRY, index < count, column, queries.dtype, 0, 0, WIDTH, ENTRY, NATIVE)
            acc, row_max, row_sum = _attend_block(queries, entries, index < count, acc, row_max, row_sum, scale)

    row_sum = tl.maximum(row_sum, 1e-30)
    result = rotate_pairs(acc / row_sum[:, None], cos, -sin)
    if partial is None:
        tl.store(out + token.to(tl.int64) * OUT_TOKEN + head[:, None] * WIDTH + column, result, inside)
    else:
        cell = (token * HEADS + head) * splits + split
        tl.store(partial + cell[:, None] * WIDTH + column, result, inside)
        tl.store(partial_lse + cell, row_max + tl.log2(row_sum), head < HEADS)


@triton.jit
def _merge_window(
    partial: Pointer, partial_lse: Pointer, out: Pointer,
    OUT_TOKEN: constexpr, HEADS: constexpr, WIDTH: constexpr, SPLITS: constexpr, BLOCK_W: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.program_id(2) * BLOCK_W + tl.arange(0, BLOCK_W)
    cell = (token * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    start_next(PDL)
    await_inputs(PDL)
    parts = tl.load(partial + cell[:, None] * WIDTH + column[None, :], (column < WIDTH)[None, :], 0.0)
    lse = tl.load(partial_lse + cell)
    shares = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + token * OUT_TOKEN + head * WIDTH + column, merged, column < WIDTH)


def window_attention_triton(
    q: Tensor, keys: History, rule: WindowRule, cache: Tensor | None, plan: PagedQueries | None, out: Tensor
) -> None:
    tokens, heads, width = q.shape
    roomy = is_hopper() and q.element_size() == 2
    is_fp8 = cache is not None and cache.dtype == torch.uint8  # decoding it leaves registers for only 16 heads
    block_h = min(block_for(heads), 32) if roomy and not is_fp8 else 16
    block_k = 32 if roomy else 16
    head_blocks = ceil_div(heads, block_h)
    most = MOST_SPLITS if plan else min(MOST_SPLITS, ceil_div(rule.window, block_k))
    room = max(1, min(most, 2 * multiprocessors() // (block_for(tokens, 1) * head_blocks)))
    splits = 1 if rule.batch_invariant else 1 << room.bit_length() - 1  # the warm-up meets each power of two
    partial = q.new_empty(tokens, heads, splits, width, dtype=torch.float32) if splits > 1 else None
    partial_lse = None if partial is None else partial.new_empty(tokens, heads, splits)
    paged: tuple[Tensor | None, ...] = (None,) * 4
    paging = {"TABLE_ROW": 0, "PAGE": 0, "ENTRY": 0}
    if plan and cache is not None:
        paged = cache, plan.block_table, plan.rows, plan.seq_lens
        paging = {"TABLE_ROW": plan.block_table.stride(0), "PAGE": plan.page_size, "ENTRY": cache.shape[2]}
    sizes = {"OUT_TOKEN": out.stride(0), "HEADS": heads, "WIDTH": width}
    launch(
        _attend_window, (tokens, splits, head_blocks), q, rule.sinks, rule.cos_sin, *paged, partial, partial_lse, out,
        **keys.arguments(), **paging, **sizes, ROPE=rule.cos_sin.shape[1], WINDOW=rule.window, TOGETHER=rule.block,
        NATIVE=has_e4m3(), BLOCK_H=block_h, BLOCK_K=block_k, BLOCK_W=block_for(width),
        num_warps=8 if block_h > 16 else 4, num_stages=2 if roomy else 1,
    )  # fmt: skip
    if splits > 1:
        block_w = min(block_for(width), MERGED_VALUES // splits)
        launch(
            _merge_window, (tokens, heads, ceil_div(width, block_w)), partial, partial_lse, out,
            **sizes, SPLITS=splits, BLOCK_W=block_w,
        )  # fmt: skip


window_attention = by_device(window_attention_triton, window_attention_torch)
