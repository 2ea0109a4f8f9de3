"""INT4, MXFP4 and NVFP4: four-bit values with a scale for each group of inputs, and in NVFP4 one for the matrix."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.backend import ceil_div
from latentserve.kernels.matrices import Encoding, QuantizedMatrix, pack_four_bits

from ..schemes import E8M0, FP8, SCALARS, FourBit
from ..weights import Copy, Typical, Weights, span
from .shards import Shard, Stack, Stored, cells, covering, located, located_in_bands, size_of, within_covering

# The logical shape, and scales for four-bit activations, which stay in 16 bits here.
UNUSED = r".*\.(weight_shape|input_scale|input_global_scale)"
HELD_AS = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32,
    "U8": torch.uint8, E8M0: torch.uint8, FP8: torch.uint8,
}  # fmt: skip
RANDOM_STD = {"int4": 4.64, "mxfp4": 2.93, "nvfp4": 2.93}  # of the values of uniform nibbles


def _per_element(fmt: FourBit) -> int:
    return 8 if fmt.values_dtype == "I32" else 2


def expect(weights: Weights, stored: Stored, fmt: FourBit) -> None:
    n, k = stored.lone_shape(weights)
    values = stored.sibling(fmt.values_name)
    if k % fmt.group:
        where = weights.quantization.locate(values)
        raise EngineError(f"{where}: {fmt.kind.upper()} in groups of {fmt.group} cannot hold {n} x {k}")
    weights.expect(values, (n, k // _per_element(fmt)), dtypes=(fmt.values_dtype,), typical=Typical(random_bits=True))

    scale = k**-0.5 / RANDOM_STD[fmt.kind]  # of dummy weights
    if name := fmt.matrix_scale_name:
        typical = Typical(mean=scale if name == "weight_scale_2" else 1 / scale)
        weights.expect(stored.sibling(name), *SCALARS, dtypes=("F32",), typical=typical)
        scale = 1
    elif fmt.kind == "mxfp4":
        exponent = round(math.log2(scale))
        scale = 2.0**exponent if fmt.scale_dtype == E8M0 else 127 + exponent
    typical = Typical(mean=scale, std=0 if fmt.kind == "mxfp4" else scale / 8)
    weights.expect(stored.sibling(fmt.scale_name), (n, k // fmt.group), dtypes=(fmt.scale_dtype,), typical=typical)
    weights.ignore(UNUSED)


def allocate(
    weights: Weights, stack: Stack, encoding: Encoding, stored_group: int, scale_dtype: str
) -> QuantizedMatrix:
    """Its groups are narrower than the stored ones if a shard starts inside one."""
    n, k = size_of(stack)
    group = math.gcd(stored_group, *(shard.columns.start for _, _, shard in located(stack)))
    return QuantizedMatrix(
        encoding=encoding,
        values=weights.empty(len(stack), n, 4 * ceil_div(k, 32), dtype=torch.int32),
        scales=weights.empty(len(stack), n, ceil_div(k, group), dtype=HELD_AS[scale_dtype]),
        rows=n,
        columns=k,
        row_group=1,
        column_group=group,
        act_quant=None,
    )


def build(weights: Weights, stack: Stack, fmt: FourBit) -> QuantizedMatrix:
    matrix = allocate(weights, stack, Encoding(fmt.kind), fmt.group, fmt.scale_dtype)
    for entry, rows, shard in located_in_bands(stack):
        targets = (tensor[entry, span(rows)] for tensor in (matrix.values, matrix.scales))
        weights.copies += _copies(shard, fmt, matrix.column_group, *targets)
    if fmt.matrix_scale_name:
        return replace(matrix, matrix_scales=_matrix_scales(weights, stack, fmt.matrix_scale_name))
    return matrix


def _copies(shard: Shard, fmt: FourBit, group: int, values: Tensor, scales: Tensor) -> list[Copy]:
    stored, rows, columns = shard
    each = _per_element(fmt)

    def repack(x: Tensor) -> Tensor:
        packed = x.contiguous().view(torch.uint8)
        nibbles = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
        return pack_four_bits(nibbles[:, span(within_covering(columns, each))], Encoding(fmt.kind))

    def regroup(x: Tensor) -> Tensor:
        return x.view(scales.dtype)[:, cells(within_covering(columns, fmt.group), group, fmt.group)]

    return [
        Copy(stored.sibling(fmt.values_name), (span(rows), span(covering(columns, each))), values, repack),
        Copy(stored.sibling(fmt.scale_name), (span(rows), span(covering(columns, fmt.group))), scales, regroup),
    ]


def _matrix_scales(weights: Weights, stack: Stack, name: str) -> Tensor:
    """Fused matrices keep their own, over the tallest parts that none straddles."""
    height = math.gcd(*(len(shard.rows) for shard in stack[0]))
    scales = weights.empty(len(stack), size_of(stack)[0] // height, dtype=torch.float32)

    def as_factor(x: Tensor) -> Tensor:
        return x.flatten() if name == "weight_scale_2" else 1 / x.flatten()

    for entry, rows, shard in located(stack):
        weights.copies.append(
            Copy(shard.stored.sibling(name), (), scales[entry, span(covering(rows, height))], as_factor)
        )
    return scales
