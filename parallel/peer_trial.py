"""At start-up the ranks check the peer kernels against NCCL, time both, and agree on which to use at which size."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.backend import compiling
from latentserve.kernels.norm import AddNorm, Norm
from latentserve.kernels.peer.mailboxes import Mailboxes
from latentserve.kernels.timing import recorded, replay_seconds

from .all_to_all import held_experts
from .collectives import Collectives, Scope
from .peer import Operation, PeerCollectives, Peers
from .peer_memory import NoPeers, map_mailboxes

CHECKED_TOKENS = (1, 200, 3, 40)  # both forms of the all-reduce, and more tokens than lanes
CHECK_SECONDS = 0.2  # for each operation
MOST_CHECKS = 300
PATIENCE = 10.0  # of a round, in a trial: a link that does not work should not hold up the start
TIMED_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
CALLS = 8  # in a timed graph
REPLAYS = 3
EXPERTS_A_RANK = 32
PICKS = 8

Call = Callable[[Collectives], Tensor]

logger = logging.getLogger(__name__)


class _Wrong(NoPeers):
    pass


def operations_of(nccl: Collectives, scope: Scope) -> list[Operation]:
    """Those that steps of its layout run in that scope."""
    if not nccl.sequence_parallel:
        return [Operation.ALL_REDUCE]
    dispatches = scope is Scope.WORLD and nccl.layout.moe_dispatch == "all-to-all"
    return [Operation.GATHER, Operation.SCATTER, *([Operation.EXPERTS] if dispatches else [])]


class Trial:
    """All ranks make the same calls, and get the same answers. `like` has the tokens' width, type and device."""

    def __init__(self, nccl: Collectives, scope: Scope, boxes: Mailboxes, like: Tensor) -> None:
        self._nccl = nccl
        self._peer = PeerCollectives(
            nccl, {scope: Peers(replace(boxes, patience=PATIENCE), dict.fromkeys(Operation, math.inf))}
        )
        self._boxes = boxes
        self._scope = scope
        self._like = like
        self._own = torch.Generator(like.device).manual_seed(nccl.layout.rank)
        self._common = torch.Generator().manual_seed(0)

    def agrees(self, operation: Operation) -> bool:
        """Calls of changing sizes follow each other closely, for a while. Their sums are exact in any order."""
        calls = [self._call(operation, tokens, checked=True) for tokens in CHECKED_TOKENS]
        with compiling():
            for call in calls:
                call(self._peer)
        expected = [call(self._nccl) for call in calls]
        differs = torch.zeros((), dtype=torch.bool, device=self._like.device)

        def compare(_: int) -> None:
            results = [call(self._peer) for call in calls]
            for result, right in zip(results, expected, strict=True):
                differs.logical_or_((result != right).any())

        replay = recorded(compare)
        self._peer.line_up()
        start = time.perf_counter()
        replay()
        is_right = not differs  # it waits for the device
        replays = min(MOST_CHECKS, int(CHECK_SECONDS / (time.perf_counter() - start)))
        for _ in range(self._nccl.least(replays * is_right, self._like.device)):
            replay()
        return self._on_all_ranks(not differs)

    def is_intact(self) -> bool:
        """No kernel has given up waiting, after which all would be fast and wrong."""
        return self._on_all_ranks(not self._boxes.absent)

    def microseconds(self, operation: Operation, tokens: int) -> tuple[float, float]:
        """The slowest rank's times for `tokens` on each rank, in CUDA graphs: the peer kernel's, and NCCL's."""
        call = self._call(operation, tokens, checked=False)
        own = [self._time(call, each) for each in (self._peer, self._nccl)]
        peer, nccl = self._nccl.world.all_gather(torch.tensor([own], device=self._like.device)).amax(0).tolist()
        return peer, nccl

    def limit(self, operation: Operation, most_tokens: int) -> float:
        """The largest size up to which the peer kernel wins."""
        won = 0
        for tokens in TIMED_TOKENS:
            peer, nccl = self.microseconds(operation, min(tokens, most_tokens))
            if nccl < peer:
                break
            if tokens >= most_tokens:
                return math.inf
            won = tokens
        return won

    def _on_all_ranks(self, holds: bool) -> bool:
        return bool(self._nccl.least(int(holds), self._like.device))

    def _time(self, call: Call, collectives: Collectives) -> float:
        call(collectives)
        replay = recorded(lambda _: call(collectives), CALLS)
        self._peer.line_up()
        return min(replay_seconds(replay, REPLAYS)) * 1e6 / CALLS

    def _draw(self, is_live: Tensor) -> Tensor:
        """Small whole numbers, and zeros for the padding, which only NCCL moves."""
        values = self._like.new_empty(len(is_live), self._like.shape[1]).random_(-4, 5, generator=self._own)
        return values.mul_(is_live[:, None])

    def _call(self, operation: Operation, tokens: int, *, checked: bool) -> Call:
        layout = self._nccl.layout
        scope = self._scope
        device = self._like.device
        norm = Norm(self._like.new_ones(self._like.shape[1]), 1e-6)
        if operation is Operation.ALL_REDUCE:
            x = self._draw(torch.ones(tokens, dtype=torch.bool, device=device))
            then = AddNorm(x.flip(1), norm)
            return lambda each: _sum_of(each, x.clone() if checked else x, scope, x[:0], then)
        room = layout.tp * tokens
        counts = torch.randint(0 if checked else room, room + 1, (layout.dp,), generator=self._common)
        live = counts.int().to(device)
        is_live = (torch.arange(room, device=device) < live[:, None]).view(layout.dp, layout.tp, tokens)
        own = self._draw(is_live[layout.replica, layout.tp_rank])
        if operation is Operation.GATHER:
            return lambda each: each.gather(own, scope, live)
        if operation is Operation.SCATTER:
            x = self._draw((is_live if scope is Scope.WORLD else is_live[layout.replica]).flatten())
            return lambda each: _sum_of(each, x, scope, live, AddNorm(own, norm))
        experts = EXPERTS_A_RANK * layout.ep
        ids = torch.randint(-1, experts, (tokens, PICKS), generator=self._own, device=device, dtype=torch.int32)
        weights = torch.randint(1, 3, ids.shape, generator=self._own, device=device).float()
        first, end = held_experts(layout, experts, device)[layout.rank]

        def there_and_back(each: Collectives) -> Tensor:
            exchange = each.new_all_to_all(live, room, exact=False).dispatch([ids, weights, own], experts)
            came_ids, came_weights, came = exchange.receive()
            if checked:  # as a stand-in for the experts, which a timing leaves out
                gain = (came_weights * ((came_ids >= first) & (came_ids < end))).sum(1, keepdim=True)
                came = torch.where(gain > 0, came.sign() * gain, 0).to(came.dtype)
            return exchange.combine(came)

        return there_and_back


