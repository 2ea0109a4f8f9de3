"""Speculative decoding: the kernels between the MTP layer's passes. Each after the first has one token a row.

A row of length n has its last sample at position n. Draft j stands at n + j, so it is drawn as the sample of
position n + j - 1, and that is also where the pass that reads it writes its KV.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, launch, zero_while_compiling
from .rows import BLOCK, RowProgress, StepTokens, map_slots, map_slots_torch
from .sampling import KEPT, KEPT_COLUMN, SAMPLE_FIELDS, TOKEN, TOKEN_COLUMN


def last_kept_torch(
    states: Tensor, samples: Tensor, rows: Tensor, num_decodes: int, progress: RowProgress
) -> tuple[Tensor, Tensor]:
    """Each row's state at its last kept sample, and its length, after `advance_rows`. Zeros for the null row.

    `states` go with `samples`. `rows` are `num_decodes` decode rows, then those of the chunks, then null.
    """
    queries = progress.next_ids.shape[1]
    index = torch.arange(len(rows), device=rows.device)
    last = index + index.clamp(max=num_decodes) * (queries - 1)
    last[:num_decodes] += samples[: num_decodes * queries, KEPT].view(num_decodes, queries)[:, 1:].sum(1)
    return torch.where((rows > 0)[:, None], states[last * (rows > 0)], 0), progress.lengths[rows]


@triton.jit(do_not_specialize=["num_decodes"])
def _last_kept(
    states: Pointer, samples: Pointer, rows: Pointer, lengths: Pointer, out: Pointer, positions: Pointer,
    num_decodes: Value,
    QUERIES: constexpr, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    first = index + tl.minimum(index, num_decodes) * (QUERIES - 1)
    await_inputs(PDL)
    row = tl.load(rows + index)
    last = first
    for query in tl.static_range(1, QUERIES):
        last += tl.load(samples + (first + query) * SAMPLE_FIELDS + KEPT_COLUMN, index < num_decodes, 0)
    state = tl.load(states + last * WIDTH + column, column < tl.where(row > 0, WIDTH, 0), 0.0)
    tl.store(out + index * WIDTH + column, state, column < WIDTH)
    tl.store(positions + index, tl.load(lengths + row))


def last_kept_triton(
    states: Tensor, samples: Tensor, rows: Tensor, num_decodes: int, progress: RowProgress
) -> tuple[Tensor, Tensor]:
    count = rows.shape[0]
    width = states.shape[1]
    out = states.new_empty(count, width)
    positions = rows.new_empty(count)
    launch(
        _last_kept, (count,), states, samples, rows, progress.lengths, out, positions, num_decodes,
        QUERIES=progress.next_ids.shape[1], WIDTH=width, BLOCK=block_for(width),
    )  # fmt: skip
    zero_while_compiling(out)
    return out, positions


def append_drafts_torch(drawn: Tensor, rows: Tensor, depth: int, progress: RowProgress) -> StepTokens:
    """Keep the samples `drawn` as the rows' draft number `depth`, from 1, and lay them out for the next pass."""
    progress.next_ids[rows[rows > 0], depth] = drawn[rows > 0, TOKEN]
    return map_slots_torch(drawn[:, TOKEN], rows, progress.lengths[rows] + (depth - 1), progress)


@triton.jit(do_not_specialize=["count", "depth"])
def _append_drafts(
    drawn: Pointer, rows: Pointer, lengths: Pointer, next_ids: Pointer, block_table: Pointer, limits: Pointer,
    ids: Pointer, positions: Pointer, slot_mapping: Pointer, seq_lens: Pointer, count: Value, depth: Value,
    QUERIES: constexpr, TABLE_ROW: constexpr, PAGE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < count
    await_inputs(PDL)
    row = tl.load(rows + token, inside, 0)
    draft = tl.load(drawn + token * SAMPLE_FIELDS + TOKEN_COLUMN, row > 0, 0)
    position = tl.where(row > 0, tl.load(lengths + row) + depth - 1, 0)
    tl.store(next_ids + row * QUERIES + depth, draft, row > 0)
    tl.store(ids + token, draft, inside)
    map_slots(
        row, position, inside, block_table, limits, positions + token, slot_mapping + token, seq_lens + token,
        TABLE_ROW, PAGE,
    )  # fmt: skip


def append_drafts_triton(drawn: Tensor, rows: Tensor, depth: int, progress: RowProgress) -> StepTokens:
    count = rows.shape[0]
    step = StepTokens.empty(rows, count)._replace(rows=rows)
    launch(
        _append_drafts, (ceil_div(count, BLOCK),),
        drawn, rows, progress.lengths, progress.next_ids, progress.block_table, progress.limits,
        step.ids, step.positions, step.slot_mapping, step.seq_lens, count, depth,
        QUERIES=progress.next_ids.shape[1], TABLE_ROW=progress.block_table.stride(0), PAGE=progress.page_size,
        BLOCK=BLOCK,
    )  # fmt: skip
    return step


last_kept = by_device(last_kept_triton, last_kept_torch)
append_drafts = by_device(append_drafts_triton, append_drafts_torch)
