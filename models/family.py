"""What a family's file says about its models."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from latentserve.errors import EngineError
from latentserve.kernels.norm import Norm

from .config import ModelConfig
from .layers.mtp import DraftLayers
from .layers.pre_norm import Layer, rms_norm
from .layers.residual import Residual
from .loading.weights import Weights


@dataclass(frozen=True)
class Family:
    config: type[ModelConfig]
    build_layer: Callable[[Weights, Any, int], Layer]  # (weights, config, layer index)
    _: KW_ONLY
    build_norm: Callable[[Weights, str, Any], Norm] = rms_norm
    build_draft: Callable[[Weights, Any], DraftLayers] | None = None
    residual: type[Residual] = Residual
    ignored: Callable[[Any], list[str]] = lambda config: []  # patterns of tensors that serving can do without
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    def draft_builder(self, config: ModelConfig) -> Callable[[Weights, Any], DraftLayers]:
        """Refuses a model that cannot draft."""
        if self.build_draft is None:
            raise EngineError("--draft-tokens needs a DeepSeek MTP layer, and this model family has none")
        if config.num_nextn_predict_layers < 1:
            raise EngineError("--draft-tokens needs an MTP layer, and config.json has none (num_nextn_predict_layers)")
        return self.build_draft
