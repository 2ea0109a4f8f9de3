"""transformers in fp32 on dequantised weights, with hooks that round each module's input as its format does."""

import json
import math
from collections import defaultdict

import torch
from torch import nn

from .writers import LIMIT, next_power_of_two, to_eight_bits

ONE_PRODUCT = [("gate_proj", "up_proj"), ("q_a_proj", "q_proj", "kv_a_proj_with_mqa", "k_proj", "v_proj")]


def _rounded(x, spelling, scale=None):
    if scale is None:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / LIMIT[spelling.dtype]
        scale = next_power_of_two(scale) if spelling.power_of_two else scale
    return to_eight_bits(x / scale, spelling.dtype).float() * scale


def round_input(written, module, x, shares=None):
    """x as `module` sees it. `shares` are the ranges of columns that are multiplied apart."""
    spelling, (parent, _, leaf) = written.spelling, module.rpartition(".")
    if module not in written.input_scales or not spelling.activations or leaf == "kv_b_proj":
        return x
    if spelling.activations == "static":
        fused = next((names for names in ONE_PRODUCT if leaf in names), [leaf])
        return _rounded(x, spelling, max(written.input_scales.get(f"{parent}.{name}", 0) for name in fused))
    parts = []
    for share in shares or [range(x.shape[-1])]:
        # A share that starts inside a block has finer groups, so that none spans two blocks.
        group = math.gcd(spelling.cell[1], share.start) if spelling.activations == "group" else len(share)
        parts += x[..., share.start : share.stop].split(group, dim=-1)
    return torch.cat([_rounded(part, spelling) for part in parts], dim=-1)


def _shares(written, config, module, width, layout):
    ranks = [layout.of_rank(rank) for rank in range(layout.world)]
    block = written.spelling.cell[1] or 0
    if module.endswith("o_proj"):
        heads = config.num_attention_heads
        held = (rank.heads(heads, config.num_key_value_heads)[0] for rank in ranks[: layout.tp])
        return [range(mine.start * width // heads, mine.stop * width // heads) for mine in held]
    if not module.endswith("down_proj"):
        return None
    if "experts." in module:
        expert, (layer, _, _) = config.moe_intermediate_size, module.partition(".mlp.")
        quantised = [
            [f"{layer}.mlp.{mlp}.{part}_proj" in written.input_scales for part in ("gate", "up", "down")]
            for mlp in ("experts.0", "shared_experts")
        ]
        if ".experts." in module or (quantised[0] == quantised[1] and (width == expert or expert % (block or 1) == 0)):
            held = [rank.expert_width(expert, block) for rank in ranks[: layout.expert_tp]]
            return [range(first + mine.start, first + mine.stop) for first in range(0, width, expert) for mine in held]
    return [rank.mlp_width(width, block) for rank in ranks]


class _SeparateExperts(nn.ModuleList):
    """transformers stacks its experts, which leaves no modules to hook."""

    def forward(self, x, chosen, weights):
        return sum(expert(x) * (weights * (chosen == at)).sum(1, keepdim=True) for at, expert in enumerate(self))


def model_of(written):
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MLP

    raw = json.loads((written.folder / "config.json").read_text())
    raw = {key: value for key, value in raw.items() if key not in ("auto_map", "quantization_config")}
    config = AutoConfig.for_model(raw.pop("model_type"), **raw)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        for mlp in (layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")):
            widths = [config.moe_intermediate_size] * config.n_routed_experts
            mlp.experts = _SeparateExperts(DeepseekV3MLP(config, width) for width in widths)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.load_state_dict({name: written.weights[name] for name in model.state_dict()}, assign=True)
    return model.eval().requires_grad_(False)


def _hooked(model, hook):
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs, name=name: hook(name, *inputs))
    return model


def reference_model(written, layout):
    def hook(name, x):
        return round_input(written, name, x, _shares(written, model.config, name, x.shape[-1], layout))

    model = model_of(written)
    return _hooked(model, hook)


def input_peaks(written, token_ids):
    """Calibration: the largest input of each module over a batch of sequences."""
    peaks = defaultdict(float)
    _hooked(model_of(written), lambda name, x: peaks.update({name: x.abs().max().item()}))(torch.tensor(token_ids))
    return peaks


def without_rounding(written):
    return written._replace(spelling=written.spelling._replace(activations=None))


def with_a_wrong_scale(written, module):
    """One block of one matrix is a tenth too large."""
    wrong = written.weights[f"{module}.weight"].clone()
    wrong[-128:, -128:] *= 1.1
    return written._replace(weights=written.weights | {f"{module}.weight": wrong})
