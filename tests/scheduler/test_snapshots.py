"""What the prefix cache saves a model with per-request state. The stand-in checks every state that is restored."""

import random

import pytest

from .stand_in import VOCAB, Simulation

PAGE = 4


def tokens(count, seed):
    return random.Random(seed).choices(range(VOCAB), k=count)


def simulation(rows=4, snapshots=8, **changes):
    return Simulation(**{"pages": 256, "max_step_tokens": 64, "max_running": 4} | changes, states=(rows, snapshots))


def answer(sim, request):
    return [token for update in sim.updates[request] for token in update.tokens]


def reused(sim, prompt, **fields):
    request = sim.submit(prompt, 1, **fields)
    sim.finish()
    return sim.updates[request][0].cached_tokens


def computed(sim):
    return sum(len(chunk.tokens) for plans in sim.plans for plan in plans for chunk in plan.work.chunks)


@pytest.mark.parametrize("drafts", [0, 1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_the_next_turn_recomputes_a_few_pages_at_most_wherever_the_answer_ended(drafts, masked):
    for length in range(30, 30 + 2 * PAGE):
        sim, prompt = simulation(draft_tokens=drafts), tokens(21, length)
        first = sim.submit(prompt, length, masked=masked)
        sim.finish()
        history = prompt + answer(sim, first)
        assert len(history) - reused(sim, [*history, 1, 2]) <= PAGE + 2 + 2 * drafts
        assert reused(sim, [*prompt, VOCAB]) >= 20 - PAGE * bool(drafts), "as when its reasoning is dropped"
        sim.audit()


def test_a_long_answer_keeps_one_snapshot_and_evicts_none():
    sim, shared = simulation(rows=1, snapshots=4), tokens(17, 0)
    reused(sim, shared)
    sim.submit([VOCAB] * 9, 200)
    sim.finish()
    assert reused(sim, shared) == 16


@pytest.mark.parametrize("budget", [16, 256])
def test_a_burst_computes_its_system_prompt_twice_at_most(budget):
    sim, system = simulation(max_step_tokens=budget), tokens(40, 0)
    for user in range(9):
        sim.submit([*system, VOCAB + user, *tokens(9, user)], 3)
    sim.finish()
    assert computed(sim) == 2 * 40 + 9 * 10


def test_samples_of_one_prompt_fork_with_its_state():
    sim = simulation()
    sim.submit(tokens(23, 0), 5, n=4)
    sim.audit()
    assert sum(chunk.fork_of is not None for [plan] in sim.plans for chunk in plan.work.chunks) == 3


@pytest.mark.parametrize(("rows", "steps"), [(12, 2), (6, 4)])
def test_samples_that_await_a_snapshot_let_other_prompts_pass_and_keep_their_rows(rows, steps):
    sim = simulation(rows, 2 * rows, max_running=rows)
    for first in range(4):
        sim.submit([VOCAB + first] * 11, 5, n=3)
    sim.finish()
    assert computed(sim) == 4 * 11
    assert sum(bool(plan.work.chunks) for [plan] in sim.plans) == steps


def test_a_preempted_prompt_goes_on_from_its_last_chunk():
    sim = simulation(max_step_tokens=18)
    sim.submit(tokens(100, 0), 2, priority=1)
    sim.step()
    sim.submit([VOCAB], 1)
    [load] = sim.finish()
    assert load.preemptions == 1 and computed(sim) == 101


def test_the_least_recently_used_snapshot_goes_first_and_any_goes_with_its_page():
    sim, prompts = simulation(rows=1, snapshots=2, pages=16), [[VOCAB + first] * 9 for first in range(3)]
    assert [reused(sim, prompts[index]) for index in (0, 1, 0, 2, 0, 1)] == [0, 0, 8, 0, 8, 0]
    assert reused(sim, prompts[1], cache_salt="another") == 0
    sim.audit()
    assert reused(sim, prompts[1]) == 0


def test_no_more_requests_run_than_there_are_rows_of_state():
    sim = simulation(rows=2, snapshots=2)
    for seed in range(5):
        sim.submit(tokens(6, seed), 9)
    sim.finish()
    assert max(plan.work.num_decodes for [plan] in sim.plans) == 2
