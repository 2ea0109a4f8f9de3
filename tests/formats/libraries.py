"""Quantises a plain DeepSeek checkpoint with a format's own library.

usage: python -m tests.formats.libraries LIBRARY SCHEME SOURCE TARGET

TARGET.dequantised gets the quantised matrices as the library restores them, in fp32.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from .reference import model_of


def by_compressed_tensors(model, preset, target):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if preset == "W4A16":
        scheme.weights.group_size = 32  # Kimi's
    ignore = ["lm_head", "re:.*shared_experts.*"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    restored = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):  # what llm-compressor's min-max observer does
            groups = module.weight.unflatten(1, (-1, scheme.weights.group_size))
            whole = None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, global_scale=whole)
            module.weight_scale.copy_(scales)
            restored[f"{name}.weight"] = fake_quantize(module.weight, scales, zeros, scheme.weights, global_scale=whole)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(target)
    return model.state_dict(), restored


def by_modelopt(model, algo, target):
    """Its exporter needs a GPU. These are the calls in it that make the tensors and the two configs."""
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors, restored = dict(model.state_dict()), {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "_mqa")) and "shared_experts" not in name:
            packed, scales, whole = NVFP4QTensor.quantize(module.weight, 16)
            parts = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
            tensors |= {f"{name}.{part}": x for part, x in (parts | {"input_scale": torch.ones(())}).items()}
            restored[f"{name}.weight"] = packed.dequantize(
                torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16}
            )
    excluded = ["lm_head", "model.layers.1.mlp.shared_experts*"]
    section = {"quant_algo": algo, "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": excluded}
    stated = {"producer": {"name": "modelopt"}, "quantization": section}
    (target / "hf_quant_config.json").write_text(json.dumps(stated))
    config = json.loads((target / "config.json").read_text())
    config["quantization_config"] = convert_hf_quant_config_format(stated)
    (target / "config.json").write_text(json.dumps(config))
    return tensors, restored


if __name__ == "__main__":
    library, scheme, source, target = *sys.argv[1:3], *map(Path, sys.argv[3:])
    weights = {name: x.float() for file in source.glob("*.safetensors") for name, x in load_file(file).items()}
    target.mkdir()
    shutil.copy(source / "config.json", target)
    with torch.no_grad():
        write = by_modelopt if library == "modelopt" else by_compressed_tensors
        tensors, restored = write(model_of(SimpleNamespace(folder=source, weights=weights)), scheme, target)
    save_file({name: x.contiguous() for name, x in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    save_file({name: x.float().contiguous() for name, x in restored.items()}, f"{target}.dequantised")
