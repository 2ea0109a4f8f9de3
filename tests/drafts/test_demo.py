"""The demo model, whose MTP layer is trained, with three drafts and without."""

import os
import random
from unittest import mock

import msgspec
import pytest
from tokenizers import Tokenizer

from latentserve import Engine, SamplingParams
from latentserve.demo import CHECKPOINT, draw_number
from tests.injection import injected
from tests.rl.replay import assert_routed_as_reference
from tests.structured.scenario import run_crowd

from . import probes

PROMPTS = [str(draw_number(random.Random(seed), held_out=True)) for seed in range(24)]
GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=2)


@pytest.fixture(scope="module")
def engines():
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
        Engine("demo", device="cpu", quiet=True) as plain,
        Engine("demo", device="cpu", quiet=True, draft_tokens=3) as drafting,
    ):
        yield plain, drafting


def compare(engines, prompts, params):
    """The outputs, which must be the same from both engines, and the mean accepted length with drafts."""
    before = engines[1].stats()
    wanted, outputs = (engine.generate_batch(prompts, params) for engine in engines)
    for got, want in zip(outputs, wanted, strict=True):
        assert (got.token_ids, got.text, got.finish_reason) == (want.token_ids, want.text, want.finish_reason)
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-3)
        assert got.top_logprobs == [pytest.approx(best, abs=1e-3) for best in want.top_logprobs]
    after = engines[1].stats()
    return outputs, (after.decoded_tokens - before.decoded_tokens) / (after.decode_steps - before.decode_steps)


def test_greedy_answers_are_the_same_at_over_two_tokens_a_step(engines):
    assert compare(engines, PROMPTS, GREEDY)[1] > 2
    assert engines[0].stats().mean_accepted_length == 1 < engines[1].stats().mean_accepted_length


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 3.0},
        {"temperature": 4.0, "top_k": 8, "top_p": 0.9, "min_p": 0.01},
        # Few tokens, so that a run of drafts repeats one and its penalty decides.
        {"temperature": 20.0, "frequency_penalty": 2.0, "logit_bias": dict.fromkeys(range(300, 303), 100)},
        {"temperature": 0, "repetition_penalty": 3.0, "presence_penalty": 2.0},
        {"temperature": 0, "min_tokens": 17},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_sampling_gives_the_same_tokens_for_the_same_seed(engines, fields):
    params = [SamplingParams(max_tokens=24, seed=seed, logprobs=2, **fields) for seed in range(10)]
    assert compare(engines, PROMPTS[:10], params)[1] > 1.4


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2}], ids=str)
def test_grammars_seeds_and_routing_replay_when_only_some_steps_draft(engines, layout):
    with (
        injected(probes.plan_for_graphs, role="scheduler", rows=[4, 24]),
        injected(probes.draft_in_turns, role="scheduler"),
    ):
        engine = Engine("demo", device="cpu", quiet=True, draft_tokens=3, return_routed_experts=True, **layout)
    with engine:
        seeded = [SamplingParams(temperature=3.0, max_tokens=24, seed=seed, logprobs=2) for seed in range(24)]
        assert compare((engines[0], engine), PROMPTS, GREEDY)[1] > 1.2
        compare((engines[0], engine), PROMPTS, seeded)
        wanted, outputs = (run_crowd(each, 24) for each in (engines[0], engine))
        assert [output.token_ids for output in outputs] == [output.token_ids for output in wanted]
        prompts = [Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json")).encode(text).ids for text in PROMPTS[:4]]
        outputs = engine.generate_batch(prompts, SamplingParams(temperature=0, routed_experts=True))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_routed_as_reference(CHECKPOINT, prompt, output)


def test_stops_and_limits_inside_an_accepted_run(engines):
    prompt = "123456789"
    runs = [delta.token_ids for delta in engines[1].stream(prompt, GREEDY)]
    tokens = [token for run in runs for token in run]
    assert max(map(len, runs)) >= 3
    changes = [
        {"stop_token_ids": [token], "max_tokens": max(1, at + more)}
        for at, token in enumerate(tokens)
        for more in (0, 1, 2)
    ]
    changes += [{"stop": word} for word in ("twenty", "ion f", "six")]
    outputs, _ = compare(engines, [prompt] * len(changes), [msgspec.structs.replace(GREEDY, **c) for c in changes])
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    assert engines[1].stats().kv_tokens_in_use == 0
