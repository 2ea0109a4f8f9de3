"""Which prompt tokens are computed, where, and in which step."""

import pytest

from latentserve.runtime.scheduler.placement import PREFILL_PATIENCE

from .stand_in import Simulation


def computed(sim):
    return sum(len(chunk.tokens) for plans in sim.plans for plan in plans for chunk in plan.work.chunks)


def prefilling(sim):
    """For each step with a chunk: its number, and the replicas that have one."""
    steps = {plans[0].header.step: [at for at, plan in enumerate(plans) if plan.work.chunks] for plans in sim.plans}
    return {step: replicas for step, replicas in steps.items() if replicas}


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("budget", [24, 8192])
@pytest.mark.parametrize(("requests", "n"), [(1, 8), (8, 1)])
def test_prompts_that_arrive_together_compute_their_shared_pages_once(requests, n, budget, drafts):
    sim = Simulation(page_size=64, max_step_tokens=budget, draft_tokens=drafts)
    for _ in range(requests):
        sim.submit([1, 2, 3, 4] * 64 + [0], 5, n=n)
    sim.finish()
    assert computed(sim) == 257 + 7 * bool(drafts)


@pytest.mark.parametrize("length", [1, 63, 1000, 1024])
def test_samples_fork_from_the_first_even_if_it_takes_the_whole_budget(length):
    sim = Simulation(pages=200, page_size=64, max_running=32, max_step_tokens=max(32, 2 * length))
    for first in range(4):
        sim.submit([first] + [1] * (length - 1), 1, n=8)
    sim.finish()
    first_steps = [chunk for plans in sim.plans[: 1 + (length > 1)] for chunk in plans[0].work.chunks]
    assert len(first_steps) == 32 and sum(len(chunk.tokens) for chunk in first_steps) == 4 * length


def test_only_equal_salts_fork_and_a_scored_prompt_does_not():
    sim = Simulation(max_step_tokens=64)
    for fields in {}, {"cache_salt": "a"}, {}, {"prompt_logprobs": 0}, {"cache_salt": "a", "masked": True}:
        sim.submit([1, 2, 3], 4, **fields)
    sim.finish()
    assert [chunk.fork_of for chunk in sim.plans[0][0].work.chunks] == [None, None, 0, None, 1]


def test_an_abort_does_not_take_back_the_pages_that_another_request_counts_on():
    sim = Simulation(max_step_tokens=8)
    first = sim.submit([1] * 21, 3)
    sim.submit([1] * 21, 3)
    sim.plan()
    sim.cancel(first)
    sim.finish()
    assert computed(sim) == 21


def test_only_equal_salts_share_pages():
    sim = Simulation()
    for salt in (None, "a", "b", "a", None):
        sim.submit([1] * 9, 1, cache_salt=salt)
        sim.finish()
    assert [updates[0].cached_tokens for updates in sim.updates.values()] == [0, 0, 0, 8, 8]


def test_samples_stay_on_one_replica_if_they_share_pages():
    for prompt, waiting in ([1] * 40, [8, 0]), ([1] * 3, [4, 4]):
        sim = Simulation(dp=2, max_running=32)
        sim.submit(prompt, 2, n=8)
        assert [load.waiting for load in sim.scheduler.load()] == waiting
        sim.finish()


def test_a_replica_with_a_long_context_gets_fewer_requests():
    sim = Simulation(dp=2, pages=400, page_size=64, max_step_tokens=4096, max_running=64)
    sim.submit([1] * 10_000, 50)
    while not sim.updates[0]:
        sim.step()
    for request in range(16):
        sim.submit([2, request % 5], 1)
    long, other = (load.waiting for load in sim.scheduler.load())
    assert other >= long + 6


def arriving(gap, count, **fields):
    """Four replicas that decode, and then a prompt every `gap` steps. Returns the step before the first."""
    sim = Simulation(dp=4, pages=200)
    for replica in range(4):
        sim.submit([replica], 150)
    for _ in range(20):
        sim.step()
    start = len(sim.plans)
    for request in range(count):
        sim.submit([4, request % 5], 1, **fields)
        for _ in range(gap):
            sim.step()
    sim.finish()
    return {step - start: len(replicas) for step, replicas in prefilling(sim).items() if step > start}


def test_frequent_prompts_start_together_as_soon_as_every_replica_has_one():
    assert arriving(gap=1, count=9) == {1: 1, 5: 4, 9: 4}


def test_a_prompt_is_held_for_a_bounded_time():
    assert arriving(gap=4, count=3) == {1: 1, 5 + PREFILL_PATIENCE: 2}


@pytest.mark.parametrize(("gap", "priority"), [(PREFILL_PATIENCE, 0), (1, -1)])
def test_rare_and_urgent_prompts_are_not_held(gap, priority):
    assert arriving(gap, count=3, priority=priority) == {1: 1, 1 + gap: 1, 1 + 2 * gap: 1}
