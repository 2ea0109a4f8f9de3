"""Has the server answer a job, and gives the fields of its result."""

import asyncio
import uuid
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from latentserve.async_client import AsyncClient, collect
from latentserve.errors import RequestError
from latentserve.protocol import Delta, Output
from latentserve.runtime.chat import model
from latentserve.runtime.chat.bodies import BODY_OF_URL, Json, convert
from latentserve.runtime.chat.wire import AskJobs, AskTokens, Jobs, Tokens
from latentserve.runtime.chat.writer import ResponseWriter
from latentserve.runtime.tokenizer.detokenizer import ByteDetokenizer, Detokenizer

from .jobs import HttpRequest, Job, with_numbers

UNWRITTEN = {"samples", "queue_seconds", "tool_calls_whole", "weight_versions"}
ONLY_IF_SET = {field.name for field in msgspec.structs.fields(Output) if not field.required} - {"content"}


class Answer(NamedTuple):
    fields: Json
    tokens: int  # generated


class _Vocabulary:
    """The server's, which a batch fetches if it has logprobs to write."""

    def __init__(self) -> None:
        self._spellings: list[bytes] = []
        self._special: set[int] = set()
        self._lock = asyncio.Lock()
        self._is_whole = False
        self.token_bytes: Callable[[int], bytes] = self._spellings.__getitem__

    def new_detokenizer(self, skips_special: bool) -> Detokenizer:
        return ByteDetokenizer(
            lambda token: b"" if skips_special and token in self._special else self._spellings[token]
        )

    async def fetch(self, client: AsyncClient) -> None:
        async with self._lock:
            while not self._is_whole:
                question = msgspec.to_builtins(AskTokens(len(self._spellings)))
                tokens = msgspec.convert(await client._consult(question), Tokens)
                self._spellings += tokens.spellings
                self._special.update(tokens.special)
                self._is_whole = not tokens.spellings


class Answerer:
    def __init__(self, client: AsyncClient, model_name: str) -> None:
        self._client = client
        self._model_name = model_name
        self._vocabulary = _Vocabulary()

    async def answer(self, job: Job) -> Answer:
        if job.request:
            return await self._respond(job.request)
        options = job.body or {}
        echo = ""
        if options.get("echo") is True and job.prompt is not None:
            given = msgspec.to_builtins(job.params, str_keys=True) | with_numbers(options) | {"prompt": job.prompt}
            echo = (await self._jobs("/v1/completions", given)).jobs[0].echo
        output = await collect(job.stream(self._client, stream=False))
        samples = [_fields(sample, echo, options.get("include_reasoning") is not False) for sample in output.samples]
        fields = samples[0] | ({"samples": samples} if len(samples) > 1 else {})
        return Answer(fields, sum(len(sample.token_ids) for sample in output.samples))

    async def _respond(self, request: HttpRequest) -> Answer:
        """By the steps of the HTTP process, of which the server takes those that need its tokenizer."""
        planned = await self._jobs(request.url, request.body)
        body = convert(request.body, BODY_OF_URL[request.url], planned.ignored)
        params = planned.jobs[0].params
        if params.logprobs is not None or params.prompt_logprobs is not None:
            await self._vocabulary.fetch(self._client)
        tasks = [asyncio.create_task(self._deltas(job, at * params.n)) for at, job in enumerate(planned.jobs)]
        try:
            deltas = [delta for each in await asyncio.gather(*tasks) for delta in each]
        except RequestError as error:
            raise model.in_terms_of(body, error) from None
        finally:
            for task in tasks:
                task.cancel()
        writer = ResponseWriter(self._vocabulary, body, planned.jobs, self._model_name)
        request_id = uuid.uuid4().hex
        response = {"status_code": 200, "request_id": request_id, "body": writer.whole(deltas)}
        fields = {"id": f"batch_req_{request_id}", "custom_id": request.custom_id, "response": response, "error": None}
        return Answer(fields, writer.usage.generated)

    async def _jobs(self, url: str, body: Json) -> Jobs:
        return msgspec.convert(await self._client._consult(msgspec.to_builtins(AskJobs(url, body))), Jobs)

    async def _deltas(self, job: model.Job, first_index: int) -> list[Delta]:
        answer = msgspec.to_builtins(job.answer)
        deltas = [delta async for delta in self._client._deltas(job.params, prompt=job.prompt, answer=answer)]
        for delta in deltas:
            delta.index += first_index
        return deltas


def _fields(output: Output, echo: str, with_reasoning: bool) -> Json:
    fields = msgspec.structs.asdict(output) | {"text": echo + output.text}
    if output.finish_reason == "stop" and output.tool_calls_whole:
        fields["finish_reason"] = "tool_calls"
    if not with_reasoning:
        del fields["reasoning"]
    return {
        name: value
        for name, value in fields.items()
        if name not in UNWRITTEN and (value if name in ONLY_IF_SET else value is not None)
    }
