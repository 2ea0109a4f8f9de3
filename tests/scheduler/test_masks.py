"""Requests with a grammar: each sample has its own mask, and only sampling waits for it, and not for long."""

from types import SimpleNamespace

import pytest

from latentserve.runtime.scheduler import masks, replica, scheduler
from latentserve.runtime.scheduler.masks import MASK_PATIENCE

from .stand_in import Simulation


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (masks, replica, scheduler):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("dp", "drafts"), [(1, 0), (2, 0), (1, 2)])
def test_a_token_in_every_step_beside_plain_requests(clock, dp, drafts):
    sim = Simulation(dp=dp, draft_tokens=drafts, max_running=4)
    sim.submit([1, 2], 80)
    masked = sim.submit([3, 4], 10, masked=True)
    for _ in range(10):
        sim.step()
        assert len(sim.plans) == sim.scheduler.steps + 1, "the next forward pass is under way before its mask exists"
    assert sim.scheduler.steps == 10 and sim.updates[masked][-1].finish_reason == "length"
    sim.plan()
    assert len(sim.in_flight[0]) == 2 and not any(plan.work.masks or plan.work.masks_follow for plan in sim.plans[-1])
    sim.audit()


def test_a_late_mask_holds_up_only_its_own_request(clock):
    sim = Simulation()
    plain, masked = sim.submit([1, 2], 20), sim.submit([3, 4], 10, masked=True)
    sim.step()
    sim.plan()
    assert not sim.following and sim.scheduler.retry_ms == 1000 * MASK_PATIENCE
    clock.now += MASK_PATIENCE
    for _ in range(19):
        sim.plan()
        sim.land(0)
    assert sim.scheduler.retry_ms is None and (len(sim.updates[plain]), len(sim.updates[masked])) == (20, 1)
    sim.audit()


def test_no_step_waits_for_a_row_whose_last_mask_was_late(clock):
    sim = Simulation()
    sim.submit([1, 2], 40), sim.submit([3, 4], 10, masked=True)
    sim.step()
    clock.now += 2 * MASK_PATIENCE
    for _ in range(3):
        sim.step()
        sim.plan()
        assert len(sim.in_flight[0]) == 2 and sim.scheduler.retry_ms is None
        clock.now += 2 * MASK_PATIENCE
    sim.audit()


@pytest.mark.parametrize("masks", [1, 3])
def test_a_mask_that_holds_for_good_is_sent_once_and_costs_no_step_in_flight(clock, masks):
    sim = Simulation()
    sim.submit([3, 4], 20, masked=masks)
    for _ in range(masks + 1):
        sim.step()
    sim.plan()
    assert len(sim.in_flight[0]) == 2
    sim.finish()
    sent = [plan.work for (plan,) in sim.plans] + [following for (following,) in sim.following.values()]
    assert sum(len(each.masks) for each in sent) == masks


def test_a_preempted_request_that_awaits_its_mask_lets_others_start(clock):
    sim = Simulation()
    sim.submit([3, 4], 10, masked=True)
    sim.step()
    sim.scheduler.forget_kv()
    newcomer = sim.submit([1, 2], 3)
    sim.plan()
    sim.land(0), sim.land(0)
    assert sim.updates[newcomer] and sim.owed_masks
    sim.audit()


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("patient", [False, True])
def test_a_crash_or_an_abort_at_every_point_of_a_crowded_run(clock, drafts, patient):
    for events in range(50):
        sim = Simulation(pages=7, max_step_tokens=4 + 3 * drafts, max_running=3, draft_tokens=drafts)
        for length in (5, 3, 7):
            sim.submit([length % 5] * length, 14, masked=length < 7 or patient)
        for event in range(events):
            clock.now += not patient
            (sim.plan, lambda sim=sim: sim.land(0), sim.plan, lambda sim=sim: sim.send_masks(2))[event % 4]()
        if events % 3:
            sim.crash()
            sim.send_masks(1)
            sim.restart()
        else:
            sim.cancel(1)
        loads = sim.audit()
        assert loads[0].preemptions or not events % 3
