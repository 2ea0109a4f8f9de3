"""The collectives of one group of ranks. Tensors are split and joined along their first axis."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Arriving = Callable[[], Tensor]  # a collective under way; the call waits for its result

# Newer torch releases renamed these two, and warn at the old names.
_all_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_into = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Communicator:
    """The interface, and the group that has one rank."""

    size = 1

    def all_gather(self, x: Tensor) -> Tensor:
        return x

    def start_all_gather(self, x: Tensor) -> Arriving:
        gathered = self.all_gather(x)
        return lambda: gathered

    def all_reduce(self, x: Tensor) -> Tensor:
        """May overwrite x."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return x

    def all_gather_uneven(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        """Each rank's x has counts[rank] rows, and `out` has their sum."""
        out.copy_(x)

    def reduce_scatter_uneven(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        """x has sum(counts) rows, and may be overwritten. Each rank's `out` has counts[rank]."""
        out.copy_(x)

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """`sent` and `received` are the rows for and from each rank; without them, all have the same."""
        return x

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Arriving:
        arrived = self.all_to_all(x, sent, received)
        return lambda: arrived


ALONE = Communicator()


def _after(work: dist.Work, result: Tensor) -> Arriving:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait


class TorchCommunicator(Communicator):
    """NCCL or gloo."""

    def __init__(self, group: dist.ProcessGroup, *, batch_invariant: bool) -> None:
        self.group = group
        self.size = group.size()
        # NCCL's order of adding varies with a tensor's size and a token's index in it. Two terms have no order.
        self._sums_in_rank_order = batch_invariant and self.size > 2

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * x.shape[0], *x.shape[1:])
        _all_gather_into(out, x, group=self.group)
        return out

    def start_all_gather(self, x: Tensor) -> Arriving:
        out = x.new_empty(self.size * x.shape[0], *x.shape[1:])
        return _after(_all_gather_into(out, x, group=self.group, async_op=True), out)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._sums_in_rank_order:
            padded = F.pad(x.flatten(), (0, -x.numel() % self.size))
            return self.all_gather(self.reduce_scatter(padded))[: x.numel()].view(x.shape)
        dist.all_reduce(x, group=self.group)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if self._sums_in_rank_order:
            return functools.reduce(torch.add, self.all_to_all(x).chunk(self.size))
        out = x.new_empty(x.shape[0] // self.size, *x.shape[1:])
        _reduce_scatter_into(out, x, group=self.group)
        return out

    def all_gather_uneven(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        """A broadcast from each rank: NCCL runs them as one, and gloo has no such call."""
        parts = out.split(counts)
        if len(set(counts)) == 1:
            _all_gather_into(out, x, group=self.group)
        elif x.is_cuda:
            dist.all_gather(list(parts), x, group=self.group)
        else:
            parts[self.group.rank()].copy_(x)
            for rank in filter(counts.__getitem__, range(self.size)):
                dist.broadcast(parts[rank], group=self.group, group_src=rank)

    def reduce_scatter_uneven(self, x: Tensor, counts: list[int], out: Tensor) -> None:
        parts = x.split(counts)
        if len(set(counts)) == 1:
            _reduce_scatter_into(out, x, group=self.group)
        elif x.is_cuda:
            dist.reduce_scatter(out, list(parts), group=self.group)
        else:
            for rank in filter(counts.__getitem__, range(self.size)):
                dist.reduce(parts[rank], group=self.group, group_dst=rank)
            out.copy_(parts[self.group.rank()])

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        if received is None:
            out = torch.empty_like(x)
            dist.all_to_all_single(out, x, group=self.group)
        else:
            out = x.new_empty(sum(received), *x.shape[1:])
            dist.all_to_all_single(out, x, received, sent, group=self.group)
        return out

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Arriving:
        out = x.new_empty(sum(received), *x.shape[1:])
        return _after(dist.all_to_all_single(out, x, received, sent, group=self.group, async_op=True), out)
