"""`verify`. It runs in this process, so that faults can be planted in its workers."""

import json
import re

import pytest

from latentserve import EngineError
from latentserve.launch.tools.verify import cut_model
from tests.formats.harness import write_wide
from tests.injection import injected
from tests.tiny import write_tiny

from . import probes
from .harness import error_of, latentserve, run_here

WRONG_SHARD = "model.layers.1.mlp.experts.2.up_proj.weight"
WRONG_HEADS = "model.layers.1.self_attn.kv_b_proj.weight"


def verify(*flags):
    run_here("verify", *flags, "--device", "cpu")


def largest(printed):
    return max(float(value) for value in re.findall(r"^(?:prompts|generated) +\S+ +(\S+)", printed, re.MULTILINE))


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return write_tiny("v3", tmp_path_factory.mktemp("v3"))


def test_one_wrong_shard_of_one_expert_fails(v3, capsys):
    with injected(probes.load_a_wrong_shard, tensor=WRONG_SHARD), pytest.raises(EngineError, match="does not agree"):
        verify(v3, "--tp", 2, "--reference", "transformers", "--layers", 2)
    printed = capsys.readouterr().out
    assert largest(printed) > 0.05 and "tp 2 x dp 1, ep 1 in float32 against transformers" in printed


@pytest.mark.full
def test_the_same_without_the_fault_passes(v3, capsys):
    verify(v3, "--tp", 2, "--reference", "transformers", "--layers", 2)
    assert 0 < largest(capsys.readouterr().out) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tensor"), [("float32", WRONG_SHARD), ("bfloat16", WRONG_HEADS)])
def test_a_wrong_shard_fails_against_one_rank(v3, dtype, tensor):
    with injected(probes.load_a_wrong_shard, tensor=tensor), pytest.raises(EngineError, match="does not agree"):
        verify(v3, "--tp", 2, "--dtype", dtype)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("v3", ["--tp", 2, "--dp", 2, "--ep", 2, "--max-model-len", 100]),
        ("v3", ["--dp", 2, "--moe-dispatch", "all-to-all", "--dense-tp", 1, "--redundant-experts", 2]),
        ("longcat", ["--dp", 2, "--layers", 1]),
        ("dbrx", ["--tp", 2, "--layers", 1]),
        ("dbrx", ["--reference", "transformers", "--max-model-len", 100]),
        ("glm4", ["--tp", 2, "--layers", 2]),
    ],
)
def test_layouts_agree_with_the_reference(tmp_path, capsys, kind, flags):
    verify(write_tiny(kind, tmp_path), *flags)
    assert largest(capsys.readouterr().out) < 1e-3


@pytest.mark.full
def test_transformers_gets_the_authors_epsilon_for_the_latent_norms(tmp_path, capsys):
    def shrink(name, tensor):  # small latents, beside which the epsilon counts
        if "input_layernorm" in name:
            tensor.mul_(0.03)

    folder = write_tiny("glm-4.7-flash", tmp_path, rms_norm_eps=1e-5, edit=shrink)
    verify(folder, "--reference", "transformers", "--max-model-len", 100)
    assert largest(capsys.readouterr().out) < 1e-3


@pytest.mark.full
def test_quantised_weights_pass_when_right_and_fail_with_wrong_heads(v3):
    verify(v3, "--tp", 2, "--quantize", "fp8")
    with injected(probes.load_a_wrong_shard, tensor=WRONG_HEADS), pytest.raises(EngineError, match="the mean"):
        verify(v3, "--tp", 2, "--quantize", "fp8")


def test_a_checkpoint_in_eight_bits_is_known_by_its_tensors(tmp_path):
    with pytest.raises(EngineError, match="needs an unquantised checkpoint"):
        verify(write_wide(tmp_path, "int8-channel-no-config").folder, "--reference", "transformers")


@pytest.mark.full
def test_a_null_quantization_config_does_not_loosen_the_tolerance(tmp_path, capsys):
    verify(write_tiny("llama", tmp_path, quantization_config=None), "--max-model-len", 32)
    assert re.search(r"^tolerance +0.001 +0.001$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.full
def test_the_exit_status_follows_the_tolerance():
    flags = "verify", "demo", "--device", "cpu", "--dtype", "bfloat16", "--reference", "transformers"
    passed, failed = latentserve(*flags), latentserve(*flags, "--tolerance", "0.001")
    assert passed.returncode == 0 and largest(passed.stdout) > 0.001, passed.stderr
    assert failed.returncode == 1 and "the largest difference (prompts)" in failed.stderr.splitlines()[-1]


def test_a_cut_model_needs_only_the_shards_of_its_layers(tmp_path):
    folder = write_tiny("v3", tmp_path / "whole", layer_types=["full_attention"] * 9)
    (folder / "model-00002-of-00002.safetensors").unlink()
    cut = cut_model(str(folder), 2, tmp_path / "cut")
    config = json.loads((cut / "config.json").read_text())
    assert config["num_hidden_layers"] == len(config["layer_types"]) == 2  # transformers insists that they agree
    assert [path.name for path in cut.iterdir() if path.is_symlink()] == ["model-00001-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(["--layers", 99], "more than the model's"), (["--layers", 2, "--draft-tokens", 1], "cuts the MTP layer off")],
)
def test_refusals(v3, flags, reason):
    with pytest.raises(EngineError, match=reason):
        verify(v3, *flags)


@pytest.mark.full
def test_a_model_that_transformers_lacks_gets_advice(tmp_path):
    result = latentserve("verify", write_tiny("glm4", tmp_path), "--device", "cpu", "--reference", "transformers")
    result.stderr = result.stderr.partition("ready at")[2].partition("\n")[2]
    assert "use --reference one-rank" in error_of(result)
