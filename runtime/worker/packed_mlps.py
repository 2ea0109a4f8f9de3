"""DP attention's steps with prefill: MLPs and experts run on all replicas' live tokens, packed without padding.

The gather and the reduce move exactly those tokens, so they stay outside the graphs. Between them each sublayer has
a small graph for each bucket of the total, in a pool apart from that of the step's own graph, which is under way.
"""

import itertools
from functools import partial

import torch
from torch import Tensor

from latentserve.kernels.rows import StepTokens
from latentserve.models.batch import Batch, Scratch
from latentserve.models.decoder import Decoder
from latentserve.models.layers.moe import Router
from latentserve.models.layers.residual import Sublayer
from latentserve.models.layers.wire import wire_of
from latentserve.parallel.collectives import Scope
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import packed_buckets, packed_tokens

from .graphs import Graphs, unowned


class PackedMlps:
    def __init__(self, settings: Settings, model: Decoder, routed_experts: dict[Router, Tensor]) -> None:
        self._routed_experts = routed_experts
        self._collectives = model.collectives
        self._device = model.weights.device
        self._sublayers = [sublayer for sublayer in model.sublayers if sublayer.scope is Scope.WORLD]
        self._buckets = packed_buckets(settings)
        # Graphs read and write fixed memory.
        self.tokens = model.embedding.new_zeros(max(self._buckets, default=0), model.config.hidden_size)
        self._total = torch.zeros(1, dtype=torch.int32, device=self._device)
        self._live = self._total[:0]
        self._counts: list[int] = []
        self._graphs = Graphs(self._device)
        self._outputs: dict[tuple[Sublayer, int], Tensor] = {}  # of the graphs; each is valid until the next one runs

    def begin(self, live: Tensor, counts: list[int]) -> None:
        """Before a pass with these numbers of live tokens: by replica on the device, and by rank on the host."""
        self._live = live
        self._counts = counts
        self._total.fill_(sum(counts))

    def run(self, sublayer: Sublayer, x: Tensor, out: Tensor) -> None:
        """Set the live tokens of `out` to the sublayer's whole result for those of `x`."""
        counts = self._counts
        key = sublayer, packed_tokens(sum(counts))
        wire = wire_of(sublayer)
        self._collectives.gather_live(x, self._live, counts, wire.rows_in(self.tokens), logits=wire.logits)
        if key in self._outputs:
            self._graphs.replay(key)
            partial_sum = self._outputs[key]
        else:
            partial_sum = self._launch(*key)
        self._collectives.reduce_live(partial_sum, self._live, counts, out)

    def capture(self) -> None:
        """Largest first, so that the others fit into its memory."""
        for tokens, sublayer in itertools.product(reversed(self._buckets), self._sublayers):
            key = sublayer, tokens
            self._outputs[key] = unowned(self._graphs.capture(key, partial(self._launch, *key)))

    def drop_graphs(self) -> None:
        self._graphs.clear()
        self._outputs = {}

    def _launch(self, sublayer: Sublayer, tokens: int) -> Tensor:
        batch = Batch(
            tokens=StepTokens.empty(self._total, 0),
            live=self._total,
            caches={},
            attention={},
            collectives=self._collectives,
            scratch=Scratch(self._device),
            routed_experts=self._routed_experts,
        )
        wire = wire_of(sublayer)
        output = sublayer(*wire.unpack(wire.rows_in(self.tokens)[:tokens], batch))
        assert isinstance(output, Tensor), "terms are summed before they cross a link"
        return output
