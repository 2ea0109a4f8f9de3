"""Values of a row's latest tokens, such as a window's keys or a convolution's inputs.

A row's tokens lie side by side in a step, so a token finds its nearest predecessors there. Earlier ones are in the
row's *ring*, at position % size. The ring is written after it is read. A rejected draft's place is written again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language.target_info import is_hip

from .backend import Pointer, Value, await_inputs, by_device, ceil_div, launch, start_next
from .rows import StepTokens

BLOCK = tl.constexpr(2048)  # columns that one program remembers


class History(NamedTuple):
    values: Tensor  # [tokens, width]
    ring: Tensor  # [rows, size, width], of the same type
    tokens: StepTokens

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda

    @property
    def blocks(self) -> int:
        return ceil_div(self.values.shape[1], BLOCK.value)

    @property
    def layout(self) -> tuple[int, ...]:
        """A kernel's HISTORY: the strides of the values, the rings and their places; a ring's size; the width."""
        return self.values.stride(0), *self.ring.stride()[:2], self.ring.shape[1], self.values.shape[1]

    def columns(self, part: slice) -> "History":
        return History(self.values[:, part], self.ring[..., part], self.tokens)

    def arguments(self) -> dict[str, Any]:
        """What a kernel takes, for `look_back`."""
        return {
            "values": self.values,
            "ring": self.ring,
            "rows": self.tokens.rows,
            "positions": self.tokens.positions,
            "HISTORY": self.layout,
        }


def look_back_torch(history: History, token: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each `token` and its predecessors, newest first: (fp32 [len(token), count, width], which of them exist).

    Those that do not exist are zeros.
    """
    values, ring, tokens = history
    back = torch.arange(count, device=token.device)
    row = tokens.rows[token, None]
    position = tokens.positions[token, None] - back
    earlier = (token[:, None] - back).clamp(min=0)
    in_step = (back <= token[:, None]) & (tokens.rows[earlier] == row)
    found = torch.where(in_step[..., None], values[earlier], ring[row, position % ring.shape[1]])
    exists = (position >= 0) & (row > 0)
    return torch.where(exists[..., None], found.float(), 0), exists


@triton.jit
def ring_place(ring: Pointer, row: Value, position: Value, HISTORY: constexpr) -> Pointer:
    return ring + row.to(tl.int64) * HISTORY[1] + tl.maximum(position, 0) % HISTORY[3] * HISTORY[2]


@triton.jit
def either(condition: Value, first: Pointer, second: Pointer) -> Pointer:
    """`tl.where` for pointers into two tensors, which Triton 3.6 cannot compile for AMD."""
    if is_hip():
        return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    else:
        return tl.where(condition, first, second)


@triton.jit
def look_back(
    values: Pointer, ring: Pointer, rows: Pointer, token: Value, row: Value, position: Value, back: Value,
    HISTORY: constexpr,
) -> Pointer:  # fmt: skip
    """Where the value `back` tokens before this one starts. It exists if back <= position."""
    in_step = tl.load(rows + token - back, back <= token, -1) == row
    own = values + (token - back).to(tl.int64) * HISTORY[0]
    return either(in_step, own, ring_place(ring, row, position - back, HISTORY))


def remember_torch(history: History) -> None:
    """Write each row's last tokens of the step to its ring."""
    values, ring, tokens = history
    size = ring.shape[1]
    kept = tokens.rows > 0
    kept[:-size] &= tokens.rows[:-size] != tokens.rows[size:]
    ring[tokens.rows[kept], tokens.positions[kept] % size] = values[kept]


@triton.jit
def remember_block(
    block: Value, values: Pointer, ring: Pointer, rows: Pointer, positions: Pointer, HISTORY: constexpr, PDL: constexpr
) -> None:  # fmt: skip
    """All of a program's work, in a grid whose first axis is the tokens."""
    token = tl.program_id(0)
    width: constexpr = HISTORY[4]
    column = block * BLOCK + tl.arange(0, BLOCK if width > BLOCK else triton.next_power_of_2(width))
    row = tl.load(rows + token)
    successor = token + HISTORY[3]  # it has the same place
    is_kept = (row > 0) & (tl.load(rows + successor, successor < tl.num_programs(0), -1) != row)
    place = ring_place(ring, row, tl.load(positions + token), HISTORY)
    start_next(PDL)
    await_inputs(PDL)
    if is_kept:
        value = tl.load(values + token.to(tl.int64) * HISTORY[0] + column, column < width)
        tl.store(place + column, value, column < width)


@triton.jit
def _remember(
    values: Pointer, ring: Pointer, rows: Pointer, positions: Pointer, HISTORY: constexpr, PDL: constexpr
) -> None:  # fmt: skip
    remember_block(tl.program_id(1), values, ring, rows, positions, HISTORY, PDL)


def remember_triton(history: History) -> None:
    launch(_remember, (len(history.values), history.blocks), **history.arguments())


remember = by_device(remember_triton, remember_torch)
