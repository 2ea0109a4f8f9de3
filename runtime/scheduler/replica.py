"""One replica's queue, rows and KV pages, and the planning of its steps: continuous batching with chunked prefill.

Pages and rows are reused at once, even with a step in flight that still touches them: the device runs
steps in order, so the old step is done with them before the new one starts.

With speculative decoding, only the device knows how far a step in flight takes a row. Pages are given for the
furthest that it can go, but not past the request's end, where the device writes to the null page instead.

A request with a grammar needs a mask for each token, which the tokenizer makes from the token before. So it has
one sample in flight at most, and keeps its mask until that is confirmed.
"""

import math
import time
from dataclasses import dataclass, field

import msgspec
import numpy as np

from latentserve.protocol import Load
from latentserve.runtime.messages import Admission, Chunk, Work
from latentserve.runtime.settings import Settings

from .pages import PagePool, RadixNode
from .request import Request, Running
from .waiting import WaitingQueue

MASK_PATIENCE = 0.01  # seconds that a step waits for a row's mask, before it goes without that row


@dataclass
class InFlightStep:
    """One replica's part of a step whose result has not come, and who asked for each part of it."""

    work: Work
    decoding: list[Running]  # one for each decode row
    prefilling: list[Running] = field(default_factory=list)  # one for each chunk
    masked: list[Running] = field(default_factory=list)  # those that sample under a mask


