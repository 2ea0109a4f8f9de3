"""Frames on their way to clients. A slow reader holds up no other, and misses nothing."""

from collections import deque
from dataclasses import dataclass, field

import msgspec
import zmq

from latentserve.protocol import Failed

SOCKET_FRAMES = 256  # ZeroMQ queues this many for each client; the rest wait here, where they can be counted
MAX_BACKLOG_BYTES = 64 << 20
MAX_LATE_FRAMES = 1 << 16
_FIRST_PART = int(zmq.SNDMORE | zmq.NOBLOCK)


@dataclass
class _Backlog:
    frames: deque[bytes] = field(default_factory=deque)
    size: int = 0
    late_frames: int = 0  # that its client has sent while this was past the limit


class Outbox:
    def __init__(self, router: zmq.Socket, relay: bytes) -> None:
        self._relay = relay  # it always reads, and speaks for many: a pause of its own must not end them all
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

    @property
    def complaint(self) -> str:
        return f"this client has left more than {MAX_BACKLOG_BYTES / 2**20:g} MiB of replies unread"

    def past_limit(self) -> list[bytes]:
        """The clients that should get no more work. Their frames are kept all the same."""
        return [client for client in self.backlogs if self._is_past_limit(client)]

    def is_cut_off(self, client: bytes) -> bool:
        """For each frame that comes. Refusals fill a backlog too, so after many, one `Failed` answers all the rest."""
        if client not in self.backlogs or not self._is_past_limit(client):
            return False
        backlog = self.backlogs[client]
        backlog.late_frames += 1
        if backlog.late_frames == MAX_LATE_FRAMES:
            self.send(client, msgspec.msgpack.encode([Failed(-1, f"backlog: {self.complaint}")]))
        return backlog.late_frames >= MAX_LATE_FRAMES

    def _is_past_limit(self, client: bytes) -> bool:
        return self.backlogs[client].size > MAX_BACKLOG_BYTES and client != self._relay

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
