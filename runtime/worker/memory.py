"""How many KV pages, and how much per-request state, fit beside the weights and the steps' own memory."""

from functools import partial
from typing import NamedTuple

import psutil
import torch

from latentserve.errors import EngineError
from latentserve.runtime.messages import DecodeGraph
from latentserve.runtime.settings import Settings, StateSlots

from .warmup import graph_plans
from .worker import Worker

CPU_CACHE_SHARE = 0.25  # of the host's available memory, for all ranks together
GRAPH_POOL_SLACK = 1.25  # the graphs' pool over their peak: blocks of other sizes are not reused
STATE_SHARE = 0.5  # the most that per-request state takes of the budget, unless --kv-tokens sizes the pages
SNAPSHOTS_PER_ROW = 2  # a request leaves one at its prompt's end and one at its answer's
GIB = 2**30


class Room(NamedTuple):
    """In bytes."""

    free: float
    budget: float  # of that, under --memory-fraction


def _graph_bytes(worker: Worker, settings: Settings) -> int:
    """What the graphs' own pool will take, beside the memory of eager steps."""
    torch.cuda.reset_peak_memory_stats()
    for plan in graph_plans(settings):
        worker.run(plan).wait()
        if isinstance(plan.header.form, DecodeGraph):  # the others are smaller
            break
    return int(GRAPH_POOL_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))


def _room(worker: Worker, settings: Settings) -> Room:
    if settings.device == "cpu":
        free = psutil.virtual_memory().available // settings.local_workers
        return Room(free, free * CPU_CACHE_SHARE)
    for_graphs = _graph_bytes(worker, settings)
    free, total = torch.cuda.mem_get_info()
    sharing = -(-settings.local_workers // settings.gpus)
    free = max(0, free // sharing - for_graphs)
    return Room(free, free - total * (1 - settings.memory_fraction) / sharing)


def state_that_fits(
    budget: float,
    *,
    slot_bytes: int,
    page_bytes: int,
    most_pages: int,
    max_running: int,
    fixed_pages: bool = False,
    prefix_cache: bool = True,
) -> StateSlots:
    """The part of one rank's budget that goes to per-request state. It has no rows if not even one fits."""
    per_row = SNAPSHOTS_PER_ROW if prefix_cache else 0
    share = budget - most_pages * page_bytes if fixed_pages else budget * STATE_SHARE
    fitting = max(0, int((share - slot_bytes) // ((1 + per_row) * slot_bytes)))
    rows = min(fitting, max_running)
    # Conversations outnumber running requests, so a low --max-running takes no snapshots away. But these extra
    # ones are worth no more memory than the pages that they unlock.
    useful = most_pages * min(page_bytes, slot_bytes) // slot_bytes
    return StateSlots(rows=rows, snapshots=max(per_row * rows, min(per_row * fitting, useful)), slot_bytes=slot_bytes)


def _most_pages(settings: Settings) -> int:
    if settings.kv_tokens is not None:
        return settings.pages_for(settings.kv_tokens)
    return settings.max_running * settings.pages_for(settings.max_model_len)


def _state_slots(slot_bytes: int, page_bytes: int, room: Room, settings: Settings) -> StateSlots:
    slots = state_that_fits(
        room.budget,
        slot_bytes=slot_bytes,
        page_bytes=page_bytes,
        most_pages=_most_pages(settings),
        max_running=settings.max_running,
        fixed_pages=bool(settings.kv_tokens),
        prefix_cache=settings.prefix_cache,
    )
    if not slots.rows:
        raise EngineError(
            f"no memory is left for a request's state and snapshots ({slot_bytes / GIB:.2f} GiB each, and "
            f"{room.free / GIB:.1f} GiB are free): use more GPUs, a higher --memory-fraction or a lower --kv-tokens"
        )
    return slots


def _pages_that_fit(page_bytes: int, room: Room, settings: Settings) -> int:
    free, budget = room
    pages = _most_pages(settings)
    if settings.kv_tokens is not None:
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
    return min(int(budget // page_bytes), pages)


def divide_memory(worker: Worker, settings: Settings) -> tuple[int, StateSlots | None]:
    """The pages and the state that all ranks have room for.

    Call after the warm-up, while the allocator still holds the memory of the largest step.
    """
    least = partial(worker.model.collectives.least, device=worker.model.weights.device)
    page_bytes = max(1, worker.kv_cache.page_bytes)  # a model's first layers may have no pages
    room = _room(worker, settings)
    if slots := worker.kv_cache.states.slots:
        own = _state_slots(slots.slot_bytes, page_bytes, room, settings)
        slots = StateSlots(rows=least(own.rows), snapshots=least(own.snapshots), slot_bytes=own.slot_bytes)
        room = Room(room.free - slots.bytes, room.budget - slots.bytes)
    return least(_pages_that_fit(page_bytes, room, settings)), slots
