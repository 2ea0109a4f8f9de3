"""Frames on their way to clients. A slow reader holds up no other, and misses nothing."""

from collections import deque
from dataclasses import dataclass, field

import zmq

SOCKET_FRAMES = 256  # ZeroMQ queues this many for each client; the rest wait here, where they can be counted
MAX_BACKLOG_BYTES = 64 << 20
_FIRST_PART = int(zmq.SNDMORE | zmq.NOBLOCK)


@dataclass
class _Backlog:
    frames: deque[bytes] = field(default_factory=deque)
    size: int = 0


class Outbox:
    def __init__(self, router: zmq.Socket) -> None:
        self._router = router
        router.sndhwm = SOCKET_FRAMES
        router.router_mandatory = True
        self.backlogs: dict[bytes, _Backlog] = {}
        self.gone: set[bytes] = set()  # for the caller to empty

    def send(self, client: bytes, frame: bytes) -> None:
        if client not in self.backlogs and self._deliver(client, frame):
            return
        backlog = self.backlogs.setdefault(client, _Backlog())
        backlog.frames.append(frame)
        backlog.size += len(frame)

    def past_limit(self) -> list[bytes]:
        """The clients that should get no more work. Their frames are kept all the same."""
        return [client for client, backlog in self.backlogs.items() if backlog.size > MAX_BACKLOG_BYTES]

    def retry(self) -> None:
        for client, backlog in list(self.backlogs.items()):
            while backlog.frames and self._deliver(client, backlog.frames[0]):
                backlog.size -= len(backlog.frames.popleft())
            if not backlog.frames:
                del self.backlogs[client]

    def _deliver(self, client: bytes, frame: bytes) -> bool:
        """False if the frame has to wait."""
        try:
            self._router.send(client, _FIRST_PART)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self.gone.add(client)
            return True
        self._router.send(frame)
        return True
