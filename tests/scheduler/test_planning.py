"""What the scheduler plans: order, budgets, steps in flight, headers and placement."""

import pytest

from latentserve import SamplingParams
from latentserve.runtime.messages import DecodeGraph, Eager, Submit, packed_ids

from .stand_in import VOCAB, Simulation, right_answer


def shapes(sim, replica=0):
    """Each step's number of decode rows, and its chunks as (start, size)."""
    works = [plans[replica].work for plans in sim.plans]
    return [(len(work.decode_rows) // 4, [(chunk.start, len(chunk.tokens)) for chunk in work.chunks]) for work in works]


def test_two_steps_are_planned_before_any_result_and_none_past_the_end():
    sim = Simulation()
    assert sim.scheduler.plan() is None
    sim.submit([1, 2, 3], 3)
    sim.plan()
    assert shapes(sim) == [(0, [(0, 3)]), (1, [])]
    sim.finish()
    assert shapes(sim) == [(0, [(0, 3)]), (1, []), (1, [])]


def test_decoding_goes_on_beside_the_chunks_of_a_long_prompt():
    sim = Simulation(max_step_tokens=8)
    sim.submit([1, 2], 4)
    sim.submit([3] * 22, 2)
    sim.finish()
    assert shapes(sim) == [(0, [(0, 2), (0, 6)]), (1, [(6, 7)]), (1, [(13, 7)]), (1, [(20, 2)]), (1, [])]


def test_requests_beyond_max_running_wait_their_turn():
    sim = Simulation(max_running=2)
    requests = [sim.submit([1], 3) for _ in range(5)]
    sim.plan()
    (load,) = sim.scheduler.load()
    assert (load.running, load.waiting, load.kv_tokens_in_use) == (2, 3, 8)
    (load,) = sim.finish()
    assert list(sim.updates) == requests
    assert (load.prompt_tokens, load.generated_tokens) == (5, 15)


def test_clients_take_turns_and_an_abort_costs_no_turn():
    sim = Simulation(max_running=1)
    for client in b"aaaabbc":
        sim.submit([1], 1, client=bytes([client]))
    sim.cancel(0)
    sim.finish()
    assert [request for request, updates in sim.updates.items() if updates] == [1, 4, 6, 2, 5, 3]


def test_the_step_in_flight_behind_a_stop_token_is_dropped_although_its_row_is_reused():
    sim = Simulation(max_running=1)
    sim.submit([1, 2], 9, stop_token_ids=list(range(VOCAB)))
    sim.submit([3, 4], 2)
    sim.finish()
    assert shapes(sim) == [(0, [(0, 2)]), (1, []), (0, [(0, 2)]), (1, [])]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_youngest_is_preempted_and_resumes_with_its_seed_and_history(prefix_cache):
    sim = Simulation(pages=6, prefix_cache=prefix_cache)
    sim.submit([1] * 4, 16)
    sim.submit([2] * 4, 16, presence_penalty=1.0)
    (load,) = sim.finish()
    _, first, second = (admission for (plan,) in sim.plans for admission in plan.work.admissions)
    assert load.preemptions == 1 and (second.seed, second.prompt_length) == (first.seed, 4)
    generated = right_answer([2] * 4, second.params)["tokens"]
    assert len(second.history) > 4 and second.history == ([2] * 4 + generated)[: len(second.history)]


def test_a_preempted_request_resumes_before_those_that_never_ran():
    sim = Simulation(pages=6, max_running=2)
    for token in range(3):
        sim.submit([token] * 4, 16, seed=token)
    sim.finish()
    assert [admission.seed for (plan,) in sim.plans for admission in plan.work.admissions][:4] == [0, 1, 1, 2]


def test_unseeded_requests_and_the_samples_of_one_request_get_distinct_seeds():
    sim = Simulation()
    for request, seed, n in [(0, None, 1), (1, None, 1), (2, -1, 2), (4, -1, 1)]:
        sim.scheduler.submit(Submit(request, packed_ids([1]), SamplingParams(max_tokens=1, seed=seed, n=n)))
    seeds = [admission.seed for admission in sim.scheduler.plan()[0].work.admissions]
    assert len(set(seeds)) == 4 and seeds[2] == seeds[4] and all(0 <= seed < 2**64 for seed in seeds)


def test_headers_pad_to_the_busiest_replica_its_graph_and_a_multiple_of_tp():
    sim = Simulation(tp=3, dp=2, graph_rows=[1, 4])
    for request, max_tokens in enumerate((2, 2, 3, 2, 4, 2, 4, 2, 5)):
        sim.submit([1, request], max_tokens)
    sim.finish()
    assert [
        (plan.header.live, plan.header.num_tokens, plan.header.num_logits, plan.header.form) for plan, _ in sim.plans
    ] == [
        ([10, 8], 12, 5, Eager()),
        ([5, 4], 6, 5, Eager()),  # more rows than the largest graph
        ([4, 0], 6, 4, DecodeGraph(4)),
        ([3, 0], 6, 4, DecodeGraph(4)),
        ([1, 0], 3, 1, DecodeGraph(1)),
    ]


@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_one_rank_gets_the_plans_of_a_node_whose_replicas_all_have_its_work(draft_tokens):
    shared = {"tp": 2, "dp": 3, "draft_tokens": draft_tokens, "graph_rows": [1, 4], "graph_tokens": [8]}
    alone, node = Simulation(one_rank=True, **shared), Simulation(**shared)
    for length in (20, 3):
        alone.submit([1] * length, 6, seed=length)
        for _ in range(3):
            node.submit([1] * length, 6, seed=length)
    assert len(alone.finish()) == 1 and len(node.finish()) == 3
    assert alone.plans == [plans[:1] for plans in node.plans]


def test_unrelated_requests_are_spread_evenly():
    sim = Simulation(dp=3)
    for request in range(9):
        sim.submit([request] * 9, 1)
    assert [load.waiting for load in sim.scheduler.load()] == [3, 3, 3]


def test_a_cached_prefix_draws_requests_only_while_the_load_stays_near_even():
    sim = Simulation(dp=2)
    sim.submit([1] * 9, 1)
    sim.submit([2] * 9, 1)
    sim.finish()
    drawn = [sim.submit([2] * 9, 1) for _ in range(2)]
    assert [load.waiting for load in sim.scheduler.load()] == [0, 2]
    for _ in range(38):
        sim.submit([2] * 9, 1)
    assert 17 <= sim.scheduler.load()[0].waiting < 20
    sim.finish()
    assert [sim.updates[request][0].cached_tokens for request in drawn] == [8, 8]


@pytest.mark.parametrize(("prefix_cache", "cached"), [(True, [0, 8, 4, 0]), (False, [0, 0, 0, 0])])
def test_only_whole_pages_before_the_last_token_are_reused_and_never_for_scoring(prefix_cache, cached):
    sim = Simulation(prefix_cache=prefix_cache)
    for length, fields in [(11, {}), (11, {}), (8, {}), (11, {"prompt_logprobs": 0})]:
        sim.submit([1] * length, 1, **fields)
        (load,) = sim.finish()
    assert [updates[0].cached_tokens for updates in sim.updates.values()] == cached
    assert (load.cached_tokens, load.kv_tokens_cached) == (sum(cached), 8 * prefix_cache)


def test_a_request_preempted_before_its_first_token_does_not_count_its_own_pages_as_cached():
    sim = Simulation(pages=7, max_step_tokens=5)
    sim.submit([1] * 3, 8)
    late = sim.submit([2] * 20, 1)
    (load,) = sim.finish()
    (_, _, resumed) = (plan.work for (plan,) in sim.plans for _ in plan.work.admissions)
    assert resumed.chunks[0].start > 0
    assert sim.updates[late][0].cached_tokens == load.cached_tokens == 0
