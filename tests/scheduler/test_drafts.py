"""Planning for rows whose progress only the device knows."""

import pytest

from latentserve.runtime.messages import DecodeGraph, Eager

from .stand_in import Simulation


def test_headers_count_every_query_and_the_rows_that_draft():
    sim = Simulation(tp=2, dp=2, graph_rows=[1, 4], draft_tokens=2)
    for prompt in ([1], [2] * 20, [3]):
        sim.submit(prompt, 30)
    sim.finish()
    headers = [plan.header for plan, _ in sim.plans[:3]]
    assert [
        (header.live, header.num_tokens, header.num_logits, header.drafting, header.form) for header in headers
    ] == [
        ([2, 16], 16, 2, [2, 0], Eager()),
        ([6, 4], 6, 6, [2, 1], Eager()),
        ([6, 3], 12, 12, [2, 1], DecodeGraph(4, queries=3)),
    ]


def test_the_mean_accepted_length_is_the_tokens_of_a_decode_step():
    for drafts in (0, 3):
        sim = Simulation(draft_tokens=drafts)
        request = sim.submit([1, 2], 61)
        (load,) = sim.finish()
        steps = len(sim.updates[request]) - 1
        assert load.mean_accepted_length == 60 / steps and (steps < 35 if drafts else steps == 60)
        assert len(sim.plans) <= steps + 2  # the prompt's, and one behind the last


def test_a_page_is_reused_only_before_the_same_next_token():
    sim = Simulation(draft_tokens=1)
    for prompt in ([1] * 9, [1] * 8 + [2], [1] * 9 + [2]):
        sim.submit(prompt, 1)
        sim.finish()
    assert [updates[0].cached_tokens for updates in sim.updates.values()] == [0, 4, 8]


@pytest.mark.parametrize("prompt", range(1, 17))
def test_a_request_may_fill_the_pool_although_drafts_run_past_its_end(prompt):
    sim = Simulation(pages=4, draft_tokens=3)
    sim.submit([1] * prompt, 16 - prompt)
    assert sim.audit()[0].preemptions == 0
