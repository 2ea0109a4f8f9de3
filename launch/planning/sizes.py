"""What a rank holds, found by building the real model on the meta device and counting its tensors."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from latentserve.kernels.routing import LocalExperts
from latentserve.models.decoder import Decoder, Layer
from latentserve.models.families.registry import read_config
from latentserve.models.layers.mlp import DenseMlp
from latentserve.models.layers.moe import MixtureOfExperts, Router
from latentserve.models.layers.mtp import DraftLayer
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout

T = TypeVar("T")
META = torch.device("meta")


class RankSizes(NamedTuple):
    """In bytes."""

    weights: int
    routed_experts: int  # of the weights: read only when a token chooses them
    embedding: int  # of the weights: only looked up. 0 where it is also the head
    kv_per_token: int
    attentions: int  # a count; each has an MLP with it
    expert_chance: float  # that a token chooses a given expert


def _reachable(root: Any, kind: type[T]) -> Iterator[T]:
    """Through attributes, tuples and lists."""
    seen, pending = set(), [root]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple | list):
            pending += item
        elif type(item).__module__.startswith("latentserve."):
            pending += getattr(item, "__dict__", {}).values()


def _held(root: Any) -> int:
    """Views count once, and what only loading needs not at all."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in _reachable(root, Tensor)})


def _routed_bytes(mixture: MixtureOfExperts) -> int:
    local = next(_reachable(mixture, LocalExperts))
    stacks = _held(mixture) - _held([*_reachable(mixture, Router), *_reachable(mixture, DenseMlp)])
    return stacks * len(local.routed) // len(local)


class ModelSizes:
    def __init__(
        self, folder: Path, dtype: str, *, quantize: bool = False, fp8_cache: bool = False, drafts: bool = False
    ) -> None:
        self._family, self.config = read_config(folder)
        self._quantization = read_quantization(folder, None, quantize, META)
        self._dtype, self._fp8_cache, self._drafts = getattr(torch, dtype), fp8_cache, drafts
        self.element_bytes: int = self._dtype.itemsize
        self.quantized = quantize or self._quantization.is_stored

    def of(self, layout: Layout) -> RankSizes:
        """Layers of one kind are built once. Where sizes do not divide, rank 0 has the larger share."""
        weights = self._weights(layout)
        built = {kind: self._family.build_layer(weights, self.config, kind) for kind in set(self._kinds)}
        layers: list[tuple[Layer, int]] = [(built[kind], count) for kind, count in Counter(self._kinds).items()]
        # Before the decoder is built: it gives each layer a view of all layers' expert counts.
        repeats = sum(_held(layer) * (count - 1) for layer, count in layers)
        family = self._family._replace(build_layer=lambda _weights, _config, index: built[self._kinds[index]])
        model = Decoder(family, self.config, weights, Collectives(layout), max_len=1)
        draft = DraftLayer(model, weights) if self._drafts else None
        mixtures = [(mlp, count) for layer, count in layers for mlp in _reachable(layer, MixtureOfExperts)]
        router = next(_reachable(mixtures, Router), None)
        attentions = [*model.attentions, draft.attention] if draft else model.attentions
        embedding = next(copy.target for copy in weights.copies if copy.name == f"{family.embedding}.weight")
        return RankSizes(
            weights=_held([model, draft]) + repeats,
            routed_experts=sum(_routed_bytes(mixture) * count for mixture, count in mixtures),
            embedding=0 if self.config.tie_word_embeddings else embedding.nbytes,
            kv_per_token=sum(
                each.cache_entry.allocate(1, self._dtype, META, self._fp8_cache).nbytes for each in attentions
            ),
            attentions=len(attentions),
            expert_chance=router.rule.top_k / len(router.weight) if router else 0.0,
        )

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
