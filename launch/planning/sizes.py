"""What a rank holds, found by building the real model on the meta device and counting its tensors."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentserve.models.cache import PagedSpec, StateSpec
from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.layers.hyper import HyperResidual
from latentserve.models.layers.kda import DeltaAttention
from latentserve.models.layers.mla import LatentConfig
from latentserve.models.layers.moe import MixtureOfExperts
from latentserve.models.layers.pre_norm import Layer
from latentserve.models.layers.residual import Sublayer
from latentserve.models.layers.window import WindowAttention
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.all_to_all import packed_bytes
from latentserve.parallel.collectives import Collectives, Scope
from latentserve.parallel.layout import Layout
from latentserve.runtime.worker.states import States

META = torch.device("meta")
STEP_LAUNCHES = 9  # before and after the layers


class RankSizes(NamedTuple):
    """In bytes."""

    weights: int
    routed_experts: int  # of the weights: read only when a token chooses them
    embedding: int  # of the weights: only looked up. 0 where it is also the head
    kv_per_token: int
    state: int  # of one request, or one snapshot
    recurrent: int  # of that: a step also writes it
    attentions: int  # a count
    gathers: list[int]  # for each gather and reduce over all ranks: what travels to the MLP of one token
    dispatches: list[int]  # for each layer with all-to-all: what travels to the experts of one token
    expert_chance: float  # that a token chooses a given expert
    selected_per_token: int  # of kv_per_token: sparse attention reads it of top_k tokens only
    top_k: int  # a count
    indexers: list[int]  # for each: the tokens that make one of its keys
    attention_flops: int  # of one token, for each key that it attends to
    launches: int  # a count of a decode step's kernels

    def kv_read(self, context: int) -> int:
        """By one token that has so many keys. All its state counts, though a ring may be read less often."""
        paged = context * self.kv_per_token - max(0, context - self.top_k) * self.selected_per_token
        return paged + self.state + self.recurrent


def _routed_bytes(moe: MixtureOfExperts) -> int:
    return sum(tensor[: len(moe.experts.held)].nbytes for tensor in moe.experts.tensors())


def _count(layer: Layer, scope: Scope) -> int:
    return sum(sublayer.scope is scope for sublayer in layer.sublayers)


def _gathering_mlps(layer: Layer) -> list[Sublayer]:
    """Experts on a shortcut share their gather and their reduce with the layer's dense MLPs."""
    return [sublayer for sublayer in layer.sublayers if sublayer.scope is Scope.WORLD][: _count(layer, Scope.REPLICA)]


