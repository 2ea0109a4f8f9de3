"""The mixture of experts (MoE): route, dispatch, run the experts, combine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from latentserve.kernels.norm import Normed, Terms
from latentserve.parallel.overlap import join_tokens, overlap, split_tokens

from ...batch import Batch
from ...cache import Cache
from ...loading.weights import Weights
from ..mlp import DenseMlp, SwigluMatrices
from ..side_stream import beside
from .dispatch import AllToAllDispatcher, Dispatched, Dispatcher, GatherDispatcher, Shared
from .experts import ExpertInput, Experts
from .router import Router
from .wire import choose_wire

__all__ = ["MixtureOfExperts", "Router"]


class MixtureOfExperts:
    """`locate(e)` gives routed expert e. `shared` is one MLP, a whole number of experts wide. `clamp` is SwiGLU's."""

    caches: tuple[Cache, ...] = ()

    def __init__(
        self,
        weights: Weights,
        router: Router,
        width: int,
        locate: Callable[[int], SwigluMatrices],
        shared: SwigluMatrices | None = None,
        *,
        clamp: float = 0.0,
    ) -> None:
        layout = weights.layout
        self.router = router
        routed = [locate(expert) for expert in range(router.routed_experts)]
        self.experts = Experts(weights, routed, width, shared, clamp)
        runs_apart = shared is not None and not self.experts.fused_shared
        self.dispatcher: Dispatcher
        if layout.moe_dispatch == "all-to-all":
            self.dispatcher = AllToAllDispatcher(layout, router, self.experts)
        else:
            self.dispatcher = GatherDispatcher(layout, router, self.experts)
        self.scope = self.dispatcher.scope
        self._shared = DenseMlp(weights, shared, self.scope, clamp=clamp) if shared and runs_apart else None
        shared_quant = (self._shared or self.experts).act_quant
        self.act_quant = self.experts.act_quant or shared_quant
        self.wire = choose_wire(router, {self.experts.act_quant, shared_quant}, weights.dtype)

    def __call__(self, x: Normed, batch: Batch) -> Tensor | Terms:
        if batch.micro_batches:
            return self._run_micro_batches(x, batch)
        if len(x.values) == 1 and batch.router_logits is None and self.experts.suit_a_lone_token():
            return self._run_lone_token(x, batch)
        # The shared expert runs while the tokens travel, or else are routed: the routed experts leave it no room.
        shared = None if batch.all_to_all else self._start_shared(x, batch)
        routing = self.router(x.values, self.dispatcher.targets(batch), batch)
        dispatched = self.dispatcher.dispatch(x, routing, batch)
        shared = shared or self._start_shared(x, batch)
        received = self.dispatcher.receive(dispatched, batch)
        return self.dispatcher.combine(self.experts(received), received, dispatched, shared)

    def _start_shared(self, x: Normed, batch: Batch) -> Shared:
        return beside(partial(self._shared, x, batch), x.values, batch) if self._shared else None

    def _run_lone_token(self, x: Normed, batch: Batch) -> Tensor | Terms:
        """The shared experts are fused, so the token does not travel."""
        route = self.router.arguments(self.dispatcher.targets(batch), batch)
        routing, outputs = self.experts.run_lone_token(x.values, self.router.weight, route, batch.scratch)
        dispatched = self.dispatcher.dispatch(x, routing, batch)
        return self.dispatcher.combine(outputs, self.dispatcher.receive(dispatched, batch), dispatched)

    def _run_micro_batches(self, x: Normed, batch: Batch) -> Tensor:
        """With all-to-all. Around a gather it is the residual that splits the tokens."""
        dispatcher = self.dispatcher
        batches = batch.micro_batches
        if self.router.table is not None:
            ids = split_tokens(batch.own_ids(), len(batches))
            batches = tuple(replace(each, router_ids=ids[part]) for part, each in enumerate(batches))
        own = split_tokens(x.values, len(batches))
        routings = [self.router(own[part], dispatcher.targets(each), each) for part, each in enumerate(batches)]

        def dispatch(part: int) -> tuple[ExpertInput, Dispatched]:
            dispatched = dispatcher.dispatch(Normed(own[part]), routings[part], batches[part])
            return dispatcher.receive(dispatched, batches[part]), dispatched

        def compute(_: int, sent: tuple[ExpertInput, Dispatched]) -> Tensor:
            return self.experts(sent[0])

        def combine(_: int, sent: tuple[ExpertInput, Dispatched], outputs: Tensor) -> Tensor:
            total = dispatcher.combine(outputs, *sent)
            assert isinstance(total, Tensor)
            return total

        wait = overlap(range(len(batches)), own.device, send=dispatch, compute=compute, send_back=combine)
        shared = self._shared(x, batch) if self._shared else None  # while the last results travel
        total = join_tokens(wait())
        return total if shared is None else total.add_(shared)
