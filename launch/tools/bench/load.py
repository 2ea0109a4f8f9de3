"""`latentserve bench --endpoint`: streamed requests against a running server, timed as a user sees them."""

import asyncio
import itertools
import random
import sys
import time
from argparse import Namespace
from typing import Self

import msgspec
import numpy as np
from tqdm import tqdm

from latentserve.async_client import AsyncClient
from latentserve.errors import RequestError
from latentserve.launch.tools.batch.jobs import Job
from latentserve.launch.tools.batch.prompts import read_jobs
from latentserve.launch.tools.http_client import is_url
from latentserve.launch.tools.interruptible import run_interruptibly
from latentserve.params import SamplingParams

from .openai_target import OpenAiTarget
from .report import Report
from .timeline import Timeline

GREEDY = SamplingParams(temperature=0)
DEFAULT_REQUESTS = 256
DEFAULT_OUTPUT = range(100, 1025)


class SdkTarget:
    """Our own server, through its socket."""

    def __init__(self, endpoint: str) -> None:
        self._client = AsyncClient(endpoint)
        self._vocabulary = 0
        self.context: int | None = None

    async def __aenter__(self) -> Self:
        try:
            stats = await self._client.stats()
        except BaseException:
            await self._client.close()
            raise
        self._vocabulary = stats.vocab_size
        self.context = stats.max_model_len
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    def random_prompt(self, tokens: int, rng: np.random.Generator) -> list[int]:
        return rng.integers(self._vocabulary, size=tokens).tolist()

    async def follow(self, job: Job, timeline: Timeline) -> None:
        try:
            async for delta in job.stream(self._client):
                timeline.end = time.perf_counter()
                if delta.token_ids:
                    timeline.deltas.append((timeline.end, delta.index, len(delta.token_ids)))
                if delta.prompt_tokens:
                    timeline.prompt_tokens = delta.prompt_tokens
                    timeline.cached_tokens = delta.cached_tokens
        except RequestError as error:
            timeline.refusal = str(error)


Target = SdkTarget | OpenAiTarget


def bench_load(args: Namespace) -> None:
    report = Report(args.json, endpoint=args.endpoint, rate=args.rate, concurrency=args.concurrency, input=args.input)
    timelines = run_interruptibly(_load(args))
    served = [timeline for timeline in timelines if not timeline.refusal]
    refusals = [timeline.refusal for timeline in timelines if timeline.refusal]
    if served:
        report.record("refused", [len(refusals)], f"of {len(timelines)} requests; left out below")
        for name, value, summary in figures(served):
            report.record(name, [value], summary)
    if refusals:
        raise RequestError(f"{len(refusals)} of {len(timelines)} requests were refused. The first: {refusals[0]}")


def figures(timelines: list[Timeline]) -> list[tuple[str, float, str]]:
    seconds = max(timeline.end for timeline in timelines) - min(timeline.start for timeline in timelines)
    prompt = sum(timeline.prompt_tokens for timeline in timelines)
    cached = sum(timeline.cached_tokens for timeline in timelines)
    output = sum(tokens for timeline in timelines for _, _, tokens in timeline.deltas)
    rows = [
        ("seconds", seconds, "from the first request to the last token"),
        ("requests_s", len(timelines) / seconds, "requests a second"),
        ("prompt_tok_s", prompt / seconds, f"prompt tokens a second, {cached / max(prompt, 1):.0%} of them cached"),
        ("output_tok_s", output / seconds, f"output tokens a second, {output:,} in all"),
    ]
    waits = {
        "first_token": [timeline.deltas[0][0] - timeline.start for timeline in timelines if timeline.deltas],
        "inter_token": [gap for timeline in timelines for gap in timeline.token_gaps()],
        "request": [timeline.end - timeline.start for timeline in timelines],
    }
    for (name, values), summary in zip(waits.items(), ("TTFT", "ITL", "end-to-end latency"), strict=True):
        for percent in (50, 99) if values else ():
            rows.append((f"{name}_p{percent}_ms", float(np.percentile(values, percent)) * 1e3, summary))
    return rows


async def _load(args: Namespace) -> list[Timeline]:
    rng = random.Random(args.seed)
    jobs = _from_file(args, rng) if args.input else []
    async with _target(args, jobs) as target:
        jobs = jobs or _random_jobs(args, target, rng)
        pauses = [rng.expovariate(args.rate) if args.rate else 0.0 for _ in jobs[1:]]
        arrivals = itertools.accumulate(pauses, initial=time.perf_counter())
        slots = asyncio.Semaphore(args.concurrency or len(jobs))

        async def run(job: Job, arrival: float) -> Timeline:
            await asyncio.sleep(arrival - time.perf_counter())
            async with slots:
                # At a rate, a request's clock starts when it is due, so that a late sender hides no waiting.
                timeline = Timeline(arrival if args.rate else time.perf_counter())
                await target.follow(job, timeline)
            if timeline.refusal and job.line:
                timeline.refusal = f"line {job.line}: {timeline.refusal}"
            bar.update()
            return timeline

        with tqdm(total=len(jobs), unit="request", leave=False, disable=None) as bar:
            return await asyncio.gather(*map(run, jobs, arrivals))


def _target(args: Namespace, jobs: list[Job]) -> Target:
    if not is_url(args.endpoint):
        if args.model or args.api_key:
            args.complain("--model and --api-key are for an http:// address")
        return SdkTarget(args.endpoint)
    if any(job.prompt is not None and job.params.max_tokens is None for job in jobs):
        print("note: without max_tokens or --output-tokens, servers may end a completion at 16 tokens", file=sys.stderr)
    return OpenAiTarget(args.endpoint, args.api_key, args.model)


def _exactly(job: Job, tokens: int) -> Job:
    params = msgspec.structs.replace(job.params, max_tokens=tokens, ignore_eos=True, stop=None, stop_token_ids=None)
    body = {name: value for name, value in (job.body or {}).items() if name != "max_completion_tokens"}
    return job._replace(params=params, body=body or None)


def _from_file(args: Namespace, rng: random.Random) -> list[Job]:
    jobs, problems = read_jobs(args.input, GREEDY)
    for line, problem in problems.items():  # part of a workload would give figures for another one
        raise RequestError(f"{args.input}, line {line}: {problem}")
    jobs = list(itertools.islice(itertools.cycle(jobs), args.requests or len(jobs)))
    if args.output_tokens:
        return [_exactly(job, rng.choice(args.output_tokens)) for job in jobs]
    return jobs


def _random_jobs(args: Namespace, target: Target, rng: random.Random) -> list[Job]:
    """The seed fixes the lengths. The tokens are new each time, so that a second run finds nothing cached."""
    prompts = args.prompt_tokens
    outputs = args.output_tokens or DEFAULT_OUTPUT
    if target.context and prompts[-1] + outputs[-1] > target.context:
        raise RequestError(
            f"--prompt-tokens {prompts[-1]} and --output-tokens {outputs[-1]} are more than "
            f"the server's context of {target.context}"
        )
    tokens = np.random.default_rng()
    lengths = [(rng.choice(prompts), rng.choice(outputs)) for _ in range(args.requests or DEFAULT_REQUESTS)]
    empty = Job(line=0, prompt=None, messages=None, params=GREEDY, extra={})
    return [_exactly(empty._replace(prompt=target.random_prompt(prompt, tokens)), output) for prompt, output in lengths]
