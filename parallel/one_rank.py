"""Rank 0 without its peers, for `bench --one-rank`: collectives that give the right shapes and are counted.

Values matter too, because routing decides which experts are read. So each absent rank seems to have as many tokens
as this one, but other ones.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.sampling import TOKEN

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


@functools.cache
def _columns(ranks: int, width: int, shuffled: int, device: torch.device) -> Tensor:
    """[ranks, 1, width]: all columns, the first `shuffled` in an order of each rank's own. Rank 0 keeps theirs."""
    generator = torch.Generator().manual_seed(0)
    columns = torch.arange(width).repeat(ranks, 1, 1)
    for order in columns[1:, 0]:
        order[:shuffled] = torch.randperm(shuffled, generator=generator)
    return columns.to(device)


def _make_up(x: Tensor, logits: int, out: Tensor) -> Tensor:
    """Fill `out` [ranks, tokens, width] with tokens that have the norms of x's, and are routed anew.

    Rows that bring their `logits` have those shuffled. The others have their columns' signs flipped at random.
    """
    ranks, _, width = out.shape
    if logits:
        return torch.gather(x.expand_as(out), 2, _columns(ranks, width, logits, x.device).expand_as(out), out=out)
    return torch.mul(x, _signs(ranks, width, x.dtype, x.device), out=out)


class OneRankCollectives(Collectives):
    def __init__(self, layout: Layout) -> None:
        self.traffic = Traffic()
        world = _Echo(layout.world, self.traffic) if layout.world > 1 else ALONE
        replica = _Echo(layout.tp, self.traffic) if layout.tp > 1 else ALONE
        super().__init__(layout, world, world if layout.dp == 1 else replica)

    def gather(self, x: Tensor, scope: Scope, live: Tensor, *, logits: int = 0) -> Tensor:
        if not self.gathers(scope):
            return x
        out = x.new_empty(self.groups[scope].size, *x.shape)
        return self.traffic.count(_make_up(x, logits, out).flatten(0, 1))

    def gather_live(self, x: Tensor, live: Tensor, counts: list[int], out: Tensor, *, logits: int = 0) -> None:
        """Rank 0 has the most tokens."""
        x = x[: counts[0]]
        out = self.traffic.count(out[: sum(counts)])
        if len(set(counts)) == 1:
            _make_up(x, logits, out.unflatten(0, (len(counts), -1)))
        else:
            parts = _make_up(x, logits, x.new_empty(len(counts), *x.shape))
            torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)], out=out)

    def gather_samples(self, drawn: Tensor, vocab_size: int) -> Tensor:
        """Each row gets a token of its own, in this rank's shard. Other ids would embed as zeros, and route alike."""
        samples = super().gather_samples(drawn, vocab_size)
        rows = torch.arange(len(samples), dtype=samples.dtype, device=samples.device)
        samples[:, TOKEN].add_(rows).remainder_(len(self.layout.vocabulary(vocab_size)))
        return samples

    def new_all_to_all(self, live: Tensor, tokens: int, *, exact: bool) -> AllToAll:
        return _MirroredAllToAll(self.layout, self.world, live, tokens, exact=exact)
