"""Unquantised weights, held in the model's type."""

from torch import Tensor

from ..schemes import Plain
from ..weights import Weights, span
from .shards import Stack, Stored, located, size_of


def expect(weights: Weights, stored: Stored, fmt: Plain) -> None:
    weights.expect(stored.name, stored.shape)


def build(weights: Weights, stack: Stack, fmt: Plain) -> Tensor:
    matrices = weights.empty(len(stack), *size_of(stack))
    weights.copies += [shard.copy(matrices[entry, span(rows)]) for entry, rows, shard in located(stack)]
    return matrices
