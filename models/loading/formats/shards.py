"""Shards of stored matrices, and where they lie in a stack."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.backend import ceil_div

from ..weights import Copy, Index, Weights, span

BAND_ELEMENTS = 1 << 22
BAND_UNIT = 128  # rows; every block size divides it


class Stored(NamedTuple):
    """A matrix in the checkpoint: tensor[within], by the name and shape that it has unquantised."""

    name: str
    shape: tuple[int, ...]
    within: tuple[int, ...] = ()
    offset: int = 0  # where an MLP's part starts, along the MLP's width
    transposed: bool = False  # stored as [inputs, outputs]

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def sibling(self, suffix: str) -> str:
        return f"{self.module}.{suffix}"

    def lone_shape(self, weights: Weights) -> tuple[int, int]:
        """(outputs, inputs), for a format that holds one matrix in a tensor."""
        if len(self.shape) != 2 or self.transposed or not self.name.endswith(".weight"):
            where = weights.quantization.locate(self.name)
            raise EngineError(f"{where} holds several experts, and such a tensor is only supported unquantised")
        return self.shape[0], self.shape[1]


class Shard(NamedTuple):
    stored: Stored
    rows: range
    columns: range

    def copy(self, target: Tensor, convert: Callable[[Tensor], Tensor] | None = None) -> Copy:
        name, _, within, _, transposed = self.stored
        if not transposed:
            return Copy(name, (*within, span(self.rows), span(self.columns)), target, convert)
        index: Index = (*within, span(self.columns), span(self.rows))
        return Copy(name, index, target, lambda x: convert(x.T) if convert else x.T)


Stack = list[list[Shard]]  # for each entry, its shards from top to bottom
Located = tuple[int, range, Shard]  # (entry, rows in it, shard)


def size_of(stack: Stack) -> tuple[int, int]:
    return sum(len(shard.rows) for shard in stack[0]), len(stack[0][0].columns)


def located(stack: Stack) -> Iterator[Located]:
    for entry, shards in enumerate(stack):
        first = 0
        for shard in shards:
            yield entry, range(first, first := first + len(shard.rows)), shard


def located_in_bands(stack: Stack) -> Iterator[Located]:
    """With large shards cut into bands of rows, so that converting one takes little memory."""
    for entry, rows, shard in located(stack):
        height = max(1, BAND_ELEMENTS // len(shard.columns) // BAND_UNIT) * BAND_UNIT
        for first in range(0, len(rows), height):
            band = slice(first, first + height)
            yield entry, rows[band], shard._replace(rows=shard.rows[band])


def covering(indices: range, size: int) -> range:
    """The groups of `size` that `indices` touch."""
    return range(indices.start // size, ceil_div(indices.stop, size))


def within_covering(indices: range, size: int) -> range:
    """`indices`, counted from the start of the first group that they touch."""
    return range(indices.start % size, indices.start % size + len(indices))


def cells(indices: range, fine: int, coarse: int) -> slice | list[int]:
    """For each group of `fine` indices, the stored group of `coarse` that it lies in."""
    if fine == coarse:
        return slice(indices.start // coarse, indices.start // coarse + len(indices[::fine]))
    return [index // coarse for index in indices[::fine]]
