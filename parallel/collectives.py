"""Moves tokens between layouts. Every block is: enter, compute partial sums, leave.

In plain TP the residual stream is replicated, and leaving is an all-reduce. Otherwise it is
SHARD: each token on one rank. Attention works on GROUP (a replica's tokens on its tp ranks), and MLPs
on GLOBAL (all tokens everywhere). Every replica has the same number of tokens, a multiple of tp.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.backend import batch_invariant

from .groups import PATIENCE, open_store
from .layout import Layout

Group = dist.ProcessGroup | None  # None stands for this rank alone

# Newer torch releases renamed these two, and warn at the old names.
_all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _gather(x: Tensor, group: Group) -> Tensor:
    if group is None:
        return x
    out = x.new_empty(group.size() * x.shape[0], *x.shape[1:])
    _all_gather_into(out, x, group=group)
    return out


def _sums_in_order(group: dist.ProcessGroup) -> bool:
    """NCCL's order of adding varies with a tensor's size and a token's place in it. Two terms have no order."""
    return batch_invariant() and group.size() > 2


def _reduce_scatter(x: Tensor, group: Group) -> Tensor:
    if group is None:
        return x
    if _sums_in_order(group):
        terms = torch.empty_like(x)
        dist.all_to_all_single(terms, x, group=group)
        return functools.reduce(torch.add, terms.chunk(group.size()))
    out = x.new_empty(x.shape[0] // group.size(), *x.shape[1:])
    _reduce_scatter_into(out, x, group=group)
    return out


def _all_reduce(x: Tensor, group: Group) -> Tensor:
    if group is None:
        return x
    if _sums_in_order(group):
        padded = F.pad(x.flatten(), (0, -x.numel() % group.size()))
        return _gather(_reduce_scatter(padded, group), group)[: x.numel()].view(x.shape)
    dist.all_reduce(x, group=group)
    return x


class Collectives:
    def __init__(self, layout: Layout, world: Group = None, replica: Group = None) -> None:
        self.layout = layout
        self.world_group, self._replica = world, replica
        self.sharded = layout.sequence_parallel
        self.gathers_for_attention = self.sharded and layout.tp > 1

    @classmethod
    def connect(cls, layout: Layout, device: torch.device, rendezvous: str) -> "Collectives":
        if layout.world == 1:
            return cls(layout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        url, store = (rendezvous, None) if rendezvous.startswith("file:") else (None, open_store(rendezvous))
        dist.init_process_group(backend, url, PATIENCE, layout.world, layout.rank, store)
        return cls.over(layout, device, dist.group.WORLD, lambda: dist.new_subgroups(layout.tp, timeout=PATIENCE)[0])

    @classmethod
    def over(cls, layout: Layout, device: torch.device, world: Group, replica: Callable[[], Group]) -> "Collectives":
        """`replica` makes the group of this rank's replica, if the layout needs one."""
        if (
            layout.moe_dispatch == "all-to-all"
        ):  # NCCL connects pairs of ranks, and takes memory for that, at the first exchange
            nothing = torch.zeros(layout.world, device=device)
            dist.all_to_all_single(nothing.clone(), nothing, group=world)
        if layout.tp == 1 or layout.dp == 1:
            return cls(layout, world, world if layout.tp > 1 else None)
        return cls(layout, world, replica())

    def enter_attention(self, x: Tensor) -> Tensor:
        return _gather(x, self._replica) if self.sharded else x

    def leave_attention(self, partial: Tensor) -> Tensor:
        return (_reduce_scatter if self.sharded else _all_reduce)(partial, self._replica)

    def own_tokens(self, x: Tensor) -> Tensor:
        """Undo `enter_attention`."""
        return x.chunk(self.layout.tp)[self.layout.tp_rank] if self.gathers_for_attention else x

    def dp_gather(self, x: Tensor) -> Tensor:
        """Enter an MLP."""
        return _gather(x, self.world_group) if self.sharded else x

    def start_gather(self, x: Tensor) -> tuple[Tensor, dist.Work]:
        """Every rank's x, once the work has been waited for."""
        out = x.new_empty(self.layout.world * x.shape[0], *x.shape[1:])
        return out, _all_gather_into(out, x, group=self.world_group, async_op=True)

    def dp_scatter(self, partial: Tensor) -> Tensor:
        """Leave an MLP."""
        return (_reduce_scatter if self.sharded else _all_reduce)(partial, self.world_group)

    def gather_vocabulary(self, mine: Tensor, out: Tensor) -> None:
        """Join the replica's [tokens, slice of the vocabulary] into `out`."""
        ranks = range(self.layout.tp)
        widths = [len(replace(self.layout, rank=rank).vocabulary(out.shape[1])) for rank in ranks]
        parts = _gather(F.pad(mine, (0, max(widths) - mine.shape[1]))[None], self._replica)
        torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1, out=out)

    def summed(self, x: Tensor) -> Tensor:
        return _all_reduce(x, self.world_group)

    def least(self, value: int, device: torch.device) -> int:
        """The smallest `value` of any rank. For start-up: it waits for the device."""
        return int(_gather(torch.tensor([value], device=device), self.world_group).min())