def _sum_of(collectives: Collectives, x: Tensor, scope: Scope, live: Tensor, then: AddNorm) -> Tensor:
    total = collectives.reduce_add_norm(x, scope, live, then).residual
    assert total is not None
    return total


def _describe(limit: float) -> str:
    return "at all sizes" if limit == math.inf else f"up to {limit:,} tokens a rank" if limit else "at no size"


def _scopes(nccl: Collectives) -> Iterator[list[Scope]]:
    """For each distinct group with several ranks, the scopes that it serves."""
    replica = nccl.groups[Scope.REPLICA]
    yield [Scope.WORLD, Scope.REPLICA] if replica is nccl.world else [Scope.WORLD]
    if 1 < replica.size < nccl.world.size:
        yield [Scope.REPLICA]


def _limits(trial: Trial, operations: list[Operation], most_tokens: int | None) -> dict[Operation, float]:
    """Without `most_tokens` nothing is timed, and there is no limit."""
    if wrong := [operation for operation in operations if not trial.agrees(operation)]:
        raise _Wrong(f"the peer kernels differ from NCCL in {' and '.join(wrong)}")
    limits = {operation: trial.limit(operation, most_tokens) if most_tokens else math.inf for operation in operations}
    if not trial.is_intact():
        raise _Wrong("a peer kernel has waited in vain")
    return limits


def choose_collectives(
    nccl: Collectives, like: Tensor, *, insist: bool, batch_invariant: bool, most_tokens: int, patience: float
) -> Collectives:
    """With `insist`, the peer kernels take all sizes, or start-up fails. `most_tokens` are one rank's."""
    token_bytes = like.shape[1] * like.element_size()
    peers: dict[Scope, Peers] = {}
    for scopes in _scopes(nccl):
        scope = scopes[0]
        level = logging.INFO
        try:
            boxes = map_mailboxes(nccl, scope, like.device, token_bytes, patience, may_share=insist)
            trial = Trial(nccl, scope, boxes, like)
            limits = _limits(trial, operations_of(nccl, scope), None if insist else most_tokens)
            peers |= dict.fromkeys(scopes, Peers(boxes, limits))
            chosen = "over peer memory, " + "; ".join(f"{name} {_describe(limit)}" for name, limit in limits.items())
        except NoPeers as error:
            if insist:
                raise EngineError(f"--collectives peer: among {scope.value}, {error}") from None
            chosen = f"NCCL, since {error}"
            if isinstance(error, _Wrong):
                level = logging.WARNING
                chosen += "; please report what `latentserve bench collectives` prints"
        if nccl.layout.rank == 0:
            logger.log(level, "collectives among %s: %s", scope.value, chosen)
    torch.cuda.empty_cache()
    return PeerCollectives(nccl, peers, batch_invariant=batch_invariant) if peers else nccl
