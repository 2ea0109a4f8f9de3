"""Published configs: the full-size models on the meta device, and defaults."""

import json
import math

import pytest
import torch
from transformers import GraniteMoeConfig

from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.layers.rope import cos_sin_table
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout
from tests.tiny import CONFIGS as TINY
from tests.tiny import published_shapes

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "vocab_size": 102400,
    "hidden_size": 2048, "num_hidden_layers": 27, "num_attention_heads": 16, "intermediate_size": 10944,
    "q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "moe_intermediate_size": 1408, "n_routed_experts": 64,
    "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "topk_method": "greedy",
    "scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.0, "tie_word_embeddings": False,
    "max_position_embeddings": 163840, "rope_theta": 10000,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}  # fmt: skip
V2 = V2_LITE | {
    "hidden_size": 5120, "num_hidden_layers": 60, "num_attention_heads": 128, "intermediate_size": 12288,
    "q_lora_rank": 1536, "moe_intermediate_size": 1536, "n_routed_experts": 160, "n_group": 8, "topk_group": 3,
    "topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0,
}  # fmt: skip
NOAUX = {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "norm_topk_prob": True,
}  # fmt: skip
V3 = V2 | NOAUX | {
    "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "intermediate_size": 18432,
    "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}  # fmt: skip
KIMI = V3 | {
    "model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64, "first_k_dense_replace": 1,
    "n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0, "max_position_embeddings": 131072, "rope_theta": 50000.0,
    "rope_scaling": V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
}  # fmt: skip
MOONLIGHT = V2_LITE | NOAUX | {
    "vocab_size": 163840, "intermediate_size": 11264, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192, "rope_theta": 50000.0, "rope_scaling": None,
}  # fmt: skip
LONGCAT = {
    "architectures": ["LongcatFlashForCausalLM"], "vocab_size": 131072, "hidden_size": 6144, "num_layers": 28,
    "num_attention_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "mla_scale_q_lora": True, "mla_scale_kv_lora": True,
    "ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048, "n_routed_experts": 512, "zero_expert_num": 256,
    "zero_expert_type": "identity", "moe_topk": 12, "routed_scaling_factor": 6.0, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "rope_theta": 10000000.0,
}  # fmt: skip
DEEPSEEK_MOE = {
    "architectures": ["DeepseekForCausalLM"], "model_type": "deepseek", "vocab_size": 102400, "hidden_size": 2048,
    "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 10944,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "moe_intermediate_size": 1408, "n_routed_experts": 64,
    "n_shared_experts": 2, "num_experts_per_tok": 6, "scoring_func": "softmax", "norm_topk_prob": False,
    "tie_word_embeddings": False, "max_position_embeddings": 4096, "rope_theta": 10000, "rope_scaling": None,
}  # fmt: skip
CHATGLM3 = {
    "architectures": ["ChatGLMModel"], "model_type": "chatglm", "padded_vocab_size": 65024, "hidden_size": 4096,
    "num_layers": 28, "num_attention_heads": 32, "kv_channels": 128, "multi_query_attention": True,
    "multi_query_group_num": 2, "ffn_hidden_size": 13696, "add_qkv_bias": True, "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False, "post_layer_norm": True, "rmsnorm": True,
    "layernorm_epsilon": 1e-5, "seq_length": 8192, "tie_word_embeddings": False,
}  # fmt: skip
GLM4 = CHATGLM3 | {
    "padded_vocab_size": 151552, "num_layers": 40, "num_hidden_layers": 40, "layernorm_epsilon": 1.5625e-7,
    "rope_ratio": 500, "seq_length": 131072,
}  # fmt: skip
COMMAND_R = {
    "architectures": ["CohereForCausalLM"], "model_type": "cohere", "vocab_size": 256000, "hidden_size": 8192,
    "num_hidden_layers": 40, "num_attention_heads": 64, "num_key_value_heads": 64, "intermediate_size": 22528,
    "layer_norm_eps": 1e-5, "logit_scale": 0.0625, "tie_word_embeddings": True, "max_position_embeddings": 8192,
    "model_max_length": 131072, "rope_theta": 8000000.0,
}  # fmt: skip
DBRX = {
    "architectures": ["DbrxForCausalLM"], "model_type": "dbrx", "vocab_size": 100352, "d_model": 6144,
    "n_layers": 40, "n_heads": 48, "max_seq_len": 32768, "tie_word_embeddings": False,
    "attn_config": {"clip_qkv": 8, "kv_n_heads": 8, "model_type": "", "rope_theta": 500000},
    "ffn_config": {"ffn_hidden_size": 10752, "model_type": "", "moe_num_experts": 16, "moe_top_k": 4},
}  # fmt: skip
CONFIGS = {
    "v2-lite": V2_LITE, "v2": V2, "v3": V3, "kimi": KIMI, "moonlight": MOONLIGHT, "longcat": LONGCAT,
    "deepseek-moe": DEEPSEEK_MOE, "chatglm3": CHATGLM3, "glm4": GLM4, "command-r": COMMAND_R, "dbrx": DBRX,
}  # fmt: skip
LATENT = (1, 576)  # the latent and the rope key


def parse(raw, folder):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_config(folder)


def build(raw, folder, layout):
    family, config = parse(raw, folder)
    weights = Weights(layout, torch.device("meta"), torch.bfloat16, max_len=config.max_position_embeddings)
    return Decoder(family, config, weights, Collectives(layout)), weights


@pytest.mark.parametrize(
    ("name", "low", "high", "factor"),
    [("v2-lite", 10, 23, 40), ("v2", 10, 23, 40), ("v3", 10, 23, 40), ("kimi", 19, 20, 32), ("moonlight", 0, 1, 1)],
)
def test_rotary_angles(tmp_path, name, low, high, factor):
    """Pairs up to `low` keep their frequency, those from `high` on are slowed by `factor`, and no gain is left."""
    pair = torch.arange(32, dtype=torch.float64)
    slowed = ((pair - low) / (high - low)).clamp(0, 1)
    frequency = CONFIGS[name]["rope_theta"] ** (-pair / 32) * (1 - slowed + slowed / factor)
    cos, sin = cos_sin_table(parse(CONFIGS[name], tmp_path)[1], 64, 100, torch.device("cpu")).double().chunk(2, dim=1)
    torch.testing.assert_close(sin[1].atan2(cos[1]), frequency, rtol=1e-5, atol=0)
    angles = torch.arange(100)[:, None] * frequency
    torch.testing.assert_close((cos, sin), (angles.cos(), angles.sin()), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "scale"),
    [("v2-lite", 0.114721), ("v2", 0.114721), ("v3", 0.135234), ("kimi", 0.130861), ("moonlight", 0.072169)],
)
def test_softmax_scale(tmp_path, name, scale):
    model, _ = build(CONFIGS[name] | {"num_hidden_layers": 1}, tmp_path, Layout())
    assert model.layers[0].attention.softmax_scale == pytest.approx(scale, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "layout", "billions", "context", "caches"),
    [
        ("v2-lite", Layout(), 15.7, 163840, [LATENT] * 27),
        ("v2", Layout(8, 1, 8, rank=7), 235.7, 163840, [LATENT] * 60),
        ("v3", Layout(2, 8, 16, rank=5), 671.0, 163840, [LATENT] * 61),
        ("kimi", Layout(1, 32, 32, rank=31), 1026.4, 131072, [LATENT] * 61),
        ("moonlight", Layout(3, 1, 1, rank=2), 16.0, 8192, [LATENT] * 27),
        ("longcat", Layout(2, 8, 16, rank=9), 560.7, 131072, [LATENT] * 56),
        ("deepseek-moe", Layout(2, 1, 2, rank=1), 16.4, 4096, [(8, 256)] * 28),
        ("chatglm3", Layout(), 6.2, 8192, [(2, 256)] * 28),
        ("glm4", Layout(4, 1, 1, rank=3), 9.4, 131072, [(1, 256)] * 40),
        ("command-r", Layout(2, 2, 4, rank=2), 35.0, 131072, [(32, 256)] * 40),
        ("dbrx", Layout(8, 1, 4, rank=6), 131.6, 32768, [(1, 256)] * 40),
    ],
)
def test_the_model_asks_for_the_published_tensors(tmp_path, name, layout, billions, context, caches):
    model, weights = build(CONFIGS[name], tmp_path, layout)
    published = published_shapes(CONFIGS[name])
    used = {key: shape for key, shape in published.items() if not any(rule.fullmatch(key) for rule in weights.ignored)}
    assert weights.shapes == used
    assert round(sum(map(math.prod, used.values())) / 1e9, 1) == billions
    assert [len(table) for table in weights.rope_tables.values()] == [context]
    held = (cache.spec.allocate(1, torch.bfloat16, weights.device, False) for cache in model.caches)
    assert [cache.shape[1:] for cache in held] == caches


def test_dbrx_keeps_its_own_theta_when_transformers_has_saved_its_default_beside_it(tmp_path):
    saved = DBRX | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    cos, sin = cos_sin_table(parse(saved, tmp_path)[1], 4, 2, torch.device("cpu"))[1].chunk(2)
    assert sin.atan2(cos).tolist() == pytest.approx([1, 500000**-0.5])


def test_granite_without_multipliers_has_the_defaults_of_transformers(tmp_path):
    names = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    _, config = parse({key: value for key, value in TINY["granite"].items() if key not in names}, tmp_path)
    assert [getattr(config, name) for name in names] == [getattr(GraniteMoeConfig(), name) for name in names]
