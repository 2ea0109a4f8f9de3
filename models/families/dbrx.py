"""DBRX: LayerNorm, a clamped fused projection, and each layer's experts in three long matrices."""

from typing import Literal

import msgspec
from msgspec.structs import force_setattr

from latentserve.kernels.routing import RoutingRule

from ..config import Positive, Size, Theta
from ..family import Family
from ..layers.gqa import AttentionStyle, GroupedAttention, GroupedConfig
from ..layers.mlp import SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.pre_norm import PreNormLayer, layer_norm
from ..loading.formats import Stored
from ..loading.weights import Weights


class AttnConfig(msgspec.Struct, frozen=True):
    kv_n_heads: Size = 1
    clip_qkv: Positive | None = None
    rope_theta: Theta = 10000.0


class FfnConfig(msgspec.Struct, frozen=True):
    ffn_hidden_size: Size
    moe_num_experts: Size
    moe_top_k: Size
    moe_normalize_expert_weights: float | None = 1.0  # the p of a p-norm
    ffn_act_fn: dict[Literal["name"], Literal["silu"]] | None = None

    def __post_init__(self) -> None:
        if self.moe_top_k > self.moe_num_experts:
            raise ValueError("moe_top_k is more than moe_num_experts")
        if self.moe_normalize_expert_weights not in (1, None):
            raise ValueError("moe_normalize_expert_weights must be 1 or null")


class DbrxConfig(GroupedConfig, frozen=True, kw_only=True):
    hidden_size: Size = msgspec.field(name="d_model")
    num_hidden_layers: Size = msgspec.field(name="n_layers")
    num_attention_heads: Size = msgspec.field(name="n_heads")
    max_position_embeddings: Size = msgspec.field(name="max_seq_len")
    attn_config: AttnConfig
    ffn_config: FfnConfig
    intermediate_size: Size = 1  # set from ffn_config
    rms_norm_eps: Positive = 1e-5

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.attn_config.kv_n_heads:
            raise ValueError("kv_n_heads must divide n_heads")
        force_setattr(self, "intermediate_size", self.ffn_config.ffn_hidden_size)
        force_setattr(self, "routed_experts", self.ffn_config.moe_num_experts)
        force_setattr(self, "num_key_value_heads", self.attn_config.kv_n_heads)
        force_setattr(self, "rope_theta", self.attn_config.rope_theta)
        # transformers ignores the nested theta, and saves its own default of 10000 here.
        force_setattr(self, "rope_parameters", None)


def build_layer(weights: Weights, config: DbrxConfig, index: int) -> PreNormLayer:
    name = f"transformer.blocks.{index}"
    ffn = config.ffn_config
    experts = ffn.moe_num_experts
    hidden = config.hidden_size
    width = ffn.ffn_hidden_size

    def locate(expert: int) -> SwigluMatrices:
        gate, up, down = (
            Stored(f"{name}.ffn.experts.mlp.{matrix}", (experts * width, hidden), offset=expert * width)
            for matrix in ("w1", "v1", "w2")
        )
        return SwigluMatrices(gate, up, down._replace(transposed=True))

    rule = RoutingRule(ffn.moe_top_k, normalize=ffn.moe_normalize_expert_weights is not None)
    router = Router(weights, rule, weights.whole(f"{name}.ffn.router.layer.weight", experts, hidden))
    style = AttentionStyle(fused="Wqkv", out="out_proj", clip=config.attn_config.clip_qkv)
    return PreNormLayer(
        attention_norm=layer_norm(weights, f"{name}.norm_attn_norm.norm_1", config),
        attention=GroupedAttention(weights, f"{name}.norm_attn_norm.attn", config, style),
        mlp_norm=layer_norm(weights, f"{name}.norm_attn_norm.norm_2", config),
        mlp=MixtureOfExperts(weights, router, width, locate),
    )


DBRX = Family(
    DbrxConfig, build_layer, build_norm=layer_norm, embedding="transformer.wte", final_norm="transformer.norm_f"
)
