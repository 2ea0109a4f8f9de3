"""Frames that have come and are not yet read, as while the engine starts. Clients take turns.

ZeroMQ's own queue has no limit here: a connection whose queue is full stops answering heartbeats.
"""

from collections import deque

from .quota import Quota

MAX_UNREAD_BYTES = 256 << 20
MAX_UNREAD_FRAMES = 1 << 18
SHORT_BYTES = 64  # only their number counts, so that an `Abort` finds room behind long prompts


class Inbox:
    def __init__(self) -> None:
        self.frames: dict[bytes, deque[bytes]] = {}  # by client, in the order of their turns; none is empty
        self._bytes = Quota(MAX_UNREAD_BYTES, "bytes of unread frames")
        self._count = Quota(MAX_UNREAD_FRAMES, "unread frames")

    def add(self, client: bytes, frame: bytes) -> None:
        """Raises `RequestError` if there is no room."""
        self._count.check(client, 1)
        if len(frame) > SHORT_BYTES:
            self._bytes.check(client, len(frame))
        self._count.add(client, 1)
        self._bytes.add(client, len(frame))
        self.frames.setdefault(client, deque()).append(frame)

    def take(self) -> tuple[bytes, bytes]:
        client = next(iter(self.frames))
        line = self.frames.pop(client)
        frame = line.popleft()
        if line:
            self.frames[client] = line
        self._count.add(client, -1)
        self._bytes.add(client, -len(frame))
        return client, frame
