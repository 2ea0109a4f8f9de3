"""Tiny models with per-request state. transformers gives the shapes, and the files have the published names."""

import copy
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import VOCAB

HIDDEN = 48
TOP_K = 16
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "moe_intermediate_size": 32,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
# With few index heads many scores are exactly 0, and transformers breaks such ties in no fixed way.
_INDEX = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": TOP_K}
_MLA = {"num_key_value_heads": 6, "intermediate_size": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 16}
_KDA = {"head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 4}
_V4 = {
    **_COMMON,
    **_INDEX,
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "max_position_embeddings": 1024,
    "num_key_value_heads": 1,
    "head_dim": 48,
    "qk_rope_head_dim": 12,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_hash_layers": 2,
    "sliding_window": 20,
    "swiglu_limit": 1.5,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_nextn_predict_layers": 1,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
}
STATEFUL = {
    "v4": _V4,
    "v4-dspark": {
        **_V4,
        "compress_ratios": [0, 4, 128, 4, 0, 0],
        "dspark_block_size": 4,
        "dspark_noise_token_id": VOCAB - 2,
        "dspark_target_layer_ids": [1, 3],
        "dspark_markov_rank": 8,
    },
    "kimi-linear": {
        **_COMMON,
        **_MLA,
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "model_max_length": 1024,
        "q_lora_rank": None,
        "qk_rope_head_dim": 8,
        "num_experts": 8,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "linear_attn_config": _KDA | {"kda_layers": [1, 2, 4], "full_attn_layers": [3]},
    },
    "glm-5.3-flash": {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "tie_word_embeddings": False,
        "text_config": {
            **_COMMON,
            **_MLA,
            **_INDEX,
            "model_type": "glm5_next_text",
            "max_position_embeddings": 1024,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 0,
            "n_routed_experts": 8,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
            "index_kpool": 4,
            "index_share_for_mtp_iteration": True,
            "num_nextn_predict_layers": 1,
            "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
            "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
            "linear_attn_config": _KDA | {"gate_lower_bound": -5.0},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": HIDDEN,
            "projection_intermediate_size": 16,
        },
    },
}
FAMILIES = ["v4", "kimi-linear", "glm-5.3-flash"]
# For V4 with pages of 8 tokens, in transformers' own spelling.
SHORT_GROUPS = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}


def text_of(config):
    return config.get("text_config", config)


def deepened(config):
    """The model whose last layers are the draft layers."""
    config = copy.deepcopy(config)
    text = text_of(config)
    if "compress_ratios" in text:
        text["num_hidden_layers"] = len(text["compress_ratios"])
    elif text.get("num_nextn_predict_layers"):
        text["num_hidden_layers"] += 1
        text["layer_types"] = [*text["layer_types"], "deepseek_sparse_attention"]
        text["mlp_layer_types"] = [*text["mlp_layer_types"], "sparse"]
    return config


def build_in_transformers(config):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    maker = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return maker.from_config(AutoConfig.for_model(**copy.deepcopy(config)), **options).eval()


def _saved_shapes(config):
    with tempfile.TemporaryDirectory() as scratch:
        build_in_transformers(config).save_pretrained(scratch)
        return {name: tensor.shape for name, tensor in load_file(Path(scratch, "model.safetensors")).items()}


def _v4_shapes(config):
    layers, shapes = config["num_hidden_layers"], {}
    for name, shape in _saved_shapes(deepened(config)).items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        name = name.replace("lm_head", "head").replace(".attn.norm.", ".attn.kv_norm.")
        if (found := re.match(r"layers\.(\d+)", name)) and int(found[1]) >= layers:
            name = f"mtp.{int(found[1]) - layers}{name[found.end() :]}"
        shapes[name] = shape
    if len(config["compress_ratios"]) == layers:
        return shapes
    last = f"mtp.{len(config['compress_ratios']) - layers - 1}"
    shapes |= {
        f"{last}.{name}": shapes[name] for name in ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")
    }
    if rank := config.get("dspark_markov_rank"):
        shapes["mtp.0.main_proj.weight"] = HIDDEN, len(config["dspark_target_layer_ids"]) * HIDDEN
        shapes["mtp.0.main_norm.weight"] = (HIDDEN,)
        shapes[f"{last}.confidence_head.proj.weight"] = 1, HIDDEN + rank
        return shapes | {f"{last}.markov_head.markov_w{part}.weight": (VOCAB, rank) for part in "12"}
    shapes |= {f"mtp.0.{part}_proj.weight": (HIDDEN, HIDDEN) for part in "eh"}
    return shapes | {f"mtp.0.{part}norm.weight": (HIDDEN,) for part in "eh"}


def _hybrid_shapes(config):
    shapes = _saved_shapes(deepened(config))
    shapes = {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", name): shape for name, shape in shapes.items()}
    if text_of(config).get("num_nextn_predict_layers"):
        mtp = f"model.language_model.layers.{text_of(config)['num_hidden_layers']}"
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith(f"{mtp}.hc_")}
        shapes |= {f"{mtp}.{part}norm.weight": (HIDDEN,) for part in ("e", "h", "shared_head.")}
        shapes[f"{mtp}.eh_proj.weight"] = HIDDEN, 2 * HIDDEN
    return shapes


def _draw(name, shape, generator):
    """No tensor is left at 0 or 1, and some heads of KDA remember hundreds of tokens."""
    if name.endswith("tid2eid"):  # an eighth of the ids name an expert twice
        return torch.randint(8, shape, generator=generator)
    noise = torch.randn(shape, generator=generator)
    if name.endswith("dt_bias"):
        return 2 * noise - 4
    if name.endswith(("norm.weight", "scale")):
        return 1 + 0.3 * noise
    if name.endswith(("ape", "attn_sink")):
        return noise
    if len(shape) == 1 or name.endswith("A_log"):
        return 0.3 * noise
    return ((2 if re.search(r"embed|head\.weight", name) else 1) * shape[-1] ** -0.5 * noise).bfloat16()


def write_stateful(kind, folder, seed=0, **changes):
    folder, config, generator = Path(folder), copy.deepcopy(STATEFUL[kind]), torch.Generator().manual_seed(seed)
    text_of(config).update(changes)
    folder.mkdir(parents=True, exist_ok=True)
    shapes = _v4_shapes(config) if kind.startswith("v4") else _hybrid_shapes(config)
    tensors = {name: _draw(name, shapes[name], generator) for name in sorted(shapes)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
