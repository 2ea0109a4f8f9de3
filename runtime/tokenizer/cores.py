"""llguidance's threads, with their CPU time: a call's duration also holds its waits for the GIL and for a core."""

import contextlib
import os
import time

from llguidance import LLExecutor


def _thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


class Cores:
    def __init__(self, count: int) -> None:
        others = _thread_ids()
        self.executor = LLExecutor(count)
        self._clocks = [~thread << 3 | 6 for thread in _thread_ids() - others]  # Linux's ids for threads' CPU clocks

    def cpu_seconds(self) -> float:
        """With the calling thread's, on which a batch of one is made."""
        total = time.thread_time()
        for clock in self._clocks:
            with contextlib.suppress(OSError):  # a stranger that began with them has ended
                total += time.clock_gettime(clock)
        return total
