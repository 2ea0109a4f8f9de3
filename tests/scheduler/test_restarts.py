"""Who is blamed when the workers crash, and what runs afterwards."""

import pytest

from .stand_in import UNLUCKY_SEED, Simulation


def crash_in_a_step(sim):
    sim.plan()
    sim.crash()
    sim.restart()


def rows(plans):
    return sum(len(plan.work.decode_rows) // 4 + len(plan.work.chunks) for plan in plans)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("place", range(4))
def test_a_poison_request_fails_alone_in_its_third_crash(place, drafts):
    sim = Simulation(dp=2, draft_tokens=drafts)
    for request in range(4):
        sim.submit([9 if request == place else 1, 2], 30)
    crashes = 0
    while sim.plan() or any(sim.in_flight):
        if any(9 in chunk.tokens for queue in sim.in_flight for plan in queue for chunk in plan.work.chunks):
            crashes += 1
            crash_in_a_step(sim)
        else:
            sim.land(0), sim.land(1)
    assert (crashes, list(sim.failures)) == (3, [place])
    assert max(map(rows, sim.plans[-8:-4])) > 1  # the others did not have to run alone to their end
    sim.audit()


def test_a_suspect_runs_alone_past_its_crash_while_a_newcomer_waits():
    sim = Simulation()
    suspects = [sim.submit([1], 20), sim.submit([2], 20)]
    for _ in range(2):
        crash_in_a_step(sim)
    first = len(sim.plans)
    newcomer = sim.submit([3], 20)
    while not sim.updates[newcomer]:
        sim.step()
    assert [rows(plans) for plans in sim.plans[first : first + 7]] == [1] * 6 + [3]
    assert all(len(sim.updates[suspect]) >= 2 for suspect in suspects)
    crash_in_a_step(sim)  # their third, but not alone
    sim.audit()
    assert not sim.failures


def test_crashes_do_not_count_against_a_request_that_waits():
    sim = Simulation(max_running=1)
    running, waiting = sim.submit([1], 9), sim.submit([2], 9)
    for _ in range(5):
        crash_in_a_step(sim)
    sim.audit()
    assert running in sim.failures and waiting not in sim.failures


def test_a_smaller_cache_fails_only_what_cannot_fit():
    sim = Simulation(pages=8)
    fits, too_long = sim.submit([1] * 4, 12), sim.submit([2] * 4, 13)
    sim.step()
    sim.crash()
    sim.restart(pages=4)
    checked_before = sim.submit([3] * 17, 0)
    assert sim.audit()[0].kv_tokens == 16
    assert list(sim.failures) == [too_long, checked_before] and len(sim.updates[fits]) == 12


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_nan_takes_the_prefix_that_it_was_computed_from_out_of_the_cache(drafts):
    sim = Simulation(draft_tokens=drafts)
    sim.submit([2] * 9, 1)
    neighbour, unlucky = sim.submit([1] * 9, 60), sim.submit([1] * 9, 60, seed=UNLUCKY_SEED)
    assert sim.finish()[0].kv_tokens_cached == 8
    assert "NaN" in sim.updates[unlucky][-1].failure and sim.updates[neighbour][-1].finish_reason == "length"


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_nan_in_the_first_sample_leaves_the_prompt_its_logprobs(prefix_cache):
    sim = Simulation(prefix_cache=prefix_cache)
    unlucky = sim.submit([1, 2, 3, 4, 1, 2, 3, 4, 1], 5, seed=UNLUCKY_SEED, prompt_logprobs=1)
    sim.finish()
    [update] = sim.updates[unlucky]
    assert "NaN" in update.failure and not update.tokens and len(update.prompt_logprobs) == 8
