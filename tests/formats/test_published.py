"""The published FP8 models at full size, on the meta device and from their configs alone."""

import json
import math

import pytest
import torch

from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.schemes import PLAIN, EightBit
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout
from tests.models.harness import case
from tests.models.test_published import KIMI, V3
from tests.tiny import published_shapes

from .writers import NEVER_QUANTISED, SPELLINGS

META = torch.device("meta")
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
CONFIGS = {
    "v3": V3 | {"quantization_config": FP8},
    "v3.1": V3 | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    "kimi": KIMI | {"quantization_config": FP8},
}
LAYOUTS = [(8, 1, 1), (32, 1, 1), (1, 8, 8)]


def quantization_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return read_quantization(folder, None, False, META)


def holders(name, layout):
    """The number of ranks that divide this tensor among them."""
    if "shared_experts" in name:
        return layout.expert_tp
    if ".mlp." in name and "_proj" in name:
        return layout.world
    return layout.tp if any(part in name for part in ("_b_proj", "o_proj", "embed_tokens", "lm_head")) else 1


@pytest.mark.parametrize(
    "setup",
    [case(name, *layout, full=(name, layout) != ("v3.1", (32, 1, 1))) for name in CONFIGS for layout in LAYOUTS],
)
def test_a_rank_holds_its_share_in_a_byte_a_weight(tmp_path, setup):
    name, tp, dp, ep = setup
    config, layout = CONFIGS[name] | {"num_nextn_predict_layers": 0}, Layout(tp, dp, ep, rank=tp * dp - 1)
    weights = Weights(layout, META, torch.bfloat16, quantization_of(config, tmp_path))
    model = Decoder(*read_config(tmp_path), weights, Collectives(layout))

    shapes, share = {}, 0
    for tensor, shape in published_shapes(config).items():
        if tensor.endswith("inv_freq"):
            continue
        quantised, shapes[tensor] = len(shape) == 2 and not NEVER_QUANTISED.search(tensor), shape
        share += math.prod(shape) * (1 if quantised else 2) / holders(tensor, layout)
        if quantised:
            shapes[f"{tensor}_scale_inv"] = tuple(math.ceil(size / 128) for size in shape)
    assert weights.shapes == shapes
    held = sum(copy.target.nbytes for copy in weights.copies)
    print(f"{held / 1e9:.1f} GB")
    assert share < held < share * (1 + 4 / 64**2)  # at most an fp32 scale for each 64 x 64
    assert model.layers[0].attention.act_quant.power_of_two == (name == "v3.1")


@pytest.mark.parametrize(
    ("config", "plain", "quantised"),
    [
        ({"quantization_config": FP8 | {"ignored_layers": ["layers.1.mlp"]}}, "layers.1.mlp.up", "layers.1.mlps.up"),
        ({"quantization_config": FP8 | {"modules_to_not_convert": ["mlp.gate"]}}, "a.mlp.gate", "a.mlp.gate_proj"),
        ({"quantization_config": FP8, "disable_quant_module": ["self_attn"]}, "a.self_attn.0.o_proj", "a.mlps.0.up"),
        ({"quantization_config": SPELLINGS["ct-fp8-block"].config}, "a.mlp.gate", "a.mlp.gate_proj"),
        ({"quantization_config": SPELLINGS["awq-64"].config | {"modules_to_not_convert": ["kv_a"]}}, "kv_a_proj", "q"),
    ],
)
def test_without_tensors_the_skip_lists_decide(tmp_path, config, plain, quantised):
    quantization = quantization_of(config, tmp_path)
    assert quantization.format_of(f"{plain}.weight") == PLAIN != quantization.format_of(f"{quantised}.weight")


def test_a_group_that_names_a_module_comes_before_one_for_all(tmp_path):
    general, special = (
        SPELLINGS[kind].config["config_groups"]["group_0"] for kind in ("ct-fp8-block", "ct-int8-tensor")
    )
    groups = {"all": general, "attention": special | {"targets": ["re:.*self_attn"]}}
    config = SPELLINGS["ct-fp8-block"].config | {"format": "mixed-precision", "config_groups": groups}
    quantization = quantization_of({"quantization_config": config}, tmp_path)
    assert quantization.format_of("a.self_attn.o_proj.weight") == EightBit("I8", "tensor", "token")
    assert quantization.format_of("a.mlp.up_proj.weight") == EightBit("F8_E4M3", "block", "group")
