"""Full-size checkpoints with seeded random weights, in the published layout.

The embedding dominates the residual stream, so different tokens choose different experts, as they do in
a trained model. Constant weights would send all tokens to a few experts, and flatter any engine.
"""

import json
import math
from collections import ChainMap, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.kernels.act_quant import quantize_blocks
from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import INDEX
from latentserve.models.loading.files import read_json
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_DEEPSEEK = {
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v2-lite": {  # DeepSeek-V2-Lite, whole: 31 GB
        **_DEEPSEEK,
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "bos_token_id": 100000,
        "eos_token_id": 100001,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "v3-slice-fp8": {  # DeepSeek-V3 at full width in block FP8, cut to one dense and three MoE layers: 39 GB
        **_DEEPSEEK,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "hidden_size": 7168,
        "num_hidden_layers": 4,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "ignored_layers": ["re:.*eh_proj"],
        },
    },
}
# What one of eight tensor-parallel ranks holds of DeepSeek-V3, as a model of its own, cut to 30 layers: 42 GB.
CONFIGS["v3-tp8-rank"] = CONFIGS["v3-slice-fp8"] | {
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 2304,
    "moe_intermediate_size": 256,
    "vocab_size": 16160,
}
CONFIGS["v32-slice-fp8"] = CONFIGS["v3-slice-fp8"] | {  # DeepSeek-V3.2, cut in the same way
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "quantization_config": CONFIGS["v3-slice-fp8"]["quantization_config"] | {"scale_fmt": "ue8m0"},
}
_WHOLE = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
# Too large to write, so these always run on dummy weights.
DUMMY_ONLY: dict[str, dict[str, Any]] = {
    "v3-fp8": CONFIGS["v3-slice-fp8"] | _WHOLE,
    "v32-fp8": CONFIGS["v32-slice-fp8"] | _WHOLE,
    "glm-4.7-flash": {
        **CONFIGS["v2-lite"],
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "vocab_size": 154880,
        "eos_token_id": 154820,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "rope_theta": 1000000,
        "rope_scaling": None,
    },
    "glm-5.2-fp8": {
        **CONFIGS["v3-slice-fp8"],
        **_WHOLE,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "eos_token_id": 154820,
        "hidden_size": 6144,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "intermediate_size": 12288,
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1048576,
        "rope_theta": 8000000,
        "rope_scaling": None,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
        "index_share_for_mtp_iteration": True,
    },
}
RESIDUAL_GAIN = 0.2  # of the projections that write to the residual stream
WRITERS = 8
SHARD_ELEMENTS = 600_000_000


def _random_tensors(name: str, weights: Weights, generator: torch.Generator) -> dict[str, Tensor]:
    """The tensor `name`, and its scales if it is quantised."""
    shape = weights.shapes[name]
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return {name: 0.002 * noise if name.endswith("bias") else torch.ones_like(noise).bfloat16()}
    gain = RESIDUAL_GAIN if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    noise *= 1 if "embed_tokens" in name else gain / shape[1] ** 0.5
    if f"{name}_scale_inv" not in weights.shapes:
        return {name: noise.bfloat16()}
    values, scales = quantize_blocks(noise, (128, 128))
    return {name: values[: shape[0], : shape[1]], f"{name}_scale_inv": scales}


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """Does nothing if `folder` holds this checkpoint, whole. Refuses to overwrite anything else."""
    folder.mkdir(parents=True, exist_ok=True)
    stamped = config | {"random_weights": True}
    if any(folder.iterdir()) and read_json(folder / "config.json") != stamped:
        raise EngineError(f"{folder} holds other files; give an empty folder for the generated checkpoint")
    if (folder / INDEX).exists():
        return
    (folder / "config.json").write_text(json.dumps(stamped, indent=2))
    meta = torch.device("meta")
    weights = Weights(Layout(), meta, torch.bfloat16, read_quantization(folder, None, False, meta))
    Decoder(*read_config(folder), weights, Collectives(Layout()), drafts=bool(config.get("num_nextn_predict_layers")))
    shards, elements = defaultdict(list), 0
    for name, shape in weights.shapes.items():
        if not name.endswith("_scale_inv"):
            shards[elements // SHARD_ELEMENTS].append(name)
            elements += math.prod(shape)

    def write(number: int, names: list[str]) -> dict[str, str]:
        generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(number)
        tensors = {
            key: tensor.contiguous().cpu()
            for name in names
            for key, tensor in _random_tensors(name, weights, generator).items()
        }
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(WRITERS) as pool:
        weight_map = dict(ChainMap(*pool.map(write, range(len(shards)), shards.values())))
    torch.cuda.empty_cache()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))  # last: marks it whole
