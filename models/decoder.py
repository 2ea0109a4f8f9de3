"""Embedding, layers and head: the frame that every family fills."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import islice

from torch import Tensor

from latentserve.kernels.backend import nvtx_range
from latentserve.kernels.embedding import embed
from latentserve.kernels.matmul import matmul
from latentserve.parallel.collectives import Collectives, Scope

from .batch import Batch
from .config import ModelConfig
from .family import Family
from .layers.moe import MixtureOfExperts
from .layers.pre_norm import Layer
from .layers.residual import Partial
from .loading.weights import Typical, Weights, span

# Dummy sublayers give values near 1. Token embeddings must stand out from their sum, or all tokens would route alike.
TYPICAL_EMBEDDING = Typical(std=5)


class Decoder:
    def __init__(
        self, family: Family, config: ModelConfig, weights: Weights, collectives: Collectives, *, drafts: bool = False
    ) -> None:
        """Without `drafts`, the MTP layer is neither loaded nor required."""
        self.config = config
        self.weights = weights
        self.collectives = collectives
        self._residual = family.residual
        self._vocabulary = weights.layout.vocabulary(config.vocab_size)
        weights.ignore(r".*\.inv_freq", *family.ignored(config))

        self.embedding = self._table(family.embedding, TYPICAL_EMBEDDING)
        if config.tie_word_embeddings:
            self._head = self.embedding
            weights.ignore(rf"{family.head}\.weight")
        else:
            self._head = self._table(family.head)
        self.layers: list[Layer] = []
        self._kinds: list[Hashable] = []  # layers of one kind have tensors of the same shapes and types
        for index in range(config.num_hidden_layers):
            known = len(weights.shapes)
            self.layers.append(family.build_layer(weights, config, index))
            names = islice(weights.shapes, known, None)
            self._kinds.append(tuple((weights.shapes[name], weights.dtypes.get(name)) for name in names))
        self._running = list(range(len(self.layers)))
        self._final_norm = family.build_norm(weights, family.final_norm, config)
        self.draft_layers = family.draft_builder(config)(weights, config) if drafts else None
        self._taps = self.draft_layers.taps if self.draft_layers else ()
        self.hidden_width = config.hidden_size + (self.draft_layers.tapped_width if self.draft_layers else 0)

        self.sublayers = [sublayer for layer in self.layers for sublayer in layer.sublayers]
        self.sublayers += self.draft_layers.sublayers if self.draft_layers else ()
        self.caches = [cache for sublayer in self.sublayers for cache in sublayer.caches]
        self.moe_layers = [sublayer for sublayer in self.sublayers if isinstance(sublayer, MixtureOfExperts)]

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden states of this replica's tokens: [tokens, hidden_width]."""
        embedded = self.embed(batch.tokens.ids, self.config.embedding_multiplier)
        if self.collectives.layout.tp_rank == 0:  # the other ranks' shares are zeros
            for first, given in batch.prompt_embeds.items():
                assert isinstance(embedded.values, Tensor)
                embedded.values[first : first + len(given)] = given
        residual = self._residual(batch, embedded)
        for index in self._running:
            with nvtx_range(f"layer {index}"):
                self.layers[index](residual)
            if index in self._taps:
                residual.tap()
        return residual.hidden_states(self._final_norm, self.draft_layers.read if self.draft_layers else None)

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """For warm-up: passes skip the layers that launch nothing new.

        A layer's first kernel takes the output of the layer before, so each pair of kinds runs once.
        """
        everything = self._running
        pairs = {pair: index for index, pair in enumerate(zip(self._kinds, self._kinds[1:], strict=False))}
        paired = (index + offset for index in pairs.values() for offset in (0, 1))
        self._running = sorted({0, everything[-1], *paired, *self._taps})
        try:
            yield
        finally:
            self._running = everything

    def draft(self, batch: Batch, hidden_states: Tensor) -> Tensor:
        """The MTP layer's hidden states. The batch's ids are those of the tokens one position ahead."""
        assert self.draft_layers
        return self.draft_layers(self.embed(batch.tokens.ids), hidden_states, batch)

    def logits(self, hidden_states: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
        """Fill and return `out`: [rows, vocab] in fp32. With fewer rows than tokens, each TP rank gets its share.

        `bias` is for this rank's shard of the vocabulary.
        """
        hidden_states = hidden_states[:, : self.config.hidden_size]
        sharded = len(self._head) < out.shape[1]
        mine = out.new_empty(len(hidden_states), len(self._head)) if sharded else out
        matmul(hidden_states, self._head, mine, batch_invariant=self.weights.batch_invariant)
        if bias is not None:
            mine += bias
        if sharded:
            self.collectives.gather_vocabulary(mine, out)
        return out if self.config.logits_scaling == 1 else out.div_(self.config.logits_scaling)

    def embed(self, ids: Tensor, scale: float = 1.0) -> Partial:
        return Partial(embed(ids, self.embedding, self._vocabulary.start), Scope.REPLICA, scale)

    def _table(self, name: str, typical: Typical | None = None) -> Tensor:
        """This rank's shard of a [vocab, hidden] matrix."""
        vocab, hidden = self.config.vocab_size, self.config.hidden_size
        shard = self.weights.empty(len(self._vocabulary), hidden)
        return self.weights.fill(shard, f"{name}.weight", (vocab, hidden), (span(self._vocabulary),), typical)
