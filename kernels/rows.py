"""The progress of each request row, which lives on the device, and the kernels that read and move it.

A decode row has `queries` = k + 1 input tokens: its last sample and k drafts, or none in some steps.
Row 0 and page 0 are null: padding reads and writes them. Drafts can run past a request's end, where it has no pages
and the model may have no positions: such a token stands at the row's last position and writes the null page.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, by_device, ceil_div, launch, zero_while_compiling
from .sampling import (
    FLAGS,
    GENERATED,
    INT_FIELDS,
    KEPT,
    KEPT_COLUMN,
    MASKED,
    SAMPLE_FIELDS,
    TOKEN,
    TOKEN_COLUMN,
    SamplingState,
)

BLOCK = 128


@dataclass(frozen=True)
class RowProgress:
    lengths: Tensor  # [rows] tokens whose KV is in the cache
    next_ids: Tensor  # [rows, queries] the next step's input
    block_table: Tensor  # [rows, pages]
    page_size: int
    limits: Tensor | None = None  # [rows] the tokens whose KV a request can need, at least 1; only with drafts


class StepTokens(NamedTuple):
    """Each is [tokens]: decode tokens, then prompt tokens, then padding."""

    ids: Tensor
    rows: Tensor
    positions: Tensor
    slot_mapping: Tensor
    seq_lens: Tensor  # keys that the token sees; 0 for padding

    @classmethod
    def empty(cls, like: Tensor, tokens: int) -> "StepTokens":
        return cls(*(like.new_empty(tokens) for _ in cls._fields))


def map_slots_torch(ids: Tensor, rows: Tensor, positions: Tensor, progress: RowProgress) -> StepTokens:
    real = rows > 0
    ids = torch.where(real, ids, 0)
    wanted = torch.where(real, positions, 0)
    positions = wanted if progress.limits is None else wanted.minimum(progress.limits[rows] - 1)
    pages = torch.where(positions == wanted, progress.block_table[rows, positions // progress.page_size], 0)
    return StepTokens(
        ids=ids,
        rows=rows,
        positions=positions,
        slot_mapping=pages * progress.page_size + positions % progress.page_size,
        seq_lens=torch.where(real, positions + 1, 0),
    )


@triton.jit
def map_slots(
    row: Value, wanted: Value, inside: Value, block_table: Pointer, limits: Pointer, positions: Pointer,
    slot_mapping: Pointer, seq_lens: Pointer, TABLE_ROW: constexpr, PAGE: constexpr,
) -> None:  # fmt: skip
    """Store each token's position, slot and seq_len. It stands at `wanted` unless that is past its row's limit."""
    position = wanted if limits is None else tl.minimum(wanted, tl.load(limits + row) - 1)
    page = tl.load(block_table + row * TABLE_ROW + position // PAGE, position == wanted, 0)
    tl.store(positions, position, inside)
    tl.store(slot_mapping, page * PAGE + position % PAGE, inside)
    tl.store(seq_lens, tl.where(row > 0, position + 1, 0), inside)


def lay_out_tokens_torch(
    decode_rows: Tensor, queries: int, prompt: Tensor, progress: RowProgress, step: StepTokens
) -> StepTokens:
    """Fill and return `step`. decode_rows [rows]; prompt [prompt tokens, (id, row, position)]."""
    tokens = len(step.ids)
    positions = progress.lengths[decode_rows, None] + torch.arange(queries, device=prompt.device)
    next_ids = progress.next_ids[decode_rows, :queries]
    decode = [next_ids.flatten(), decode_rows.repeat_interleave(queries), positions.flatten()]
    real = torch.cat([torch.stack(decode, dim=1).int(), prompt])
    ids, rows, positions = torch.cat([real, real.new_zeros(tokens - len(real), 3)]).T
    return StepTokens(*map(Tensor.copy_, step, map_slots_torch(ids, rows, positions, progress)))


@triton.jit(do_not_specialize=["queries", "decode_tokens", "prompt_tokens", "tokens"])
def _lay_out_tokens(
    decode_rows: Pointer, prompt: Pointer, lengths: Pointer, next_ids: Pointer, block_table: Pointer, limits: Pointer,
    ids: Pointer, rows: Pointer, positions: Pointer, slot_mapping: Pointer, seq_lens: Pointer, queries: Value,
    decode_tokens: Value, prompt_tokens: Value, tokens: Value,
    IDS_ROW: constexpr, TABLE_ROW: constexpr, PAGE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    row = tl.load(decode_rows + token // queries, token < decode_tokens, 0)
    token_id = tl.load(next_ids + row * IDS_ROW + token % queries, row > 0, 0)
    position = tl.where(row > 0, tl.load(lengths + row) + token % queries, 0)
    given = (token >= decode_tokens) & (token < decode_tokens + prompt_tokens)
    prompt += (token - decode_tokens) * 3
    token_id += tl.load(prompt, given, 0)
    row += tl.load(prompt + 1, given, 0)
    position += tl.load(prompt + 2, given, 0)
    inside = token < tokens
    tl.store(ids + token, token_id, inside)
    tl.store(rows + token, row, inside)
    map_slots(
        row, position, inside, block_table, limits, positions + token, slot_mapping + token, seq_lens + token,
        TABLE_ROW, PAGE,
    )  # fmt: skip


def lay_out_tokens_triton(
    decode_rows: Tensor, queries: int, prompt: Tensor, progress: RowProgress, step: StepTokens
) -> StepTokens:
    tokens = step.ids.shape[0]
    launch(
        _lay_out_tokens, (ceil_div(tokens, BLOCK),),
        decode_rows, prompt, progress.lengths, progress.next_ids, progress.block_table, progress.limits, *step,
        queries, decode_rows.shape[0] * queries, prompt.shape[0], tokens,
        IDS_ROW=progress.next_ids.stride(0), TABLE_ROW=progress.block_table.stride(0), PAGE=progress.page_size,
        BLOCK=BLOCK,
    )  # fmt: skip
    zero_while_compiling(*step)
    return step


def advance_rows_torch(
    samples: Tensor, rows: Tensor, positions: Tensor, num_decodes: int, progress: RowProgress, state: SamplingState
) -> None:
    """Verify the drafts. `samples` has one for each query of `num_decodes` decode rows, then one for each chunk.

    A row keeps its first sample, and one more for each draft that matches. A row with a grammar mask keeps only
    the first, which is the one that the mask is for.

    Sets samples[:, KEPT], moves each row past its kept samples and counts them in its `token_counts`.
    """
    queries = progress.next_ids.shape[1]
    for part, size in ((slice(num_decodes * queries), queries), (slice(num_decodes * queries, None), 1)):
        tokens = samples[part, TOKEN].view(-1, size)
        owners = rows[part][::size]
        matched = progress.next_ids[owners, 1:size] == tokens[:, :-1]
        matched &= state.int_params[owners, FLAGS.value, None] & MASKED.value == 0
        kept = torch.cat([(owners > 0)[:, None], matched], dim=1).int().cumprod(1).int()
        samples[part, KEPT] = kept.flatten()
        state.token_counts.index_put_((owners[:, None], tokens), kept * GENERATED.value, accumulate=True)
        count = kept.sum(1)
        real = owners > 0
        progress.lengths[owners[real]] = (positions[part][::size] + count).int()[real]
        progress.next_ids[owners[real], 0] = tokens[real].gather(1, count[real, None] - 1)[:, 0]


@triton.jit(do_not_specialize=["num_decodes"])
def _advance_rows(
    samples: Pointer, rows: Pointer, positions: Pointer, lengths: Pointer, next_ids: Pointer, token_counts: Pointer,
    int_params: Pointer, num_decodes: Value, QUERIES: constexpr, VOCAB: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    first = index + tl.minimum(index, num_decodes) * (QUERIES - 1)
    size = tl.where(index < num_decodes, QUERIES, 1)
    await_inputs(PDL)
    row = tl.load(rows + first)
    position = tl.load(positions + first)
    keep = row > 0
    last = 0
    for query in tl.static_range(QUERIES):
        if query > 0:
            keep &= tl.load(next_ids + row * QUERIES + query, query < size, -1) == last
        if query == 1:
            keep &= (tl.load(int_params + row * INT_FIELDS + FLAGS) & MASKED) == 0
        sample = samples + (first + query) * SAMPLE_FIELDS
        last = tl.where(keep, tl.load(sample + TOKEN_COLUMN, query < size, 0), last)
        position += keep.to(tl.int32)
        tl.store(sample + KEPT_COLUMN, keep.to(tl.int32), query < size)
        tl.atomic_add(token_counts + row.to(tl.int64) * VOCAB + last, GENERATED, keep, sem="relaxed")
    tl.store(lengths + row, position, row > 0)
    tl.store(next_ids + row * QUERIES, last, row > 0)


def advance_rows_triton(
    samples: Tensor, rows: Tensor, positions: Tensor, num_decodes: int, progress: RowProgress, state: SamplingState
) -> None:
    queries = progress.next_ids.shape[1]
    launch(
        _advance_rows, (samples.shape[0] - num_decodes * (queries - 1),),
        samples, rows, positions, progress.lengths, progress.next_ids, state.token_counts, state.int_params,
        num_decodes,
        QUERIES=queries, VOCAB=state.token_counts.shape[1], num_warps=1,
    )  # fmt: skip


lay_out_tokens = by_device(lay_out_tokens_triton, lay_out_tokens_torch)
advance_rows = by_device(advance_rows_triton, advance_rows_torch)
