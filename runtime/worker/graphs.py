"""CUDA graphs, whole or piecewise. Those of one `Graphs` share a memory pool, since one runs at a time."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TypeVar

import torch
from torch import Tensor

from latentserve.kernels.backend import nvtx_range

Result = TypeVar("Result")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures: cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def capturing(device: torch.device) -> Iterator[None]:
    """Around calls of `Graphs.capture`. The allocator's cache makes room for their pools."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream(device)):
        yield
    torch.cuda.synchronize()


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the graphs' pool stays free to reuse for later pieces and other graphs."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._pieces: dict[Hashable, list[Callable[[], object]]] = {}
        self._open: tuple[list[Callable[[], object]], torch.cuda.CUDAGraph] | None = None  # during a capture

    def capture(self, key: Hashable, launch: Callable[[], Result]) -> Result:
        """`launch` must read and write memory that is the same in every step with this key."""
        pieces = self._pieces[key] = []
        self._begin_piece(pieces)
        try:
            return launch()
        finally:
            if self._open:
                self._end_piece()

    def run(self, key: Hashable, launch: Callable[[], object]) -> None:
        """Replay the key's graph. Before it is captured, and on the CPU, `launch` does the same kernel by kernel."""
        if key in self._pieces:
            with nvtx_range("replay"):
                self.replay(key)
        else:
            launch()

    def replay(self, key: Hashable) -> None:
        for piece in self._pieces[key]:
            piece()

    def cut(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """Within a `launch`: `work(*tensors)` stays outside the graph, and runs anew in each replay.

        It leaves its results in `tensors`, and must hold no other tensor that the launch has made.
        """
        if not self._open:
            return work(*tensors)
        pieces = self._end_piece()
        pieces.append(functools.partial(work, *map(unowned, tensors)))
        self._begin_piece(pieces)

    def clear(self) -> None:
        self._pieces = {}
        self._pool = self._pool and torch.cuda.graph_pool_handle()

    def _begin_piece(self, pieces: list[Callable[[], object]]) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = pieces, graph

    def _end_piece(self) -> list[Callable[[], object]]:
        assert self._open
        (pieces, graph), self._open = self._open, None
        graph.capture_end()
        pieces.append(lambda: graph.replay())
        return pieces
