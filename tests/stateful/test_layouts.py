"""Models with per-request state give transformers' logprobs through real processes, whatever happens to a request.

The probes fill a row's state with NaN when it is admitted, so one that saw its predecessor's would fail.
"""

import os
import signal

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from latentserve import Engine, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.models.families.registry import read_config
from tests.drafts import probes as draft_probes
from tests.injection import injected
from tests.models.harness import assert_matches_reference, case, random_tokens, sampled, start_rig
from tests.rl.replay import assert_routed_as_reference

from . import probes
from .tiny import FAMILIES, SHORT_GROUPS, write_stateful

HOT = 6.0  # the shared noise then decides, and many drafts are accepted
BASIC = [(1, 1, 1), (2, 1, 1), (1, 2, 2)]
QUICK = [("v4", 1, 2, 2), ("glm-5.3-flash", 2, 1, 1)]
OPTIONS = {
    "plain": {},
    "drafts": {"draft_tokens": 3},
    "all-to-all": {"moe_dispatch": "all-to-all", "draft_tokens": 2},
    "overlap": {"two_batch_overlap": True, "overlap_min_tokens": 4},
    "all-to-all-overlap": {"moe_dispatch": "all-to-all", "two_batch_overlap": True, "overlap_min_tokens": 4},
    "dense-tp-1": {"dense_tp": 1, "draft_tokens": 1},
}
CASES = [
    *(case(kind, *layout, "plain", full=True) for kind in FAMILIES for layout in BASIC),
    *(
        case(kind, *layout, "drafts", full=(kind, *layout) not in QUICK)
        for kind in ("v4", "v4-dspark", "glm-5.3-flash")
        for layout in BASIC
    ),
    case("v4", 3, 1, 1, "plain", full=True),  # a rank has heads of both groups
    case("v4-dspark", 2, 2, 4, "all-to-all", full=True),
    case("v4", 1, 2, 2, "overlap", full=True),
    case("v4", 2, 1, 2, "all-to-all-overlap", full=True),
    case("v4", 2, 1, 1, "dense-tp-1", full=True),
    case("glm-5.3-flash", 2, 2, 2, "drafts", full=True),
    case("kimi-linear", 3, 1, 1, "plain", full=True),
]


def page_size(kind):
    return 128 if kind.startswith("v4") else 16


@pytest.mark.parametrize("setup", CASES)
def test_logprobs_match_transformers(stateful, tmp_path, setup):
    kind, *layout, options = setup
    page = page_size(kind)
    sizes = {"max_step_tokens": 101, "max_running": 4, "kv_tokens": 2048, "page_size": page}
    with start_rig(stateful(kind), tmp_path, *layout, **sizes, **OPTIONS[options]) as rig:
        stem = random_tokens(301, seed=0)
        rig.run(*[(stem, sampled(2, prompt_logprobs=2))] * rig.dp)
        prompts = [stem + random_tokens(70, seed=1), stem[:290] + random_tokens(5, seed=2), random_tokens(120, seed=3)]
        prompts.append([7])
        with rig.paused(then=10):
            requests = [
                rig.submit(prompt, sampled(40, seed=seed, temperature=HOT))
                for prompt in prompts
                for seed in range(rig.dp)
            ]
        urgent = sampled(3, priority=-1, prompt_logprobs=0)  # they take the rows of those that decode
        requests += [rig.submit(random_tokens(size, size), urgent) for size in range(5, 5 + 4 * rig.dp)]
        rig.stats()
        rig.resume()
        outputs = [rig.result(request) for request in requests]
        assert outputs[0].cached_tokens == 300 // page * page
        stats = rig.stats()
        for steps, load in zip(rig.steps(), stats.replicas, strict=True):
            assert any(step.decoding and step.chunks for step in steps), "no mixed step"
            assert load.running == load.waiting == load.kv_tokens_in_use == 0
        assert stats.preemptions
        assert "draft_tokens" not in OPTIONS[options] or stats.mean_accepted_length > 1.1


@pytest.mark.parametrize("setup", [case("kimi-linear"), case("v4", full=True), case("glm-5.3-flash", full=True)])
def test_turns_system_prompts_samples_and_aborts(stateful, tmp_path, setup):
    [kind] = setup
    page = page_size(kind)
    with start_rig(stateful(kind), tmp_path, page_size=page, max_running=3, kv_tokens=2048) as rig:
        prompt = random_tokens(2 * page, seed=0)
        [first] = rig.run((prompt, sampled(page + 3)))
        [second] = rig.run((prompt + first.token_ids + [5, 6], sampled(3)))
        [again] = rig.run((prompt, sampled(1)))
        assert (again.cached_tokens, second.cached_tokens) == (page, 3 * page)

        system = random_tokens(page + 3, seed=1)
        users = rig.run(*[(system + random_tokens(page, seed), sampled(2)) for seed in range(3)])
        assert [user.cached_tokens for user in users] == [0, 0, page]

        rig.run(*[(random_tokens(page + 5, seed=2), sampled(4, seed=seed)) for seed in range(3)])
        assert [size for step in rig.steps()[0] for _, size in step.chunks] == [page, 5, 0, 0], "two fork"

        with rig.paused(then=1):
            aborted = rig.submit(random_tokens(page + 9, seed=3), sampled(50))
        rig.abort(aborted)
        [after] = rig.run((random_tokens(page + 9, seed=3), sampled(3)))
        assert after.cached_tokens == page


