"""The residual stream of one forward pass. It runs the sublayers, and moves tokens between ranks for them.

A sublayer's output stays an unreduced partial sum until the next norm, which reduces, adds, normalises and quantises.
So a layer is a few calls of `apply`, and knows nothing of ranks or formats.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from latentserve.kernels.act_quant import ActQuant
from latentserve.kernels.norm import AddNorm, Norm, Normed, Terms
from latentserve.parallel.collectives import Scope
from latentserve.parallel.overlap import join_tokens, overlap, split_tokens

from ..batch import Batch
from ..cache import Cache
from .side_stream import beside
from .wire import Wire


class Sublayer(Hashable, Protocol):
    """A token mixer (attention) or an MLP."""

    scope: Scope
    act_quant: ActQuant | None  # that its first GEMM wants of the input
    wire: Wire
    caches: tuple[Cache, ...]

    def __call__(self, x: Normed, batch: Batch, /) -> Tensor | Terms: ...


class Partial(NamedTuple):
    """This rank's share of a term of the residual."""

    values: Tensor | Terms
    scope: Scope  # the ranks that it is still to be summed over
    scale: float = 1.0

    def tensor(self) -> Tensor:
        values = self.values.values.sum(1) if isinstance(self.values, Terms) else self.values
        return values if self.scale == 1 else values * self.scale


Shortcut = Callable[[], Partial]  # it waits for a term that `fork` has started


class Residual:
    def __init__(self, batch: Batch, start: Partial) -> None:
        self._batch = batch
        self._collectives = batch.collectives
        self._total: Tensor | None = None
        self._pending: Partial | None = start  # joins the total in the next norm
        self._tapped: list[Tensor] = []
        self._is_tapped = False

    def apply(self, norm: Norm, sublayer: Sublayer, scale: float = 1.0) -> None:
        """x += scale * sublayer(norm(x))"""
        self.add(self.run(sublayer, self.norm(norm, sublayer), scale))

    def norm(self, norm: Norm, consumer: Sublayer | None = None) -> Normed:
        """The norm of all that was added. It fuses the input quantisation of `consumer`, or of its wire."""
        assert self._pending, "nothing was added since the last norm"
        normed = self._add_and_norm(self._pending, norm, consumer)
        self._pending = None
        if self._is_tapped:
            assert self._total is not None
            self._tapped.append(self._total)
            self._is_tapped = False
        return normed

    def tap(self) -> None:
        """Keep the total as it stands for `hidden_states`. The next norm works it out."""
        self._is_tapped = True

    def run(self, sublayer: Sublayer, x: Normed, scale: float = 1.0) -> Partial:
        batch = self._batch
        scope = sublayer.scope
        if not self._collectives.gathers(scope):
            return Partial(sublayer(x, batch), scope, scale)
        wire = sublayer.wire
        rows = wire.pack(x, batch)
        if batch.run_packed and scope is Scope.WORLD:
            return Partial(batch.run_packed(sublayer, rows), Scope.LOCAL, scale)
        if batch.micro_batches and scope is Scope.WORLD:
            return Partial(self._run_micro_batches(sublayer, rows), Scope.LOCAL, scale)
        gathered = self._collectives.gather(rows, scope, batch.live, logits=wire.logits)
        return Partial(sublayer(*wire.unpack(gathered, batch)), scope, scale)

    def add(self, term: Partial) -> None:
        """Terms that are sharded over the same ranks share one reduce."""
        if self._pending is None:
            self._pending = term
            return
        first, second = self._pending, term
        if self._collectives.groups[first.scope] is not self._collectives.groups[second.scope]:
            first, second = self._reduced(first), self._reduced(second)
        self._pending = Partial(first.tensor().add_(second.tensor()), first.scope)

    def hidden_states(self, norm: Norm, read: Callable[[list[Tensor]], Tensor] | None = None) -> Tensor:
        """The end of a pass, for all of the replica's tokens: the final norm, and then any `read` of the taps."""
        own = self.norm(norm).values
        if read and self._tapped:
            own = torch.cat([own, read(self._tapped)], dim=1)
        return self._collectives.gather(own, Scope.REPLICA, self._batch.live)

    def fork(self, norm: Norm, mlp: Sublayer, other: Sublayer) -> Shortcut:
        """`apply`, and `other` of the same input for a later `join`. One padded gather serves both."""
        x = self.norm(norm, mlp)
        has_local = self._collectives.sequence_parallel and Scope.LOCAL in (mlp.scope, other.scope)
        if has_local or self._batch.run_packed or self._batch.micro_batches:
            self.add(self.run(mlp, x))
            term = self.run(other, x)
            return lambda: term
        if self._collectives.gathers(Scope.WORLD):
            x = Normed(self._collectives.gather(x.values, Scope.WORLD, self._batch.live))
        shortcut = beside(lambda: Partial(other(x, self._batch), other.scope), x.values, self._batch)
        self.add(Partial(mlp(x, self._batch), mlp.scope))
        return shortcut

    def join(self, shortcut: Shortcut) -> None:
        self.add(shortcut())

    def _add_and_norm(self, pending: Partial, norm: Norm, consumer: Sublayer | None) -> Normed:
        then = AddNorm(self._total, norm, pending.scale, self._act_quant_for(consumer))
        normed = self._collectives.reduce_add_norm(pending.values, pending.scope, self._batch.live, then)
        self._total = normed.residual
        return normed

    def _act_quant_for(self, consumer: Sublayer | None) -> ActQuant | None:
        if not consumer:
            return None
        return consumer.wire.act_quant if self._collectives.gathers(consumer.scope) else consumer.act_quant

    def _run_micro_batches(self, sublayer: Sublayer, rows: Tensor) -> Tensor:
        """The whole result for this rank's `rows`."""
        batches = self._batch.micro_batches
        own = split_tokens(rows, len(batches))
        wire = sublayer.wire

        def gather(part: int) -> Tensor:
            return batches[part].collectives.gather(own[part], Scope.WORLD, batches[part].live, logits=wire.logits)

        def compute(part: int, gathered: Tensor) -> Tensor:
            return Partial(sublayer(*wire.unpack(gathered, batches[part])), Scope.WORLD).tensor()

        def reduce(part: int, _: Tensor, partial_sum: Tensor) -> Tensor:
            return batches[part].collectives.reduce(partial_sum, Scope.WORLD, batches[part].live)

        wait = overlap(range(len(batches)), rows.device, send=gather, compute=compute, send_back=reduce)
        return join_tokens(wait())

    def _reduced(self, term: Partial) -> Partial:
        return Partial(self._collectives.reduce(term.tensor(), term.scope, self._batch.live), Scope.LOCAL)
