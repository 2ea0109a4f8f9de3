"""Their other spellings, their sizes, what they refuse, and their steps in a graph's shapes."""

import json
import logging
import math

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from latentserve import Engine, EngineError, RequestError
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.main import run_command
from latentserve.launch.options import GPU_MAX_RUNNING, GPU_PAGE_SIZE
from latentserve.launch.planning.estimates import Cluster, Workload, estimate, working_bytes
from latentserve.launch.planning.sizes import ModelSizes
from latentserve.launch.tools.bench.shapes import DUMMY_ONLY
from latentserve.models.families.registry import read_config
from latentserve.parallel.layout import Layout
from latentserve.runtime.messages import DecodeGraph, PrefillGraph
from latentserve.runtime.worker import memory
from latentserve.runtime.worker.graphs import Graphs
from tests.formats.four_bits import edit_json
from tests.formats.writers import FP8
from tests.models.harness import assert_matches_reference, case, random_tokens, sampled
from tests.models.in_process import InProcess, config_only
from tests.models.test_published import build
from tests.tiny import reference_logprobs, reference_model

from .tiny import FAMILIES, HIDDEN, STATEFUL, write_stateful


def assert_generates_as(folder, engine, prompts):
    for prompt, (tokens, logprobs) in zip(prompts, engine.generate(prompts, 6), strict=True):
        expected = reference_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1][range(6), tokens]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)


