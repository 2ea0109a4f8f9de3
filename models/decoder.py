"""Embedding, layers and head: the frame that every family fills."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from latentserve.kernels.embedding import embed
from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Norm
from latentserve.parallel.collectives import Collectives

from .batch import Batch
from .config import ModelConfig
from .layers.moe import MixtureOfExperts
from .layers.residual import Attention, Mlp, Stream
from .layers.rope import angle_table
from .loading.weights import Weights, span


class Layer(Protocol):
    @property
    def attentions(self) -> tuple[Attention, ...]:
        """In the order in which they run."""

    @property
    def mlps(self) -> tuple[Mlp, ...]: ...

    def __call__(self, stream: Stream) -> None: ...


class PreNormLayer(NamedTuple):
    """The usual layer: x += attention(norm(x)); x += mlp(norm(x))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    scale: float = 1.0  # of both terms

    @classmethod
    def under(cls, name: str, weights: Weights, config: ModelConfig, attention: Attention, mlp: Mlp) -> "PreNormLayer":
        """With RMS norms by their usual names."""
        first, second = (rms_norm(weights, f"{name}.{part}_layernorm", config) for part in ("input", "post_attention"))
        return cls(first, attention, second, mlp, config.residual_multiplier)

    @property
    def attentions(self) -> tuple[Attention, ...]:
        return (self.attention,)

    @property
    def mlps(self) -> tuple[Mlp, ...]:
        return (self.mlp,)

    def __call__(self, stream: Stream) -> None:
        stream.add(stream.attend(self.attention, stream.normed(self.attention_norm, self.attention)), self.scale)
        stream.add(stream.mlp(self.mlp, stream.normed(self.mlp_norm, self.mlp)), self.scale)


def rms_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    return Norm(weights.whole(f"{name}.weight", config.hidden_size), config.rms_norm_eps)


def layer_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    """Without a bias."""
    return rms_norm(weights, name, config)._replace(centered=True)


class ExpertCounts:
    """The tokens that each place of each mixture of experts got on this rank: in this pass, and in all."""

    def __init__(self, layers: Iterable[Layer], device: torch.device) -> None:
        self.mixtures = [mlp for layer in layers for mlp in layer.mlps if isinstance(mlp, MixtureOfExperts)]
        width = max((len(mixture.counts) for mixture in self.mixtures), default=0)
        # Rows start on 16 bytes, as compiled kernels assume.
        self._latest = torch.zeros(len(self.mixtures), width + -width % 4, dtype=torch.int32, device=device)
        self._earlier = torch.zeros(self._latest.shape, dtype=torch.int64, device=device)
        for mixture, row in zip(self.mixtures, self._latest, strict=True):
            mixture.counts = row[: len(mixture.counts)]

    def start_pass(self) -> None:
        if self.mixtures:
            self._earlier += self._latest
            self._latest.zero_()

    def take(self) -> Tensor:
        """[mixtures, this rank's places and more]: the tokens since the last call."""
        self.start_pass()
        totals = self._earlier.clone()
        self._earlier.zero_()
        return totals


class Family(NamedTuple):
    config: type[ModelConfig]
    build_layer: Callable[[Weights, Any, int], Layer]  # (weights, config, layer index)
    build_norm: Callable[[Weights, str, Any], Norm] = rms_norm
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"


class Decoder:
    def __init__(
        self, family: Family, config: ModelConfig, weights: Weights, collectives: Collectives, max_len: int
    ) -> None:
        self.config, self.weights, self.collectives = config, weights, collectives
        held, hidden = weights.layout.vocabulary(config.vocab_size), config.hidden_size
        self._first_id = held.start

        def table(name: str) -> Tensor:
            shape = config.vocab_size, hidden
            return weights.fill(weights.empty(len(held), hidden), f"{name}.weight", shape, (span(held),))

        self._embedding = table(family.embedding)
        if config.tie_word_embeddings:
            self._head = self._embedding
            weights.ignore(rf"{family.head}\.weight")
        else:
            self._head = table(family.head)
        weights.ignore(r".*\.inv_freq")
        self.layers = [family.build_layer(weights, config, index) for index in range(config.num_hidden_layers)]
        self.attentions = [attention for layer in self.layers for attention in layer.attentions]
        self.expert_counts = ExpertCounts(self.layers, weights.device)
        self._final_norm = family.build_norm(weights, family.final_norm, config)
        self.angles = angle_table(config, self.attentions[0].rope_width, max_len, weights.device)

    def embed(self, ids: Tensor) -> Tensor:
        """A replica's ids to vectors in the residual's layout."""
        return self.collectives.leave_attention(embed(ids, self._embedding, self._first_id))

    def __call__(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """The final states of this replica's tokens: [tokens, hidden]. `caches` go with `attentions`."""
        self.expert_counts.start_pass()
        stream = Stream(self.collectives, batch, caches, self.angles)
        stream.add(self.embed(batch.tokens.ids), self.config.embedding_multiplier)
        for layer in self.layers:
            layer(stream)
        return self.collectives.enter_attention(stream.normed(self._final_norm).values)

    def logits(self, states: Tensor, out: Tensor) -> Tensor:
        """Fill and return `out`: [len(states), vocab] in fp32, the same on all of a replica's ranks."""
        if self._head.shape[0] == out.shape[1]:
            matmul(states, self._head, out)
        else:
            mine = matmul(states, self._head, out.new_empty(states.shape[0], self._head.shape[0]))
            self.collectives.gather_vocabulary(mine, out)
        return out if self.config.logits_scaling == 1 else out.div_(self.config.logits_scaling)
