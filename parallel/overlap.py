"""Two-batch overlap: one micro-batch computes while the other's tokens travel.

    collectives:  send 0 | send 1    | send back 0 | send back 1
    arithmetic:          | compute 0 | compute 1   |

Token t of a step is in micro-batch t % 2. So each has half of every rank's live tokens, and those still come first.
The collectives keep one order, on a CUDA stream of their own, or on the CPU in a thread.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Sent = TypeVar("Sent")
Count = TypeVar("Count", int, Tensor)


def split_tokens(x: Tensor, parts: int) -> Tensor:
    """[tokens, width] to [micro-batches, their tokens, width]. One micro-batch is a view."""
    return x.unflatten(0, (-1, parts)).transpose(0, 1).contiguous()


def join_tokens(parts: Sequence[Tensor]) -> Tensor:
    """Undo `split_tokens`."""
    return torch.stack(list(parts), 1).flatten(0, 1) if len(parts) > 1 else parts[0]


def live_in(part: int, parts: int, live: Count) -> Count:
    """Of `live` tokens, those in that micro-batch."""
    return (live + (parts - 1 - part)) // parts if parts > 1 else live


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """With priority: a collective that waits for an SM holds up every rank."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "collectives")


class _OnStream(Generic[T]):
    """Work on the collectives' stream. The allocator reuses a block on the stream that made it, and at once. So:

    - `work`, which holds the main stream's tensors, is kept until that stream has waited for it.
    - Work begins by waiting for the main stream, which may still read the freed results of earlier work.
    """

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        self._work = work
        stream = _stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._result = work()
        self._done = stream.record_event()

    def result(self) -> T:
        self._done.wait()
        return self._result


def _start(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    return _OnStream(work, device).result if device.type == "cuda" else _thread().submit(work).result


def overlap(
    parts: Sequence[int],
    device: torch.device,
    *,
    send: Callable[[int], Sent],
    compute: Callable[[int, Sent], Tensor],
    send_back: Callable[[int, Sent, Tensor], T],
) -> Callable[[], list[T]]:
    """Run each of the micro-batches `parts` through the three stages. Each stage also gets the results before it.

    Returns the call that waits for the last results. Until then no other collective may start, and no graph be cut.
    """
    if len(parts) == 1:
        sent = send(parts[0])
        result = send_back(parts[0], sent, compute(parts[0], sent))
        return lambda: [result]
    arriving = [_start(functools.partial(send, part), device) for part in parts]
    returning = []
    for part, wait in zip(parts, arriving, strict=True):
        sent = wait()
        returning.append(_start(functools.partial(send_back, part, sent, compute(part, sent)), device))
    return lambda: [wait() for wait in returning]
