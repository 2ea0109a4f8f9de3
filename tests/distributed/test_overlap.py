"""Two-batch overlap on gloo. The rig holds each answer against transformers, and the ranks' collectives against each
other's."""

import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from latentserve import Engine, EngineError
from latentserve.launch import supervisor
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.flags import engine_options
from latentserve.parallel.overlap import join_tokens, live_in, overlap, split_tokens
from tests.formats.harness import assert_matches, assert_spells_numbers, sample, write_wide
from tests.injection import injected
from tests.models.harness import DEADLINE, case, random_tokens, sampled, start_rig
from tests.models.in_process import InProcess, config_only
from tests.rl import replay
from tests.rl.probes import capture_nothing
from tests.serving.harness import replace, start_engine
from tests.structured.scenario import run_crowd
from tests.tiny import CONFIGS

from . import scenarios, test_peer

OVERLAP = {"two_batch_overlap": True, "overlap_min_tokens": 4}
GRAPHS = {"graph_rows": [2, 6], "graph_tokens": [15, 48]}
LAYOUTS = {
    "dp": {"dp": 2, "ep": 2},
    "tp-dp": {"tp": 2, "dp": 2, "ep": 4},
    "all-to-all": {"dp": 2, "ep": 2, "moe_dispatch": "all-to-all"},
    "tp all-to-all": {"tp": 2, "ep": 2, "moe_dispatch": "all-to-all", "redundant_experts": 2},
}


def with_settings(**changes):
    resolve = supervisor.resolve_settings
    return mock.patch.object(supervisor, "resolve_settings", lambda *args: replace(resolve(*args), **changes))


def insist_on_overlap(folder):
    """Half 1 may travel there only while half 0 computes, and half 0 back only while half 1 does. Else a step fails."""
    from latentserve.models.layers import moe, residual
    from latentserve.runtime.worker import packed_mlps

    def insisting(parts, device, *, send, compute, send_back):
        if len(parts) == 1:
            return overlap(parts, device, send=send, compute=compute, send_back=send_back)
        computes, has_travelled = ([threading.Event(), threading.Event()] for _ in range(2))

        def during(other, travel):
            def stage(part, *args):
                assert part == other or computes[other].wait(DEADLINE)
                result = travel(part, *args)
                if part != other:
                    has_travelled[other].set()
                return result

            return stage

        def slow_compute(part, sent):
            computes[part].set()
            result = compute(part, sent)
            assert has_travelled[part].wait(DEADLINE)
            with Path(folder, f"overlaps{os.environ['RANK']}").open("a") as file:
                file.write(str(part))
            return result

        return overlap(parts, device, send=during(0, send), compute=slow_compute, send_back=during(1, send_back))

    moe.overlap = residual.overlap = packed_mlps.overlap = insisting
    capture_nothing()


@pytest.mark.full
@pytest.mark.parametrize(
    "setup",
    [
        case("v3", "dp", 0, "eager"),
        case("v3", "tp-dp", 2, "graphs"),
        case("v3", "all-to-all", 1, "eager"),
        case("v3", "dp", 1, "deterministic"),
        case("longcat", "dp", 0, "graphs"),
        case("longcat", "tp all-to-all", 0, "graphs"),
        case("command-r", "dp", 0, "eager"),
    ],
)
def test_the_halves_interleave_and_match_transformers(tiny, tmp_path, setup):
    kind, layout, drafts, form = setup
    changes = {"eager": {}, "graphs": GRAPHS, "deterministic": GRAPHS | {"deterministic": True}}[form]
    options = OVERLAP | LAYOUTS[layout] | {"max_running": 6, "max_step_tokens": 64, "draft_tokens": drafts}
    probe = injected(insist_on_overlap, folder=tmp_path)
    with with_settings(**changes), start_rig(tiny(kind), tmp_path, also=probe, **options) as rig:

        def overlaps(*requests):
            before = (tmp_path / "overlaps0").read_text()
            rig.run(*requests)
            rig.steps()
            return (tmp_path / "overlaps0").read_text().removeprefix(before)

        layers = CONFIGS["v3"]["num_hidden_layers"]
        lone_prompt = overlaps((random_tokens(11, 0), sampled(1, prompt_logprobs=1)))  # the other replica idles
        assert lone_prompt and lone_prompt == "01" * (len(lone_prompt) // 2)
        if (kind, drafts) == ("v3", 0):
            assert lone_prompt == "01" * layers and not overlaps(([1, 2, 3], sampled(3)))
        crowd = [(random_tokens(size, size), sampled(6, seed=size)) for size in (90, 1, 7, 2, 33, 3, 1, 5, 4, 2, 6)]
        assert len(overlaps(*crowd)) > len(lone_prompt)
        assert any(not step.chunks and max(step.live) >= 4 for step in rig.steps()[0]), "no large decode step"


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp-dp", "tp all-to-all"])
def test_routing_replay_and_sleep(tiny, layout):
    options = OVERLAP | LAYOUTS[layout] | replay.SIZES
    with with_settings(**GRAPHS), injected(capture_nothing):
        engine = start_engine(tiny("v3"), return_routed_experts=True, draft_tokens=1, **options)
    with engine:
        replay.check_rollouts(engine, tiny("v3"))
        engine.sleep()
        engine.wake()
        scenarios.check(engine, tiny("v3"))


@pytest.mark.full
def test_grammars_with_drafts():
    with start_engine(dp=2, draft_tokens=2, **OVERLAP) as engine:
        assert_spells_numbers(engine, 4)
        run_crowd(engine, 9)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["dp", "all-to-all"])
