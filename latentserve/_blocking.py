"""`AsyncClient`'s methods in blocking form, for `Client` and for an engine under torchrun."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from .async_client import AsyncClient

P = ParamSpec("P")
T = TypeVar("T")


def blocking(method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """A method with the name, signature and docstring of `method`, which returns what that one's coroutine does."""

    @functools.wraps(method)
    def call(self: "BlockingMethods", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method.__name__, *args, **kwargs)

    call.__qualname__ = method.__name__
    return call


class BlockingMethods:
    # A new control is a message in protocol.py, a method of `AsyncClient`, a line here and the worker's handling.
    generate = blocking(AsyncClient.generate)
    chat = blocking(AsyncClient.chat)
    generate_batch = blocking(AsyncClient.generate_batch)
    stats = blocking(AsyncClient.stats)
    start_profile = blocking(AsyncClient.start_profile)
    stop_profile = blocking(AsyncClient.stop_profile)
    abort_all = blocking(AsyncClient.abort_all)
    flush_cache = blocking(AsyncClient.flush_cache)
    pause = blocking(AsyncClient.pause)
    resume = blocking(AsyncClient.resume)
    sleep = blocking(AsyncClient.sleep)
    wake = blocking(AsyncClient.wake)
    expert_load = blocking(AsyncClient.expert_load)
    rebalance_experts = blocking(AsyncClient.rebalance_experts)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the `AsyncClient` method of that name, and wait for its result."""
        raise NotImplementedError
