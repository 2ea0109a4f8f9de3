"""Who starts first, and who gives way. `finish` checks that preempted requests end with unchanged tokens."""

import pytest

from latentserve.runtime.scheduler.replica import ADMISSION_ENTRIES
from latentserve.runtime.scheduler.waiting import AGING_ADMISSIONS

from .stand_in import Simulation


def steps_to_first_token(sim, request):
    for steps in range(1, 2000):
        sim.step()
        if sim.updates[request]:
            return steps
    raise AssertionError("it never started")


def running_for_a_while(requests, max_tokens=200, client=b"", **options):
    sim = Simulation(**{"pages": 400, "max_running": 4} | options)
    for request in range(requests):
        sim.submit([request % 5, 1, 2], max_tokens, client=client)
    for _ in range(10):
        sim.step()
    return sim


def test_lower_priorities_start_first_and_equals_in_order():
    sim = Simulation(max_running=1)
    for priority in (0, 2**63 - 1, -3, 0, -(2**63), -3):
        sim.submit([1], 1, priority=priority)
    sim.finish()
    assert list(sim.updates) == [4, 2, 5, 0, 3, 1]


@pytest.mark.parametrize(("dp", "drafts"), [(1, 0), (2, 0), (1, 2)])
def test_urgent_requests_take_rows_at_once(dp, drafts):
    sim = running_for_a_while(20, dp=dp, draft_tokens=drafts, max_step_tokens=24)
    urgent = [sim.submit([3, 3, token], 5, priority=-1) for token in range(3)]
    assert steps_to_first_token(sim, urgent[-1]) <= 2 and all(sim.updates[request] for request in urgent)
    assert sum(load.preemptions for load in sim.audit()) == 3


def test_an_urgent_request_takes_pages_from_as_few_as_it_needs():
    sim = running_for_a_while(4, max_tokens=17, pages=24, max_running=8, max_step_tokens=64, prefix_cache=False)
    urgent = sim.submit([3] * 32, 1, priority=-1)  # 8 pages and 4 spare ones; 8 are free
    assert steps_to_first_token(sim, urgent) <= 2
    assert sim.audit()[0].preemptions == 1


def test_nobody_is_preempted_in_vain():
    """The more urgent one keeps so many pages that the newcomer cannot fit."""
    sim = Simulation(pages=24, max_step_tokens=64)
    sim.submit([1] * 56, 8, priority=-2)
    sim.submit([2] * 3, 8, priority=5)
    sim.step()
    sim.submit([3] * 60, 1)
    assert sim.audit()[0].preemptions == 0


def test_an_urgent_request_interrupts_a_long_prompt_which_keeps_its_pages():
    sim = Simulation(pages=100, max_step_tokens=8)
    sim.submit([1] * 200, 1)
    for _ in range(5):
        sim.step()
    assert steps_to_first_token(sim, sim.submit([2] * 3, 1, priority=-1)) <= 2
    sim.finish()
    assert sum(len(chunk.tokens) for (plan,) in sim.plans for chunk in plan.work.chunks) == 203


def test_other_callers_short_prompts_pass_a_long_one():
    sim = Simulation(pages=200, max_step_tokens=8)
    sim.submit([1] * 200, 1, client=b"long")
    sim.step()
    behind = [
        sim.submit([2] * 100, 1, client=b"also long"),
        sim.submit([3], 1, client=b"long"),
        sim.submit([3], 1, client=b"less urgent", priority=1),
    ]
    assert steps_to_first_token(sim, sim.submit([4] * 3, 1, client=b"short")) <= 2
    assert not any(sim.updates[request] for request in behind)
    assert sim.audit()[0].preemptions == 0


def test_a_long_prompt_keeps_half_of_each_step():
    sim = Simulation(pages=400, max_step_tokens=8)
    long = sim.submit([1] * 200, 1, client=b"long")
    sim.step()
    for token in range(200):
        sim.submit([token % 5, 2], 1, client=b"short")
    assert 40 <= steps_to_first_token(sim, long) <= 50
    sim.audit()


def test_a_prompt_that_has_lost_its_cached_pages_is_not_short():
    sim = Simulation(pages=100, max_step_tokens=8)
    sim.submit([2] * 40, 1)
    sim.finish()
    long = sim.submit([1] * 100, 1, client=b"long")
    sim.step()
    turn = sim.submit([2] * 41, 1, client=b"turn")
    sim.scheduler.forget_kv()
    sim.finish()
    assert list(sim.updates)[1:] == [long, turn]


def test_a_full_cache_preempts_the_least_urgent_although_it_is_older():
    sim = Simulation(pages=6)
    sim.submit([1] * 4, 16, priority=1)
    sim.step()
    sim.submit([2] * 4, 16)
    sim.finish()
    assert [admission.seed for (plan,) in sim.plans for admission in plan.work.admissions] == [0, 1, 0]


def test_a_batch_that_has_every_row_gives_up_a_fair_share_and_no_more():
    sim = running_for_a_while(50, max_tokens=60, client=b"batch")
    mine = [sim.submit([4, token], 30, client=b"mine") for token in range(4)]
    assert steps_to_first_token(sim, mine[0]) <= 2
    for _ in range(20):
        sim.step()
    assert [bool(sim.updates[request]) for request in mine] == [True, True, False, False]
    assert sim.audit()[0].preemptions == 2


@pytest.mark.parametrize("rows", [1, 4])
def test_a_request_finishes_under_an_endless_stream_of_more_urgent_ones(rows):
    sim = Simulation(pages=400, max_running=rows)
    patient = sim.submit([1, 2], 600, priority=7)
    for _ in range(1500):
        while sim.scheduler.load()[0].waiting < 6:
            sim.submit([3], 2)
        sim.step()
    assert sim.updates[patient][-1].finish_reason == "length"
    seeds = [admission.seed for (plan,) in sim.plans for admission in plan.work.admissions]
    assert seeds.index(patient) == AGING_ADMISSIONS
    sim.audit()


def test_large_parameters_are_admitted_over_several_steps():
    sim = Simulation()
    sim.submit([1], 2, n=6, logit_bias=dict.fromkeys(range(ADMISSION_ENTRIES // 2), 0.0))
    sim.finish()
    assert [len(plan.work.admissions) for (plan,) in sim.plans][:3] == [2, 2, 2]
