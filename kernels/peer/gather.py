"""Tokens on their way out: to all ranks, or to those that hold their experts. Padding does not travel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ..backend import Pointer, Value, await_inputs, block_for, launch
from .mailboxes import L2, PICK_BYTES, Mailboxes, live_tokens, load_buffers, meet, next_round, only_if, slot


@triton.jit(do_not_specialize=["live", "tokens", "rank", "patience"])
def _all_gather(
    x: Pointer, live: Pointer, out: Pointer, tokens: Value, addresses: Pointer, rounds: Pointer, rank: Value,
    patience: Value, RANKS: constexpr, SLOT: constexpr, WIDTH: constexpr, BLOCK: constexpr, TP: constexpr,
    PACKED: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    dtype: constexpr = x.dtype.element_ty
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    buffers = load_buffers(addresses, rank, RANKS)
    await_inputs(PDL)
    turn = tl.load(rounds + tl.program_id(0))
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        turn = next_round(turn)
        filled = tl.where(token < live_tokens(live, rank, tokens, TP), -1, 0)
        travels = only_if(inside, filled, 0)
        row = tl.load(x + token * WIDTH + column, travels)
        for peer in tl.static_range(RANKS):
            tl.store(slot(addresses, peer, rank, turn, dtype, RANKS, SLOT) + column, row, travels)
        senders = meet(buffers, rank, turn, filled, patience, RANKS, SLOT)
        # All loads come first, or each would wait for the store before it.
        rows = ()
        for peer in tl.static_range(RANKS):
            theirs = slot(addresses, rank, peer, turn, dtype, RANKS, SLOT) + column
            row = tl.load(theirs, only_if(inside, senders, peer), 0.0, cache_modifier=L2)
            rows += (row,)  # type: ignore[assignment]
        first = 0
        for peer in tl.static_range(RANKS):
            written = only_if(inside, senders, peer) if PACKED else inside
            tl.store(out + tl.cast(first + token, tl.int64) * WIDTH + column, rows[peer], written)
            first += live_tokens(live, peer, tokens, TP) if PACKED else tokens
    tl.store(rounds + tl.program_id(0), turn)


def all_gather(boxes: Mailboxes, x: Tensor, live: Tensor, out: Tensor, *, packed: bool = False) -> None:
    """`live` [replicas] counts each one's tokens. `out` gets each rank's len(x) rows, with zeros for the padding.

    If `packed`, it gets the live rows alone, and its other rows stay as they are.
    """
    launch(
        _all_gather, boxes.grid(len(x)), x, live, out, len(x),
        TP=boxes.ranks // len(live), PACKED=packed, **boxes.arguments(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "rank", "patience"])
def _dispatch(
    ids: Pointer, weights: Pointer, x: Pointer, scales: Pointer, held: Pointer, out_ids: Pointer, out_weights: Pointer,
    out: Pointer, out_scales: Pointer, owners: Pointer, tokens: Value, addresses: Pointer, rounds: Pointer, rank: Value,
    patience: Value, RANKS: constexpr, SLOT: constexpr, WIDTH: constexpr, BLOCK: constexpr, PICKS: constexpr,
    PICK_BLOCK: constexpr, GROUPS: constexpr, GROUP_BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A slot holds a token's ids, its weights, its values, and after 8-bit values their scales."""
    dtype: constexpr = x.dtype.element_ty
    first_weight: constexpr = PICK_BYTES // 4
    first_value: constexpr = 2 * PICK_BYTES * 8 // dtype.primitive_bitwidth
    first_scale: constexpr = (2 * PICK_BYTES + WIDTH + 3) // 4
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    pick = tl.arange(0, PICK_BLOCK)
    is_pick = pick < PICKS
    group = tl.arange(0, GROUP_BLOCK)
    is_group = group < GROUPS
    buffers = load_buffers(addresses, rank, RANKS)
    await_inputs(PDL)
    turn = tl.load(rounds + tl.program_id(0))
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        turn = next_round(turn)
        picked = tl.load(ids + token * PICKS + pick, is_pick, -1)
        weighted = tl.load(weights + token * PICKS + pick, is_pick)
        row = tl.load(x + token * WIDTH + column, inside)
        if scales is not None:
            scale = tl.load(scales + group * tokens + token, is_group)
        filled = 0
        for peer in tl.static_range(RANKS):
            is_theirs = (picked >= tl.load(held + 2 * peer)) & (picked < tl.load(held + 2 * peer + 1))
            filled |= tl.max(is_theirs.to(tl.int32)) << peer
            picks = only_if(is_pick, filled, peer)
            floats = slot(addresses, peer, rank, turn, tl.float32, RANKS, SLOT)
            tl.store(floats + pick, picked.to(tl.float32, bitcast=True), picks)
            tl.store(floats + first_weight + pick, weighted, picks)
            values = slot(addresses, peer, rank, turn, dtype, RANKS, SLOT) + first_value + column
            tl.store(values, row, only_if(inside, filled, peer))
            if scales is not None:
                tl.store(floats + first_scale + group, scale, only_if(is_group, filled, peer))
        senders = meet(buffers, rank, turn, filled, patience, RANKS, SLOT)
        tl.store(owners + token, senders)
        for peer in tl.static_range(RANKS):
            picks = only_if(is_pick, senders, peer)
            came = only_if(inside, senders, peer)
            at = (peer * tokens + token).to(tl.int64)
            floats = slot(addresses, rank, peer, turn, tl.float32, RANKS, SLOT)
            picked = tl.load(floats + pick, picks, cache_modifier=L2).to(tl.int32, bitcast=True)
            weighted = tl.load(floats + first_weight + pick, picks, 0.0, cache_modifier=L2)
            values = slot(addresses, rank, peer, turn, dtype, RANKS, SLOT) + first_value + column
            tl.store(out + at * WIDTH + column, tl.load(values, came, cache_modifier=L2), came)
            tl.store(out_ids + at * PICKS + pick, tl.where(picks, picked, -1), is_pick)
            tl.store(out_weights + at * PICKS + pick, weighted, is_pick)
            if scales is not None:
                scale = tl.load(floats + first_scale + group, only_if(is_group, senders, peer), 0.0, cache_modifier=L2)
                tl.store(out_scales + group * RANKS * tokens + at, scale, is_group)
    tl.store(rounds + tl.program_id(0), turn)


