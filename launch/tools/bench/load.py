"""`latentserve bench --endpoint`: streamed requests against a running server, timed as a user sees them."""

import asyncio
import itertools
import random
import time
from argparse import Namespace
from dataclasses import dataclass, field

import msgspec
import numpy as np
from tqdm import tqdm

from latentserve.async_client import AsyncClient
from latentserve.errors import RequestError
from latentserve.launch.tools.batch.prompts import Job, read_jobs
from latentserve.launch.tools.interruptible import run_interruptibly
from latentserve.params import SamplingParams
from latentserve.protocol import Stats

from .report import Report

GREEDY = SamplingParams(temperature=0)
DEFAULT_REQUESTS = 256
DEFAULT_OUTPUT = range(100, 1025)


@dataclass
class Timeline:
    """One request. All times are in seconds, on one clock."""

    start: float
    end: float = 0.0
    deltas: list[tuple[float, int, int]] = field(default_factory=list)  # time, sample, tokens; none is empty
    prompt_tokens: int = 0
    cached_tokens: int = 0
    refusal: str | None = None

    def token_gaps(self) -> list[float]:
        """ITL: one for each token after a sample's first delta. The tokens of a delta share the wait for it evenly."""
        gaps: list[float] = []
        last: dict[int, float] = {}
        for now, sample, tokens in self.deltas:
            if sample in last:
                gaps += [(now - last[sample]) / tokens] * tokens
            last[sample] = now
        return gaps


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
        ("prompt_tok_s", prompt / seconds, f"prompt tokens a second, {cached / prompt:.0%} of them cached"),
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
    async with AsyncClient(args.endpoint) as client:
        stats = await client.stats()
        jobs = jobs or _random_jobs(args, stats, rng)
        pauses = [rng.expovariate(args.rate) if args.rate else 0.0 for _ in jobs[1:]]
        arrivals = itertools.accumulate(pauses, initial=time.perf_counter())
        slots = asyncio.Semaphore(args.concurrency or len(jobs))

        async def run(job: Job, arrival: float) -> Timeline:
            await asyncio.sleep(arrival - time.perf_counter())
            async with slots:
                # At a rate, a request's clock starts when it is due, so that a late sender hides no waiting.
                timeline = await _follow(client, job, Timeline(arrival if args.rate else time.perf_counter()))
            bar.update()
            return timeline

        with tqdm(total=len(jobs), unit="request", leave=False, disable=None) as bar:
            return await asyncio.gather(*map(run, jobs, arrivals))


async def _follow(client: AsyncClient, job: Job, timeline: Timeline) -> Timeline:
    try:
        async for delta in job.stream(client):
            timeline.end = time.perf_counter()
            if delta.token_ids:
                timeline.deltas.append((timeline.end, delta.index, len(delta.token_ids)))
            if delta.prompt_tokens:
                timeline.prompt_tokens = delta.prompt_tokens
                timeline.cached_tokens = delta.cached_tokens
    except RequestError as error:
        timeline.refusal = f"line {job.line}: {error}" if job.line else str(error)
    return timeline


def _exactly(params: SamplingParams, tokens: int) -> SamplingParams:
    return msgspec.structs.replace(params, max_tokens=tokens, ignore_eos=True, stop=None, stop_token_ids=None)


def _from_file(args: Namespace, rng: random.Random) -> list[Job]:
    jobs, problems = read_jobs(args.input, GREEDY)
    for line, problem in problems.items():  # part of a workload would give figures for another one
        raise RequestError(f"{args.input}, line {line}: {problem}")
    jobs = list(itertools.islice(itertools.cycle(jobs), args.requests or len(jobs)))
    if args.output_tokens:
        return [job._replace(params=_exactly(job.params, rng.choice(args.output_tokens))) for job in jobs]
    return jobs


def _random_jobs(args: Namespace, stats: Stats, rng: random.Random) -> list[Job]:
    """The seed fixes the lengths. The tokens are new each time, so that a second run finds nothing cached."""
    prompts = args.prompt_tokens
    outputs = args.output_tokens or DEFAULT_OUTPUT
    if prompts[-1] + outputs[-1] > stats.max_model_len:
        raise RequestError(
            f"--prompt-tokens {prompts[-1]} and --output-tokens {outputs[-1]} are more than "
            f"the server's context of {stats.max_model_len}"
        )
    tokens = np.random.default_rng()
    lengths = [(rng.choice(prompts), rng.choice(outputs)) for _ in range(args.requests or DEFAULT_REQUESTS)]
    return [
        Job(
            line=0,
            prompt=tokens.integers(stats.vocab_size, size=prompt).tolist(),
            messages=None,
            params=_exactly(GREEDY, output),
            extra={},
        )
        for prompt, output in lengths
    ]