@pytest.mark.full
@pytest.mark.parametrize("kind", FAMILIES)
def test_chunks_end_at_every_offset_of_a_group(stateful, tmp_path, kind):
    """Without snapshots, a chunk ends wherever the budget does: after each multiple of 3, so at every offset of 128."""
    options = {"page_size": page_size(kind), "max_step_tokens": 3, "no_prefix_cache": True, "kv_tokens": 512}
    with start_rig(stateful(kind), tmp_path, **options) as rig:
        rig.run((random_tokens(390, seed=0), sampled(3, prompt_logprobs=0)))
        assert {start % 128 for step in rig.steps()[0] for start, _ in step.chunks} == set(range(128))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["v4", "glm-5.3-flash"])
def test_prefixes_end_at_every_offset_of_a_page_with_drafts_on_and_off(tmp_path, kind):
    folder = write_stateful(kind, tmp_path / "model", **SHORT_GROUPS if kind == "v4" else {})
    with (
        injected(draft_probes.draft_in_turns, role="scheduler"),
        start_rig(folder, tmp_path, page_size=8, draft_tokens=3, kv_tokens=1024) as rig,
    ):
        history = random_tokens(300, seed=0)
        for answer in range(9, 17):
            [output] = rig.run((history, sampled(answer, temperature=HOT)))
            assert answer == 9 or len(history) - output.cached_tokens <= 8 + 2 * 3 + 2
            history = history + output.token_ids
        assert rig.stats().mean_accepted_length > 1.1


@pytest.mark.full
@pytest.mark.parametrize("kind", ["v4-dspark", "glm-5.3-flash"])
def test_a_worker_s_restart_leaves_the_answer_as_it_was(stateful, kind):
    prompt, params = random_tokens(140, seed=0), sampled(400, temperature=HOT)
    with Engine(stateful(kind), device="cpu", quiet=True, draft_tokens=2, kv_tokens=1024, max_restarts=1) as engine:
        [worker] = [process for process in engine.stats().processes if process.role == "worker"]
        tokens = []
        for delta in engine.stream(prompt, params):
            if len(tokens) < 10 <= len(tokens) + len(delta.token_ids):
                os.kill(worker.pid, signal.SIGKILL)
            tokens += delta.token_ids
        assert engine.stats().restarts == 1
        output = engine.generate(prompt, params)
    assert tokens == output.token_ids
    assert_matches_reference(stateful(kind), prompt, params, output)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["v4", "glm-5.3-flash"])
def test_routed_experts_are_those_of_transformers_for_cached_prompts_too(tmp_path, kind):
    folder = write_stateful(kind, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, table in tensors.items():
        if name.endswith("tid2eid"):  # as in a trained model, no id names an expert twice
            table[:, 1] = (table[:, 0] + 1 + table[:, 1] % 7) % 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    stem, params = random_tokens(140, seed=0), sampled(12, temperature=HOT, routed_experts=True, n=2)
    options = {"return_routed_experts": True, "draft_tokens": 2, "tp": 2, "dense_tp": 1, "kv_tokens": 1024}
    with Engine(folder, device="cpu", quiet=True, **options) as engine:
        for prompt in stem, [*stem, 5, 6]:
            output = engine.generate(prompt, params)
            for sample in output.samples:
                assert_routed_as_reference(folder, prompt, sample)
    assert output.cached_tokens == 128


@pytest.mark.full
@pytest.mark.parametrize("kind", ["v4-dspark", "glm-5.3-flash"])
def test_an_answer_that_stops_among_accepted_drafts_leaves_a_right_snapshot(tmp_path, kind):
    folder = write_stateful(kind, tmp_path / "model", **SHORT_GROUPS if kind.startswith("v4") else {})
    with start_rig(folder, tmp_path, page_size=8, draft_tokens=3, kv_tokens=1024) as rig:
        prompt = random_tokens(21, seed=0)
        [whole] = rig.run((prompt, sampled(16, temperature=HOT, cache_salt="whole")))
        for length, stop in enumerate(whole.token_ids, 1):
            own = {"temperature": HOT, "cache_salt": str(length)}
            [cut] = rig.run((prompt, replace(sampled(length, **own), stop_token_ids=[stop])))
            assert cut.finish_reason == "stop" and cut.token_ids == whole.token_ids[: whole.token_ids.index(stop) + 1]
            [turn] = rig.run((prompt + cut.token_ids + [5, 6], sampled(2, **own)))
            assert turn.cached_tokens >= 16
        assert rig.stats().mean_accepted_length > 1.1


@pytest.mark.full
def test_a_row_that_runs_ahead_of_a_late_mask_is_not_moved_by_it(tmp_path):
    folder = write_stateful("glm-5.3-flash", tmp_path / "model", vocab_size=read_config(CHECKPOINT)[1].vocab_size)
    params = SamplingParams(max_tokens=40, regex="[a-z ]{200}", seed=1, logprobs=0)
    with injected(probes.skip_every_third_sample, role="scheduler"):
        engine = Engine(folder, tokenizer="demo", device="cpu", quiet=True, kv_tokens=1024)
    with engine:
        prompt = random_tokens(30, seed=0)
        output = engine.generate(prompt, params)
    assert len(output.token_ids) == 40
    assert_matches_reference(folder, prompt, params, output)
