"""From shards of stored matrices, in any format, to the stack that the kernels take.

A format's scales each cover a block of rows and columns. A shard that starts inside a block gets the
same scales on a finer grid, so any split works and no weight is ever quantised twice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from latentserve.kernels.matrices import Matrices

from ..schemes import Awq, EightBit, Format, FourBit, Plain
from ..weights import Weights
from . import awq, eight_bit, four_bit, plain
from .shards import Shard, Stack, Stored, located

__all__ = ["Shard", "Stored", "build_stack", "expect_matrix"]


class Loader(NamedTuple):
    expect: Callable[[Weights, Stored, Any], None]  # notes the tensors that the checkpoint must hold for a matrix
    build: Callable[[Weights, Stack, Any], Matrices]  # allocates a stack, and notes the copies that fill it


LOADERS: dict[type[Format], Loader] = {
    Plain: Loader(plain.expect, plain.build),
    EightBit: Loader(eight_bit.expect, eight_bit.build),
    FourBit: Loader(four_bit.expect, four_bit.build),
    Awq: Loader(awq.expect, awq.build),
}


def expect_matrix(weights: Weights, stored: Stored, fmt: Format) -> None:
    LOADERS[type(fmt)].expect(weights, stored, fmt)


def build_stack(weights: Weights, stack: Stack, fmt: Format) -> Matrices:
    """[len(stack), rows, columns]: each entry's shards one below the other. All entries have one shape."""
    for _, _, shard in located(stack):
        expect_matrix(weights, shard.stored, fmt)
    return LOADERS[type(fmt)].build(weights, stack, fmt)
