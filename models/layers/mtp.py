"""DeepSeek's multi-token prediction (MTP) layer: from the hidden state at i and token i + 1, it drafts token i + 2."""

import torch
from torch import Tensor

from latentserve.kernels.norm import Norm, add_norm
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..config import ModelConfig
from ..loading.weights import Weights
from .hyper import HyperResidual
from .linear import Linear, Projection
from .pre_norm import Layer, rms_norm
from .residual import Partial, Residual, Sublayer


class DraftLayers:
    """They share the model's embedding and head; the checkpoint's copies of those are not read.

    Those with `taps` take the residual after these layers of the model. What `read` makes of it follows the final
    norm in each row of the hidden states.
    """

    sublayers: tuple[Sublayer, ...]
    selects_once = False  # the later passes of a step attend to the keys that its first pass selected
    taps: tuple[int, ...] = ()
    tapped_width = 0

    def read(self, tapped: list[Tensor]) -> Tensor:
        """[tokens, tapped_width]"""
        return tapped[0].flatten(1)

    def __call__(self, embedded: Partial, hidden_states: Tensor, batch: Batch) -> Tensor:
        """`embedded` is of the tokens one position ahead. `hidden_states` are the model's, or these layers' own."""
        raise NotImplementedError


class MtpLayer(DraftLayers):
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
        tokens = Residual(batch, embedded).norm(self._token_norm).values
        states = add_norm(batch.collectives.own_tokens(hidden_states), None, self._state_norm).values
        residual = Residual(batch, Partial(self._join(torch.cat([tokens, states], dim=1)), Scope.LOCAL))
        self._layer(residual)
        return residual.hidden_states(self._final_norm)


class HyperMtpLayer(DraftLayers):
    """With hyper-connections. It goes on from the model's last streams, each joined with the token."""

    def __init__(self, weights: Weights, name: str, config: ModelConfig, layer: Layer, final_norm: Norm) -> None:
        assert final_norm.mixer
        hidden = self._hidden = config.hidden_size
        self.taps = (config.num_hidden_layers - 1,)
        self.tapped_width = final_norm.mixer.streams * hidden
        self._token_norm = rms_norm(weights, f"{name}.enorm", config)
        self._state_norm = rms_norm(weights, f"{name}.hnorm", config)
        self._final_norm = final_norm
        self._from_token = Linear(weights, hidden, Projection(f"{name}.e_proj", hidden), plain=True)
        self._from_stream = Linear(weights, hidden, Projection(f"{name}.h_proj", hidden), plain=True)
        self._layer = layer
        self.sublayers = layer.sublayers

    def __call__(self, embedded: Partial, hidden_states: Tensor, batch: Batch) -> Tensor:
        tokens = self._from_token(Residual(batch, embedded).norm(self._token_norm))
        streams = batch.collectives.own_tokens(hidden_states)[:, self._hidden :].reshape(-1, self._hidden)
        streams = self._from_stream(add_norm(streams, None, self._state_norm)).unflatten(0, (len(tokens), -1))
        residual = HyperResidual(batch, Partial(tokens, Scope.LOCAL), streams)
        self._layer(residual)
        residual.tap()
        return residual.hidden_states(self._final_norm, self.read)
