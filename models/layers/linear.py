"""Linear layers, which hold a slice of their matrix in the checkpoint's format and never communicate."""

import itertools
from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Normed
from latentserve.kernels.quantized import QuantizedMatrix, quantized_matmul
from latentserve.kernels.rounding import Rounded, Rounding

from ..loading.formats import Piece, Stored, build_stack
from ..loading.schemes import FP8_AT_LOAD
from ..loading.weights import Weights


class Output(NamedTuple):
    """One stored module with `size` rows, of which this rank holds `rows` (all by default)."""

    name: str
    size: int
    rows: slice = slice(None)
    bias: bool = False

    def piece(self, inputs: int, columns: slice = slice(None)) -> Piece:
        stored = Stored(f"{self.name}.weight", (self.size, inputs))
        return Piece(stored, range(self.size)[self.rows], range(inputs)[columns])


class Linear:
    """The `outputs`, stacked. With `columns`, this rank has part of the input and gives a partial sum.

    Neighbouring outputs of one format are one product. `plain` keeps `--quantize` away from the layer.
    """

    def __init__(
        self, weights: Weights, inputs: int, *outputs: Output, columns: slice = slice(None), plain: bool = False
    ) -> None:
        pieces = [output.piece(inputs, columns) for output in outputs]
        self.sizes, self._dtype = [len(piece.rows) for piece in pieces], weights.dtype
        self._matrices: list[Tensor | QuantizedMatrix] = []
        self._widths: list[int] = []
        for found, group in itertools.groupby(pieces, lambda piece: weights.quantization.format_of(piece.stored.name)):
            fused = list(group)
            stack = build_stack(weights, [fused], None if plain and found == FP8_AT_LOAD else found)
            self._matrices.append(stack[0] if isinstance(stack, Tensor) else stack)
            self._widths.append(sum(len(piece.rows) for piece in fused))
        only = self._matrices[0] if len(self._matrices) == 1 else None
        # With this, the step before can round the input.
        self.rounding: Rounding | None = only.rounding if isinstance(only, QuantizedMatrix) else None

        self._bias = None
        if any(output.bias for output in outputs):
            assert columns == slice(None), "partial sums would count a bias many times"
            self._bias = weights.empty(sum(self.sizes)).zero_()
            for (name, size, rows, bias), target in zip(outputs, self._bias.split(self.sizes), strict=True):
                if bias:
                    weights.fill(target, f"{name}.bias", (size,), (rows,))

    def __call__(self, x: Tensor | Rounded | Normed) -> Tensor:
        """A rounded input must have been rounded by `self.rounding`."""
        if isinstance(x, Normed):
            x = x.rounded or x.values
        values = x if isinstance(x, Tensor) else x.values
        out = values.new_empty(values.shape[0], sum(self.sizes), dtype=self._dtype)
        parts = out.split(self._widths, dim=1) if len(self._widths) > 1 else (out,)
        for matrix, part in zip(self._matrices, parts, strict=True):
            if isinstance(matrix, Tensor):
                matmul(values, matrix, part)
            else:
                quantized_matmul(part, x, matrix)
        return out if self._bias is None else out.add_(self._bias)

    def dequantize(self, weights: Weights) -> Tensor:
        """From the end of loading on, keep the one matrix in 16 bits, and return it."""
        [stored] = self._matrices
        if isinstance(stored, Tensor):
            return stored
        plain = self._matrices[0] = weights.empty(stored.rows, stored.columns)
        weights.after_load.append(lambda: plain.copy_(stored.dequantize()))
        self.rounding = None
        return plain
