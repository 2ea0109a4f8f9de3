"""GLM-5.3-Flash's indexer. It scores pools of tokens, and so keeps and reads one key for each pool."""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.history import remember
from latentserve.kernels.indexer import prepare_index
from latentserve.kernels.pooling import PoolRule, list_pooled, pool
from latentserve.kernels.selection import select_keys

from ..batch import AttentionMetadata, Batch
from ..cache import Cache, RingSpec
from ..loading.weights import Weights
from .indexer import index_cache, index_rule, key_norm
from .linear import Fp32Linear, Projection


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

    def __call__(
        self, x: Tensor, keys: list[Tensor], queries: Tensor, attention: AttentionMetadata, batch: Batch
    ) -> None:
        if (tokens := attention.candidates) is None:
            return
        assert attention.paged_queries
        ratio, width = self._pooling.ratio, self._pooling.width
        pools = replace(tokens, seq_lens=tokens.seq_lens // ratio, page_size=tokens.page_size // ratio)
        cache, metadata = batch.paged_cache(self._keys)
        projected = self._project(x)
        members = batch.history(self._members, projected[:, : 2 * width])
        pooled = projected.new_empty(len(x), 1, width)
        pool(members, self._pooling, None, pooled)
        remember(members)
        queries = queries.unflatten(1, (-1, width))
        head_weights = projected[:, 2 * width :]
        prepared = prepare_index(
            queries, pooled[:, 0], head_weights, self._rule, batch.tokens.positions, metadata.slot_mapping, cache
        )
        slots = attention.paged_queries.block_table
        selected = slots.new_empty(len(slots), slots.shape[1] // ratio)
        select_keys(prepared, cache, pools, selected, self._batch_invariant)
        list_pooled(selected, tokens, ratio, slots)
