"""Hypothesis picks the order of arrivals, aborts, plans, late results and masks, crashes and restarts."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from .stand_in import UNLUCKY_SEED, VOCAB, Simulation

TOKENS = 24  # in a replica's cache
STEM = [1, 2, 3, 4] * TOKENS
requests = st.fixed_dictionaries(
    {
        "shared": st.integers(0, TOKENS // 2),
        "own": st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=3),
        "spare": st.integers(0, TOKENS),  # of the cache, when the request has run to its end
        "masked": st.sampled_from([False, False, True, 1, 3]),
        "client": st.sampled_from([b"a", b"b"]),
        "priority": st.sampled_from([0, 0, -1, 1]),
        "n": st.sampled_from([1, 1, 2]),
        "seed": st.sampled_from([0, 1, 2, UNLUCKY_SEED]),
        "logprobs": st.sampled_from([None, 0, 2]),
        "prompt_logprobs": st.sampled_from([None, None, None, 1]),
        "stop_token_ids": st.sampled_from([None, None, [0]]),
    }
)


def census(replica):
    """Every place that a page is in: the free list, a node, or a request's own."""
    pool, batch = replica._pool, replica.batch.running.values()
    tree = pool._root.children
    for node in tree:
        tree += node.children
    ref_count = Counter(node for running in batch for node in running.radix_path)
    nodes = {*tree, *ref_count}
    assert all(node.ref_count == ref_count[node] for node in nodes) and set(pool._evictable) == nodes - set(ref_count)
    assert all(
        running.block_table[: len(running.radix_path)] == [node.page for node in running.radix_path]
        for running in batch
    )
    own = [page for running in batch for page in running.block_table[len(running.radix_path) :]]
    return sorted([*pool._free, *(node.page for node in nodes), *own])


def snapshot_census(replica):
    """Every place that a snapshot's slot is in: the free list, a node of the tree, or a request that is saving."""
    tree = replica._pool._root.children
    for node in tree:
        tree += node.children
    snapshots = replica._snapshots
    assert {node for node in tree if node.snapshot} == set(snapshots._held)
    assert snapshots._savers.keys() <= replica.batch.running.keys()
    held = *(node.snapshot for node in tree), *(saver.slot for saver in snapshots._savers.values())
    return sorted([*snapshots._free, *filter(None, held)])


class Machine(RuleBasedStateMachine):
    def __init__(self, seen, has_state):
        super().__init__()
        self.has_state = has_state
        self.seen, self.sim, self.requests, self.crashes = seen, None, [], 0

    @initialize(
        dp=st.integers(1, 2),
        page_size=st.sampled_from([1, 2, 4]),
        rows=st.sampled_from([3, 4, 1]),
        drafts=st.sampled_from([0, 0, 1, 3]),
        budget=st.sampled_from([1, 4, 16]),
        cache=st.sampled_from([True, True, False]),
        snapshots_per_row=st.sampled_from([2, 1]),
        first=st.lists(requests, min_size=2, max_size=5),
    )
    def start(self, dp, page_size, rows, drafts, budget, cache, snapshots_per_row, first):
        sizes = {"page_size": page_size, "max_running": rows, "max_step_tokens": rows * (drafts + 1) + budget - 1}
        if self.has_state:  # memory may hold fewer rows than were asked for
            rows = min(rows, 3)
            sizes["states"] = rows, rows * snapshots_per_row * cache
        self.sim = Simulation(TOKENS // page_size, dp=dp, draft_tokens=drafts, prefix_cache=cache, **sizes)
        for request in first:
            self.submit(request)

    @rule(request=requests)
    def submit(self, request):
        fields = dict(request)
        prompt = STEM[: fields.pop("shared")] + fields.pop("own")
        self.requests.append(self.sim.submit(prompt, max(0, TOKENS - len(prompt) - fields.pop("spare")), **fields))

    @rule(which=st.integers(0, 20))
    def abort(self, which):
        self.sim.cancel(self.requests[which % len(self.requests)])

    @rule(drafts=st.booleans())
    def choose_drafts(self, drafts):
        if policy := self.sim.scheduler._draft_policy:
            policy.queries = lambda batch: self.sim.settings.queries if drafts else 1

    @rule()
    def plan(self):
        self.sim.plan()

    @rule()
    def send_a_mask(self):
        self.sim.send_masks(1)

    @rule(replica=st.integers(0, 1))
    def land(self, replica):
        self.sim.land(replica % self.sim.settings.layout.dp)

    @rule(steps=st.integers(1, 8))
    def run(self, steps):
        for _ in range(steps):
            self.sim.step()
            self.no_page_leaks_or_is_in_two_places()

    @rule(meanwhile=st.lists(requests, max_size=1), lost_tokens=st.sampled_from([0, 0, 0, 4]))
    def crash(self, meanwhile, lost_tokens):
        sim, known = self.sim, len(self.sim.failures)
        sim.plan()
        chunks = [len(plan.work.decode_rows) // 4 + len(plan.work.chunks) for queue in sim.in_flight for plan in queue]
        sim.crash()
        self.crashes += 1
        if len(sim.failures) > known:
            assert self.crashes >= 3 and max(chunks) == 1 and len(sim.failures) == known + 1
        for request in meanwhile:
            self.submit(request)
        sim.plan()
        sim.restart((TOKENS - lost_tokens) // sim.settings.page_size)

    @invariant()
    def no_page_leaks_or_is_in_two_places(self):
        for replica in self.sim.scheduler._replicas:
            assert census(replica) == list(range(1, replica._pool.size + 1))
            if replica._snapshots:
                slots = self.sim._slots
                assert snapshot_census(replica) == list(range(slots.rows + 1, slots.rows + slots.snapshots + 1))

    def teardown(self):
        if self.sim:
            loads = self.sim.audit()
            failures = [*self.sim.failures.values(), *(u.failure for us in self.sim.updates.values() for u in us)]
            self.seen.update(failure.partition(":")[0] for failure in failures if failure)
            self.seen.update(preempted=sum(load.preemptions for load in loads))
            if self.sim.settings.draft_tokens:
                drafted = [plan.header.queries > 1 for plan, *_ in self.sim.plans]
                self.seen.update(back_to_drafts=list(pairwise(drafted)).count((False, True)))
            self.seen.update(cached=sum(load.cached_tokens for load in loads))


@pytest.mark.parametrize("examples", [100, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize("has_state", [False, True], ids=["pages alone", "with snapshots"])
def test_any_order_of_events(examples, has_state):
    seen = Counter()

    @seed(examples)
    def machine():
        return Machine(seen, has_state)

    limits = settings(max_examples=examples, stateful_step_count=25, deadline=None, database=None)
    run_state_machine_as_test(machine, settings=limits)
    assert set(+seen) == {"preempted", "cached", "logits", "request", "max_tokens", "back_to_drafts"}, seen
