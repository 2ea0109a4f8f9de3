"""The router: which experts each token takes, and with what weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.matmul import matmul
from latentserve.kernels.routing import Assignment, Hashed, LocalExperts, Route, RoutingRule, route

from ...batch import Batch
from ...loading.weights import Copy, Typical, Weights


class Targets(NamedTuple):
    """What a dispatcher asks of the routing."""

    experts: LocalExperts  # the physical experts to list tokens for
    live: Tensor  # the tokens are len(live) equal parts, each with this many before its padding
    load: Tensor | None  # the statistic to count them in


def hash_table(weights: Weights, name: str, shape: tuple[int, int], experts: int) -> Tensor:
    """The experts of each token id: [vocab, top_k]."""
    table = weights.empty(*shape, dtype=torch.int32)
    weights.expect(name, shape, dtypes=("I64", "I32"), typical=Typical(below=experts))
    weights.copies.append(Copy(name, (), table))
    return table


class Router:
    def __init__(
        self,
        weights: Weights,
        rule: RoutingRule,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        table: Tensor | None = None,
    ) -> None:
        """`weight` is [routed and identity experts, hidden]. `bias`, in fp32, shifts the choice but not the weights.

        A `table` from `hash_table` makes the choice instead.
        """
        self.rule = rule
        self.table = table
        self.weight = weight
        self._bias = bias
        self.hidden = weight.shape[1]
        self._batch_invariant = weights.batch_invariant
        self.routed_experts = len(weight) - rule.identity_experts

    def tokens_per_expert(self, tokens: int) -> float:
        """Under uniform routing."""
        return tokens * self.rule.top_k / len(self.weight)

    def logits(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=torch.float32)
        matmul(x, self.weight, out, batch_invariant=self._batch_invariant)
        return out

    def arguments(self, targets: Targets, batch: Batch) -> Route:
        counts = batch.scratch.zeros(len(targets.experts))
        record = batch.routed_experts.get(self)
        hashed = None
        if self.table is not None:
            hashed = Hashed(batch.own_ids() if batch.router_ids is None else batch.router_ids, self.table)
        return Route(self._bias, self.rule, targets.experts, targets.live, counts, targets.load, record, hashed)

    def __call__(self, x: Tensor, targets: Targets, batch: Batch) -> Assignment:
        logits = self.logits(x) if batch.router_logits is None else batch.router_logits
        return route(logits, *self.arguments(targets, batch))
