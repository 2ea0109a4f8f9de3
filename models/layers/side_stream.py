"""Arithmetic beside the main CUDA stream's. Collectives stay on the main one, and so keep their order."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..batch import Batch

MOST_TOKENS = 512  # more fill the GPU alone

Result = TypeVar("Result")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def beside(work: Callable[[], Result], tokens: Tensor, batch: Batch) -> Callable[[], Result]:
    """Start `work` on `tokens`. The call that this returns makes the main stream wait for the result."""
    if not tokens.is_cuda or batch.piecewise or len(tokens) > MOST_TOKENS:
        result = work()
        return lambda: result
    side = _side_stream(tokens.device)
    # This wait also makes it safe to reuse the memory of earlier results, which the main stream read.
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = work()
    done = side.record_event()

    # It holds `work`, or the main stream could reuse the memory of its inputs while the side stream reads them.
    def join(_held: object = work) -> Result:
        done.wait()
        return result

    return join
