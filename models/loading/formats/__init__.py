"""From slices of stored matrices, in any format, to the stack that the kernels take.

A format's scales each cover a block of rows and columns. A slice that starts inside a block gets the
same scales on a finer grid, so any split works and no weight is ever quantised twice.
"""

from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.quantized import QuantizedMatrix

from ..schemes import Awq, EightBit, Format
from ..weights import Weights, span
from . import awq, eight_bit
from .pieces import Piece, Stack, Stored, placed, size_of

__all__ = ["Piece", "Stored", "build_stack", "expect_matrix", "input_block"]


def input_block(found: Format) -> int:
    """The input columns that a rank should get together; 0 if any split is as good."""
    if isinstance(found, Awq):
        return found.group
    return found.block[1] if found and (found.scaled_by == "block" or found.activations == "group") else 0


def expect_matrix(weights: Weights, stored: Stored, found: Format) -> None:
    """Note the tensors that the checkpoint must hold for this matrix."""
    if found is None or (isinstance(found, EightBit) and found.at_load):
        weights.expect(stored.name, stored.shape)
    elif len(stored.shape) != 2 or stored.transposed or not stored.name.endswith(".weight"):
        where = weights.quantization.locate(stored.name)
        raise EngineError(f"{where} holds several experts, and such a tensor is only supported unquantised")
    elif isinstance(found, Awq):
        awq.expect(weights, stored, found)
    else:
        eight_bit.expect(weights, stored, found)


def build_stack(weights: Weights, stack: Stack, found: Format) -> Tensor | QuantizedMatrix:
    """[len(stack), rows, columns]: each entry's pieces one below the other. All entries have one shape."""
    for _, _, piece in placed(stack):
        expect_matrix(weights, piece.stored, found)
    if isinstance(found, Awq):
        return awq.build(weights, stack, found)
    if isinstance(found, EightBit):
        return eight_bit.build(weights, stack, found)
    matrices = weights.empty(len(stack), *size_of(stack))
    weights.copies += [piece.copy(matrices[entry, span(rows)]) for entry, rows, piece in placed(stack)]
    return matrices
