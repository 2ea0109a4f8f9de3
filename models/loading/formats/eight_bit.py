"""FP8 and INT8 values with a scale for each block, channel or tensor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.act_quant import LIMITS, ActQuant, block_scales, quantize_blocks
from latentserve.kernels.backend import ceil_div
from latentserve.kernels.matrices import Encoding, QuantizedMatrix

from ..schemes import E8M0, INT8, PLAIN_DTYPES, SCALARS, EightBit
from ..weights import Copy, Typical, Weights, span
from .shards import Shard, Stack, Stored, cells, covering, located, located_in_bands, size_of, within_covering

WHOLE = 1 << 30  # a group that covers any matrix
E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def expect(weights: Weights, stored: Stored, fmt: EightBit) -> None:
    if fmt.at_load:
        return weights.expect(stored.name, stored.shape)
    n, k = stored.lone_shape(weights)
    shapes: tuple[tuple[int, ...], ...] = SCALARS
    if fmt.scaled_by == "block":
        shapes = ((ceil_div(n, fmt.block[0]), ceil_div(k, fmt.block[1])),)
    elif fmt.scaled_by == "channel":
        shapes = (n, 1), (n,)
    std = LIMITS[torch.int8 if fmt.dtype == INT8 else E4M3] / 7  # of dummy values: no draw reaches the limit
    weights.expect(stored.name, stored.shape, dtypes=(fmt.dtype,), typical=Typical(std=std))
    weights.expect(
        stored.sibling(fmt.scale_name), *shapes, dtypes=(*PLAIN_DTYPES, E8M0), typical=Typical(mean=k**-0.5 / std)
    )
    if fmt.activations == "static":
        weights.expect(stored.sibling("input_scale"), *SCALARS, typical=Typical(mean=1 / std))


def build(weights: Weights, stack: Stack, fmt: EightBit) -> QuantizedMatrix:
    n, k = size_of(stack)
    dtype = torch.int8 if fmt.dtype == INT8 else weights.quantization.fp8_type or E4M3
    finest = _finest_block(stack, fmt.block)
    if fmt.scaled_by == "block":
        recoder = _Recoder(fmt.block, finest, dtype)
    else:  # a scale for each row, since fused matrices have different ones
        recoder = _Recoder((1 if fmt.scaled_by == "channel" else WHOLE, WHOLE), (1, k), dtype)
    row_group, column_group = recoder.cell
    values = weights.empty(len(stack), n, k, dtype=dtype)
    scales = weights.empty(len(stack), ceil_div(n, row_group), ceil_div(k, column_group), dtype=torch.float32)
    for entry, rows, shard in located_in_bands(stack) if fmt.at_load else located(stack):
        targets = values[entry, span(rows)], scales[entry, span(covering(rows, row_group))]
        if fmt.at_load:
            weights.copies += _quantizing_copies(shard, recoder, *targets)
        else:
            weights.copies += _copies(shard, fmt, recoder, *targets)

    act_quant: ActQuant | None
    if not fmt.activations or (dtype != torch.int8 and not weights.quantization.fp8_type):
        act_quant = None
    elif fmt.activations == "static":
        act_quant = ActQuant(dtype, static=_static_scales(weights, stack, recoder.gain))
    else:
        act_quant = ActQuant(dtype, group=finest[1] if fmt.activations == "group" else 0, power_of_two=fmt.power_of_two)
    return QuantizedMatrix(
        encoding=Encoding.INT8 if dtype == torch.int8 else Encoding.FP8,
        values=values,
        scales=scales,
        rows=n,
        columns=k,
        row_group=row_group,
        column_group=column_group,
        act_quant=act_quant,
    )


def _finest_block(stack: Stack, block: tuple[int, int]) -> tuple[int, int]:
    """The largest part of a block that every shard starts on, in the checkpoint and in the stack."""
    rows, columns = block
    for _, held, shard in located(stack):
        rows = math.gcd(rows, held.start, shard.rows.start)
        columns = math.gcd(columns, shard.columns.start)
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
        if grid.element_size() == 1:  # torch cannot index e8m0
            grid = grid.float()
        down, across = map(cells, (rows, columns), self.cell, self.stored_cell)
        return grid[down][:, across].float() * self.gain


def _copies(shard: Shard, fmt: EightBit, recoder: _Recoder, values: Tensor, scales: Tensor) -> list[Copy]:
    scale_name = shard.stored.sibling(fmt.scale_name)
    if fmt.scaled_by == "block" and recoder.cell == fmt.block and recoder.dtype != FNUZ:  # as stored: loads in batches
        blocks = span(covering(shard.rows, fmt.block[0])), span(covering(shard.columns, fmt.block[1]))
        return [shard.copy(values), Copy(scale_name, blocks, scales)]
    return [
        shard.copy(values, recoder.values if recoder.dtype == FNUZ else None),
        Copy(scale_name, (), scales, lambda x: recoder.scales(shard.rows, shard.columns, x)),
    ]


def _quantizing_copies(shard: Shard, recoder: _Recoder, values: Tensor, scales: Tensor) -> list[Copy]:
    """From plain weights. They read whole blocks, so that the result is the same in every layout."""
    height, width = recoder.stored_cell
    down, across = covering(shard.rows, height), covering(shard.columns, width)
    whole = Shard(
        shard.stored, range(down.start * height, down.stop * height), range(across.start * width, across.stop * width)
    )
    rows, columns = within_covering(shard.rows, height), within_covering(shard.columns, width)

    def to_values(x: Tensor) -> Tensor:
        quantized, _ = quantize_blocks(x, recoder.stored_cell)
        return recoder.values(quantized[span(rows), span(columns)])

    return [
        whole.copy(values, to_values),
        whole.copy(scales, lambda x: recoder.scales(rows, columns, block_scales(x, recoder.stored_cell))),
    ]


def _static_scales(weights: Weights, stack: Stack, gain: int) -> Tensor:
    """One for each entry. Its shards see the same input, so calibration gives them the same; else the largest."""
    each = weights.empty(len(stack), len(stack[0]), 1, dtype=torch.float32)
    for entry, shards in enumerate(stack):
        for target, shard in zip(each[entry], shards, strict=True):
            weights.copies.append(Copy(shard.stored.sibling("input_scale"), (), target, torch.flatten))
    static = weights.empty(len(stack), dtype=torch.float32)
    weights.derive(static, [each], lambda: each.amax((1, 2)) * gain)
    return static
