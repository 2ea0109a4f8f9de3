"""Places requests on replicas and plans one step for all of them. It holds no socket."""

import math
import time
from bisect import bisect_left

from latentserve.protocol import Load
from latentserve.runtime.messages import Allow, DecodeGraph, Eager, Header, Plan, Progress, Result, Submit
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import prefill_graph

from .replica import Flight, Replica
from .request import Request

STEPS_IN_FLIGHT = 2
# A cached prefix draws a request to a replica with up to this many requests, plus an eighth, over the idlest.
PLACEMENT_SLACK = 2
SUSPECT_AFTER = 2  # crashes of the workers that a request ran in
POISON = "request: the workers crashed three times while it ran, the last time with no other request"


class Scheduler:
    def __init__(self, settings: Settings, pages: int) -> None:
        self._settings, self._capacity = settings, pages * settings.page_size
        self._replicas = [Replica(settings, pages) for _ in range(settings.replicas)]
        self._requests: dict[int, tuple[Request, Replica]] = {}
        self._flights: dict[int, dict[int, Flight]] = {}  # by step, then replica; until the results come
        self._step = self.steps = 0  # the last planned, and how many are complete
        self._oldest_since = 0.0  # when the oldest step in flight became the oldest, or the workers were lost
        self.halted = self.paused = self.asleep = False
        self._suspects: dict[Request, int] = {}  # each runs alone until it has this many tokens
        self._alone: Request | None = None
        self.retry_ms: int | None = None  # when to call `plan` again, even if no message comes

    @property
    def stalled_seconds(self) -> float:
        return time.monotonic() - self._oldest_since if self._flights or self.halted else 0.0

    @property
    def awaited_step(self) -> int | None:
        return next(iter(self._flights), None)

    @property
    def last_step(self) -> int:
        return self._step

    def load(self) -> list[Load]:
        return [replica.load() for replica in self._replicas]

    def submit(self, submit: Submit) -> list[Progress]:
        """Returns its failure, if the cache has shrunk since it was checked."""
        request = Request(submit)
        if request.final_length > self._capacity and not self.halted:
            return [self._outgrown(request)]
        least = min(map(len, self._replicas))
        choices = [replica for replica in self._replicas if len(replica) <= least + least // 8 + PLACEMENT_SLACK]
        if len(choices) > 1:
            choices.sort(key=lambda replica: (-len(replica.cached_prefix(request)), len(replica)))
        choices[0].add(request)
        self._requests[request.id] = request, choices[0]
        return []

    def allow(self, allow: Allow) -> None:
        if allow.id in self._requests:
            request, replica = self._requests[allow.id]
            replica.allow(request, allow.mask)

    def cancel(self, request_id: int) -> None:
        if request_id in self._requests:
            request, replica = self._requests.pop(request_id)
            replica.remove(request)

    def halt(self) -> list[Progress]:
        """The workers are gone, with the steps in flight. Returns the failure of a request that is to blame."""
        flights = [flight for step in self._flights.values() for flight in step.values()]
        seats = [seat for flight in flights for seat in flight.decoding + flight.prefilling]
        failures = []
        for request in dict.fromkeys(seat.request for seat in seats if seat.request.seat is seat):
            request.crashes += 1
            if request is self._alone:
                self.cancel(request.id)
                failures.append(request.failure(POISON))
            elif request.crashes >= SUSPECT_AFTER:  # it has to get past the point where the steps in flight ended
                self._suspects[request] = len(request.tokens) + STEPS_IN_FLIGHT * self._settings.queries
        if not self.halted:
            self._oldest_since = time.monotonic()
        self.halted = True
        self._flights.clear()
        self.forget_kv()
        return failures

    def forget_kv(self) -> None:
        """Running requests will resume from their confirmed tokens, and the results of steps in flight are dropped."""
        for replica in self._replicas:
            replica.reset(self._capacity // self._settings.page_size)

    def resume(self, pages: int) -> list[Progress]:
        """New workers are ready. Returns the failures of the requests that their cache cannot hold."""
        self.halted, self._capacity = False, pages * self._settings.page_size
        for replica in self._replicas:
            replica.reset(pages)
        too_long = [request for request, _ in self._requests.values() if request.final_length > self._capacity]
        for request in too_long:
            self.cancel(request.id)
        return [self._outgrown(request) for request in too_long]

    def plan(self) -> list[Plan] | None:
        """A plan for each replica; None if all are idle, enough steps are in flight, or a mask is awaited."""
        if self._awaits_masks() or self.halted or self.paused or self.asleep or len(self._flights) >= STEPS_IN_FLIGHT:
            return None
        if (self._suspects and not self._choose_suspect()) or not self._requests:
            return None
        flights = [replica.plan(self._alone) for replica in self._replicas]
        queries = self._settings.queries
        live = [
            len(flight.decoding) * queries + sum(len(chunk.tokens) for chunk in flight.work.chunks)
            for flight in flights
        ]
        if not any(live):
            return None
        self._step += 1
        if not self._flights:
            self._oldest_since = time.monotonic()
        self._flights[self._step] = dict(enumerate(flights))
        header = self._header(flights, live)
        for replica, flight in zip(self._replicas, flights, strict=True):
            flight.work.pages = replica.take_page_changes()
        return [Plan(header, flight.work) for flight in flights]

    def commit(self, result: Result) -> list[Progress]:
        flights = self._flights[result.step]
        updates = self._replicas[result.replica].commit(flights.pop(result.replica), result)
        if not flights:
            del self._flights[result.step]
            self.steps += 1
            self._oldest_since = time.monotonic()
        for update in updates:
            if update.finish_reason:
                del self._requests[update.id]
        return updates

    def _awaits_masks(self) -> bool:
        """Planning ahead would leave rows with a grammar out of every other step."""
        self.retry_ms = None
        due = [max(replica.masks_due.values()) for replica in self._replicas if replica.masks_due]
        wait = max(due) - time.monotonic() if due else 0.0
        if 0 < wait < math.inf:
            self.retry_ms = math.ceil(1000 * wait)
        return wait > 0

    def _choose_suspect(self) -> bool:
        """Set who runs alone, if anyone does. False while the last one's steps are still in flight."""
        while self._suspects:
            request, length = next(iter(self._suspects.items()))
            if request.id in self._requests and len(request.tokens) < length:
                self._alone = request
                return True
            if self._flights:
                return False
            del self._suspects[request]
            if request.seat and self._suspects:
                self._requests[request.id][1].unseat(request)
        self._alone = None
        return True

    def _outgrown(self, request: Request) -> Progress:
        return request.failure(
            f"max_tokens: after a restart the KV cache holds {self._capacity} tokens, "
            f"and this request may need {request.final_length}"
        )

    def _header(self, flights: list[Flight], live: list[int]) -> Header:
        settings = self._settings
        tokens, buckets, queries = max(live), settings.graph_rows, settings.queries
        # Each replica's decode rows, and its chunks that end in a sample.
        sampling = [(len(flight.decoding), sum(chunk.sample for chunk in flight.work.chunks)) for flight in flights]
        samples = max(rows * queries + chunks for rows, chunks in sampling)
        scored = max(sum(len(chunk.targets) for chunk in flight.work.chunks) for flight in flights)
        graph = bool(buckets) and tokens <= buckets[-1] * queries and not any(flight.work.chunks for flight in flights)
        if graph:
            tokens = samples = buckets[bisect_left(buckets, tokens // queries)] * queries
        elif settings.graph_tokens and tokens <= settings.graph_tokens[-1]:
            tokens = settings.graph_tokens[bisect_left(settings.graph_tokens, tokens)]
        drafting = [rows + chunks for rows, chunks in sampling] if settings.draft_tokens else []
        tokens = settings.padded(tokens)
        works = [flight.work for flight in flights]
        form = DecodeGraph(samples // queries) if graph else prefill_graph(tokens, works, settings) or Eager()
        copies = settings.layout.dp // settings.replicas  # a lone rank steps as if all replicas had its work
        return Header(
            step=self._step,
            form=form,
            tokens=tokens,
            live=live * copies,
            samples=samples,
            scored=scored,
            queries=queries,
            drafting=drafting * copies,
        )
