"""Samples wait in a table for their row's turn, and nothing that depends on them shows it."""

import random
import weakref

import pytest

from latentserve.runtime.scheduler import recent, waiting

from .stand_in import VOCAB, Simulation


def answer_so_far(sim, request):
    return [token for update in sim.updates[request] for token in update.tokens]


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_running_request_is_never_more_than_a_turn_behind(drafts):
    sim = Simulation(pages=64, page_size=16, draft_tokens=drafts)
    request = sim.submit([1, 2], (2 + drafts) * recent.TURN_STEPS)
    state, _ = sim.scheduler._requests[request]
    while sim.step() and state.running:
        assert len(state.tokens) >= 2 + sum(len(update.tokens) for update in sim.updates[request][: -recent.TURN_STEPS])
    assert state.tokens.tolist() == [1, 2, *answer_so_far(sim, request)]
    sim.finish()


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("steps", range(2, 14))
def test_a_prompt_reuses_every_page_that_a_running_request_has_decoded(steps, drafts):
    sim = Simulation(draft_tokens=drafts)
    first = sim.submit([1, 2], 100)
    for _ in range(steps):
        sim.step()
    known = [1, 2, *answer_so_far(sim, first)]
    second = sim.submit([*known, 0], 1)
    sim.finish()
    assert sim.updates[second][0].cached_tokens == (len(known) - 1) // 4 * 4


def test_equal_answers_share_their_pages_before_anyone_is_preempted():
    sim = Simulation(pages=32)
    for _ in range(4):
        sim.submit([1, 2], 80, seed=0)
    assert sim.audit()[0].preemptions == 0


def test_equal_answers_share_their_pages_before_a_prompt_waits_for_room():
    sim = Simulation(pages=32)
    for _ in range(4):
        sim.submit([1, 2], 60, seed=0)
    for _ in range(25):
        sim.step()
    sim.submit([3] * 40, 1)
    sim.step()
    assert sim.scheduler.load()[0].waiting == 0
    sim.finish()


def test_a_prompt_that_lacks_only_a_row_has_nobody_catch_up():
    sim = Simulation(max_running=2)
    first = sim.submit([1, 2], 40, priority=1)
    sim.submit([3, 4], 40, priority=2)
    for _ in range(12):
        sim.step()
    sim.submit([5, 6], 1)
    sim.step()
    state, _ = sim.scheduler._requests[first]
    assert sim.scheduler.load()[0].preemptions == 1 and len(state.tokens) < len(answer_so_far(sim, first))
    sim.finish()


@pytest.mark.parametrize("drafts", [0, 3])
def test_samples_outgrow_their_buffers_and_leave_the_shared_prompt_alone(drafts, monkeypatch):
    monkeypatch.setattr("latentserve.runtime.scheduler.request.RESERVED_TOKENS", 2)
    monkeypatch.setattr(recent, "TURN_STEPS", 3)
    sim = Simulation(draft_tokens=drafts)
    first = sim.submit([1, 2], 40, n=2)
    states = {sample: sim.scheduler._requests[sample][0] for sample in (first, first + 1)}
    sim.finish()
    for sample, state in states.items():
        assert state.tokens.tolist() == [1, 2, *answer_so_far(sim, sample)] and len(state.tokens) == 42


def test_a_decoded_page_is_not_traded_for_one_that_a_chunk_has_yet_to_write():
    sim = Simulation()
    first = sim.submit([1, 2], 40)
    for _ in range(12):
        sim.step()
    [running] = sim.scheduler._replicas[0].batch.running.values()
    pages = running.block_table[:]
    for scored in 0, None:  # the first computes those pages again, and the second looks for them in the same step
        sim.submit([1, 2, *answer_so_far(sim, first)], 1, prompt_logprobs=scored)
    sim.finish()
    assert running.block_table[: len(pages)] == pages


def test_a_reset_frees_the_old_pool_at_once():
    sim = Simulation()
    sim.submit([1, 2], 30)
    for _ in range(10):
        sim.step()
    pool = weakref.ref(sim.scheduler._replicas[0]._pool)
    sim.scheduler.forget_kv()
    assert pool() is None
    sim.finish()


def history(seed):
    """What each step computes, under follow-ups that quote running answers, priorities, aborts and crashes.

    The pool is large: in a full one, equal pages that are not shared yet can evict a cached page sooner.
    """
    rng = random.Random(seed)
    sizes = {"pages": 400, "page_size": rng.choice([2, 4]), "states": rng.choice([None, (4, 8)])}
    sim = Simulation(max_running=4, max_step_tokens=20, draft_tokens=rng.choice([0, 3]), **sizes)
    prompts = []
    for _ in range(150):
        if not prompts or rng.random() < 0.2:
            quoted = rng.randrange(len(prompts)) if prompts and rng.random() < 0.7 else None
            stem = [] if quoted is None else [*prompts[quoted], *answer_so_far(sim, quoted)][:20]
            prompts.append([*stem, rng.randrange(VOCAB)])
            scored = rng.choice([None, None, None, 0])
            sim.submit(prompts[-1], rng.randrange(1, 28), priority=rng.choice([0, 0, 1]), prompt_logprobs=scored)
        if rng.random() < 0.02:
            sim.cancel(rng.randrange(len(prompts)))
        if rng.random() < 0.02:
            sim.crash()
            sim.restart()
        sim.step()
    sim.finish()
    return [(plan.work.decode_rows, plan.work.chunks) for (plan,) in sim.plans]


@pytest.mark.parametrize("seed", range(40))
def test_steps_are_those_of_a_scheduler_that_never_lags(seed, monkeypatch):
    monkeypatch.setattr(waiting, "AGING_ADMISSIONS", 2)
    monkeypatch.setattr(waiting, "PROMOTION_TOKENS", 6)
    histories = []
    for turn in 1, 5, recent.TURN_STEPS:
        monkeypatch.setattr(recent, "TURN_STEPS", turn)
        histories.append(history(seed))
    assert histories[0] == histories[1] == histories[2]
