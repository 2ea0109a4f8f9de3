"""AWQ: 4-bit values, eight outputs to a word, with a scale and a zero point for each group of inputs."""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.matrices import Encoding, QuantizedMatrix, pack_four_bits

from ..schemes import Awq
from ..weights import Copy, Typical, Weights, span
from .four_bit import allocate
from .shards import Shard, Stack, Stored, cells, covering, located_in_bands, within_covering

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of each of a word's eight outputs
MIDDLE_ZEROS = 0x77777777  # eight zero points of 7
NIBBLE_STD = 4.6  # of uniform values from 0 to 15


def expect(weights: Weights, stored: Stored, fmt: Awq) -> None:
    n, k = stored.lone_shape(weights)
    if n % 8 or k % fmt.group:
        if weights.quantization.headers and stored.sibling("qweight") not in weights.quantization.headers:
            weights.expect(stored.name, stored.shape)  # it can only be plain, and is missing
            return
        where = weights.quantization.locate(stored.sibling("qweight"))
        raise EngineError(f"{where}: AWQ in groups of {fmt.group} cannot hold {n} x {k}")
    weights.expect(stored.sibling("qweight"), (k, n // 8), dtypes=("I32",), typical=Typical(random_bits=True))
    weights.expect(
        stored.sibling("qzeros"), (k // fmt.group, n // 8), dtypes=("I32",), typical=Typical(mean=MIDDLE_ZEROS)
    )
    weights.expect(stored.sibling("scales"), (k // fmt.group, n), typical=Typical(mean=k**-0.5 / NIBBLE_STD))


def build(weights: Weights, stack: Stack, fmt: Awq) -> QuantizedMatrix:
    matrix = allocate(weights, stack, Encoding.INT4, fmt.group, fmt.scale_dtype)
    zeros = weights.empty(*matrix.scales.shape, dtype=torch.uint8)
    for entry, rows, shard in located_in_bands(stack):
        targets = (tensor[entry, span(rows)] for tensor in (matrix.values, matrix.scales, zeros))
        weights.copies += _copies(shard, fmt.group, matrix.column_group, *targets)
    return replace(matrix, zeros=zeros)


def _copies(shard: Shard, stored_group: int, group: int, values: Tensor, scales: Tensor, zeros: Tensor) -> list[Copy]:
    stored, rows, columns = shard
    words = span(covering(rows, 8))
    groups = span(covering(columns, stored_group))

    def regroup(x: Tensor) -> Tensor:
        return x[cells(within_covering(columns, stored_group), group, stored_group)].T

    def unpack(x: Tensor) -> Tensor:
        nibbles = torch.stack([(x >> shift & 15).to(torch.uint8) for shift in SHIFTS], dim=-1)
        return nibbles.flatten(1)[:, span(within_covering(rows, 8))]

    return [
        Copy(
            stored.sibling("qweight"),
            (span(columns), words),
            values,
            lambda x: pack_four_bits(unpack(x).T.contiguous(), Encoding.INT4),
        ),
        Copy(stored.sibling("scales"), (groups, span(rows)), scales, regroup),
        Copy(stored.sibling("qzeros"), (groups, words), zeros, lambda x: regroup(unpack(x))),
    ]
