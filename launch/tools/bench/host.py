"""`latentserve bench host`: what the processes around the workers cost, beside their targets."""

import gc
import os
import statistics
import tempfile
import time
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from latentserve.launch.engine import Engine
from latentserve.launch.options import Options
from latentserve.launch.preflight import GRAPH_ROWS, GRAPH_TOKENS, resolve_settings
from latentserve.parallel.layout import Layout

from .dp_steps import TRAFFIC, StepCounts, count_steps
from .report import Report, checked_rows
from .stand_ins import BusyScheduler, RequestMix, cpu_seconds, text_streams
from .tp_sampling import received_logits_share

RUNNING = 256
STEPS = 256
FEW = 1_000
MANY = 10_000
STREAM_TOKENS = 512
IDLE_SECONDS = 3


class Target(NamedTuple):
    summary: str
    limit: float
    higher_is_better: bool = False


TARGETS = {
    "step_8x256_ms": Target("CPU ms a step", 5),
    "step_1_ms": Target("CPU ms a step", 0.2),
    "drafts_3": Target("times as slow", 1.3),
    "dp_live_percent": Target("% of tokens", 85, higher_is_better=True),
    "dp_eager_percent": Target("% of steps", 5),
    "mask_stall_percent": Target("% of steps", 1),
    "tp_logits_percent": Target("% of the logits", 25),
    "waiting_x10": Target("times as slow", 1.1),  # no slower, as far as a run can tell
    "prefixes_x10": Target("times as slow", 1.1),
    "stream_tok_cpu_s": Target("tokens/CPU-second", 50_000, higher_is_better=True),
    "stream_tok_s": Target("tokens/second", 50_000, higher_is_better=True),
    "idle_cpu_percent": Target("% of a core", 1),
}


class _Rows:
    """A method for each target, which gives the value of each run."""

    def __init__(self, model: str, runs: int, folder: Path) -> None:
        self._runs = range(runs)
        self._folder = folder
        self._settings = msgspec.structs.replace(  # a GPU engine's
            resolve_settings(
                model, Options(device="cpu", max_running=RUNNING, max_step_tokens=8192, page_size=64), folder
            ),
            max_model_len=2048,
            graph_rows=GRAPH_ROWS,
            graph_tokens=GRAPH_TOKENS,
        )

    def step_8x256_ms(self) -> list[float]:
        scheduler = BusyScheduler(msgspec.structs.replace(self._settings, layout=Layout(dp=8)))
        return [scheduler.step_ms(STEPS) for _ in self._runs]

    def step_1_ms(self) -> list[float]:
        scheduler = BusyScheduler(msgspec.structs.replace(self._settings, max_running=1))
        return [scheduler.step_ms(8 * STEPS) for _ in self._runs]

    def drafts_3(self) -> list[float]:
        """Answers are so long that all steps only decode, and every step has its drafts."""
        node = msgspec.structs.replace(self._settings, layout=Layout(dp=8), always_draft_rows=RUNNING)
        traffic = RequestMix(prompt=(20, 40), answer=(30_000, 40_000))
        return self._slowdown(*(BusyScheduler(msgspec.structs.replace(node, draft_tokens=k), traffic) for k in (0, 3)))

    def dp_live_percent(self) -> list[float]:
        return [100 * min(counts.live_share for counts in self._dp_counts)]

    def dp_eager_percent(self) -> list[float]:
        return [100 * max(counts.eager_share for counts in self._dp_counts)]

    def mask_stall_percent(self) -> list[float]:
        scheduler = BusyScheduler(self._settings, RequestMix(answer=(1000, 1025), requests=64, grammars=1))
        before = scheduler.stalls
        scheduler.step_ms(STEPS)
        return [100 * (scheduler.stalls - before) / STEPS]

    def tp_logits_percent(self) -> list[float]:
        return [100 * received_logits_share(self._folder, tp=8, rows=64)]

    def waiting_x10(self) -> list[float]:
        return self._slowdown(*(BusyScheduler(self._settings, waiting=count) for count in (FEW, MANY)))

    def prefixes_x10(self) -> list[float]:
        return self._slowdown(*(BusyScheduler(self._settings, prefixes=count) for count in (FEW, MANY)))

    def stream_tok_cpu_s(self) -> list[float]:
        return [by_cpu for by_cpu, _ in self._stream_rates]

    def stream_tok_s(self) -> list[float]:
        return [by_clock for _, by_clock in self._stream_rates]

    def idle_cpu_percent(self) -> list[float]:
        """Of a whole engine after a request: the demo model's, with its real worker, supervisor and client."""
        with Engine("demo", device="cpu", quiet=True) as engine:
            engine.generate("1")
            processes = [psutil.Process(pid) for pid in (os.getpid(), *(each.pid for each in engine.stats().processes))]

            def percent() -> float:
                before = sum(map(cpu_seconds, processes))
                time.sleep(IDLE_SECONDS)
                return (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS * 100

            return [percent() for _ in self._runs]

    @cached_property
    def _dp_counts(self) -> list[StepCounts]:
        return [count_steps(self._settings, traffic, 4 * STEPS) for traffic in TRAFFIC.values()]

    @cached_property
    def _stream_rates(self) -> list[tuple[float, float]]:
        with text_streams(self._settings) as streams:
            return [streams.rates(RUNNING, STREAM_TOKENS) for _ in self._runs]

    def _slowdown(self, few: BusyScheduler, many: BusyScheduler) -> list[float]:
        """The two take turns, so that both meet the same noise."""
        runs = [[(few.step_ms(16), many.step_ms(16)) for _ in range(STEPS // 8)] for _ in self._runs]
        return [sum(slow for _, slow in turns) / sum(fast for fast, _ in turns) for turns in runs]


def bench_host(args: Namespace) -> None:
    names = checked_rows(args.rows or list(TARGETS), TARGETS)
    report = Report(args.json, model=args.model, targets={name: TARGETS[name].limit for name in names})
    with tempfile.TemporaryDirectory(prefix="latentserve-", dir="/tmp") as folder:  # a socket's path must be short
        rows = _Rows(args.model, args.runs, Path(folder))
        # Collect as the scheduler process does, which has none of torch's objects to walk.
        gc.freeze()
        gc.set_threshold(50_000, 50, 1000)
        for name in names:
            values = getattr(rows, name)()
            summary, limit, higher_is_better = TARGETS[name]
            met = (statistics.median(values) >= limit) == higher_is_better
            target = f"{'over' if higher_is_better else 'under'} {limit:,g}"
            report.record(name, values, f"{summary:<18}{'met' if met else 'MISSED':>6}: {target}")
        gc.unfreeze()  # or Triton reports its frozen objects as leaks when Python exits
