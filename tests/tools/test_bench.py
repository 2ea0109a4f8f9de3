"""`bench` and `bench host`: what they run and what they report. Their speed is not tested."""

import json
import os
import re
import statistics
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch

from latentserve import Engine, EngineError
from latentserve.launch.cli.arguments import parse
from latentserve.launch.options import OneRankOptions, Options
from latentserve.launch.planning.fit import check_fit
from latentserve.launch.preflight import resolve_settings
from latentserve.launch.tools.bench import workloads
from latentserve.launch.tools.bench.engine import _find_or_generate, describe_one_rank
from latentserve.launch.tools.bench.host import TARGETS
from latentserve.launch.tools.bench.report import Report
from latentserve.launch.tools.bench.shapes import DUMMY_ONLY
from latentserve.launch.tools.bench.stand_ins import PREFIX_TOKENS, BusyScheduler
from latentserve.launch.tools.bench.workloads import ROWS, Timer, default_rows
from latentserve.models.families.registry import read_config
from latentserve.models.loading import files
from latentserve.parallel.layout import Layout
from tests.tiny import CONFIGS as TINY
from tests.tiny import write_tiny

from .harness import error_of, latentserve, run_here


class RecordingClient:
    """On its clock, a batch takes 1 ms for each token of its longest answer, and 1 us for each prompt token."""

    def __init__(self):
        self.batches, self.prompts, self.clock = [], [], 0.0

    def generate_batch(self, prompts, params):
        self.batches.append((len(prompts), len(prompts[0]), params[0].max_tokens))
        self.prompts += map(tuple, prompts)
        self.outputs = [each.max_tokens for each in params]
        self.clock += 1e-3 * max(self.outputs) + 1e-6 * sum(map(len, prompts))
        return [SimpleNamespace(token_ids=[0] * each.max_tokens) for each in params]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    options = Options(device="cpu", page_size=64, max_running=128)
    found = resolve_settings("demo", options, tmp_path_factory.mktemp("private"))
    return lambda **changes: msgspec.structs.replace(found, **{"vocab_size": 1024} | changes)


@pytest.fixture
def client(monkeypatch):
    client = RecordingClient()
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: client.clock))
    return client


def test_a_row_warms_up_apart_from_its_runs_and_repeats_no_prompt(client, settings):
    timer, row = Timer(client, settings()), ROWS["decode_b16_ms"]
    row.warm_up(timer)
    assert [row.measure(timer), row.measure(timer)] == pytest.approx([1, 1])
    assert client.batches == [(16, 1024, 8)] + ([(16, 1024, 257)] * 3 + [(16, 1024, 1)] * 3) * 2
    assert len(set(client.prompts)) == len(client.prompts)


@pytest.mark.parametrize(
    ("name", "batch", "prompt"),
    [("decode_b4_ctx3k_ms", 4, 3000), ("decode_b48_ctx3k_ms", 48, 3000), ("decode_b1_ctx32k_ms", 1, 32000)],
)
def test_a_cached_decode_row_sends_the_same_prompts_throughout(client, settings, name, batch, prompt):
    assert ROWS[name].measure(Timer(client, settings())) == pytest.approx(1)
    assert client.batches == [(batch, prompt, 8)] + [(batch, prompt, 137), (batch, prompt, 9)] * 3
    assert client.prompts == client.prompts[:batch] * 7 and len(set(client.prompts)) == batch


def test_each_turn_is_new_and_follows_the_same_history(client, settings):
    assert ROWS["turn_32k_plus_300_ms"].measure(Timer(client, settings())) == pytest.approx(33.3)
    assert client.batches == [(1, 32000, 1)] + [(1, 32300, 1)] * 5
    assert len({prompt[:32000] for prompt in client.prompts}) == 1 and len(set(client.prompts)) == 6


@pytest.mark.parametrize("name", ROWS)
def test_a_row_asks_for_no_more_context_than_it_states(client, settings, name):
    ROWS[name].measure(Timer(client, settings(layout=Layout(dp=8), one_rank=True)))
    assert max(prompt + output for _, prompt, output in client.batches) <= ROWS[name].context


