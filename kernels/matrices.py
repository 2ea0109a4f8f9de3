"""Stacks of weight matrices, plain or quantised: one matrix for a dense layer, or one for each expert."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from .act_quant import ActQuant


class Encoding(Enum):
    """How `QuantizedMatrix.values` holds the weights. Each has a decoder below and a GEMM in `launch_gemm`."""

    FP8 = "fp8"  # [stack, rows, columns] in e4m3
    INT8 = "int8"  # [stack, rows, columns]
    # AWQ's, with zero points: [stack, column groups, rows, column_group / 2] bytes, with a group's first half in the
    # low four bits.
    UINT4 = "uint4"


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedMatrix:
    """A stack of [rows, columns] matrices.

    Element (n, k) is (value - zero) * scales[n // row_group, k // column_group].
    """

    encoding: Encoding
    values: Tensor
    scales: Tensor  # [stack, row groups, column groups]
    zeros: Tensor | None = None  # uint8, laid out like the scales
    rows: int
    columns: int
    row_group: int
    column_group: int
    act_quant: ActQuant | None  # of the input; None leaves it in 16 bits

    def dequantize(self, index: int = 0) -> Tensor:
        """One matrix of the stack, in fp32."""
        return _DECODERS[self.encoding](self, index) * _per_element(self, self.scales[index])

    def tensors(self) -> list[Tensor]:
        """All that it holds, each with the stack as its first axis."""
        static = self.act_quant.static if self.act_quant else None
        return [tensor for tensor in (self.values, self.scales, self.zeros, static) if tensor is not None]


Matrices = Tensor | QuantizedMatrix


def tensors_of(matrices: Matrices) -> list[Tensor]:
    return [matrices] if isinstance(matrices, Tensor) else matrices.tensors()


def _per_element(matrix: QuantizedMatrix, per_group: Tensor) -> Tensor:
    """[rows, columns] in fp32, from [row groups, column groups]."""
    per_row = per_group.float().repeat_interleave(matrix.row_group, 0)[: matrix.rows]
    return per_row.repeat_interleave(matrix.column_group, 1)[:, : matrix.columns]


def _decode_eight_bits(matrix: QuantizedMatrix, index: int) -> Tensor:
    return matrix.values[index].float()


def _decode_uint4(matrix: QuantizedMatrix, index: int) -> Tensor:
    assert matrix.zeros is not None
    packed = matrix.values[index]
    values = torch.cat([packed & 15, packed >> 4], dim=-1).transpose(0, 1).flatten(1)
    return values.float() - _per_element(matrix, matrix.zeros[index])


# Each gives one matrix of the stack in fp32, before its scales.
_DECODERS: dict[Encoding, Callable[[QuantizedMatrix, int], Tensor]] = {
    Encoding.FP8: _decode_eight_bits,
    Encoding.INT8: _decode_eight_bits,
    Encoding.UINT4: _decode_uint4,
}
