"""From a pass's tokens to the batch that the model reads."""

import torch
from torch import Tensor

from latentserve.kernels.backend import batch_invariant
from latentserve.kernels.paged_attention import piece_budget, plan_queries, plan_runs
from latentserve.kernels.rows import RowProgress, StepTokens
from latentserve.models.batch import Batch, PrefixPass
from latentserve.models.decoder import Decoder
from latentserve.parallel.dispatch import Dispatch


class Batches:
    def __init__(self, model: Decoder, dtype: torch.dtype, progress: RowProgress) -> None:
        attention, self._collectives = model.attentions[0], model.collectives
        self._heads, self._entry, self._dtype, self._progress = attention.heads, attention.cache_entry, dtype, progress

    def mixed(
        self,
        tokens: StepTokens,
        live: Tensor,
        paged: int,
        group: int,
        expanded: slice,
        tiles: Tensor,
        prefixes: list[PrefixPass],
        exact: bool = False,
    ) -> Batch:
        """The first `paged` tokens attend over the paged cache, in groups that share a row.

        `exact` is for all-to-all dispatch, and only outside graphs.
        """
        plan, progress, sharing = None, self._progress, self._heads // self._entry.kv_heads
        count = expanded.stop if batch_invariant() else paged
        queries = tokens.rows[:count], tokens.visible[:count], progress.page_table, progress.page_size
        if count and batch_invariant():  # one form of attention for every token; a chunk has a tile or more
            plan = plan_runs(*queries, sharing, most_rows=paged + tiles.shape[0] + 1)
            expanded = slice(count, count)
        elif count:
            plan = plan_queries(*queries, group, piece_budget(group * sharing, self._entry, self._dtype))
        dispatch = None
        if self._collectives.layout.moe_dispatch == "all-to-all":
            dispatch = Dispatch.for_step(self._collectives, live, tokens.ids.shape[0], exact)
        return Batch(tokens, live, progress.page_size, plan, expanded, tiles, prefixes, dispatch)

    def paged(self, tokens: StepTokens, live: Tensor, group: int, count: int) -> Batch:
        """Nothing is expanded: padding follows the first `count` tokens."""
        return self.mixed(tokens, live, count, group, slice(count, count), live[:0], [])
