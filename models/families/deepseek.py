"""DeepSeek-V2, V2-Lite, V3 and R1, Kimi-K2 and Moonlight; and deepseek-moe, which has Llama's attention."""

from typing import Annotated, Literal

import msgspec
import torch

from latentserve.kernels.routing import RoutingRule

from ..config import Size
from ..family import Family
from ..layers.gqa import GroupedAttention, GroupedConfig
from ..layers.mla import LatentAttention, LatentConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.mtp import MtpLayer
from ..layers.pre_norm import PreNormLayer
from ..loading.weights import Weights

TopkMethod = Literal["greedy", "group_limited_greedy", "noaux_tc"]


class V1Config(GroupedConfig, frozen=True, kw_only=True):
    routed_experts: Size = msgspec.field(name="n_routed_experts")
    expert_width: Size = msgspec.field(name="moe_intermediate_size")
    num_experts_per_tok: Size
    n_shared_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None
    first_k_dense_replace: int = 0
    moe_layer_freq: Size = 1
    topk_method: Literal["greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.routed_experts:
            raise ValueError("num_experts_per_tok is more than n_routed_experts")

    @property
    def routing(self) -> RoutingRule:
        return RoutingRule(self.num_experts_per_tok, normalize=bool(self.norm_topk_prob))


class V2Config(LatentConfig, frozen=True, kw_only=True):
    routed_experts: Size = msgspec.field(name="n_routed_experts")
    expert_width: Size = msgspec.field(name="moe_intermediate_size")
    num_experts_per_tok: Size
    n_shared_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None
    first_k_dense_replace: int = 0
    moe_layer_freq: Size = 1
    n_group: Size | None = None
    topk_group: Size | None = None
    topk_method: TopkMethod = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None  # wins over first_k_dense_replace

    def __post_init__(self) -> None:
        if self.mlp_layer_types and len(self.mlp_layer_types) < self.num_hidden_layers:
            raise ValueError("mlp_layer_types has fewer entries than num_hidden_layers")
        # transformers saves the list that the other fields imply. It is the same config without it.
        implied = ("dense" if _is_dense_by_rule(self, index) else "sparse" for index in range(self.num_hidden_layers))
        if self.mlp_layer_types == tuple(implied):
            msgspec.structs.force_setattr(self, "mlp_layer_types", None)
        rule = self.routing
        group_size, rest = divmod(self.routed_experts, rule.groups)
        if rest or rule.top_groups > rule.groups:
            raise ValueError("n_group must divide n_routed_experts and be at least topk_group")
        if rule.top_k > group_size * rule.top_groups:
            raise ValueError("num_experts_per_tok is more than the experts that routing can choose from")

    @property
    def routing(self) -> RoutingRule:
        groups = 1 if self.topk_method == "greedy" else self.n_group or 1
        return RoutingRule(
            top_k=self.num_experts_per_tok,
            scoring=self.scoring_func,
            groups=groups,
            top_groups=(self.topk_group or groups) if groups > 1 else 1,
            group_by_best_two=self.topk_method == "noaux_tc",
            normalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
        )


class V3Config(V2Config, frozen=True, kw_only=True):
    topk_method: TopkMethod = "noaux_tc"
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    norm_topk_prob: bool | None = True


def _is_dense_by_rule(config: V1Config | V2Config, index: int) -> bool:
    return index < config.first_k_dense_replace or index % config.moe_layer_freq > 0


def _is_dense(config: V1Config | V2Config, index: int) -> bool:
    if isinstance(config, V2Config) and config.mlp_layer_types:
        return index < config.num_hidden_layers and config.mlp_layer_types[index] == "dense"  # MTP has experts
    return _is_dense_by_rule(config, index)


def build_mlp(weights: Weights, config: V1Config | V2Config, index: int) -> DenseMlp | MixtureOfExperts:
    name = f"model.layers.{index}.mlp"
    hidden = config.hidden_size
    if _is_dense(config, index):
        return DenseMlp(
            weights, SwigluMatrices.under(name, hidden, config.intermediate_size), clamp=config.swiglu_clamp
        )
    routed = config.routed_experts
    width = config.expert_width
    bias = shared = None
    if config.topk_method == "noaux_tc":
        bias = weights.whole(f"{name}.gate.e_score_correction_bias", routed, dtype=torch.float32)
    if config.n_shared_experts:
        shared = SwigluMatrices.under(f"{name}.shared_experts", hidden, config.n_shared_experts * width)
    router = Router(weights, config.routing, weights.whole(f"{name}.gate.weight", routed, hidden), bias)
    return MixtureOfExperts(
        weights,
        router,
        width,
        lambda expert: SwigluMatrices.under(f"{name}.experts.{expert}", hidden, width),
        shared,
        clamp=config.swiglu_clamp,
    )


def build_layer(weights: Weights, config: V2Config, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention = LatentAttention(weights, f"{name}.self_attn", config)
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


def build_mtp(weights: Weights, config: V2Config) -> MtpLayer:
    index = config.num_hidden_layers
    return MtpLayer(weights, f"model.layers.{index}", config, build_layer(weights, config, index))


def mtp_tensors(config: V2Config) -> list[str]:
    """The MTP layers follow the last layer."""
    first = config.num_hidden_layers
    return [rf"model\.layers\.{index}\..*" for index in range(first, first + config.num_nextn_predict_layers)]


def build_v1_layer(weights: Weights, config: V1Config, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention = GroupedAttention(weights, f"{name}.self_attn", config)
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


DEEPSEEK_MOE = Family(V1Config, build_v1_layer)
DEEPSEEK_V2 = Family(V2Config, build_layer, build_draft=build_mtp, ignored=mtp_tensors)
DEEPSEEK_V3 = Family(V3Config, build_layer, build_draft=build_mtp, ignored=mtp_tensors)
