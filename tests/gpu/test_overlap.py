"""Two-batch overlap and the FP8 gather in CUDA graphs, as processes that share the GPU."""

import pytest

from latentserve import Engine, SamplingParams
from tests.distributed import scenarios
from tests.formats.harness import assert_spells_numbers, write_demo
from tests.injection import injected
from tests.models.harness import random_tokens, sampled
from tests.rl.replay import assert_routed_as_reference
from tests.structured.scenario import run_crowd

from . import probes

pytestmark = pytest.mark.gpu

SIZES = {"max_running": 2, "max_step_tokens": 32, "max_model_len": 160, "kv_tokens": 1024, "page_size": 16}
OVERLAP = {"two_batch_overlap": True, "overlap_min_tokens": 4}  # two rows with a draft are split, and one is not
ALL_TO_ALL = {"moe_dispatch": "all-to-all"}


def start(folder, logs, **options):
    with injected(probes.watch_serving, folder=logs, forbid_syncs=False):
        return Engine(folder, device="cuda", share_gpu=True, quiet=True, **{"dp": 2} | SIZES | options)


def assert_nothing_was_compiled(logs, ranks=2):
    for rank in range(ranks):
        assert set(probes.events(logs, rank)) == {"replay"}


@pytest.mark.parametrize(
    "options",
    [
        {"collectives": "peer"},
        {"collectives": "peer", "tp": 2},
        {"collectives": "peer", **ALL_TO_ALL},
        {"collectives": "peer", "tp": 2, "dp": 1, "ep": 2, **ALL_TO_ALL},
        {"collectives": "nccl"},
        {"collectives": "nccl", **ALL_TO_ALL},
    ],
    ids=["peer-dp2", "peer-tp2-dp2", "peer-all-to-all", "peer-tp2-all-to-all", "nccl-dp2", "nccl-all-to-all"],
)
def test_logprobs_and_routed_experts_match_transformers(options, tiny, tmp_path):
    folder = tiny("v3")
    options = options | OVERLAP | {"max_model_len": 64, "draft_tokens": 1, "return_routed_experts": True}
    with start(folder, tmp_path, dtype="float32", **options) as engine:
        scenarios.check(engine, folder, count=4, tokens=4)
        if options["collectives"] == "peer" and "tp" not in options:
            engine.sleep()
            engine.wake()
        prompt = random_tokens(37, "beside an idle replica")
        assert_routed_as_reference(folder, prompt, engine.generate(prompt, sampled(2, routed_experts=True)))
    assert_nothing_was_compiled(tmp_path, options.get("dp", 2) * options.get("tp", 1))


@pytest.mark.parametrize("collectives", ["peer", "nccl"])
def test_the_fp8_gather_with_drafts_and_grammars(tmp_path, collectives):
    written = write_demo(tmp_path / "model", "fp8-at-load")
    with start(written.folder, tmp_path, collectives=collectives, draft_tokens=1, **written.options) as engine:
        assert_spells_numbers(engine, 5)
        run_crowd(engine, 3)
    assert_nothing_was_compiled(tmp_path)


def test_a_deterministic_engine_s_bits_are_the_same_in_split_and_whole_steps(tmp_path):
    """With the FP8 gather. Alone, a request decodes in whole steps."""
    written = write_demo(tmp_path / "model", "fp8-at-load")
    options = written.options | OVERLAP | {"overlap_min_tokens": 2, "deterministic": True, "collectives": "peer"}
    prompts = ["987654", "12", "40506", "777"]
    params = SamplingParams(max_tokens=6, temperature=2.0, seed=1, ignore_eos=True, logprobs=2)
    with start(written.folder, tmp_path, no_prefix_cache=True, **options) as engine:
        alone = [engine.generate(prompt, params) for prompt in prompts[:2]]
        together = engine.generate_batch(prompts, params)
        assert_spells_numbers(engine, 4)
    assert [each.top_logprobs for each in together[:2]] == [each.top_logprobs for each in alone]
    assert_nothing_was_compiled(tmp_path)
