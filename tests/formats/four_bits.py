"""Writes the four-bit formats, with no code of the engine's. `test_libraries.py` has the formats' own writers."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import write_tiny

from .harness import WIDE
from .writers import FP8, NEVER_QUANTISED, SPELLINGS, write_quantised

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS, ALL = r"\.experts\.", r"_proj"
BUT_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]


def _bytes(nibbles):
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.uint8)


def _nearest(weight, scales, table):
    """(packed indices into the table, what they stand for)"""
    each = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    table = table.to(weight.device)
    ordered, places = table.sort(stable=True)
    nibbles = places[torch.bucketize(weight / each, (ordered[1:] + ordered[:-1]) / 2)]
    return _bytes(nibbles), table[nibbles] * each


def _peaks(weight, group):
    return weight.unflatten(1, (-1, group)).abs().amax(2)


def _int4(weight, group=32, dtype=torch.bfloat16):
    scales = (_peaks(weight, group) / 7.6).to(dtype)
    packed, values = _nearest(weight, scales.float(), torch.arange(16.0) - 8)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": packed.view(torch.int32), "weight_scale": scales, "weight_shape": shape}, values


def _mxfp4(weight):
    exponents = (_peaks(weight, 32) / 6).log2().round()
    packed, values = _nearest(weight, exponents.exp2(), E2M1)
    return {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def as_deepseek(tensors, values):
    """MXFP4's other spelling."""
    packed, scales = tensors["weight_packed"], tensors["weight_scale"]
    return {"weight": packed.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, values


def _modelopt(weight):
    whole = weight.abs().max() / (6 * 448)
    scales = (_peaks(weight, 16) / 6 / whole).to(FP8)
    packed, values = _nearest(weight, scales.float() * whole, E2M1)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.ones(())}, values


def _nvfp4(weight):
    tensors, values = _modelopt(weight)
    divisors = {"weight_global_scale": 1 / tensors["weight_scale_2"][None], "input_global_scale": torch.ones(1)}
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]} | divisors, values


def _compressed(packing, kind, strategy, group, inputs=None):
    weights = {"num_bits": 4, "type": kind, "strategy": strategy, "group_size": group, "symmetric": True}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs and weights | inputs}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"group_0": scheme}}


class FourBits(NamedTuple):
    encode: object  # from a matrix to (its tensors, their values)
    config: dict


FOUR_BITS = {
    "int4": FourBits(_int4, _compressed("pack-quantized", "int", "group", 32)),
    "int4-128-fp16": FourBits(
        lambda weight: _int4(weight, 128, torch.float16), _compressed("pack-quantized", "int", "group", 128)
    ),
    "mxfp4": FourBits(_mxfp4, _compressed("mxfp4-pack-quantized", "float", "group", 32, {"dynamic": True})),
    "nvfp4": FourBits(_nvfp4, _compressed("nvfp4-pack-quantized", "float", "tensor_group", 16, {"dynamic": "local"})),
    "modelopt": FourBits(_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "deepseek-fp4": FourBits(
        lambda weight: as_deepseek(*_mxfp4(weight)), SPELLINGS["fp8-block-ue8m0"].config | {"expert_dtype": "fp4"}
    ),
}


def rewrite(folder, change):
    """Replace the folder's tensors by `change(tensors)`, in one file."""
    files = list(folder.glob("*.safetensors*"))
    tensors = {name: x.clone() for file in files if file.suffix != ".json" for name, x in load_file(file).items()}
    for file in files:
        file.unlink()
    changed = {name: x.contiguous().clone() for name, x in change(tensors).items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_four_bits(folder, kind, modules=EXPERTS, beside=None, encode=None, **changes):
    """A wide V3 whose `modules` are in `FOUR_BITS[kind]`. The rest is in `SPELLINGS[beside]`, or plain."""
    plain = write_tiny("v3", folder / "plain", **WIDE["v3"] | changes)
    written = write_quantised(plain, folder / kind, beside or "awq-64", skip=[modules if beside else "."])

    def quantise(tensors):
        for name in [name for name in tensors if re.search(modules, name) and not NEVER_QUANTISED.search(name)]:
            parts, written.weights[name] = (encode or FOUR_BITS[kind].encode)(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
        return tensors

    rewrite(written.folder, quantise)
    config = FOUR_BITS[kind].config
    if beside and config["quant_method"] == "compressed-tensors":
        four, eight = (each["config_groups"]["group_0"] for each in (config, SPELLINGS[beside].config))
        groups = {"rest": eight, "four": four | {"targets": [f"re:.*{modules}"], "format": config["format"]}}
        config = config | {"format": "mixed-precision", "config_groups": groups}
    edit_json(written.folder / "config.json", quantization_config=config)
    return written


def stack_experts(tensors, joint="."):
    """As trainers hold them. `joint` comes between a stack's name and that of its part."""
    stacks = defaultdict(lambda: defaultdict(dict))
    for name in list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(\w+)", name):
            prefix, expert, matrix, part = found.groups()
            part = "" if part == "weight" else joint + part
            stack = f"{prefix}.{'down' if matrix == 'down' else 'gate_up'}_proj{part}"
            stacks[stack][int(expert)][matrix] = torch.atleast_1d(tensors.pop(name))
    for name, experts in stacks.items():
        tensors[name] = torch.stack([torch.cat([x for _, x in sorted(experts[at].items())]) for at in sorted(experts)])
    return tensors


def wrap_as_kimi(folder):
    """The text model moves under Kimi-K2.5's prefix, and its config with it."""
    vision = {"vision_tower.patch_embed.proj.bias": torch.ones(8), "mm_projector.proj.0.bias": torch.ones(8)}
    rewrite(folder, lambda tensors: {f"language_model.{name}": x for name, x in tensors.items()} | vision)
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": text}
    (folder / "config.json").write_text(json.dumps(wrapper))
