"""The mixture of SwiGLU experts. It gives this rank's partial sum or, with all-to-all, its own tokens' result."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.backend import batch_invariant
from latentserve.kernels.experts import run_experts, sum_slots
from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Normed
from latentserve.kernels.rounding import Rounded, round_activations
from latentserve.kernels.routing import LocalExperts, RoutingRule, assign, route
from latentserve.parallel.dispatch import Dispatch
from latentserve.parallel.eplb import first_placement, lookup_table

from ..batch import Batch
from ..loading.formats import Piece, Stored, build_stack, expect_matrix, input_block
from ..loading.schemes import Format
from ..loading.weights import Weights
from .mlp import DenseMlp, SwigluMatrices


class Router(NamedTuple):
    rule: RoutingRule
    weight: Tensor  # [routed and identity experts, hidden], in the model's type or fp32
    bias: Tensor | None = None  # fp32; shifts the choice, not the weights


def _formats(weights: Weights, expert: SwigluMatrices) -> list[Format]:
    return [weights.quantization.format_of(stored.name) for stored in expert]


def _expect_alike(weights: Weights, matrices: list[Stored]) -> Format:
    """The one format of matrices that run as a grouped GEMM. Where they differ, the exception is at fault."""
    quantization = weights.quantization
    formats = {stored: quantization.format_of(stored.name) for stored in matrices}
    [(common, _)] = Counter(formats.values()).most_common(1)
    for stored, found in formats.items():
        # A missing tensor has no format; the check of the checkpoint reports it.
        if found != common and (header := (quantization.headers or {}).get(stored.name)):
            other = next(other for other in formats if formats[other] == common)
            raise EngineError(
                f"{header.file}: {stored.name} ({header.dtype}) is not quantised as {other.name} is; "
                "a layer's experts must agree"
            )
        expect_matrix(weights, stored, common)
    return common


class MixtureOfExperts:
    """`locate(e)` gives routed expert e. `shared` is one MLP, a whole number of experts wide.

    Its slices run as extra slots of the routed GEMMs where their format allows, and otherwise it runs apart.
    """

    def __init__(
        self,
        weights: Weights,
        router: Router,
        width: int,
        locate: Callable[[int], SwigluMatrices],
        shared: SwigluMatrices | None = None,
    ) -> None:
        layout, (choices, hidden) = weights.layout, router.weight.shape
        routed = [locate(expert) for expert in range(choices - router.rule.identity_experts)]
        formats = 2 * [_expect_alike(weights, [stored for expert in routed for stored in expert[:2]])]
        formats.append(_expect_alike(weights, [expert.down for expert in routed]))

        block, slices, self._shared = input_block(formats[2]), [], None
        if (
            shared
            and layout.moe_dispatch != "all-to-all"
            and _formats(weights, shared) == formats
            and (shared.down.shape[1] == width or width % (block or 1) == 0)
            and not (batch_invariant() and layout.ep > 1)  # a token's place would pick the rank that adds it
        ):
            offsets = range(0, shared.down.shape[1], width)
            slices = [SwigluMatrices(*(stored._replace(offset=offset) for stored in shared)) for offset in offsets]
        elif shared:
            self._shared = DenseMlp(weights, shared, whole=(layout.moe_dispatch == "all-to-all"))
        self.placement = first_placement(len(routed), len(routed) + layout.redundant_experts, layout.ep)
        self.table = torch.tensor(lookup_table(self.placement), device=weights.device) if layout.ep > 1 else None
        self.places, self.complete = layout.experts(len(routed)), (layout.moe_dispatch == "all-to-all")
        if layout.moe_dispatch == "all-to-all":  # this rank routes its own tokens, to any place
            self._local = LocalExperts(range(len(self.placement)), table=self.table, first_turn=layout.rank)
        else:
            self._local = LocalExperts(
                self.places, len(slices), layout.ep_rank, layout.ep, layout.rank == 0, self.table
            )
        experts = [routed[self.placement[place]] for place in self.places] + slices
        held = layout.expert_width(width, block)

        def part(stored: Stored) -> range:
            return range(stored.offset + held.start, stored.offset + held.stop)

        gate_up = [[Piece(stored, part(stored), range(hidden)) for stored in expert[:2]] for expert in experts]
        down = [[Piece(expert.down, range(hidden), part(expert.down))] for expert in experts]
        self._gate_up, self._down = build_stack(weights, gate_up, formats[0]), build_stack(weights, down, formats[2])
        self._router = router
        self.counts = weights.empty(len(experts), dtype=torch.int32)  # zeroed before each pass
        rounding = None if isinstance(self._gate_up, Tensor) else self._gate_up.rounding
        self.rounding = rounding if rounding and rounding.static is None else None  # static scales differ by expert
        # A lone rank fills every slot of a real token, so the next norm can do the sum.
        self._leaves_sum = layout.world == 1 and not router.rule.identity_experts and not self._shared

    @property
    def expert_tensors(self) -> list[Tensor]:
        """All that belongs to single experts. The first axis of each starts with this rank's `places`."""
        tensors: list[Tensor | None] = []
        for stack in (self._gate_up, self._down):
            if isinstance(stack, Tensor):
                tensors.append(stack)
            else:
                tensors += [stack.values, stack.scales, stack.zeros, stack.rounding.static if stack.rounding else None]
        return [tensor for tensor in tensors if tensor is not None]

    def __call__(self, normed: Normed, batch: Batch) -> Tensor:
        """[tokens, hidden], or [tokens, slots, hidden] still to be summed."""
        x, (rule, weight, bias) = normed.values, self._router
        logits = matmul(x, weight, x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32))
        if batch.dispatch:
            return self._dispatch(normed, logits, batch, batch.dispatch)
        assignment = route(logits, bias, rule, self._local, batch.live, self.counts)
        load = x.shape[0] * rule.top_k / weight.shape[0]
        outputs = run_experts(x, normed.rounded, self._gate_up, self._down, assignment, load)
        if self._leaves_sum:
            return outputs
        total = sum_slots(outputs, x, assignment)
        return total.add_(self._shared(normed._replace(rounded=None), batch)) if self._shared else total

    def _dispatch(self, normed: Normed, logits: Tensor, batch: Batch, dispatch: Dispatch) -> Tensor:
        x, (rule, _, bias), places = normed.values, self._router, len(self.placement)
        chosen = route(logits, bias, rule, self._local, dispatch.live, self.counts.new_zeros(places))
        load = dispatch.collectives.layout.world * x.shape[0] * rule.top_k / logits.shape[1]
        payload = [x]
        if self.rounding:  # tokens travel in 8 bits
            values, scales = normed.rounded or round_activations(x, self.rounding)
            payload = [values, scales.T]

        def run_here(wanted: Tensor, weights: Tensor, tokens: Tensor, scales: Tensor | None = None) -> Tensor:
            rounded = None if scales is None else Rounded(tokens, scales.T.contiguous())
            tokens = x.new_empty(tokens.shape) if rounded else tokens
            assignment = assign(wanted, weights, self.places, self.counts)
            outputs = run_experts(tokens, rounded, self._gate_up, self._down, assignment, load)
            return sum_slots(outputs, tokens, assignment)

        def run_at_home() -> Tensor | None:
            total = self._shared(normed._replace(rounded=None), batch) if self._shared else None
            if not rule.identity_experts:
                return total
            unused = x[:, None].expand(-1, rule.top_k, -1)  # no slot has an output
            passed = sum_slots(unused, x, chosen._replace(experts=chosen.experts.clamp(max=-1)))
            return passed if total is None else passed.add_(total)

        return dispatch.run([chosen.weights, *payload], chosen.experts, places, run_here, run_at_home)
