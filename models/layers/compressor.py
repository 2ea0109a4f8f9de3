"""The long memory of DeepSeek-V4's attention: an entry for every few tokens, and an indexer where those are many."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.history import History, remember
from latentserve.kernels.indexer import prepare_index
from latentserve.kernels.norm import Norm
from latentserve.kernels.paged_attention import PagedQueries
from latentserve.kernels.pooling import PoolRule, pool
from latentserve.kernels.selection import select_keys

from ..batch import AttentionMetadata, Batch
from ..cache import Cache, PagedSpec, RingSpec
from ..config import ModelConfig
from ..loading.weights import Weights
from .indexer import index_cache, index_rule
from .linear import Fp32Linear, Projection


class IndexSizes(NamedTuple):
    heads: int
    width: int
    top_k: int


class Compression(NamedTuple):
    ratio: int  # tokens for each entry
    indexer: IndexSizes | None = None  # with an indexer, an entry also pools the group before its own


class Compressor:
    """Whole on every rank. `heads` of this rank attend to its entries.

    The attention fuses any index `queries` (of its normed q latent) with its own.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: ModelConfig,
        compression: Compression,
        *,
        heads: int,
        width: int,
        cos_sin: Tensor,
    ) -> None:
        ratio, index = compression
        projections: dict[str, int] = {}

        def pooling(name: str, width: int) -> PoolRule:
            halves = 2 * width if index else width
            projections.update({f"{name}.kv_proj.weight": halves, f"{name}.gate_proj.weight": halves})
            return PoolRule(
                position_bias=weights.whole(f"{name}.position_bias", ratio, halves, dtype=torch.float32),
                overlaps=bool(index),
                norm=Norm(weights.whole(f"{name}.kv_norm.weight", width, dtype=torch.float32), config.rms_norm_eps),
                cos_sin=cos_sin,
            )

        self._pooling = pooling(name, width)
        self._own_width = sum(projections.values())
        top_k = index.top_k if index else 0
        entry = EntryShape(1, width, 0)
        self._entries = Cache(
            PagedSpec(entry=entry, heads=heads, tokens_per_entry=ratio, top_k=top_k, planned_splits=False)
        )
        self.caches: tuple[Cache, ...] = (self._entries,)
        self.queries: tuple[Projection, ...] = ()
        if index:
            self._index_pooling = pooling(f"{name}.indexer", index.width)
            self.queries = (Projection(f"{name}.indexer.q_b_proj", index.heads * index.width),)
            rule = index_rule(weights, *self.queries)
            self._index_rule = replace(rule, cos_sin=cos_sin, first_rotary=index.width - cos_sin.shape[1])
            self._index_keys = index_cache(weights, index.width, ratio)
            self.caches += (self._index_keys,)
        self._members_width = sum(projections.values())
        self._members = Cache(RingSpec(history=self._pooling.span - 1, width=self._members_width, dtype=torch.float32))
        self.caches += (self._members,)
        if index:
            projections[f"{name}.indexer.scorer.weights_proj.weight"] = index.heads
        self._project = Fp32Linear(weights, config.hidden_size, projections)
        self._batch_invariant = weights.batch_invariant

    def __call__(self, x: Tensor, queries: list[Tensor], batch: Batch) -> tuple[Tensor, PagedQueries | None]:
        """Cache the entries that the tokens complete. Returns the cache, and the entries that each token sees."""
        cache, metadata = batch.paged_cache(self._entries)
        projected = self._project(x)
        members = batch.history(self._members, projected[:, : self._members_width])
        pool(members.columns(slice(self._own_width)), self._pooling, metadata.slot_mapping, cache)
        if metadata.candidates:
            for_index = members.columns(slice(self._own_width, None))
            self._select(for_index, queries[0], projected[:, self._members_width :], metadata, batch)
        remember(members)
        return cache, metadata.paged_queries

    def _select(
        self, members: History, queries: Tensor, head_weights: Tensor, attention: AttentionMetadata, batch: Batch
    ) -> None:
        assert attention.candidates and attention.paged_queries
        cache, metadata = batch.paged_cache(self._index_keys)
        width = self._index_pooling.width
        keys = head_weights.new_empty(len(queries), 1, width)
        pool(members, self._index_pooling, None, keys)
        queries = queries.unflatten(1, (-1, width))
        prepared = prepare_index(
            queries, keys[:, 0], head_weights, self._index_rule, batch.tokens.positions, metadata.slot_mapping, cache
        )
        select_keys(prepared, cache, attention.candidates, attention.paged_queries.block_table, self._batch_invariant)
