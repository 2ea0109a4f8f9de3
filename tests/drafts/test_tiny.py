"""A random V3 with drafts, in each layout. The rig holds every answer against transformers, and unwritten KV is NaN.

Its drafts are nearly all wrong, unless the temperature is so high that the shared noise decides.
"""

import itertools

import pytest

from tests.injection import injected
from tests.models.harness import case, random_tokens, sampled, start_rig
from tests.tiny import write_tiny

from . import probes
from .reference import assert_drafts_match

PAGE, CONTEXT, HOT = 4, 96, 6.0
seeds = itertools.count(100)


@pytest.fixture(
    scope="module",
    params=[  # tp, dp, ep, drafts
        case(1, 1, 1, 3, full=True),
        case(1, 2, 2, 2),
        case(2, 1, 1, 3, full=True),
        case(2, 2, 2, 3, full=True),
        case(1, 1, 1, 1, full=True),
    ],
)
def rig(request, tmp_path_factory):
    (*layout, drafts), logs = request.param, tmp_path_factory.mktemp("probes")
    folder = write_tiny("v3", tmp_path_factory.mktemp("v3"))
    sizes = {"max_model_len": CONTEXT, "kv_tokens": CONTEXT, "max_step_tokens": 48, "max_running": 6}
    logging = injected(probes.log_drafts, folder=logs)
    with (
        injected(probes.plan_for_graphs, role="scheduler", rows=[1, 3]),
        injected(probes.draft_in_turns, role="scheduler", switch=logs / "turns"),
        start_rig(folder, logs, *layout, page_size=PAGE, draft_tokens=drafts, also=logging, **sizes) as rig,
    ):
        rig.drafts, rig.logs = drafts, logs
        yield rig


@pytest.fixture
def in_turns(rig):
    (rig.logs / "turns").touch()
    yield
    (rig.logs / "turns").unlink()


def run_checking_drafts(rig, *prompts, tokens=7):
    requests = [(prompt, sampled(tokens, seed=next(seeds), temperature=HOT)) for prompt in prompts]
    outputs = rig.run(*requests)
    sequences = {params.seed: prompt + out.token_ids for (prompt, params), out in zip(requests, outputs, strict=True)}
    depths = assert_drafts_match(rig.folder, rig.logs, rig.tp, sequences)
    assert all(seen == set(range(1, rig.drafts + 1)) for seen in depths.values())
    return outputs


def accepted_length(rig, before):
    after = rig.stats()
    return (after.decoded_tokens - before.decoded_tokens) / (after.decode_steps - before.decode_steps)


def test_draft_logits_beside_chunks_and_in_the_shapes_of_graphs(rig):
    run_checking_drafts(rig, [5], random_tokens(6, seed=1), random_tokens(58, seed=2))
    steps = [step for replica in rig.steps() for step in replica]
    assert any(step.graph for step in steps) and any(start for step in steps for start, _ in step.chunks)


def test_draft_logits_after_steps_without_drafts(rig, in_turns):
    run_checking_drafts(rig, [7], random_tokens(6, seed=4), random_tokens(50, seed=5), tokens=16)
    steps = rig.steps()[0]
    assert (1, 1 + rig.drafts) in itertools.pairwise(step.queries for step in steps)
    assert any(step.graph and step.queries == 1 for step in steps)


@pytest.mark.parametrize("new", [2, 34], ids=["paged", "expanded"])
def test_draft_logits_after_a_prefix_hit(rig, new):
    prompt = random_tokens(5, seed=new)
    (first,) = rig.run((prompt, sampled(14, temperature=HOT)))
    stem = (prompt + first.token_ids)[: 4 * PAGE + 1]
    (same,) = run_checking_drafts(rig, stem + random_tokens(new, seed=3))
    (other,) = run_checking_drafts(rig, [*stem[:-1], int(not stem[-1]), *random_tokens(new, seed=3)])
    assert (same.cached_tokens, other.cached_tokens) == (4 * PAGE, 3 * PAGE)


def test_prompts_end_at_each_offset_of_a_page_and_drafts_are_rejected(rig):
    before = rig.stats()
    rig.run(*((random_tokens(PAGE + at, seed=at), sampled(9, temperature=0, prompt_logprobs=1)) for at in range(PAGE)))
    rig.steps()
    assert accepted_length(rig, before) < 1.2 and rig.stats().kv_tokens_in_use == 0


def test_preempted_requests_resume_with_their_drafts(rig):
    before, params = rig.stats(), [sampled(28, seed=seed, temperature=HOT) for seed in range(4 * rig.dp)]
    rig.run(*((random_tokens(9, seed=f"crowd {each.seed}"), each) for each in params))
    rig.steps()
    assert rig.stats().preemptions > before.preemptions and accepted_length(rig, before) > 1.5


def test_preemption_and_penalties_across_steps_without_drafts(rig, in_turns):
    params = [sampled(28, seed=seed, temperature=HOT, frequency_penalty=1.0) for seed in range(4 * rig.dp)]
    params += [sampled(1 + seed % 4, temperature=HOT, seed=50 + seed) for seed in range(1, 16 * rig.dp)]
    before = rig.stats()
    rig.run(*((random_tokens(9, seed=f"turns {each.seed}"), each) for each in params))
    assert any(step.chunks and step.decoding and step.queries == 1 for steps in rig.steps() for step in steps)
    assert rig.stats().preemptions > before.preemptions and rig.stats().kv_tokens_in_use == 0


def test_requests_end_at_the_context_limit(rig):
    prompt = random_tokens(CONTEXT, seed="limit")
    for room in (0, 1, 2, 3, 6):
        rig.run((prompt[: CONTEXT - room], sampled(room, temperature=HOT, prompt_logprobs=None if room else 0)))
    assert rig.stats().kv_tokens_in_use == 0
