"""From settings to a warm worker: load, compile, size the cache, capture graphs."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psutil
import torch

from latentserve.errors import EngineError
from latentserve.kernels.backend import compiling, set_batch_invariant
from latentserve.parallel.collectives import Collectives
from latentserve.params import SamplingParams
from latentserve.runtime.lifeline import Phase
from latentserve.runtime.messages import Admission, Chunk, DecodeGraph, Eager, Header, Plan, Work, mask_words
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import most_paged_tokens

from .assembly import assemble, assemble_draft_layer
from .worker import SCORING_ROWS, Worker

CPU_CACHE_SHARE = 0.25  # of the host's available memory, for all ranks together
GRAPH_POOL_SLACK = 1.25  # the graphs' pool over their peak: blocks of other sizes are not reused
GIB = 2**30
Join = Callable[[Settings, int], tuple[torch.device, Collectives]]  # brings a rank into its process groups


def start_worker(settings: Settings, rank: int, report: Callable[[Phase], None], join: Join) -> tuple[Worker, int]:
    """The worker and its number of KV pages."""

    @contextmanager
    def phase(name: str) -> Iterator[Callable[[float], None]]:
        start, shown = time.perf_counter(), 0.0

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
    set_batch_invariant(settings.deterministic)
    with phase("connect and allocate"):
        device, collectives = join(settings, rank)
        model, weights, checkpoint = assemble(settings, collectives, device)
        worker = Worker(
            settings, collectives.layout.replica, model, device, assemble_draft_layer(settings, model, weights)
        )

    def load() -> None:
        with phase("load weights") as progress:
            if on_gpu:
                torch.cuda.set_device(device)
            checkpoint.load(weights, min(8, cores), progress)

    with ThreadPoolExecutor(1) as background:
        loading = background.submit(load)
        if on_gpu:
            with phase("compile kernels"), compiling():
                rehearse(worker, settings)
        loading.result()
    if not settings.allow_admin:
        weights.forget_sources()

    with phase("warm up"):
        if on_gpu:
            torch.cuda.empty_cache()
        rehearse(worker, settings)
        for_graphs = _graph_bytes(worker, settings) if settings.graph_rows else 0
        pages = collectives.least(_pages_that_fit(settings, worker.page_bytes, for_graphs, device), device)
        worker.allocate_cache(pages)
        worker.balance.forget()
    if settings.graph_rows:
        with phase("capture graphs") as progress:
            capture_graphs(worker, settings, progress)
    return worker, pages


def capture_graphs(worker: Worker, settings: Settings, progress: Callable[[float], None]) -> None:
    captures = (
        [partial(worker.prefill.capture, shape) for shape in worker.prefill.shapes] if settings.graph_rows else []
    )
    captures += [
        partial(worker.capture, plan.header)
        for plan in _rehearsal(settings)
        if isinstance(plan.header.form, DecodeGraph)
    ]
    for done, capture in enumerate(captures):
        capture()
        progress(done / len(captures))
    rehearse(worker, settings)  # capturing empties the allocator's cache, and a first replay is slow
    worker.balance.forget()


def rehearse(worker: Worker, settings: Settings) -> None:
    for plan in _rehearsal(settings):
        worker.run(plan).wait()
    worker.prefill.rehearse()


def _rehearsal(settings: Settings) -> list[Plan]:
    """Steps on the null page that meet every kernel variant and the peak of memory, largest first."""
    context, vocab, queries = settings.max_model_len, settings.vocab_size, settings.queries
    params = SamplingParams(max_tokens=context, top_p=0.9, min_tokens=1, stop_token_ids=[0])

    def header(tokens: int, samples: int, scored: int, rows: int, graph: bool) -> Header:
        """A graph's rows are all padding."""
        live, drafting = ([0 if graph else count] * settings.layout.dp for count in (tokens, rows))
        return Header(
            step=0,
            form=DecodeGraph(rows) if graph else Eager(exact_dispatch=False),
            tokens=settings.padded(tokens),
            live=live,
            samples=samples,
            scored=scored,
            queries=queries,
            drafting=drafting if queries > 1 else [],
        )

    def prefill(tokens: int, prefix: int, longest: int) -> Plan:
        chunks: list[Chunk] = []
        for first in range(0, tokens, longest):
            ids = [token % vocab for token in range(first, min(first + longest, tokens))]
            sampling, targets = len(chunks) < settings.max_running, [] if chunks else ids[:SCORING_ROWS]
            chunks.append(Chunk(1, min(prefix, context - len(ids)), ids, sampling, targets))
        samples, scored = sum(chunk.sample for chunk in chunks), len(chunks[0].targets)
        admission, mask = Admission(1, params, 0, 1, [], masked=True), b"\xff" * 4 * mask_words(vocab)
        work = Work([admission], [1, 0, 0], b"", chunks, top_logprobs=1, masks={1: mask})
        return Plan(header(tokens, samples, scored, samples, graph=False), work)

    def decode(rows: int, graph: bool) -> Plan:
        work = Work() if graph else Work(decode_rows=bytes(4 * rows), top_logprobs=1)
        return Plan(header(rows * queries, rows * queries, 0, rows, graph), work)

    longest = max(1, context // 2)
    if settings.device == "cpu":
        return [prefill(min(4, settings.max_step_tokens), 0, longest)]
    most, running = settings.max_step_tokens, settings.max_running
    plans = [prefill(most, most, longest), decode(running, graph=False)]
    # Paged attention has variants by its number of tokens, and by whether they are a row's queries or a chunk's.
    paged = most_paged_tokens(settings)
    sizes = [paged, *(1 << power for power in reversed(range(10, (paged - 1).bit_length()))), 16, 2, 1]
    plans += [prefill(min(most, tokens), 1, 1) for tokens in sizes]
    plans += [decode(rows, graph=False) for rows in (5, 2, 1) if rows < running]
    # These meet the variants for steps that fit no graph.
    plans += [prefill(1 << power, 1, longest) for power in reversed(range((most - 1).bit_length()))]
    plans += [prefill(min(most, 2), 0, longest)]
    return plans + [decode(rows, graph=True) for rows in reversed(settings.graph_rows)]


def _graph_bytes(worker: Worker, settings: Settings) -> int:
    """What the graphs' own pool will take, beside the memory of the steps that launch kernel by kernel."""
    torch.cuda.reset_peak_memory_stats()
    worker.prefill.rehearse()
    worker.run(next(plan for plan in _rehearsal(settings) if isinstance(plan.header.form, DecodeGraph))).wait()
    return int(GRAPH_POOL_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))


def _pages_that_fit(settings: Settings, page_bytes: int, for_graphs: int, device: torch.device) -> int:
    """Call after the rehearsal, while the allocator still holds the memory of the largest step."""
    if device.type == "cpu":
        free = psutil.virtual_memory().available // settings.local_workers
        budget = free * CPU_CACHE_SHARE
    else:
        free, total = torch.cuda.mem_get_info()
        sharing = -(-settings.local_workers // settings.gpus)
        free = max(0, free // sharing - for_graphs)
        budget = free - total * (1 - settings.memory_fraction) / sharing
    if settings.kv_tokens is not None:
        pages = settings.pages_for(settings.kv_tokens)
        if pages * page_bytes > free:
            raise EngineError(
                f"--kv-tokens {settings.kv_tokens} needs {pages * page_bytes / GIB:.1f} GiB on each rank, "
                f"and {free / GIB:.1f} GiB are free"
            )
        return pages
    if budget < page_bytes:
        raise EngineError(
            f"no memory is left for the KV cache ({free / GIB:.1f} GiB are free): use more GPUs, "
            "a higher --memory-fraction or a lower --max-step-tokens"
        )
    return min(int(budget // page_bytes), settings.max_running * settings.pages_for(settings.max_model_len))
