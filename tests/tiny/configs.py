"""Tiny configs in the published spellings.

Sizes do not divide evenly among 2, 3 or 4 ranks, and no two MLA widths are equal.
"""

VOCAB = 211
_COMMON = {
    "vocab_size": VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "num_hidden_layers": 3,
    "intermediate_size": 106,
    "max_position_embeddings": 2560,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 1}
_V2_LITE = _COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV2Config"},
    "hidden_size": 80,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 38,
    "n_routed_experts": 15,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
_V2 = _V2_LITE | {
    "q_lora_rank": 40,
    "topk_method": "group_limited_greedy",
    "n_group": 5,
    "topk_group": 2,
    "routed_scaling_factor": 4.0,
}
_V3 = _V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_UNGROUPED_V3 = _V3 | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0, "rope_theta": 50000.0}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}
_LONGCAT = {
    "architectures": ["LongcatFlashForCausalLM"],  # and no model_type
    "vocab_size": VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 80,
    "num_layers": 2,
    "num_attention_heads": 5,
    "q_lora_rank": 40,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "ffn_hidden_size": 106,
    "expert_ffn_hidden_size": 38,
    "n_routed_experts": 7,
    "zero_expert_num": 4,
    "zero_expert_type": "identity",
    "moe_topk": 3,
    "routed_scaling_factor": 6.0,
    "max_position_embeddings": 2560,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000000.0,
}
_DEEPSEEK_MOE = _COMMON | {
    "architectures": ["DeepseekForCausalLM"],
    "model_type": "deepseek",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekConfig"},
    "hidden_size": 80,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "rope_scaling": None,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 38,
    "n_routed_experts": 15,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
}
_CHATGLM = {
    "architectures": ["ChatGLMModel"],
    "model_type": "chatglm",
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "padded_vocab_size": VOCAB,
    "eos_token_id": 1,
    "hidden_size": 72,
    "num_layers": 3,
    "num_attention_heads": 6,
    "kv_channels": 32,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "ffn_hidden_size": 106,
    "add_qkv_bias": True,
    "add_bias_linear": False,
    "apply_query_key_layer_scaling": True,
    "layernorm_epsilon": 1e-3,  # large enough to show
    "seq_length": 2560,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
_COMMAND_R = {
    "architectures": ["CohereForCausalLM"],
    "model_type": "cohere",
    "vocab_size": VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "intermediate_size": 106,
    "layer_norm_eps": 1e-2,
    "logit_scale": 0.625,
    "max_position_embeddings": 64,
    "model_max_length": 2560,
    "rope_theta": 8000000.0,
    "torch_dtype": "float16",
}
_DBRX = {
    "architectures": ["DbrxForCausalLM"],
    "model_type": "dbrx",
    "auto_map": {"AutoConfig": "configuration_dbrx.DbrxConfig"},
    "vocab_size": VOCAB,
    "d_model": 96,
    "n_layers": 3,
    "n_heads": 6,
    "max_seq_len": 2560,
    "attn_config": {"clip_qkv": 1.5, "kv_n_heads": 3, "model_type": "", "rope_theta": 500000},
    "ffn_config": {"ffn_hidden_size": 38, "model_type": "", "moe_num_experts": 7, "moe_top_k": 3},
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_KIMI = _UNGROUPED_V3 | {
    "model_type": "kimi_k2",
    "rope_scaling": _V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
    "max_position_embeddings": 2048,
    "routed_scaling_factor": 2.827,
}


def _without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


_GLM_FLASH = _without(_UNGROUPED_V3, "auto_map", "rope_scaling", "scoring_func", "moe_layer_freq") | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "v_head_dim": 48,  # as wide as a key, as published
    "partial_rotary_factor": 1.0,
    "rms_norm_eps": 1e-3,  # large enough to show in the latent norms
    "rope_theta": 1000000,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}
_MISTRAL4 = _without(
    _V2_LITE, "architectures", "auto_map", "rope_scaling", "rope_theta", "scoring_func", "topk_method"
) | {
    "model_type": "mistral4",
    "q_lora_rank": 40,
    "first_k_dense_replace": 0,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "rope_interleave": True,
    "rope_parameters": _V3["rope_scaling"] | {"rope_type": "yarn", "rope_theta": 10000.0, "llama_4_scaling_beta": 0.1},
}
_VISION = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "v2-lite": _V2_LITE,
    "v2": _V2,
    "v3": _V3,
    "kimi": _KIMI,
    "kimi-k2.5": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": _KIMI,
        "vision_config": _VISION,
        "projection_hidden_size": 32,
        "tie_word_embeddings": False,
    },
    "glm-4.7-flash": _GLM_FLASH,
    "mistral-small-4": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": _MISTRAL4,
        "vision_config": _VISION | {"model_type": "pixtral", "image_size": 28, "patch_size": 14},
        "tie_word_embeddings": False,
    },
    "moonlight": {name: value for name, value in _UNGROUPED_V3.items() if name != "rope_scaling"}
    | {"q_lora_rank": None, "n_shared_experts": 2, "rms_norm_eps": 1e-5, "routed_scaling_factor": 2.446},
    "llama": _LLAMA,
    "llama3": _LLAMA
    | {
        "hidden_size": 72,
        "head_dim": 32,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": False,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "granite": _LLAMA
    | {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "num_key_value_heads": 3,
        "intermediate_size": 38,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 1.3,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
    "longcat": _LONGCAT,
    "deepseek-moe": _DEEPSEEK_MOE,
    "chatglm3": _CHATGLM,
    "glm4": _CHATGLM | {"rope_ratio": 500, "num_hidden_layers": 3, "eos_token_id": [1, 2]},
    "command-r": _COMMAND_R,
    "command-r-plus": _COMMAND_R
    | {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "use_qk_norm": True},
    "dbrx": _DBRX,
}
