"""The planning of one replica's steps: continuous batching with chunked prefill.

With speculative decoding, only the device knows how far a step in flight takes a row. Pages are given for the
furthest that it can go, but not past the request's end, where the device writes to the null page instead.
"""

import time

import msgspec
import numpy as np

from latentserve.protocol import Load
from latentserve.runtime.messages import ANY_POSITION, Admission, Chunk, Work
from latentserve.runtime.settings import Settings, StateSlots

from .admission import AdmissionPolicy, Newcomer
from .batch import RunningBatch
from .masks import GrammarMasks
from .pages import PagePool
from .preemption import least_deserving
from .prefix_cache import PrefixCache
from .request import Request, Running
from .routed_experts import RoutedExpertsCache
from .snapshots import Snapshots
from .step import STEPS_IN_FLIGHT, InFlightStep
from .waiting import WaitingQueue

ROW_WORK = 1024  # a decode row's projections and experts cost about as much as attention over this many tokens
ADMISSION_ENTRIES = 1 << 16  # of biases, stop tokens and histories in one step, which a worker unpacks on the host


def _admission(running: Running) -> Admission:
    request = running.request
    params = request.params
    penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    return Admission(
        row=running.row,
        params=params,
        seed=request.seed,
        prompt_length=request.prompt_length,
        history=request.tokens.tolist() if penalised else [],
        masked=request.masked,
    )


def _entries(admission: Admission) -> int:
    params = admission.params
    return len(params.logit_bias or ()) + len(params.stop_token_ids or ()) + len(admission.history)


