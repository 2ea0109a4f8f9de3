"""Models as transformers 5 holds and saves them: stacked experts, and a config with its defaults filled in."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve import EngineError
from latentserve.launch.options import Options
from latentserve.launch.preflight import resolve_settings
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import NamedTensors
from latentserve.models.loading.same_model import first_difference
from latentserve.parallel.collectives import Collectives
from latentserve.runtime.worker.assembly import assemble
from tests.distributed.scenarios import check
from tests.serving.harness import start_engine
from tests.tiny import reference_model, write_tiny

STACK = "model.layers.1.mlp.experts.gate_up_proj"


def saved(source, folder, stacked):
    reference_model(str(source)).save_pretrained(folder, save_original_format=not stacked)
    return folder


def loaded(folder, rank=0, **options):
    """One rank's weights."""
    settings = resolve_settings(str(folder), Options(device="cpu", **options), folder)
    model, checkpoint = assemble(settings, Collectives(settings.layout.of_rank(rank)), torch.device("cpu"))
    checkpoint.check(model.weights)
    checkpoint.load(model.weights, 1, lambda _: None)
    return model.weights


@pytest.mark.parametrize("kind", ["v2-lite", "v3", "moonlight", "granite", "longcat", "llama", "llama3", "dbrx"])
def test_a_saved_model_is_the_same_model_on_every_rank(kind, tiny, tmp_path):
    folder = saved(tiny(kind), tmp_path, stacked=True)
    assert first_difference(read_config(tiny(kind))[1], read_config(folder)[1]) is None
    for rank, layout in (0, {}), (1, {"tp": 2}), (3, {"tp": 2, "dp": 2}):
        published, ours = (loaded(each, rank, **layout).copies for each in (tiny(kind), folder))
        assert all(torch.equal(a.target, b.target) for a, b in zip(published, ours, strict=True))


@pytest.mark.parametrize(("key", "name"), [("rope_theta", "rope_theta"), ("factor", "rope_scaling")])
def test_a_saved_config_with_another_rope_is_another_model(key, name, tiny, tmp_path):
    path = saved(tiny("v3"), tmp_path, stacked=False) / "config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"][key] *= 2
    path.write_text(json.dumps(config))
    assert first_difference(read_config(tiny("v3"))[1], read_config(tmp_path)[1]) == name


def test_a_stack_must_hold_each_expert_once(tiny):
    weights, stack = loaded(tiny("v3")), reference_model(str(tiny("v3"))).state_dict()[STACK]
    for tensors, message in (
        ({STACK: stack[:2]}, "has 2 experts"),
        ({STACK: torch.cat([stack, stack[:1]])}, f"does not use: .*experts.{len(stack)}.gate_proj"),
        ({STACK: stack.mT}, "has shape"),
        ({STACK: stack, STACK.replace("gate_up_proj", "0.up_proj.weight"): stack[0]}, "twice"),
    ):
        with pytest.raises(EngineError, match=message):
            NamedTensors(tensors).check(weights, partial=True)


@pytest.mark.full
def test_an_engine_starts_from_stacks_and_takes_a_saved_folder_and_a_state_dict(tiny, tmp_path):
    old, new = tiny("v3"), write_tiny("v3", tmp_path / "new", seed=1)
    first = saved(old, tmp_path / "stacked", stacked=True)
    tensors = load_file(first / "model.safetensors")
    assert STACK in tensors
    for file in old.glob("*.safetensors"):  # the MTP layer, which transformers leaves out
        tensors |= {name: tensor for name, tensor in load_file(file).items() if name.startswith("model.layers.3.")}
    save_file(tensors, first / "model.safetensors")
    with start_engine(first, draft_tokens=1) as engine:
        check(engine, old)
        engine.update_weights(saved(new, tmp_path / "saved", stacked=False))
        check(engine, new)
        engine.update_weights(reference_model(str(old)).state_dict())
        check(engine, old)
