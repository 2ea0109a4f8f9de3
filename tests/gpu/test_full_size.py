"""The benchmark's three generated checkpoints in bf16. Each needs an 80 GB GPU to itself.

The bar is a multiple of the mean logprob error of the reference's own bf16 against its fp32, on the same tokens.
Set LATENTSERVE_CHECKPOINTS to a folder to keep the checkpoints (31, 39 and 42 GB) between runs.
"""

import json
import os
import random
import time
from pathlib import Path

import pytest
import torch

from latentserve import Engine, SamplingParams
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.main import run_command
from latentserve.launch.tools.bench.checkpoints import write_checkpoint
from latentserve.launch.tools.bench.shapes import CONFIGS
from tests.injection import injected

from . import probes
from .layer_by_layer import Reference

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

# name: (batch, prompt tokens, generated tokens). The last two plant the fault that they are named after.
FAULTS = {"dropped page": (16, 130, 24), "no yarn": (1, 4096, 64)}
RUNS = {
    "v2-lite": {"batch 1": (1, 1024, 256), "batch 128": (128, 200, 24), "long context": (1, 20_000, 256)} | FAULTS,
    "v3-slice-fp8": {"batch 1": (1, 1024, 256), "batch 128": (128, 60, 12), "long context": (1, 10_000, 256)} | FAULTS,
}
# Thirty random FP8 layers are chaotic: the reference's own error is ten times the slice's, and hides a fault under a
# bar of 2. So the bar is low, and the runs have enough tokens for a ratio whose noise is an estimated 3%.
RUNS["v3-tp8-rank"] = RUNS["v3-slice-fp8"] | {
    "batch 1": (1, 1024, 1024),
    "long context": (1, 10_000, 1024),
    "no yarn": (1, 4096, 1024),
}
BARS = {"v2-lite": 2, "v3-slice-fp8": 2, "v3-tp8-rank": 1.12}
ENGINES = [*((model, "auto") for model in RUNS), ("v3-slice-fp8", "fp8")]  # with their KV types


def memory_under_the_heaviest_load(engine, vocabulary, reserved):
    """The bytes that the worker holds after a full batch beside a long scored prompt."""
    rng, heavy = random.Random(1), SamplingParams(max_tokens=8, top_p=0.9, presence_penalty=1, logprobs=128)
    prompts = [rng.choices(vocabulary, k=size) for size in (*[20] * 511, 25_000)]
    engine.generate_batch(prompts, [heavy] * 511 + [SamplingParams(max_tokens=2, prompt_logprobs=4)])
    engine.flush_cache()
    return int(reserved.read_text())