class Replica:
    def __init__(self, settings: Settings, pages: int) -> None:
        self._settings = settings
        self._page_size = settings.page_size
        self._drafts = settings.draft_tokens
        self._waiting = WaitingQueue()
        # Those with part of their prompt still to schedule: one at most, but for chunks that end at a snapshot.
        self._chunked: list[Running] = []
        self.totals = Load(kv_tokens=pages * settings.page_size)
        self._allocate(pages, None)

    def __len__(self) -> int:
        return len(self._waiting) + len(self.batch.running)

    def load(self) -> Load:
        return msgspec.structs.replace(
            self.totals,
            running=len(self.batch.running),
            waiting=len(self._waiting),
            kv_tokens_in_use=(self._pool.size - self._pool.available) * self._page_size,
            kv_tokens_cached=self._pool.cached * self._page_size,
        )

    # What placement asks.

    @property
    def work(self) -> int:
        """What a decode step of all its requests would cost, in tokens of context."""
        return ROW_WORK * len(self) + self._waiting.tokens + int(self.batch.allocated_lens.sum())

    @property
    def prefill_backlog(self) -> int:
        return self._waiting.uncached_tokens + sum(map(self.batch.unplanned, self._chunked))

    @property
    def can_decode(self) -> bool:
        return bool(self.batch.decodes().any())

    @property
    def must_prefill(self) -> bool:
        """It has begun a prompt, or one waits that is more urgent than a running request."""
        top = self._waiting.top_priority
        return bool(self._chunked) or (top is not None and any(top < priority for priority in self.batch.priority_rows))

    def uncached_tokens(self, request: Request) -> int:
        return len(request.tokens) - len(self.prefix_cache.match_prefix(request).path) * self._page_size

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
        self.prefix_cache.catch_up(running)
        if running in self._chunked:
            self._chunked.remove(running)
        if self._snapshots:
            self._snapshots.leave(running)
        self.masks.leave(running)
        self.batch.remove(running)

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
        for running in reversed(list(self.batch.running.values())):
            self.preempt(running.request)
        self._allocate(pages, states)
        self.totals.kv_tokens = pages * self._page_size

    def _allocate(self, pages: int, states: StateSlots | None) -> None:
        """All that refers to rows or pages. It is made anew at each `reset`, so nobody else may keep a part of it."""
        self._has_state = bool(states)
        self._snapshots = Snapshots(self._settings, states) if states and self._settings.prefix_cache else None
        self._pool = PagePool(pages, self._snapshots.forget) if self._snapshots else PagePool(pages)
        rows = states.rows if states else self._settings.max_running
        self.batch = RunningBatch(rows, self._page_size, self._settings.queries, self._pool)
        self.prefix_cache = PrefixCache(self._settings, self._pool, self.batch, has_state=self._has_state)
        self.masks = GrammarMasks(self.batch, self._waiting)
        self._admission = AdmissionPolicy(self._settings, self._waiting, self.batch, self._pool, self.prefix_cache)
        shape = self._settings.routed_experts
        self.routed_experts = RoutedExpertsCache(shape, pages, self._page_size) if shape else None

    # Planning.

    def schedule(self, queries: int, only: Request | None = None, *, admit: bool = True) -> InFlightStep:
        """Decode rows first, then prefill chunks up to the step's token budget. `only` keeps all others waiting."""
        preemptions = self.totals.preemptions
        rows = self._schedule_decodes(queries - 1)
        step = InFlightStep(
            work=Work(), queries=queries, rows=rows, decoding=list(map(self.batch.running.__getitem__, rows.tolist()))
        )
        work = step.work
        admit = admit and self.totals.preemptions == preemptions
        if self._chunked or self._waiting:
            if admit and not only:
                self._interrupt_prefill()
            self._schedule_prefills(step, only, admit=admit)
            self._waiting.put_back()
        if self.totals.preemptions != preemptions:  # a newcomer may have the row and the pages of one that decoded
            step.decoding = [running for running in step.decoding if running.is_current]
            step.rows = np.array([running.row for running in step.decoding], np.intp)
        if self._snapshots:
            doubt = (STEPS_IN_FLIGHT - 1) * self._drafts
            least = self.batch.seq_lens[step.rows] - 1
            self._snapshots.save_decodes(step, least, doubt, self.prefix_cache.catch_up)
        if self.masks.rows:
            self.masks.attach(step)
        work.decode_rows = step.rows.astype(np.int32).tobytes()
        work.top_logprobs = max(self.batch.top_logprobs.values(), default=0)
        return step

    def _schedule_prefills(self, step: InFlightStep, only: Request | None, *, admit: bool) -> None:
        """Prompts that are under way keep half of the budget, and the one with the least to go has it first."""
        work = step.work
        budget = self._settings.max_step_tokens - len(step.rows) * step.queries
        reserved = budget - budget // 2
        under_way = sorted(self._chunked, key=self.batch.unplanned, reverse=True)
        entries = 0
        while budget or not under_way:  # forks need no budget
            room, overtaken = (max(0, budget - reserved), under_way[0]) if under_way else (budget, None)
            may_admit = admit and entries < ADMISSION_ENTRIES
            if may_admit and (newcomer := self._admission.choose(step, only, room, overtaken)):
                running = self._admit(newcomer, work)
                entries += _entries(work.admissions[-1])
                under_way = [each for each in under_way if each.is_current]
            elif under_way:
                running = under_way.pop()
            else:
                break
            is_cut_short = self.batch.unplanned(running) > budget
            chunk = self._next_chunk(running, budget, work)
            if not chunk.tokens:
                self._fork(running, chunk, step)
            elif chunk.sample and self.prefix_cache.forks and self._waiting.top_priority is not None:
                step.forkable[running.request.prompt_key] = len(work.chunks)
            step.prefilling.append(running)
            work.chunks.append(chunk)
            budget = 0 if is_cut_short else budget - len(chunk.tokens)
            if chunk.sample and running.request.masked:
                self.masks.enter(running, step)

    def _schedule_decodes(self, drafts: int) -> np.ndarray:
        """The rows that decode in this step. Each gets the pages that it may write, by preemption if need be."""
        batch = self.batch
        decodes = batch.decodes()
        batch.seq_lens += decodes
        reach = batch.seq_lens  # the slots that a row can have written after this step
        if self._drafts:  # those that steps in flight may accept, k to verify, and k - 1 more to draft from
            ahead = (STEPS_IN_FLIGHT - 1) * self._drafts + max(2 * drafts - 1, 0)
            reach = np.minimum(reach + ahead, batch.max_seq_lens)
        while len(short := (decodes & (reach > batch.allocated_lens)).nonzero()[0]):
            if len(short) <= self._pool.available:
                batch.extend_by_a_page(short)
            elif not self.prefix_cache.catch_up_rows():  # which frees the pages that the tree has equals of
                victim = least_deserving(batch.running.values(), batch.client_rows)
                self._give_way(victim)
                decodes[victim.row] = False
        return decodes.nonzero()[0]

    def _give_way(self, victim: Running) -> None:
        self.preempt(victim.request)
        self.totals.preemptions += 1

    def _interrupt_prefill(self) -> None:
        """A long prompt gives way to a more urgent request. Its pages so far stay in the prefix cache."""
        top = self._waiting.top_priority
        for running in self._chunked[:]:
            if top is not None and top < running.request.params.priority and not running.request.is_promoted:
                self._give_way(running)

    def _admit(self, newcomer: Newcomer, work: Work) -> Running:
        request, match = newcomer.request, newcomer.match
        self._waiting.admit(request)
        self._pool.hold(match.path)
        if self._snapshots and match.snapshot:  # before the displaced leave, which can drop a rolling one
            self._snapshots.restore(match.path[-1])
        for victim in newcomer.displaced:
            self._give_way(victim)
        if not request.preempted:
            request.queue_seconds = time.monotonic() - request.arrived
        cached = min(len(match.path), request.reusable_pages(self._page_size)) * self._page_size  # the same if it forks
        if len(request.tokens) == request.prompt_length:  # a longer match after a preemption may be its own work
            request.cached_tokens = min(cached, request.cached_tokens) if request.preempted else cached
        computed = len(request.tokens) if match.is_fork else cached
        running = self.batch.add(request, match.path, newcomer.new_pages, computed)
        if match.snapshot:
            work.state_restores[running.row] = match.snapshot
        if self._snapshots and request.uses_cache:
            self._snapshots.enter(running, computed, match.tree_pages * self._page_size)
        work.admissions.append(_admission(running))
        return running

    def _next_chunk(self, running: Running, budget: int, work: Work) -> Chunk:
        """Chunked prefill: as much of the request's known tokens as the budget allows."""
        request = running.request
        start = int(self.batch.seq_lens[running.row])
        end = min(start + budget, len(request.tokens))
        if self._snapshots:
            end = self._snapshots.chunk_end(running, start, end)
            # It may have computed pages that the tree has, for want of a snapshot.
            self.prefix_cache.insert(running, start)
        last = end == len(request.tokens)
        self.batch.seq_lens[running.row] = end
        self.batch.can_decode[running.row] = last
        self._chunked = [each for each in self._chunked if each is not running] + [running] * (not last)
        self.prefix_cache.insert(running, end, planned=True)
        if self._snapshots:
            node = None if last else self.prefix_cache.node_ending_at(running, end)
            self._snapshots.save_chunk(running, end, node, work)
        return Chunk(
            row=running.row,
            start=start,
            tokens=request.tokens[start:end].tolist(),
            sample=last and end < request.final_length,
            targets=request.tokens[start + 1 : end + 1].tolist() if request.unscored else [],
            next_token=0 if last else request.tokens[end],
            embeds=request.embeds_between(start, end),
        )

    def _fork(self, running: Running, chunk: Chunk, step: InFlightStep) -> None:
        chunk.fork_of = step.forkable[running.request.prompt_key]
        source = step.prefilling[chunk.fork_of]
        if chunk.start % self._page_size:
            step.work.page_copies[running.block_table[-1]] = source.block_table[-1]
        if self._has_state:
            step.work.state_saves[running.row] = source.row, ANY_POSITION
