"""The usual decoder layer, and its norms."""

from typing import NamedTuple, Protocol

from latentserve.kernels.norm import Norm

from ..config import ModelConfig
from ..loading.weights import Weights
from .residual import Residual, Sublayer


def rms_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    return Norm(weights.whole(f"{name}.weight", config.hidden_size), config.rms_norm_eps)


def layer_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    """Without a bias."""
    return rms_norm(weights, name, config)._replace(centered=True)


class Layer(Protocol):
    @property
    def sublayers(self) -> tuple[Sublayer, ...]: ...

    def __call__(self, residual: Residual, /) -> None: ...


class PreNormLayer(NamedTuple):
    """x += attention(norm(x)); x += mlp(norm(x))"""

    attention_norm: Norm
    attention: Sublayer
    mlp_norm: Norm
    mlp: Sublayer
    scale: float = 1.0  # of both terms

    @classmethod
    def under(
        cls, name: str, weights: Weights, config: ModelConfig, attention: Sublayer, mlp: Sublayer
    ) -> "PreNormLayer":
        """With RMS norms by their usual names."""
        return cls(
            attention_norm=rms_norm(weights, f"{name}.input_layernorm", config),
            attention=attention,
            mlp_norm=rms_norm(weights, f"{name}.post_attention_layernorm", config),
            mlp=mlp,
            scale=config.residual_multiplier,
        )

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.attention, self.mlp

    def __call__(self, residual: Residual) -> None:
        residual.apply(self.attention_norm, self.attention, self.scale)
        residual.apply(self.mlp_norm, self.mlp, self.scale)
