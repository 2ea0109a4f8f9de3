"""KDA's recurrence. With a head's state S [value, key] and a token's terms:

    S = S * exp(log decay);   S += beta * outer(v - S k, k);   output = S q

The recurrent kernel takes one token at a time. Long prompt chunks take the chunked form: all their blocks are solved at
once, each as if it began with no state, and then a scan carries the state from block to block with four GEMMs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language.target_info import is_hip

from .backend import Pointer, await_inputs, block_for, by_device, ceil_div, launch, prefetch
from .history import History, either, ring_place
from .kda_terms import TAIL
from .states import FIRST, FIRST_BLOCK, ROW, RUN_FIELDS, SETTLES, SIZE, UNSETTLED, Run, Runs

RECURRENT_VALUES = 4  # of one program. It is one warp, so all its loads share a layout and go together
SCAN_VALUES = 32


def delta_rule_torch(terms: History, states: Tensor, runs: Runs, exact: bool) -> Tensor:
    """The outputs [tokens, heads, width] in fp32, undefined for padding. `states` [rows, heads, width, width] settle.

    The terms of the runs' blocks are used up. Unless it is `exact`, the scan multiplies in TF32.
    """
    _, heads, width, _ = states.shape
    values, ring, tokens = terms
    out = values.new_empty(len(values), heads, width)
    for run in map(Run._make, runs.table.tolist()):
        if not run.row:
            continue
        start = int(tokens.positions[run.first])
        state = states[run.row].clone() if start else torch.zeros_like(states[0])
        unsettled = min(max(run.unsettled, 0), ring.shape[1])  # made-up steps may give any count
        for index in range(-unsettled, run.size):
            if index == run.settles:
                states[run.row] = state
            token = ring[run.row, (start + index) % ring.shape[1]] if index < 0 else values[run.first + index]
            q, k, v, log_decay, tail = token.view(heads, -1).split([width] * 4 + [TAIL.value], dim=1)
            state = state * log_decay.exp()[:, None]
            state += (tail[:, :1] * (v - (state * k[:, None]).sum(2)))[..., None] * k[:, None]
            if index >= 0:
                out[run.first + index] = (state * q[:, None]).sum(2)
        if run.settles:
            states[run.row] = state
    return out


@triton.jit
def _recur(
    table: Pointer, states: Pointer, out: Pointer, values: Pointer, ring: Pointer, rows: Pointer, positions: Pointer,
    HISTORY: constexpr, STATE_ROW: constexpr, HEADS: constexpr, WIDTH: constexpr, BLOCK_V: constexpr,
    BLOCK_K: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One loop takes the unsettled tokens and the run's own, so a token has the same bits as either.

    A run in blocks is only brought to its start.
    """
    table += tl.program_id(0) * RUN_FIELDS
    head = tl.program_id(1)
    value = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    key = tl.arange(0, BLOCK_K)
    row = tl.load(table + ROW)
    first = tl.load(table + FIRST)
    is_own = tl.load(table + FIRST_BLOCK) < 0
    size = tl.load(table + SIZE, is_own, 0)
    settles = tl.load(table + SETTLES, is_own, 0)
    start = tl.load(positions + first, row > 0, 0)
    states += row.to(tl.int64) * STATE_ROW + head * WIDTH * WIDTH
    part = tl.arange(0, 32)
    prefetch(states + (tl.program_id(2) * 32 + part) * (BLOCK_V * WIDTH) // 32, PDL)
    prefetch(ring_place(ring, row, start - 1, HISTORY) + (head * 32 + part) * (4 * WIDTH + TAIL) // 32, PDL)
    await_inputs(PDL)
    if row == 0:
        return
    unsettled = tl.minimum(tl.maximum(tl.load(table + UNSETTLED), 0), HISTORY[3])
    inside = (value < WIDTH)[:, None] & (key < WIDTH)[None, :]
    states += value[:, None] * WIDTH + key[None, :]
    state = tl.load(states, inside & (key < tl.where(start > 0, WIDTH, 0))[None, :], 0.0)
    for done in range(unsettled + size):
        index = done - unsettled
        if index == settles:
            tl.store(states, state, inside)
        token = (first + index).to(tl.int64)
        terms = either(index < 0, ring_place(ring, row, start + index, HISTORY), values + token * HISTORY[0])
        terms += head * (4 * WIDTH + TAIL)
        q = tl.load(terms + key, key < WIDTH, 0.0)[None, :]
        k = tl.load(terms + WIDTH + key, key < WIDTH, 0.0)[None, :]
        v = tl.load(terms + 2 * WIDTH + value, value < WIDTH, 0.0)
        state *= tl.exp(tl.load(terms + 3 * WIDTH + key, key < WIDTH, 0.0))[None, :]
        state += (tl.load(terms + 4 * WIDTH) * (v - tl.sum(state * k, 1)))[:, None] * k
        tl.store(
            out + (token * HEADS + head) * WIDTH + value, tl.sum(state * q, 1), value < tl.where(index < 0, 0, WIDTH)
        )
    if settles == size:
        tl.store(states, state, inside)


@triton.jit
def _solve_blocks(
    terms: Pointer, blocks: Pointer, decays: Pointer,
    HEADS: constexpr, WIDTH: constexpr, PRECISION: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """In place. With the state S at the block's start, its tokens' corrections are u - w S^T, which are the new v and
    log decay. q decays from the block's start, and k to its end. The tail gets each q's products with the keys.
    """
    block = tl.program_id(0)
    head = tl.program_id(1)
    await_inputs(PDL)
    size = tl.load(blocks + 2 * block + 1)
    if size == 0:
        return
    member = tl.arange(0, TAIL)[:, None]
    other = tl.arange(0, TAIL)[None, :]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (member < size) & (column < WIDTH)
    terms += ((tl.load(blocks + 2 * block) + member).to(tl.int64) * HEADS + head) * (4 * WIDTH + TAIL)
    q = tl.load(terms + column, inside, 0.0)
    k = tl.load(terms + WIDTH + column, inside, 0.0)
    v = tl.load(terms + 2 * WIDTH + column, inside, 0.0)
    log_decay = tl.load(terms + 3 * WIDTH + column, inside, 0.0)
    beta = tl.load(terms + 4 * WIDTH, member < size, 0.0)
    if is_hip():  # or Triton 3.6 fails to transpose this one column for the dots
        beta = tl.sum(beta, 1, keep_dims=True)
    so_far = tl.cumsum(log_decay, 0)
    scores = tl.zeros([TAIL, TAIL], tl.float32)
    inverse = (member == other).to(tl.float32)  # of I + beta * (k . earlier keys), by forward substitution
    for index in range(size):
        # Decays are taken pair by pair: as a quotient of two products, a steep one would overflow.
        since = so_far - tl.sum(tl.where(member == index, so_far, 0.0), 0, keep_dims=True)
        decayed = tl.sum(tl.where(member == index, k, 0.0), 0, keep_dims=True) * tl.exp(tl.minimum(since, 0.0))
        scores = tl.where((other == index) & (member >= index), tl.sum(q * decayed, 1, keep_dims=True), scores)
        overlap = tl.where(member > index, beta * tl.sum(k * decayed, 1, keep_dims=True), 0.0)
        inverse -= overlap * tl.sum(tl.where(member == index, inverse, 0.0), 0, keep_dims=True)
    whole = tl.sum(tl.where(member == TAIL - 1, so_far, 0.0), 0, keep_dims=True)
    u = tl.dot(inverse, beta * v, input_precision=PRECISION)
    w = tl.dot(inverse, beta * k * tl.exp(so_far), input_precision=PRECISION)
    tl.debug_barrier()  # in place: every warp reads before any writes
    tl.store(terms + column, q * tl.exp(so_far), inside)
    tl.store(terms + WIDTH + column, k * tl.exp(whole - so_far), inside)
    tl.store(terms + 2 * WIDTH + column, u, inside)
    tl.store(terms + 3 * WIDTH + column, w, inside)
    tl.store(terms + 4 * WIDTH + other, scores, member < size)
    tl.store(decays + (block * HEADS + head) * WIDTH + column, tl.exp(whole), column < WIDTH)


@triton.jit
def _scan_blocks(
    terms: Pointer, decays: Pointer, table: Pointer, states: Pointer, out: Pointer,
    STATE_ROW: constexpr, HEADS: constexpr, WIDTH: constexpr, PRECISION: constexpr, BLOCK_V: constexpr,
    BLOCK_K: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """It holds the state as [key, value]."""
    table += tl.program_id(0) * RUN_FIELDS
    head = tl.program_id(1)
    value = (tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V))[None, :]
    key = tl.arange(0, BLOCK_K)
    member = tl.arange(0, TAIL)[:, None]
    await_inputs(PDL)
    row = tl.load(table + ROW)
    first_block = tl.load(table + FIRST_BLOCK)
    if (row == 0) | (first_block < 0):
        return
    first = tl.load(table + FIRST)
    size = tl.load(table + SIZE)
    inside = (key < WIDTH)[:, None] & (value < WIDTH)
    states += row.to(tl.int64) * STATE_ROW + (head * WIDTH + value) * WIDTH + key[:, None]
    state = tl.load(states, inside, 0.0)
    for block in range(tl.cdiv(size, TAIL)):
        live = block * TAIL + member < size
        cell = (first + block * TAIL + member).to(tl.int64) * HEADS + head
        own = terms + cell * (4 * WIDTH + TAIL)
        keyed = live & (key < WIDTH)[None, :]
        w = tl.load(own + 3 * WIDTH + key[None, :], keyed, 0.0)
        corrections = tl.load(own + 2 * WIDTH + value, live & (value < WIDTH), 0.0)
        corrections -= tl.dot(w, state, input_precision=PRECISION)
        result = tl.dot(tl.load(own + key[None, :], keyed, 0.0), state, input_precision=PRECISION)
        scores = tl.load(own + 4 * WIDTH + tl.arange(0, TAIL)[None, :], live, 0.0)
        result = tl.dot(scores, corrections, result, input_precision=PRECISION)
        tl.store(out + cell * WIDTH + value, result, live & (value < WIDTH))
        state *= tl.load(decays + ((first_block + block) * HEADS + head) * WIDTH + key, key < WIDTH, 0.0)[:, None]
        k = tl.load(own + WIDTH + key[None, :], keyed, 0.0)
        state = tl.dot(tl.trans(k), corrections, state, input_precision=PRECISION)
    tl.store(states, state, inside)


def delta_rule_triton(terms: History, states: Tensor, runs: Runs, exact: bool) -> Tensor:
    _, heads, width, _ = states.shape
    table, blocks = runs
    out = terms.values.new_empty(len(terms.values), heads, width)
    sizes = {"HEADS": heads, "WIDTH": width}
    launch(
        _recur, (len(table), heads, ceil_div(width, RECURRENT_VALUES)), table, states, out, **terms.arguments(),
        STATE_ROW=states.stride(0), BLOCK_V=RECURRENT_VALUES, BLOCK_K=block_for(width), **sizes, num_warps=1,
        num_stages=1,
    )  # fmt: skip
    if not len(blocks):
        return out
    decays = out.new_empty(len(blocks), heads, width)
    precision = "ieee" if exact or torch.version.hip else "tf32"
    launch(
        _solve_blocks, (len(blocks), heads), terms.values, blocks, decays,
        PRECISION=precision, BLOCK=block_for(width), **sizes,
    )  # fmt: skip
    launch(
        _scan_blocks, (len(table), heads, ceil_div(width, SCAN_VALUES)), terms.values, decays, table, states, out,
        STATE_ROW=states.stride(0), PRECISION=precision, BLOCK_V=SCAN_VALUES, BLOCK_K=block_for(width), **sizes,
        num_stages=2,
    )  # fmt: skip
    return out


delta_rule = by_device(delta_rule_triton, delta_rule_torch)
