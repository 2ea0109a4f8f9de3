"""The order in which a replica's waiting requests are admitted."""

from collections import OrderedDict
from collections.abc import Iterator

from .request import Request


class WaitingQueue:
    """Preempted requests come first. Then clients take turns, each with its oldest request."""

    def __init__(self) -> None:
        self._preempted: OrderedDict[Request, None] = OrderedDict()
        self._clients: OrderedDict[bytes, OrderedDict[Request, None]] = OrderedDict()  # none is empty
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        yield from self._preempted
        for requests in self._clients.values():
            yield from requests

    def __contains__(self, request: Request) -> bool:
        return request in self._preempted or request in self._clients.get(request.client, ())

    def add(self, request: Request) -> None:
        self._clients.setdefault(request.client, OrderedDict())[request] = None
        self._size += 1

    def put_back(self, request: Request) -> None:
        self._preempted[request] = None
        self._preempted.move_to_end(request, last=False)
        self._size += 1

    def remove(self, request: Request, *, admitted: bool = False) -> None:
        """A request that is `admitted` uses up its client's turn."""
        self._size -= 1
        if request in self._preempted:
            del self._preempted[request]
            return
        del self._clients[request.client][request]
        if not self._clients[request.client]:
            del self._clients[request.client]
        elif admitted:
            self._clients.move_to_end(request.client)
