"""How tokens reach their experts, and how the outputs come back. A dispatcher keeps nothing of a call."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from latentserve.kernels.act_quant import QuantizedActs, quantize_activations
from latentserve.kernels.experts import moe_sum
from latentserve.kernels.norm import Normed, Terms
from latentserve.kernels.routing import Assignment, LocalExperts, assign
from latentserve.parallel.all_to_all import Exchange
from latentserve.parallel.collectives import Scope
from latentserve.parallel.layout import Layout

from ...batch import Batch
from .experts import ExpertInput, Experts
from .router import Router, Targets

Shared = Callable[[], Tensor] | None  # it waits for the output of a shared expert that runs apart


class Dispatched(NamedTuple):
    """The tokens that this rank routed."""

    x: Normed
    routing: Assignment
    exchange: Exchange | None = None  # if they travel


class Dispatcher(Protocol):
    scope: Scope

    def targets(self, batch: Batch) -> Targets: ...

    def dispatch(self, x: Normed, routing: Assignment, batch: Batch) -> Dispatched:
        """Send the tokens. Other work can run until `receive`."""

    def receive(self, dispatched: Dispatched, batch: Batch) -> ExpertInput: ...

    def combine(
        self, outputs: Tensor, received: ExpertInput, dispatched: Dispatched, shared: Shared = None
    ) -> Tensor | Terms:
        """From the experts' outputs to the sublayer's."""


class GatherDispatcher:
    """Every rank has all tokens and routes them all. Its experts give a partial sum, which the residual reduces."""

    scope = Scope.WORLD

    def __init__(self, layout: Layout, router: Router, experts: Experts) -> None:
        self._router = router
        self._experts = experts
        self._local = LocalExperts(
            routed=experts.held,
            shared=experts.fused_shared,
            ep_rank=layout.ep_rank,
            ep=layout.ep,
            adds_identity=layout.rank == 0,
            table=experts.table,
        )
        # A lone rank has an output for every pick of a real token, so the next norm can sum them.
        self._leaves_terms = layout.world == 1 and not router.rule.identity_experts

    def targets(self, batch: Batch) -> Targets:
        return Targets(self._local, batch.live, self._experts.load)

    def dispatch(self, x: Normed, routing: Assignment, batch: Batch) -> Dispatched:
        return Dispatched(x, routing)

    def receive(self, dispatched: Dispatched, batch: Batch) -> ExpertInput:
        x = dispatched.x
        return ExpertInput(
            values=x.values,
            quantized=x.quantized_for(self._experts.act_quant),
            assignment=dispatched.routing,
            tokens_per_expert=self._router.tokens_per_expert(len(x.values)),
        )

    def combine(
        self, outputs: Tensor, received: ExpertInput, dispatched: Dispatched, shared: Shared = None
    ) -> Tensor | Terms:
        if self._leaves_terms and not shared:
            return Terms(outputs)
        return moe_sum(outputs, received.values, received.assignment, shared() if shared else None)


class AllToAllDispatcher:
    """A rank routes its own tokens to any physical expert. They travel in 8 bits if the experts take 8 bits."""

    scope = Scope.LOCAL

    def __init__(self, layout: Layout, router: Router, experts: Experts) -> None:
        self._world = layout.world
        self._router = router
        self._experts = experts
        self._all = LocalExperts(range(len(experts.placement)), table=experts.table, copy_offset=layout.rank)

    def targets(self, batch: Batch) -> Targets:
        assert batch.all_to_all
        return Targets(self._all, batch.all_to_all.live, load=None)  # a token is counted where it arrives

    def dispatch(self, x: Normed, routing: Assignment, batch: Batch) -> Dispatched:
        assert batch.all_to_all
        payload = [x.values]
        if act_quant := self._experts.act_quant:
            values, scales = x.quantized_for(act_quant) or quantize_activations(x.values, act_quant)
            payload = [values, scales.T]
        exchange = batch.all_to_all.dispatch([routing.topk_ids, routing.topk_weights, *payload], len(self._all))
        return Dispatched(x, routing, exchange)

    def receive(self, dispatched: Dispatched, batch: Batch) -> ExpertInput:
        assert dispatched.exchange
        own = dispatched.x.values
        held = self._experts.held
        topk_ids, topk_weights, values, *scales = dispatched.exchange.receive()
        return ExpertInput(
            values=own.new_empty(values.shape) if scales else values,
            quantized=QuantizedActs(values, scales[0].T.contiguous()) if scales else None,
            assignment=assign(topk_ids, topk_weights, held, batch.scratch.zeros(len(held)), self._experts.load),
            tokens_per_expert=self._router.tokens_per_expert(self._world * len(own)),
        )

    def combine(self, outputs: Tensor, received: ExpertInput, dispatched: Dispatched, shared: Shared = None) -> Tensor:
        assert dispatched.exchange
        total = dispatched.exchange.combine(moe_sum(outputs, received.values, received.assignment))
        if shared:
            total.add_(shared())
        if not self._router.rule.identity_experts:
            return total
        own = dispatched.x.values
        topk_ids = dispatched.routing.topk_ids
        identity_only = dispatched.routing._replace(topk_ids=topk_ids.clamp(max=-1))
        unread = own[:, None].expand(-1, topk_ids.shape[1], -1)  # no pick has an output
        return total.add_(moe_sum(unread, own, identity_only))
