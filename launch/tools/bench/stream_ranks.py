"""Ranks as CUDA streams of one process. They truly run at once on one GPU, so races and the protocol's latency show."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from latentserve.kernels.peer.mailboxes import Mailboxes, buffer_bytes

T = TypeVar("T")

PROGRAMS = 64  # of all ranks. They must fit the GPU together with as many of the kernels that PDL starts early
PATIENCE = 3.0


class StreamRanks:
    """Make it before the process first uses CUDA."""

    def __init__(self, ranks: int, token_bytes: int) -> None:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams can share a queue, and wait for each other
        lanes = PROGRAMS // ranks
        size = buffer_bytes(ranks, lanes, token_bytes)
        buffers = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(ranks)]
        addresses = [buffer.data_ptr() for buffer in buffers]
        self.boxes = [
            Mailboxes.over(buffer, addresses, rank, lanes, token_bytes, PATIENCE) for rank, buffer in enumerate(buffers)
        ]
        self.streams = [torch.cuda.Stream() for _ in buffers]


class Recording(Generic[T]):
    """A graph for each rank. Python would launch a rank's kernels while those of the rank before it already wait."""

    def __init__(self, ranks: StreamRanks, work: Callable[[Mailboxes], T]) -> None:
        self._streams = ranks.streams
        self._graphs = [torch.cuda.CUDAGraph() for _ in ranks.boxes]
        self.results: list[T] = []
        for graph, stream, boxes in zip(self._graphs, ranks.streams, ranks.boxes, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                self.results.append(work(boxes))

    def replay(self, ranks: int | None = None) -> None:
        """On all ranks or the first few, between the current stream's earlier and later work."""
        main = torch.cuda.current_stream()
        for graph, stream in zip(self._graphs[:ranks], self._streams, strict=False):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in self._streams:
            main.wait_stream(stream)
