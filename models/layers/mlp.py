"""The dense SwiGLU MLP. It gives this rank's partial sum, unless the rank holds it whole."""

from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.activation import swiglu
from latentserve.kernels.norm import Normed
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..cache import Cache
from ..loading.formats import Stored
from ..loading.weights import Weights, span
from .linear import Linear, Projection
from .wire import PLAIN_WIRE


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
    caches: tuple[Cache, ...] = ()
    wire = PLAIN_WIRE

    def __init__(
        self, weights: Weights, matrices: SwigluMatrices, scope: Scope | None = None, *, clamp: float = 0.0
    ) -> None:
        """By default, `--dense-tp` decides the scope."""
        self.scope = scope or (Scope.LOCAL if weights.layout.dense_tp == 1 else Scope.WORLD)
        self._clamp = clamp
        gate, up, down = matrices
        hidden, width = down.shape
        block = weights.quantization.format_of(down.name).input_block
        held = range(width) if self.scope is Scope.LOCAL else weights.layout.mlp_width(width, block)
        projections = (Projection(part.module, part.shape[0], span(held, offset=part.offset)) for part in (gate, up))
        self._gate_up = Linear(weights, hidden, *projections)
        self._down = Linear(weights, width, Projection(down.module, hidden), columns=span(held))
        self.act_quant = self._gate_up.act_quant

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        return self._down(swiglu(self._gate_up(x), self._down.act_quant, self._clamp))
