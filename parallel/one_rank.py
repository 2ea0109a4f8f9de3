"""Rank 0 without its peers, for `bench --one-rank`: collectives that give the right shapes and are counted.

Values matter too, because routing decides which experts are read. So each absent rank seems to have as many tokens
as this one, but other ones.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .all_to_all import AllToAll, held_experts
from .collectives import Collectives, Scope
from .communicator import ALONE, Communicator
from .layout import Layout


@dataclass
class Traffic:
    collectives: int = 0
    bytes: int = 0  # of each collective, the larger of its input and its output

    def count(self, x: Tensor) -> Tensor:
        self.collectives += 1
        self.bytes += x.nbytes
        return x


class _Echo(Communicator):
    """Peers add nothing to a sum, and send what this rank sends."""

    def __init__(self, size: int, traffic: Traffic) -> None:
        self.size = size
        self._traffic = traffic

    def all_gather(self, x: Tensor) -> Tensor:
        return self._traffic.count(torch.cat([x] * self.size))

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._traffic.count(x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._traffic.count(x)[: len(x) // self.size]

    def reduce_scatter_uneven(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        out.copy_(self._traffic.count(x)[: len(out)])

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        assert sent == received
        return self._traffic.count(x)


class _MirroredAllToAll(AllToAll):
    """Rank r's tokens choose this rank's experts as this rank's tokens choose r's."""

    def _received(
        self, arrived: Tensor, fields: Sequence[Tensor], experts: int, counts: list[int] | None = None
    ) -> list[Tensor]:
        topk_ids, *rest = super()._received(arrived, fields, experts)
        starts = held_experts(self._layout, experts, topk_ids.device)[:, :1]
        # Ids that turn negative are other ranks' experts.
        if counts is None:
            topk_ids = (topk_ids.unflatten(0, (len(starts), -1)) - starts[:, None]).flatten(0, 1)
        elif any(counts):
            topk_ids = topk_ids - starts.repeat_interleave(topk_ids.new_tensor(counts), dim=0)
        return [topk_ids, *rest]


@functools.cache
def _signs(ranks: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[ranks, 1, width], with ones for rank 0."""
    signs = 2 * torch.randint(2, (ranks, 1, width), generator=torch.Generator().manual_seed(0)) - 1
    signs[0] = 1
    return signs.to(device, dtype)


class OneRankCollectives(Collectives):
    def __init__(self, layout: Layout) -> None:
        self.traffic = Traffic()
        world = _Echo(layout.world, self.traffic) if layout.world > 1 else ALONE
        replica = _Echo(layout.tp, self.traffic) if layout.tp > 1 else ALONE
        super().__init__(layout, world, world if layout.dp == 1 else replica)

    def gather(self, x: Tensor, scope: Scope, live: Tensor) -> Tensor:
        """With its columns' signs flipped at random, a token keeps its norm and is routed anew."""
        if not self.gathers(scope):
            return x
        signs = _signs(self.groups[scope].size, x.shape[1], x.dtype, x.device)
        return self.traffic.count((x * signs).flatten(0, 1))

    def gather_live(self, x: Tensor, live: Tensor, counts: list[int], out: Tensor) -> None:
        """Rank 0 has the most tokens."""
        signs = _signs(len(counts), x.shape[1], x.dtype, x.device)
        out = self.traffic.count(out[: sum(counts)])
        if len(set(counts)) == 1:
            torch.mul(x[: counts[0]], signs, out=out.unflatten(0, (len(counts), -1)))
        else:
            torch.cat([part[:count] for part, count in zip(x[: counts[0]] * signs, counts, strict=True)], out=out)

    def new_all_to_all(self, live: Tensor, tokens: int, *, exact: bool) -> AllToAll:
        return _MirroredAllToAll(self.layout, self.world, live, tokens, exact=exact)
