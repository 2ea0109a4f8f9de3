"""CUDA graphs of the model's pass over a short step with prompt chunks, which would otherwise wait for Python.

A graph has a fixed number of tokens and reads a batch in fixed memory. All its tokens are expanded, and its
tiles say which of them attend. A second graph for each size also runs paged attention over its first tokens,
with no keys for those that are not paged. The step's header says which to use.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.prefill_attention import TILE_QUERIES
from latentserve.kernels.rows import StepTokens
from latentserve.models.batch import Batch
from latentserve.runtime.settings import Settings
from latentserve.runtime.step_forms import GRAPH_CHUNKS, graph_paged_tokens

from .batches import Batches


def _most_tiles(tokens: int) -> int:
    return tokens // TILE_QUERIES + GRAPH_CHUNKS


class PrefillGraphs:
    def __init__(
        self, settings: Settings, batches: Batches, forward: Callable[[Batch], Tensor], device: torch.device, pool: Any
    ) -> None:
        self._sizes = [settings.padded(size) for size in settings.graph_tokens]
        self._settings, self._batches, self._forward, self._pool = settings, batches, forward, pool
        most = max(self._sizes, default=0)
        self._first_tile = settings.layout.dp + -settings.layout.dp % 4  # the tiles follow the live counts, on 16 bytes
        self._counts = torch.zeros(self._first_tile + 4 * _most_tiles(most), dtype=torch.int32, device=device)
        self._tokens = StepTokens.empty(self._counts, most)
        self.tokens = {size: StepTokens(*(field[:size] for field in self._tokens)) for size in self._sizes}
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._states: Tensor | None = None  # all shapes write here; the largest runs first

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """(tokens, of which may be paged), largest first"""
        return [
            (size, paged) for size in reversed(self._sizes) for paged in (graph_paged_tokens(size, self._settings), 0)
        ]

    def rehearse(self) -> None:
        """Run every shape on padding alone."""
        for fixed in (*self._tokens, self._counts):
            fixed.zero_()
        for shape in self.shapes:
            self._run_shape(shape)

    def capture(self, shape: tuple[int, int]) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            self._run_shape(shape)
        self._graphs[shape] = graph

    def _run_shape(self, shape: tuple[int, int]) -> Tensor:
        """The final states for what the fixed memory holds."""
        size, paged = shape
        if self._states is not None and shape in self._graphs:
            self._graphs[shape].replay()
            return self._states[:size]
        live, tiles = (
            self._counts[: self._settings.layout.dp],
            self._counts[self._first_tile :].view(-1, 4)[: _most_tiles(size)],
        )
        states = self._forward(self._batches.mixed(self.tokens[size], live, paged, 1, slice(0, size), tiles, []))
        if self._states is None:
            self._states = torch.empty_like(states)
        return self._states[:size].copy_(states)

    def pack(self, live: list[int], tiles: NDArray[np.int32], paged: int) -> NDArray[np.int32]:
        """The `counts` for `run`, on the host. `tiles` count from token `paged`, and a graph's from token 0."""
        counts = np.zeros(self._counts.shape, np.int32)
        counts[: len(live)] = live
        counts[self._first_tile :][: tiles.size] = (tiles + np.array([paged, 0, paged, 0])).ravel()
        return counts

    def run(self, size: int, counts: Tensor, paged: int, graph_paged: int) -> Tensor:
        """The final states of `self.tokens[size]`, by the graph with `graph_paged` paged tokens."""
        self._counts.copy_(counts)
        if graph_paged and not self._settings.deterministic:
            self._tokens.visible[paged:] = 0
        return self._run_shape((size, graph_paged))
