"""GLM-5.3-Flash's indexer. It scores pools of tokens, and so keeps and reads one key for each pool."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentserve.kernels.history import remember
from latentserve.kernels.indexer import prepare_index
from latentserve.kernels.paged_attention import PagedQueries
from latentserve.kernels.pooling import PoolRule, list_pooled, pool
from latentserve.kernels.selection import select_keys

from ..batch import AttentionMetadata, Batch
from ..cache import Cache, RingSpec
from ..loading.weights import Weights
from .indexer import Select, index_cache, index_rule, key_norm
from .linear import Fp32Linear, Projection
from .side_stream import beside


class PooledIndexer:
    """As `Indexer`. A token takes the members of its best pools, and those of its own if that is not yet whole."""

    keys: tuple[Projection, ...] = ()

    def __init__(self, weights: Weights, name: str, *, hidden: int, heads: int, width: int, ratio: int) -> None:
        self.pool = ratio
        self.queries = Projection(f"{name}.wq_b", heads * width)
        self._project = Fp32Linear(
            weights,
            hidden,
            {
                f"{name}.wk.weight": width,
                f"{name}.index_kpool_compress_gate": width,
                f"{name}.weights_proj.weight": heads,
            },
        )
        self._pooling = PoolRule(
            position_bias=weights.whole(f"{name}.index_kpool_compress_ape", ratio, width, dtype=torch.float32),
            layer_norm=key_norm(weights, name, width),
        )
        self._rule = index_rule(weights, self.queries)
        self._batch_invariant = weights.batch_invariant
        self._keys = index_cache(weights, width, ratio)
        self._members = Cache(RingSpec(history=ratio - 1, width=2 * width, dtype=torch.float32))
        self.caches: tuple[Cache, ...] = (self._keys, self._members)

    def start(self, x: Tensor, attention: AttentionMetadata, batch: Batch) -> Select:
        pooled = beside(partial(self._pool, x, attention, batch), x, batch)
        return lambda _, queries: self._select(*pooled(), queries, attention, batch)

    def _pool(self, x: Tensor, attention: AttentionMetadata, batch: Batch) -> tuple[Tensor, Tensor, PagedQueries]:
        """The keys that the tokens complete, their heads' weights, and the pools that each sees."""
        tokens = attention.candidates
        assert tokens
        ratio, width = self._pooling.ratio, self._pooling.width
        pools = replace(tokens, seq_lens=tokens.seq_lens // ratio, page_size=tokens.page_size // ratio)
        projected = self._project(x)
        members = batch.history(self._members, projected[:, : 2 * width])
        pooled = projected.new_empty(len(x), 1, width)
        pool(members, self._pooling, None, pooled)
        remember(members)
        return pooled[:, 0], projected[:, 2 * width :], pools

    def _select(
        self,
        keys: Tensor,
        head_weights: Tensor,
        pools: PagedQueries,
        queries: Tensor,
        attention: AttentionMetadata,
        batch: Batch,
    ) -> None:
        assert attention.candidates and attention.paged_queries
        cache, metadata = batch.paged_cache(self._keys)
        queries = queries.unflatten(1, (-1, keys.shape[1]))
        positions = batch.tokens.positions
        prepared = prepare_index(queries, keys, head_weights, self._rule, positions, metadata.slot_mapping, cache)
        slots = attention.paged_queries.block_table
        selected = slots.new_empty(len(slots), slots.shape[1] // self.pool)
        select_keys(prepared, cache, pools, selected, self._batch_invariant)
        list_pooled(selected, attention.candidates, self.pool, slots)
