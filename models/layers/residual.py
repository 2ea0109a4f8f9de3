"""The residual stream of one forward pass: it moves tokens between layouts for the blocks.

A layer is a few calls of `normed`, `attend`, `mlp` and `add`, and knows nothing of ranks or formats. `fork` and
`join` are `mlp` with a second MLP on a shortcut from the one to the other.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.norm import Norm, Normed, add_norm
from latentserve.kernels.rounding import Rounding
from latentserve.parallel.collectives import Collectives

from ..batch import Batch

SIDE_STREAM_TOKENS = 512  # a shortcut over more tokens fills the GPU alone, and stays on the main CUDA stream


class Attention(Protocol):
    heads: int  # on this rank
    rope_width: int
    cache_entry: EntryShape
    rounding: Rounding | None  # that its first product applies to the input

    def __call__(self, x: Normed, batch: Batch, cache: Tensor, angles: Tensor, /) -> Tensor: ...


class Mlp(Protocol):
    complete: bool  # it takes this rank's own tokens and gives their result; otherwise all tokens and a partial sum
    rounding: Rounding | None

    def __call__(self, x: Normed, batch: Batch, /) -> Tensor: ...


class Shortcut(NamedTuple):
    result: Tensor
    partial: bool = True  # still to be summed over ranks
    done: torch.cuda.Event | None = None  # on the side stream
    source: Normed | None = None  # held, or the main stream could reuse its memory while the side stream reads it


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Stream:
    def __init__(self, collectives: Collectives, batch: Batch, caches: Iterable[Tensor], angles: Tensor) -> None:
        """`caches` are taken in turn, one for each call of `attend`."""
        self._moves, self._batch, self._caches, self._angles = collectives, batch, iter(caches), angles
        self._residual: Tensor | None = None
        self._pending: tuple[Tensor, float] | None = None  # joins the residual in the next norm's kernel
        self._rounding: Rounding | None = None  # of the last norm

    def add(self, x: Tensor, scale: float = 1.0) -> None:
        """x is [tokens, hidden], or [tokens, terms, hidden]."""
        if self._pending:
            terms = [term * factor if factor != 1 else term for term, factor in (self._pending, (x, scale))]
            x, scale = torch.cat([term.view(term.shape[0], -1, term.shape[-1]) for term in terms], dim=1), 1.0
        self._pending = x, scale

    def normed(self, norm: Norm, consumer: Attention | Mlp | None = None) -> Normed:
        """The norm of all that was added. It is also rounded for `consumer`, where that needs no gather first."""
        assert self._pending, "nothing was added since the last norm"
        (x, scale), self._pending = self._pending, None
        if hasattr(consumer, "heads"):
            gathered = self._moves.gathers_for_attention
        else:
            gathered = self._moves.sharded and not getattr(consumer, "complete", False)
        self._rounding = consumer.rounding if consumer and not gathered else None
        normed = add_norm(x, self._residual, norm, scale, self._rounding)
        self._residual = normed.total
        return normed

    def attend(self, attention: Attention, x: Normed) -> Tensor:
        x = self._entered(x, self._moves.enter_attention(x.values), attention)
        return self._moves.leave_attention(attention(x, self._batch, next(self._caches), self._angles))

    def mlp(self, mlp: Mlp, x: Normed) -> Tensor:
        if mlp.complete:
            return mlp(self._entered(x, x.values, mlp), self._batch)
        return self._moves.dp_scatter(mlp(self._entered(x, self._moves.dp_gather(x.values), mlp), self._batch))

    def fork(self, mlp: Mlp, beside: Mlp, x: Normed) -> tuple[Tensor, Shortcut]:
        """`mlp` of x, and `beside` of x for a later `join`. One gather serves both."""
        if self._moves.sharded and (mlp.complete or beside.complete):
            return self.mlp(mlp, x), Shortcut(self.mlp(beside, x), partial=False)
        values = self._moves.dp_gather(x.values)
        shortcut = self._start(beside, self._entered(x, values, beside))
        return self._moves.dp_scatter(mlp(self._entered(x, values, mlp), self._batch)), shortcut

    def join(self, mlp: Mlp, x: Normed, shortcut: Shortcut) -> Tensor:
        """The dense `mlp` of x plus the shortcut. One sum over ranks serves both."""
        if not shortcut.partial:
            return self.mlp(mlp, x).add_(shortcut.result)
        partial = mlp(self._entered(x, self._moves.dp_gather(x.values), mlp), self._batch)
        if shortcut.done:
            shortcut.done.wait()
        other = shortcut.result
        return self._moves.dp_scatter(partial.add_(other.sum(1) if other.dim() == 3 else other))

    def _start(self, mlp: Mlp, x: Normed) -> Shortcut:
        """Only arithmetic moves to the side stream: collectives keep their order on the main one."""
        if not x.values.is_cuda or len(x.values) > SIDE_STREAM_TOKENS:
            return Shortcut(mlp(x, self._batch))
        side = _side_stream(x.values.device)
        # This wait also makes it safe to reuse the memory of earlier shortcuts, which the main stream read.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return Shortcut(mlp(x, self._batch), done=side.record_event(), source=x)

    def _entered(self, x: Normed, values: Tensor, block: Attention | Mlp) -> Normed:
        fits = values is x.values and block.rounding is self._rounding
        return x if fits else Normed(values, None, x.total)
