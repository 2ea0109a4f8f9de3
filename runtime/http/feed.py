"""A request's deltas, collected as they arrive.

What a sample gains while its response is not being written is joined into one delta. So a slow reader costs
little memory, and when this process falls behind it writes fewer and longer events, and catches up.
"""

import asyncio
from contextlib import aclosing

import msgspec

from latentserve.async_client import AsyncClient
from latentserve.errors import EngineError
from latentserve.protocol import Delta
from latentserve.runtime.chat.model import Job
from latentserve.runtime.tokenizer.quota import Quota

from .exchange import HttpExchange
from .metrics import Metrics, SampleMeter

JOBS_A_TURN = 32  # that may be unread in the tokenizer, ahead of other callers' on the same connection


class Feed:
    """A delta's `index` counts through all the jobs' samples. `close` aborts those that are still open."""

    def __init__(
        self,
        client: AsyncClient,
        metrics: Metrics,
        logprobs: Quota,
        jobs: list[Job],
        exchange: HttpExchange,
        stream: bool,
    ) -> None:
        self._client = client
        self._logprobs = logprobs
        self._held_logprobs = 0
        self._jobs = jobs
        self._exchange = exchange
        self._stream = stream
        self._meters = [SampleMeter(metrics, exchange.arrival) for job in jobs for _ in range(job.params.n)]
        self._gained: dict[int, tuple[Delta, list[str]]] = {}  # by sample, with the pieces of its text
        self._routed_experts: dict[int, list[bytes]] = {}  # by sample, the pieces
        self._logged_text: list[str] = []  # of the first sample
        self._loop = asyncio.get_running_loop()
        self._waiter = self._loop.create_future()
        self._error: Exception | None = None
        self._open = len(jobs)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        for at, job in enumerate(self._jobs):
            if at and at % JOBS_A_TURN == 0:
                await asyncio.sleep(0)  # so that they are sent
                await self._client.stats()  # its answer shows that they were read
            if self._error:
                raise self._error
            self._tasks.append(asyncio.create_task(self._collect(job, at * job.params.n)))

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
            if delta.routed_experts and (pieces := self._routed_experts.pop(delta.index, None)):
                delta.routed_experts.data = b"".join(pieces)
            deltas.append(delta)
        self._gained.clear()
        self._release()
        return deltas

    def close(self) -> None:
        """Also fills in the request's log line."""
        self._abort()
        self._release()
        begun = [(meter, meter.first) for meter in self._meters if meter.first]
        if self._error and not begun:  # refused
            return
        for meter in self._meters:
            meter.end("error" if self._error else "abort")
        record = self._exchange.record
        record.generated_tokens = sum(meter.generated for meter in self._meters)
        record.cached_tokens = sum(
            first.cached_tokens for _, first in begun if first.index % self._jobs[0].params.n == 0
        )
        record.queue_seconds = min((first.queue_seconds for _, first in begun), default=None)
        record.first_token_seconds = min(filter(None, (meter.first_token_seconds for meter, _ in begun)), default=None)
        record.finish_reason = ",".join(sorted({str(meter.finish_reason) for meter in self._meters}))
        if self._exchange.logs_text:
            record.answer = "".join(self._logged_text)

    def _release(self) -> None:
        if self._held_logprobs:
            self._logprobs.add(self._exchange.address.encode(), -self._held_logprobs)
            self._held_logprobs = 0

    def _abort(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _collect(self, job: Job, first_index: int) -> None:
        fields = {"prompt": job.prompt, "answer": msgspec.to_builtins(job.answer), "caller": self._exchange.caller}
        abort_id = self._exchange.abort_id
        try:
            async with aclosing(self._client._deltas(job.params, stream=True, request_id=abort_id, **fields)) as deltas:
                async for delta in deltas:
                    if delta.finish_reason == "abort" and not abort_id:  # the other APIs have no such reason
                        raise EngineError("the engine ended this request early")
                    delta.index += first_index
                    self._meters[delta.index].note(delta)
                    self._add(delta)
                    if self._stream:
                        self._wake()
        except Exception as error:
            self._error = self._error or error
            self._abort()
        self._open -= 1
        self._wake()

    def _add(self, delta: Delta) -> None:
        if delta.top_logprobs or delta.prompt_top_logprobs:
            count = sum(map(len, (*(delta.top_logprobs or ()), *(delta.prompt_top_logprobs or ()))))
            self._logprobs.take(self._exchange.address.encode(), count)
            self._held_logprobs += count
        if self._exchange.logs_text and not delta.index:
            self._logged_text.append(delta.text)
        if delta.index not in self._gained:
            self._gained[delta.index] = delta, [delta.text]
            return
        joined, texts = self._gained[delta.index]
        texts.append(delta.text)
        joined.finish_reason = delta.finish_reason
        joined.stop_reason = delta.stop_reason
        joined.reasoning_tokens += delta.reasoning_tokens
        joined.weight_versions += delta.weight_versions
        joined.tag_ends += delta.tag_ends
        joined.token_ids += delta.token_ids
        if (whole := joined.routed_experts) and (more := delta.routed_experts):
            whole.shape = whole.shape[0] + more.shape[0], *more.shape[1:]
            self._routed_experts.setdefault(delta.index, [whole.data]).append(more.data)
        if joined.logprobs is not None:
            joined.logprobs += delta.logprobs or ()
        if joined.top_logprobs is not None:
            joined.top_logprobs += delta.top_logprobs or ()

    def _wake(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)
