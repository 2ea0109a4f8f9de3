"""One replica's queue, rows and KV pages, and the planning of its steps: continuous batching with chunked prefill.

Pages and rows are reused at once, even with a step in flight that still touches them: the device runs
steps in order, so the old step is done with them before the new one starts. For the same reason a prompt's pages
enter the prefix cache when their chunk is planned: within a step, too, each layer writes its KV before it reads any.

A request whose prompt another finishes in the same step *forks* from that one. It computes nothing: it shares the
full pages, gets a copy of the last, and samples from the same hidden state.

With speculative decoding, only the device knows how far a step in flight takes a row. Pages are given for the
furthest that it can go, but not past the request's end, where the device writes to the null page instead.

A request with a grammar needs a mask for each token, which the tokenizer makes from the token before. Its row is
planned ahead like any other, and the mask follows the plan: the workers run the forward pass, and wait only to sample.
"""

import math
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import numpy as np

from latentserve.protocol import Load
from latentserve.runtime.messages import ANY_POSITION, Admission, Allow, Chunk, Masks, Work
from latentserve.runtime.settings import Settings, StateSlots

from .pages import PagePool, RadixNode
from .preemption import least_deserving, victims
from .request import Request, Running
from .routed_experts import RoutedExpertsCache
from .snapshots import Snapshots
from .waiting import WaitingQueue

STEPS_IN_FLIGHT = 2
MASK_PATIENCE = 0.01  # seconds from a token's commit, after which the next step samples without that row
ROW_WORK = 1024  # a decode row's projections and experts cost about as much as attention over this many tokens
ADMISSION_ENTRIES = 1 << 16  # of biases, stop tokens and histories in one step, which a worker unpacks on the host

Key = TypeVar("Key")


@dataclass
class InFlightStep:
    """One replica's part of a step whose result has not come, and who asked for each part of it."""

    work: Work
    queries: int  # of a decode row
    rows: np.ndarray  # that decode
    decoding: list[Running]  # one for each of those
    prefilling: list[Running] = field(default_factory=list)  # one for each chunk
    masked: list[Running] = field(default_factory=list)  # those that sample under a mask
    forkable: dict[Hashable, int] = field(default_factory=dict)  # by `prompt_key`: the chunk that ends that prompt
    unmasked: list[int] = field(default_factory=list)  # indices of `decoding` whose masks are to follow

    @property
    def masks_due(self) -> float:
        """Until when those are worth waiting for."""
        awaited = map(self.decoding.__getitem__, self.unmasked)
        return max((each.mask_due for each in awaited if each.is_current and not each.has_mask), default=0.0)


