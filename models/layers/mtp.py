"""DeepSeek's multi-token prediction (NextN) layer: from the state at i and token i + 1, it predicts token i + 2."""

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.norm import add_norm

from ..batch import Batch
from ..config import ModelConfig
from ..decoder import Decoder, ExpertCounts, rms_norm
from ..families.deepseek import V2Config, build_layer
from ..loading.weights import Weights
from .linear import Linear, Output
from .residual import Stream


def config_with_mtp(config: ModelConfig) -> V2Config:
    if not isinstance(config, V2Config):
        raise EngineError("--draft-tokens needs a DeepSeek MTP layer, and this model family has none")
    if config.num_nextn_predict_layers < 1:
        raise EngineError("--draft-tokens needs an MTP layer, and config.json has none (num_nextn_predict_layers)")
    return config


class DraftLayer:
    """It shares the model's embedding and head; the checkpoint's copies of them are not read."""

    def __init__(self, model: Decoder, weights: Weights) -> None:
        config = config_with_mtp(model.config)
        name, hidden = f"model.layers.{config.num_hidden_layers}", config.hidden_size
        self._model = model
        self._token_norm, self._state_norm, self._final_norm = (
            rms_norm(weights, f"{name}.{part}", config) for part in ("enorm", "hnorm", "shared_head.norm")
        )
        self._join = Linear(weights, 2 * hidden, Output(f"{name}.eh_proj", hidden), plain=True)
        self._layer = build_layer(weights, config, config.num_hidden_layers)
        self.attention = self._layer.attention
        self.expert_counts = ExpertCounts([self._layer], weights.device)

    def __call__(self, batch: Batch, states: Tensor, cache: Tensor) -> Tensor:
        """Final states, as the model gives them. The batch's ids are those of the tokens one position ahead.

        `states` are the model's final states, or this layer's own, in the residual's layout.
        """
        model = self._model
        self.expert_counts.start_pass()
        tokens = add_norm(model.embed(batch.tokens.ids), None, self._token_norm).values
        stream = Stream(model.collectives, batch, [cache], model.angles)
        stream.add(self._join(torch.cat([tokens, add_norm(states, None, self._state_norm).values], dim=1)))
        self._layer(stream)
        return model.collectives.enter_attention(stream.normed(self._final_norm).values)
