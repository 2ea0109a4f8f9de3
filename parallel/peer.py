"""The step's collectives as kernels over peer memory, up to some size for each. The rest stays with NCCL."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.norm import AddNorm, Norm, Normed, Terms
from latentserve.kernels.peer.gather import RoutedTokens, all_gather, dispatch
from latentserve.kernels.peer.mailboxes import Mailboxes, slot_bytes
from latentserve.kernels.peer.reduce import all_reduce, combine, reduce_scatter, reduce_scatter_norm

from .all_to_all import AllToAll, Exchange, held_experts
from .collectives import Collectives, Scope
from .communicator import ALONE
from .layout import Layout

ONE_SHOT_LIMIT = (
    128  # of tokens x (ranks - 2). Beyond it, two-shot should save more on NVLink than its second round costs
)
OVERLAP_LANES = 32  # a lane can fill an SM, and the other micro-batch's GEMMs need the rest
WATCH_SECONDS = 0.5


class Operation(StrEnum):
    ALL_REDUCE = "all-reduce + norm"
    GATHER = "gather"
    SCATTER = "reduce-scatter + norm"
    EXPERTS = "dispatch + combine"


class Peers(NamedTuple):
    """A group whose ranks have mapped each other's buffers."""

    boxes: Mailboxes
    limits: Mapping[Operation, float]  # the most tokens of a rank that take the peer kernel


class PeerAllToAll(AllToAll):
    """The layout of padded dispatch, but only the tokens that a rank's experts want travel, as in exact dispatch."""

    def __init__(self, layout: Layout, boxes: Mailboxes, live: Tensor, tokens: int) -> None:
        super().__init__(layout, ALONE, live, tokens, exact=False)
        self._boxes = boxes

    def dispatch(self, fields: Sequence[Tensor], experts: int) -> Exchange:
        ids, weights, values, *scales = fields
        own = RoutedTokens(ids, weights, values, *(each.T for each in scales))
        came, owners = dispatch(self._boxes, own, held_experts(self._layout, experts, ids.device))
        arrived = [*came[:3], *([] if came.scales is None else [came.scales.T])]
        return Exchange(lambda: arrived, lambda results: combine(self._boxes, results, owners))


class PeerCollectives(Collectives):
    def __init__(self, nccl: Collectives, peers: Mapping[Scope, Peers], *, batch_invariant: bool = False) -> None:
        super().__init__(nccl.layout, nccl.world, nccl.groups[Scope.REPLICA])
        self._peers = peers
        self._batch_invariant = batch_invariant
        self._token = torch.zeros(1, device=next(iter(peers.values())).boxes.buffer.device)

    def gather(self, x: Tensor, scope: Scope, live: Tensor, *, logits: int = 0) -> Tensor:
        if not self.sequence_parallel or not (boxes := self._boxes(scope, Operation.GATHER, len(x), x)):
            return super().gather(x, scope, live)
        out = x.new_empty(boxes.ranks * len(x), x.shape[1])
        all_gather(boxes, x, self._live_in(scope, live), out)
        return out

    def reduce(self, partial: Tensor, scope: Scope, live: Tensor) -> Tensor:
        tokens = len(partial) // self.groups[scope].size
        if not self.sequence_parallel or not (boxes := self._boxes(scope, Operation.SCATTER, tokens)):
            return super().reduce(partial, scope, live)
        out = partial.new_empty(tokens, partial.shape[1])
        reduce_scatter(boxes, partial, self._live_in(scope, live), out)
        return out

    def gather_live(self, x: Tensor, live: Tensor, counts: list[int], out: Tensor, *, logits: int = 0) -> None:
        if boxes := self._boxes(Scope.WORLD, Operation.GATHER, len(x), x):
            return all_gather(boxes, x, live, out, packed=True)
        return super().gather_live(x, live, counts, out)

    def reduce_live(self, partial: Tensor, live: Tensor, counts: list[int], out: Tensor) -> None:
        if boxes := self._boxes(Scope.WORLD, Operation.SCATTER, len(out)):
            return reduce_scatter(boxes, partial, live, out, packed=True)
        return super().reduce_live(partial, live, counts, out)

    def reduce_add_norm(self, partial: Tensor | Terms, scope: Scope, live: Tensor, then: AddNorm) -> Normed:
        if isinstance(partial, Tensor) and self.sequence_parallel:
            if boxes := self._boxes(scope, Operation.SCATTER, len(partial) // self.groups[scope].size):
                return reduce_scatter_norm(boxes, partial, self._live_in(scope, live), then)
        elif isinstance(partial, Tensor) and (boxes := self._boxes(scope, Operation.ALL_REDUCE, len(partial))):
            return all_reduce(boxes, partial, then, two_shot=self._is_two_shot(len(partial), boxes.ranks))
        return super().reduce_add_norm(partial, scope, live, then)

    def reduce_before(self, norm: Norm, partial: Tensor, scope: Scope, live: Tensor) -> Tensor:
        if self.sequence_parallel or not self._boxes(scope, Operation.ALL_REDUCE, len(partial)):
            return self.reduce(partial, scope, live)
        summed = self.reduce_add_norm(partial, scope, live, AddNorm(None, norm)).residual
        assert summed is not None
        return summed

    def new_all_to_all(self, live: Tensor, tokens: int, *, exact: bool) -> AllToAll:
        if boxes := self._boxes(Scope.WORLD, Operation.EXPERTS, tokens // self.layout.tp):
            return PeerAllToAll(self.layout, boxes, live, tokens)
        return super().new_all_to_all(live, tokens, exact=exact)

    def for_overlap(self) -> Collectives:
        """Lanes share nothing, so the two can take turns on the same mailboxes."""
        peers = {
            scope: Peers(replace(boxes, rounds=boxes.rounds[:OVERLAP_LANES]), limits)
            for scope, (boxes, limits) in self._peers.items()
        }
        return PeerCollectives(self, peers, batch_invariant=self._batch_invariant)

    def line_up(self) -> None:
        """NCCL waits on the device for as long as it takes, and the kernels after it start together."""
        self.world.all_reduce(self._token)

    def check_present(self) -> None:
        absent = {
            self.layout.rank - boxes.rank + rank
            for boxes, _ in self._peers.values()
            if (ranks := int(boxes.absent))
            for rank in range(boxes.ranks)
            if ranks >> rank & 1
        }
        if absent:
            names = " and ".join(f"worker {rank}" for rank in sorted(absent))
            raise EngineError(f"{names} did not come to a collective within about twice --step-timeout")

    def watch(self) -> None:
        while True:
            time.sleep(WATCH_SECONDS)
            self.check_present()

    def _is_two_shot(self, tokens: int, ranks: int) -> bool:
        """The two forms are compiled apart, so their norms might add in different orders."""
        return ranks > 2 if self._batch_invariant else tokens * (ranks - 2) > ONE_SHOT_LIMIT

    def _boxes(self, scope: Scope, operation: Operation, tokens: int, rows: Tensor | None = None) -> Mailboxes | None:
        """None too for `rows` that are wider than a mailbox's slot."""
        peers = self._peers.get(scope)
        if not peers or (rows is not None and rows[:1].nbytes > slot_bytes(peers.boxes.token_bytes)):
            return None
        return peers.boxes if 0 < tokens <= peers.limits.get(operation, 0) else None

    def _live_in(self, scope: Scope, live: Tensor) -> Tensor:
        replica = self.layout.replica
        return live if scope is Scope.WORLD else live[replica : replica + 1]
