"""Drafts are left out where they cost more than they yield. Here a step takes what a test's `cost` says."""

from statistics import fmean
from types import SimpleNamespace

import pytest

from latentserve.runtime.messages import DecodeGraph
from latentserve.runtime.scheduler import draft_policy, scheduler

from .stand_in import Simulation

DRAFTS = 3
FLAT = {1: 1.0, 4: 1.3}  # seconds by a row's queries. The stand-in's drafts give over two tokens a step
STEEP = {1: 1.0, 4: 3.5}


@pytest.fixture
def sim(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduler, "time", clock)
    monkeypatch.setattr(draft_policy, "FIRST_TRIAL", 8)
    monkeypatch.setattr(draft_policy, "BETWEEN_TRIALS", 24)
    sizes = {"max_running": 8, "max_step_tokens": 64, "graph_rows": [1, 2, 4, 6, 8], "always_draft_rows": 2}
    sim = Simulation(pages=1000, dp=2, draft_tokens=DRAFTS, **sizes)

    def run(steps, cost):
        """The share of these steps that had drafts."""
        first = len(sim.plans)
        for _ in range(steps):
            sim.plan()
            clock.now += cost[sim.in_flight[0][0].header.queries]
            sim.step()
        return fmean(plan.header.queries > 1 for plan, _ in sim.plans[first:])

    sim.run = run
    yield sim
    for request in list(sim.scheduler._requests):
        sim.cancel(request)
    sim.finish()


def crowd(sim, requests, **fields):
    return [sim.submit([1, index % 5], 400, **fields) for index in range(requests)]


def test_the_choice_follows_the_cost_of_a_step(sim):
    crowd(sim, 12)
    for cost, share in ((FLAT, 0.8), (STEEP, 0.2), (FLAT, 0.8)):
        sim.run(32, cost)
        assert sim.run(30, cost) == pytest.approx(share)  # the rest is a trial
    assert {plan.header.form for plan, _ in sim.plans[8:]} == {DecodeGraph(6, 4), DecodeGraph(8, 1)}


def test_the_choice_follows_the_accepted_length(sim):
    crowd(sim, 12, masked=1)  # which accept no drafts
    sim.run(16, FLAT)
    assert sim.run(30, FLAT) == pytest.approx(0.2)


@pytest.mark.parametrize("left", [4, 8], ids=["always drafts", "a size of its own"])
def test_drafts_come_back_as_soon_as_the_batch_shrinks(sim, left):
    requests = crowd(sim, 12)
    sim.run(18, STEEP)
    assert sim.run(8, STEEP) == 0
    for request in requests[left:]:
        sim.cancel(request)
    assert sim.run(8, STEEP) == 1
    assert (sim.run(40, STEEP) == 1) == (left == 4)


def test_a_trial_ends_although_no_step_can_be_timed(sim):
    crowd(sim, 10)
    drafted = []
    for _ in range(125):
        for token in range(2):
            sim.submit([token], 1)
        drafted.append(sim.run(1, STEEP))
    assert 0 in drafted and all(drafted[-5:])