def test_8_bit_tokens(tmp_path, layout):
    written = write_wide(tmp_path, "fp8-block")
    with start_engine(written.folder, **OVERLAP, **LAYOUTS[layout], **written.options) as engine:
        assert_matches(sample(engine), written, 1, 2, 2)


def leave_one_lane():
    from latentserve.parallel import peer

    peer.OVERLAP_LANES = 1


@pytest.mark.full
@pytest.mark.parametrize("layout", ["dp", "all-to-all"])
def test_the_peer_kernels_take_turns_with_fewer_lanes(tiny, tmp_path, layout):
    options = OVERLAP | LAYOUTS[layout] | {"overlap_min_tokens": 2, "draft_tokens": 1}
    with injected(leave_one_lane), test_peer.start(tiny("v3"), tmp_path, {}, **options) as engine:
        assert test_peer.check(engine, tiny("v3"), tmp_path) == {True}


@pytest.mark.parametrize("live", range(7))
def test_a_half_s_live_tokens_come_first(live):
    is_live = (torch.arange(6) < live)[:, None]
    halves = split_tokens(is_live, 2)
    assert [half.flatten().tolist() for half in halves] == [
        [at < live_in(h, 2, live) for at in range(3)] for h in (0, 1)
    ]
    assert join_tokens(halves.unbind()).equal(is_live)


def test_every_large_step_is_padded_so_that_it_splits(tmp_path):
    options = {"tp": 3, "dp": 2, "two_batch_overlap": True, "overlap_min_tokens": 131}
    settings = InProcess(config_only(tmp_path, CONFIGS["v3"]), **options).settings
    assert {settings.micro_batches(settings.padded(tokens)) for tokens in range(131, 513)} == {2}
    assert {settings.micro_batches(settings.padded(tokens)) for tokens in range(1, 128)} == {1}


def test_a_rank_s_large_share_of_the_tokens_suits_cublas(tmp_path):
    """Any other count would take a kernel that warm-up has not compiled."""
    settings = InProcess(config_only(tmp_path, CONFIGS["v3"]), tp=2, dense_tp=1).settings
    sizes = {settings.padded(tokens) for tokens in range(1, 600)}
    assert {size // 2 % 4 for size in sizes if size // 2 > 128} == {size % 4 for size in sizes if size > 128} == {0}
    assert all(settings.padded(size) == size for size in sizes)


@pytest.mark.parametrize("flag", ["--two-batch-overlap", "--enable-two-batch-overlap", "--enable-dbo"])
def test_sglang_s_and_vllm_s_spellings(flag):
    assert engine_options(parse(["serve", "demo", flag]))["two_batch_overlap"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("v3", {"tp": 2, **OVERLAP}, "needs --dp 2 or more, or --moe-dispatch all-to-all"),
        ("v3", {"dp": 2, "overlap_min_tokens": 4}, "needs --two-batch-overlap"),
        ("v3", {"dp": 2, "max_step_tokens": 7, **OVERLAP}, "4 is more than half of --max-step-tokens 7"),
        ("llama3", {"dp": 2, "dense_tp": 1, **OVERLAP}, "no token travels"),
    ],
)
def test_what_cannot_overlap_is_refused(tmp_path, kind, options, message):
    with pytest.raises(EngineError, match=message):
        Engine(config_only(tmp_path, CONFIGS[kind]), device="cpu", load_format="dummy", **options)
