"""Whole engines with the collectives over peer memory, in CUDA graphs, as processes that share the GPU."""

import json
import logging
import signal
import subprocess
import sys

import pytest

from latentserve import Engine
from tests.distributed import scenarios
from tests.formats.harness import assert_spells_numbers, write_demo
from tests.injection import injected
from tests.serving.harness import ENDLESS, PROMPT, pid_of, replace, stream_through_signal
from tests.structured.scenario import check_logprobs_through_a_kill, run_crowd

from . import probes

pytestmark = pytest.mark.gpu

LAYOUTS = [{"tp": 2}, {"dp": 2}, {"tp": 2, "dp": 2}]
SIZES = {"max_running": 4, "max_step_tokens": 64, "kv_tokens": 2048, "page_size": 16}
RESTARTING = {"collectives": "peer", "deterministic": True, "max_restarts": 1, "max_running": 2, "max_step_tokens": 16}
SEEDED = replace(ENDLESS, max_tokens=16, temperature=2.0, seed=1, logprobs=0)


def start(folder, logs, collectives="peer", **options):
    with injected(probes.watch_serving, folder=logs, forbid_syncs=False):
        return Engine(folder, device="cuda", share_gpu=True, collectives=collectives, **SIZES | options)


@pytest.fixture(autouse=True)
def with_the_choice(caplog):
    caplog.set_level(logging.INFO, "latentserve")


@pytest.mark.parametrize(
    "layout",
    [*LAYOUTS, {"dp": 2, "moe_dispatch": "all-to-all"}, *(layout | {"deterministic": True} for layout in LAYOUTS)],
    ids=lambda layout: "-".join(map(str, [*layout, *layout.values()])),
)
def test_logprobs_match_transformers_with_drafts_and_after_sleep(layout, tiny, tmp_path, caplog):
    world = layout.get("tp", 1) * layout.get("dp", 1)
    with start(tiny("v3"), tmp_path, dtype="float32", draft_tokens=1, max_model_len=96, **layout) as engine:
        scenarios.check_ragged_steps(engine, tiny("v3"))
        engine.sleep()
        engine.wake()
        scenarios.check(engine, tiny("v3"), count=1, tokens=2)
    assert "over peer memory" in caplog.text and "NCCL, since" not in caplog.text
    for rank in range(world):
        assert set(probes.events(tmp_path, rank)) == {"replay"}


def test_auto_mixes_both_kinds_by_size_with_fp8_tokens_and_grammars(tmp_path, caplog):
    written = write_demo(tmp_path / "model", "fp8-at-load")
    with injected(probes.peers_win_up_to, tokens=4):
        engine = start(written.folder, tmp_path, "auto", dp=2, moe_dispatch="all-to-all", **written.options)
    with engine:
        assert_spells_numbers(engine, 8)
        run_crowd(engine, 3)
    assert "dispatch + combine up to 4 tokens" in caplog.text


@pytest.mark.parametrize(
    ("layout", "number", "cause"),
    [({"dp": 2}, signal.SIGSTOP, "worker 1 did not come to a collective"), ({"tp": 3}, signal.SIGKILL, "SIGKILL")],
    ids=["stopped", "killed"],
)
def test_a_lost_rank_is_named_and_replaced_and_no_bit_changes(layout, number, cause, caplog):
    """It is stopped while idle. In mid-stream it may have launched all steps in flight, and then no kernel waits."""
    with (
        injected(probes.give_up_after, seconds=1.5),
        Engine("demo", device="cuda", share_gpu=True, **layout, **SIZES | RESTARTING) as engine,
    ):
        expected = engine.generate_batch(["987654", PROMPT], SEEDED)[1]
        after = 0 if number == signal.SIGSTOP else 1
        deltas = stream_through_signal(engine, SEEDED, pid_of(engine, rank=1), number, after)
        assert engine.stats().restarts == 1
    assert cause in caplog.text
    assert [logprob for delta in deltas for logprob in delta.logprobs] == expected.logprobs


@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
def test_a_deterministic_engine_s_grammars_and_bits_outlive_a_killed_worker(layout):
    with Engine("demo", device="cuda", share_gpu=True, **layout, **SIZES | RESTARTING) as engine:
        expected = engine.generate(PROMPT, SEEDED)
        deltas = stream_through_signal(engine, SEEDED, pid_of(engine, rank=1), signal.SIGKILL)
        run_crowd(engine, 3)
        assert engine.stats().restarts == 1
    assert [logprob for delta in deltas for logprob in delta.logprobs] == expected.logprobs


@pytest.mark.parametrize("layout", [{"tp": 2, "ep": 2, "moe_dispatch": "all-to-all"}, *LAYOUTS[1:]], ids="-".join)
def test_grammars_with_drafts_and_overlap_match_transformers_through_a_kill(layout):
    options = SIZES | RESTARTING | {"deterministic": False, "two_batch_overlap": True, "overlap_min_tokens": 4}
    with Engine("demo", device="cuda", share_gpu=True, dtype="float32", draft_tokens=1, **layout, **options) as engine:
        check_logprobs_through_a_kill(engine)


def bench(tmp_path, *flags):
    command = [sys.executable, "-m", "latentserve", "bench", "collectives", "--json", tmp_path / "out.json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((tmp_path / "out.json").read_text())


def test_bench_checks_and_times_both_kinds(tmp_path):
    printed, report = bench(tmp_path, "--tp", "2", "--share-gpu", "--max-tokens", "1")
    assert printed.count("the peer kernel equals NCCL") == 4 and report["nccl"]
    assert float(report["driver"].split(".")[0]) > 500 and "GPU0" in report["topology"]
    assert len(report["results"]) == 8 and min(report["results"].values()) > 0


def test_bench_times_ranks_that_are_streams(tmp_path):
    results = bench(tmp_path, "--tp", "8", "--streams")[1]["results"]
    assert results["all_reduce_1_streams"] > 0 and results["all_reduce_1_kernels"] == 1
