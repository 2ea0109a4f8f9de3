"""The caches that a token mixer can declare. The worker's `KvCache` allocates them and plans their metadata."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape


@dataclass(frozen=True, kw_only=True)
class PagedSpec:
    """Entries in the request's pages. All paged caches share one block table; equal specs share their metadata."""

    entry: EntryShape
    heads: int  # this rank's query heads that attend over it; 0 if the attention kernels do not read it
    tokens_per_entry: int = 1  # a compressed cache gets an entry from every so many tokens
    fp8: bool | None = None  # None follows --kv-dtype
    planned_splits: bool = True  # False if the kernel that reads it splits the keys itself
    top_k: int = 0  # sparse attention: a token reads only so many entries, which an indexer selects
    pool: int = 1  # it selects them in aligned groups of this many, and adds the group that is not yet whole

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device, fp8: bool) -> Tensor:
        fp8 = fp8 if self.fp8 is None else self.fp8
        return self.entry.allocate(tokens // self.tokens_per_entry, dtype, device, fp8)


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """A recurrent state for each request row. It holds only settled tokens: see `kernels/states.py`.

    A row is reused as it was left, so the mixer starts afresh at position 0.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    def shape_for(self, draft_tokens: int) -> tuple[int, ...]:
        return self.shape


@dataclass(frozen=True, kw_only=True)
class RingSpec:
    """A value for each of a request row's latest tokens: see `kernels/history.py`."""

    history: int  # the predecessors that a token looks back on
    width: int
    dtype: torch.dtype

    def shape_for(self, draft_tokens: int) -> tuple[int, ...]:
        """A step writes its sample, the drafts that it verifies and those that it draws. Its start stays whole."""
        return self.history + 1 + 2 * draft_tokens, self.width


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's own: its key to the tensor in `Batch.caches`."""

    spec: PagedSpec | StateSpec | RingSpec
