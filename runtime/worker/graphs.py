"""CUDA graphs by the form of their step. They share one memory pool, since one runs at a time."""

from collections.abc import Callable

import torch

from latentserve.kernels.backend import nvtx_range
from latentserve.runtime.messages import StepForm


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[StepForm, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, form: StepForm, launch: Callable[[], object]) -> None:
        """`launch` must read and write memory that is the same in every step of this form."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            launch()
        self._graphs[form] = graph

    def run(self, form: StepForm, launch: Callable[[], object]) -> None:
        """Replay the form's graph. Before it is captured, and on the CPU, `launch` does the same kernel by kernel."""
        if graph := self._graphs.get(form):
            with nvtx_range("replay"):
                graph.replay()
        else:
            launch()
