"""A damaged or unsupported quantised checkpoint stops start-up, with the file and the tensor named."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import Engine, EngineError
from latentserve.launch.options import Options
from latentserve.launch.preflight import check_weights, resolve_settings
from tests.models.test_refusals import edit_config

from .harness import write_wide
from .writers import SPELLINGS

DENSE = "model.layers.0.mlp.up_proj"
FIRST, LAST = "model.layers.1.mlp.experts.0.gate_proj", "model.layers.1.mlp.experts.4.down_proj"  # LAST: not rank 0's
SMALL = {"hidden_size": 256, "intermediate_size": 320, "moe_intermediate_size": 128, "kv_lora_rank": 128}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return cache(lambda kind: write_wide(tmp_path_factory.mktemp(kind), kind, **SMALL).folder)


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals(kind), tmp_path / "model")


def preflight(folder, **options):
    check_weights(resolve_settings(str(folder), Options(device="cpu", dp=2, ep=2, **options), folder))


def refusal(folder, **options):
    with pytest.raises(EngineError) as caught:
        preflight(folder, **options)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 600
    return str(caught.value)


def edit_shard(folder, name, edit):
    """Call `edit` on the tensors of the file that holds `name`, and return that file's name."""
    file = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
    edit(tensors)
    save_file(tensors, folder / file)
    return file


DAMAGES = {
    "missing": lambda tensors, name: tensors.pop(name),
    "shape": lambda tensors, name: tensors.update({name: tensors[name].new_zeros(2, 7)}),
    "dtype": lambda tensors, name: tensors.update({name: tensors[name].to(torch.float8_e5m2)}),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("module", [DENSE, FIRST, LAST])
@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("fp8-block", "weight"),
        ("fp8-block", "weight_scale_inv"),
        ("ct-fp8-block", "weight_scale"),
        ("int8-channel-no-config", "weight_scale"),
        ("fp8-tensor-static", "weight_scale"),
        ("fp8-tensor-static", "input_scale"),
        ("awq-64", "qweight"),
        ("awq-64", "qzeros"),
        ("awq-64", "scales"),
    ],
)
def test_a_wrong_tensor_is_named(copy_of, kind, part, module, damage):
    folder, name = copy_of(kind), f"{module}.{part}"
    file = edit_shard(folder, name, lambda tensors: DAMAGES[damage](tensors, name))
    message = refusal(folder)
    assert name in message and file in message


@pytest.mark.parametrize("module", [DENSE, FIRST])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_values_of_another_type_are_not_taken_for_another_format(copy_of, module, dtype):
    folder, name = copy_of("fp8-channel"), f"{module}.weight"
    file = edit_shard(folder, name, lambda tensors: tensors.update({name: tensors[name].float().to(dtype)}))
    message = refusal(folder)
    assert name in message and file in message


def test_a_cut_file_names_the_tensor_that_it_ends_in(copy_of):
    path = copy_of("fp8-block") / "model-00001-of-00002.safetensors"
    content, wanted = path.read_bytes(), load_file(path)[f"{DENSE}.weight"].view(torch.uint8).numpy().tobytes()
    path.unlink()
    path.write_bytes(content[: content.index(wanted) + 100])
    with pytest.raises(EngineError, match=f"{path.name} is cut short.* {DENSE}.weight$"):
        Engine(path.parent, device="cpu", quiet=True)


def changed(kind, **changes):
    return SPELLINGS[kind].config | changes


def compressed(part, **changes):
    group = SPELLINGS["ct-fp8-channel"].config["config_groups"]["group_0"]
    return changed("ct-fp8-channel", config_groups={"group_0": group | {part: (group[part] or {}) | changes}})


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": -1, "format": "gptq"}, "'gptq' is not supported"),
        ({"quant_method": "mxfp4"}, "'mxfp4' is not supported; these are: fp8"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
        ("fp8", "object"),
        (changed("fp8-block", fmt="e5m2"), "e5m2"),
        (changed("fp8-block", weight_block_size=[1, 32]), "weight_block_size"),
        (changed("fp8-block", activation_scheme="none"), "activation_scheme"),
        (changed("int8-block", weight_block_size=None), "weight_block_size"),
        (changed("awq-64", version="gemv"), "gemv"),
        (changed("awq-64", backend="llm-awq"), "llm-awq"),
        (changed("awq-64", bits=3), "bits"),
        (changed("awq-64", zero_point=False), "zero_point"),
        (changed("awq-64", group_size=-1), "group_size"),
        (changed("ct-fp8-channel", format="pack-quantized"), "pack-quantized"),
        (changed("ct-fp8-channel", transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform"),
        (changed("ct-fp8-channel", ignore=["re:("]), "unterminated"),
        (compressed("weights", symmetric=False), "weights.symmetric"),
        (compressed("weights", num_bits=4), "float-quantized with num_bits 4"),
        (compressed("weights", num_bits=3), "compressed-tensors with weights.num_bits 3"),
        (compressed("weights", strategy="group", group_size=32), "strategy group"),
        (compressed("weights", strategy="block"), "block_structure"),
        (compressed("input_activations", symmetric=False), "input_activations.symmetric"),
        (compressed("input_activations", type="int"), "input_activations"),
        (compressed("input_activations", dynamic=False), "input_activations"),
        (compressed("output_activations", num_bits=8), "output_activations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_format_is_refused_though_the_weights_look_plain(copy_of, config, words):
    folder = copy_of("fp8-at-load")
    edit_config(folder, {"quantization_config": config})
    assert words in refusal(folder).partition("config.json: quantization_config: ")[2]


@pytest.mark.parametrize(("kind", "words"), [("fp8-block", "_scale"), ("awq-64", ".weight")])
def test_a_format_that_needs_its_config_is_not_guessed(copy_of, kind, words):
    folder = copy_of(kind)
    edit_config(folder, {}, without=["quantization_config"])
    assert words in refusal(folder).partition("lacks")[2]


def test_awq_in_groups_that_do_not_divide_a_width(copy_of):
    folder = copy_of("awq-64")
    edit_config(folder, {"quantization_config": SPELLINGS["awq-128"].config})
    assert ".safetensors: model.layers.0.mlp.down_proj.qweight: AWQ in groups of 128" in refusal(folder)


def test_a_missing_matrix_that_awq_had_to_leave_plain(copy_of):
    folder, name = copy_of("awq-128"), "model.layers.0.mlp.down_proj.weight"
    file = edit_shard(folder, name, lambda tensors: tensors.pop(name))
    assert f"{name} ({file})" in refusal(folder)


@pytest.mark.parametrize("kind", ["fp8-block", "awq-64"])
def test_one_plain_expert_among_quantised_ones(tmp_path, kind):
    message = refusal(write_wide(tmp_path, kind, skip=[r"experts\.0\."], **SMALL).folder)
    assert f".safetensors: {FIRST}.weight (BF16) is not quantised as" in message


@pytest.mark.parametrize("kind", ["awq-64", "int8-channel-no-config"])
def test_nothing_is_quantised_twice(copy_of, kind):
    assert "quantised already" in refusal(copy_of(kind), quantize="fp8")


def test_scales_for_a_cache_are_left_unread(copy_of):
    folder, scales = copy_of("fp8-tensor"), {f"model.layers.0.self_attn.{part}_scale": torch.ones(()) for part in "kv"}
    edit_shard(folder, f"{DENSE}.weight", lambda tensors: tensors.update(scales))
    preflight(folder)
