"""Llama."""

from ..family import Family
from ..layers.gqa import GroupedAttention, GroupedConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.pre_norm import PreNormLayer
from ..loading.weights import Weights


def build_layer(weights: Weights, config: GroupedConfig, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention = GroupedAttention(weights, f"{name}.self_attn", config)
    mlp = DenseMlp(weights, SwigluMatrices.under(f"{name}.mlp", config.hidden_size, config.intermediate_size))
    return PreNormLayer.under(name, weights, config, attention, mlp)


LLAMA = Family(GroupedConfig, build_layer)
