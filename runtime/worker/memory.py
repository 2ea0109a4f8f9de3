"""How many KV pages fit beside the weights and the steps' own memory."""

import psutil
import torch

from latentserve.errors import EngineError
from latentserve.runtime.messages import DecodeGraph
from latentserve.runtime.settings import Settings

from .warmup import graph_plans
from .worker import Worker

CPU_CACHE_SHARE = 0.25  # of the host's available memory, for all ranks together
GRAPH_POOL_SLACK = 1.25  # the graphs' pool over their peak: blocks of other sizes are not reused
GIB = 2**30


def _graph_bytes(worker: Worker, settings: Settings) -> int:
    """What the graphs' own pool will take, beside the memory of eager steps."""
    torch.cuda.reset_peak_memory_stats()
    for plan in graph_plans(settings):
        worker.run(plan).wait()
        if isinstance(plan.header.form, DecodeGraph):  # the others are smaller
            break
    return int(GRAPH_POOL_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))


def pages_that_fit(worker: Worker, settings: Settings) -> int:
    """Call after the warm-up, while the allocator still holds the memory of the largest step."""
    page_bytes = worker.kv_cache.page_bytes
    if settings.device == "cpu":
        free = psutil.virtual_memory().available // settings.local_workers
        budget = free * CPU_CACHE_SHARE
    else:
        for_graphs = _graph_bytes(worker, settings)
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
