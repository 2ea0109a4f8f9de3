"""Linear layers, which hold a shard of their matrix in the checkpoint's format and never communicate."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.act_quant import ActQuant, QuantizedActs
from latentserve.kernels.matmul import matmul
from latentserve.kernels.matrices import Matrices, QuantizedMatrix, tensors_of
from latentserve.kernels.norm import Normed, Terms
from latentserve.kernels.quantized_gemm import quantized_matmul

from ..loading.formats import Shard, Stored, build_stack
from ..loading.schemes import FP8_AT_LOAD, PLAIN
from ..loading.weights import Weights


class Projection(NamedTuple):
    """One stored module with `size` rows, of which this rank holds `rows` (all by default)."""

    name: str
    size: int
    rows: slice = slice(None)
    bias: bool = False

    def shard(self, inputs: int, columns: slice = slice(None)) -> Shard:
        stored = Stored(f"{self.name}.weight", (self.size, inputs))
        return Shard(stored, range(self.size)[self.rows], range(inputs)[columns])


class Linear:
    """The `projections`, fused: neighbours of one format are one GEMM.

    With `rows` it is column-parallel in Megatron's terms. With `columns` it is row-parallel: this rank has part of
    the input, and gives a partial sum. `plain` keeps `--quantize` away from the layer.
    """

    def __init__(
        self, weights: Weights, inputs: int, *projections: Projection, columns: slice = slice(None), plain: bool = False
    ) -> None:
        shards = [projection.shard(inputs, columns) for projection in projections]
        self.sizes = [len(shard.rows) for shard in shards]
        self._dtype = weights.dtype
        self._batch_invariant = weights.batch_invariant
        self._matrices: list[Matrices] = []
        self._widths: list[int] = []
        for fmt, group in itertools.groupby(shards, lambda shard: weights.quantization.format_of(shard.stored.name)):
            fused = list(group)
            stack = build_stack(weights, [fused], PLAIN if plain and fmt == FP8_AT_LOAD else fmt)
            self._matrices.append(stack[0] if isinstance(stack, Tensor) else stack)
            self._widths.append(sum(len(shard.rows) for shard in fused))
        only = self._matrices[0] if len(self._matrices) == 1 else None
        # With this, the kernel before can quantise the input.
        self.act_quant: ActQuant | None = only.act_quant if isinstance(only, QuantizedMatrix) else None

        self._bias = None
        if any(projection.bias for projection in projections):
            assert columns == slice(None), "partial sums would count a bias many times"
            self._bias = weights.empty(sum(self.sizes)).zero_()
            for (name, size, rows, bias), target in zip(projections, self._bias.split(self.sizes), strict=True):
                if bias:
                    weights.fill(target, f"{name}.bias", (size,), (rows,))

    def __call__(self, x: Tensor | QuantizedActs | Normed) -> Tensor:
        """`QuantizedActs` must have been made by `self.act_quant`."""
        out = self._multiply(x, leave_terms=False)
        assert isinstance(out, Tensor)
        return out

    def for_norm(self, x: Tensor | Normed) -> Tensor | Terms:
        """As a call, but a split-K GEMM may leave its sum to `add_norm`."""
        return self._multiply(x, leave_terms=len(self._matrices) == 1 and self._bias is None)

    def _multiply(self, x: Tensor | QuantizedActs | Normed, *, leave_terms: bool) -> Tensor | Terms:
        if isinstance(x, Normed):
            x = x.quantized_for(self.act_quant) or x.values
        values = x if isinstance(x, Tensor) else x.values
        out = values.new_empty(values.shape[0], sum(self.sizes), dtype=self._dtype)
        parts = out.split(self._widths, dim=1) if len(self._widths) > 1 else (out,)
        for matrix, part in zip(self._matrices, parts, strict=True):
            if isinstance(matrix, Tensor):
                matmul(values, matrix, part, batch_invariant=self._batch_invariant)
            elif isinstance(terms := quantized_matmul(part, x, matrix, self._batch_invariant, leave_terms), Terms):
                return terms
        return out if self._bias is None else out.add_(self._bias)

    def dequantize(self, weights: Weights) -> Tensor:
        """One matrix in 16 bits, from the end of loading on. It is for use in place of the layer."""
        first, *others = self._matrices
        if isinstance(first, Tensor) and not others:
            return first
        plain = weights.empty(sum(self._widths), first.shape[1] if isinstance(first, Tensor) else first.columns)
        for stored, part in zip(self._matrices, plain.split(self._widths), strict=True):
            weights.derive(part, tensors_of(stored), stored.float if isinstance(stored, Tensor) else stored.dequantize)
        return plain


class Fp32Linear:
    """Unquantised matrices that every rank holds whole, fused, with their result in fp32. `rows` is by tensor name."""

    def __init__(self, weights: Weights, inputs: int, rows: dict[str, int]) -> None:
        self._batch_invariant = weights.batch_invariant
        self._matrix = weights.empty(sum(rows.values()), inputs)
        for name, target in zip(rows, self._matrix.split(list(rows.values())), strict=True):
            weights.fill(target, name, (len(target), inputs))

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self._matrix), dtype=torch.float32)
        return matmul(x, self._matrix, out, batch_invariant=self._batch_invariant)
