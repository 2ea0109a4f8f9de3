"""At start-up the ranks check the peer kernels against NCCL, time both, and agree on which to use at which size."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.backend import compiling
from latentserve.kernels.norm import AddNorm, Norm
from latentserve.kernels.peer.mailboxes import Mailboxes

from .collectives import Collectives, Scope
from .peer import Operation, PeerCollectives, Peers, held_experts
from .peer_memory import NoPeers, map_mailboxes

CHECKED_TOKENS = (1, 200, 3, 40)  # both forms of the all-reduce, and more tokens than lanes
TIMED_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
CALLS = 8  # in a timed graph
REPLAYS = 4
EXPERTS_A_RANK = 32
PICKS = 8

Call = Callable[[Collectives], Tensor]

logger = logging.getLogger(__name__)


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
        self._peer = PeerCollectives(nccl, {scope: Peers(boxes, dict.fromkeys(Operation, math.inf))})
        self._boxes = boxes
        self._scope = scope
        self._like = like
        self._own = torch.Generator(like.device).manual_seed(nccl.layout.rank)
        self._common = torch.Generator().manual_seed(0)

    def agrees(self, operation: Operation) -> bool:
        """On changing data, for which any order of adding gives the same bits."""
        calls = [self._call(operation, tokens, padded=True) for tokens in CHECKED_TOKENS]
        with compiling():
            for call in calls:
                call(self._peer)
        self._peer.line_up()
        results = [call(self._peer) for call in calls]
        is_equal = [torch.equal(result, call(self._nccl)) for result, call in zip(results, calls, strict=True)]
        return bool(self._nccl.least(int(all(is_equal) and not self._boxes.absent), self._like.device))

    def microseconds(self, operation: Operation, tokens: int) -> tuple[float, float]:
        """The slowest rank's times for `tokens` on each rank, in CUDA graphs: the peer kernel's, and NCCL's."""
        call = self._call(operation, tokens, padded=False)
        own = [self._time(partial(call, each)) for each in (self._peer, self._nccl)]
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

    def _time(self, call: Callable[[], object]) -> float:
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(CALLS):
                call()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._peer.line_up()
        graph.replay()
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / (CALLS * REPLAYS)

    def _draw(self, is_live: Tensor) -> Tensor:
        """Small whole numbers, and zeros for the padding, which only NCCL moves."""
        like = self._like
        values = torch.randint(-4, 5, (len(is_live), like.shape[1]), generator=self._own, device=like.device)
        return (values * is_live[:, None]).to(like.dtype)

    def _call(self, operation: Operation, tokens: int, *, padded: bool) -> Call:
        layout = self._nccl.layout
        scope = self._scope
        device = self._like.device
        norm = Norm(self._like.new_ones(self._like.shape[1]), 1e-6)
        if operation is Operation.ALL_REDUCE:
            x = self._draw(torch.ones(tokens, device=device))
            then = AddNorm(x.flip(1), norm)
            return lambda each: _sum_of(each, x.clone() if padded else x, scope, x[:0], then)
        room = layout.tp * tokens
        counts = torch.randint(0 if padded else room, room + 1, (layout.dp,), generator=self._common)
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
            way = each.new_all_to_all(live, room, exact=False)
            exchange = way.dispatch([ids, weights, own], experts)
            came_ids, came_weights, came = way.receive(exchange)
            if padded:  # as a stand-in for the experts, which a timing leaves out
                gain = (came_weights * ((came_ids >= first) & (came_ids < end))).sum(1, keepdim=True)
                came = torch.where(gain > 0, came.sign() * gain, 0).to(came.dtype)
            return way.combine(came, exchange)

        return there_and_back


def _sum_of(collectives: Collectives, x: Tensor, scope: Scope, live: Tensor, then: AddNorm) -> Tensor:
    total = collectives.reduce_add_norm(x, scope, live, then).residual
    assert total is not None
    return total


def describe_limit(limit: float) -> str:
    return "at all sizes" if limit == math.inf else f"up to {limit:,} tokens a rank" if limit else "at no size"


def _scopes(nccl: Collectives) -> Iterator[list[Scope]]:
    """For each distinct group with several ranks, the scopes that it serves."""
    replica = nccl.groups[Scope.REPLICA]
    yield [Scope.WORLD, Scope.REPLICA] if replica is nccl.world else [Scope.WORLD]
    if 1 < replica.size < nccl.world.size:
        yield [Scope.REPLICA]


def choose_collectives(
    nccl: Collectives, like: Tensor, *, insist: bool, batch_invariant: bool, most_tokens: int, patience: float
) -> Collectives:
    """With `insist`, the peer kernels take all sizes, or start-up fails.

    They also take all sizes in deterministic mode, since NCCL rounds its sums otherwise.
    """
    say = logger.info if nccl.layout.rank == 0 else logger.debug
    peers: dict[Scope, Peers] = {}
    for scopes in _scopes(nccl):
        scope = scopes[0]
        try:
            token_bytes = like.shape[1] * like.element_size()
            boxes = map_mailboxes(nccl, scope, like.device, token_bytes, patience, may_share=insist)
        except NoPeers as error:
            if insist:
                raise EngineError(f"--collectives peer: among {scope.value}, {error}") from None
            say("collectives among %s: NCCL, since %s", scope.value, error)
            continue
        trial = Trial(nccl, scope, boxes, like)
        operations = operations_of(nccl, scope)
        if wrong := [operation for operation in operations if not trial.agrees(operation)]:
            problem = f"among {scope.value}, the peer kernels differ from NCCL in {' and '.join(wrong)}"
            if insist:
                raise EngineError(f"--collectives peer: {problem}")
            if nccl.layout.rank == 0:
                logger.warning("%s, so NCCL is used; please report `latentserve bench collectives`", problem)
            continue
        is_timed = not insist and not batch_invariant
        limits = {operation: trial.limit(operation, most_tokens) if is_timed else math.inf for operation in operations}
        chosen = "; ".join(f"{operation} {describe_limit(limit)}" for operation, limit in limits.items())
        say("collectives among %s, over peer memory: %s", scope.value, chosen)
        peers |= dict.fromkeys(scopes, Peers(boxes, limits))
    return PeerCollectives(nccl, peers, batch_invariant=batch_invariant) if peers else nccl
