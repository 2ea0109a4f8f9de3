"""Slices of stored matrices, and where they lie in a stack."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.backend import ceil_div

from ..weights import Copy, Index, span

BAND_ELEMENTS = 1 << 24
BAND_UNIT = 128  # rows; every block size divides it


class Stored(NamedTuple):
    """A matrix in the checkpoint: tensor[within], by the name and shape that it has unquantised."""

    name: str
    shape: tuple[int, ...]
    within: tuple[int, ...] = ()
    offset: int = 0  # where an MLP's part starts, along the MLP's width
    transposed: bool = False  # stored as [inputs, outputs]

    def sibling(self, suffix: str) -> str:
        return f"{self.name.removesuffix('.weight')}.{suffix}"


class Piece(NamedTuple):
    stored: Stored
    rows: range
    columns: range

    def copy(self, target: Tensor, convert: Callable[[Tensor], Tensor] | None = None) -> Copy:
        name, _, within, _, transposed = self.stored
        if not transposed:
            return Copy(name, (*within, span(self.rows), span(self.columns)), target, convert)
        index: Index = (*within, span(self.columns), span(self.rows))
        return Copy(name, index, target, lambda x: convert(x.T) if convert else x.T)


Stack = list[list[Piece]]  # for each entry, its pieces from top to bottom
Placement = tuple[int, range, Piece]  # (entry, rows in it, piece)


def size_of(stack: Stack) -> tuple[int, int]:
    return sum(len(piece.rows) for piece in stack[0]), len(stack[0][0].columns)


def placed(stack: Stack) -> Iterator[Placement]:
    for entry, pieces in enumerate(stack):
        first = 0
        for piece in pieces:
            yield entry, range(first, first := first + len(piece.rows)), piece


def placed_in_bands(stack: Stack) -> Iterator[Placement]:
    """With large pieces cut into bands of rows, so that converting one takes little memory."""
    for entry, rows, piece in placed(stack):
        height = max(1, BAND_ELEMENTS // len(piece.columns) // BAND_UNIT) * BAND_UNIT
        for first in range(0, len(rows), height):
            band = slice(first, first + height)
            yield entry, rows[band], piece._replace(rows=piece.rows[band])


def covering(indices: range, size: int) -> range:
    """The groups of `size` that `indices` touch."""
    return range(indices.start // size, ceil_div(indices.stop, size))


def within_covering(indices: range, size: int) -> range:
    """`indices`, counted from the start of the first group that they touch."""
    return range(indices.start % size, indices.start % size + len(indices))


def cells(indices: range, fine: int, coarse: int) -> list[int]:
    """For each group of `fine` indices, the stored group of `coarse` that it lies in."""
    return [index // coarse for index in indices[::fine]]
