"""The engine, as the routes see it."""

import asyncio
import contextlib
import time

from latentserve.async_client import AsyncClient
from latentserve.errors import EngineError, RequestError
from latentserve.protocol import ExpertLoad, Stats
from latentserve.runtime.chat.model import ChatModel, Job
from latentserve.runtime.settings import Settings
from latentserve.runtime.tokenizer.quota import Quota
from latentserve.runtime.tokenizer.validation import answer_room

from .errors import ApiError
from .exchange import HttpExchange
from .feed import Feed
from .intake import Intake
from .metrics import Metrics

STATS_SECONDS = 5  # for the engine to answer a probe or a scrape
READY_SECONDS = 0.8  # less than a probe usually waits
IMBALANCE_SECONDS = 5  # between two questions
IMBALANCE_WAIT_SECONDS = 0.5  # a scrape's wait for the answer
MAX_HELD_LOGPROBS = 1 << 25  # by an address, at about 80 bytes each
LOGGED_TOKENS = 1024  # of each end of a prompt


class Backend:
    def __init__(self, client: AsyncClient, model: ChatModel, settings: Settings) -> None:
        assert settings.http
        self.client = client
        self.model = model
        self.names = [settings.http.model_name, *settings.http.other_names]
        self.allows_admin = settings.http.allow_admin
        self.logs_text = settings.log_text
        self.routing = settings.routed_experts
        self.intake = Intake()
        self.metrics = Metrics()
        self._logprobs = Quota(MAX_HELD_LOGPROBS, "top logprobs that wait to be written")
        self.created = int(time.time())
        self._expert_load: ExpertLoad | None = None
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
        stats = await self.client.stats(timeout=timeout)
        self.model.context = stats.max_model_len
        return stats

    async def expert_load(self, stats: Stats) -> ExpertLoad | None:
        """The latest known. The question makes every worker wait for its GPU, and waits behind a stuck step."""
        is_open = self._measuring and not self._measuring.done()
        if not is_open and time.monotonic() >= self._next_measuring and stats.is_stepping:
            self._next_measuring = time.monotonic() + IMBALANCE_SECONDS
            self._measuring = asyncio.create_task(self._measure_load())
            await asyncio.wait([self._measuring], timeout=IMBALANCE_WAIT_SECONDS)
        return self._expert_load

    async def _measure_load(self) -> None:
        with contextlib.suppress(RequestError, EngineError):  # a restart, or the end
            load = await self.client.expert_load()
            self._expert_load = load if load.experts else None

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            reason = f"{name[:200]!r} is not served here; the server has {', '.join(map(repr, self.names))}"
            raise ApiError(404, reason, "model_not_found", field="model")

    def check_jobs(self, jobs: list[Job], exchange: HttpExchange) -> None:
        """The engine sees one prompt at a time, and would start on the others before it refuses one."""
        codec = self.model.codec
        exchange.record.prompt_tokens = sum(len(job.prompt) for job in jobs)
        if exchange.logs_text and codec.has_tokenizer:
            prompt = jobs[0].prompt
            exchange.record.prompt = codec.decode(prompt[:LOGGED_TOKENS] + prompt[LOGGED_TOKENS:][-LOGGED_TOKENS:])
        for job in jobs:
            answer_room(self.model.context, len(job.prompt), job.params.max_tokens)

    def generate(self, jobs: list[Job], exchange: HttpExchange, stream: bool) -> Feed:
        return Feed(self.client, self.metrics, self._logprobs, jobs, exchange, stream)
