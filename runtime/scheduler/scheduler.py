"""Routes requests to replicas and plans one step for all of them. It holds no socket.

Scheduling overlaps the GPU's work: step n + 1 is planned before the result of step n is committed.
"""

import math
import time

from latentserve.protocol import Load
from latentserve.runtime.messages import Allow, DecodeGraph, Header, Masks, Plan, PrefillGraph, Progress, Result, Submit
from latentserve.runtime.settings import Settings, StateSlots
from latentserve.runtime.step_forms import choose_form, packs

from .commit import Committer
from .draft_policy import DraftPolicy
from .placement import PrefillGate, place
from .replica import Replica
from .request import Request
from .step import STEPS_IN_FLIGHT, InFlightStep

SUSPECT_AFTER = 2  # crashes of the workers that a request ran in
POISON = "request: the workers crashed three times while it ran, the last time with no other request"


class Scheduler:
    def __init__(self, settings: Settings, pages: int) -> None:
        self._settings = settings
        self._capacity = pages * settings.page_size  # a replica's KV tokens
        self._states: StateSlots | None = None
        self._replicas = [Replica(settings, pages) for _ in range(settings.replicas)]
        self._committers = [Committer(replica) for replica in self._replicas]
        self._gate = PrefillGate()
        totals = [replica.totals for replica in self._replicas]
        self._draft_policy = DraftPolicy(settings, totals) if settings.draft_tokens else None
        self._requests: dict[int, tuple[Request, Replica]] = {}
        self._in_flight: dict[int, dict[int, InFlightStep]] = {}  # by step, then replica; until the results come
        self._step = 0  # the last that was planned
        self.steps = 0  # that are complete
        self._oldest_since = 0.0  # when the oldest step in flight became the oldest, or the workers were lost
        self.halted = False  # there are no workers
        self.paused = False
        self.asleep = False
        self.weights_whole = True  # not while an update is open, or after one has failed halfway
        self._suspects: dict[Request, int] = {}  # each runs alone until it has this many tokens
        self._alone: Request | None = None
        self._unmasked: list[InFlightStep] = []  # the last step's parts, while masks are to follow it
        self.retry_ms: int | None = None  # when to call `masks` again, even if no message comes

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._oldest_since if self._in_flight or self.halted else 0.0

    @property
    def awaited_step(self) -> int | None:
        return next(iter(self._in_flight), None)

    @property
    def last_step(self) -> int:
        return self._step

    def load(self) -> list[Load]:
        return [replica.load() for replica in self._replicas]

    def submit(self, submit: Submit) -> list[Progress]:
        """Returns the samples' failures, if the cache has shrunk since they were checked."""
        samples = Request.samples_of(submit)
        if samples[0].final_length > self._capacity and not self.halted:
            return list(map(self._outgrown, samples))
        for request, replica in zip(samples, place(samples, self._replicas, self._settings), strict=True):
            self._requests[request.id] = request, replica
        self._gate.note_arrival(self._step)
        return []

    def allow(self, allow: Allow) -> None:
        if allow.id in self._requests:
            request, replica = self._requests[allow.id]
            replica.masks.receive(request, allow)

    def cancel(self, request_id: int) -> None:
        if request_id in self._requests:
            request, replica = self._requests.pop(request_id)
            replica.remove(request)

    def halt(self) -> list[Progress]:
        """The workers are gone, with the steps in flight. Returns the failure of a request that is to blame."""
        parts = [part for step in self._in_flight.values() for part in step.values()]
        involved = [running for part in parts for running in part.decoding + part.prefilling]
        requests = dict.fromkeys(running.request for running in involved if running.is_current)
        self.forget_kv()  # first, so that their `tokens` are complete
        failures = []
        for request in requests:
            request.crashes += 1
            if request is self._alone:
                self.cancel(request.id)
                failures.append(request.failure(POISON))
            elif request.crashes >= SUSPECT_AFTER:  # it has to get past the point where the steps in flight ended
                self._suspects[request] = len(request.tokens) + STEPS_IN_FLIGHT * self._settings.queries
        if not self.halted:
            self._oldest_since = time.monotonic()
        self.halted = True
        self._in_flight.clear()
        if self._draft_policy:
            self._draft_policy.drop_steps_in_flight()
        self._unmasked = []
        return failures

    def forget_kv(self) -> None:
        """Running requests will resume from their confirmed tokens, and the results of steps in flight are dropped."""
        for replica in self._replicas:
            replica.reset(self._capacity // self._settings.page_size, self._states)

    def resume(self, pages: int, states: StateSlots | None = None) -> list[Progress]:
        """New workers are ready. Returns the failures of the requests that their cache cannot hold."""
        self.halted = False
        self._capacity = pages * self._settings.page_size
        self._states = states
        self.forget_kv()
        too_long = [request for request, _ in self._requests.values() if request.final_length > self._capacity]
        for request in too_long:
            self.cancel(request.id)
        return [self._outgrown(request) for request in too_long]

    def plan(self) -> list[Plan] | None:
        """A plan for each replica; None if all are idle, enough steps are in flight, or `masks` is next."""
        is_held = self.halted or self.paused or self.asleep or not self.weights_whole
        if self._unmasked or is_held or len(self._in_flight) >= STEPS_IN_FLIGHT:
            return None
        if (self._suspects and not self._choose_suspect()) or not self._requests:
            return None
        admit = self._gate.admits(self._step, self._replicas)
        batch = max(len(replica.batch.running) for replica in self._replicas)
        queries = self._draft_policy.queries(batch) if self._draft_policy else 1
        parts = [replica.schedule(queries, self._alone, admit=admit) for replica in self._replicas]
        live = [len(part.decoding) * queries + sum(len(chunk.tokens) for chunk in part.work.chunks) for part in parts]
        if not any(live):
            return None
        self._step += 1
        if not self._in_flight:
            self._oldest_since = time.monotonic()
        self._in_flight[self._step] = dict(enumerate(parts))
        self._unmasked = parts if any(part.unmasked for part in parts) else []
        if self._draft_policy:
            self._draft_policy.note_planned(batch, queries, prefills=any(part.prefilling for part in parts))
        header = self._header(parts, live, queries)
        top_logprobs = max(part.work.top_logprobs for part in parts)
        for replica, part in zip(self._replicas, parts, strict=True):
            if self._settings.layout.tp > 1:  # it then sizes a collective
                part.work.top_logprobs = top_logprobs
            part.work.block_table_changes = replica.batch.take_block_table_changes()
        return [Plan(header, part.work) for part in parts]

    def masks(self) -> list[Masks | None] | None:
        """What follows the last step, for each replica that expects it, once all masks have come or are late."""
        self.retry_ms = None
        if not self._unmasked:
            return None
        wait = max(part.masks_due for part in self._unmasked) - time.monotonic()
        if wait > 0:
            self.retry_ms = math.ceil(1000 * wait) if wait < math.inf else None
            return None
        parts = zip(self._replicas, self._unmasked, strict=True)
        self._unmasked = []
        return [replica.masks.take(part) if part.unmasked else None for replica, part in parts]

    def commit(self, result: Result) -> list[Progress]:
        parts = self._in_flight[result.step]
        updates = self._committers[result.replica].commit(parts.pop(result.replica), result)
        if not parts:
            del self._in_flight[result.step]
            self.steps += 1
            if self._draft_policy:
                self._draft_policy.note_landed(time.monotonic() - self._oldest_since)
            self._oldest_since = time.monotonic()
        for update in updates:
            if update.finish_reason:
                del self._requests[update.id]
        return updates

    def _choose_suspect(self) -> bool:
        """Set who runs alone, if anyone does. False while the last one's steps are still in flight."""
        while self._suspects:
            request, length = next(iter(self._suspects.items()))
            if request.running:
                self._requests[request.id][1].prefix_cache.catch_up(request.running)
            if request.id in self._requests and len(request.tokens) < length:
                self._alone = request
                return True
            if self._in_flight:
                return False
            del self._suspects[request]
            if request.running and self._suspects:
                self._requests[request.id][1].preempt(request)
        self._alone = None
        return True

    def _outgrown(self, request: Request) -> Progress:
        return request.failure(
            f"max_tokens: after a restart the KV cache holds {self._capacity} tokens, "
            f"and this request may need {request.final_length}"
        )

    def _header(self, parts: list[InFlightStep], live: list[int], queries: int) -> Header:
        """All replicas run the same shapes, so each size is that of the busiest."""
        settings = self._settings
        form, tokens = choose_form(max(live), queries, [part.work for part in parts], settings)
        samples = 0
        scored = 0
        drafting = []
        for part in parts:
            last_chunks = [chunk for chunk in part.work.chunks if chunk.sample]
            samples = max(samples, len(part.decoding) * queries + len(last_chunks))
            scored = max(scored, sum(len(chunk.targets) for chunk in part.work.chunks))
            drafting.append(len(part.decoding) + len(last_chunks))
        copies = settings.layout.dp // settings.replicas  # a lone rank steps as if all replicas had its work
        return Header(
            step=self._step,
            form=form,
            num_tokens=tokens,
            live=live * copies,
            packed=packs(settings) and (isinstance(form, PrefillGraph) or any(part.work.chunks for part in parts)),
            num_logits=form.rows * queries if isinstance(form, DecodeGraph) else samples,
            num_scored=scored,
            queries=queries,
            drafting=drafting * copies if settings.draft_tokens else [],
        )
