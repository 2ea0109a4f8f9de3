"""The long memory of DeepSeek-V4's attention: an entry for every few tokens, and an indexer where those are many."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.history import remember
from latentserve.kernels.indexer import prepare_index
from latentserve.kernels.norm import Norm
from latentserve.kernels.paged_attention import PagedQueries
from latentserve.kernels.pooling import PoolRule, pool
from latentserve.kernels.selection import select_keys

from ..batch import Batch
from ..cache import Cache, PagedSpec, RingSpec
from ..config import ModelConfig
from ..loading.weights import Weights
from .indexer import index_cache, index_rule
from .linear import Fp32Linear, Projection
from .side_stream import beside


class IndexSizes(NamedTuple):
    heads: int
    width: int
    top_k: int


class Compression(NamedTuple):
    ratio: int  # tokens for each entry
    indexer: IndexSizes | None = None  # with an indexer, an entry also pools the group before its own


class IndexInputs(NamedTuple):
    keys: Tensor  # [tokens, width], with zeros for the tokens that end no group
    head_weights: Tensor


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

    def start(self, x: Tensor, batch: Batch) -> Callable[[list[Tensor]], tuple[Tensor, PagedQueries | None]]:
        """Cache the entries that the tokens complete, beside the queries' GEMMs.

        The call that this returns takes any index queries, and gives the cache and the entries that each token sees.
        """
        compressed = beside(partial(self._compress, x, batch), x, batch)
        return lambda queries: self._select(compressed(), queries, batch)

    def _compress(self, x: Tensor, batch: Batch) -> IndexInputs | None:
        cache, metadata = batch.paged_cache(self._entries)
        projected = self._project(x)
        members = batch.history(self._members, projected[:, : self._members_width])
        pool(members.columns(slice(self._own_width)), self._pooling, metadata.slot_mapping, cache)
        for_index = None
        if metadata.candidates:
            keys = projected.new_empty(len(x), 1, self._index_pooling.width)
            pool(members.columns(slice(self._own_width, None)), self._index_pooling, None, keys)
            for_index = IndexInputs(keys[:, 0], projected[:, self._members_width :])
        remember(members)
        return for_index

    def _select(
        self, for_index: IndexInputs | None, queries: list[Tensor], batch: Batch
    ) -> tuple[Tensor, PagedQueries | None]:
        entries, attention = batch.paged_cache(self._entries)
        if for_index:
            assert attention.candidates and attention.paged_queries
            cache, metadata = batch.paged_cache(self._index_keys)
            q = queries[0].unflatten(1, (-1, self._index_pooling.width))
            positions = batch.tokens.positions
            prepared = prepare_index(q, *for_index, self._index_rule, positions, metadata.slot_mapping, cache)
            slots = attention.paged_queries.block_table
            select_keys(prepared, cache, attention.candidates, slots, self._batch_invariant)
        return entries, attention.paged_queries
