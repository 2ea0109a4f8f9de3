"""LongCat-Flash: two MLA blocks and two dense MLPs a layer, and a mixture of experts on a shortcut around them."""

from typing import Annotated, Literal, NamedTuple

import msgspec
import torch

from latentserve.kernels.norm import Norm, Normed
from latentserve.kernels.routing import RoutingRule

from ..config import Positive, Size, Theta
from ..decoder import Family, rms_norm
from ..layers.mla import LatentAttention, LatentConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.residual import Attention, Mlp, Stream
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
    attentions: tuple[Attention, ...]
    mlp_norms: tuple[Norm, ...]
    dense: tuple[Mlp, ...]
    experts: Mlp

    @property
    def mlps(self) -> tuple[Mlp, ...]:
        return (*self.dense, self.experts)

    def __call__(self, stream: Stream) -> None:
        first, shortcut = stream.fork(self.dense[0], self.experts, self._attend(stream, 0))
        stream.add(first)
        stream.add(stream.join(self.dense[1], self._attend(stream, 1), shortcut))

    def _attend(self, stream: Stream, half: int) -> Normed:
        """Add this half's attention, and give the input of its MLP."""
        attention = self.attentions[half]
        stream.add(stream.attend(attention, stream.normed(self.attention_norms[half], attention)))
        return stream.normed(self.mlp_norms[half], self.dense[half])


def build_experts(weights: Weights, name: str, config: LongcatConfig) -> MixtureOfExperts:
    hidden, width, identity = config.hidden_size, config.expert_width, config.zero_expert_num or 0
    choices = config.routed_experts + identity
    router = Router(
        # The scale reaches the identity experts too, as in the authors' code.
        RoutingRule(config.moe_topk, scale=config.routed_scaling_factor, identity_experts=identity),
        weights.whole(f"{name}.router.classifier.weight", choices, hidden, dtype=torch.float32),
        weights.whole(f"{name}.router.e_score_correction_bias", choices, dtype=torch.float32),
    )
    return MixtureOfExperts(
        weights, router, width, lambda expert: SwigluMatrices.under(f"{name}.experts.{expert}", hidden, width)
    )


def build_layer(weights: Weights, config: LongcatConfig, index: int) -> ShortcutLayer:
    name, hidden, width = f"model.layers.{index}", config.hidden_size, config.intermediate_size
    if index == 0:
        weights.ignore(r"model\.mtp\..*")  # a dense draft layer
    q_gain = (hidden / config.q_lora_rank) ** 0.5 if config.mla_scale_q_lora else 1
    kv_gain = (hidden / config.kv_lora_rank) ** 0.5 if config.mla_scale_kv_lora else 1
    return ShortcutLayer(
        tuple(rms_norm(weights, f"{name}.input_layernorm.{half}", config) for half in (0, 1)),
        tuple(LatentAttention(weights, f"{name}.self_attn.{half}", config, q_gain, kv_gain) for half in (0, 1)),
        tuple(rms_norm(weights, f"{name}.post_attention_layernorm.{half}", config) for half in (0, 1)),
        tuple(DenseMlp(weights, SwigluMatrices.under(f"{name}.mlps.{half}", hidden, width)) for half in (0, 1)),
        build_experts(weights, f"{name}.mlp", config),
    )


LONGCAT = Family(LongcatConfig, build_layer)
