"""The blocking client: an `AsyncClient` on a thread of its own."""

import asyncio
import queue
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from typing import Any, Self, TypeVar

from ._blocking import BlockingMethods, blocking
from .async_client import AsyncClient, Messages, Prompt
from .errors import EngineError
from .params import SamplingParams
from .protocol import DEFAULT_ENDPOINT, Delta

T = TypeVar("T")


class Client(BlockingMethods):
    """The methods of `AsyncClient`, blocking. Threads may share one client."""

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, *, connect_timeout: float = 10.0, secret: str | None = None
    ) -> None:
        self.endpoint = endpoint
        self._client = AsyncClient(endpoint, connect_timeout=connect_timeout, secret=secret)
        self._loop = asyncio.new_event_loop()
        closing = asyncio.Event()
        self._thread = threading.Thread(
            target=_run_until, args=(self._loop, closing, self._client), name="latentserve-client", daemon=True
        )
        self._thread.start()
        self._submitting = threading.Lock()  # no call may slip in behind the closing
        self._stop_thread = weakref.finalize(self, self._loop.call_soon_threadsafe, closing.set)

    # Under torchrun these differ or are absent.
    wait_ready = blocking(AsyncClient.wait_ready)
    abort = blocking(AsyncClient.abort)
    update_weights = blocking(AsyncClient.update_weights)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
    ) -> Generator[Delta, None, None]:
        """Deltas as they come. Leaving the loop aborts the request."""
        return self._iterate(self._client.stream(prompt, params, timeout=timeout, caller=caller, request_id=request_id))

    def stream_chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        caller: str = "",
        request_id: str | None = None,
        **body: Any,
    ) -> Generator[Delta, None, None]:
        return self._iterate(
            self._client.stream_chat(messages, params, timeout=timeout, caller=caller, request_id=request_id, **body)
        )

    def close(self) -> None:
        with self._submitting:
            self._stop_thread()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._submitting:
            if not self._stop_thread.alive:
                work.close()
                raise EngineError("the client was closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return _result(self._submit(getattr(self._client, method)(*args, **kwargs)))

    def _iterate(self, deltas: AsyncGenerator[Delta, None]) -> Generator[Delta, None, None]:
        ready: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()

        async def pump() -> None:
            async for delta in deltas:
                ready.put(delta)

        future = self._submit(pump())
        future.add_done_callback(lambda _: ready.put(None))
        try:
            while (delta := ready.get()) is not None:
                yield delta
            _result(future)
        finally:
            future.cancel()


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise EngineError("the client was closed") from None
    finally:
        future.cancel()  # on Ctrl-C, this aborts the request


def _run_until(loop: asyncio.AbstractEventLoop, closing: asyncio.Event, client: AsyncClient) -> None:
    async def serve() -> None:
        async with client:
            await closing.wait()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(serve())