def test_a_cached_row_needs_the_cache_and_room_on_each_replica(settings):
    row, room = ROWS["decode_b48_ctx3k_ms"], 48 * 51 * 64
    assert row.obstacle(settings(), 4096, room) is None
    assert "156,672 KV tokens" in row.obstacle(settings(), 4096, room - 64)
    assert row.obstacle(settings(layout=Layout(dp=8)), 4096, room // 8) is None
    assert "context of 3137" in row.obstacle(settings(), 3136, room)
    skipped = {name for name in ROWS if ROWS[name].obstacle(settings(prefix_cache=False), 140_000, 10**6)}
    at_batch_1 = {f"decode_b1_ctx{size}k_ms" for size in (2, 32, 128)}
    assert skipped == {"decode_b4_ctx3k_ms", "decode_b48_ctx3k_ms", "turn_32k_plus_300_ms", *at_batch_1}


def test_a_decode_row_is_not_measured_in_waves(settings):
    row, room = ROWS["decode_b16_ctx16k_ms"], 16 * 262 * 64
    assert row.obstacle(settings(), 20_000, room) is None
    assert "268,288 KV tokens" in row.obstacle(settings(), 20_000, room - 64)
    assert "--max-running 16" in row.obstacle(settings(max_running=15), 20_000, room)
    assert row.obstacle(settings(max_running=2, layout=Layout(dp=8)), 20_000, room // 8) is None


def test_the_v3_slice_has_six_rows_and_other_shapes_all():
    assert default_rows("v2-lite") == default_rows("v3-tp8-rank") == default_rows("v3-fp8") == list(ROWS)
    assert set(list(ROWS)[:7]) ^ set(default_rows("v3-slice-fp8")) == {"decode_b128_ms"}


def test_one_rank_runs_its_share_and_counts_all_replicas(client, settings):
    timer = Timer(client, settings(layout=Layout(dp=3), one_rank=True))
    assert ROWS["prefill_4k_tok_s"].measure(timer) == pytest.approx(3 * 6 * 4096 / (1e-3 + 6 * 4096e-6))
    ROWS["decode_b4_ctx3k_ms"].measure(timer)
    ROWS["first_token_100_ms"].measure(timer)
    assert [requests for requests, _, _ in client.batches] == [6] * 3 + [2] * 7 + [1] * 7
    before = client.clock
    rate = ROWS["mixed_512_out_tok_s"].measure(timer)
    assert len(client.outputs) == 171 and rate == pytest.approx(3 * sum(client.outputs) / (client.clock - before))


@pytest.mark.parametrize(("one_rank", "requests", "ids"), [(True, 8, range(10, 256)), (False, 16, range(10, 1024))])
def test_only_one_rank_keeps_to_its_shard_of_the_vocabulary(client, settings, one_rank, requests, ids):
    ROWS["prefill_4k_tok_s"].measure(Timer(client, settings(layout=Layout(4, 2), one_rank=one_rank)))
    assert client.batches[0][0] == requests and set().union(*client.prompts) == set(ids)


def test_one_rank_of_v3_needs_one_gpu_that_holds_its_shard(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(DUMMY_ONLY["v3-fp8"]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=90 * 2**30))
    with pytest.raises(EngineError, match="needs 8 GPUs"):
        resolve_settings(str(tmp_path), Options(tp=8), tmp_path)
    tp, dp = (resolve_settings(str(tmp_path), OneRankOptions(**{name: 8}), tmp_path) for name in ("tp", "dp"))
    assert (tp.workers, dp.workers, dp.replicas, dp.layout) == (1, 1, 1, Layout(1, 8, 8))
    check_fit(tp)
    with pytest.raises(EngineError, match=r"need 9\d\.\d GiB.* These would fit: --tp 16"):
        check_fit(dp)


def test_one_rank_is_no_option_of_an_engine():
    with pytest.raises(EngineError, match="unknown field `one_rank`"):
        Engine("demo", one_rank=True)


@pytest.mark.parametrize(
    ("words", "load_format", "layers"),
    [(["v3-fp8"], "auto", 61), (["v3-tp8-rank"], "dummy", 30), (["v2-lite", "--one-rank"], "auto", 27)],
)
def test_a_shape_on_dummy_weights_is_only_a_temporary_config(words, load_format, layers):
    options = Options(load_format=load_format, draft_tokens=1)
    with ExitStack() as cleanup:
        folder, has_weights = _find_or_generate(parse(["bench", *words]), options, True, cleanup)
        _, config = read_config(Path(folder))
        assert not has_weights and os.listdir(folder) == ["config.json"]
        assert (config.num_hidden_layers, config.num_nextn_predict_layers) == (layers, 1)
    assert not os.path.exists(folder)


def test_one_rank_loads_the_weights_that_are_here_and_downloads_none(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(files, "_download", lambda _, patterns, *__: asked.extend(patterns) or tmp_path)
    args = parse(["bench", "owner/name", "--one-rank"])
    write_tiny("llama3", tmp_path)
    assert _find_or_generate(args, Options(), False, ExitStack()) == (str(tmp_path), True)
    next(tmp_path.glob("*.safetensors")).unlink()
    assert _find_or_generate(args, Options(), False, ExitStack()) == (str(tmp_path), False)
    assert set(asked) == set(files.SMALL_FILES)


def test_a_bad_config_file_is_refused_by_its_own_name(tmp_path):
    (tmp_path / "mine.json").write_text("{")
    with pytest.raises(EngineError, match=f"^{tmp_path}/mine.json cannot be read as JSON"):
        run_here("bench", tmp_path / "mine.json", "--one-rank", "--json", tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


def test_the_report_of_one_rank_says_what_it_leaves_out(settings, tmp_path, capsys):
    lone = settings(layout=Layout(1, 8, 8), one_rank=True)
    steps = [{"step": "decode, 16 rows a replica", "collectives": 124, "bytes": 28442624}]
    lone.collectives_file.write_text(json.dumps(steps))
    describe_one_rank(report := Report(tmp_path / "out.json"), lone, 123_456)
    report.record("ready_s", [1.0], "")
    printed = capsys.readouterr().out
    assert "One rank without its collectives: rank 0 of --tp 1 --dp 8 --ep 8, with 123,456 KV tokens" in printed
    assert re.search(r"^  decode, 16 rows a replica +124 +28\.44$", printed, re.MULTILINE)
    facts = json.loads((tmp_path / "out.json").read_text())["one_rank"]
    assert (facts["left_out"], facts["kv_tokens"], facts["dp"]) == (steps, 123_456, 8)


ONE_RANK_LAYOUTS = {
    "tp2": ["--tp", 2],
    "dp2": ["--dp", 2],
    "tp2-dp2": ["--tp", 2, "--dp", 2],
    "all-to-all": ["--dp", 2, "--moe-dispatch", "all-to-all"],
    "dp2-draft": ["--dp", 2, "--draft-tokens", 1],
}


@pytest.mark.parametrize(
    ("model", "layout", "row"),
    [("config", "tp2-dp2", "first_token_100_ms")]
    + [
        pytest.param(model, layout, "decode_b1_ms", marks=pytest.mark.full)
        for model in ("demo", "config")
        for layout in ONE_RANK_LAYOUTS
    ],
)
def test_one_rank_end_to_end(tmp_path, model, layout, row):
    if model == "config":
        config = TINY["v3"] | {"max_position_embeddings": 2048, "num_nextn_predict_layers": 1}
        (tmp_path / "config.json").write_text(json.dumps(config))
    path = tmp_path / "out.json"
    flags = [*ONE_RANK_LAYOUTS[layout], "--one-rank", "--device", "cpu", "--kv-tokens", 4096]
    result = latentserve("bench", "demo" if model == "demo" else tmp_path, *flags, "--json", path, "--rows", row)
    assert result.returncode == 0, result.stderr
    assert ": 1 worker\n" in result.stderr and "One rank without its collectives" in result.stdout
    assert ("dummy weights" in result.stdout) == (model == "config")
    report = json.loads(path.read_text())
    assert list(report["results"]) == ["ready_s", row] and report["one_rank"]["kv_tokens"] == 4096
    left_out = report["one_rank"]["left_out"]
    assert left_out and all(
        step["collectives"] and step["bytes"] and step["step"] in result.stdout for step in left_out
    )
    if layout == "tp2":  # from 16 rows on, the samples' all-to-all and gather replace the logits' gather
        assert left_out[1]["collectives"] == left_out[0]["collectives"] + 1


@pytest.mark.full
def test_bench_prints_medians_and_writes_every_run(tmp_path):
    rows, path = ["first_token_1k_ms", "prefill_4k_tok_s"], tmp_path / "out.json"
    result = latentserve("bench", "demo", "--device", "cpu", "--json", path, "--runs", 3, "--rows", *rows)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^first_token_1k_ms +\d.*\nprefill_4k_tok_s .*skipped", result.stdout, re.MULTILINE)
    report = json.loads(path.read_text())
    values = report["runs"]["first_token_1k_ms"]
    assert len(set(values)) == 3 and report["results"]["first_token_1k_ms"] == statistics.median(values) > 0
    assert "prefill_4k_tok_s" not in report["results"] and "context" in report["skipped"]["prefill_4k_tok_s"]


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
        met = value >= target if TARGETS[name].higher_is_better else value < target
        assert re.fullmatch(rf"{name} +[\d,.]+ .* {'met' if met else 'MISSED'}: \w+ {target:,g}", line)
        assert len(line) <= 80 and (value > 0 or name in ("idle_cpu_percent", "dp_eager_percent", "mask_stall_percent"))


@pytest.mark.full
def test_bench_kernels_needs_a_gpu():
    assert "needs a GPU" in error_of(latentserve("bench", "kernels", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.full
@pytest.mark.parametrize("benchmark", ["demo", "host"])
def test_an_unknown_row_is_refused(benchmark):
    assert "the rows are" in error_of(latentserve("bench", benchmark, "--rows", "nothing"))
