"""DP attention's steps with prefill: MLPs and experts run on all replicas' live tokens, packed without padding.

The gather and the reduce move exactly those tokens, so they stay outside the graphs. Between them each sublayer has
a small graph for each bucket of the total, in a pool apart from that of the step's own graph, which is under way.
"""

import itertools
from functools import partial

import torch
from torch import Tensor

from latentserve.models.batch import Batch
from latentserve.models.decoder import Decoder
from latentserve.models.layers.moe import Router
from latentserve.models.layers.residual import Sublayer
from latentserve.parallel.collectives import Scope
from latentserve.parallel.overlap import live_in, overlap
from latentserve.runtime.messages import Header
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import packed_buckets, packed_tokens

from .graphs import Graphs, unowned


class PackedMlps:
    """`routed_experts` has the routers' records for each micro-batch that a step can have."""

    def __init__(self, settings: Settings, model: Decoder, routed_experts: list[dict[Router, Tensor]]) -> None:
        self._settings = settings
        self._routed_experts = routed_experts
        self._collectives = model.collectives
        self._overlapping = model.collectives.for_overlap()
        self._device = model.weights.device
        self._sublayers = [sublayer for sublayer in model.sublayers if sublayer.scope is Scope.WORLD]
        self._buckets = packed_buckets(settings)
        # Graphs read and write fixed memory, so each micro-batch has graphs of its own.
        parts = len(routed_experts)
        self._hidden = model.config.hidden_size
        extra = max((sublayer.wire.extra_columns for sublayer in self._sublayers), default=0)
        self.tokens = model.embedding.new_zeros(parts, max(self._buckets, default=0), self._hidden + extra)
        self._totals = [torch.zeros(1, dtype=torch.int32, device=self._device) for _ in range(parts)]
        # By micro-batch, the live tokens: of each replica on the device, and of each rank on the host.
        self._live: dict[int, Tensor] = {}
        self._counts: dict[int, list[int]] = {}
        self._graphs = Graphs(self._device)
        self._outputs: dict[tuple[Sublayer, int, int], Tensor] = {}  # of the graphs; valid until the next one runs

    def begin(self, header: Header, live: Tensor) -> None:
        """Before a pass. A micro-batch with no live token on any rank is left out."""
        parts = self._settings.micro_batches(header.num_tokens)
        self._live = {}
        self._counts = {}
        for part in range(min(parts, max(header.live))):
            by_replica = [live_in(part, parts, count) for count in header.live]
            self._live[part] = live_in(part, parts, live)
            self._counts[part] = self._collectives.live_counts(by_replica, header.num_tokens // parts)
            self._totals[part].fill_(sum(by_replica))

    def run(self, sublayer: Sublayer, x: Tensor, out: Tensor) -> None:
        """Set the live tokens of `out` to the sublayer's whole result for those of `x`. Both are by micro-batch."""
        wire = sublayer.wire
        counts = self._counts
        collectives = self._overlapping if len(counts) > 1 else self._collectives

        def gather(part: int) -> None:
            rows = wire.rows_in(self.tokens[part], self._hidden)
            collectives.gather_live(x[part], self._live[part], counts[part], rows, logits=wire.logits)

        def compute(part: int, _: None) -> Tensor:
            total = sum(counts[part])
            partial_sum = self._replay(sublayer, packed_tokens(total), part)
            return partial_sum[:total].clone() if part + 1 in counts else partial_sum  # the next graph reuses it

        def reduce(part: int, _: None, partial_sum: Tensor) -> None:
            collectives.reduce_live(partial_sum, self._live[part], counts[part], out[part])

        overlap(list(counts), self._device, send=gather, compute=compute, send_back=reduce)()

    def capture(self) -> None:
        """Largest first, so that the others fit into its memory."""
        for tokens, sublayer, part in itertools.product(
            reversed(self._buckets), self._sublayers, range(len(self.tokens))
        ):
            key = sublayer, tokens, part
            self._outputs[key] = unowned(self._graphs.capture(key, partial(self._launch, *key)))

    def drop_graphs(self) -> None:
        self._graphs.clear()
        self._outputs = {}

    def _replay(self, sublayer: Sublayer, tokens: int, part: int) -> Tensor:
        key = sublayer, tokens, part
        if key not in self._outputs:
            return self._launch(*key)
        self._graphs.replay(key)
        return self._outputs[key]

    def _launch(self, sublayer: Sublayer, tokens: int, part: int) -> Tensor:
        batch = Batch.for_mlps(self._totals[part], self._collectives, self._routed_experts[part])
        wire = sublayer.wire
        output = sublayer(*wire.unpack(wire.rows_in(self.tokens[part], self._hidden)[:tokens], batch))
        assert isinstance(output, Tensor), "terms are summed before they cross a link"
        return output