def test_kda_takes_its_decays_in_fp8_beside_plain_gates(tmp_path):
    """The two matrices run as one, in the model's type."""
    plain, quantized = (write_stateful("kimi-linear", tmp_path / name) for name in ("plain", "quantized"))
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if "f_b_proj" in name]:
        scales = stored[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 448
        stored[name] = (tensors[name] / scales).to(FP8)
        tensors[name] = stored[name].float() * scales
    assert len(stored) > len(tensors)
    for folder, content in ((plain, tensors), (quantized, stored)):
        save_file(content, folder / "model.safetensors", {"format": "pt"})
    edit_json(quantized / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert_generates_as(plain, InProcess(quantized, load_format="auto"), [random_tokens(40, seed=0)])


@pytest.mark.full
@pytest.mark.parametrize("kind", FAMILIES)
def test_what_transformers_saves_loads_and_updates_as_does_its_state_dict(stateful, tmp_path, kind):
    trained, prompt = write_stateful(kind, tmp_path / "trained", seed=1), random_tokens(140, seed=0)
    reference_model(str(trained)).save_pretrained(tmp_path / "saved")
    assert_generates_as(trained, InProcess(tmp_path / "saved", load_format="auto"), [prompt])
    updates = [(stateful(kind), None), (trained, tmp_path / "saved")]
    updates.append((stateful(kind), reference_model(str(stateful(kind))).state_dict()))
    with Engine(stateful(kind), device="cpu", tp=2, quiet=True, kv_tokens=1024) as engine:
        for folder, update in updates:
            if update:
                engine.sleep()
                engine.wake()
                engine.update_weights(update)
            assert_matches_reference(folder, prompt, sampled(4), engine.generate(prompt, sampled(4)))


@pytest.mark.full
@pytest.mark.parametrize("kind", FAMILIES)
def test_verify_passes_on_the_first_layers(stateful, kind):
    """It raises if the logprobs differ. Kimi-Linear's first two layers have no pages at all."""
    options = ["--device", "cpu", "--tp", "2", "--reference", "transformers", "--layers", "2", "--kv-tokens", "4096"]
    run_command(parse(["verify", str(stateful(kind)), *options]))


@pytest.mark.parametrize("setup", [case("v4-dspark", 2), case("glm-5.3-flash", 2), case("kimi-linear", 0, full=True)])
def test_a_graph_finds_every_step_s_runs_where_it_was_captured(stateful, monkeypatch, setup):
    """Like a CUDA graph, the closure of the capture keeps its sizes and reads the same memory again."""
    kind, drafts = setup
    captured, replayed = {}, set()
    monkeypatch.setattr(Graphs, "capture", lambda self, key, launch: captured.update({key: launch}))
    sizes = {"max_running": 3, "max_step_tokens": 70, "draft_tokens": drafts, "load_format": "auto"}
    engine = InProcess(stateful(kind), {"graph_rows": [1, 3], "graph_tokens": [16, 70]}, **sizes)
    monkeypatch.setattr(Graphs, "run", lambda self, form, launch: (replayed.add(form), captured[form]()))
    prompts = [random_tokens(size, size) for size in (12, 135, 1, 30)]
    assert_generates_as(stateful(kind), engine, [*prompts, [*prompts[1], 3]])
    assert {type(form) for form in replayed} == {DecodeGraph, PrefillGraph} and len(replayed) >= 4


def test_v4_flash_keeps_3440_values_a_token_and_glm_136_mib_a_request(tmp_path):
    v4 = ModelSizes(config_only(tmp_path, DUMMY_ONLY["v4-flash"]), "float32").of(Layout(4, 1, 4))
    assert v4.kv_per_token == 3440 * 4 and not v4.recurrent
    glm = ModelSizes(config_only(tmp_path, DUMMY_ONLY["glm-5.3-flash"]), "bfloat16").of(Layout(1, 8, 8))
    assert glm.recurrent == 136 * 2**20 < glm.state < 1.1 * glm.recurrent


@pytest.mark.parametrize(("name", "billions"), [("v4-flash", 284), ("glm-5.3-flash", 313)])
def test_the_whole_model_has_as_many_weights_as_in_transformers(tmp_path, name, billions):
    config = {
        key: value for key, value in DUMMY_ONLY[name].items() if key not in ("quantization_config", "expert_dtype")
    }
    _, weights = build(config, tmp_path, Layout())
    ours = sum(math.prod(shape) for key, shape in weights.shapes.items() if key != "lm_head.weight")
    with torch.device("meta"):
        theirs = AutoModel.from_config(AutoConfig.from_pretrained(tmp_path)).state_dict()
    assert ours == sum(tensor.numel() for tensor in theirs.values()) and round(ours / 1e9) == billions


def test_plan_counts_the_rows_that_state_leaves_room_for(tmp_path, capsys):
    folder = config_only(tmp_path, DUMMY_ONLY["glm-5.3-flash"])
    run_command(parse(["plan", str(folder), "--gpus", "8", "--json", "--batch", "512", "--context", "100"]))
    layouts = {(each["tp"], each["ep"]): each for each in json.loads(capsys.readouterr().out)["layouts"]}
    assert layouts[1, 8]["state_bytes_per_request"] > 7.9 * layouts[8, 8]["state_bytes_per_request"]
    estimates = layouts[1, 8]["estimates"]
    assert estimates["fits"] and estimates["kv_tokens_per_replica"] > 512 * 100 and not estimates["holds_workload"]


@pytest.mark.parametrize(("slots", "rows", "snapshots"), [(500, 64, 166), (40, 6, 12), (7, 0, 0)])
def test_state_takes_half_of_the_memory_at_most(stateful, monkeypatch, slots, rows, snapshots):
    def room(worker, settings):
        return memory.Room(*[slots * worker.kv_cache.states.slots.slot_bytes] * 2)

    monkeypatch.setattr(memory, "_room", room)
    if not rows:
        with pytest.raises(EngineError, match="no memory is left for a request's state"):
            InProcess(stateful("kimi-linear"), kv_tokens=None)
        return
    cache = InProcess(stateful("kimi-linear"), kv_tokens=None).worker.kv_cache
    assert (cache.states.slots.rows, cache.states.slots.snapshots) == (rows, snapshots)
    held = cache.states.words.nbytes + sum(each.nbytes for each in cache.tensors.values()) - cache.page_bytes
    assert 0 <= slots * cache.states.slots.slot_bytes - held < cache.page_bytes


def test_plan_leaves_the_pages_what_start_up_does(stateful, monkeypatch):
    """With few rows, with all rows and their snapshots, and with more memory than extra snapshots are worth."""
    folder, short = stateful("kimi-linear"), {"model_max_length": GPU_PAGE_SIZE}
    model = ModelSizes(folder, "float32", overrides=short)
    sizes = model.of(Layout())
    engine = InProcess(folder, hf_overrides=short, page_size=GPU_PAGE_SIZE)
    defaults = msgspec.structs.replace(engine.settings, max_running=GPU_MAX_RUNNING, kv_tokens=None)
    for slots, rows in (40, 6), (3074, 512), (8000, 512):
        room = slots * sizes.state
        monkeypatch.setattr(memory, "_room", lambda worker, settings, room=room: memory.Room(room, room))
        _, state = memory.divide_memory(engine.worker, defaults)
        assert (state.rows, state.snapshots) == (rows, 2 * rows)
        cluster = Cluster(room + sizes.weights + working_bytes(model, Layout()))
        planned = estimate(model, Layout(), cluster, Workload(1, 1))
        assert planned.kv_tokens == (room - state.bytes) // sizes.kv_per_token


@pytest.mark.full
def test_start_up_says_how_it_divided_the_memory_and_v4_takes_no_embeddings(stateful, caplog):
    with caplog.at_level(logging.INFO, "latentserve"), Engine(stateful("v4"), device="cpu", max_running=5) as engine:
        assert "per-request state: 5 rows and 10 snapshots of" in caplog.text
        with pytest.raises(RequestError, match="by token id"):
            engine.generate(np.zeros((3, HIDDEN), np.float32), sampled(1))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("v4", {"page_size": 64}, "--page-size must be a multiple of 128"),
        ("glm-5.3-flash", {"page_size": 2}, "--page-size must be a multiple of 4"),
        ("v4-dspark", {"draft_tokens": 5}, "more than the 4 that this model drafts"),
        ("kimi-linear", {"draft_tokens": 1}, "this model family has none"),
        ("kimi-linear", {"tp": 5}, "more than the model's 4 attention heads"),
    ],
)
def test_options_that_a_model_cannot_take_are_refused(tmp_path, kind, options, words):
    with pytest.raises(EngineError, match=words):
        InProcess(config_only(tmp_path, STATEFUL[kind]), **options)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("v4", {"compress_ratios": [0, 4]}, "fewer entries than num_hidden_layers"),
        ("v4", {"compress_ratios": [0, 2, 2, 1]}, r"compress_ratios\[1\]"),
        ("v4", {"o_groups": 4}, "o_groups must divide"),
        ("kimi-linear", {"linear_attn_config": {}}, "kda_layers"),
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, kind, changes, words):
    with pytest.raises(EngineError, match=words):
        read_config(config_only(tmp_path, STATEFUL[kind] | changes))


@pytest.mark.parametrize("name", ["mtp.1.attn.wkv.weight", "mtp.1.markov_head.markov_w2.weight"])
def test_a_missing_draft_tensor_is_named_only_when_drafts_are_asked_for(stateful, tmp_path, name):
    tensors = load_file(stateful("v4-dspark") / "model.safetensors")
    del tensors[name]
    save_file(tensors, config_only(tmp_path, STATEFUL["v4-dspark"]) / "model.safetensors")
    InProcess(tmp_path, load_format="auto")
    with pytest.raises(EngineError, match=r"lacks tensors .*mtp\.1\..*(kv_proj|markov_w2)"):
        Engine(tmp_path, device="cpu", quiet=True, draft_tokens=1)
