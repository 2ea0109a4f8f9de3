"""What one forward pass knows about its tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape, plain_entries
from latentserve.kernels.history import History
from latentserve.kernels.paged_attention import PagedQueries
from latentserve.kernels.prefill_attention import Keys, prefill_attention
from latentserve.kernels.rows import StepTokens
from latentserve.kernels.states import Runs
from latentserve.parallel.all_to_all import AllToAll
from latentserve.parallel.collectives import Collectives

from .cache import Cache, PagedSpec

SCRATCH_INTS = 1 << 16  # enough for 128 layers of 512 experts


class PrefixPass(NamedTuple):
    pages: Tensor  # the cache pages to lay side by side
    tiles: Tensor


class ForPrefixPasses(Protocol):
    def __call__(self, attend: Callable[..., None], /, *tensors: Tensor) -> None:
        """Run `attend(prefix_pass, *tensors)` for each, outside any graph. It may hold no other tensor of the step."""


def _attend_prefix(
    cache: Tensor,
    expand: Callable[[Tensor], Keys],
    entry: EntryShape,
    softmax_scale: float,
    prefix_pass: PrefixPass,
    q: Tensor,
    out: Tensor,
    lse: Tensor,
) -> None:
    """`cache` is [pages, page size, kv heads, entry]."""
    keys = expand(plain_entries(cache.index_select(0, prefix_pass.pages).flatten(0, 1), entry, q.dtype))
    prefill_attention(q, keys, prefix_pass.tiles, softmax_scale, False, out, lse)


@dataclass(frozen=True, kw_only=True)
class AttentionMetadata:
    """How a step's tokens write and read one kind of paged cache.

    First come the tokens that take paged attention (decode), then the *expanded* ones (prefill), then padding.
    In a prefill graph the first two parts overlap. Expanded attention runs second, and overwrites its tiles' tokens.
    """

    entry: EntryShape
    page_size: int  # in entries
    slot_mapping: Tensor  # [tokens] where each writes its entry
    paged_queries: PagedQueries | None
    expanded: slice
    tiles: Tensor  # the causal pass over the expanded tokens, counted from the first of them
    for_prefix_passes: ForPrefixPasses
    # Sparse attention: all the keys that each token sees. An indexer lists its choice in paged_queries.block_table.
    candidates: PagedQueries | None = None

    @property
    def expands(self) -> bool:
        return self.expanded.stop > self.expanded.start

    def new_output(self, like: Tensor, heads: int, width: int) -> Tensor:
        """[tokens, heads, width], with zeros for the padding."""
        out = like.new_empty(like.shape[0], heads, width)
        if self.expanded.stop < like.shape[0]:
            out[self.expanded.stop :] = 0
        return out

    def attend_expanded(
        self, q: Tensor, own: Keys, cache: Tensor, expand: Callable[[Tensor], Keys], softmax_scale: float, out: Tensor
    ) -> None:
        """Attention of the expanded tokens over `own` keys and, pass by pass, their cached prefixes."""
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        prefill_attention(q, own, self.tiles, softmax_scale, True, out, lse)
        pages = cache.unflatten(0, (-1, self.page_size))
        self.for_prefix_passes(partial(_attend_prefix, pages, expand, self.entry, softmax_scale), q, out, lse)


class Scratch:
    """Zeroed int32 counters, each handed out once. One memset serves a whole pass."""

    def __init__(self, device: torch.device) -> None:
        self._zeros = torch.zeros(SCRATCH_INTS, dtype=torch.int32, device=device)
        self._used = 0

    def zeros(self, count: int) -> Tensor:
        start = self._used
        self._used += count + -count % 4  # compiled kernels assume 16-byte alignment
        return self._zeros[start : start + count] if self._used <= SCRATCH_INTS else self._zeros.new_zeros(count)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One replica's tokens, and the way to the other ranks'."""

    tokens: StepTokens
    live: Tensor  # [dp] each replica's tokens before its padding
    caches: Mapping[Cache, Tensor]
    attention: Mapping[PagedSpec, AttentionMetadata]
    collectives: Collectives
    scratch: Scratch
    runs: Runs | None = None  # if the model has per-request state; a further draft pass has none
    all_to_all: AllToAll | None = None  # with --moe-dispatch all-to-all
    piecewise: bool = False  # the pass is a graph in pieces, and no work may span two of them on another stream
    # In a packed step: (a sublayer over all ranks, this rank's rows on its wire) to their whole result.
    run_packed: Callable[[Any, Tensor], Tensor] | None = None
    prompt_embeds: Mapping[int, Tensor] = field(default_factory=dict)  # by their first token; in place of the table's
    routed_experts: Mapping[Any, Tensor] = field(default_factory=dict)  # by router: where it records its choices
    router_logits: Tensor | None = None  # for one MoE layer, if they have travelled with its tokens
    router_ids: Tensor | None = None  # and likewise the tokens' ids, for hash routing
    micro_batches: tuple["Batch", ...] = ()  # two-batch overlap: what the MLPs take instead, unless the step is packed

    @classmethod
    def for_mlps(
        cls,
        live: Tensor,
        collectives: Collectives,
        routed_experts: Mapping[Any, Tensor],
        all_to_all: AllToAll | None = None,
    ) -> "Batch":
        """For tokens that have been packed or split, so that the step's metadata does not describe them."""
        return cls(
            tokens=StepTokens.empty(live, 0),
            live=live,
            caches={},
            attention={},
            collectives=collectives,
            scratch=Scratch(live.device),
            all_to_all=all_to_all,
            routed_experts=routed_experts,
        )

    def paged_cache(self, cache: Cache) -> tuple[Tensor, AttentionMetadata]:
        assert isinstance(cache.spec, PagedSpec)
        return self.caches[cache], self.attention[cache.spec]

    def history(self, ring: Cache, values: Tensor) -> History:
        """`values` [tokens, width] are the step's own."""
        return History(values, self.caches[ring], self.tokens)

    def own_ids(self) -> Tensor:
        """Those of the tokens that the residual has on this rank."""
        return self.collectives.own_tokens(self.tokens.ids)
