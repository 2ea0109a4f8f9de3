"""Threads beside the loop, at which callers take turns."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
_Line = OrderedDict[asyncio.Future[Any], Callable[[], Any]]  # one caller's jobs, oldest first


class Turns:
    """A free thread goes to the caller that was served longest ago. One caller has `share` threads at most."""

    def __init__(self, threads: int, share: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._free = threads
        self._share = share
        self._lines: OrderedDict[bytes, _Line] = OrderedDict()  # in the order of their turns; none is empty
        self._running: Counter[bytes] = Counter()

    async def run(self, caller: bytes, work: Callable[[], T]) -> T:
        """Cancelling drops work that waits. Work that has begun keeps its thread and its caller's share."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(caller, OrderedDict())
        line[result] = work
        self._start()
        try:
            return await result
        finally:
            if line.pop(result, None) and not line:
                del self._lines[caller]

    def _start(self) -> None:
        while self._free:
            caller = next((each for each in self._lines if self._running[each] < self._share), None)
            if caller is None:
                return
            line = self._lines[caller]
            result, work = line.popitem(last=False)
            if not line:
                del self._lines[caller]
            self._free -= 1
            self._running[caller] += 1
            result.get_loop().run_in_executor(self._pool, work).add_done_callback(partial(self._end, caller, result))

    def _end(self, caller: bytes, result: asyncio.Future[T], job: asyncio.Future[T]) -> None:
        self._free += 1
        self._running -= Counter([caller])
        if caller in self._lines:  # behind all who came while its job ran
            self._lines.move_to_end(caller)
        self._start()
        error = job.exception()
        if result.cancelled():
            return
        if error:
            result.set_exception(error)
        else:
            result.set_result(job.result())
