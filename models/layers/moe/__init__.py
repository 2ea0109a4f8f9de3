"""The mixture of experts (MoE): route, dispatch, run the experts, combine."""

from collections.abc import Callable

from torch import Tensor

from latentserve.kernels.norm import Normed, Terms

from ...batch import Batch
from ...cache import Cache
from ...loading.weights import Weights
from ..mlp import DenseMlp, SwigluMatrices
from .dispatch import AllToAllDispatcher, Dispatcher, GatherDispatcher
from .experts import Experts
from .router import Router
from .wire import choose_wire

__all__ = ["MixtureOfExperts", "Router"]


class MixtureOfExperts:
    """`locate(e)` gives routed expert e. `shared` is one MLP, a whole number of experts wide."""

    caches: tuple[Cache, ...] = ()

    def __init__(
        self,
        weights: Weights,
        router: Router,
        width: int,
        locate: Callable[[int], SwigluMatrices],
        shared: SwigluMatrices | None = None,
    ) -> None:
        layout = weights.layout
        self.router = router
        self.experts = Experts(weights, [locate(expert) for expert in range(router.routed_experts)], width, shared)
        runs_apart = shared is not None and not self.experts.fused_shared
        self.dispatcher: Dispatcher
        if layout.moe_dispatch == "all-to-all":
            self.dispatcher = AllToAllDispatcher(layout, router, self.experts)
        else:
            self.dispatcher = GatherDispatcher(layout, router, self.experts, must_sum=runs_apart)
        self.scope = self.dispatcher.scope
        self.act_quant = self.experts.act_quant
        self._shared = DenseMlp(weights, shared, self.scope) if shared and runs_apart else None
        self.wire = choose_wire(router, {self.act_quant, (self._shared or self).act_quant}, weights.dtype)

    def __call__(self, x: Normed, batch: Batch) -> Tensor | Terms:
        routing = self.router(x.values, self.dispatcher.targets(batch), batch)
        dispatched = self.dispatcher.dispatch(x, routing, batch)
        shared = self._shared(x, batch) if self._shared else None  # while the tokens travel
        received = self.dispatcher.receive(dispatched, batch)
        total = self.dispatcher.combine(self.experts(received), received, dispatched, batch)
        if shared is None:
            return total
        assert isinstance(total, Tensor)
        return total.add_(shared)
