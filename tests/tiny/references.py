"""transformers in fp32 as the reference.

Where it lacks a family or reads it wrongly, a translation gives it the same arithmetic as a model that it
knows: (published config, tensors) to (model type, config), with the tensors changed in place.
"""

import json
import re
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file


def _longcat(raw, tensors):
    """Some transformers releases want a gate and an up matrix for the identity experts too, and never use them.

    It applies both MLA scales whatever the config says, so one that is off is divided out of its norm.
    """
    from transformers.models.longcat_flash.modeling_longcat_flash import LongcatFlashConfig, LongcatFlashExperts

    with torch.device("meta"):
        sizes = {name: raw[name] for name in ("n_routed_experts", "zero_expert_num")}
        wanted = len(LongcatFlashExperts(LongcatFlashConfig(**sizes)).gate_up_proj)
    for name in list(tensors):
        if name.startswith("model.mtp."):
            del tensors[name]
        elif (latent := re.search(r"(q|kv)_a_layernorm", name)) and not raw[f"mla_scale_{latent[1]}_lora"]:
            tensors[name] /= (raw["hidden_size"] / raw[f"{latent[1]}_lora_rank"]) ** 0.5
        elif re.search(r"experts\.0\.(gate|up)_proj", name):
            for expert in range(raw["n_routed_experts"], wanted):
                tensors[name.replace("experts.0", f"experts.{expert}")] = torch.zeros_like(tensors[name])
    return "longcat_flash", raw | {"head_dim": raw["qk_rope_head_dim"]}


def _deepseek_moe(raw, tensors):
    """Qwen2-MoE gates its shared expert by a sigmoid: a gate of zeros halves it, so its output is doubled."""
    for name in list(tensors):
        if "shared_experts" in name:
            tensors[name.replace("shared_experts", "shared_expert")] = tensors.pop(name) * (2 if "down" in name else 1)
        elif name.endswith("mlp.gate.weight"):
            tensors[name.replace("mlp.gate", "mlp.shared_expert_gate")] = torch.zeros(1, raw["hidden_size"])
    return "qwen2_moe", raw | {
        "qkv_bias": False,
        "mlp_only_layers": list(range(raw["first_k_dense_replace"])),
        "num_experts": raw["n_routed_experts"],
        "shared_expert_intermediate_size": raw["n_shared_experts"] * raw["moe_intermediate_size"],
    }


def _chatglm(raw, tensors):
    """`glm` has the same arithmetic under Llama's names."""
    heads, kv_heads, head = raw["num_attention_heads"], raw["multi_query_group_num"], raw["kv_channels"]
    renames = {
        "transformer.embedding.word_embeddings": "model.embed_tokens",
        "transformer.encoder.final_layernorm": "model.norm",
        "transformer.output_layer": "lm_head",
        "transformer.encoder": "model",
        "self_attention.dense": "self_attn.o_proj",
        "dense_h_to_4h": "gate_up_proj",
        "dense_4h_to_h": "down_proj",
    }
    del tensors["transformer.rotary_pos_emb.inv_freq"]
    for name in list(tensors):
        tensor = tensors.pop(name)
        for old, new in renames.items():
            name = name.replace(old, new)
        if "query_key_value" not in name:
            tensors[name] = tensor
            continue
        for part, rows in zip("qkv", tensor.split([heads * head, kv_heads * head, kv_heads * head]), strict=True):
            tensors[name.replace("self_attention.query_key_value", f"self_attn.{part}_proj")] = rows
    return "glm", {
        "vocab_size": raw["padded_vocab_size"],
        "hidden_size": raw["hidden_size"],
        "intermediate_size": raw["ffn_hidden_size"],
        "num_hidden_layers": raw["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "rms_norm_eps": raw["layernorm_epsilon"],
        "rope_theta": 10000.0 * raw.get("rope_ratio", 1),
        "pad_token_id": None,
        "eos_token_id": raw["eos_token_id"],
    }


TRANSLATIONS = {
    "LongcatFlashForCausalLM": _longcat,
    "DeepseekForCausalLM": _deepseek_moe,
    "ChatGLMModel": _chatglm,
    # transformers ignores the nested theta.
    "DbrxForCausalLM": lambda raw, _: ("dbrx", raw | {"rope_theta": raw["attn_config"]["rope_theta"]}),
}


def follow_the_authors(model):
    """Where transformers has the family, and departs from its authors or, failing those, from vLLM."""
    config = model.config.get_text_config()
    for name, module in model.named_modules():
        if config.model_type in ("glm4_moe_lite", "kimi_linear") and name.endswith("_a_layernorm"):
            module.variance_epsilon = config.rms_norm_eps
        elif type(module).__name__ == "Mistral4Attention":
            module.scaling = config.qk_head_dim**-0.5


@lru_cache(maxsize=8)
def reference_model(folder):
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

    raw, tensors = json.loads((Path(folder) / "config.json").read_text()), None
    raw.pop("auto_map", None)
    model_type = re.sub("kimi_k2$", "deepseek_v3", raw.pop("model_type", ""))
    if translate := TRANSLATIONS.get(raw.get("architectures", [None])[0]):
        files = Path(folder).glob("*.safetensors")
        tensors = {name: tensor.float() for file in files for name, tensor in load_file(file).items()}
        model_type, raw = translate(raw, tensors)
    config = AutoConfig.for_model(model_type, **raw)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if "text_config" in raw else MODEL_FOR_CAUSAL_LM_MAPPING
    model, report = classes[type(config)].from_pretrained(
        None if tensors else folder,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    missing = [name for name in report["missing_keys"] if not re.search("vision_tower|visual|_projector", name)]
    assert not missing and not (tensors and report["unexpected_keys"]), report
    follow_the_authors(model)
    return model.eval()


@torch.no_grad()
def reference_logprobs(folder, token_ids):
    """[len(token_ids), vocab]: row i is the distribution of the token after token_ids[i]."""
    return reference_model(str(folder))(torch.tensor([list(token_ids)]), use_cache=False).logits[0].log_softmax(-1)
