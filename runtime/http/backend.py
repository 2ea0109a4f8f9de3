"""The engine, as the routes see it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from latentserve.errors import EngineError, RequestError
from latentserve.protocol import Stats
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import MAX_CHARACTERS_PER_TOKEN

from .errors import ApiError
from .feed import Feed, Job, Origin
from .lanes import Lanes
from .metrics import Metrics

T = TypeVar("T")

STATS_SECONDS = 5  # for the engine to answer a probe or a scrape
READY_SECONDS = 0.8  # less than a probe usually waits
IMBALANCE_SECONDS = 5  # between two questions
IMBALANCE_WAIT_SECONDS = 0.5  # a scrape's wait for the answer
INLINE_BYTES = 2048  # up to here, tokenising costs about as much as handing it to a thread


async def off_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work`, whose cost grows with `size`, so that other requests' streams go on meanwhile."""
    return work(*arguments) if size <= INLINE_BYTES else await asyncio.to_thread(work, *arguments)


class Backend:
    def __init__(self, lanes: Lanes, codec: TextCodec, name: str, defaults: dict[str, Any]) -> None:
        self._lanes = lanes
        self._client = lanes.first
        self.codec = codec
        self.name = name
        self.defaults = defaults
        self.metrics = Metrics()
        self.created = int(time.time())
        self.context = self.vocab_size = 0  # known once it is ready
        self._imbalance: float | None = None
        self._measuring: asyncio.Task[None] | None = None
        self._next_measuring = 0.0
        self._warming = asyncio.create_task(self._ask_stats(None))

    async def require_ready(self) -> None:
        if not self._warming.done():  # whoever has just been told that it is ready may be ahead of us
            await asyncio.wait([self._warming], timeout=READY_SECONDS)
        if not self._warming.done():
            raise EngineError("the engine is still starting")
        if error := self._warming.exception():
            raise EngineError(str(error))

    async def stats(self) -> Stats:
        try:
            return await self._ask_stats(STATS_SECONDS)
        except TimeoutError:
            raise EngineError(f"the engine did not answer within {STATS_SECONDS} s") from None

    async def _ask_stats(self, timeout: float | None) -> Stats:
        stats = await self._client.stats(timeout=timeout)
        self.context = stats.max_model_len
        self.vocab_size = stats.vocab_size
        return stats

    async def expert_imbalance(self, stats: Stats) -> float | None:
        """The latest known. The question makes every worker wait for its GPU, and waits behind a stuck step."""
        is_open = self._measuring and not self._measuring.done()
        if not is_open and time.monotonic() >= self._next_measuring and stats.is_stepping:
            self._next_measuring = time.monotonic() + IMBALANCE_SECONDS
            self._measuring = asyncio.create_task(self._measure_imbalance())
            await asyncio.wait([self._measuring], timeout=IMBALANCE_WAIT_SECONDS)
        return self._imbalance

    async def _measure_imbalance(self) -> None:
        with contextlib.suppress(RequestError, EngineError):  # a restart, or the end
            load = await self._client.expert_load()
            self._imbalance = load.imbalance if load.experts else None

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"{name!r:.200} is not served here; {self.name!r} is", "model_not_found", field="model")

    def check_characters(self, field: str, count: int) -> None:
        """Spares the cost of encoding a text that cannot fit."""
        if count > MAX_CHARACTERS_PER_TOKEN * max(self.context, 1024):
            raise RequestError(f"is far longer than the context of {self.context} tokens", "too_large", field=field)

    def check_ids(self, field: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise RequestError(f"holds a token id outside the vocabulary of {self.vocab_size}", field=field)

    def generate(self, jobs: list[Job], origin: Origin, stream: bool) -> Feed:
        return Feed(self._lanes, self.metrics, jobs, origin, stream)
