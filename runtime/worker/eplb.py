"""Expert-parallel load balancing (EPLB): the experts' load, and moving them between ranks to even it out.

All ranks call each method together, between two steps. Weights and tables change in place, so graphs stay valid.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from latentserve.models.layers.moe.experts import Experts
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.eplb import Placement, balanced, group_of_experts, initial_placement, logical_to_physical


class Eplb:
    def __init__(self, collectives: Collectives, layers: list[Experts]) -> None:
        self._world = collectives.world
        self._layout = collectives.layout
        self._layers = layers

    def reset_load(self) -> None:
        for experts in self._layers:
            experts.load.zero_()

    def load(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Tokens since the last rebalancing: [layers, logical experts] and [layers, expert groups]."""
        if not self._layers:
            return np.zeros((0, 0), np.int64), np.zeros((0, 0), np.int64)
        first = self._layers[0]
        held = first.held
        mine = first.load.new_zeros(len(self._layers), len(first.placement))
        if self._layout.rank % self._layout.expert_tp == 0:  # a group's ranks count the same tokens
            mine[:, held.start : held.stop] = torch.stack([experts.load[: len(held)] for experts in self._layers])
        by_physical = self._world.all_reduce(mine).cpu().numpy()
        groups = group_of_experts(len(first.placement), self._layout.ep)
        by_logical = [
            np.bincount(experts.placement, row) for experts, row in zip(self._layers, by_physical, strict=True)
        ]
        by_group = [np.bincount(groups, row) for row in by_physical]
        return np.array(by_logical, np.int64), np.array(by_group, np.int64)

    def rebalance(self) -> int:
        """Returns how many physical experts got another logical one."""
        by_logical, _ = self.load()
        moved = sum(
            self._move(experts, balanced(experts.placement, load, self._layout.ep))
            for experts, load in zip(self._layers, by_logical, strict=True)
        )
        self.reset_load()
        return moved

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Inside, experts stand where the checkpoint's loader writes them."""
        layout = self._layout
        placements = [experts.placement for experts in self._layers]
        for experts in self._layers:
            physical = len(experts.placement)
            self._move(experts, initial_placement(physical - layout.redundant_experts, physical, layout.ep))
        try:
            yield
        finally:
            for experts, placement in zip(self._layers, placements, strict=True):
                self._move(experts, placement)

    def _move(self, experts: Experts, new: Placement) -> int:
        layout = self._layout
        old = experts.placement
        targets = np.flatnonzero(new != old)
        if not len(targets):
            return 0
        sources = np.unique(old, return_index=True)[1][new[targets]]
        # A rank trades with the ranks that hold the same part of the width in the other groups.
        owner = group_of_experts(len(old), layout.ep) * layout.expert_tp + layout.rank % layout.expert_tp
        leaving = owner[sources] == layout.rank
        coming = np.flatnonzero(owner[targets] == layout.rank)
        coming = coming[np.argsort(owner[sources[coming]], kind="stable")]
        sent = np.bincount(owner[targets[leaving]], minlength=layout.world).tolist()
        received = np.bincount(owner[sources[coming]], minlength=layout.world).tolist()
        first = experts.held.start
        for tensor in experts.tensors():
            tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            outgoing = tensor[sources[leaving] - first].contiguous()
            tensor[targets[coming] - first] = self._world.all_to_all(outgoing, sent, received)
        assert experts.table is not None
        experts.table.copy_(torch.from_numpy(logical_to_physical(new)))
        experts.placement = new
        return len(targets)
