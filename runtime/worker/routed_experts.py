"""Routing replay, on the device: the routers write their choices into one table, which leaves with the step's result.

The table is fixed memory, so graphs of every kind fill it with no further launch. Its rows are the tokens as the MoE
layers see them, which under DP attention are those of all replicas. Each micro-batch has a table.
"""

import torch
from torch import Tensor

from latentserve.kernels.rows import StepTokens
from latentserve.models.decoder import Decoder
from latentserve.models.layers.moe import MixtureOfExperts, Router
from latentserve.parallel.collectives import Scope
from latentserve.parallel.overlap import join_tokens, live_in
from latentserve.runtime.messages import Header
from latentserve.runtime.settings import RoutingShape, Settings
from latentserve.runtime.step_forms import packed_buckets


def _routers(model: Decoder) -> list[tuple[int, Router]]:
    """With their layers' numbers. The MTP layer's is no part of the policy."""
    sublayers = ((index, sublayer) for index, layer in enumerate(model.layers) for sublayer in layer.sublayers)
    return [(index, sublayer.router) for index, sublayer in sublayers if isinstance(sublayer, MixtureOfExperts)]


def routing_shape(model: Decoder) -> RoutingShape | None:
    if not (routers := _routers(model)):
        return None
    _, first = routers[0]
    return RoutingShape(
        moe_layers=[index for index, _ in routers],
        all_layers=len(model.layers),
        top_k=first.rule.top_k,
        dtype="uint8" if first.routed_experts + first.rule.identity_experts <= 256 else "int16",
    )


class RoutingRecorder:
    def __init__(self, settings: Settings, shape: RoutingShape, model: Decoder) -> None:
        self._settings = settings
        self._collectives = model.collectives
        tokens = settings.padded(settings.max_step_tokens)
        rows = max([settings.layout.dp * tokens, *packed_buckets(settings)])
        self._slots = torch.zeros(tokens, dtype=torch.int32, device=model.weights.device)
        words = -(-shape.token_bytes // 4)  # downloads move whole int32
        self._tables = self._slots.new_zeros(settings.most_micro_batches, rows, words)
        routers = [router for _, router in _routers(model)]
        self.columns = [
            dict(zip(routers, table.view(getattr(torch, shape.dtype)).split(shape.top_k, dim=1), strict=False))
            for table in self._tables
        ]

    def note_slots(self, tokens: StepTokens) -> None:
        self._slots[: len(tokens.slot_mapping)] = tokens.slot_mapping

    def results(self, header: Header) -> dict[str, Tensor]:
        """The replica's live tokens, after a step."""
        layout = self._collectives.layout
        live = header.live[layout.replica]
        parts = self._settings.micro_batches(header.num_tokens)
        table = join_tokens([self._replica_s_rows(header, part, parts) for part in range(parts)])
        return {} if layout.tp_rank else {"slots": self._slots[:live], "routed_experts": table[:live]}

    def _replica_s_rows(self, header: Header, part: int, parts: int) -> Tensor:
        """In a micro-batch's table. Those after the live ones mean nothing."""
        layout = self._collectives.layout
        table = self._tables[part]
        tokens = header.num_tokens // parts
        if layout.moe_dispatch == "all-to-all":  # each rank has routed its own share
            return self._collectives.groups[Scope.REPLICA].all_gather(table[: tokens // layout.tp])
        if header.packed:
            return table[sum(live_in(part, parts, live) for live in header.live[: layout.replica]) :][:tokens]
        return table[layout.replica * tokens :][:tokens]