def _count_down(counts: Counter[Key], key: Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _entries(admission: Admission) -> int:
    params = admission.params
    return len(params.logit_bias or ()) + len(params.stop_token_ids or ()) + len(admission.history)


class Replica:
    def __init__(self, settings: Settings, pages: int) -> None:
        self._settings = settings
        self._page_size = settings.page_size
        self._drafts = settings.draft_tokens
        self._lookahead = min(self._drafts, 1)  # the draft layer's KV entry i is made from token i + 1
        self._forks = settings.prefix_cache and not self._drafts  # so with drafts, samples differ in their last entry
        self._allocate(pages, None)
        self._waiting = WaitingQueue()
        self._running: dict[int, Running] = {}  # by row, oldest first
        self._client_rows: Counter[bytes] = Counter()  # none is 0
        self._priority_rows: Counter[int] = Counter()
        self._stop_token_rows: Counter[frozenset[int]] = Counter()
        # Those with part of their prompt still to schedule: one at most, but for chunks that end at a snapshot.
        self._chunked: list[Running] = []
        self._block_table_changes: dict[tuple[int, int], int] = {}  # (row, index): page, not yet sent
        self._top_logprobs: dict[int, int] = {}  # for each row that wants any logprobs: how many top ones
        self._masked_rows: set[int] = set()  # whose next sample needs a mask that the workers lack
        self.totals = Load(kv_tokens=pages * settings.page_size)

        rows = settings.max_running + 1
        # False in three cases: the row is free, its prefill has chunks to go, or it sits out steps until a mask comes.
        self._can_decode = np.zeros(rows, bool)
        # By row, in tokens.
        self._seq_lens = np.zeros(rows, np.int64)  # KV once the steps in flight land, if they accept no draft
        self._allocated_lens = np.zeros(rows, np.int64)  # KV that its block table has slots for
        self._max_seq_lens = np.zeros(rows, np.int64)  # KV after its last step: all but its last token

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def load(self) -> Load:
        return msgspec.structs.replace(
            self.totals,
            running=len(self._running),
            waiting=len(self._waiting),
            kv_tokens_in_use=(self._pool.size - self._pool.available) * self._page_size,
            kv_tokens_cached=self._pool.cached * self._page_size,
        )

    @property
    def batch(self) -> int:
        return len(self._running)

    @property
    def reports_logprobs(self) -> bool:
        return bool(self._top_logprobs)

    def may_stop_at(self, tokens: list[int]) -> bool:
        """False only if none of them stops a running request. Most often all have the same stop tokens."""
        return len(self._stop_token_rows) != 1 or not next(iter(self._stop_token_rows)).isdisjoint(tokens)

    # What placement asks.

    @property
    def work(self) -> int:
        """What a decode step of all its requests would cost, in tokens of context."""
        return ROW_WORK * len(self) + self._waiting.tokens + int(self._allocated_lens.sum())

    @property
    def prefill_backlog(self) -> int:
        return self._waiting.uncached_tokens + sum(map(self._unplanned, self._chunked))

    @property
    def can_decode(self) -> bool:
        return bool(self._decodes().any())

    @property
    def must_prefill(self) -> bool:
        """It has begun a prompt, or one waits that is more urgent than a running request."""
        top = self._waiting.top_priority
        return bool(self._chunked) or (top is not None and any(top < priority for priority in self._priority_rows))

    def uncached_tokens(self, request: Request) -> int:
        return len(request.tokens) - len(self._reusable(self._match_prefix(request))) * self._page_size

    # Requests coming and going.

    def add(self, request: Request) -> None:
        self._waiting.add(request)
        self.totals.prompt_tokens += request.prompt_length

    def remove(self, request: Request) -> None:
        """The one way that a request gives back its row and pages."""
        running = request.running
        if running is None:
            self._waiting.remove(request)
            return
        request.running = None
        running.quick_length = 0
        if running in self._chunked:
            self._chunked.remove(running)
        if self._snapshots:
            self._snapshots.leave(running)
        row = running.row
        del self._running[row]
        _count_down(self._client_rows, request.client)
        _count_down(self._priority_rows, request.params.priority)
        _count_down(self._stop_token_rows, request.stop_tokens)
        self._top_logprobs.pop(row, None)
        self._masked_rows.discard(row)
        self._can_decode[row] = False
        self._allocated_lens[row] = 0
        self._free_rows.append(row)
        for index in range(len(running.block_table)) if self._block_table_changes else ():
            self._block_table_changes.pop((row, index), None)
        self._pool.release(running.radix_path, running.block_table[len(running.radix_path) :])

    def preempt(self, request: Request) -> None:
        """It goes to the head of its client's queue, and will be recomputed from its confirmed tokens."""
        self.remove(request)
        request.preempted = True
        request.uncached_tokens = len(request.tokens)
        if not request.is_promoted:
            request.priority = request.params.priority
        self._waiting.add(request)

    def reset(self, pages: int, states: StateSlots | None) -> None:
        """The workers' rows and KV count for nothing any more."""
        for running in reversed(list(self._running.values())):
            self.preempt(running.request)
        self._allocate(pages, states)
        self._block_table_changes = {}
        self.totals.kv_tokens = pages * self._page_size

    def _allocate(self, pages: int, states: StateSlots | None) -> None:
        self._has_state = bool(states)
        self._free_rows = list(range(states.rows if states else self._settings.max_running, 0, -1))  # row 0 is null
        self._snapshots = Snapshots(self._settings, states) if states and self._settings.prefix_cache else None
        self._pool = PagePool(pages, self._snapshots.forget) if self._snapshots else PagePool(pages)
        shape = self._settings.routed_experts
        self.routed_experts = RoutedExpertsCache(shape, pages, self._page_size) if shape else None

    # Planning.

    def schedule(self, queries: int, only: Request | None = None, *, admit: bool = True) -> InFlightStep:
        """Decode rows first, then prefill chunks up to the step's token budget. `only` keeps all others waiting."""
        preemptions = self.totals.preemptions
        rows = self._schedule_decodes(queries - 1)
        step = InFlightStep(
            work=Work(), queries=queries, rows=rows, decoding=list(map(self._running.__getitem__, rows.tolist()))
        )
        work = step.work
        admit = admit and self.totals.preemptions == preemptions
        if admit and not only:
            self._interrupt_prefill()

        self._schedule_prefills(step, only, admit=admit)
        self._waiting.put_back()
        if self.totals.preemptions != preemptions:  # a newcomer may have the row and the pages of one that decoded
            step.decoding = [running for running in step.decoding if running.is_current]
            step.rows = np.array([running.row for running in step.decoding], np.intp)
        if self._snapshots:
            doubt = (STEPS_IN_FLIGHT - 1) * self._drafts
            self._snapshots.save_decodes(step.decoding, step.rows, self._seq_lens[step.rows] - 1, doubt, queries, work)
        if self._masked_rows:
            self._attach_masks(step)
        work.decode_rows = step.rows.astype(np.int32).tobytes()
        work.top_logprobs = max(self._top_logprobs.values(), default=0)
        return step

    def take_block_table_changes(self) -> list[int]:
        """As flat triples: row, index in its block table, page."""
        changes = self._block_table_changes
        self._block_table_changes = {}
        return [value for (row, index), page in changes.items() for value in (row, index, page)]

    def _schedule_prefills(self, step: InFlightStep, only: Request | None, *, admit: bool) -> None:
        """Prompts that are under way keep half of the budget, and the one with the least to go has it first."""
        work = step.work
        budget = self._settings.max_step_tokens - len(step.rows) * step.queries
        reserved = budget - budget // 2
        under_way = sorted(self._chunked, key=self._unplanned, reverse=True)
        entries = 0
        while budget or not under_way:  # forks need no budget
            room, overtaken = (max(0, budget - reserved), under_way[0]) if under_way else (budget, None)
            if admit and entries < ADMISSION_ENTRIES and (running := self._admit(step, only, room, overtaken)):
                entries += _entries(work.admissions[-1])
                under_way = [each for each in under_way if each.is_current]
            elif under_way:
                running = under_way.pop()
            else:
                break
            is_cut_short = self._unplanned(running) > budget
            chunk = self._next_chunk(running, budget, work)
            if not chunk.tokens:
                self._fork(running, chunk, step)
            elif chunk.sample and self._forks and self._waiting.top_priority is not None:
                step.forkable[running.request.prompt_key] = len(work.chunks)
            step.prefilling.append(running)
            work.chunks.append(chunk)
            budget = 0 if is_cut_short else budget - len(chunk.tokens)
            if chunk.sample and running.request.masked:
                self._masked_rows.add(running.row)
                self._use_mask(running, step, work.masks)

    def _unplanned(self, running: Running) -> int:
        """The tokens of its prompt that no step has yet."""
        return len(running.request.tokens) - int(self._seq_lens[running.row])

    def _decodes(self) -> np.ndarray:
        return self._can_decode & (self._seq_lens < self._max_seq_lens)

    def _schedule_decodes(self, drafts: int) -> np.ndarray:
        """The rows that decode in this step. Each gets the pages that it may write, by preemption if need be."""
        decodes = self._decodes()
        self._seq_lens += decodes
        reach = self._seq_lens  # the slots that a row can have written after this step
        if self._drafts:  # those that steps in flight may accept, k to verify, and k - 1 more to draft from
            ahead = (STEPS_IN_FLIGHT - 1) * self._drafts + max(2 * drafts - 1, 0)
            reach = np.minimum(reach + ahead, self._max_seq_lens)
        while len(short := (decodes & (reach > self._allocated_lens)).nonzero()[0]):
            if len(short) <= self._pool.available:
                self._extend_by_a_page(short)
            else:
                victim = least_deserving(self._running.values(), self._client_rows)
                self._give_way(victim)
                decodes[victim.row] = False
        return decodes.nonzero()[0]

    def accept_drafts(self, rows: np.ndarray, accepted: np.ndarray) -> None:
        """These rows' oldest step in flight has landed, and accepted so many of their drafts."""
        self._seq_lens[rows] += accepted

    def _give_way(self, victim: Running) -> None:
        self.preempt(victim.request)
        self.totals.preemptions += 1

    def _interrupt_prefill(self) -> None:
        """A long prompt gives way to a more urgent request. Its pages so far stay in the prefix cache."""
        top = self._waiting.top_priority
        for running in self._chunked[:]:
            if top is not None and top < running.request.params.priority and not running.request.is_promoted:
                self._give_way(running)

    def _admit(
        self, step: InFlightStep, only: Request | None, budget: int, overtaken: Running | None
    ) -> Running | None:
        """Give the next waiting request a row, and pages for its known tokens and first drafts, if there is room.

        While an `overtaken` prompt waits for its next chunk, only those start that fit the budget whole.
        """
        request = only or self._next_waiting(step, budget, overtaken)
        if not request or not self._waiting.is_ready(request) or (only and self._awaits_snapshot(only, step)):
            return None
        may_preempt = not only and self._may_preempt(request)
        if not self._free_rows and not may_preempt:
            return None
        forked = self._match_fork(request, step)
        if forked is None and not budget:
            return None
        matched = self._match_prefix(request) if forked is None else forked
        path = self._reusable(matched) if forked is None else forked
        restores = forked is None and path and self._snapshots
        if overtaken and forked is None and len(request.tokens) - len(path) * self._page_size > budget:
            return None
        drafted = min(len(request.tokens) + self._drafts, request.final_length) - 1
        new_pages = self._settings.pages_for(max(len(request.tokens), drafted)) - len(path)
        evictable_hits = sum(not node.ref_count for node in path)
        # A spare page for each running row keeps the newcomer from being preempted at once.
        missing = new_pages + evictable_hits + len(self._running) - self._pool.available
        displaced: list[Running] = []
        if missing > 0 or not self._free_rows:
            displaced = self._displace(request, missing, path, step) if may_preempt else []
            if not displaced:
                return None

        self._waiting.admit(request)
        self._pool.hold(path)
        snapshot = self._snapshots.restore(path[-1]) if restores and self._snapshots else 0
        for victim in displaced:
            self._give_way(victim)
        running = self._start(request, path, new_pages, is_fork=forked is not None)
        if snapshot:
            step.work.state_restores[running.row] = snapshot
        if self._snapshots and request.uses_cache:
            self._snapshots.enter(running, int(self._seq_lens[running.row]), len(matched) * self._page_size)
        params = request.params
        penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        admission = Admission(
            row=running.row,
            params=params,
            seed=request.seed,
            prompt_length=request.prompt_length,
            history=request.tokens.tolist() if penalised else [],
            masked=request.masked,
        )
        step.work.admissions.append(admission)
        return running

    def _next_waiting(self, step: InFlightStep, budget: int, overtaken: Running | None) -> Request | None:
        """One that awaits a snapshot lets its equals pass, as long as they leave it a row."""
        waiting = self._waiting
        passed = waiting.passed_over
        while True:
            request = waiting.first_short(budget, overtaken.request) if overtaken else waiting.first(self._client_rows)
            if not request or (
                passed and (request.priority != passed[0].priority or len(self._free_rows) <= len(passed))
            ):
                return None
            if not self._awaits_snapshot(request, step):
                return request
            waiting.pass_over(request)

    def _awaits_snapshot(self, request: Request, step: InFlightStep) -> bool:
        """Whether it would start from one that this step has yet to save."""
        if not self._snapshots or not step.work.state_saves or self._match_fork(request, step) is not None:
            return False
        path = self._reusable(self._match_prefix(request))
        return bool(path) and path[-1].snapshot in step.work.state_saves

    def _may_preempt(self, request: Request) -> bool:
        """A quick test that spares the search for victims while one client has all rows."""
        less_urgent = max(self._priority_rows, default=request.priority) > request.priority
        return less_urgent or max(self._client_rows.values(), default=0) > self._client_rows[request.client] + 1

    def _displace(self, request: Request, missing: int, path: list[RadixNode], step: InFlightStep) -> list[Running]:
        """The first of its victims that together free a row and the `missing` pages; none if all are too few."""
        spared = set(step.prefilling)  # others may count on the pages of their chunks
        candidates = [running for running in self._running.values() if running not in spared]
        released = Counter(dict.fromkeys(path, -1))  # the request itself will hold these
        displaced = []
        for victim in victims(request, candidates, self._client_rows):
            displaced.append(victim)
            released.update(victim.radix_path)
            still_held = sum(released[node] < node.ref_count for node in victim.radix_path)
            missing -= len(victim.block_table) - still_held + 1  # and its spare page
            if missing <= 0:
                return displaced
        return []

    def _start(self, request: Request, path: list[RadixNode], new_pages: int, *, is_fork: bool) -> Running:
        if not request.preempted:
            request.tokens = request.tokens[:]
            request.queue_seconds = time.monotonic() - request.arrived
        row = self._free_rows.pop()
        block_table = [node.page for node in path] + [self._pool.allocate() for _ in range(new_pages)]
        running = Running(request=request, row=row, block_table=block_table, radix_path=path)
        running.quick_length = 0 if request.params.logprobs else request.final_length
        request.running = self._running[row] = running
        self._client_rows[request.client] += 1
        self._priority_rows[request.params.priority] += 1
        self._stop_token_rows[request.stop_tokens] += 1
        self._block_table_changes.update(((row, index), page) for index, page in enumerate(block_table))
        self._allocated_lens[row] = len(block_table) * self._page_size
        cached = min(len(path), request.reusable_pages(self._page_size)) * self._page_size  # the same if it forks
        self._seq_lens[row] = len(request.tokens) if is_fork else cached
        self._max_seq_lens[row] = request.final_length - 1
        if len(request.tokens) == request.prompt_length:  # a longer match after a preemption may be its own work
            request.cached_tokens = min(cached, request.cached_tokens) if request.preempted else cached
        top = max(request.params.logprobs or 0, request.params.prompt_logprobs or 0)
        if top or request.wants_logprobs:
            self._top_logprobs[row] = top
        return running

    def _next_chunk(self, running: Running, budget: int, work: Work) -> Chunk:
        """Chunked prefill: as much of the request's known tokens as the budget allows."""
        request = running.request
        start = int(self._seq_lens[running.row])
        end = min(start + budget, len(request.tokens))
        if self._snapshots:
            end = self._snapshots.chunk_end(running, start, end)
            self.cache_prefix(running, start)  # it may have computed pages that the tree has, for want of a snapshot
        last = end == len(request.tokens)
        self._seq_lens[running.row] = end
        self._can_decode[running.row] = last
        self._chunked = [each for each in self._chunked if each is not running] + [running] * (not last)
        self.cache_prefix(running, end, planned=True)
        if self._snapshots:
            self._snapshots.save_chunk(running, end, None if last else self._node_ending_at(running, end), work)
        return Chunk(
            row=running.row,
            start=start,
            tokens=request.tokens[start:end].tolist(),
            sample=last and end < request.final_length,
            targets=request.tokens[start + 1 : end + 1].tolist() if request.unscored else [],
            next_token=0 if last else request.tokens[end],
            embeds=request.embeds_between(start, end),
        )

    def _extend_by_a_page(self, rows: np.ndarray) -> None:
        for row in rows.tolist():
            block_table = self._running[row].block_table
            page = self._block_table_changes[row, len(block_table)] = self._pool.allocate()
            block_table.append(page)
        self._allocated_lens[rows] += self._page_size

    # The prefix cache.

    def _match_prefix(self, request: Request) -> list[RadixNode]:
        pages = request.reusable_pages(self._page_size)
        return self._pool.match_prefix(request.page_keys(self._page_size, self._lookahead, pages))

    def _reusable(self, path: list[RadixNode]) -> list[RadixNode]:
        return self._snapshots.restorable(path) if self._snapshots else path

    def _node_ending_at(self, running: Running, end: int) -> RadixNode | None:
        """The tree's node for the request's page that ends there, whether or not the request holds it."""
        depth, rest = divmod(end, self._page_size)
        held = running.radix_path[:depth]
        keys = (running.request.page_key(self._page_size, self._lookahead, at) for at in range(len(held), depth))
        path = held + self._pool.match_prefix(keys, after=held[-1] if held else None)
        return path[-1] if not rest and len(path) == depth and path[-1].parent else None

    def _match_fork(self, request: Request, step: InFlightStep) -> list[RadixNode] | None:
        """All its full pages, if it can fork in this step."""
        if not step.forkable or request.unscored or not request.params.max_tokens:
            return None
        if request.prompt_key not in step.forkable:
            return None
        pages = len(request.tokens) // self._page_size
        path = self._pool.match_prefix(request.page_keys(self._page_size, 0, pages))
        return path if len(path) == pages else None

    def _fork(self, running: Running, chunk: Chunk, step: InFlightStep) -> None:
        chunk.fork_of = step.forkable[running.request.prompt_key]
        source = step.prefilling[chunk.fork_of]
        if chunk.start % self._page_size:
            step.work.page_copies[running.block_table[-1]] = source.block_table[-1]
        if self._has_state:
            step.work.state_saves[running.row] = source.row, ANY_POSITION

    def cache_prefix(self, running: Running, computed: int, *, planned: bool = False) -> None:
        """Insert its full pages within the first `computed` tokens, as far as the tokens of their keys are known.

        A page that is only `planned` is still to be written, so it cannot be traded for the tree's equal.
        """
        request = running.request
        if not self._settings.prefix_cache or not request.uses_cache:
            return
        path = running.radix_path
        end = min(computed, len(request.tokens) - self._lookahead) // self._page_size
        while (index := len(path)) < end:
            key = request.page_key(self._page_size, self._lookahead, index)
            if planned and self._pool.has_child(path, key):
                return
            page = self._pool.insert(path, key, running.block_table[index])
            if page != running.block_table[index]:
                running.block_table[index] = page
                self._block_table_changes[running.row, index] = page

    def discard_prefix(self, running: Running) -> None:
        self._pool.discard(running.radix_path)

    # Grammar masks. Each token goes round: `_use_mask`, `await_mask`, `receive_mask`.

    def _attach_masks(self, step: InFlightStep) -> None:
        for index, running in enumerate(step.decoding):
            if running.row in self._masked_rows:
                if running.has_mask:
                    self._use_mask(running, step, step.work.masks)
                else:
                    step.unmasked.append(index)
        step.work.masks_follow = bool(step.unmasked)

    def take_masks(self, step: InFlightStep) -> Masks:
        """For the step's unmasked rows. One whose mask has not come is taken out of the step, and waits for it."""
        masks = Masks({}, [])
        for index in step.unmasked:
            running = step.decoding[index]
            if running.is_current and running.has_mask:
                self._use_mask(running, step, masks.masks)
                continue
            masks.skipped.append(index)
            if running.is_current:
                step.decoding[index] = Running(running.request, running.row, [], [])  # which is not current
                self._seq_lens[running.row] -= 1
                self._can_decode[running.row] = False
        return masks

    def _use_mask(self, running: Running, step: InFlightStep, masks: dict[int, bytes]) -> None:
        request = running.request
        assert request.mask
        masks[running.row] = request.mask
        if request.mask_is_last:
            self._masked_rows.remove(running.row)
            return
        step.masked.append(running)
        running.has_mask = False
        running.mask_due = math.inf
        self._can_decode[running.row] = not request.mask_was_late

    def await_mask(self, running: Running) -> None:
        """Its masked sample is confirmed, and the tokenizer is about to make the next mask."""
        running.request.mask = None
        running.mask_due = time.monotonic() + MASK_PATIENCE

    def receive_mask(self, request: Request, allow: Allow) -> None:
        running = request.running
        if not running:
            self._waiting.remove(request)
        request.mask = allow.mask
        request.mask_is_last = allow.last
        if not running:
            return self._waiting.add(request)
        request.mask_was_late = time.monotonic() > running.mask_due  # then no step waits for the next
        running.has_mask = True
        self._can_decode[running.row] = True
