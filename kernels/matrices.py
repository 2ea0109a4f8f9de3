"""Stacks of weight matrices, plain or quantised: one matrix for a dense layer, or one for each expert."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .act_quant import ActQuant


class Encoding(Enum):
    """How `QuantizedMatrix.values` holds the weights. Each has a decoder below, and a GEMM."""

    FP8 = "fp8"  # [stack, rows, columns] in e4m3
    INT8 = "int8"  # [stack, rows, columns]
    # These three are [stack, rows, columns / 8] words from `pack_four_bits`, with scales in their stored type.
    INT4 = "int4"  # a nibble less its zero point, which is 8 but in AWQ
    MXFP4 = "mxfp4"  # e2m1; a scale is the byte of an e8m0 number
    NVFP4 = "nvfp4"  # e2m1; a scale is the byte of an e4m3 number


FOUR_BITS = (Encoding.INT4, Encoding.MXFP4, Encoding.NVFP4)  # those of `four_bit_gemm.py`
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by a nibble's low three bits; the fourth is the sign
# Where a word has the four bits of each place's e2m1 value. Those of its second half are 16 further on, cyclically.
# So few shifts take them to the bits 6, 7, 8 and 15 of a bf16: decoding is bound by its instructions.
E2M1_BITS = (6, 7, 8, 15, 0, 1, 2, 9, 10, 11, 12, 19, 4, 5, 14, 13)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedMatrix:
    """A stack of [rows, columns] matrices.

    Element (n, k) is (value - zero) * scales[n // row_group, k // column_group], times any matrix scale.
    """

    encoding: Encoding
    values: Tensor
    scales: Tensor  # [stack, row groups, column groups]
    zeros: Tensor | None = None  # uint8, laid out like the scales
    matrix_scales: Tensor | None = None  # fp32 [stack, parts]: each covers an equal part of the rows
    rows: int
    columns: int
    row_group: int
    column_group: int
    act_quant: ActQuant | None  # of the input; None leaves it in 16 bits

    def dequantize(self, index: int = 0) -> Tensor:
        """One matrix of the stack, in fp32."""
        scales = self.scales[index]
        if self.encoding is Encoding.MXFP4:
            scales = (scales.int() << 23).view(torch.float32)
        elif self.encoding is Encoding.NVFP4:
            scales = scales.view(torch.float8_e4m3fn)
        matrix = _DECODERS[self.encoding](self, index) * _per_element(self, scales)
        if self.matrix_scales is not None:
            parts = self.matrix_scales[index]
            matrix.view(len(parts), -1).mul_(parts[:, None])
        return matrix

    def tensors(self) -> list[Tensor]:
        """All that it holds, each with the stack as its first axis."""
        static = self.act_quant.static if self.act_quant else None
        held = self.values, self.scales, self.zeros, self.matrix_scales, static
        return [tensor for tensor in held if tensor is not None]


Matrices = Tensor | QuantizedMatrix


def tensors_of(matrices: Matrices) -> list[Tensor]:
    return [matrices] if isinstance(matrices, Tensor) else matrices.tensors()


def is_four_bits(matrix: Matrices) -> TypeGuard[QuantizedMatrix]:
    return not isinstance(matrix, Tensor) and matrix.encoding in FOUR_BITS


def is_block_fp8(matrix: Matrices) -> bool:
    """DeepSeek's format: e4m3 in blocks of 128 x 128, for activations in e4m3 with groups of 128."""
    if isinstance(matrix, Tensor) or matrix.encoding is not Encoding.FP8 or not (act_quant := matrix.act_quant):
        return False
    groups = matrix.row_group, matrix.column_group, act_quant.group
    return act_quant.dtype == torch.float8_e4m3fn and act_quant.static is None and groups == (128, 128, 128)


def _per_element(matrix: QuantizedMatrix, per_group: Tensor) -> Tensor:
    """[rows, columns] in fp32, from [row groups, column groups]."""
    per_row = per_group.float().repeat_interleave(matrix.row_group, 0)[: matrix.rows]
    return per_row.repeat_interleave(matrix.column_group, 1)[:, : matrix.columns]


def _decode_eight_bits(matrix: QuantizedMatrix, index: int) -> Tensor:
    return matrix.values[index].float()


@functools.cache
def _e2m1_moves(back: bool, device: torch.device) -> Tensor:
    """[4, 256]: what each byte of a word of nibbles sets in the word of `E2M1_BITS`, or the other way."""
    targets = np.array([(bit + half) % 32 for half in (0, 16) for bit in E2M1_BITS])
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    moves = (bits << (targets.argsort() if back else targets).reshape(4, 1, 8)).sum(2)
    return torch.from_numpy(moves.astype(np.int32)).to(device)  # a blocking copy, so any stream may read it


def _move_e2m1_bits(words: Tensor, *, back: bool = False) -> Tensor:
    stored = words.view(torch.uint8).unflatten(1, (-1, 4))
    place = torch.arange(4, dtype=torch.int32, device=words.device)
    return _e2m1_moves(back, words.device)[place, stored.int()].sum(2, dtype=torch.int32)


def pack_four_bits(nibbles: Tensor, encoding: Encoding) -> Tensor:
    """Words [rows, columns / 8] from bytes [rows, columns] under 16, padded to whole runs of 32 columns.

    Of a run, the MMA wants columns 8 * place + 2 * thread + half from each of four threads. So a thread's word has
    them at bit 16 * half + 4 * place, or in e2m1 at `E2M1_BITS`.
    """
    runs = F.pad(nibbles, (0, -nibbles.shape[1] % 32)).view(len(nibbles), -1, 2, 2, 4, 2)
    low, high = runs.permute(0, 1, 4, 5, 2, 3).unbind(-1)
    words = (low | high << 4).reshape(len(nibbles), -1).view(torch.int32)
    return words if encoding is Encoding.INT4 else _move_e2m1_bits(words)


def _nibbles(matrix: QuantizedMatrix, index: int) -> Tensor:
    words = matrix.values[index]
    packed = (words if matrix.encoding is Encoding.INT4 else _move_e2m1_bits(words, back=True)).view(torch.uint8)
    runs = torch.stack([packed & 15, packed >> 4], dim=-1).view(matrix.rows, -1, 4, 2, 4)
    return runs.permute(0, 1, 4, 2, 3).flatten(1)[:, : matrix.columns]


def _decode_int4(matrix: QuantizedMatrix, index: int) -> Tensor:
    return _nibbles(matrix, index).float() - (8 if matrix.zeros is None else _per_element(matrix, matrix.zeros[index]))


def _decode_e2m1(matrix: QuantizedMatrix, index: int) -> Tensor:
    sizes = torch.tensor(E2M1, device=matrix.values.device)
    return torch.cat([sizes, -sizes])[_nibbles(matrix, index).int()]


# Each gives one matrix of the stack in fp32, before its scales.
_DECODERS: dict[Encoding, Callable[[QuantizedMatrix, int], Tensor]] = {
    Encoding.FP8: _decode_eight_bits,
    Encoding.INT8: _decode_eight_bits,
    Encoding.INT4: _decode_int4,
    Encoding.MXFP4: _decode_e2m1,
    Encoding.NVFP4: _decode_e2m1,
}
