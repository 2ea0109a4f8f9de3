"""FP8 and INT8 values with a scale for each block, channel or tensor."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.backend import ceil_div
from latentserve.kernels.quantized import QuantizedMatrix
from latentserve.kernels.rounding import LEAST_PEAK, LIMITS, Rounding

from ..schemes import INT8, SCALARS, EightBit
from ..weights import Copy, Weights, span
from .pieces import Piece, Stack, Stored, cells, covering, placed, placed_in_bands, size_of, within_covering

WHOLE = 1 << 30  # a group that covers any matrix
E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def expect(weights: Weights, stored: Stored, found: EightBit) -> None:
    n, k = stored.shape
    shapes: tuple[tuple[int, ...], ...] = SCALARS
    if found.scaled_by == "block":
        shapes = ((ceil_div(n, found.block[0]), ceil_div(k, found.block[1])),)
    elif found.scaled_by == "channel":
        shapes = (n, 1), (n,)
    weights.expect(stored.name, stored.shape, dtypes=(found.dtype,))
    weights.expect(stored.sibling(found.scale_name), *shapes)
    if found.activations == "static":
        weights.expect(stored.sibling("input_scale"), *SCALARS)


def build(weights: Weights, stack: Stack, found: EightBit) -> QuantizedMatrix:
    n, k = size_of(stack)
    dtype = torch.int8 if found.dtype == INT8 else weights.quantization.fp8_type or E4M3
    finest = _finest_block(stack, found.block)
    if found.scaled_by == "block":
        recoder = _Recoder(found.block, finest, dtype)
    else:  # a scale for each row, since fused matrices have different ones
        recoder = _Recoder((1 if found.scaled_by == "channel" else WHOLE, WHOLE), (1, k), dtype)
    row_group, column_group = recoder.cell
    values = weights.empty(len(stack), n, k, dtype=dtype)
    scales = weights.empty(len(stack), ceil_div(n, row_group), ceil_div(k, column_group), dtype=torch.float32)
    for entry, rows, piece in placed_in_bands(stack) if found.at_load else placed(stack):
        targets = values[entry, span(rows)], scales[entry, span(covering(rows, row_group))]
        if found.at_load:
            weights.copies += _quantizing_copies(piece, recoder, *targets)
        else:
            weights.copies += _copies(piece, found.scale_name, recoder, *targets)

    rounding: Rounding | None
    if not found.activations or (dtype != torch.int8 and not weights.quantization.fp8_type):
        rounding = None
    elif found.activations == "static":
        rounding = Rounding(dtype, static=_static_scales(weights, stack, recoder.gain))
    else:
        rounding = _dynamic_rounding(dtype, finest[1] if found.activations == "group" else 0, found.power_of_two)
    return QuantizedMatrix(values, scales, None, n, k, row_group, column_group, rounding)


def _finest_block(stack: Stack, block: tuple[int, int]) -> tuple[int, int]:
    """The largest part of a block that every piece starts on, in the checkpoint and in the stack."""
    rows, columns = block
    for _, held, piece in placed(stack):
        rows, columns = math.gcd(rows, held.start, piece.rows.start), math.gcd(columns, piece.columns.start)
    return rows, columns


class _Recoder(NamedTuple):
    """From values and scales as they are stored to those that the kernels take."""

    stored_cell: tuple[int, int]  # the rows and columns under one scale
    cell: tuple[int, int]
    dtype: torch.dtype

    @property
    def gain(self) -> int:
        """Of scales: in e4m3fnuz the same bits mean half the value."""
        return 2 if self.dtype == FNUZ else 1

    def values(self, stored: Tensor) -> Tensor:
        if self.dtype != FNUZ:
            return stored
        bits = stored.view(torch.uint8)
        return (bits * (bits != 0x80)).view(FNUZ)  # negative zero's bits mean NaN there

    def scales(self, rows: range, columns: range, stored: Tensor) -> Tensor:
        grid = stored.reshape(len(stored) if stored.dim() else 1, -1)
        down, across = map(cells, (rows, columns), self.cell, self.stored_cell)
        return grid[down][:, across].float() * self.gain


def _copies(piece: Piece, scale_name: str, recoder: _Recoder, values: Tensor, scales: Tensor) -> list[Copy]:
    return [
        piece.copy(values, recoder.values if recoder.dtype == FNUZ else None),
        Copy(piece.stored.sibling(scale_name), (), scales, lambda x: recoder.scales(piece.rows, piece.columns, x)),
    ]


def _quantizing_copies(piece: Piece, recoder: _Recoder, values: Tensor, scales: Tensor) -> list[Copy]:
    """From plain weights. They read whole blocks, so that the result is the same in every layout."""
    height, width = recoder.stored_cell
    down, across = covering(piece.rows, height), covering(piece.columns, width)
    whole = Piece(
        piece.stored, range(down.start * height, down.stop * height), range(across.start * width, across.stop * width)
    )
    rows, columns = within_covering(piece.rows, height), within_covering(piece.columns, width)

    def blocks_and_scales(x: Tensor) -> tuple[Tensor, Tensor]:
        padded = F.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
        blocks = padded.reshape(len(down), height, len(across), width)
        peaks = blocks.abs().amax((1, 3)).float().clamp(min=LEAST_PEAK.value)
        # By a tensor: a GPU divides by a number through its reciprocal, and would round ties unlike the host.
        return blocks, peaks / peaks.new_full((), LIMITS[E4M3])

    def to_values(x: Tensor) -> Tensor:
        blocks, grid = blocks_and_scales(x)
        quantized = (blocks / grid[:, None, :, None]).to(E4M3).reshape(len(whole.rows), len(whole.columns))
        return recoder.values(quantized[span(rows), span(columns)])

    return [
        whole.copy(values, to_values),
        whole.copy(scales, lambda x: recoder.scales(rows, columns, blocks_and_scales(x)[1])),
    ]


@functools.cache
def _dynamic_rounding(dtype: torch.dtype, group: int, power_of_two: bool) -> Rounding:
    return Rounding(dtype, group, power_of_two)  # one object for each, so that layers can share a rounded input


def _static_scales(weights: Weights, stack: Stack, gain: int) -> Tensor:
    """One for each entry. Its pieces see the same input, so calibration gives them the same; else the largest."""
    each = weights.empty(len(stack), len(stack[0]), 1, dtype=torch.float32)
    for entry, pieces in enumerate(stack):
        for target, piece in zip(each[entry], pieces, strict=True):
            weights.copies.append(Copy(piece.stored.sibling("input_scale"), (), target, torch.flatten))
    static = weights.empty(len(stack), dtype=torch.float32)
    weights.after_load.append(lambda: static.copy_(each.amax((1, 2)) * gain))
    return static