class RoutedTokens(NamedTuple):
    ids: Tensor  # [tokens, picks] of physical experts; negative for none
    weights: Tensor  # [tokens, picks]
    values: Tensor  # [tokens, width]
    scales: Tensor | None = None  # [groups, tokens], for 8-bit values


def dispatch(boxes: Mailboxes, own: RoutedTokens, held: Tensor) -> tuple[RoutedTokens, Tensor]:
    """Send each token to the ranks whose experts, `held` [ranks, (first, end)], it has picked.

    Rank r's token t arrives in row r * tokens + t. A row that stays empty has no picks, and its values are undefined.
    Also returns [tokens]: for each t, the set of ranks from which it came.
    """
    tokens, picks = own.ids.shape
    rows = boxes.ranks * tokens
    width = own.values.shape[1]
    groups = 0 if own.scales is None else len(own.scales)
    assert 4 * picks <= PICK_BYTES.value and (not groups or width + 3 + 4 * groups <= boxes.token_bytes)
    assert all(field is None or field.is_contiguous() for field in own)
    arrived = RoutedTokens(
        ids=own.ids.new_empty(rows, picks),
        weights=own.weights.new_empty(rows, picks),
        values=own.values.new_empty(rows, width),
        scales=None if own.scales is None else own.scales.new_empty(groups, rows),
    )
    owners = torch.empty(tokens, dtype=torch.int32, device=held.device)
    launch(
        _dispatch, boxes.grid(tokens), *own, held, *arrived, owners, tokens,
        PICKS=picks, PICK_BLOCK=block_for(picks), GROUPS=groups, GROUP_BLOCK=block_for(groups),
        **boxes.arguments(own.values),
    )  # fmt: skip
    return arrived, owners
