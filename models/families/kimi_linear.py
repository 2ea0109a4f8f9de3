"""Kimi-Linear: KDA in three layers of four, and MLA without RoPE in the others."""

from typing import ClassVar, Literal

import msgspec

from ..config import Positive, Size
from ..family import Family
from ..layers.kda import DeltaAttention, KdaConfig, LowerBound
from ..layers.mla import LatentAttention
from ..layers.pre_norm import PreNormLayer
from ..layers.residual import Sublayer
from ..loading.weights import Weights
from .deepseek import V3Config, build_mlp

LayerType = Literal["linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention"]


class HybridConfig(V3Config, frozen=True, kw_only=True):
    """KDA is spelled in `linear_attn_config` as published, and in the fields after it as transformers saves it."""

    FIRST_LAYER: ClassVar[int] = 0  # in `kda_layers`

    rms_norm_eps: Positive = 1e-5
    n_group: Size | None = 1
    topk_group: Size | None = 1
    n_shared_experts: Size = 1
    mla_use_nope: Literal[True] = True
    linear_attn_config: KdaConfig = KdaConfig()
    linear_num_heads: Size
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    linear_lower_bound: LowerBound | None = None
    layer_types: tuple[LayerType, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        stated = self.linear_attn_config
        layers = range(self.num_hidden_layers)
        if self.layer_types and len(self.layer_types) >= len(layers):
            linear = [index for index in layers if self.layer_types[index] == "linear_attention"]
        elif not self.layer_types and stated.kda_layers is not None:
            linear = [index for index in layers if index + self.FIRST_LAYER in stated.kda_layers]
        else:
            raise ValueError("layer_types must list every layer, or else linear_attn_config its kda_layers")
        whole = KdaConfig(
            num_heads=stated.num_heads or self.linear_num_heads,
            head_dim=stated.head_dim or self.linear_head_dim,
            short_conv_kernel_size=stated.short_conv_kernel_size or self.linear_conv_kernel_dim,
            gate_lower_bound=stated.gate_lower_bound or self.linear_lower_bound,
            kda_layers=tuple(index + self.FIRST_LAYER for index in linear),
        )
        settled = {
            "linear_attn_config": whole,
            "linear_num_heads": whole.num_heads,
            "linear_head_dim": whole.head_dim,
            "linear_conv_kernel_dim": whole.short_conv_kernel_size,
            "linear_lower_bound": whole.gate_lower_bound,
            "layer_types": None,
        }
        for name, value in settled.items():
            msgspec.structs.force_setattr(self, name, value)

    @property
    def latent_norm_eps(self) -> float:
        """As in vLLM. For Kimi-Linear, transformers fixes 1e-6."""
        return self.rms_norm_eps

    @property
    def rotates(self) -> bool:
        return False

    @property
    def fewest_heads(self) -> int:
        return min(self.num_attention_heads, self.linear_num_heads)

    def is_linear(self, index: int) -> bool:
        return index + self.FIRST_LAYER in (self.linear_attn_config.kda_layers or ())


class KimiLinearConfig(HybridConfig, frozen=True, kw_only=True):
    FIRST_LAYER: ClassVar[int] = 1

    max_position_embeddings: Size = msgspec.field(name="model_max_length", default=1 << 20)
    routed_experts: Size = msgspec.field(name="num_experts")
    num_experts_per_tok: Size = msgspec.field(name="num_experts_per_token")
    n_shared_experts: Size = msgspec.field(name="num_shared_experts", default=1)
    n_group: Size | None = msgspec.field(name="num_expert_group", default=1)
    norm_topk_prob: bool | None = msgspec.field(name="moe_renormalize", default=True)
    scoring_func: Literal["sigmoid"] = msgspec.field(name="moe_router_activation_func", default="sigmoid")
    routed_scaling_factor: float = 2.446
    first_k_dense_replace: int = 1
    linear_num_heads: Size = 32


def build_layer(weights: Weights, config: KimiLinearConfig, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention: Sublayer
    if config.is_linear(index):
        attention = DeltaAttention(weights, f"{name}.self_attn", config, config.linear_attn_config)
    else:
        attention = LatentAttention(weights, f"{name}.self_attn", config)
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


KIMI_LINEAR = Family(KimiLinearConfig, build_layer)
