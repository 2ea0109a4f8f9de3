"""DeepSeek's multi-token prediction (MTP) layer: from the hidden state at i and token i + 1, it drafts token i + 2."""

import torch
from torch import Tensor

from latentserve.kernels.norm import add_norm
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..config import ModelConfig
from ..loading.weights import Weights
from .linear import Linear, Projection
from .pre_norm import Layer, rms_norm
from .residual import Partial, Residual


class MtpLayer:
    """It shares the model's embedding and head; the checkpoint's copies of them are not read.

    With `selects_once`, the later passes of a step attend to the keys that its first pass selected.
    """

    def __init__(
        self, weights: Weights, name: str, config: ModelConfig, layer: Layer, *, selects_once: bool = False
    ) -> None:
        self.selects_once = selects_once
        hidden = config.hidden_size
        self._token_norm = rms_norm(weights, f"{name}.enorm", config)
        self._state_norm = rms_norm(weights, f"{name}.hnorm", config)
        self._final_norm = rms_norm(weights, f"{name}.shared_head.norm", config)
        self._join = Linear(weights, 2 * hidden, Projection(f"{name}.eh_proj", hidden), plain=True)
        self._layer = layer
        self.sublayers = layer.sublayers

    def __call__(self, embedded: Partial, hidden_states: Tensor, batch: Batch) -> Tensor:
        """`embedded` is of the tokens one position ahead. `hidden_states` are the model's, or this layer's own."""
        tokens = Residual(batch, embedded).norm(self._token_norm).values
        states = add_norm(batch.collectives.own_tokens(hidden_states), None, self._state_norm).values
        residual = Residual(batch, Partial(self._join(torch.cat([tokens, states], dim=1)), Scope.LOCAL))
        self._layer(residual)
        return residual.hidden_states(self._final_norm)
