"""AWQ: 4-bit values, eight outputs to a word, with a scale and a zero point for each group of inputs."""

import math

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.quantized import QuantizedMatrix

from ..schemes import Awq
from ..weights import Copy, Weights, span
from .pieces import Piece, Stack, Stored, cells, covering, placed, placed_in_bands, size_of, within_covering

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of each of a word's eight outputs


def expect(weights: Weights, stored: Stored, found: Awq) -> None:
    n, k = stored.shape
    if n % 8 or k % found.group:
        if weights.quantization.headers and stored.sibling("qweight") not in weights.quantization.headers:
            weights.expect(stored.name, stored.shape)  # it can only be plain, and is missing
            return
        where = weights.quantization.locate(stored.sibling("qweight"))
        raise EngineError(f"{where}: AWQ in groups of {found.group} cannot hold {n} x {k}")
    weights.expect(stored.sibling("qweight"), (k, n // 8), dtypes=("I32",))
    weights.expect(stored.sibling("qzeros"), (k // found.group, n // 8), dtypes=("I32",))
    weights.expect(stored.sibling("scales"), (k // found.group, n))


def build(weights: Weights, stack: Stack, found: Awq) -> QuantizedMatrix:
    n, k = size_of(stack)
    group = math.gcd(found.group, k, *(piece.columns.start for _, _, piece in placed(stack)))
    if group < 2:
        raise EngineError(f"{stack[0][0].stored.sibling('qweight')}: AWQ weights cannot be split after an odd column")
    values = weights.empty(len(stack), k // group, n, group // 2, dtype=torch.uint8)
    scales = weights.empty(len(stack), k // group, n, dtype=torch.float32)
    zeros = weights.empty(len(stack), k // group, n, dtype=torch.uint8)
    for entry, rows, piece in placed_in_bands(stack):
        targets = (tensor[entry, :, span(rows)] for tensor in (values, scales, zeros))
        weights.copies += _copies(piece, found.group, group, *targets)
    return QuantizedMatrix(values, scales.mT, zeros.mT, n, k, 1, group, None)


def _copies(piece: Piece, stored_group: int, group: int, values: Tensor, scales: Tensor, zeros: Tensor) -> list[Copy]:
    stored, rows, columns = piece
    words, groups = span(covering(rows, 8)), span(covering(columns, stored_group))

    def regroup(x: Tensor) -> Tensor:
        return x[cells(within_covering(columns, stored_group), group, stored_group)]

    def unpack(x: Tensor) -> Tensor:
        nibbles = torch.stack([(x >> shift & 15).to(torch.uint8) for shift in SHIFTS], dim=-1)
        return nibbles.flatten(1)[:, span(within_covering(rows, 8))]

    def repack(x: Tensor) -> Tensor:
        low, high = unpack(x).unflatten(0, (-1, 2, group // 2)).unbind(1)
        return (low | high << 4).mT

    return [
        Copy(stored.sibling("qweight"), (span(columns), words), values, repack),
        Copy(stored.sibling("scales"), (groups, span(rows)), scales, regroup),
        Copy(stored.sibling("qzeros"), (groups, words), zeros, lambda x: unpack(regroup(x))),
    ]
