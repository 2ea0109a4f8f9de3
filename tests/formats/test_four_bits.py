"""INT4, MXFP4 and NVFP4, against a reference that dequantises first."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import Engine
from latentserve.kernels.matrices import FOUR_BITS as ENCODINGS
from latentserve.models.loading.formats import Shard, Stored, shards
from latentserve.models.loading.weights import span
from latentserve.parallel.layout import Layout
from tests.models.harness import case, random_tokens
from tests.models.in_process import InProcess, config_only
from tests.tiny import CONFIGS

from .four_bits import (
    ALL,
    BUT_EXPERTS,
    EXPERTS,
    FOUR_BITS,
    edit_json,
    rewrite,
    stack_experts,
    wrap_as_kimi,
    write_four_bits,
)
from .harness import WIDE, assert_matches, sample
from .test_layers import DENSE, MOE, build_mlps, check_attention_matrices, check_mlps, load_stack, loaded
from .test_refusals import DAMAGES, LAST, SMALL, refusal
from .writers import FP8

BESIDE = {"deepseek-fp4": "fp8-block-ue8m0", "int4": "ct-fp8-block", "nvfp4": "ct-fp8-channel"}
WHOLLY = [kind for kind in FOUR_BITS if kind != "deepseek-fp4"]  # DeepSeek's spelling is for experts alone


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """From a kind to a checkpoint with every matrix in it."""
    return cache(lambda kind: write_four_bits(tmp_path_factory.mktemp(kind), kind, ALL, intermediate_size=640))


@pytest.mark.parametrize("kind", WHOLLY)
def test_every_matrix_in_four_bits(whole, kind):
    for tp in (1, 3):
        check_attention_matrices(whole(kind), tp)
    for layout in (Layout(2), Layout(2, ep=2), Layout(4)):  # 4 ranks are more than an expert's groups of 128
        check_mlps(whole(kind), layout)


@pytest.mark.parametrize("kind", BESIDE)
def test_four_bit_experts_beside_fp8(tmp_path, kind):
    written = write_four_bits(tmp_path, kind, beside=BESIDE[kind])
    if kind == "deepseek-fp4":  # its FP8 scales are named and stored as its FP4 ones
        rewrite(written.folder, deepseek_scales)
    check_attention_matrices(written, 3)
    check_mlps(written, Layout(2), fused=0)


def deepseek_scales(tensors):
    scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith("weight_scale_inv")}
    return tensors | {
        name.replace("weight_scale_inv", "scale"): x.to(torch.float8_e8m0fnu) for name, x in scales.items()
    }


@pytest.mark.parametrize(("kind", "joint"), [("int4", "."), ("nvfp4", "."), ("modelopt", "_"), ("deepseek-fp4", "_")])
def test_stacked_experts_beside_plain_shared_ones(tmp_path, kind, joint):
    written = write_four_bits(tmp_path, kind)
    rewrite(written.folder, lambda tensors: stack_experts(tensors, joint))
    check_mlps(written, Layout(2, ep=2), fused=0)


@pytest.mark.parametrize("kind", WHOLLY)
def test_any_slices_are_exact(whole, monkeypatch, kind):
    monkeypatch.setattr(shards, "BAND_ELEMENTS", 1)
    gate, up = (Stored(f"{DENSE}.{part}_proj.weight", (640, 384)) for part in ("gate", "up"))
    for columns in (range(384), range(48, 136), range(7, 130)):
        stack = [Shard(gate, range(3, 303), columns), Shard(up, range(130, 330), columns)]
        wanted = [whole(kind).weights[shard.stored.name][span(shard.rows), span(columns)] for shard in stack]
        torch.testing.assert_close(load_stack(whole(kind), [stack]).dequantize(), torch.cat(wanted), rtol=3e-7, atol=0)


@pytest.mark.parametrize("kind", WHOLLY)
def test_weights_take_no_more_memory_than_their_files(whole, kind):
    def held(weights):
        build_mlps(weights, whole(kind))
        return weights.resident_bytes

    [resident] = loaded(whole(kind), held, Layout())
    stored = load_file(whole(kind).folder / "model.safetensors")
    files = sum(x.nbytes for name, x in stored.items() if name.startswith((DENSE, MOE)) and "_proj" in name)
    assert 0.99 * files < resident - 4 * stored[f"{MOE}.gate.weight"].numel() <= files


def serve(written, tp=1, dp=1, ep=1, folder=None, **options):
    with Engine(
        folder or written.folder, device="cpu", quiet=True, tp=tp, dp=dp, ep=ep, kv_tokens=2048, **options
    ) as engine:
        samples = sample(engine)
    assert_matches(samples, written, tp, dp, ep)


@pytest.mark.parametrize("setup", [case(1, 1, 1), case(1, 2, 2, full=True), case(2, 1, 1, full=True)])
def test_kimi_k25_as_published(tmp_path, setup):
    written = write_four_bits(tmp_path, "int4")
    folder = shutil.copytree(written.folder, tmp_path / "wrapped")
    edit_json(folder / "config.json", quantization_config=FOUR_BITS["int4"].config | {"ignore": BUT_EXPERTS})
    wrap_as_kimi(folder)
    serve(written, *setup, folder=folder)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "modules", "layout", "options"),
    [
        ("deepseek-fp4", EXPERTS, (2, 1, 1), {}),
        ("nvfp4", EXPERTS, (2, 2, 2), {}),
        ("mxfp4", ALL, (3, 1, 1), {}),
        ("modelopt", ALL, (1, 2, 2), {"moe_dispatch": "all-to-all", "redundant_experts": 1}),
    ],
)
def test_logprobs_match_the_reference(tmp_path, kind, modules, layout, options):
    serve(write_four_bits(tmp_path, kind, modules, BESIDE.get(kind)), *layout, **options)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind != "int4")) for kind in FOUR_BITS]
)
def test_dummy_weights_are_in_four_bits_and_keep_their_input_s_size(tmp_path, kind):
    config = CONFIGS["v3"] | WIDE["v3"] | {"intermediate_size": 640, "quantization_config": FOUR_BITS[kind].config}
    engine = InProcess(config_only(tmp_path, config))
    engine.generate([random_tokens(20, 0)], 1)  # fails on logits that are not finite
    stack = engine.model.moe_layers[0].experts._down
    assert stack.encoding in ENCODINGS and not stack.dequantize(0).equal(stack.dequantize(1))
    assert 0.5 <= stack.dequantize().square().sum(1).mean() <= 2  # MXFP4's scales are powers of two


def test_modelopt_s_own_file_and_mixed_precision(tmp_path):
    written = write_four_bits(tmp_path, "modelopt", beside="fp8-tensor-static")
    layers = {module: {"quant_algo": "FP8"} for module in written.input_scales}
    layers[f"{MOE}.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (written.folder / "hf_quant_config.json").write_text(json.dumps(stated))
    edit_json(written.folder / "config.json", quantization_config=None)
    check_mlps(written, Layout(2), fused=0)
    dummy = InProcess(written.folder).model.moe_layers[0]
    assert dummy.experts._down.encoding in ENCODINGS and dummy._shared.act_quant.dtype == FP8


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return cache(lambda kind: write_four_bits(tmp_path_factory.mktemp(kind), kind, **SMALL).folder)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("kind", "part"),
    [
        *(("int4", part) for part in ("weight_packed", "weight_scale")),
        *(("modelopt", part) for part in ("weight", "weight_scale", "weight_scale_2")),
        *(("deepseek-fp4", part) for part in ("weight", "scale")),
        ("nvfp4", "weight_global_scale"),
    ],
)
def test_a_wrong_tensor_is_named(small, tmp_path, kind, part, damage):
    shutil.copy(small(kind) / "config.json", tmp_path)
    name, tensors = f"{LAST}.{part}", load_file(small(kind) / "model.safetensors")
    DAMAGES[damage](tensors, name)
    save_file(tensors, tmp_path / "model.safetensors")
    assert name in refusal(tmp_path)


def int4_with(**changes):
    config = FOUR_BITS["int4"].config
    group = config["config_groups"]["group_0"]
    return config | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (int4_with(symmetric=False), "compressed-tensors with weights.symmetric False is not supported"),
        (int4_with(actorder="group"), "compressed-tensors with weights.actorder 'group' is not supported"),
        (int4_with(strategy="channel", group_size=None), "strategy channel"),
        (int4_with(num_bits=8), "pack-quantized with num_bits 8 is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 with group_size 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_method": "w4afp8"}, "'w4afp8' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_relative_that_is_lacking_is_named_from_the_config_alone(tmp_path, config, words):
    assert words in refusal(config_only(tmp_path, CONFIGS["v3"] | {"quantization_config": config}))
