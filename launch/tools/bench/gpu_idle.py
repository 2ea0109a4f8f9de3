"""The share of the time in which a GPU runs nothing, from a profiler's trace of an engine under steady traffic."""

import asyncio
import gzip
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from latentserve.async_client import AsyncClient
from latentserve.errors import EngineError
from latentserve.params import SamplingParams

from .stand_ins import RequestMix

TRACED_SECONDS = 6.0
SKIPPED_SHARE = 1 / 6  # of the trace, at its start: starting the profiler stops the worker, and drains the GPU
BACKLOG_ROUNDS = 3  # each waits for the prompts before it, and meanwhile fewer new ones come
PROFILER_PATIENCE = 120.0
BUSY = ("kernel", "gpu_memcpy", "gpu_memset")  # categories of a trace's events


class _Event(msgspec.Struct, gc=False):
    cat: str = ""
    ts: float = 0.0
    dur: float = 0.0


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


def idle_share(trace: bytes, skipped: float = SKIPPED_SHARE) -> float:
    """From the first kernel's start to the last one's end, less the first `skipped` of that. Kernels may overlap."""
    events = msgspec.json.decode(trace.decode(errors="replace"), type=_Trace).trace_events
    spans = sorted((event.ts, event.ts + event.dur) for event in events if event.cat in BUSY)
    if not spans:
        raise EngineError("the profiler recorded no kernel; CUPTI may be missing or in use")
    first = busy_until = spans[0][0] + skipped * (max(end for _, end in spans) - spans[0][0])
    idle = 0.0
    for start, end in spans:
        idle += max(0.0, start - busy_until)
        busy_until = max(busy_until, end)
    return idle / (busy_until - first)


async def trace_traffic(endpoint: str, traffic: RequestMix, requests: int, draw: Callable[[int], list[int]]) -> bytes:
    """Rank 0's trace while `requests` are open: a new one replaces each that ends. `draw` makes so many tokens."""
    lengths = random.Random(0)
    prefix = draw(traffic.shared_prefix)

    async def ask(client: AsyncClient, share: float) -> None:
        prompt = prefix + draw(lengths.randrange(*traffic.prompt))
        tokens = max(1, round(share * lengths.randrange(*traffic.answer)))
        await client.generate(prompt, SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))

    async def keep_asking(client: AsyncClient) -> None:
        await ask(client, lengths.random())  # as if it were under way, so that arrivals are steady from the start
        while True:
            await ask(client, 1)

    async def trace(client: AsyncClient, folder: str) -> str:
        for _ in range(BACKLOG_ROUNDS):
            await ask(client, 0)
        try:
            await client.start_profile(folder, timeout=PROFILER_PATIENCE)
            await asyncio.sleep(TRACED_SECONDS)
            return (await client.stop_profile(timeout=PROFILER_PATIENCE))[0]
        except TimeoutError:
            raise EngineError(f"the profiler did not answer within {PROFILER_PATIENCE:g} s") from None

    with tempfile.TemporaryDirectory(prefix="latentserve-") as folder:
        async with AsyncClient(endpoint) as client:
            askers = [asyncio.create_task(keep_asking(client)) for _ in range(requests)]
            tracer = asyncio.create_task(trace(client, folder))
            done, pending = await asyncio.wait([*askers, tracer], return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            await asyncio.gather(*done)  # an asker ends only by an error
        return gzip.decompress(Path(tracer.result()).read_bytes())