class ModelSizes:
    def __init__(
        self,
        folder: Path,
        dtype: str,
        *,
        quantize: bool = False,
        fp8_cache: bool = False,
        drafts: int = 0,
        overrides: dict[str, Any] | None = None,
    ) -> None:
        self._family, self.config = read_config(folder, overrides)
        self._quantization = read_quantization(folder, None, quantize, META, overrides)
        self._dtype = getattr(torch, dtype)
        self._fp8_cache = fp8_cache
        self._drafts = drafts
        self.element_bytes: int = self._dtype.itemsize
        self.quantized = quantize or self._quantization.is_stored

    def of(self, layout: Layout) -> RankSizes:
        """Layers of one kind are built once. Where sizes do not divide, rank 0 has the larger share."""
        built: dict[int, Layer] = {}
        layer_bytes = 0
        for kind, count in Counter(self._kinds).items():
            built[kind] = self._family.build_layer(weights := self._weights(layout), self.config, kind)
            layer_bytes += count * weights.resident_bytes
        family = replace(self._family, build_layer=lambda _weights, _config, index: built[self._kinds[index]])
        model = Decoder(family, self.config, self._weights(layout), Collectives(layout), drafts=self._drafts > 0)
        moe_layers = [
            sublayer for layer in model.layers for sublayer in layer.sublayers if isinstance(sublayer, MixtureOfExperts)
        ]
        paged = [cache.spec for cache in model.caches if isinstance(cache.spec, PagedSpec)]
        recurrent = [cache.spec for cache in model.caches if isinstance(cache.spec, StateSpec)]
        slots = States(model.caches, self._drafts, META).slots
        return RankSizes(
            weights=layer_bytes + model.weights.resident_bytes,
            routed_experts=sum(map(_routed_bytes, moe_layers)),
            embedding=0 if self.config.tie_word_embeddings else model.embedding.nbytes,
            kv_per_token=sum(map(self._bytes_per_token, paged)),
            state=slots.slot_bytes if slots else 0,
            recurrent=sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in recurrent),
            attentions=sum(_count(layer, Scope.REPLICA) for layer in model.layers),
            gathers=[self._gathered_bytes(mlp) for layer in model.layers for mlp in _gathering_mlps(layer)],
            dispatches=[self._dispatched_bytes(moe) for moe in moe_layers if moe.scope is Scope.LOCAL],
            expert_chance=moe_layers[0].router.tokens_per_expert(1) if moe_layers else 0.0,
            selected_per_token=sum(self._bytes_per_token(spec) for spec in paged if spec.top_k),
            top_k=max((spec.top_k * spec.tokens_per_entry for spec in paged), default=0),
            indexers=[spec.tokens_per_entry for spec in paged if not spec.heads],
            attention_flops=sum(4 * spec.heads * spec.entry.main // spec.tokens_per_entry for spec in paged),
            launches=STEP_LAUNCHES
            + sum(self._launches(each, layout) for layer in model.layers for each in layer.sublayers),
        )

    def _launches(self, sublayer: Sublayer, layout: Layout) -> int:
        """With its norm. 8-bit GEMMs bring quantisations and split-K sums, whose number varies a little with size."""
        return (self._family.residual is HyperResidual) + self._own_launches(sublayer, layout)

    def _own_launches(self, sublayer: Sublayer, layout: Layout) -> int:
        if isinstance(sublayer, DeltaAttention):
            return 7
        if isinstance(sublayer, WindowAttention):  # a compressor has two caches, and its indexer a third
            compressors = len(sublayer.caches) - 1
            return 11 + 2 * self.quantized + 3 * (compressors > 1) + 5 * (compressors > 2)
        if sublayer.caches:
            if not isinstance(self.config, LatentConfig):
                return 6 + 2 * self.quantized
            has_indexer = len(sublayer.caches) > 1
            pools = len(sublayer.caches) > 2
            return 7 + 2 * bool(self.config.q_lora_rank) + 6 * has_indexer + 4 * pools + self.quantized
        if isinstance(sublayer, MixtureOfExperts):
            packs = layout.sequence_parallel and sublayer.scope is Scope.WORLD and bool(sublayer.wire.act_quant)
            return 5 + (layout.world > 1) + self.quantized + packs
        return 4 + 2 * self.quantized

    def _gathered_bytes(self, mlp: Sublayer) -> int:
        wire, hidden = mlp.wire, self.config.hidden_size
        return wire.rows_in(torch.empty(1, hidden + wire.extra_columns, dtype=self._dtype, device=META), hidden).nbytes

    def _dispatched_bytes(self, moe: MixtureOfExperts) -> int:
        picks = torch.empty(1, moe.router.rule.top_k, dtype=torch.int32, device=META)  # and as many weights, in fp32
        token = torch.empty(1, self.config.hidden_size, dtype=self._dtype, device=META)
        if not moe.act_quant:
            return packed_bytes([picks, picks, token])
        values, scales = moe.act_quant.allocate(token, *token.shape)
        return packed_bytes([picks, picks, values, scales.T])

    def _bytes_per_token(self, spec: PagedSpec) -> int:
        entry = spec.allocate(spec.tokens_per_entry, self._dtype, META, self._fp8_cache)
        return -(-entry.nbytes // spec.tokens_per_entry)

    @cached_property
    def _kinds(self) -> list[int]:
        """For each layer, the first that has the same tensors. A rank with few experts is the quickest to build."""
        ranks = min(self.config.routed_experts or 1, self.config.narrowest_mlp)
        first: dict[tuple[Any, ...], int] = {}
        kinds = []
        for index in range(self.config.num_hidden_layers):
            self._family.build_layer(weights := self._weights(Layout(1, ranks, ranks)), self.config, index)
            kinds.append(first.setdefault((*weights.shapes.values(), *weights.dtypes.values()), index))
        return kinds

    def _weights(self, layout: Layout) -> Weights:
        return Weights(layout, META, self._dtype, self._quantization)
