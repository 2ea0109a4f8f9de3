"""Waiting on the main thread, which alone runs signal handlers."""

import math
import threading
import time

SIGNAL_SECONDS = 0.1  # that a signal may wait for its handler


def wait_interruptibly(event: threading.Event, seconds: float = math.inf) -> None:
    """Linux may give a signal to another thread, and that does not end this one's `event.wait()`."""
    deadline = time.monotonic() + seconds
    while not event.is_set() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, SIGNAL_SECONDS))
