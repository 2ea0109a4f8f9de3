"""Command-R and R+: attention and MLP side by side behind one LayerNorm."""

import msgspec
from msgspec.structs import force_setattr

from ..config import Positive, Size, Theta
from ..family import Family
from ..layers.gqa import AttentionStyle, GroupedAttention, GroupedConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.pre_norm import PreNormLayer, layer_norm
from ..layers.residual import Residual
from ..loading.weights import Weights


class CommandRConfig(GroupedConfig, frozen=True, kw_only=True):
    rms_norm_eps: Positive = msgspec.field(name="layer_norm_eps", default=1e-5)
    tie_word_embeddings: bool = True
    rope_theta: Theta = 500000.0
    logit_scale: Positive = 0.0625
    use_qk_norm: bool | None = False
    model_max_length: Size | None = None  # the real context, where it is given

    def __post_init__(self) -> None:
        super().__post_init__()
        force_setattr(self, "logits_scaling", 1 / self.logit_scale)
        force_setattr(self, "max_position_embeddings", self.model_max_length or self.max_position_embeddings)


class ParallelLayer(PreNormLayer):
    """x += attention(norm(x)) + mlp(norm(x)), so its two norms are the same."""

    def __call__(self, residual: Residual) -> None:
        x = residual.norm(self.attention_norm, self.attention)
        residual.add(residual.run(self.attention, x))
        residual.add(residual.run(self.mlp, x))


def build_layer(weights: Weights, config: CommandRConfig, index: int) -> ParallelLayer:
    name = f"model.layers.{index}"
    style = AttentionStyle(interleaved=True, head_norms=bool(config.use_qk_norm))
    norm = layer_norm(weights, f"{name}.input_layernorm", config)
    attention = GroupedAttention(weights, f"{name}.self_attn", config, style)
    mlp = DenseMlp(weights, SwigluMatrices.under(f"{name}.mlp", config.hidden_size, config.intermediate_size))
    return ParallelLayer(attention_norm=norm, attention=attention, mlp_norm=norm, mlp=mlp)


COMMAND_R = Family(CommandRConfig, build_layer, build_norm=layer_norm)
