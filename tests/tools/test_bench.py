"""`bench` and `bench host`: what they run and what they report. Their speed is not tested."""

import json
import os
import re
import statistics
from types import SimpleNamespace

import msgspec
import pytest

from latentserve.launch.options import Options
from latentserve.launch.preflight import resolve_settings
from latentserve.launch.tools.bench.host import TARGETS
from latentserve.launch.tools.bench.stand_ins import PREFIX_TOKENS, BusyScheduler
from latentserve.launch.tools.bench.workloads import ROWS, Timer, default_rows
from latentserve.parallel.layout import Layout

from .harness import error_of, latentserve


class RecordingClient:
    def __init__(self):
        self.batches, self.prompts = [], []

    def stats(self):
        return SimpleNamespace(vocab_size=1000)

    def generate_batch(self, prompts, params):
        self.batches.append((len(prompts), len(prompts[0]), params[0].max_tokens))
        self.prompts += map(tuple, prompts)
        return [SimpleNamespace(token_ids=[0] * each.max_tokens) for each in params]


def test_a_row_warms_up_apart_from_its_runs_and_repeats_no_prompt():
    client, row = RecordingClient(), ROWS["decode_b16_ms"]
    timer = Timer(client)
    row.warm_up(timer)
    row.measure(timer)
    row.measure(timer)
    assert client.batches == [(16, 1024, 8)] + ([(16, 1024, 257)] * 3 + [(16, 1024, 1)] * 3) * 2
    assert len(set(client.prompts)) == len(client.prompts)


def test_only_the_v3_slice_leaves_a_row_out():
    assert default_rows("v2-lite") == list(ROWS)
    assert set(ROWS) - set(default_rows("v3-slice-fp8")) == {"decode_b128_ms"}


def test_bench_prints_medians_and_writes_every_run(tmp_path):
    rows, path = ["first_token_1k_ms", "prefill_4k_tok_s"], tmp_path / "out.json"
    result = latentserve("bench", "demo", "--device", "cpu", "--json", path, "--runs", 3, "--rows", *rows)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^first_token_1k_ms +\d.*\nprefill_4k_tok_s .*skipped", result.stdout, re.MULTILINE)
    report = json.loads(path.read_text())
    values = report["runs"]["first_token_1k_ms"]
    assert len(set(values)) == 3 and report["results"]["first_token_1k_ms"] == statistics.median(values) > 0
    assert "prefill_4k_tok_s" not in report["results"]


def test_the_measured_scheduler_has_the_load_that_its_row_names(tmp_path):
    settings = resolve_settings(
        "demo", Options(device="cpu", max_running=16, max_step_tokens=8192, page_size=64), tmp_path
    )
    busy = BusyScheduler(msgspec.structs.replace(settings, layout=Layout(dp=2)), waiting=50)
    before = sum(load.generated_tokens for load in busy.scheduler.load())
    assert busy.step_ms(400) > 0
    loads = busy.scheduler.load()
    assert sum(load.running + load.waiting for load in loads) == 2 * 16 + 50
    assert 0.98 < (sum(load.generated_tokens for load in loads) - before) / (400 * 2 * 16) <= 1
    assert not any(load.preemptions for load in loads)
    [load] = BusyScheduler(settings, prefixes=100).scheduler.load()
    assert load.kv_tokens_cached > 0.9 * 100 * PREFIX_TOKENS


@pytest.mark.parametrize(
    "rows",
    [["step_1_ms", "stream_tok_cpu_s", "stream_tok_s"], pytest.param(list(TARGETS), marks=pytest.mark.full)],
    ids=["some", "all"],
)
def test_host_rows_stand_beside_their_targets(tmp_path, rows):
    result = latentserve("bench", "host", "--runs", 1, "--json", tmp_path / "out.json", "--rows", *rows)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads((tmp_path / "out.json").read_text())
    for name, line in zip(rows, result.stdout.splitlines(), strict=True):
        value, target = report["results"][name], report["targets"][name]
        met = value >= target if "tok" in name else value < target
        assert re.fullmatch(rf"{name} +[\d,.]+ .* {'met' if met else 'MISSED'}: \w+ {target:,g}", line)
        assert len(line) <= 80 and (value > 0 or name == "idle_cpu_percent")


@pytest.mark.full
def test_bench_kernels_needs_a_gpu():
    assert "needs a GPU" in error_of(latentserve("bench", "kernels", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.full
@pytest.mark.parametrize("benchmark", ["demo", "host"])
def test_an_unknown_row_is_refused(benchmark):
    assert "the rows are" in error_of(latentserve("bench", benchmark, "--rows", "nothing"))
