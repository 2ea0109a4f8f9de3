"""The experts' load, and moving experts between ranks to even it out.

All ranks call each method together, between two steps. Weights and tables change in place, so graphs stay valid.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from latentserve.models.decoder import ExpertCounts
from latentserve.models.layers.moe import MixtureOfExperts
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.eplb import Experts, balanced, first_placement, group_of_places, lookup_table


class Balance:
    def __init__(self, collectives: Collectives, counts: list[ExpertCounts]) -> None:
        self._collectives, self._layout, self._counts = collectives, collectives.layout, counts
        self._mixtures = [mixture for part in counts for mixture in part.mixtures]
        places = len(self._mixtures[0].placement) if self._mixtures else 0
        self._by_place = np.zeros((len(self._mixtures), places), np.int64)

    def forget(self) -> None:
        for part in self._counts:
            part.take()
        self._by_place[:] = 0

    def load(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Tokens since the last rebalancing: [layers, experts] and [layers, expert groups]."""
        if not self._mixtures:
            return self._by_place, self._by_place
        held, taken = self._mixtures[0].places, [part.take() for part in self._counts if part.mixtures]
        recent = taken[0].new_zeros(self._by_place.shape)
        if self._layout.rank % self._layout.expert_tp == 0:  # a group's ranks count the same tokens
            recent[:, held.start : held.stop] = torch.cat([part[:, : len(held)] for part in taken])
        self._by_place += self._collectives.summed(recent).cpu().numpy()
        groups = group_of_places(self._by_place.shape[1], self._layout.ep)
        rows = list(zip(self._mixtures, self._by_place, strict=True))
        by_expert = np.array([np.bincount(mixture.placement, row) for mixture, row in rows], np.int64)
        return by_expert, np.array([np.bincount(groups, row) for _, row in rows], np.int64)

    def rebalance(self) -> int:
        """Returns how many places got another expert."""
        moved = sum(
            self._move(mixture, balanced(mixture.placement, load, self._layout.ep))
            for mixture, load in zip(self._mixtures, self.load()[0], strict=True)
        )
        self.forget()
        return moved

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Inside, experts stand where the checkpoint's loader writes them."""
        placements = [mixture.placement for mixture in self._mixtures]
        places, layout = self._by_place.shape[1], self._layout
        for mixture in self._mixtures:
            self._move(mixture, first_placement(places - layout.redundant_experts, places, layout.ep))
        try:
            yield
        finally:
            for mixture, placement in zip(self._mixtures, placements, strict=True):
                self._move(mixture, placement)

    def _move(self, mixture: MixtureOfExperts, new: Experts) -> int:
        old, layout = mixture.placement, self._layout
        targets = np.flatnonzero(new != old)
        if not len(targets):
            return 0
        sources = np.unique(old, return_index=True)[1][new[targets]]
        # A rank trades with the ranks that hold the same part of the width in the other groups.
        owner = group_of_places(len(old), layout.ep) * layout.expert_tp + layout.rank % layout.expert_tp
        leaving, coming = owner[sources] == layout.rank, np.flatnonzero(owner[targets] == layout.rank)
        coming = coming[np.argsort(owner[sources[coming]], kind="stable")]
        sent, received = (
            np.bincount(owner[places], minlength=layout.world).tolist()
            for places in (targets[leaving], sources[coming])
        )
        first = mixture.places.start
        for tensor in mixture.expert_tensors:
            tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            outgoing, incoming = (
                tensor[sources[leaving] - first].contiguous(),
                tensor.new_empty(len(coming), *tensor.shape[1:]),
            )
            dist.all_to_all_single(incoming, outgoing, received, sent, self._collectives.world_group)
            tensor[targets[coming] - first] = incoming
        assert mixture.table is not None
        mixture.table.copy_(torch.from_numpy(lookup_table(new)))
        mixture.placement = new
        return len(targets)