def serve(folder, kv_dtype, runs, vocabulary, scratch, table):
    """For each run: token ids [batch, length], and the engine's logprobs [batch, length - 1]."""
    rng, switch, results = random.Random(0), scratch / "fault", []
    with (
        injected(probes.plant_faults, switch=switch),
        injected(probes.log_weight_bytes, path=scratch / "bytes"),
        injected(probes.log_reserved_memory, path=scratch / "reserved"),
    ):
        start, engine = time.perf_counter(), Engine(folder, device="cuda", kv_dtype=kv_dtype, quiet=True)
    with engine:
        print(f"\nready after {time.perf_counter() - start:.1f} s, with {engine.stats().kv_tokens:,} KV tokens")
        engine.flush_cache()
        at_start = int((scratch / "reserved").read_text())
        for name, (batch, prompt_tokens, new_tokens) in runs.items():
            switch.write_text(name)
            prompts = [rng.choices(vocabulary, k=prompt_tokens) for _ in range(batch)]
            params = SamplingParams(max_tokens=new_tokens, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
            outputs = engine.generate_batch(prompts, params)
            ids = [prompt + out.token_ids for prompt, out in zip(prompts, outputs, strict=True)]
            results.append((torch.tensor(ids), torch.tensor([out.prompt_logprobs + out.logprobs for out in outputs])))
        table["growth"] = memory_under_the_heaviest_load(engine, vocabulary, scratch / "reserved") - at_start
    return zip(*results, strict=True)


@torch.no_grad()
def by_transformers(folder, batches):
    """The logprobs of each batch: in bf16, and in fp32."""
    from transformers import AutoModelForCausalLM

    def logprobs(ids):
        rows = []
        for part in ids.cuda().split(64):
            states = model.model(part[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
            for state, target in zip(states.split(1024), part[:, 1:].flatten().split(1024), strict=True):
                rows.append(model.lm_head(state).float().log_softmax(-1).gather(1, target[:, None]))
        return torch.cat(rows).view(len(ids), -1).cpu()

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cuda", attn_implementation="sdpa", experts_implementation="eager"
    )
    in_bf16 = list(map(logprobs, batches))
    for layer in model.model.layers:  # one at a time, so that both copies never stand together
        layer.float()
        torch.cuda.empty_cache()
    model.float()
    return in_bf16, list(map(logprobs, batches))


def layer_by_layer(folder, batches):
    return [Reference(folder, dtype).logprobs(batches) for dtype in (torch.bfloat16, torch.float32)]


@pytest.fixture(scope="module", params=ENGINES, ids="-kv-".join)
def measured(request, tmp_path_factory):
    """(run, phase): the mean error of the engine over that of the reference's bf16; and the weights' size."""
    (model, kv_dtype), scratch = request.param, tmp_path_factory.mktemp("full-size")
    folder = Path(os.environ.get("LATENTSERVE_CHECKPOINTS", scratch)) / model
    write_checkpoint(CONFIGS[model], folder)
    table = {"folder": folder, "stored bytes": sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))}
    table["bar"] = BARS[model]
    vocabulary = range(10, min(100_000, CONFIGS[model]["vocab_size"]))
    batches, served = serve(folder, kv_dtype, RUNS[model], vocabulary, scratch, table)
    references = (by_transformers if model == "v2-lite" else layer_by_layer)(folder, batches)
    table["weight bytes"] = int((scratch / "bytes").read_text())
    print(f"{model}: {table['weight bytes'] / 1e9:.2f} GB on the GPU before the cache")
    print(f"{table['growth'] / 1e9:.2f} GB more were taken while serving")
    for (name, (_, prompt, _)), ours, in_bf16, exact in zip(RUNS[model].items(), served, *references, strict=True):
        for phase, part in (("prefill", slice(prompt - 1)), ("decode", slice(prompt, None))):
            mine, theirs = ((x - exact)[:, part].abs().mean().item() for x in (ours, in_bf16))
            table[name, phase] = mine / theirs
            print(f"{name:<14}{phase:<9}engine {mine:.4f}  reference in bf16 {theirs:.4f}  ratio {mine / theirs:.2f}")
    torch.cuda.empty_cache()
    for shard in scratch.glob("*/*.safetensors"):
        shard.unlink()
    return table


@pytest.mark.parametrize("run", ["batch 1", "batch 128", "long context"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_error_is_near_the_reference_s_own(measured, run, phase):
    assert measured[run, phase] <= measured["bar"]


@pytest.mark.parametrize(("run", "phase"), [("dropped page", "decode"), ("no yarn", "prefill"), ("no yarn", "decode")])
def test_a_planted_fault_fails_the_bar(measured, run, phase):
    assert measured[run, phase] > measured["bar"]


def test_weights_are_not_held_twice_or_widened(measured):
    assert measured["weight bytes"] < 1.05 * measured["stored bytes"]


def test_plan_knows_the_bytes(measured, capsys):
    capsys.readouterr()
    run_command(parse(["plan", str(measured["folder"]), "--gpus", "1", "--json"]))
    planned = json.loads(capsys.readouterr().out)["best"]["weight_bytes"]
    print(f"planned: {planned / 1e9:.2f} GB")
    assert planned == pytest.approx(measured["weight bytes"], rel=0.03)


def test_start_up_met_the_peak_of_memory(measured):
    """The default --memory-fraction leaves 8% free, for the allocator's fragments. They may take half."""
    assert measured["growth"] < 0.04 * torch.cuda.get_device_properties().total_memory
