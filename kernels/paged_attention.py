"""Split-KV attention of a few queries a row over the paged cache: absorbed MLA and GQA.

A *group* is the consecutive query tokens of one row. Once a step, each group's context is cut into
*pieces*, more for a longer one, so that a ragged batch loads the multiprocessors evenly. The cut is
made on the device, because the host does not know the lengths.

That cut depends on the batch. The batch-invariant one does not: a fixed number of pieces take turns at
*stripes* of keys, which lie at fixed positions. Its groups are *runs*, of any size up to `group_size`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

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
)
from .cache import EntryShape, load_part, plain_entries

PIECE_ALIGN = 64  # pieces start at multiples of this, and so never inside a key block
STRIPE = tl.constexpr(512)  # keys


@dataclass(frozen=True)
class PagedQueries:
    rows: Tensor  # [tokens] each query's row of the page table
    seq_lens: Tensor  # [tokens] the keys it sees; 0 for padding, whose output is zero
    block_table: Tensor  # [rows, pages]
    page_size: int
    group_size: int  # consecutive tokens that share a row
    splits: Tensor | None = None  # [pieces, (group, first key, end key, the group's piece count)]
    spans: Tensor | None = None  # [groups, (first piece, piece count)]
    runs: Tensor | None = None  # [runs + 1] each one's first token, instead of the two above


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that fit a multiprocessor


WIDE = Tile(64, 64, 8, 2, 1)  # bound by arithmetic; its two buffers fill the shared memory


def choose_tile(queries: int, entry_bytes: int) -> Tile:
    """For `queries` (tokens x heads) that share keys, and `entry_bytes` a key in the model's type."""
    if entry_bytes <= 512:
        return Tile(min(block_for(queries), 64), 64, 4, 3, 2)
    if entry_bytes > 1152 or not is_hopper():
        return Tile(16, 16, 4, 2, 2)
    return Tile(16, 64, 4, 5, 1) if queries <= 16 else Tile(32, 32, 8, 5, 1) if queries <= 32 else WIDE


