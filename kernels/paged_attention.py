"""Split-KV attention of a few queries a row over the paged cache: absorbed MLA and GQA.

A *group* is the consecutive query tokens of one row. Once a step, each group's context is cut into KV splits, more
for a longer one, so that a ragged batch loads the SMs evenly. The splits are planned on the device, because the host
does not know the sequence lengths.

That plan depends on the batch. The batch-invariant one does not: the split count is fixed, and *stripes* of keys go
round-robin to the splits. Its groups have any size up to `group_size`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .attention_common import STRIPE, keys_in_split, keys_skipped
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
    runs_gluon,
    start_next,
)
from .cache import EntryShape, load_part, plain_entries

SPLIT_ALIGN = 64  # splits start at multiples of this, and so never inside a key block


@dataclass(frozen=True)
class PagedQueries:
    rows: Tensor  # [tokens] each query's row of the block table
    seq_lens: Tensor  # [tokens] the keys it sees; 0 for padding, whose output is zero
    block_table: Tensor  # [rows, pages]
    page_size: int
    group_size: int  # consecutive tokens that share a row
    splits: Tensor | None = None  # [splits, (group, first key, end key, the group's split count)]
    group_splits: Tensor | None = None  # [groups, (first split, split count)]; none if each has one split
    group_starts: Tensor | None = None  # [groups + 1] first tokens: with fixed splits, instead of the two above


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    occupancy: int  # programs that fit an SM


# Compute-bound; its two stages fill the shared memory.
WIDE = AttentionTile(queries=64, keys=64, warps=8, stages=2, occupancy=1)


def choose_tile(queries: int, entry_bytes: int) -> AttentionTile:
    """For `queries` (tokens x heads) that share keys, and `entry_bytes` a key in the model's type."""
    if entry_bytes <= 512:
        return AttentionTile(queries=min(block_for(queries), 64), keys=64, warps=4, stages=3, occupancy=2)
    if entry_bytes > 1152 or not is_hopper():
        return AttentionTile(queries=16, keys=16, warps=4, stages=2, occupancy=2)
    if queries <= 16:
        return AttentionTile(queries=16, keys=64, warps=4, stages=5, occupancy=1)
    if queries <= 32:
        return AttentionTile(queries=32, keys=32, warps=8, stages=5, occupancy=1)
    return WIDE


