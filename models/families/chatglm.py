"""ChatGLM3 and GLM-4, as published under `ChatGLMModel`: Llama's layer with fused matrices and partial RoPE."""

from typing import Literal

import msgspec
from msgspec.structs import force_setattr

from ..config import Positive, Size
from ..family import Family
from ..layers.gqa import AttentionStyle, GroupedAttention, GroupedConfig
from ..layers.mlp import DenseMlp, SwigluMatrices
from ..layers.pre_norm import PreNormLayer
from ..loading.formats import Stored
from ..loading.weights import Weights


class ChatGlmConfig(GroupedConfig, frozen=True, kw_only=True):
    vocab_size: Size = msgspec.field(name="padded_vocab_size")
    intermediate_size: Size = msgspec.field(name="ffn_hidden_size")
    num_hidden_layers: Size = msgspec.field(name="num_layers")
    max_position_embeddings: Size = msgspec.field(name="seq_length")
    head_dim: Size = msgspec.field(name="kv_channels", default=128)
    rms_norm_eps: Positive = msgspec.field(name="layernorm_epsilon", default=1e-5)
    multi_query_attention: bool = False
    multi_query_group_num: Size = 1
    add_qkv_bias: bool = False
    rope_ratio: Positive = 1.0
    # No published model sets these otherwise.
    rmsnorm: Literal[True] = True
    post_layer_norm: Literal[True] = True
    add_bias_linear: Literal[False] = False
    apply_residual_connection_post_layernorm: Literal[False] = False

    def __post_init__(self) -> None:
        groups = self.multi_query_group_num if self.multi_query_attention else self.num_attention_heads
        if self.num_attention_heads % groups:
            raise ValueError("multi_query_group_num must divide num_attention_heads")
        force_setattr(self, "num_key_value_heads", groups)
        force_setattr(self, "rope_theta", 10000 * self.rope_ratio)


def build_layer(weights: Weights, config: ChatGlmConfig, index: int) -> PreNormLayer:
    name = f"transformer.encoder.layers.{index}"
    hidden = config.hidden_size
    width = config.intermediate_size
    style = AttentionStyle(
        fused="query_key_value", out="dense", bias=config.add_qkv_bias, interleaved=True, rope_share=0.5
    )
    attention = GroupedAttention(weights, f"{name}.self_attention", config, style)
    gate = Stored(f"{name}.mlp.dense_h_to_4h.weight", (2 * width, hidden))
    down = Stored(f"{name}.mlp.dense_4h_to_h.weight", (hidden, width))
    mlp = DenseMlp(weights, SwigluMatrices(gate, gate._replace(offset=width), down))
    return PreNormLayer.under(name, weights, config, attention, mlp)


CHATGLM = Family(
    ChatGlmConfig,
    build_layer,
    embedding="transformer.embedding.word_embeddings",
    final_norm="transformer.encoder.final_layernorm",
    head="transformer.output_layer",
)
