"""Which waiting request starts next, from which pages, and who gives way to it. The replica carries that out."""

from collections import Counter
from dataclasses import dataclass

from latentserve.runtime.settings import Settings

from .batch import RunningBatch
from .pages import PagePool, RadixNode
from .preemption import victims
from .prefix_cache import Match, PrefixCache
from .request import Request, Running
from .step import InFlightStep
from .waiting import WaitingQueue


@dataclass(slots=True)
class Newcomer:
    request: Request
    match: Match
    new_pages: int  # beyond the match, for its known tokens and first drafts
    displaced: list[Running]


class AdmissionPolicy:
    """It changes nothing, but that it passes over requests in the queue and has the prefix cache catch up."""

    def __init__(
        self, settings: Settings, waiting: WaitingQueue, batch: RunningBatch, pool: PagePool, cache: PrefixCache
    ) -> None:
        self._settings = settings
        self._waiting = waiting
        self._batch = batch
        self._pool = pool
        self._cache = cache

    def choose(
        self, step: InFlightStep, only: Request | None, budget: int, overtaken: Running | None
    ) -> Newcomer | None:
        """The next waiting request, if there is room for it. `only` keeps all others waiting.

        While an `overtaken` prompt waits for its next chunk, only those start that fit the budget whole.
        """
        saves = step.work.state_saves
        while True:
            request = only or self._next_waiting(budget, overtaken)
            if not request or not self._waiting.is_ready(request):
                return None
            match = self._cache.match(request, step) if saves else None
            if not match or match.snapshot not in saves:
                break
            if only:
                return None
            self._waiting.pass_over(request)  # it would start from a snapshot that this step has yet to save
        may_preempt = not only and self._may_preempt(request)
        if not self._batch.free_rows and not may_preempt:
            return None
        if not match:  # only now, since a full batch would pay for it in every step
            match = self._cache.match(request, step) if budget else self._cache.match_fork(request, step)
        if not match:
            return None
        uncached = 0 if match.is_fork else len(request.tokens) - len(match.path) * self._settings.page_size
        if uncached > budget and (overtaken or not budget):
            return None
        return self._find_room(request, match, step, may_preempt=may_preempt)

    def _next_waiting(self, budget: int, overtaken: Running | None) -> Request | None:
        """One that was passed over lets its equals pass, as long as they leave it a row."""
        waiting, batch = self._waiting, self._batch
        request = waiting.first_short(budget, overtaken.request) if overtaken else waiting.first(batch.client_rows)
        passed = waiting.passed_over
        if request and passed and (request.priority != passed[0].priority or len(batch.free_rows) <= len(passed)):
            return None
        return request

    def _may_preempt(self, request: Request) -> bool:
        """A quick test that spares the search for victims while one client has all rows."""
        rows = self._batch.client_rows
        less_urgent = max(self._batch.priority_rows, default=request.priority) > request.priority
        return less_urgent or max(rows.values(), default=0) > rows[request.client] + 1

    def _find_room(self, request: Request, match: Match, step: InFlightStep, *, may_preempt: bool) -> Newcomer | None:
        drafted = min(len(request.tokens) + self._settings.draft_tokens, request.final_length) - 1
        new_pages = self._settings.pages_for(max(len(request.tokens), drafted)) - len(match.path)
        evictable_hits = sum(not node.ref_count for node in match.path)
        # A spare page for each running row keeps the newcomer from being preempted at once.
        missing = new_pages + evictable_hits + len(self._batch.running) - self._pool.available
        if missing <= 0 and self._batch.free_rows:
            return Newcomer(request, match, new_pages, [])
        if missing > 0 and self._cache.catch_up_rows():  # which frees the pages that the tree has equals of
            return self._find_room(request, match, step, may_preempt=may_preempt)
        displaced = self._displace(request, missing, match.path, step) if may_preempt else []
        return Newcomer(request, match, new_pages, displaced) if displaced else None

    def _displace(self, request: Request, missing: int, path: list[RadixNode], step: InFlightStep) -> list[Running]:
        """The first of its victims that together free a row and the `missing` pages; none if all are too few."""
        spared = set(step.prefilling)  # others may count on the pages of their chunks
        candidates = [running for running in self._batch.running.values() if running not in spared]
        released = Counter(dict.fromkeys(path, -1))  # the request itself will hold these
        displaced = []
        for victim in victims(request, candidates, self._batch.client_rows):
            displaced.append(victim)
            released.update(victim.radix_path)
            still_held = sum(released[node] < node.ref_count for node in victim.radix_path)
            missing -= len(victim.block_table) - still_held + 1  # and its spare page
            if missing <= 0:
                return displaced
        return []
