"""Drafts on the GPU: inside CUDA graphs, with no host sync and nothing compiled while serving."""

import random

import pytest

from latentserve import Engine, SamplingParams
from latentserve.demo import draw_number, in_words
from tests import tiny
from tests.drafts.probes import draft_in_turns
from tests.injection import injected
from tests.models.harness import assert_matches_reference, sampled
from tests.structured.scenario import run_crowd

from . import probes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("tp", "dp", "ep"), [(1, 1, 1), (1, 2, 2)])
def test_demo_model_is_right_at_over_two_tokens_a_step(tp, dp, ep, tmp_path):
    rng, world = random.Random(0), tp * dp
    numbers = [draw_number(rng, held_out=True) for _ in range({1: 600, 2: 100}[world])]
    sizes = {"max_running": 64 // world**2, "max_step_tokens": 1024 // world**2, "kv_tokens": 8192}
    with injected(probes.watch_serving, folder=tmp_path):
        engine = Engine("demo", tp=tp, dp=dp, ep=ep, device="cuda", share_gpu=True, draft_tokens=3, **sizes)
    with engine:
        assert engine.generate("70015", SamplingParams(temperature=0)).text == "seventy thousand fifteen"
        kinds = [
            SamplingParams(max_tokens=30, temperature=0),
            SamplingParams(max_tokens=30, temperature=0.5, top_k=20, top_p=0.5, logprobs=2, min_tokens=1),
        ]
        outputs = engine.generate_batch(map(str, numbers), [kinds[index % 2] for index in range(len(numbers))])
        stats = engine.stats()
    right = sum(out.text == in_words(number) for out, number in zip(outputs, numbers, strict=True))
    assert right >= 0.99 * len(numbers)
    assert all(replica.mean_accepted_length > 2 for replica in stats.replicas), stats
    for rank in range(world):
        assert set(probes.events(tmp_path, rank)) == {"replay"}


def test_steps_with_and_without_drafts_take_turns(tmp_path):
    switch = tmp_path / "turns"
    sizes = {"max_running": 48, "max_step_tokens": 256, "kv_tokens": 8192}
    with injected(probes.watch_serving, folder=tmp_path), injected(draft_in_turns, role="scheduler", switch=switch):
        engine = Engine("demo", device="cuda", draft_tokens=3, **sizes)
    numbers = [draw_number(random.Random(seed), held_out=True) for seed in range(120)]
    params = [SamplingParams(max_tokens=30, temperature=seed % 2 * 0.1, seed=seed, logprobs=2) for seed in range(120)]
    with engine:
        engine.generate_batch(map(str, numbers), params)
        before = engine.stats()
        switch.touch()
        in_turns = engine.generate_batch(map(str, numbers), params)
        after = engine.stats()
        run_crowd(engine, 24)
    accepted_length = (after.decoded_tokens - before.decoded_tokens) / (after.decode_steps - before.decode_steps)
    assert 1.2 < accepted_length < 0.8 * before.mean_accepted_length
    assert sum(out.text == in_words(number) for out, number in zip(in_turns, numbers, strict=True)) >= 0.98 * 120
    assert set(probes.events(tmp_path, 0)) == {"replay"}


def test_fp32_logprobs_match_transformers_up_to_the_context_limit(tmp_path):
    """At so high a temperature the shared noise decides, and many of a random model's drafts are accepted."""
    folder, rng = tiny.write_tiny("v3", tmp_path / "model"), random.Random(0)
    stem = rng.choices(range(tiny.VOCAB), k=200)
    prompts = [stem[:shared] + rng.choices(range(tiny.VOCAB), k=own) for shared in (0, 17, 200) for own in (1, 9, 64)]
    params = [sampled(40, seed=index, temperature=6.0, frequency_penalty=0.5) for index in range(len(prompts))]
    sizes = {"max_running": 8, "max_step_tokens": 96, "kv_tokens": 400, "page_size": 16, "max_model_len": 304}
    with injected(probes.watch_serving, folder=tmp_path):
        engine = Engine(folder, device="cuda", dtype="float32", draft_tokens=3, **sizes)
    with engine:
        engine.generate(stem, SamplingParams(max_tokens=1))
        outputs, stats = engine.generate_batch(prompts, params), engine.stats()
    for request in zip(prompts, params, outputs, strict=True):
        assert_matches_reference(folder, *request)
    assert stats.cached_tokens and stats.preemptions and stats.mean_accepted_length > 1.5
    assert set(probes.events(tmp_path, 0)) == {"replay"}
