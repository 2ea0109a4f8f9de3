"""A bad checkpoint or an impossible layout gets one clear message, before any worker starts."""

import json
import re
import subprocess
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import Engine, EngineError
from latentserve.launch.options import Options
from latentserve.launch.preflight import check_weights, resolve_settings
from tests.tiny import write_tiny

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
EXPERT = "model.layers.2.mlp.experts.14.up_proj.weight"  # in SHARD; at ep 2, rank 0 does not read it


@pytest.fixture
def folder(tmp_path):
    return write_tiny("v2", tmp_path / "checkpoint")


@pytest.fixture
def started_workers():
    with mock.patch("subprocess.Popen", wraps=subprocess.Popen) as popen:
        yield lambda: sum("latentserve.runtime.worker" in call.args[0] for call in popen.call_args_list)


@pytest.fixture
def refusal(started_workers):
    def message(folder, **options):
        with pytest.raises(EngineError) as caught:
            Engine(folder, device="cpu", quiet=True, **options).close()
        assert not started_workers()
        assert "\n" not in str(caught.value) and len(str(caught.value)) < 600
        return str(caught.value)

    return message


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def test_a_good_checkpoint_needs_no_index_and_no_architectures(folder, started_workers):
    (folder / INDEX).unlink()
    edit_config(folder, {}, without=["architectures"])
    Engine(folder, device="cpu", quiet=True).close()
    assert started_workers() == 1


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (EXPERT, None, "lacks"),
        (EXPERT, torch.zeros(80, 38), "has shape [80, 38], but config.json calls for [38, 80]"),
        (EXPERT, torch.zeros(38, 80, dtype=torch.float8_e4m3fn), "(F8_E4M3) is not quantised as"),
        (EXPERT, torch.zeros(38, 80, dtype=torch.int8), "(I8) is not quantised as"),
        (f"{EXPERT}_scale_inv", torch.ones(1, 1), "does not use"),
        ("model.layers.0.self_attn.o_proj.bias", torch.zeros(80), "does not use"),
        ("model.layers.3.enorm.weight", torch.zeros(80), "does not use"),  # the config has no MTP layer
    ],
)
def test_a_wrong_tensor_is_named(folder, refusal, name, tensor, words):
    tensors = {key: value.clone() for key, value in load_file(folder / SHARD).items()} | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / SHARD)
    message = refusal(folder, dp=2, ep=2)
    assert name in message and SHARD in message and words in message


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        pytest.param(SHARD, None, id="no shard"),
        pytest.param(SHARD, lambda content: content[:-1], id="shard cut in its data"),
        pytest.param(SHARD, lambda content: content[:100], id="shard cut in its header"),
        pytest.param(SHARD, lambda content: b"", id="empty shard"),
        pytest.param(SHARD, lambda content: b"version https://git-lfs.github.com/spec/v1\n", id="LFS pointer"),
        pytest.param(INDEX, lambda content: content[:-9], id="cut index"),
        pytest.param(INDEX, lambda content: b'{"weight_map": []}', id="index with a list"),
        pytest.param(INDEX, lambda content: b'{"weight_map": {"lm_head.weight": 1}}', id="index with a number"),
        pytest.param("config.json", None, id="no config"),
        pytest.param("config.json", lambda content: content[:-9], id="cut config"),
        pytest.param("config.json", lambda content: b"[]", id="config with a list"),
    ],
)
def test_a_damaged_file_is_named(folder, refusal, file, damage):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(content))
    assert file in refusal(folder)


def test_a_folder_without_weights(folder, refusal):
    for path in folder.glob("model*"):
        path.unlink()
    assert "no .safetensors file" in refusal(folder)


def test_two_copies_of_the_weights(folder, refusal):
    (folder / INDEX).unlink()
    (folder / "model.safetensors").write_bytes((folder / SHARD).read_bytes())
    assert f"in both {SHARD} and model.safetensors" in refusal(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("v2", {"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*these are: DeepseekV2ForCausalLM"),
        ("v2", {"architectures": 3}, "architectures"),
        ("v3", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "'gptq' is not supported"),
        ("v2", {"hidden_size": "80"}, "hidden_size"),
        ("v2", {"kv_lora_rank": None}, "kv_lora_rank"),
        ("v2", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("v2", {"hidden_act": "gelu"}, "hidden_act"),
        ("v2", {"topk_method": "best"}, "topk_method"),
        ("v2", {"n_group": 4}, "n_group"),
        ("v2", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("v2", {"rope_scaling": {"type": "longrope"}}, "rope_scaling"),
        ("v2", {"rope_theta": 1}, "rope_theta"),
        ("v2", {"qk_rope_head_dim": 15}, "RoPE"),
        ("llama3", {"head_dim": 31}, "RoPE"),
        ("llama3", {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 5.0}}, "low_freq_factor"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("granite", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
    ],
    ids=str,
)
def test_a_bad_config_names_its_field(tmp_path, refusal, kind, changes, words):
    folder = write_tiny(kind, tmp_path)
    edit_config(folder, changes)
    assert re.search(f"config.json.*{words}", refusal(folder))


def test_a_config_without_a_needed_field(folder, refusal):
    edit_config(folder, {}, without=["v_head_dim"])
    assert "v_head_dim" in refusal(folder)


def test_a_config_for_fewer_layers_than_are_stored(folder, refusal):
    edit_config(folder, {"num_hidden_layers": 2})
    assert re.search(r"does not use: model\.layers\.2\..* and \d+ more", refusal(folder))


def test_a_context_longer_than_the_models(folder, refusal):
    assert "--max-model-len 2561" in refusal(folder, max_model_len=2561)


@pytest.mark.parametrize(
    ("kind", "layout", "reason"),
    [
        ("v2", {"tp": 6}, "5 attention heads"),
        ("v2", {"tp": 2, "dp": 2, "ep": 3}, "does not divide"),
        ("v2", {"ep": 2}, "does not divide"),
        ("v2", {"dp": 16}, "15 routed experts"),
        ("v2", {"dp": 1000, "ep": 1}, "narrowest MLP"),
    ],
    ids=str,
)
def test_an_impossible_layout_names_some_that_work(tiny, tmp_path, refusal, kind, layout, reason):
    problem, _, advice = refusal(tiny(kind), **layout).partition("These would work:")
    advised = [map(int, sizes) for sizes in re.findall(r"--tp (\d+) --dp (\d+) --ep (\d+)", advice)]
    assert reason in problem and advised
    for tp, dp, ep in advised:
        assert tp * dp <= layout.get("tp", 1) * layout.get("dp", 1)
        check_weights(resolve_settings(str(tiny(kind)), Options(tp=tp, dp=dp, ep=ep, device="cpu"), tmp_path))


def test_more_workers_than_gpus_need_share_gpu(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(EngineError, match=r"needs 4 GPUs.*--share-gpu.*--tp 2 --dp 1 --ep 1"):
        resolve_settings(str(folder), Options(tp=2, dp=2), tmp_path)
    assert resolve_settings(str(folder), Options(tp=2, dp=2, share_gpu=True), tmp_path).gpus == 2
