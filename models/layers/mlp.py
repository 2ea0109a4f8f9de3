"""The dense SwiGLU MLP. It gives this rank's partial sum, unless the rank holds it whole."""

from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.activation import swiglu
from latentserve.kernels.norm import Normed

from ..batch import Batch
from ..loading.formats import Stored, input_block
from ..loading.weights import Weights, span
from .linear import Linear, Output


class SwigluMatrices(NamedTuple):
    gate: Stored
    up: Stored
    down: Stored

    @classmethod
    def under(cls, name: str, hidden: int, width: int, offset: int = 0) -> "SwigluMatrices":
        """By their usual names."""
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return cls(*(Stored(f"{name}.{part}_proj.weight", shape, offset=offset) for part, shape in shapes.items()))


class DenseMlp:
    def __init__(self, weights: Weights, matrices: SwigluMatrices, whole: bool | None = None) -> None:
        self.complete = weights.layout.dense_tp == 1 if whole is None else whole
        gate, up, down = (stored._replace(name=stored.name.removesuffix(".weight")) for stored in matrices)
        hidden, width = down.shape
        block = input_block(weights.quantization.format_of(matrices.down.name))
        held = range(width) if self.complete else weights.layout.mlp_width(width, block)
        outputs = (Output(stored.name, stored.shape[0], span(held, offset=stored.offset)) for stored in (gate, up))
        self._gate_up = Linear(weights, hidden, *outputs)
        self._down = Linear(weights, width, Output(down.name, hidden), columns=span(held))
        self.rounding = self._gate_up.rounding

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        return self._down(swiglu(self._gate_up(x), self._down.rounding))
