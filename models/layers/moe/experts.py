"""One rank's SwiGLU experts of a layer, stacked for the grouped GEMMs."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels import lone_token
from latentserve.kernels.act_quant import QuantizedActs
from latentserve.kernels.experts import run_experts
from latentserve.kernels.matrices import tensors_of
from latentserve.kernels.routing import Assignment, Route
from latentserve.parallel.eplb import initial_placement, logical_to_physical

from ...batch import Scratch
from ...loading.formats import Shard, Stored, build_stack, expect_matrix
from ...loading.schemes import Format
from ...loading.weights import Weights
from ..mlp import SwigluMatrices


class ExpertInput(NamedTuple):
    """The tokens that have reached this rank's experts."""

    values: Tensor  # [tokens, hidden]; beside `quantized`, only its shape and type are read
    quantized: QuantizedActs | None
    assignment: Assignment
    tokens_per_expert: float  # a hint for the choice of tiles


def _expect_alike(weights: Weights, matrices: list[Stored]) -> Format:
    """The one format of matrices that run as a grouped GEMM. Where they differ, the exception is at fault."""
    quantization = weights.quantization
    formats = {stored: quantization.format_of(stored.name) for stored in matrices}
    [(common, _)] = Counter(formats.values()).most_common(1)
    for stored, fmt in formats.items():
        # A missing tensor has no format; the check of the checkpoint reports it.
        if fmt != common and (header := (quantization.headers or {}).get(stored.name)):
            other = next(other for other in formats if formats[other] == common)
            raise EngineError(
                f"{header.file}: {stored.name} ({header.dtype}) is not quantised as {other.name} is; "
                "a layer's experts must agree"
            )
        expect_matrix(weights, stored, common)
    return common


def _fused_shared_experts(
    weights: Weights, shared: SwigluMatrices, width: int, gate_up: Format, down: Format
) -> list[SwigluMatrices]:
    """The shared MLP, cut into experts for the routed GEMMs; none if it has to run apart."""
    layout = weights.layout
    shared_width = shared.down.shape[1]
    if layout.moe_dispatch == "all-to-all":  # it runs on a rank's own tokens, and the routed ones on others'
        return []
    if weights.batch_invariant and layout.ep > 1:  # a token's index would pick the rank that adds it
        return []
    if [weights.quantization.format_of(stored.name) for stored in shared] != [gate_up, gate_up, down]:
        return []
    if shared_width != width and width % (down.input_block or 1):  # two of them would meet inside a block
        return []
    offsets = range(0, shared_width, width)
    return [SwigluMatrices(*(stored._replace(offset=offset) for stored in shared)) for offset in offsets]


class Experts:
    """The stacks have the `held` physical experts, and then the `fused_shared` ones."""

    def __init__(
        self, weights: Weights, routed: list[SwigluMatrices], width: int, shared: SwigluMatrices | None, clamp: float
    ) -> None:
        layout = weights.layout
        gate_up_format = _expect_alike(weights, [stored for expert in routed for stored in (expert.gate, expert.up)])
        down_format = _expect_alike(weights, [expert.down for expert in routed])
        fused = _fused_shared_experts(weights, shared, width, gate_up_format, down_format) if shared else []
        self.fused_shared = len(fused)
        self.held = layout.experts(len(routed))
        self._clamp = clamp
        self._batch_invariant = weights.batch_invariant

        # EPLB reads the load, and changes the placement and its table in place.
        self.placement = initial_placement(len(routed), len(routed) + layout.redundant_experts, layout.ep)
        self.table = torch.tensor(logical_to_physical(self.placement), device=weights.device) if layout.ep > 1 else None
        self.load = torch.zeros(len(self.held) + len(fused), dtype=torch.int64, device=weights.device)

        experts = [routed[self.placement[physical]] for physical in self.held] + fused
        columns = layout.expert_width(width, down_format.input_block)
        hidden = range(routed[0].gate.shape[-1])
        # Ranks route alike only if they take the same kernel, which their slices' size chooses.
        self._has_even_slices = layout.ep == 1 and len(columns) * layout.world == width

        def part(stored: Stored) -> range:
            return range(stored.offset + columns.start, stored.offset + columns.stop)

        gate_up = [[Shard(stored, part(stored), hidden) for stored in (expert.gate, expert.up)] for expert in experts]
        down = [[Shard(expert.down, hidden, part(expert.down))] for expert in experts]
        self._gate_up = build_stack(weights, gate_up, gate_up_format)
        self._down = build_stack(weights, down, down_format)
        act_quant = None if isinstance(self._gate_up, Tensor) else self._gate_up.act_quant
        self.act_quant = act_quant if act_quant and act_quant.static is None else None  # static scales differ by expert

    def tensors(self) -> list[Tensor]:
        """The weights, each with one entry for each expert."""
        return tensors_of(self._gate_up) + tensors_of(self._down)

    def __call__(self, x: ExpertInput) -> Tensor:
        """Weighted outputs [tokens, picks, hidden]. That of a pick with no expert here is undefined."""
        return run_experts(
            x.values, x.quantized, self._gate_up, self._down, x.assignment, x.tokens_per_expert, self._batch_invariant,
            self._clamp,
        )  # fmt: skip

    def suit_a_lone_token(self) -> bool:
        return (
            self._has_even_slices
            and not self._batch_invariant
            and lone_token.suits(self._gate_up, self._down, self.fused_shared)
        )

    def run_lone_token(self, x: Tensor, router: Tensor, route: Route, scratch: Scratch) -> tuple[Assignment, Tensor]:
        """Its routing and its weighted outputs, from one kernel."""
        assert isinstance(self._gate_up, Tensor) and isinstance(self._down, Tensor)
        counters = scratch.zeros(lone_token.counters_for(route))
        return lone_token.run_lone_token(x, router, route, self._gate_up, self._down, counters, self._clamp)
