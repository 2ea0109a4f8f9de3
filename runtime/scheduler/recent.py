"""Confirmed samples that are not in their requests' `tokens` yet.

A decode step writes its samples to a table, and touches no request. Rows take turns to move theirs out, so a step moves
as many rows with drafts as without, and requests that started together do not all cache a page in the same step.
"""

import numpy as np

from .request import Running

TURN_STEPS = 128  # from a row's turn to its next


class RecentSamples:
    def __init__(self, rows: int, page_size: int, queries: int) -> None:
        self._page_size = page_size
        width = TURN_STEPS * queries
        self._samples = np.zeros((1 + rows) * width, np.int32)
        # By length: a run as one element, which can start at any sample. NumPy scatters these far faster than rows.
        self._slots = {
            length: np.ndarray(len(self._samples) - length + 1, f"V{4 * length}", self._samples, strides=4)
            for length in (1, queries)
        }
        # By row.
        self._firsts = np.arange(1 + rows) * width  # its part of `_samples`
        self._ends = self._firsts.copy()
        self._positions = np.zeros(1 + rows, np.int64)  # of its first sample, in its request
        self._turn = 0

    def start(self, running: Running) -> None:
        """Its next samples follow its `tokens` as they are now."""
        self._positions[running.row] = len(running.request.tokens)

    def add(self, rows: np.ndarray, runs: np.ndarray, counts: np.ndarray) -> list[int]:
        """The first `counts` samples of each row's run. Returns the rows that must be moved before the next call."""
        slots = self._slots[runs.shape[1]]
        ends = self._ends[rows]
        slots[ends] = np.frombuffer(runs, slots.dtype)
        self._ends[rows] = ends + counts
        self._turn = (self._turn + 1) % TURN_STEPS
        return [row for row in range(self._turn, len(self._ends), TURN_STEPS) if self._ends[row] > self._firsts[row]]

    def move(self, running: Running) -> bool:
        """To its `tokens`. False if it has none."""
        row = running.row
        samples = self._samples[self._firsts[row] : self._ends[row]].data
        if samples:
            running.request.extend(samples)
            self._ends[row] = self._firsts[row]
            self.start(running)
        return bool(samples)

    def rows_that_fill(self, page: int | None) -> list[int]:
        """Those whose samples complete the KV of the page with that index, or of any. A last sample has no KV yet."""
        ahead = -self._positions % self._page_size if page is None else (page + 1) * self._page_size - self._positions
        return ((ahead >= 0) & (ahead < self._ends - self._firsts)).nonzero()[0].tolist()
