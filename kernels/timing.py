"""Times work on the GPU as a step runs it: replayed from a CUDA graph, between events."""

from collections.abc import Callable
from itertools import pairwise

import torch


def recorded(work: Callable[[int], object], turns: int = 1) -> Callable[[], object]:
    """The replay of a graph of `work(turn)` for each turn. NCCL's own threads may use CUDA during the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for turn in range(turns):
            work(turn)
    return graph.replay


def replay_seconds(replay: Callable[[], object], count: int) -> list[float]:
    """The times of `count` replays in a row. One more goes before them, so that the GPU never waits for a launch."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]
