"""The engine shares its queue and its rows among clients, so each caller gets a client to itself while there is one."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from latentserve.async_client import AsyncClient

LANES = 16  # each that has been used keeps a socket and ZeroMQ's two threads


class Lanes:
    """A caller keeps its lane while it has a prompt open. A new one takes the lane with the fewest samples."""

    def __init__(self, connect: Callable[[], AsyncClient]) -> None:
        self._samples = {connect(): 0 for _ in range(LANES)}  # a client connects when it is first used
        self._callers: dict[Hashable, tuple[AsyncClient, int]] = {}  # with its open samples
        self.first = next(iter(self._samples))

    @contextmanager
    def client_for(self, caller: Hashable, samples: int) -> Iterator[AsyncClient]:
        client, _ = self._callers.setdefault(caller, (min(self._samples, key=self._samples.__getitem__), 0))
        self._count(caller, samples)
        try:
            yield client
        finally:
            self._count(caller, -samples)

    def _count(self, caller: Hashable, samples: int) -> None:
        client, held = self._callers.pop(caller)
        self._samples[client] += samples
        if held + samples:
            self._callers[caller] = client, held + samples
