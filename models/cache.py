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
    top_k: int = 0  # sparse attention: a token reads only so many entries, which an indexer selects

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device, fp8: bool) -> Tensor:
        fp8 = fp8 if self.fp8 is None else self.fp8
        return self.entry.allocate(tokens // self.tokens_per_entry, dtype, device, fp8)


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """One tensor for each request row, such as a recurrent state or a window.

    A row is reused as it was left, so the mixer starts afresh at a token with position 0.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's own: its key to the tensor in `Batch.caches`."""

    spec: PagedSpec | StateSpec
