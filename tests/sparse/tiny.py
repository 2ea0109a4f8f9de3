"""Tiny sparse models, with the published spellings and tensor names."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny import CONFIGS, published_shapes
from tests.tiny.checkpoints import _draw

TOP_K = 24
# With few index heads many scores are exactly 0, and transformers breaks such ties in no fixed way.
_V32 = {name: value for name, value in CONFIGS["v3"].items() if name != "auto_map"} | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": TOP_K,
}
_GLM = {name: value for name, value in _V32.items() if name not in ("rope_scaling", "rope_theta", "torch_dtype")} | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "indexer_rope_interleave": True,
    "indexer_types": ["full", "shared", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "index_share_for_mtp_iteration": True,
}
SPARSE = {"v32": _V32, "glm": _GLM}


def sparse_shapes(config):
    shapes, layers = published_shapes(config), config["num_hidden_layers"]
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    indexer = {
        "wq_b.weight": (heads * width, config["q_lora_rank"]),
        "wk.weight": (width, hidden),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
        "weights_proj.weight": (heads, hidden),
    }
    types = config.get("indexer_types", ["full"] * layers) + ["full"] * config["num_nextn_predict_layers"]
    for index in (index for index, kind in enumerate(types) if kind == "full"):
        shapes |= {f"model.layers.{index}.self_attn.indexer.{name}": shape for name, shape in indexer.items()}
    if config["model_type"] == "glm_moe_dsa":  # its MTP layer has no copies of the embedding and the head
        for name in ("embed_tokens", "shared_head.head"):
            shapes.pop(f"model.layers.{layers}.{name}.weight", None)
    return shapes


def write_sparse(kind, folder, seed=0, **changes):
    folder, config, generator = Path(folder), SPARSE[kind] | changes, torch.Generator().manual_seed(seed)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: _draw(name, shape, generator) for name, shape in sparse_shapes(config).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
