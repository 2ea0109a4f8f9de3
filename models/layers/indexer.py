"""The indexer of DeepSeek's sparse attention (DSA): it chooses the keys that each token's MLA heads attend to."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.indexer import IndexRule, prepare_index
from latentserve.kernels.matmul import matmul
from latentserve.kernels.selection import select_keys

from ..batch import AttentionMetadata, Batch
from ..cache import Cache, PagedSpec
from ..loading.schemes import EightBit
from ..loading.weights import Weights
from .linear import Projection

TopK = Annotated[int, msgspec.Meta(gt=0, le=8192)]  # the selection holds twice as many in registers


class Indexer:
    """Whole on every rank, so a replica's ranks select alike with no collective.

    The attention fuses the projections `key` (of its input) and `queries` (of its normed q latent) with its own.
    """

    def __init__(
        self, weights: Weights, name: str, *, hidden: int, heads: int, width: int, cos_sin: Tensor, interleaved: bool
    ) -> None:
        self.key = Projection(f"{name}.wk", width)
        self.queries = Projection(f"{name}.wq_b", heads * width)
        self._head_weights = weights.whole(f"{name}.weights_proj.weight", heads, hidden)
        self._batch_invariant = weights.batch_invariant
        quantization = weights.quantization
        stored = quantization.format_of(f"{name}.wk.weight")
        self._rule = IndexRule(
            gain=weights.whole(f"{name}.k_norm.weight", width, dtype=torch.float32),
            bias=weights.whole(f"{name}.k_norm.bias", width, dtype=torch.float32),
            cos_sin=cos_sin,
            interleaved=interleaved,
            power_of_two=isinstance(stored, EightBit) and stored.power_of_two,
        )
        rounds = (quantization.is_stored or quantization.at_load) and weights.dtype != torch.float32
        self.cache = Cache(PagedSpec(entry=EntryShape(1, width, 0), heads=0, fp8=rounds or None))

    def __call__(self, x: Tensor, key: Tensor, queries: Tensor, attention: AttentionMetadata, batch: Batch) -> None:
        """Cache the tokens' keys, and write their selection into `attention`, where it stays for later layers."""
        if attention.candidates is None:
            return
        assert attention.paged_queries
        cache, metadata = batch.paged_cache(self.cache)
        head_weights = x.new_empty(len(x), len(self._head_weights), dtype=torch.float32)
        matmul(x, self._head_weights, head_weights, batch_invariant=self._batch_invariant)
        queries = queries.unflatten(1, (len(self._head_weights), -1))
        positions = batch.tokens.positions
        prepared = prepare_index(queries, key, head_weights, self._rule, positions, metadata.slot_mapping, cache)
        select_keys(prepared, cache, attention.candidates, attention.paged_queries.block_table, self._batch_invariant)
