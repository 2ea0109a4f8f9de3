"""The scheduler without sockets, driven against workers that have no model and check every KV read.

A KV slot holds a digest of all tokens up to its own, and samples and logprobs are functions of that digest.
So a wrong page, position or token either fails a read or changes the answer. With drafts, a
second cache holds digests of the tokens one ahead, and about two in three drafts are right. A request
with a grammar has masks, which are digests too: each sample must come with the one for its own tokens.
Per-request state is a digest that lags, and a ring of the tokens since; it must agree with the KV at each start.
"""

import math
import zlib
from collections import defaultdict, deque
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from latentserve import SamplingParams
from latentserve.parallel.layout import Layout
from latentserve.runtime.messages import Allow, Chunk, Masks, Plan, Result, Scores, Submit, packed_ids
from latentserve.runtime.scheduler.request import SAMPLE_SEED_STRIDE
from latentserve.runtime.scheduler.scheduler import Scheduler
from latentserve.runtime.settings import Settings, StateSlots

VOCAB = 5  # small, so that unrelated requests share pages too
LAST_MASK = b"holds for good"
UNLUCKY_SEED = 10**6  # one in five of its samples has a NaN logprob


def extend(digest, token):
    return zlib.crc32(bytes([token]), digest)


def digests(tokens):
    return list(accumulate(tokens, extend, initial=0))[1:]


def mask_of(digest):
    return digest.to_bytes(4)


