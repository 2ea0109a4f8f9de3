"""Where a model's files come from, and what is said when they cannot be had or used."""

import json
import os
import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from latentserve import EngineError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.launch.options import checked_options
from latentserve.launch.preflight import resolve_settings
from latentserve.models.families.registry import read_config
from tests.serving.harness import ANSWER, GREEDY, ONE_THREAD, PROMPT, replace, start_engine

from .harness import error_of, latentserve
from .hub import TOKEN, Hub, running

DEMO = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}
CONFIG = json.loads(DEMO["config.json"])
THREE_BITS = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 3}}}}
NVFP4_AWQ = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4_AWQ", "group_size": 16}}
full = pytest.mark.full


def with_config(**changes):
    return DEMO | {"config.json": json.dumps(CONFIG | changes).encode()}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def hub():
    with running(Hub()) as hub:
        weights = {name: DEMO[name] for name in ("config.json", "model.safetensors")}
        hub.models = {
            "org/gated": {"main": with_config(architectures=["Unknown"]), "v2": weights},
            "org/words": {"main": {name: content for name, content in DEMO.items() if name != "config.json"}},
            "org/three-bits": {"main": with_config(quantization_config=THREE_BITS)},
            "org/fp4": {"main": DEMO | {"hf_quant_config.json": json.dumps(NVFP4_AWQ).encode()}},
        }
        hub.gated = {"org/gated"}
        yield hub


@pytest.fixture
def generate(hub, tmp_path):
    def generate(model, *flags, token=""):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | ONE_THREAD
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": token, "no_proxy": "*"}
        hub.fetched.clear()
        return latentserve("generate", model, PROMPT, "--device", "cpu", *flags, env=env)

    return generate


@full
def test_a_revision_of_a_gated_model_with_another_ones_tokenizer_in_a_chosen_folder(generate, hub, tmp_path):
    flags = "--revision", "v2", "--tokenizer", "org/words", "--download-dir", tmp_path / "kept"
    result = generate("org/gated", *flags, token=TOKEN)
    assert (result.returncode, result.stdout) == (0, f"{ANSWER}\n"), result.stderr
    assert list((tmp_path / "kept").rglob("model.safetensors")) and not list((tmp_path / "home").rglob("*.json"))
    assert ("org/words", "model.safetensors") not in hub.fetched


@pytest.mark.parametrize(
    ("model", "flags", "token", "reason"),
    [
        (
            "org/gated",
            [],
            "",
            "org/gated is gated: accept its terms on its Hugging Face page. If you have, set HF_TOKEN",
        ),
        pytest.param("org/gated", [], "hf_other", "the token in use (HF_TOKEN", marks=full),
        pytest.param("org/absent", [], "", "no such model. If it is private, set HF_TOKEN", marks=full),
        pytest.param("org/gated", ["--revision", "v3"], TOKEN, "has no branch, tag or commit v3", marks=full),
        pytest.param(
            "org/three-bits", [], "", "compressed-tensors with weights.num_bits 3 is not supported", marks=full
        ),
        pytest.param(
            "org/fp4", [], "", "hf_quant_config.json: ModelOpt's format NVFP4_AWQ is not supported", marks=full
        ),
    ],
)
def test_the_reason_comes_before_any_weight(generate, hub, model, flags, token, reason):
    result = generate(model, *flags, token=token)
    assert reason in error_of(result) and "Client Error" not in result.stderr
    assert not any(name.endswith(".safetensors") for _, name in hub.fetched)


def settings_of(folder, **options):
    return resolve_settings(str(folder), checked_options({"device": "cpu"} | options), folder)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (with_config(quantization={"bits": 4, "group_size": 64}), "MLX's 4-bit format"),
        (
            with_config(quantization_config={"quant_method": "modelopt", "quant_algo": "MXFP8"}),
            "ModelOpt's format MXFP8",
        ),
        (with_config(quantization_config={"quant_method": "awq", "bits": 3, "group_size": 64}), "awq with bits 3"),
        (DEMO | {"quantize_config.json": b'{"bits": 4}'}, "GPTQ"),
        (DEMO | {"hf_quant_config.json": b'{"quant_algo": "W4A8_AWQ"}'}, "W4A8_AWQ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_that_we_lack_are_named(tmp_path, files, reason):
    with pytest.raises(EngineError, match=reason):
        settings_of(write(tmp_path, files))


def test_modelopts_plain_fp8_is_left_to_its_tensors(tmp_path):
    write(tmp_path, DEMO | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "FP8"}}'})
    assert not settings_of(tmp_path).quantize


def test_quantization_fp8_quantises_only_what_is_not_quantised(tmp_path):
    assert settings_of(write(tmp_path, DEMO), quantization="fp8").quantize
    write(tmp_path, with_config(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}))
    assert not settings_of(tmp_path, quantization="fp8").quantize


@full
def test_overrides_reach_the_workers_and_the_stop_tokens(tmp_path):
    overrides = {"rms_norm_eps": 0.05, "routed_scaling_factor": 0.5}
    reference = write(tmp_path / "edited", with_config(**overrides))
    tokens = list(range(10, 40))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)(torch.tensor([tokens])).logits
    expected = logits[0, :-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    first = Tokenizer.from_str(DEMO["tokenizer.json"].decode()).encode(ANSWER, add_special_tokens=False).ids[0]
    with start_engine(hf_overrides=overrides | {"eos_token_id": [first]}, download_dir=tmp_path) as engine:
        scored = engine.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert scored.prompt_logprobs == pytest.approx(expected, abs=1e-3)
        assert engine.generate(PROMPT, replace(GREEDY, logit_bias={first: 100})).token_ids == [first]
        engine.update_weights(CHECKPOINT)  # whose config lacks the overrides


@pytest.mark.parametrize("stored", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("overridden", ["rope_scaling", "rope_parameters", "rope_theta"])
def test_an_override_of_rope_counts_in_either_spelling(tmp_path, stored, overridden):
    config = {name: value for name, value in CONFIG.items() if not name.startswith("rope_")}
    config[stored] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    override = 900.0 if overridden == "rope_theta" else {"rope_type": "linear", "factor": 4.0}
    _, read = read_config(tmp_path, {overridden: override})
    wanted = (2.0, 900.0) if overridden == "rope_theta" else (4.0, 500.0)
    assert (read.rope.factor, read.rope.rope_theta or read.rope_theta) == wanted


def test_options_without_effect_are_pointed_out(tmp_path, caplog):
    settings_of(write(tmp_path, DEMO), hf_overrides={"rope_thetta": 5, "rope_theta": 5}, revision="v2")
    assert "rope_thetta has no effect" in caplog.text and "rope_theta has" not in caplog.text
    assert "--revision has no effect" in caplog.text


def test_bad_values(tmp_path):
    shutil.copy(CHECKPOINT / "config.json", tmp_path)
    with pytest.raises(EngineError, match=r"--tokenizer: .* has none of tokenizer\.json"):
        settings_of(CHECKPOINT, tokenizer=tmp_path)
    with pytest.raises(EngineError, match="`hf_overrides` must be JSON"):
        settings_of(CHECKPOINT, hf_overrides={"rope_theta": float("nan")})
