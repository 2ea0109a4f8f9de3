"""Per-request state as a whole: how far each row's state has come, and copies between slots.

A *run* is one row's tokens in a step. A recurrent state cannot be rewound, so it lags: it is *settled* up to a position
whose tokens are certain, and the later ones wait in a ring. A prompt chunk settles to its end. A decode run settles to
its start, since its drafts may be rejected and its sample skipped.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .backend import Pointer, Value, await_inputs, by_device, ceil_div, launch

BLOCK_TOKENS = 16
COPY_WORDS = 4096  # of one program
MOST_COPY_PROGRAMS = 512  # for one slot


class Run(NamedTuple):
    """A line of `Runs.table`."""

    row: int
    first: int  # of its tokens in the step
    size: int
    settles: int  # so many of them: none or all
    first_block: int = -1  # if it is cut into blocks
    unsettled: int = 0  # of the tokens before it; `begin_runs` fills this in


RUN_FIELDS = tl.constexpr(len(Run._fields))
ROW, FIRST, SIZE, SETTLES, FIRST_BLOCK, UNSETTLED = map(tl.constexpr, range(len(Run._fields)))


class Runs(NamedTuple):
    """Graphs pad both with zeros."""

    table: Tensor  # [runs, Run]
    blocks: Tensor  # [blocks, (first token, size)]: long prompt chunks in parts of BLOCK_TOKENS, for a chunked scan


def begin_runs_torch(table: Tensor, positions: Tensor, settled: Tensor) -> None:
    """Once a step: count each run's unsettled predecessors, and move `settled` [rows] to where the step leaves it."""
    [real] = table[:, ROW.value].nonzero(as_tuple=True)
    rows = table[real, ROW.value]
    starts = positions[table[real, FIRST.value]]
    table[real, UNSETTLED.value] = (starts - settled[rows]) * (starts > 0)
    settled[rows] = starts + table[real, SETTLES.value]


@triton.jit(do_not_specialize=["runs"])
def _begin_runs(
    table: Pointer, positions: Pointer, settled: Pointer, runs: Value,
    SETTLED_ROW: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    table += run * RUN_FIELDS
    await_inputs(PDL)
    row = tl.load(table + ROW, run < runs, 0)
    start = tl.load(positions + tl.load(table + FIRST, row > 0, 0))
    settled += row.to(tl.int64) * SETTLED_ROW
    unsettled = start - tl.load(settled, start > 0, 0)
    tl.debug_barrier()  # in place: every warp reads before any writes
    tl.store(table + UNSETTLED, unsettled, row > 0)
    tl.store(settled, start + tl.load(table + SETTLES, row > 0, 0), row > 0)


def begin_runs_triton(table: Tensor, positions: Tensor, settled: Tensor) -> None:
    launch(
        _begin_runs, (ceil_div(len(table), 128),), table, positions, settled, len(table),
        SETTLED_ROW=settled.stride(0), BLOCK=128,
    )  # fmt: skip


def copy_states_torch(slots: Tensor, copies: Tensor) -> None:
    """slots [slots, words], with `settled` as the first word. copies [copies, (target, source, limit)].

    A source that is settled past its limit is not copied. No target is a source.
    """
    for target, source, limit in copies.tolist():
        if slots[source, 0] <= limit:
            slots[target] = slots[source]


@triton.jit
def _copy_states(slots: Pointer, copies: Pointer, WORDS: constexpr, BLOCK: constexpr, PDL: constexpr) -> None:
    copies += tl.program_id(1) * 3
    await_inputs(PDL)
    target = slots + tl.load(copies).to(tl.int64) * WORDS
    source = slots + tl.load(copies + 1).to(tl.int64) * WORDS
    if tl.load(source) <= tl.load(copies + 2):
        for block in range(tl.program_id(0), tl.cdiv(WORDS, BLOCK), tl.num_programs(0)):
            word = block * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + word, tl.load(source + word, word < WORDS), word < WORDS)


def copy_states_triton(slots: Tensor, copies: Tensor) -> None:
    words = slots.shape[1]
    programs = min(ceil_div(words, COPY_WORDS), MOST_COPY_PROGRAMS)
    launch(_copy_states, (programs, len(copies)), slots, copies, WORDS=words, BLOCK=COPY_WORDS)


begin_runs = by_device(begin_runs_triton, begin_runs_torch)
copy_states = by_device(copy_states_triton, copy_states_torch)
