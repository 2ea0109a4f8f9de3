"""Moves tokens between the residual stream and the sublayers: gather, compute a partial sum, reduce.

In plain TP the residual is replicated, so there is nothing to gather and the reduce is an all-reduce. With
sequence parallelism, which DP attention implies, each token lives on one rank: an all-gather and a reduce-scatter.
Over the world those two are what SGLang calls `dp_gather` and `dp_scatter`.
Every replica is padded to the same number of tokens, a multiple of tp; `gather_live` and `reduce_live` leave that out.
`live` [dp] counts each replica's tokens before its padding, on the device, for collectives that can read it there.
"""

from collections.abc import Callable
from enum import Enum

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.norm import AddNorm, Norm, Normed, Terms, add_norm

from .all_to_all import AllToAll
from .communicator import ALONE, Communicator, TorchCommunicator
from .groups import PATIENCE, open_store
from .layout import Layout

REASON_BYTES = 2048


class Scope(Enum):
    """The ranks that a sublayer is sharded over. Each of them sees all their tokens, and gives a partial sum."""

    LOCAL = "this rank"  # it takes the tokens as the residual has them, and gives their whole result
    REPLICA = "the tp ranks of an attention replica"
    WORLD = "all ranks"


def _connect(group: Communicator, device: torch.device, *, pairs: bool) -> None:
    """NCCL connects at a group's first collective. A broken link should show now, not after the weights have loaded."""
    if pairs:  # for all-to-all. Those links take memory of their own
        group.all_to_all(torch.zeros(group.size, device=device))
    group.all_reduce(torch.ones(1, device=device)).item()


