"""The owner of every cache that a model declares: it allocates them, and builds their metadata for each pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.paged_attention import PagedQueries, plan_fixed_splits, plan_splits, split_budget
from latentserve.kernels.rows import StepTokens
from latentserve.kernels.selection import plan_selected
from latentserve.models.batch import AttentionMetadata, ForPrefixPasses
from latentserve.models.cache import Cache, PagedSpec
from latentserve.runtime.settings import Settings

from .states import States

PASS_HEAD_KEYS = 1 << 20  # keys x heads that a prefix pass expands: 512 MiB for MLA


@dataclass(frozen=True, kw_only=True)
class AttentionInputs:
    """The form of attention that each of a pass's tokens takes."""

    paged_tokens: int  # the first tokens take paged attention,
    group_size: int  # in groups of this many that share a row
    is_paged: Tensor | None = None  # [paged_tokens] 0 or 1, where not all of them do
    expanded: slice
    tiles: Tensor
    selected: tuple[Tensor, Tensor] | None = None  # sparse attention's slots and counts, if an earlier pass chose them

    @classmethod
    def all_paged(cls, tokens: int, group_size: int, like: Tensor) -> "AttentionInputs":
        """Any further tokens are padding."""
        return cls(paged_tokens=tokens, group_size=group_size, expanded=slice(tokens, tokens), tiles=like[:0])


class KvCache:
    def __init__(self, caches: list[Cache], settings: Settings, block_table: Tensor) -> None:
        self._settings = settings
        self._block_table = block_table
        self._device = block_table.device
        self._dtype = getattr(torch, settings.dtype)
        self._paged = {cache: cache.spec for cache in caches if isinstance(cache.spec, PagedSpec)}
        self.states = States(caches, settings.draft_tokens, self._device)
        self._specs = list(dict.fromkeys(self._paged.values()))
        self.tensors: dict[Cache, Tensor] = {}
        assert all(settings.page_size % max(spec.tokens_per_entry, spec.pool) == 0 for spec in self._specs)

    @property
    def page_bytes(self) -> int:
        return sum(self._allocate(spec, pages=1, device=torch.device("meta")).nbytes for spec in self._paged.values())

    @property
    def prefix_pass_tokens(self) -> int:
        """0 if no attention expands its prefixes. The CPU has no launches to save, and keeps its passes small."""
        heads = max((spec.heads for spec in self._specs if not self._is_all_paged(spec)), default=0)
        if not heads:
            return 0
        most = PASS_HEAD_KEYS // heads if self._settings.device == "cuda" else self._settings.max_step_tokens
        return min(most, self._settings.max_model_len)

    def allocate(self, pages: int) -> None:
        """The null page and `pages` more. No kernel reads a slot before it is written."""
        self.release()
        for cache, spec in self._paged.items():
            self.tensors[cache] = self._allocate(spec, 1 + pages, self._device)
            self.tensors[cache][: self._settings.page_size // spec.tokens_per_entry] = 0
        self.states.allocate()

    def release(self) -> None:
        self.tensors = {}
        self.states.release()

    def copy_pages(self, targets: Tensor, sources: Tensor) -> None:
        targets = targets.long()
        for cache, spec in self._paged.items():
            pages = self.tensors[cache].unflatten(0, (-1, self._settings.page_size // spec.tokens_per_entry))
            pages.index_copy_(0, targets, pages.index_select(0, sources))

    def build_metadata(
        self, tokens: StepTokens, inputs: AttentionInputs, passes: ForPrefixPasses
    ) -> dict[PagedSpec, AttentionMetadata]:
        return {spec: self._metadata(spec, tokens, inputs, passes) for spec in self._specs}

    def _is_all_paged(self, spec: PagedSpec) -> bool:
        """Whether prompts too take paged attention."""
        return spec.tokens_per_entry > 1 or bool(spec.top_k) or self._settings.deterministic

    def _allocate(self, spec: PagedSpec, pages: int, device: torch.device) -> Tensor:
        return spec.allocate(pages * self._settings.page_size, self._dtype, device, self._settings.fp8_cache)

    def _metadata(
        self, spec: PagedSpec, tokens: StepTokens, inputs: AttentionInputs, passes: ForPrefixPasses
    ) -> AttentionMetadata:
        ratio = spec.tokens_per_entry
        slot_mapping = tokens.slot_mapping
        seq_lens = tokens.seq_lens
        if ratio > 1:  # the token that completes an entry writes it, and the others write the null page
            slot_mapping = torch.where(seq_lens % ratio == 0, slot_mapping // ratio, 0)
            seq_lens = seq_lens // ratio
        most_rows = inputs.paged_tokens + len(inputs.tiles) + 1  # a chunk has a tile or more, and padding is one row
        selected = inputs.selected
        if self._is_all_paged(spec):
            inputs = AttentionInputs.all_paged(inputs.expanded.stop, group_size=1, like=inputs.tiles)
        paged = candidates = None
        if spec.top_k and inputs.paged_tokens:
            if not selected:
                rows, seq_lens = tokens.rows[: inputs.paged_tokens], seq_lens[: inputs.paged_tokens]
                candidates = PagedQueries(rows, seq_lens, self._block_table, self._settings.page_size // ratio, 1)
                most = spec.top_k + seq_lens % spec.pool if spec.pool > 1 else spec.top_k
                selected = rows.new_empty(len(rows), spec.top_k + spec.pool - 1), seq_lens.clamp(max=most)
            paged = self._plan_selected(spec, *selected)
        elif spec.heads and inputs.paged_tokens:
            seq_lens = seq_lens[: inputs.paged_tokens]
            seq_lens = seq_lens if inputs.is_paged is None else seq_lens * inputs.is_paged
            paged = self._plan_splits(spec, tokens.rows[: inputs.paged_tokens], seq_lens, inputs.group_size, most_rows)
        return AttentionMetadata(
            entry=spec.entry,
            page_size=self._settings.page_size // ratio,
            slot_mapping=slot_mapping,
            paged_queries=paged,
            candidates=candidates,
            expanded=inputs.expanded,
            tiles=inputs.tiles,
            for_prefix_passes=passes,
        )

    def _plan_selected(self, spec: PagedSpec, slots: Tensor, counts: Tensor) -> PagedQueries:
        if not spec.planned_splits:
            return PagedQueries(torch.arange(len(slots), dtype=torch.int32, device=slots.device), counts, slots, 1, 1)
        budget = 0 if self._settings.deterministic else split_budget(spec.heads, spec.entry, self._dtype)
        return plan_selected(slots, counts, budget)

    def _plan_splits(
        self, spec: PagedSpec, rows: Tensor, seq_lens: Tensor, group_size: int, most_rows: int
    ) -> PagedQueries:
        page_size = self._settings.page_size // spec.tokens_per_entry
        if not spec.planned_splits:
            return PagedQueries(rows, seq_lens, self._block_table, page_size, group_size)
        sharing = spec.heads // spec.entry.kv_heads
        if self._settings.deterministic:
            return plan_fixed_splits(rows, seq_lens, self._block_table, page_size, sharing, most_rows)
        budget = split_budget(group_size * sharing, spec.entry, self._dtype)
        return plan_splits(rows, seq_lens, self._block_table, page_size, group_size, budget)