def next_token(digest, seed):
    return (digest // 7 + seed) % VOCAB


def logprob(digest, token):
    return -float(digest % 4096 + token)


def is_spoiled(digest, seed):
    return seed == UNLUCKY_SEED and digest % 5 == 0


def best(digest, count):
    return {token: logprob(digest, token) for token in range(count)}


def right_answer(prompt, params):
    """What the updates of a request that runs to its end must add up to."""
    tokens, reason = list(prompt), "length"
    while len(tokens) < len(prompt) + params.max_tokens and reason == "length":
        if is_spoiled(digests(tokens)[-1], params.seed):
            reason = "abort"
            break
        tokens.append(next_token(digests(tokens)[-1], params.seed))
        reason = "stop" if tokens[-1] in (params.stop_token_ids or ()) else "length"
    states, split = digests(tokens)[:-1], len(prompt) - 1
    scores = [logprob(state, token) for state, token in zip(states, tokens[1:], strict=True)]
    return {
        "finish_reason": [reason],
        "tokens": tokens[len(prompt) :],
        "logprobs": scores[split:] if params.logprobs is not None else [],
        "top_logprobs": [best(state, params.logprobs) for state in states[split:] if params.logprobs],
        "prompt_logprobs": scores[:split] if params.prompt_logprobs is not None else [],
        "prompt_top_logprobs": [best(s, params.prompt_logprobs) for s in states[:split] if params.prompt_logprobs],
    }


def _scores(pairs, top):
    tops = [best(digest, top) for digest, _ in pairs]
    return Scores(
        np.array(
            [math.nan if token is None else logprob(digest, token) for digest, token in pairs], np.float32
        ).tobytes(),
        np.array([list(entry) for entry in tops], np.int32).tobytes(),
        np.array([list(entry.values()) for entry in tops], np.float32).tobytes(),
    )


class State(NamedTuple):
    settled: int
    digest: int
    ring: dict  # position % size: token


class StandInWorker:
    def __init__(self, settings, pages, replica, slots=None):
        self._slots, self._states = slots, {}
        self._settings, self._pages, self._replica = settings, pages, replica
        self._kv = {}  # (page, offset): (the digest before, the digest with this token)
        self._draft_kv = {}  # (page, offset): the digest with the next token
        self._tables, self._seeds, self._limits, self._lengths, self._pending = {}, {}, {}, {}, {}
        self._masked, self._masks = {}, {}

    def run(self, plan, following=None):
        header, work, queries = plan.header, plan.work, plan.header.queries
        for admission in work.admissions:
            self._seeds[admission.row], self._tables[admission.row] = admission.seed, {}
            self._limits[admission.row] = admission.prompt_length - 1 + (admission.params.max_tokens or 1)
            self._masked[admission.row] = admission.masked
            self._masks.pop(admission.row, None)
            self._lengths.pop(admission.row, None)
            self._pending.pop(admission.row, None)
            self._states.pop(admission.row, None)
        for row, index, page in np.reshape(work.block_table_changes, (-1, 3)).tolist():
            assert 0 < row <= self._settings.max_running and 0 < page <= self._pages
            self._tables[row][index] = page
        self._copy_states({row: (slot, math.inf) for row, slot in work.state_restores.items()})
        self._masks |= work.masks
        rows = np.frombuffer(work.decode_rows, np.int32).tolist()
        following = following or Masks({}, [])
        self._masks |= following.masks
        skipped = [rows[index] for index in following.skipped]
        runs = [Chunk(row, self._lengths[row], self._pending[row][:queries], True, []) for row in rows] + work.chunks

        assert len({run.row for run in runs}) == len(runs), "a row runs twice"
        live = sum(len(run.tokens) for run in runs)
        assert live == header.live[self._replica] <= min(header.num_tokens, self._settings.max_step_tokens)
        assert not self._settings.draft_tokens or header.drafting[self._replica] == sum(run.sample for run in runs)
        # As on the device, all of a step's writes come before its reads.
        states = [self._write(run) if run.tokens else [] for run in runs]
        for run in runs if self._slots else ():
            self._advance_state(run, settles=run.row not in rows)
        self._copy_states(work.state_saves)
        for target, source in work.page_copies.items():
            for offset in range(self._settings.page_size):
                self._kv[target, offset] = self._kv.get((source, offset))
        tokens, sampled, scored = [], [], []
        for run, own in zip(runs, states, strict=True):
            if written := own[: max(0, self._limits[run.row] - run.start)]:
                assert self._read(run.row, run.start + len(written)) == written[-1], "another row wrote to its page"
            if run.row in skipped:  # its forward pass has run, and leaves garbage in the draft layer's entries
                self._draft_kv |= {self._slot(run.row, run.start + offset): None for offset in range(queries)}
                tokens += [-1] * queries
                sampled += [(0, None)] * queries
                continue
            scored += zip(own, run.targets, strict=False)
            judged = own if run.row in rows else own[-1:] * run.sample
            if run.fork_of is not None:
                judged = states[len(rows) + run.fork_of][-1:]
                assert [self._read(run.row, run.start)] == judged, "a fork has another sequence's KV"
            drawn = [next_token(digest, self._seeds[run.row]) for digest in judged]
            kept = next((at for at in range(1, len(drawn)) if run.tokens[at] != drawn[at - 1]), len(drawn))
            if self._masked[run.row] and run.sample:
                assert self._masks[run.row] in (mask_of(judged[0]), LAST_MASK), "a sample has another token's mask"
                kept = 1
            tokens += drawn[:kept] + [-1] * (len(drawn) - kept)
            seed = self._seeds[run.row]
            sampled += [(each, None if is_spoiled(each, seed) else next_token(each, seed)) for each in judged]
            self._lengths[run.row] = run.start + len(own) - len(drawn) + kept
            if self._settings.draft_tokens:
                self._follow(run, own, drawn if run.row in rows else [*run.tokens[1:], *drawn, run.next_token])
            if run.sample and queries > 1:
                self._pending[run.row] = self._draft(run.row, judged[kept - 1], drawn[kept - 1])
            elif run.sample:  # with stale drafts
                self._pending[run.row] = drawn + [0] * self._settings.draft_tokens
        assert len(sampled) <= header.num_logits and len(scored) <= header.num_scored
        scores = (_scores(pairs, work.top_logprobs) for pairs in (sampled, scored))
        return Result(header.step, self._replica, np.array(tokens, np.int32).tobytes(), *scores)

    def _copy_states(self, copies):
        assert not copies.keys() & {source for source, _ in copies.values()}, "a step's copies run in no fixed order"
        for target, (source, limit) in copies.items():
            assert 0 < target <= self._slots.rows + self._slots.snapshots
            if self._states[source].settled <= limit:
                self._states[target] = self._states[source]

    def _advance_state(self, run, settles):
        assert run.row <= self._slots.rows
        if not run.tokens:
            return
        size, last = 1 + 2 * self._settings.draft_tokens, self._limits[run.row] - 1
        start = min(run.start, last)
        settled, digest, ring = self._states[run.row] if start else State(0, 0, {})
        assert 0 <= start - settled <= size
        for position in range(settled, start):
            digest = extend(digest, ring[position % size])
        assert digest == self._read(run.row, start), f"row {run.row} has another sequence's state at {start}"
        ring = ring | {min(start + offset, last) % size: token for offset, token in enumerate(run.tokens)}
        certain = run.tokens if settles else []
        self._states[run.row] = State(start + len(certain), reduce(extend, certain, digest), ring)

    def _slot(self, row, position):
        """None, the null page, past the row's limit."""
        index, offset = divmod(position, self._settings.page_size)
        return (self._tables[row][index], offset) if position < self._limits[row] else None

    def _read(self, row, length):
        digest = 0
        for position in range(min(length, self._limits[row])):
            before, after = self._kv[self._slot(row, position)]
            assert before == digest, f"row {row} reads another sequence's KV at {position}"
            digest = after
        return digest

    def _write(self, run):
        assert self._lengths.get(run.row, run.start) == run.start, "a row skips or repeats tokens"
        states = list(accumulate(run.tokens, extend, initial=self._read(run.row, run.start)))
        for offset in range(len(run.tokens)):
            self._kv[self._slot(run.row, run.start + offset)] = states[offset], states[offset + 1]
        return states[1:]

    def _follow(self, run, states, following):
        for position in range(min(run.start, self._limits[run.row] - 1)):
            _, wanted = self._kv[self._slot(run.row, position + 1)]
            assert self._draft_kv[self._slot(run.row, position)] == wanted, f"a wrong draft entry at {position}"
        for offset, state in enumerate(states):
            self._draft_kv[self._slot(run.row, run.start + offset)] = extend(state, following[offset])

    def _draft(self, row, digest, sample):
        """The row's next input. Every draft but the last leaves an entry."""
        pending = [sample]
        for depth in range(self._settings.draft_tokens):
            if depth:
                self._draft_kv[self._slot(row, self._lengths[row] + depth - 1)] = None
            digest = extend(digest, pending[-1])
            pending.append((next_token(digest, self._seeds[row]) + (digest % 3 == 0)) % VOCAB)
        return pending


class Simulation:
    def __init__(self, pages=64, tp=1, dp=1, states=None, **changes):
        """`states` are the (rows, snapshots) of a model with per-request state."""
        self._slots = states and StateSlots(rows=states[0], snapshots=states[1], slot_bytes=1)
        fields = dict.fromkeys(Settings.__struct_fields__)  # None for what the scheduler must not need
        fields |= {
            "layout": Layout(tp, dp),
            "max_running": 8,
            "max_step_tokens": 16,
            "page_size": 4,
            "prefix_cache": True,
        }
        fields |= {
            "graph_rows": [],
            "graph_tokens": [],
            "draft_tokens": 0,
            "always_draft_rows": 16,
            "overlap_tokens": 0,
        }
        self.settings, self._pages = Settings(**fields | changes), pages
        self.scheduler = Scheduler(self.settings, pages)
        self.scheduler.resume(pages, self._slots)
        self._start_workers()
        self.owed_masks, self._masks_left = deque(), {}
        self.failures = {}  # of restarts, by request
        self.plans, self.updates, self._asked, self._cancelled = [], defaultdict(list), [], set()

    def submit(self, prompt, max_tokens, client=b"", masked=False, **fields):
        """Returns its first sample. `masked` may be the number of its masks, of which the last holds for good."""
        first = len(self._asked)
        params = SamplingParams(**{"max_tokens": max_tokens, "seed": first, "logprobs": 0} | fields)
        for index in range(params.n):
            seed = (params.seed + index * SAMPLE_SEED_STRIDE) % 2**64
            self._asked.append((prompt, msgspec.structs.replace(params, seed=seed)))
            self._masks_left[first + index] = math.inf if masked is True else max(0, masked - 1)
        mask = None if not masked else LAST_MASK if masked is not True and masked == 1 else mask_of(digests(prompt)[-1])
        submit = Submit(first, packed_ids(prompt), params, client=client, mask=mask, mask_is_last=mask == LAST_MASK)
        self._note_failures(self.scheduler.submit(submit))
        return first

    def cancel(self, request):
        self._cancelled.add(request)
        self.scheduler.cancel(request)

    def crash(self):
        """The workers are lost, with their KV and the steps in flight."""
        self._note_failures(self.scheduler.halt())
        self._workers, self.in_flight = None, [deque() for _ in self.in_flight]

    def restart(self, pages=None):
        self._pages = pages or self._pages
        self._note_failures(self.scheduler.resume(self._pages, self._slots))
        self._start_workers()

    def _start_workers(self):
        self._workers = [
            StandInWorker(self.settings, self._pages, at, self._slots) for at in range(self.settings.replicas)
        ]
        self.in_flight = [deque() for _ in self._workers]
        self.following = {}  # by step, the masks of each replica

    def _note_failures(self, updates):
        for update in updates:
            assert update.id not in self._cancelled and not any(each.finish_reason for each in self.updates[update.id])
            self.failures[update.id] = update.failure
            self._cancelled.add(update.id)

    def plan(self):
        while plans := self.scheduler.masks() or self.scheduler.plan():
            if not isinstance(plans[0], Plan):
                assert [masks is not None for masks in plans] == [plan.work.masks_follow for plan in self.plans[-1]]
                self.following[self.scheduler.last_step] = plans
                continue
            plans = msgspec.msgpack.decode(msgspec.msgpack.encode(plans), type=list[Plan])
            assert all(plan.header == plans[0].header for plan in plans) and any(plans[0].header.live)
            assert self._workers, "a step was planned with no workers"
            self.plans.append(plans)
            for queue, plan in zip(self.in_flight, plans, strict=True):
                queue.append(plan)
                assert len(queue) <= 2

    def land(self, replica):
        """Run the replica's oldest step, if it has one that awaits no masks, and commit the result."""
        if self.in_flight[replica]:
            plan = self.in_flight[replica][0]
            if plan.work.masks_follow and plan.header.step not in self.following:
                return
            masks = self.following[plan.header.step][replica] if plan.work.masks_follow else None
            for update in self.scheduler.commit(self._workers[replica].run(self.in_flight[replica].popleft(), masks)):
                assert update.id not in self._cancelled
                self.updates[update.id].append(update)
                prompt, _ = self._asked[update.id]
                if self._masks_left[update.id] and not update.finish_reason:
                    self._masks_left[update.id] -= 1
                    last = not self._masks_left[update.id]
                    tokens = [*prompt, *(token for each in self.updates[update.id] for token in each.tokens)]
                    self.owed_masks.append(Allow(update.id, LAST_MASK if last else mask_of(digests(tokens)[-1]), last))

    def send_masks(self, most=None):
        for _ in list(self.owed_masks)[:most]:
            self.scheduler.allow(self.owed_masks.popleft())

    def step(self):
        """False once there is nothing to run."""
        self.send_masks()
        self.plan()
        busy = any(self.in_flight)
        for replica in range(self.settings.replicas):
            self.land(replica)
        return busy

    def finish(self):
        """Run to the end. Every answer is right as far as it went, and all rows and pages are back."""
        assert not all(self.step() for _ in range(20_000)), "the scheduler makes no progress"
        for request, asked in enumerate(self._asked):
            for field, right in right_answer(*asked).items():
                values = (getattr(update, field) for update in self.updates[request])
                got = [item for value in values if value for item in ([value] if isinstance(value, str) else value)]
                assert got == (right[: len(got)] if request in self._cancelled else right), (request, field)
        loads = self.scheduler.load()
        assert all(load.running == load.waiting == load.kv_tokens_in_use == 0 for load in loads)
        return loads

    def audit(self):
        """`finish`, then fill each replica's whole pool at once: a page that is free twice fails a read."""
        loads = self.finish()
        for replica in range(self.settings.replicas):
            self.submit([VOCAB + replica] * (self._pages * self.settings.page_size - 1), 1)
        self.finish()
        return loads
