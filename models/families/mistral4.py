"""Mistral Small 4: MLA whose queries grow with their position, and a softmax router."""

from typing import Literal

from ..family import Family
from ..layers.mla import LatentAttention
from ..layers.pre_norm import PreNormLayer
from ..layers.rope import shared_query_gains
from ..loading.weights import Weights
from .deepseek import V2Config, build_mlp


class Mistral4Config(V2Config, frozen=True, kw_only=True):
    n_group: Literal[1] | None = None
    norm_topk_prob: bool | None = True

    @property
    def softmax_scale(self) -> float:
        """Without YaRN's mscale, as Mistral's own config says (`apply_scale: false`). transformers applies it."""
        return (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5


def build_layer(weights: Weights, config: Mistral4Config, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention = LatentAttention(
        weights, f"{name}.self_attn", config, position_gains=shared_query_gains(weights, config)
    )
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


MISTRAL4 = Family(Mistral4Config, build_layer)
