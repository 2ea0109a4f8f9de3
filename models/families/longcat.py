"""LongCat-Flash: two MLA attentions and two dense MLPs a layer, and a mixture of experts on a shortcut around them."""

from typing import Annotated, Literal, NamedTuple

import msgspec
import torch

from latentserve.kernels.norm import Norm
from latentserve.kernels.routing import RoutingRule

from ..config import Positive, Size, Theta
from ..family import Family
from ..layers.mla import LatentAttention, LatentConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.pre_norm import rms_norm
from ..layers.residual import Residual, Sublayer
from ..loading.weights import Weights


class LongcatConfig(LatentConfig, frozen=True, kw_only=True):
    num_hidden_layers: Size = msgspec.field(name="num_layers")
    intermediate_size: Size = msgspec.field(name="ffn_hidden_size")
    q_lora_rank: Size
    routed_experts: Size = msgspec.field(name="n_routed_experts")
    expert_width: Size = msgspec.field(name="expert_ffn_hidden_size")
    moe_topk: Size
    zero_expert_num: Annotated[int, msgspec.Meta(ge=0)] | None = None
    zero_expert_type: Literal["identity"] | None = "identity"
    norm_topk_prob: Literal[False] = False
    routed_scaling_factor: float = 1.0
    mla_scale_q_lora: bool = True
    mla_scale_kv_lora: bool = True
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 1e7

    def __post_init__(self) -> None:
        if self.moe_topk > self.routed_experts + (self.zero_expert_num or 0):
            raise ValueError("moe_topk is more than n_routed_experts and zero_expert_num together")


class ShortcutLayer(NamedTuple):
    attention_norms: tuple[Norm, ...]  # two of each
    attentions: tuple[Sublayer, ...]
    mlp_norms: tuple[Norm, ...]
    dense: tuple[Sublayer, ...]
    moe: Sublayer

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return *self.attentions, *self.dense, self.moe

    def __call__(self, residual: Residual) -> None:
        residual.apply(self.attention_norms[0], self.attentions[0])
        shortcut = residual.fork(self.mlp_norms[0], self.dense[0], other=self.moe)
        residual.apply(self.attention_norms[1], self.attentions[1])
        residual.apply(self.mlp_norms[1], self.dense[1])
        residual.join(shortcut)


def build_moe(weights: Weights, name: str, config: LongcatConfig) -> MixtureOfExperts:
    hidden = config.hidden_size
    width = config.expert_width
    identity = config.zero_expert_num or 0
    choices = config.routed_experts + identity
    router = Router(
        weights,
        # The scale reaches the identity experts too, as in the authors' code.
        RoutingRule(config.moe_topk, scale=config.routed_scaling_factor, identity_experts=identity),
        weights.whole(f"{name}.router.classifier.weight", choices, hidden, dtype=torch.float32),
        weights.whole(f"{name}.router.e_score_correction_bias", choices, dtype=torch.float32),
    )
    return MixtureOfExperts(
        weights, router, width, lambda expert: SwigluMatrices.under(f"{name}.experts.{expert}", hidden, width)
    )


def build_layer(weights: Weights, config: LongcatConfig, index: int) -> ShortcutLayer:
    name = f"model.layers.{index}"
    hidden = config.hidden_size
    width = config.intermediate_size
    q_gain = (hidden / config.q_lora_rank) ** 0.5 if config.mla_scale_q_lora else 1
    kv_gain = (hidden / config.kv_lora_rank) ** 0.5 if config.mla_scale_kv_lora else 1
    return ShortcutLayer(
        attention_norms=tuple(rms_norm(weights, f"{name}.input_layernorm.{i}", config) for i in (0, 1)),
        attentions=tuple(LatentAttention(weights, f"{name}.self_attn.{i}", config, q_gain, kv_gain) for i in (0, 1)),
        mlp_norms=tuple(rms_norm(weights, f"{name}.post_attention_layernorm.{i}", config) for i in (0, 1)),
        dense=tuple(DenseMlp(weights, SwigluMatrices.under(f"{name}.mlps.{i}", hidden, width)) for i in (0, 1)),
        moe=build_moe(weights, f"{name}.mlp", config),
    )


def unused_tensors(config: LongcatConfig) -> list[str]:
    """A dense draft layer; and the matrices that some transformers releases give the identity experts."""
    identities = "|".join(str(config.routed_experts + index) for index in range(config.zero_expert_num or 0))
    return [r"model\.mtp\..*", rf".*\.experts\.({identities})\.(gate|up)_proj\.weight"]


LONGCAT = Family(LongcatConfig, build_layer, ignored=unused_tensors)