class Replica:
    def __init__(self, settings: Settings, pages: int) -> None:
        self._settings = settings
        self._page_size = settings.page_size
        self._drafts = settings.draft_tokens
        self._queries = settings.queries
        self._lookahead = min(self._drafts, 1)  # the draft layer's KV entry i is made from token i + 1
        self._pool = PagePool(pages)
        self._waiting = WaitingQueue()
        self._running: dict[int, Running] = {}  # by row, oldest first
        self._chunked: Running | None = None  # the one with part of its prompt still to schedule
        self._free_rows = list(range(settings.max_running, 0, -1))  # row 0 is null
        self._block_table_changes: dict[tuple[int, int], int] = {}  # (row, index): page, not yet sent
        self._top_logprobs: dict[int, int] = {}  # row: how many it wants
        self._masks_ready: set[int] = set()  # the rows whose mask has come, and is still to be planned
        self.masks_due: dict[int, float] = {}  # row: until when its mask is worth waiting for
        self.totals = Load(kv_tokens=pages * settings.page_size)

        rows = settings.max_running + 1
        # False in three cases: the row is free, its prefill has chunks to go, or it awaits a mask.
        self._can_decode = np.zeros(rows, bool)
        # By row, in tokens.
        self._seq_lens = np.zeros(rows, np.int64)  # KV once the steps in flight land, if they accept no draft
        self._drafts_in_flight = np.zeros(rows, np.int64)  # that those steps verify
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
        if self._chunked is running:
            self._chunked = None
        row = running.row
        del self._running[row]
        self._top_logprobs.pop(row, None)
        self._masks_ready.discard(row)
        self.masks_due.pop(row, None)
        self._can_decode[row] = False
        self._drafts_in_flight[row] = 0
        self._free_rows.append(row)
        self._pool.release(running.radix_path, running.block_table[len(running.radix_path) :])

    def preempt(self, request: Request) -> None:
        """It goes to the head of the queue, and will be recomputed from its confirmed tokens."""
        self.remove(request)
        request.preempted = True
        self._waiting.put_back(request)

    def reset(self, pages: int) -> None:
        """The workers' rows and KV count for nothing any more."""
        for running in reversed(list(self._running.values())):
            self.preempt(running.request)
        self._pool = PagePool(pages)
        self._block_table_changes = {}
        self.totals.kv_tokens = pages * self._page_size

    # Planning.

    def schedule(self, only: Request | None = None) -> InFlightStep:
        """Decode rows first, then prefill chunks up to the step's token budget. `only` keeps all others waiting."""
        preemptions = self.totals.preemptions
        rows = self._schedule_decodes()
        work = Work(decode_rows=rows.astype(np.int32).tobytes())
        step = InFlightStep(work, list(map(self._running.__getitem__, rows.tolist())))
        while self._masks_ready:
            self._attach_mask(self._running[self._masks_ready.pop()], step)

        budget = self._settings.max_step_tokens - len(rows) * self._queries
        may_admit = self.totals.preemptions == preemptions
        while budget and (running := self._chunked or (self._admit(work, only) if may_admit else None)):
            chunk = self._next_chunk(running, budget)
            step.prefilling.append(running)
            work.chunks.append(chunk)
            budget -= len(chunk.tokens)
            if chunk.sample:
                self._attach_mask(running, step)
        work.top_logprobs = max(self._top_logprobs.values(), default=0)
        return step

    def take_block_table_changes(self) -> list[int]:
        """As flat triples: row, index in its block table, page."""
        changes = self._block_table_changes
        self._block_table_changes = {}
        return [value for (row, index), page in changes.items() for value in (row, index, page)]

    def _schedule_decodes(self) -> np.ndarray:
        """The rows that decode in this step. Each gets the pages that it may write, by preemption if need be."""
        decodes = self._can_decode & (self._seq_lens < self._max_seq_lens)
        furthest = self._seq_lens  # the last position that a row's step can write
        if self._drafts:  # k to verify, and k - 1 more to draft from
            furthest = np.minimum(furthest + self._drafts_in_flight + (2 * self._drafts - 1), self._max_seq_lens - 1)
        for row in np.flatnonzero(decodes & (furthest >= self._allocated_lens)).tolist():
            while row in self._running and furthest[row] >= self._allocated_lens[row]:
                if self._pool.available:
                    self._allocate_page(self._running[row])
                    continue
                # The oldest request is never preempted: any one request fits the pool, so it finishes.
                youngest = next(reversed(self._running.values()))
                self.preempt(youngest.request)
                self.totals.preemptions += 1
                decodes[youngest.row] = False
        rows = np.flatnonzero(decodes)
        self._seq_lens[rows] += 1
        if self._drafts:
            self._drafts_in_flight[rows] += self._drafts
        return rows

    def accept_drafts(self, row: int, accepted: int) -> None:
        """The row's oldest step in flight has landed, and accepted this many of its drafts."""
        self._seq_lens[row] += accepted
        self._drafts_in_flight[row] -= self._drafts

    def _admit(self, work: Work, only: Request | None) -> Running | None:
        """Give the first waiting request a row, and pages for its known tokens and first drafts, if they fit."""
        if not self._waiting or not self._free_rows or (only and only not in self._waiting):
            return None
        request = only or next(iter(self._waiting))
        if request.masked and request.mask is None:
            return None
        path = self.match_prefix(request)
        drafted = min(len(request.tokens) + self._drafts, request.final_length) - 1
        new_pages = self._settings.pages_for(max(len(request.tokens), drafted)) - len(path)
        evictable_hits = sum(not node.ref_count for node in path)
        # A spare page for each running row keeps the newcomer from being preempted at once.
        if new_pages + evictable_hits + len(self._running) > self._pool.available:
            return None

        self._waiting.remove(request, admitted=True)
        self._pool.hold(path)
        row = self._free_rows.pop()
        running = Running(request=request, row=row, block_table=[node.page for node in path], radix_path=path)
        request.running = self._running[row] = running
        self._block_table_changes.update(((row, index), page) for index, page in enumerate(running.block_table))
        for _ in range(new_pages):
            self._allocate_page(running)
        cached = len(path) * self._page_size
        self._seq_lens[row] = cached
        self._max_seq_lens[row] = request.final_length - 1
        if len(request.tokens) == request.prompt_length:  # a longer match after a preemption may be its own work
            request.cached_tokens = min(cached, request.cached_tokens) if request.preempted else cached

        params = request.params
        if top := max(params.logprobs or 0, params.prompt_logprobs or 0):
            self._top_logprobs[row] = top
        penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        admission = Admission(
            row=row,
            params=params,
            seed=request.seed,
            prompt_length=request.prompt_length,
            history=request.tokens.tolist() if penalised else [],
            masked=request.masked,
        )
        work.admissions.append(admission)
        return running

    def _next_chunk(self, running: Running, budget: int) -> Chunk:
        """Chunked prefill: as much of the request's known tokens as the budget allows."""
        request = running.request
        start = int(self._seq_lens[running.row])
        end = min(start + budget, len(request.tokens))
        last = end == len(request.tokens)
        self._seq_lens[running.row] = end
        self._can_decode[running.row] = last
        self._chunked = None if last else running
        return Chunk(
            row=running.row,
            start=start,
            tokens=request.tokens[start:end].tolist(),
            sample=last and end < request.final_length,
            targets=request.tokens[start + 1 : end + 1].tolist() if request.unscored else [],
            next_token=0 if last else request.tokens[end],
        )

    def _allocate_page(self, running: Running) -> None:
        page = self._pool.allocate()
        self._block_table_changes[running.row, len(running.block_table)] = page
        running.block_table.append(page)
        self._allocated_lens[running.row] = len(running.block_table) * self._page_size

    # The prefix cache.

    def match_prefix(self, request: Request) -> list[RadixNode]:
        pages = request.reusable_pages(self._page_size)
        return self._pool.match_prefix(request.page_keys(self._page_size, self._lookahead, 0, pages))

    def cache_prefix(self, running: Running, computed: int) -> None:
        """Insert its full pages within the first `computed` tokens, as far as the tokens of their keys are known."""
        if not self._settings.prefix_cache:
            return
        request = running.request
        first = len(running.radix_path)
        end = min(computed, len(request.tokens) - self._lookahead) // self._page_size
        for index, key in enumerate(request.page_keys(self._page_size, self._lookahead, first, end), first):
            page = self._pool.insert(running.radix_path, key, running.block_table[index])
            if page != running.block_table[index]:
                running.block_table[index] = page
                self._block_table_changes[running.row, index] = page

    def discard_prefix(self, running: Running) -> None:
        self._pool.discard(running.radix_path)

    # Grammar masks. Each token goes round: `_attach_mask`, `await_mask`, `receive_mask`.

    def _attach_mask(self, running: Running, step: InFlightStep) -> None:
        """If the request has a mask, it goes with this step, and the row stands still until the next one comes."""
        if mask := running.request.mask:
            step.work.masks[running.row] = mask
            step.masked.append(running)
            self._can_decode[running.row] = False
            self.masks_due[running.row] = math.inf

    def await_mask(self, running: Running) -> None:
        """Its masked sample is confirmed, and the tokenizer is about to make the next mask."""
        running.request.mask = None
        self.masks_due[running.row] = time.monotonic() + MASK_PATIENCE

    def receive_mask(self, request: Request, mask: bytes) -> None:
        request.mask = mask
        if running := request.running:
            del self.masks_due[running.row]
            self._masks_ready.add(running.row)
            self._can_decode[running.row] = True
