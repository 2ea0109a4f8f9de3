"""A request's deltas, collected as they arrive.

What a sample gains while its response is not being written is joined into one delta. So a slow reader costs
little memory, and when this process falls behind it writes fewer and longer events, and catches up.
"""

import asyncio
from collections.abc import Hashable
from contextlib import aclosing
from typing import NamedTuple

from latentserve.errors import EngineError
from latentserve.params import SamplingParams
from latentserve.protocol import Delta

from .lanes import Lanes
from .metrics import Metrics, SampleClock


class Job(NamedTuple):
    """One prompt of a request."""

    prompt: list[int]
    params: SamplingParams


class Origin(NamedTuple):
    """Who sent a request, and when it arrived."""

    caller: Hashable
    arrival: float


class Feed:
    """A delta's `index` counts through all the jobs' samples. `close` aborts those that are still open."""

    def __init__(self, lanes: Lanes, metrics: Metrics, jobs: list[Job], origin: Origin, stream: bool) -> None:
        self._lanes = lanes
        self._metrics = metrics
        self._origin = origin
        self._stream = stream
        self._gained: dict[int, tuple[Delta, list[str]]] = {}  # by sample, with the pieces of its text
        self._loop = asyncio.get_running_loop()
        self._waiter = self._loop.create_future()
        self._error: Exception | None = None
        self._open = len(jobs)
        self._tasks = [asyncio.create_task(self._collect(job, at * job.params.n)) for at, job in enumerate(jobs)]

    async def take(self) -> list[Delta]:
        """Of a stream, what has come since the last call, and nothing at the end. Otherwise every sample, whole."""
        while not (self._stream and self._gained):
            if self._error:
                raise self._error
            if not self._open:
                break
            self._waiter = self._loop.create_future()
            await self._waiter
        deltas = []
        for delta, texts in self._gained.values():
            delta.text = "".join(texts)
            deltas.append(delta)
        self._gained.clear()
        return deltas

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _collect(self, job: Job, first_index: int) -> None:
        clocks = [SampleClock(self._metrics, self._origin.arrival) for _ in range(job.params.n)]
        try:
            with self._lanes.client_for(self._origin.caller, job.params.n) as client:
                async with aclosing(client.stream(job.prompt, job.params)) as deltas:
                    async for delta in deltas:
                        clocks[delta.index].note(delta)
                        delta.index += first_index
                        self._add(delta)
                        if self._stream:
                            self._wake()
        except Exception as error:
            self._error = self._error or error
            self.close()
        self._open -= 1
        self._wake()

    def _add(self, delta: Delta) -> None:
        if delta.finish_reason == "abort":  # not by us, and OpenAI has no such reason
            raise EngineError("the engine ended this request early")
        if delta.index not in self._gained:
            self._gained[delta.index] = delta, [delta.text]
            return
        joined, texts = self._gained[delta.index]
        texts.append(delta.text)
        joined.finish_reason = delta.finish_reason
        joined.token_ids += delta.token_ids
        if joined.logprobs is not None:
            joined.logprobs += delta.logprobs or ()
        if joined.top_logprobs is not None:
            joined.top_logprobs += delta.top_logprobs or ()

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