def split_budget(queries: int, shape: EntryShape, dtype: torch.dtype) -> int:
    """How many KV splits fill the GPU for one wave."""
    tile = choose_tile(queries, (shape.main + shape.tail) * dtype.itemsize)
    return max(1, multiprocessors() * tile.occupancy // (shape.kv_heads * ceil_div(queries, tile.queries)))


def _fixed_split_count(heads: int) -> int:
    """Each split leaves an fp32 result for each token and head, so many heads get few."""
    return min(8, max(2, 128 // heads))


@triton.jit(do_not_specialize=["groups", "budget"])
def _plan_splits(
    seq_lens: Pointer, splits: Pointer, group_splits: Pointer, groups: Value, budget: Value,
    GROUP_SIZE: constexpr, ALIGN: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Every program works out the whole plan and stores its own split."""
    split = tl.program_id(0)
    group = tl.arange(0, BLOCK)
    await_inputs(PDL)
    seq_len = tl.load(seq_lens + group * GROUP_SIZE + GROUP_SIZE - 1, group < groups, 0)
    blocks = tl.cdiv(seq_len, ALIGN)
    # Shares round down, so that the counts add up to at most budget + groups.
    share = (blocks.to(tl.int64) * budget // tl.maximum(tl.sum(blocks), 1)).to(tl.int32)
    count = tl.minimum(tl.maximum(share, 1), blocks)
    first = tl.cumsum(count) - count
    if split == 0:
        tl.store(group_splits + 2 * group, first, group < groups)
        tl.store(group_splits + 2 * group + 1, count, group < groups)
    mine = (first <= split) & (split < first + count)
    parts = tl.maximum(count, 1)
    start = (split - first) * blocks // parts * ALIGN
    end = tl.minimum((split - first + 1) * blocks // parts * ALIGN, seq_len)
    tl.store(splits + 4 * split, tl.sum(tl.where(mine, group, 0)))
    tl.store(splits + 4 * split + 1, tl.sum(tl.where(mine, start, 0)))
    tl.store(splits + 4 * split + 2, tl.sum(tl.where(mine, end, 0)))
    tl.store(splits + 4 * split + 3, tl.sum(tl.where(mine, count, 0)))


def plan_splits_torch(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, group_size: int, budget: int
) -> PagedQueries:
    return PagedQueries(
        rows=rows, seq_lens=seq_lens, block_table=block_table, page_size=page_size, group_size=group_size
    )


def plan_splits_triton(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, group_size: int, budget: int
) -> PagedQueries:
    groups = rows.shape[0] // group_size
    splits = rows.new_empty(budget + groups - 1, 4)
    group_splits = rows.new_empty(groups, 2)
    block = 32 if groups <= 32 else block_for(groups, 1024)  # a lone warp needs no barrier
    launch(
        _plan_splits, (splits.shape[0],), seq_lens, splits, group_splits, groups, budget,
        GROUP_SIZE=group_size, ALIGN=SPLIT_ALIGN, BLOCK=block, num_warps=1 if block == 32 else 4,
    )  # fmt: skip
    return PagedQueries(
        rows=rows,
        seq_lens=seq_lens,
        block_table=block_table,
        page_size=page_size,
        group_size=group_size,
        splits=splits,
        group_splits=group_splits,
    )


def plan_fixed_splits(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, sharing: int, most_rows: int
) -> PagedQueries:
    """The batch-invariant plan, for tokens of at most `most_rows` rows. `sharing` heads read one KV head."""
    tokens = rows.shape[0]
    size = max(1, WIDE.queries // sharing)
    token = torch.arange(tokens + 1, dtype=torch.int32, device=rows.device)
    follows = (token[1:tokens] % size > 0) & (rows[1:] == rows[:-1])
    token[1:tokens].masked_fill_(follows, tokens)
    starts = token.sort().values[: ceil_div(tokens, size) + most_rows + 1]
    return PagedQueries(
        rows=rows, seq_lens=seq_lens, block_table=block_table, page_size=page_size, group_size=size, group_starts=starts
    )


def paged_attention_torch(
    q: Tensor, q_rope: Tensor | None, cache: Tensor, plan: PagedQueries, softmax_scale: float, out: Tensor
) -> Tensor:
    """Fill and return `out`, which is contiguous and shaped like q: [tokens, heads, width].

    GQA: no q_rope, cache [slots, kv heads, key | value].
    MLA: cache [slots, 1, latent | rope]; the latent is both key and value.
    """
    width = q.shape[2]
    kv_heads = cache.shape[1]
    shape = EntryShape(kv_heads, width, width if q_rope is None else q_rope.shape[2])
    queries = (q if q_rope is None else torch.cat([q, q_rope], dim=-1)).float() * softmax_scale
    for token, (row, seq_len) in enumerate(zip(plan.rows.tolist(), plan.seq_lens.tolist(), strict=True)):
        pages = plan.block_table[row, : ceil_div(seq_len, plan.page_size)]
        entries = cache.unflatten(0, (-1, plan.page_size))[pages].flatten(0, 1)[:seq_len]
        entries = plain_entries(entries, shape, torch.float32).transpose(0, 1)
        keys, values = entries.chunk(2, dim=-1) if q_rope is None else (entries, entries[..., :width])
        scores = queries[token].unflatten(0, (kv_heads, -1)) @ keys.mT
        out[token] = (scores.softmax(-1) @ values).flatten(0, 1)
    return out


@triton.jit
def _unchained(scores: Value, always: Value) -> Value:
    """The same scores, through a branch that hides from the compiler that they feed another dot.

    Triton tiles chained dots over warps by query alone, so with 64 queries both warpgroups would compute
    every score. Unchained, each takes half of the keys.
    """
    if always:
        scores = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [scores], tl.float32, False, 1)
    return scores


@triton.jit
def _attend_split(
    q: Pointer, q_rope: Pointer, cache: Pointer, block_table: Pointer, rows: Pointer, seq_lens: Pointer,
    splits: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, GROUP_SIZE: constexpr, WIDTH: constexpr, TAIL: constexpr, PAGE: constexpr,
    SCALE: constexpr, ENTRY: constexpr, NATIVE: constexpr, UNCHAIN: constexpr, FIXED_SPLITS: constexpr,
    BLOCK_Q: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr, BLOCK_T: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A cache entry is a main part of WIDTH and a tail of TAIL: latent and rope key, or key and value.

    With FIXED_SPLITS to a group, `splits` holds the groups' starts, and `start` and `end` count this split's keys
    alone. SCALE is softmax_scale * log2(e).
    """
    sharing: constexpr = HEADS // KV_HEADS
    blocks: constexpr = (GROUP_SIZE * sharing + BLOCK_Q - 1) // BLOCK_Q  # of queries; they run together
    split = tl.program_id(0) // blocks
    kv_head = tl.program_id(1)
    if FIXED_SPLITS:
        first_token = tl.load(splits + split // FIXED_SPLITS)
        stripe = split % FIXED_SPLITS
        size = tl.load(splits + split // FIXED_SPLITS + 1) - first_token
    else:
        first_token = tl.load(splits + 4 * split) * GROUP_SIZE
        start = tl.load(splits + 4 * split + 1)
        end = tl.load(splits + 4 * split + 2)
        split_count = tl.load(splits + 4 * split + 3)
        size = GROUP_SIZE
    block_table += tl.load(rows + first_token, size > 0, 0) * TABLE_ROW
    query = tl.program_id(0) % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = query < size * sharing
    member = query // sharing
    head = kv_head * sharing + query % sharing
    token = first_token + member
    if PAGE == 1:  # sparse attention takes all of a step's tokens, whose queries can pass 2**31 values
        token = token.to(tl.int64)
    seq_len = tl.load(seq_lens + token, live, 0)
    if FIXED_SPLITS:
        seq_len = keys_in_split(seq_len, stripe, FIXED_SPLITS)
        start = 0
        end = tl.max(seq_len)
        split_count = tl.where(end > 0, FIXED_SPLITS, 0)
    seq_len = tl.minimum(seq_len, end)
    await_inputs(PDL)
    if split_count == 0:
        return

    w = tl.arange(0, BLOCK_W)[None, :]
    t = tl.arange(0, BLOCK_T)[None, :]
    q_main = tl.load(q + (token * Q_TOKEN + head * Q_HEAD)[:, None] + w, live[:, None] & (w < WIDTH), 0.0)
    if q_rope is not None:
        q_rope += (token * ROPE_TOKEN + head * ROPE_HEAD)[:, None] + t
        q_tail = tl.load(q_rope, live[:, None] & (t < TAIL), 0.0)
    row_max = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite: a query may see none of this split
    lane_sums = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)  # reduced to row_sum once, after the loop
    acc = tl.zeros([BLOCK_Q, BLOCK_W], tl.float32)
    for first in range(start, end, BLOCK_K):
        key = first + tl.arange(0, BLOCK_K)
        skipped = keys_skipped(first, stripe, FIXED_SPLITS) if FIXED_SPLITS else 0
        if PAGE % BLOCK_K == 0:
            page = tl.load(block_table + (skipped + first) // PAGE)
        else:
            page = tl.load(block_table + (skipped + key) // PAGE, key < end, 0)
        slot = page.to(tl.int64) * PAGE + key % PAGE  # a stripe is whole pages
        entries = cache + (slot * KV_HEADS + kv_head) * ENTRY
        main = load_part(entries, key < end, w, q_main.dtype, 0, 0, WIDTH, ENTRY, NATIVE)
        tail = load_part(entries, key < end, t, q_main.dtype, 1, WIDTH, TAIL, ENTRY, NATIVE)
        values = tail if q_rope is None else main
        scores = tl.dot(q_main, tl.trans(main), input_precision="ieee")
        if q_rope is not None:
            if UNCHAIN:
                scores = _unchained(scores, first >= 0)
            scores = tl.dot(q_tail, tl.trans(tail), scores, input_precision="ieee")
        if UNCHAIN:
            scores = _unchained(scores, first >= 0)
        scores = tl.where(key[None, :] < seq_len[:, None], scores * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)[:, None]
        probs = tl.exp2(scores - new_max[:, None])
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale, input_precision="ieee")
        lane_sums = lane_sums * rescale + probs
        row_max = new_max

    row_sum = tl.maximum(tl.sum(lane_sums, 1), 1e-30)
    result = acc / row_sum[:, None]
    inside = live[:, None] & (w < WIDTH)
    if split_count == 1:
        tl.store(out + ((token * HEADS + head) * WIDTH)[:, None] + w, result, inside)
    else:
        index = token.to(tl.int64) * FIXED_SPLITS + stripe if FIXED_SPLITS else split * GROUP_SIZE + member
        index = index * HEADS + head
        tl.store(partial + (index * WIDTH)[:, None] + w, result, inside)
        tl.store(partial_lse + index, row_max + tl.log2(row_sum), live)


@triton.jit
def _merge_splits(
    partial: Pointer, partial_lse: Pointer, group_splits: Pointer, out: Pointer,
    HEADS: constexpr, GROUP_SIZE: constexpr, WIDTH: constexpr, FIXED_SPLITS: constexpr, BLOCK_S: constexpr,
    BLOCK_H: constexpr, BLOCK_W: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """By log-sum-exp. With FIXED_SPLITS, `group_splits` holds the sequence lengths."""
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    w = tl.program_id(2) * BLOCK_W + tl.arange(0, BLOCK_W)[None, None, :]
    inside = (head < HEADS) & (w < WIDTH)
    if FIXED_SPLITS:
        first = token.to(tl.int64) * FIXED_SPLITS
        count = tl.minimum(tl.cdiv(tl.load(group_splits + token), STRIPE), FIXED_SPLITS)
    else:
        first = tl.load(group_splits + token // GROUP_SIZE * 2)
        count = tl.load(group_splits + token // GROUP_SIZE * 2 + 1)
    start_next(PDL)
    await_inputs(PDL)
    if not FIXED_SPLITS and count == 1:  # stored whole already
        return
    row_max = tl.full([BLOCK_H, 1, 1], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_H, 1, 1], tl.float32)
    acc = tl.zeros([BLOCK_H, 1, BLOCK_W], tl.float32)
    for done in range(0, count, BLOCK_S):
        split = done + tl.arange(0, BLOCK_S)[None, :, None]
        index = ((first + split) * GROUP_SIZE + token % GROUP_SIZE) * HEADS + head
        lse = tl.load(partial_lse + index, (split < count) & (head < HEADS), -float("inf"))
        parts = tl.load(partial + index * WIDTH + w, (split < count) & inside, 0.0)
        new_max = tl.maximum(row_max, tl.max(lse, 1, keep_dims=True))
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(lse - new_max)
        acc = acc * rescale + tl.sum(parts * weights, 1, keep_dims=True)
        row_sum = row_sum * rescale + tl.sum(weights, 1, keep_dims=True)
        row_max = new_max
    tl.store(out + (token * HEADS + head) * WIDTH + w, acc / tl.maximum(row_sum, 1e-30), inside)


def _merge_tile(tokens: int, heads: int, fixed_splits: int) -> tuple[int, int, int, int]:
    """(splits, heads, columns, warps for fp32).

    Few tokens have many splits each, so their columns are spread over more programs. Of many tokens most have one
    split, and the time goes to launching programs that return at once.
    """
    if fixed_splits:
        return 1, 1, 512, 2
    if tokens > 32:
        return 4, 4, 512, 4
    if heads <= 32:
        return (64, 1, 32, 2) if tokens <= 4 else (8, 1, 128, 1)
    return (32, 1, 128, 4) if tokens <= 2 else (8, 1, 512, 4)


def paged_attention_triton(
    q: Tensor, q_rope: Tensor | None, cache: Tensor, plan: PagedQueries, softmax_scale: float, out: Tensor
) -> Tensor:
    tokens, heads, width = q.shape
    _, kv_heads, entry = cache.shape
    queries = plan.group_size * heads // kv_heads
    merges = plan.group_splits is not None or plan.group_starts is not None
    if plan.group_starts is None:
        assert plan.splits is not None
        fixed_splits = 0
        splits = plan.splits
        all_splits = splits.shape[0]
        partials = all_splits * plan.group_size if merges else 1
    else:
        fixed_splits = _fixed_split_count(heads)
        splits = plan.group_starts
        all_splits = (splits.shape[0] - 1) * fixed_splits
        partials = tokens * fixed_splits
    tail = width if q_rope is None else q_rope.shape[2]
    rope_token, rope_head = (0, 0) if q_rope is None else q_rope.stride()[:2]
    tile = choose_tile(queries, (width + tail) * q.element_size())
    suits_hopper = (width, tail, q.element_size()) == (512, 64, 2) and plan.page_size % WIDE.keys == 0 and runs_gluon()
    fp8 = cache.dtype == torch.uint8
    suits_fp8_kernel = suits_hopper and fp8 and q.dtype == torch.bfloat16 and not fixed_splits
    # Beside an FP8 cache's rounding, that of a split's result to bf16 does not show.
    partial = q.new_empty(partials, heads, width, dtype=q.dtype if suits_fp8_kernel else torch.float32)
    partial_lse = q.new_empty(partials, heads, dtype=torch.float32)
    programs = ceil_div(queries, tile.queries) * all_splits
    tensors = plan.block_table, plan.rows, plan.seq_lens, splits, partial, partial_lse, out
    constants = dict(
        Q_TOKEN=q.stride(0), Q_HEAD=q.stride(1), ROPE_TOKEN=rope_token, ROPE_HEAD=rope_head,
        TABLE_ROW=plan.block_table.stride(0), HEADS=heads, GROUP_SIZE=plan.group_size, PAGE=plan.page_size,
        SCALE=softmax_scale * math.log2(math.e),
    )  # fmt: skip
    if q_rope is not None and suits_fp8_kernel:
        from .hopper.fp8_decode import attend_fp8_splits

        attend_fp8_splits(programs, q, q_rope, cache, *tensors, **constants, QUERIES=tile.queries)
    elif q_rope is not None and suits_hopper and not fp8 and tile is not WIDE and not fixed_splits:
        from .hopper.narrow_decode import attend_narrow_splits

        attend_narrow_splits(programs, q, q_rope, cache, *tensors, **constants, QUERIES=tile.queries)
    elif q_rope is not None and suits_hopper and not fp8 and tile is WIDE:
        from .hopper.decode import attend_wide_splits

        attend_wide_splits(programs, q, q_rope, cache, *tensors, **constants, FIXED_SPLITS=fixed_splits)
    else:
        launch(
            _attend_split, (programs, kv_heads), q, q_rope, cache, *tensors, **constants, FIXED_SPLITS=fixed_splits,
            KV_HEADS=kv_heads, WIDTH=width, TAIL=tail, ENTRY=entry, NATIVE=has_e4m3(), BLOCK_Q=tile.queries,
            BLOCK_K=tile.keys, BLOCK_W=block_for(width), BLOCK_T=block_for(tail), UNCHAIN=tile is WIDE,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    if not merges:
        return out
    block_s, block_h, block_w, warps = _merge_tile(tokens, heads, fixed_splits)
    launch(
        _merge_splits, (tokens, ceil_div(heads, block_h), ceil_div(width, block_w)),
        partial, partial_lse, plan.seq_lens if fixed_splits else plan.group_splits, out,
        HEADS=heads, GROUP_SIZE=1 if fixed_splits else plan.group_size, WIDTH=width, FIXED_SPLITS=fixed_splits,
        BLOCK_S=block_s, BLOCK_H=block_h, BLOCK_W=min(block_w, block_for(width)),
        num_warps=max(1, warps * partial.element_size() // 4),
    )  # fmt: skip
    return out


plan_splits = by_device(plan_splits_triton, plan_splits_torch)
paged_attention = by_device(paged_attention_triton, paged_attention_torch)
