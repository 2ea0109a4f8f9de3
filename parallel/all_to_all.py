"""All-to-all dispatch and combine: a rank's tokens travel to the ranks that hold their experts, and come back summed.

A token goes to a rank once, however many of its experts are there. *Exact* dispatch sends it nowhere else,
and for that the ranks exchange their counts and sync with the device. *Padded* dispatch, for CUDA graphs,
has room for every token on every rank: it is an all-gather and a reduce-scatter, and needs no counts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .communicator import Communicator
from .layout import Layout, shard_range

ALIGN = 16  # bytes; each field starts on a multiple of it


def packed_bytes(fields: Sequence[Tensor]) -> int:
    """Of one token."""
    return _pack([field[:1] for field in fields]).shape[1]


def _pack(fields: Sequence[Tensor]) -> Tensor:
    """[tokens, bytes], for one collective instead of one for each field."""
    parts = [field.reshape(-1).view(torch.uint8).view(field.shape[0], -1) for field in fields]
    return torch.cat([F.pad(part, (0, -part.shape[1] % ALIGN)) if part.shape[1] % ALIGN else part for part in parts], 1)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    sizes = [field.shape[1] * field.element_size() for field in like]
    parts = packed.split([size + -size % ALIGN for size in sizes], dim=1)
    return [
        part[:, :size].view(field.dtype).clone(memory_format=torch.contiguous_format)
        for part, size, field in zip(parts, sizes, like, strict=True)
    ]


@functools.cache
def held_experts(layout: Layout, experts: int, device: torch.device) -> Tensor:
    """[ranks, (first, end)] of the physical `experts`."""
    held = [shard_range(experts, layout.ep, layout.of_rank(rank).ep_rank) for rank in range(layout.world)]
    return torch.tensor([(each.start, each.stop) for each in held], dtype=torch.int32, device=device)


class Exchange(NamedTuple):
    """One layer's tokens, from dispatch on."""

    receive: Callable[[], list[Tensor]]  # waits for the fields of the tokens that come to this rank
    combine: Callable[[Tensor], Tensor]  # from this rank's results for those, to the sum over ranks for its own


class AllToAll:
    """One step's way to the experts and back."""

    def __init__(self, layout: Layout, group: Communicator, live: Tensor, tokens: int, *, exact: bool) -> None:
        self._layout = layout
        self._group = group
        self._exact = exact
        # [1]: this rank's own tokens before its padding
        self.live = live[layout.replica : layout.replica + 1] - layout.tp_rank * tokens // layout.tp

    def dispatch(self, fields: Sequence[Tensor], experts: int) -> Exchange:
        """Start to send `fields`, each [tokens, width]. The first is the physical top-k ids, negative for no expert."""
        topk_ids = fields[0]
        packed = _pack(fields)
        if not self._exact:
            arriving = self._group.start_all_gather(packed)
            return Exchange(lambda: self._received(arriving(), fields, experts), self._group.reduce_scatter)
        wanted = self._wanted_by_ranks(topk_ids, experts)
        counts = wanted.sum(1)
        sent, received = torch.stack([counts, self._group.all_to_all(counts)]).tolist()
        tokens = (~wanted).flatten().argsort(stable=True)[: sum(sent)] % len(topk_ids)  # rank after rank
        arriving = self._group.start_all_to_all(packed[tokens], sent, received)

        def combine(results: Tensor) -> Tensor:
            returned = self._group.all_to_all(results[: sum(received)], sent=received, received=sent)
            total = results.new_zeros(len(topk_ids), results.shape[1])
            for own, terms in zip(tokens.split(sent), returned.split(sent), strict=True):
                total.index_add_(0, own, terms)  # no token twice in one call, so the sum is in rank order
            return total

        return Exchange(lambda: self._received(arriving(), fields, experts, received), combine)

    def _received(
        self, arrived: Tensor, fields: Sequence[Tensor], experts: int, counts: list[int] | None = None
    ) -> list[Tensor]:
        """`counts` are the tokens from each rank, in exact dispatch."""
        if not len(arrived):  # kernels need a token to run on: this one has no experts
            topk_ids, *rest = (field[:1] for field in fields)
            arrived = _pack([topk_ids.clamp(max=-1), *rest])
        return _unpack(arrived, fields)

    def _wanted_by_ranks(self, topk_ids: Tensor, experts: int) -> Tensor:
        """[ranks, tokens]"""
        layout = self._layout
        share, extra = divmod(experts, layout.ep)  # the first `extra` groups have one more
        groups = torch.where(topk_ids < extra * (share + 1), topk_ids // (share + 1), (topk_ids - extra) // share)
        ranks = torch.arange(layout.world, device=topk_ids.device)
        return (groups == ranks[:, None, None] // layout.expert_tp).any(2)
