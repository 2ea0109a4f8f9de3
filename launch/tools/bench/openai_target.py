"""Load on any server with OpenAI's API. Small requests first find out which of the usual extensions it takes."""

import sys
import time
from contextlib import AsyncExitStack
from typing import Any, Self

import aiohttp
import msgspec
import numpy as np

from latentserve.async_client import Prompt
from latentserve.errors import EngineError
from latentserve.launch.tools.batch.jobs import Job
from latentserve.launch.tools.http_client import HttpServer, complaint, error_message

from .timeline import Timeline

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROBE_SECONDS = 120
VOCABULARIES = (30000, 200)  # the API does not tell: below any real model's, and below a toy's
WORDS = "time year people way day man thing woman life child world school state family group country hand part place"


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Card]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.text) or any(value for key, value in (self.delta or {}).items() if key != "role")


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class OpenAiTarget:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        self._server = HttpServer(url, api_key)
        self._model = model
        self._cleanup = AsyncExitStack()
        self._has_completions = True
        self._ignores_eos = True
        self._vocabulary: int | None = None  # None: prompts must be text
        self._streaming: dict[str, Any] = {}  # the body's stream_options
        self.context: int | None = None

    async def __aenter__(self) -> Self:
        async with self._server.reaching(PROBE_SECONDS) as session:
            await self._choose_model(session)
            await self._probe(session)
        self._session = await self._cleanup.enter_async_context(self._server.session())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def _choose_model(self, session: aiohttp.ClientSession) -> None:
        models = await self._server.get(session, "/v1/models", _Models)
        cards = {card.id: card for card in models.data} if models else {}
        self._model = self._model or next(iter(cards), None)
        if not self._model:
            raise EngineError(f"{self._server.root}/v1/models lists no model; name one with --model")
        self.context = cards[self._model].max_model_len if self._model in cards else None

    async def _probe(self, session: aiohttp.ClientSession) -> None:
        async def refusal(prompt: str | list[int] = "1", **fields: Any) -> str | None:
            route, body = self._addressed(prompt, None)
            async with session.post(route, json=body | {"max_tokens": 1} | fields) as response:
                if response.status in (401, 403, 429, 503):  # says nothing of the fields
                    raise EngineError(f"{route} answers {await complaint(response)}")
                return None if response.ok and await response.read() else await complaint(response)

        if first := await refusal():
            self._has_completions = False
            if second := await refusal():
                raise EngineError(f"{COMPLETIONS} answers {first}; and {CHAT} answers {second}")
            _note("has no completions, so prompts go as chats")
        for size in VOCABULARIES if self._has_completions else ():
            if not self._vocabulary and not await refusal([size - 1]):
                self._vocabulary = size
        if not self._vocabulary:
            _note("takes no token ids, so a random prompt has a word for each token")
        if await refusal(ignore_eos=True):
            self._ignores_eos = False
            _note("refuses ignore_eos, so answers may be shorter than --output-tokens")
        for options in ({"include_usage": True, "continuous_usage_stats": True}, {"include_usage": True}):
            if not await refusal(stream_options=options):
                self._streaming = {"stream_options": options}
                return
        _note("reports no usage, so each chunk counts as one token")

    def random_prompt(self, tokens: int, rng: np.random.Generator) -> str | list[int]:
        if self._vocabulary:
            return rng.integers(self._vocabulary, size=tokens).tolist()
        return " ".join(rng.choice(WORDS.split(), size=tokens))

    def _addressed(self, prompt: Prompt | None, messages: Any) -> tuple[str, dict[str, Any]]:
        body = {"model": self._model, "stream": True}
        if prompt is not None and self._has_completions:
            return self._server.root + COMPLETIONS, body | {"prompt": prompt}
        return self._server.root + CHAT, body | {"messages": messages or [{"role": "user", "content": prompt}]}

    async def follow(self, job: Job, timeline: Timeline) -> None:
        route, body = self._addressed(job.prompt, job.messages)
        fields = {"temperature": job.params.temperature} | msgspec.to_builtins(job.params, str_keys=True)
        if not self._ignores_eos:
            fields.pop("ignore_eos", None)
        timeline.prompt_tokens = len(job.prompt) if isinstance(job.prompt, list) else 0
        try:
            async with self._session.post(route, json=(job.body or {}) | fields | body | self._streaming) as response:
                if response.ok:
                    await _read_stream(response, timeline, job.params.n)
                else:
                    timeline.refusal = await complaint(response)
        except (aiohttp.ClientError, msgspec.DecodeError, UnicodeError) as error:
            timeline.refusal = f"{type(error).__name__}: {error}"


def _note(what: str) -> None:
    print(f"note: this server {what}", file=sys.stderr)


async def _read_stream(response: aiohttp.ClientResponse, timeline: Timeline, samples: int) -> None:
    """A chunk's tokens are what its usage has gained. Without that it has one, until the last usage gives the sum."""
    counted = reported = finished = 0
    is_continuous = True  # every chunk with output has had a usage
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data in (b"", b"[DONE]"):
            continue
        now = time.perf_counter()
        chunk = _decode_chunk(data)
        if chunk.error:
            timeline.refusal = error_message(chunk.error)
            return
        if usage := chunk.usage:
            reported = usage.completion_tokens or reported
            timeline.prompt_tokens = usage.prompt_tokens or timeline.prompt_tokens
            timeline.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or timeline.cached_tokens
        for choice in chunk.choices or ():
            is_continuous &= usage is not None or not choice.has_output
            # With several samples, servers differ in whose tokens a chunk's usage counts.
            tokens = reported - counted if is_continuous and samples == 1 else int(choice.has_output)
            if tokens > 0:
                timeline.deltas.append((now, choice.index, tokens))
                counted += tokens
            finished += bool(choice.finish_reason)
            timeline.end = now
    if finished < samples:
        timeline.refusal = "the stream ended without a finish_reason"
    elif reported and reported != counted:
        timeline.spread(reported)
