"""Sums over ranks, fused with the residual add, the norm and the quantisation that follow.

Terms are added in fp32 and in rank order, and the sum is rounded once. So all ranks, and both forms of the all-reduce,
get the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ..backend import Pointer, Value, await_inputs, block_for, ceil_div, launch, loads_first
from ..norm import AddNorm, Normed, finish_norm
from .mailboxes import L2, Mailboxes, live_tokens, load_buffers, meet, next_round, only_if, round_offset, slot


@triton.jit
def _slots(
    addresses: Pointer, owner: Value, turn: Value, dtype: constexpr, RANKS: constexpr, SLOT: constexpr
) -> tl.tuple:
    """Each sender's slot in the owner's mailbox, or with no owner, in its own."""
    slots = ()
    for sender in tl.static_range(RANKS):
        pointer = slot(addresses, sender if owner is None else owner, sender, turn, dtype, RANKS, SLOT)
        slots += (pointer,)  # type: ignore[assignment]
    return slots


@triton.jit
def _sum(slots: tl.tuple, senders: Value, column: Value, inside: Value) -> Value:
    total = tl.zeros(column.shape, tl.float32)
    for sender in tl.static_range(len(slots)):
        total += tl.load(slots[sender] + column, only_if(inside, senders, sender), 0.0, cache_modifier=L2)
    return total.to(slots[0].dtype.element_ty)


@triton.jit(do_not_specialize=["tokens", "rank", "patience"])
def _all_reduce(
    x: Pointer, residual: Pointer, weight: Pointer, normed: Pointer, new_residual: Pointer, quantized: Pointer,
    scales: Pointer, static: Pointer, tokens: Value, addresses: Pointer, rounds: Pointer, rank: Value, patience: Value,
    RANKS: constexpr, SLOT: constexpr, WIDTH: constexpr, BLOCK: constexpr, SHARD: constexpr, SHARD_BLOCK: constexpr,
    EPS: constexpr, CENTERED: constexpr, SCALE: constexpr, LIMIT: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """One-shot if SHARD is 0. Otherwise two-shot: each rank sums SHARD of the columns, and sends those to all."""
    dtype: constexpr = x.dtype.element_ty
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gamma = tl.load(weight + column, inside, 0.0)
    buffers = load_buffers(addresses, rank, RANKS)
    if SHARD == 0:  # the others fetch the token: one program would take longer to write it to each of them
        slots = _slots(addresses, None, 0, dtype, RANKS, SLOT)
        own = slot(addresses, rank, rank, 0, dtype, RANKS, SLOT)
    await_inputs(PDL)
    turn = tl.load(rounds + tl.program_id(0))
    if SHARD == 0:  # each token is loaded a round early, so that no arithmetic on addresses comes before the first
        row = tl.load(x + tl.program_id(0) * WIDTH + column, inside)
    for token in tl.range(tl.program_id(0), tokens, tl.num_programs(0), disable_licm=SHARD == 0):
        turn = next_round(turn)
        before = 0.0 if residual is None else tl.load(residual + token * WIDTH + column, inside, 0.0)
        if SHARD == 0:
            cell = round_offset(turn, dtype, RANKS, SLOT) + column
            tl.store(own + cell, row, inside)
            meet(buffers, rank, turn, -1, patience, RANKS, SLOT)
            total = _sum(slots, -1, cell, inside)
            following = token + tl.num_programs(0)
            row = tl.load(x + following * WIDTH + column, column < tl.where(following < tokens, WIDTH, 0))
        else:
            part = tl.arange(0, SHARD_BLOCK)
            for peer in tl.static_range(RANKS):
                theirs = (part < SHARD) & (peer * SHARD + part < WIDTH)
                shard = tl.load(x + token * WIDTH + peer * SHARD + part, theirs)
                tl.store(slot(addresses, peer, rank, turn, dtype, RANKS, SLOT) + part, shard, theirs)
            slots = _slots(addresses, rank, turn, dtype, RANKS, SLOT)
            mine = (part < SHARD) & (rank * SHARD + part < WIDTH)
            shard = _sum(slots, meet(buffers, rank, turn, -1, patience, RANKS, SLOT), part, mine)
            turn = next_round(turn)
            for peer in tl.static_range(RANKS):  # the shards lie side by side in the first slot
                tl.store(slot(addresses, peer, 0, turn, dtype, RANKS, SLOT) + rank * SHARD + part, shard, mine)
            meet(buffers, rank, turn, -1, patience, RANKS, SLOT)
            total = tl.load(slot(addresses, rank, 0, turn, dtype, RANKS, SLOT) + column, inside, 0.0, cache_modifier=L2)
        finish_norm(
            total.to(tl.float32) * SCALE + before, gamma, token, tokens, normed, new_residual,
            quantized, scales, static, WIDTH, EPS, CENTERED, LIMIT, GROUP, POWER_OF_TWO,
        )  # fmt: skip
    tl.store(rounds + tl.program_id(0), turn)


def all_reduce(boxes: Mailboxes, x: Tensor, then: AddNorm, *, two_shot: bool) -> Normed:
    """Two-shot takes a second round, and moves 2 / ranks of the bytes."""
    tokens, width = x.shape
    shard = 16 * ceil_div(width, 16 * boxes.ranks) if two_shot else 0
    normed, arguments = then.prepare(x, tokens)
    options = {} if two_shot else loads_first()
    launch(
        _all_reduce, boxes.grid(tokens), x, tokens=tokens, SHARD=shard, SHARD_BLOCK=block_for(shard),
        **arguments, **boxes.arguments(x), **options,
    )  # fmt: skip
    return normed


@triton.jit(do_not_specialize=["live", "tokens", "rank", "patience"])
def _reduce_scatter(
    x: Pointer, live: Pointer, owners: Pointer, tokens: Value, addresses: Pointer, rounds: Pointer, rank: Value,
    patience: Value, RANKS: constexpr, SLOT: constexpr, WIDTH: constexpr, BLOCK: constexpr, TP: constexpr,
    PACKED: constexpr, PDL: constexpr, out: Pointer = None,
    residual: Pointer = None, weight: Pointer = None, normed: Pointer = None, new_residual: Pointer = None,
    quantized: Pointer = None, scales: Pointer = None, static: Pointer = None, EPS: constexpr = 0.0,
    CENTERED: constexpr = False, SCALE: constexpr = 1.0, LIMIT: constexpr = 0.0, GROUP: constexpr = 0,
    POWER_OF_TWO: constexpr = False,
) -> None:  # fmt: skip
    """Either `live` or `owners` says which rows travel. The sums go to `out`, or else into the norm."""
    dtype: constexpr = x.dtype.element_ty
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    if out is None:
        gamma = tl.load(weight + column, inside, 0.0)
    buffers = load_buffers(addresses, rank, RANKS)
    await_inputs(PDL)
    turn = tl.load(rounds + tl.program_id(0))
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        turn = next_round(turn)
        filled = 0 if owners is None else tl.load(owners + token)
        first = 0
        # All loads come first, or each would wait for the store before it.
        rows = ()
        for peer in tl.static_range(RANKS):
            if owners is None:
                count = live_tokens(live, peer, tokens, TP)
                filled |= (token < count).to(tl.int32) << peer
            row = tl.load(x + tl.cast(first + token, tl.int64) * WIDTH + column, only_if(inside, filled, peer))
            rows += (row,)  # type: ignore[assignment]
            first += count if PACKED else tokens
        for peer in tl.static_range(RANKS):
            theirs = slot(addresses, peer, rank, turn, dtype, RANKS, SLOT) + column
            tl.store(theirs, rows[peer], only_if(inside, filled, peer))
        before = 0.0 if residual is None else tl.load(residual + token * WIDTH + column, inside, 0.0)
        slots = _slots(addresses, rank, turn, dtype, RANKS, SLOT)
        total = _sum(slots, meet(buffers, rank, turn, filled, patience, RANKS, SLOT), column, inside)
        if out is None:
            finish_norm(
                total.to(tl.float32) * SCALE + before, gamma, token, tokens, normed, new_residual,
                quantized, scales, static, WIDTH, EPS, CENTERED, LIMIT, GROUP, POWER_OF_TWO,
            )  # fmt: skip
        else:
            tl.store(out + token * WIDTH + column, total, inside)
    tl.store(rounds + tl.program_id(0), turn)


def reduce_scatter(boxes: Mailboxes, x: Tensor, live: Tensor, out: Tensor, *, packed: bool = False) -> None:
    """The sums for this rank's tokens, and zeros for its padding. x is laid out as `all_gather` leaves it."""
    launch(
        _reduce_scatter, boxes.grid(len(out)), x, live, None, len(out), out=out,
        TP=boxes.ranks // len(live), PACKED=packed, **boxes.arguments(x),
    )  # fmt: skip


def reduce_scatter_norm(boxes: Mailboxes, x: Tensor, live: Tensor, then: AddNorm) -> Normed:
    tokens = len(x) // boxes.ranks
    normed, arguments = then.prepare(x, tokens)
    launch(
        _reduce_scatter, boxes.grid(tokens), x, live, None, tokens,
        TP=boxes.ranks // len(live), PACKED=False, **arguments, **boxes.arguments(x),
    )  # fmt: skip
    return normed


def combine(boxes: Mailboxes, x: Tensor, owners: Tensor) -> Tensor:
    """The way back from `dispatch`: only the rows that came are read and returned."""
    out = x.new_empty(len(owners), x.shape[1])
    launch(
        _reduce_scatter, boxes.grid(len(out)), x, None, owners, len(out), out=out, TP=1, PACKED=False,
        **boxes.arguments(x),
    )  # fmt: skip
    return out