def split_budget(queries: int, shape: EntryShape, dtype: torch.dtype) -> int:
    """How many pieces fill the GPU once."""
    tile = choose_tile(queries, (shape.main + shape.tail) * dtype.itemsize)
    return max(1, multiprocessors() * tile.resident // (shape.kv_heads * ceil_div(queries, tile.queries)))


def _striped_pieces(heads: int) -> int:
    """Each piece leaves an fp32 result for each token and head, so many heads get few."""
    return min(8, max(2, 128 // heads))


@triton.jit(do_not_specialize=["groups", "budget"])
def _cut_pieces(
    seq_lens: Pointer, splits: Pointer, spans: Pointer, groups: Value, budget: Value,
    GROUP_SIZE: constexpr, ALIGN: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Every program works out the whole cut and stores its own piece."""
    piece, group = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    length = tl.load(seq_lens + group * GROUP_SIZE + GROUP_SIZE - 1, group < groups, 0)
    blocks = tl.cdiv(length, ALIGN)
    # Shares round down, so that the counts add up to at most budget + groups.
    share = (blocks.to(tl.int64) * budget // tl.maximum(tl.sum(blocks), 1)).to(tl.int32)
    count = tl.minimum(tl.maximum(share, 1), blocks)
    first = tl.cumsum(count) - count
    if piece == 0:
        tl.store(spans + 2 * group, first, group < groups)
        tl.store(spans + 2 * group + 1, count, group < groups)
    mine = (first <= piece) & (piece < first + count)
    parts = tl.maximum(count, 1)
    start = (piece - first) * blocks // parts * ALIGN
    end = tl.minimum((piece - first + 1) * blocks // parts * ALIGN, length)
    tl.store(splits + 4 * piece, tl.sum(tl.where(mine, group, 0)))
    tl.store(splits + 4 * piece + 1, tl.sum(tl.where(mine, start, 0)))
    tl.store(splits + 4 * piece + 2, tl.sum(tl.where(mine, end, 0)))
    tl.store(splits + 4 * piece + 3, tl.sum(tl.where(mine, count, 0)))


def plan_splits_torch(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, group_size: int, budget: int
) -> PagedQueries:
    return PagedQueries(rows, seq_lens, block_table, page_size, group_size)


def plan_splits_triton(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, group_size: int, budget: int
) -> PagedQueries:
    groups = rows.shape[0] // group_size
    splits, spans = rows.new_empty(budget + groups - 1, 4), rows.new_empty(groups, 2)
    launch(
        _cut_pieces, (splits.shape[0],), seq_lens, splits, spans, groups, budget,
        GROUP_SIZE=group_size, ALIGN=PIECE_ALIGN, BLOCK=block_for(groups, 1024),
    )  # fmt: skip
    return PagedQueries(rows, seq_lens, block_table, page_size, group_size, splits, spans)


def plan_fixed_splits(
    rows: Tensor, seq_lens: Tensor, block_table: Tensor, page_size: int, sharing: int, most_rows: int
) -> PagedQueries:
    """The batch-invariant plan, for tokens of at most `most_rows` rows. `sharing` heads read one KV head."""
    tokens, size = rows.shape[0], max(1, WIDE.queries // sharing)
    token = torch.arange(tokens + 1, dtype=torch.int32, device=rows.device)
    follows = (token[1:tokens] % size > 0) & (rows[1:] == rows[:-1])
    token[1:tokens].masked_fill_(follows, tokens)
    runs = token.sort().values[: ceil_div(tokens, size) + most_rows + 1]
    return PagedQueries(rows, seq_lens, block_table, page_size, size, runs=runs)


def paged_attention_torch(
    q: Tensor, q_rope: Tensor | None, cache: Tensor, plan: PagedQueries, softmax_scale: float, out: Tensor
) -> Tensor:
    """Fill and return `out`, which is contiguous and shaped like q: [tokens, heads, width].

    GQA: no q_rope, cache [slots, kv heads, key | value].
    MLA: cache [slots, 1, latent | rope]; the latent is both key and value.
    """
    width, kv_heads = q.shape[2], cache.shape[1]
    shape = EntryShape(kv_heads, width, width if q_rope is None else q_rope.shape[2])
    queries = (q if q_rope is None else torch.cat([q, q_rope], dim=-1)).float() * softmax_scale
    for token, (row, length) in enumerate(zip(plan.rows.tolist(), plan.seq_lens.tolist(), strict=True)):
        pages = plan.block_table[row, : ceil_div(length, plan.page_size)]
        entries = cache.unflatten(0, (-1, plan.page_size))[pages].flatten(0, 1)[:length]
        entries = plain_entries(entries, shape, torch.float32).transpose(0, 1)
        keys, values = entries.chunk(2, dim=-1) if q_rope is None else (entries, entries[..., :width])
        scores = queries[token].unflatten(0, (kv_heads, -1)) @ keys.mT
        out[token] = (scores.softmax(-1) @ values).flatten(0, 1)
    return out


@triton.jit
def _unchained(scores: Value, always: Value) -> Value:
    """The same scores, through a branch that hides from the compiler that they feed another product.

    Triton deals chained products to warps by query alone, so with 64 queries both warp groups would compute
    every score. Unchained, each takes half of the keys.
    """
    if always:
        scores = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [scores], tl.float32, False, 1)
    return scores


@triton.jit
def keys_of_turn(length: Value, turn: Value, TURNS: constexpr) -> Value:
    """How many of the first `length` keys lie in stripes turn, turn + TURNS, and so on."""
    rest = length % (TURNS * STRIPE) - turn * STRIPE
    return length // (TURNS * STRIPE) * STRIPE + tl.minimum(tl.maximum(rest, 0), STRIPE)


@triton.jit
def keys_skipped(first: Value, turn: Value, TURNS: constexpr) -> Value:
    """How many keys of other turns lie before this turn's key number `first`."""
    return (first // STRIPE * (TURNS - 1) + turn) * STRIPE


@triton.jit
def _attend_piece(
    q: Pointer, q_rope: Pointer, cache: Pointer, block_table: Pointer, rows: Pointer, seq_lens: Pointer,
    splits: Pointer,
    partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, KV_HEADS: constexpr, GROUP_SIZE: constexpr, WIDTH: constexpr, TAIL: constexpr, PAGE: constexpr,
    SCALE: constexpr, ENTRY: constexpr, NATIVE: constexpr, UNCHAIN: constexpr,
    STRIPED: constexpr, BLOCK_Q: constexpr, BLOCK_K: constexpr, BLOCK_W: constexpr, BLOCK_T: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A cache entry is a head of WIDTH and a tail of TAIL: latent and rope key, or key and value.

    With STRIPED pieces to a run, `pieces` holds the runs, and `start` and `end` count this piece's keys alone.
    """
    sharing: constexpr = HEADS // KV_HEADS
    blocks: constexpr = (GROUP_SIZE * sharing + BLOCK_Q - 1) // BLOCK_Q  # of queries; they run together
    piece, kv_head = tl.program_id(0) // blocks, tl.program_id(1)
    if STRIPED:
        first_token, turn = tl.load(splits + piece // STRIPED), piece % STRIPED
        size = tl.load(splits + piece // STRIPED + 1) - first_token
    else:
        first_token, start = tl.load(splits + 4 * piece) * GROUP_SIZE, tl.load(splits + 4 * piece + 1)
        end, siblings, size = tl.load(splits + 4 * piece + 2), tl.load(splits + 4 * piece + 3), GROUP_SIZE
    block_table += tl.load(rows + first_token, size > 0, 0) * TABLE_ROW
    query = tl.program_id(0) % blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = query < size * sharing
    member, head = query // sharing, kv_head * sharing + query % sharing
    token = first_token + member
    seq_lens = tl.load(seq_lens + token, live, 0)
    if STRIPED:
        seq_lens = keys_of_turn(seq_lens, turn, STRIPED)
        start, end = 0, tl.max(seq_lens)
        siblings = tl.where(end > 0, STRIPED, 0)
    seq_lens = tl.minimum(seq_lens, end)
    await_inputs(PDL)
    if siblings == 0:
        return

    w, t = tl.arange(0, BLOCK_W)[None, :], tl.arange(0, BLOCK_T)[None, :]
    q_main = tl.load(q + (token * Q_TOKEN + head * Q_HEAD)[:, None] + w, live[:, None] & (w < WIDTH), 0.0)
    if q_rope is not None:
        q_rope += (token * ROPE_TOKEN + head * ROPE_HEAD)[:, None] + t
        q_tail = tl.load(q_rope, live[:, None] & (t < TAIL), 0.0)
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite: a query may see none of this piece
    mass = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)
    total = tl.zeros([BLOCK_Q, BLOCK_W], tl.float32)
    for first in range(start, end, BLOCK_K):
        key = first + tl.arange(0, BLOCK_K)
        skipped = keys_skipped(first, turn, STRIPED) if STRIPED else 0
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
        scores = tl.where(key[None, :] < seq_lens[:, None], scores * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - new_peak)[:, None]
        weights = tl.exp2(scores - new_peak[:, None])
        total = tl.dot(weights.to(values.dtype), values, total * fade, input_precision="ieee")
        mass = mass * fade + weights
        peak = new_peak

    sums = tl.maximum(tl.sum(mass, 1), 1e-30)
    result = total / sums[:, None]
    inside = live[:, None] & (w < WIDTH)
    if siblings == 1:
        tl.store(out + ((token * HEADS + head) * WIDTH)[:, None] + w, result, inside)
    else:
        place = (token.to(tl.int64) * STRIPED + turn if STRIPED else piece * GROUP_SIZE + member) * HEADS + head
        tl.store(partial + (place * WIDTH)[:, None] + w, result, inside)
        tl.store(partial_lse + place, peak + tl.log2(sums), live)


@triton.jit
def _merge_pieces(
    partial: Pointer, partial_lse: Pointer, spans: Pointer, out: Pointer,
    HEADS: constexpr, GROUP_SIZE: constexpr, WIDTH: constexpr, STRIPED: constexpr, BLOCK_P: constexpr,
    BLOCK_W: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """If STRIPED, `spans` holds the lengths."""
    token, head = tl.program_id(0), tl.program_id(1)
    w = tl.program_id(2) * BLOCK_W + tl.arange(0, BLOCK_W)
    if STRIPED:
        first, count = token.to(tl.int64) * STRIPED, tl.minimum(tl.cdiv(tl.load(spans + token), STRIPE), STRIPED)
    else:
        first, count = tl.load(spans + token // GROUP_SIZE * 2), tl.load(spans + token // GROUP_SIZE * 2 + 1)
    await_inputs(PDL)
    if not STRIPED and count == 1:  # stored whole already
        return
    peak, mass, total = -1e30, 0.0, tl.zeros([BLOCK_W], tl.float32)
    for done in range(0, count, BLOCK_P):
        index = done + tl.arange(0, BLOCK_P)
        place = ((first + index) * GROUP_SIZE + token % GROUP_SIZE) * HEADS + head
        lse = tl.load(partial_lse + place, index < count, -float("inf"))
        parts = tl.load(partial + place[:, None] * WIDTH + w, (index < count)[:, None] & (w < WIDTH), 0.0)
        new_peak = tl.maximum(peak, tl.max(lse))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(lse - new_peak)
        total = total * fade + tl.sum(parts * weights[:, None], 0)
        mass = mass * fade + tl.sum(weights)
        peak = new_peak
    tl.store(out + (token * HEADS + head) * WIDTH + w, total / tl.maximum(mass, 1e-30), w < WIDTH)


def paged_attention_triton(
    q: Tensor, q_rope: Tensor | None, cache: Tensor, plan: PagedQueries, softmax_scale: float, out: Tensor
) -> Tensor:
    (tokens, heads, width), (_, kv_heads, entry) = q.shape, cache.shape
    queries = plan.group_size * heads // kv_heads
    if plan.runs is None:
        assert plan.splits is not None
        striped, cut, spans, splits = 0, plan.splits, plan.spans, plan.splits.shape[0]
        results = splits * plan.group_size
    else:
        striped, cut, spans = _striped_pieces(heads), plan.runs, plan.seq_lens
        splits, results = (cut.shape[0] - 1) * striped, tokens * striped
    rope_token, rope_head, tail = (0, 0, width) if q_rope is None else (*q_rope.stride()[:2], q_rope.shape[2])
    tile = choose_tile(queries, (width + tail) * q.element_size())
    partial = q.new_empty(results, heads, width, dtype=torch.float32)
    partial_lse = partial.new_empty(results, heads)
    programs = ceil_div(queries, tile.queries) * splits
    tensors = plan.block_table, plan.rows, plan.seq_lens, cut, partial, partial_lse, out
    constants = dict(
        Q_TOKEN=q.stride(0), Q_HEAD=q.stride(1), ROPE_TOKEN=rope_token, ROPE_HEAD=rope_head,
        TABLE_ROW=plan.block_table.stride(0), HEADS=heads, GROUP_SIZE=plan.group_size, PAGE=plan.page_size,
        SCALE=softmax_scale * math.log2(math.e), STRIPED=striped,
    )  # fmt: skip
    whole_blocks = plan.page_size % tile.keys == 0 and (width, tail, cache.dtype) == (512, 64, q.dtype)
    if q_rope is not None and tile is WIDE and whole_blocks and runs_gluon():
        from .hopper.decode import attend_wide_pieces

        attend_wide_pieces(programs, q, q_rope, cache, *tensors, **constants)
    else:
        launch(
            _attend_piece, (programs, kv_heads), q, q_rope, cache, *tensors, **constants,
            KV_HEADS=kv_heads, WIDTH=width, TAIL=tail, ENTRY=entry, NATIVE=has_e4m3(), BLOCK_Q=tile.queries,
            BLOCK_K=tile.keys, BLOCK_W=block_for(width), BLOCK_T=block_for(tail), UNCHAIN=tile is WIDE,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    # Few tokens have many pieces each: spread their columns over more programs.
    block_p, block_w, warps = (32, 128, 4) if tokens <= 4 else (8, 512, 4) if tokens <= 64 else (2, 512, 2)
    if striped:
        block_p, block_w, warps = 1, 512, 2
    launch(
        _merge_pieces, (tokens, heads, ceil_div(width, block_w)), partial, partial_lse, spans, out,
        HEADS=heads, GROUP_SIZE=1 if striped else plan.group_size, WIDTH=width, STRIPED=striped, BLOCK_P=block_p,
        BLOCK_W=min(block_w, block_for(width)), num_warps=warps,
    )  # fmt: skip
    return out


plan_splits = by_device(plan_splits_triton, plan_splits_torch)
paged_attention = by_device(paged_attention_triton, paged_attention_torch)
