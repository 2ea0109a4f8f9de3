"""Routing replay, on the host: the experts that the token in each of a replica's KV slots took.

Results come in the order of the steps, and all their tokens are written, also those of requests that have ended.
So this mirrors the KV cache, and a page of the prefix cache has the choices that its KV was computed with.
"""

import numpy as np

from latentserve.runtime.messages import Result
from latentserve.runtime.settings import RoutingShape


class RoutedExpertsCache:
    def __init__(self, shape: RoutingShape, pages: int, page_size: int) -> None:
        self._token_bytes = shape.token_bytes
        self._page_size = page_size
        self._slots = np.zeros(((1 + pages) * page_size, shape.token_bytes), np.uint8)
        self._step = self._slots[:0]

    def write(self, result: Result, page_copies: dict[int, int]) -> None:
        slots = np.frombuffer(result.slots, np.int32)
        padded = self._token_bytes + -self._token_bytes % 4
        self._step = np.frombuffer(result.routed_experts, np.uint8).reshape(-1, padded)[:, : self._token_bytes]
        self._slots[slots] = self._step
        if page_copies:
            pages = self._slots.reshape(-1, self._page_size, self._token_bytes)
            pages[list(page_copies)] = pages[list(page_copies.values())]

    def of_step(self, first: int, count: int) -> bytes:
        """By a token's index in the last step written."""
        return self._step[first : first + count].tobytes()

    def of_positions(self, block_table: list[int], start: int, end: int) -> bytes:
        pages, offsets = np.divmod(np.arange(start, end), self._page_size)
        return self._slots[np.array(block_table)[pages] * self._page_size + offsets].tobytes()
