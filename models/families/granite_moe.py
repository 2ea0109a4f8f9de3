"""GraniteMoe: Llama's attention, experts stored in stacks, and four multipliers in the config."""

import msgspec

from latentserve.kernels.routing import RoutingRule

from ..config import Positive, Size
from ..family import Family
from ..layers.gqa import GroupedAttention, GroupedConfig
from ..layers.mlp import SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.pre_norm import PreNormLayer
from ..loading.formats import Stored
from ..loading.weights import Weights


class GraniteMoeConfig(GroupedConfig, frozen=True, kw_only=True):
    routed_experts: Size = msgspec.field(name="num_local_experts")
    num_experts_per_tok: Size
    attention_multiplier: Positive = 1.0  # Granite's default, not the root of the head's width

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.routed_experts:
            raise ValueError("num_experts_per_tok is more than num_local_experts")


def build_layer(weights: Weights, config: GraniteMoeConfig, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    moe = f"{name}.block_sparse_moe"
    experts = config.routed_experts
    hidden = config.hidden_size
    width = config.intermediate_size

    def locate(expert: int) -> SwigluMatrices:
        gate = Stored(f"{moe}.input_linear.weight", (experts, 2 * width, hidden), (expert,))
        down = Stored(f"{moe}.output_linear.weight", (experts, hidden, width), (expert,))
        return SwigluMatrices(gate, gate._replace(offset=width), down)

    # A softmax over the chosen logits equals a softmax over all, renormalised.
    rule = RoutingRule(config.num_experts_per_tok, normalize=True)
    router = Router(weights, rule, weights.whole(f"{moe}.router.layer.weight", experts, hidden))
    attention = GroupedAttention(weights, f"{name}.self_attn", config)
    return PreNormLayer.under(name, weights, config, attention, MixtureOfExperts(weights, router, width, locate))


GRANITE_MOE = Family(GraniteMoeConfig, build_layer)
