"""An asyncio loop in a command's main thread."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def run_interruptibly(work: Awaitable[T]) -> T:
    """As `asyncio.run`, but SIGTERM cancels `work` first and reaches its own handler afterwards.

    Raised within the loop, that handler's exception would end whichever task was running, and be lost.
    """

    async def main() -> T:
        task = asyncio.ensure_future(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    handler = signal.getsignal(signal.SIGTERM)
    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