class Collectives:
    def __init__(self, layout: Layout, world: Communicator = ALONE, replica: Communicator = ALONE) -> None:
        self.layout = layout
        self.groups = {Scope.LOCAL: ALONE, Scope.REPLICA: replica, Scope.WORLD: world}
        self.world = world
        self.sequence_parallel = layout.sequence_parallel

    @classmethod
    def connect(cls, layout: Layout, device: torch.device, rendezvous: str, *, batch_invariant: bool) -> "Collectives":
        if layout.world == 1:
            return cls(layout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        url, store = (rendezvous, None) if rendezvous.startswith("file:") else (None, open_store(rendezvous))
        dist.init_process_group(backend, url, PATIENCE, layout.world, layout.rank, store)
        assert dist.group.WORLD

        def replica_group() -> dist.ProcessGroup:
            return dist.new_subgroups(layout.tp, timeout=PATIENCE)[0]

        return cls.over(layout, device, dist.group.WORLD, replica_group, batch_invariant=batch_invariant)

    @classmethod
    def over(
        cls,
        layout: Layout,
        device: torch.device,
        world_group: dist.ProcessGroup,
        replica_group: Callable[[], dist.ProcessGroup],
        *,
        batch_invariant: bool,
    ) -> "Collectives":
        """`replica_group` makes the group of this rank's replica, if the layout needs one."""
        world = TorchCommunicator(world_group, batch_invariant=batch_invariant)
        _connect(world, device, pairs=layout.moe_dispatch == "all-to-all" or layout.dp == 1)
        if layout.tp == 1:
            return cls(layout, world)
        if layout.dp == 1:
            return cls(layout, world, world)
        replica = TorchCommunicator(replica_group(), batch_invariant=batch_invariant)
        _connect(replica, device, pairs=True)
        return cls(layout, world, replica)

    def gathers(self, scope: Scope) -> bool:
        """Whether a sublayer of this scope sees more tokens than the residual has here."""
        return self.sequence_parallel and self.groups[scope].size > 1

    def gather(self, x: Tensor, scope: Scope, live: Tensor, *, logits: int = 0) -> Tensor:
        """The first `logits` columns are a router's. Only a stand-in, which makes up the other ranks' tokens, cares."""
        return self.groups[scope].all_gather(x) if self.sequence_parallel else x

    def own_tokens(self, x: Tensor) -> Tensor:
        """Undo a gather in the replica."""
        return x.chunk(self.layout.tp)[self.layout.tp_rank] if self.gathers(Scope.REPLICA) else x

    def reduce(self, partial: Tensor, scope: Scope, live: Tensor) -> Tensor:
        group = self.groups[scope]
        return group.reduce_scatter(partial) if self.sequence_parallel else group.all_reduce(partial)

    def live_counts(self, live: list[int], tokens: int) -> list[int]:
        """Each rank's own tokens before the padding, if each replica has `tokens`, of which `live` are real."""
        tp = self.layout.tp
        share = tokens // tp
        return [min(max(count - rank * share, 0), share) for count in live for rank in range(tp)]

    def gather_live(self, x: Tensor, live: Tensor, counts: list[int], out: Tensor, *, logits: int = 0) -> None:
        """Pack all ranks' live tokens into the first rows of `out`."""
        self.world.all_gather_uneven(x[: counts[self.layout.rank]], counts, out[: sum(counts)])

    def reduce_live(self, partial: Tensor, live: Tensor, counts: list[int], out: Tensor) -> None:
        """Sum packed tokens over all ranks, into the first rows of their own rank's `out`."""
        self.world.reduce_scatter_uneven(partial[: sum(counts)], counts, out[: counts[self.layout.rank]])

    def reduce_add_norm(self, partial: Tensor | Terms, scope: Scope, live: Tensor, then: AddNorm) -> Normed:
        """All that happens between two sublayers, as one call, so that one kernel can do it."""
        if self.groups[scope].size > 1:
            assert isinstance(partial, Tensor), "terms are summed before they cross a link"
            partial = self.reduce(partial, scope, live)
        return add_norm(partial, *then)

    def reduce_before(self, norm: Norm, partial: Tensor, scope: Scope, live: Tensor) -> Tensor:
        """`reduce`, for a caller that takes the norm itself. The peer all-reduce cannot do without one."""
        return self.reduce(partial, scope, live)

    def new_all_to_all(self, live: Tensor, tokens: int, *, exact: bool) -> AllToAll:
        """For a step in which each replica has `tokens`, of which `live` [dp] are real."""
        return AllToAll(self.layout, self.world, live, tokens, exact=exact)

    def gather_vocabulary(self, mine: Tensor, out: Tensor) -> None:
        """Join the replica's [tokens, shard of the vocabulary] into `out`: all tokens, or rank r's r-th len(out)."""
        group = self.groups[Scope.REPLICA]
        widths = [len(self.layout.of_rank(rank).vocabulary(out.shape[1])) for rank in range(group.size)]
        spare_columns = max(widths) - mine.shape[1]
        if len(out) == len(mine):
            parts = group.all_gather(F.pad(mine, (0, spare_columns))[None])
        else:
            padded = F.pad(mine, (0, spare_columns, 0, group.size * len(out) - len(mine)))
            parts = group.all_to_all(padded).unflatten(0, (group.size, -1))
        torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1, out=out)

    def gather_samples(self, drawn: Tensor, vocab_size: int) -> Tensor:
        """The replica's samples, from the share [rows, SAMPLE_FIELDS] that each rank has drawn."""
        return self.groups[Scope.REPLICA].all_gather(drawn)

    def for_overlap(self) -> "Collectives":
        """The same collectives, to run beside arithmetic."""
        return self

    def line_up(self) -> None:
        """After host work that some ranks may take far longer over, for collectives whose patience is short."""

    def check_present(self) -> None:
        """Raises `EngineError` if a collective has given up waiting for a rank. NCCL never gives up."""

    def watch(self) -> None:
        """For a thread: `check_present`, for as long as it can fail. The step may be stuck in a later NCCL call."""

    def least(self, value: int, device: torch.device) -> int:
        """The smallest `value` of any rank. It waits for the device, so it is not for steps."""
        return int(self.world.all_gather(torch.tensor([value], device=device)).min())

    def first_reason(self, reason: str, device: torch.device) -> str:
        """That of the first rank that has one. It too waits for the device."""
        if self.least(int(not reason), device):
            return ""
        padded = reason.encode(errors="replace")[:REASON_BYTES].ljust(REASON_BYTES, b"\0")
        reasons = self.world.all_gather(torch.tensor([list(padded)], dtype=torch.uint8, device=device)).tolist()
        return next(bytes(each).rstrip(b"\0") for each in reasons if any(each)).decode(errors="ignore")
