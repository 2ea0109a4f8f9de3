"""DeepSeek's DSpark: layers that draft a block of tokens in one pass, with the model's own states in their windows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.embedding import embed
from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Norm, add_norm

from ..batch import Batch
from ..config import ModelConfig
from ..loading.weights import Weights, span
from .hyper import HyperResidual
from .linear import Linear, Projection
from .mtp import DraftLayers
from .pre_norm import Layer, rms_norm
from .residual import Partial
from .window import WindowAttention


class DsparkSizes(NamedTuple):
    block: int  # tokens: the last sample, and then
    noise_token: int
    taps: tuple[int, ...]
    markov_rank: int


class Dspark(DraftLayers):
    """`names` are those of its `layers`, whose attention takes blocks."""

    def __init__(
        self,
        weights: Weights,
        names: Sequence[str],
        config: ModelConfig,
        layers: Sequence[Layer],
        final_norm: Norm,
        sizes: DsparkSizes,
    ) -> None:
        hidden = self.tapped_width = config.hidden_size
        self.sizes = sizes
        self.taps = sizes.taps
        self._layers = layers
        self.sublayers = tuple(sublayer for layer in layers for sublayer in layer.sublayers)
        self._join = Linear(weights, len(self.taps) * hidden, Projection(f"{names[0]}.main_proj", hidden), plain=True)
        self._join_norm = rms_norm(weights, f"{names[0]}.main_norm", config)
        self._final_norm = final_norm
        self._batch_invariant = weights.batch_invariant
        markov = f"{names[-1]}.markov_head.markov_w"
        shape = config.vocab_size, sizes.markov_rank
        own = weights.layout.vocabulary(config.vocab_size)
        self._markov_in = weights.whole(f"{markov}1.weight", *shape)
        self._markov_out = weights.fill(weights.empty(len(own), shape[1]), f"{markov}2.weight", shape, (span(own),))

    def read(self, tapped: list[Tensor]) -> Tensor:
        means = torch.cat([streams.mean(1) for streams in tapped], dim=1)
        return add_norm(self._join.for_norm(means), None, self._join_norm).values

    def __call__(self, embedded: Partial, hidden_states: Tensor, batch: Batch) -> Tensor:
        """Only fills the windows."""
        for sublayer in self.sublayers:
            if isinstance(sublayer, WindowAttention):
                sublayer.fill_window(hidden_states[:, -self.tapped_width :], batch)
        return hidden_states

    def run_blocks(self, embedded: Partial, batch: Batch) -> Tensor:
        """Each token's hidden state gives the draft after it."""
        residual = HyperResidual(batch, embedded)
        for layer in self._layers:
            layer(residual)
        return residual.hidden_states(self._final_norm)

    def logit_bias(self, previous: Tensor) -> Tensor:
        """What the token before each draft adds to its logits, in this rank's shard of the vocabulary."""
        bias = previous.new_empty(len(previous), len(self._markov_out), dtype=torch.float32)
        return matmul(embed(previous, self._markov_in, 0), self._markov_out, bias, self._batch_invariant)
