"""The indexer of DeepSeek's sparse attention (DSA): it chooses the keys that each token's MLA heads attend to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.indexer import IndexRule, prepare_index
from latentserve.kernels.selection import select_keys

from ..batch import AttentionMetadata, Batch
from ..cache import Cache, PagedSpec
from ..loading.schemes import EightBit
from ..loading.weights import Weights
from .linear import Fp32Linear, Projection

Select = Callable[[list[Tensor], Tensor], None]  # takes the projections `keys` and `queries`
TopK = Annotated[int, msgspec.Meta(gt=0, le=8192)]  # the selection holds twice as many in registers


def key_norm(weights: Weights, name: str, width: int) -> tuple[Tensor, Tensor]:
    """A LayerNorm's gain and bias."""
    gain, bias = (weights.whole(f"{name}.k_norm.{part}", width, dtype=torch.float32) for part in ("weight", "bias"))
    return gain, bias


def index_rule(weights: Weights, projection: Projection) -> IndexRule:
    """It takes the vectors as they come, and scales them in FP8 as that projection does its input."""
    stored = weights.quantization.format_of(f"{projection.name}.weight")
    return IndexRule(power_of_two=isinstance(stored, EightBit) and stored.power_of_two)


def index_cache(weights: Weights, width: int, tokens_per_entry: int = 1) -> Cache:
    """In FP8 if the weights are quantised."""
    quantization = weights.quantization
    rounds = (quantization.is_stored or quantization.at_load) and weights.dtype != torch.float32
    entry = EntryShape(1, width, 0)
    return Cache(PagedSpec(entry=entry, heads=0, tokens_per_entry=tokens_per_entry, fp8=rounds or None))


class Indexer:
    """Whole on every rank, so a replica's ranks select alike with no collective.

    The attention fuses the projections `keys` (of its input) and `queries` (of its normed q latent) with its own.
    """

    pool = 1  # the tokens that it selects together

    def __init__(
        self, weights: Weights, name: str, *, hidden: int, heads: int, width: int, cos_sin: Tensor, interleaved: bool
    ) -> None:
        self.keys: tuple[Projection, ...] = (Projection(f"{name}.wk", width),)
        self.queries = Projection(f"{name}.wq_b", heads * width)
        self._head_weights = Fp32Linear(weights, hidden, {f"{name}.weights_proj.weight": heads})
        self._batch_invariant = weights.batch_invariant
        gain, bias = key_norm(weights, name, width)
        rule = index_rule(weights, *self.keys)
        self._rule = replace(rule, gain=gain, bias=bias, cos_sin=cos_sin, interleaved=interleaved)
        self.caches: tuple[Cache, ...] = (index_cache(weights, width),)

    def start(self, x: Tensor, attention: AttentionMetadata, batch: Batch) -> Select:
        """Ahead of the attention's GEMMs, so that an indexer with much to do on x can do it beside them.

        The call that this returns caches the tokens' keys, and writes their selection into `attention`, where it stays
        for later layers.
        """
        return lambda keys, queries: self._select(keys[0], queries, self._head_weights(x), attention, batch)

    def _select(
        self, key: Tensor, queries: Tensor, head_weights: Tensor, attention: AttentionMetadata, batch: Batch
    ) -> None:
        assert attention.candidates and attention.paged_queries
        cache, metadata = batch.paged_cache(*self.caches)
        queries = queries.unflatten(1, (-1, key.shape[1]))
        positions = batch.tokens.positions
        prepared = prepare_index(queries, key, head_weights, self._rule, positions, metadata.slot_mapping, cache)
        select_keys(prepared, cache, attention.candidates, attention.paged_queries.block_table, self._batch_invariant)
