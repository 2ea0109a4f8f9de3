"""From settings to a warm worker: load, compile, size the cache, capture graphs."""

import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from latentserve.kernels.backend import compiling
from latentserve.models.loading.dummy import load_dummy
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.one_rank import OneRankCollectives, Traffic
from latentserve.runtime.lifeline import Phase
from latentserve.runtime.messages import Eager
from latentserve.runtime.settings import Settings

from .assembly import assemble
from .memory import divide_memory
from .transfers import pin_spare_buffers
from .warmup import decode_plan, graph_plans, prefill_plan, warmup_plans
from .worker import Worker

Join = Callable[[Settings, int], tuple[torch.device, Collectives]]  # brings a rank into its process groups
OnProgress = Callable[[float], None]


def start_worker(settings: Settings, rank: int, report: Callable[[Phase], None], join: Join) -> tuple[Worker, int]:
    """The worker and its number of KV pages."""

    @contextmanager
    def phase(name: str) -> Iterator[OnProgress]:
        start = time.perf_counter()
        shown = 0.0

        def progress(done: float) -> None:
            nonlocal shown
            if shown + 0.02 <= done < 1:
                report(Phase(name, shown := done))

        yield progress
        report(Phase(name, 1, time.perf_counter() - start))

    on_gpu = settings.device == "cuda"
    cores = max(1, len(os.sched_getaffinity(0)) // settings.local_workers)
    if on_gpu or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1 if on_gpu else cores)
    with phase("connect and allocate"):
        device, collectives = join(settings, rank)
        model, checkpoint = assemble(settings, collectives, device)
        worker = Worker(settings, model)

    def load() -> None:
        with phase("load weights") as progress:
            if on_gpu:
                torch.cuda.set_device(device)
            if checkpoint:
                checkpoint.load(model.weights, min(8, cores), progress)
            else:
                load_dummy(model.weights, progress)

    with ThreadPoolExecutor(1) as background:
        loading = background.submit(load)
        if on_gpu:
            with phase("compile kernels"), compiling():
                warm_up(worker, settings)
        loading.result()
    if not settings.allow_admin:
        model.weights.forget_sources()

    with phase("warm up"):
        if on_gpu:
            torch.cuda.empty_cache()
        warm_up(worker, settings)
        if isinstance(collectives, OneRankCollectives):
            _report_traffic(worker, settings, collectives.traffic)
        with model.abridged():
            pages, worker.kv_cache.states.slots = divide_memory(worker, settings)
        worker.kv_cache.allocate(pages)
        worker.eplb.reset_load()
    if settings.graph_rows:
        with phase("capture graphs") as progress:
            capture_graphs(worker, settings, progress)
    return worker, pages


def warm_up(worker: Worker, settings: Settings) -> None:
    with worker.model.abridged():
        for plan in warmup_plans(settings, worker.kv_cache.prefix_pass_tokens):
            worker.model.collectives.line_up()
            worker.run(plan).wait()


def capture_graphs(worker: Worker, settings: Settings, progress: OnProgress) -> None:
    if settings.graph_rows:
        worker.capture(graph_plans(settings), progress)
    warm_up(worker, settings)  # capturing empties the allocator's cache, and a first replay is slow
    pin_spare_buffers(worker.model.weights.device)
    worker.eplb.reset_load()


def _report_traffic(worker: Worker, settings: Settings, traffic: Traffic) -> None:
    """For `bench --one-rank`: the collectives that some typical steps would run."""
    tokens = min(settings.max_step_tokens, settings.max_model_len)
    plans = {
        f"decode, {rows} row{'s' if rows > 1 else ''} a replica": decode_plan(settings, rows)
        for rows in (1, 16, 128)
        if rows <= settings.max_running
    }
    prefill = plans[f"prefill, {tokens:,} tokens a replica"] = prefill_plan(
        settings, tokens, prefix=0, chunk_size=tokens, score=False
    )
    if tokens > max(settings.graph_tokens, default=0):  # no graph fits it, so all-to-all is exact
        prefill.header.form = Eager()
    steps = []
    for name, plan in plans.items():
        plan.work.top_logprobs = 0  # warm-up asks for them, and under TP they have gathers of their own
        traffic.collectives = traffic.bytes = 0
        worker.run(plan).wait()
        steps.append({"step": name, "collectives": traffic.collectives, "bytes": traffic.bytes})
    settings.collectives_file.write_text(json.dumps(steps))
