"""The sockets between the first launcher, the head, and the others. ZeroMQ's heartbeats find a cut link."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from latentserve._secret import HANDSHAKE_FAILURES, MISMATCH, Handshakes, guard_caller, guard_listener
from latentserve.errors import EngineError
from latentserve.protocol import HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS
from latentserve.runtime.lifeline import Fatal
from latentserve.runtime.messages import lossless_socket, readable

from .messages import Arrive, Lost, Message, Met

POLL_SECONDS = 0.05
PROBE_SECONDS = 0.1
LINGER_MS = 5000  # for the last messages; it takes that long only if the link is cut


def listed(noun: str, indices: Iterable[int]) -> str:
    numbers = sorted(indices)
    more = f" and {len(numbers) - 8} more" if len(numbers) > 8 else ""
    plural = "s" if len(numbers) > 1 else ""
    return f"{noun}{plural} {', '.join(map(str, numbers[:8]))}{more}"


class LauncherLink:
    """Any thread may use it. Once closed, it is silent."""

    def __init__(self, kind: int, events: int, noun: str) -> None:
        self._noun = noun
        self._lock = threading.RLock()
        self._context = zmq.Context()
        self._socket = lossless_socket(self._context, kind)
        self._monitor = self._socket.get_monitor_socket(events)
        self._decode = msgspec.msgpack.Decoder(Message).decode
        self.called: str | None = None  # the head's IP address, as the last node knows it
        self._early: list[tuple[int, Message]] = []  # came during the meeting

    def send(self, message: Message) -> None:
        """To all at the other end."""
        with self._lock:
            if not self._socket.closed:
                self._send(msgspec.msgpack.encode(message))

    def read(self, wait: bool = False) -> list[tuple[int, Message]]:
        """Messages with their launchers' indices. It waits for a moment at most."""
        with self._lock:
            if self._socket.closed:
                time.sleep(POLL_SECONDS if wait else 0)
                return []
            early, self._early = self._early, []
            if wait and not early:
                self._socket.poll(int(POLL_SECONDS * 1000))
            return early + self._receive()

    def close(self) -> None:
        with self._lock:
            if not self._socket.closed:
                self._socket.disable_monitor()
                self._monitor.close(linger=0)
                self._context.destroy(linger=LINGER_MS if self._has_peers() else 0)

    def _beat(self, endpoint: str) -> None:
        """On one machine a death closes the socket, and a process may be paused by a debugger."""
        if endpoint.startswith("tcp://"):
            self._socket.heartbeat_ivl = HEARTBEAT_MS
            self._socket.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS

    def _events(self) -> list[int]:
        events = []
        while readable(self._monitor):
            events.append(int(recv_monitor_message(self._monitor)["event"]))
        return events

    def _send(self, frame: bytes) -> None:
        raise NotImplementedError

    def _receive(self) -> list[tuple[int, Message]]:
        raise NotImplementedError

    def _has_peers(self) -> bool:
        raise NotImplementedError


class Hub(LauncherLink):
    def __init__(self, address: str, noun: str, count: int) -> None:
        super().__init__(zmq.ROUTER, HANDSHAKE_FAILURES, noun)
        self._count = count
        self._peers = dict[bytes, int]()
        self._next_probe = 0.0
        self._refusals = 0
        self._met = False
        self._socket.router_mandatory = True
        self._beat(address)
        try:
            if address.startswith("tcp://"):
                guard_listener(self._socket)
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise EngineError(f"cannot listen at {address}: {zmq.strerror(error.errno or 0)}") from None
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def meet(self, patience: float, warn: Callable[[str], None]) -> None:
        deadline = time.monotonic() + patience
        turned_away = ""
        while missing := set(range(1, self._count)) - set(self._peers.values()):
            if time.monotonic() > deadline:
                late = f"did not come to {self.endpoint} within --start-timeout, {patience:g} s"
                raise EngineError(f"{listed(self._noun, missing)} {late}. {turned_away}".strip())
            for index, message in self.read(wait=True):
                why = f": {message.reason}" if isinstance(message, Fatal) else ""
                raise EngineError(f"{self._noun} {index} left before the others had come{why}")
            if self._refusals and not turned_away:
                warn(turned_away := f"A peer failed the handshake: {MISMATCH}")
        self._met = True
        self.send(Met(self.called))

    def _send(self, frame: bytes) -> None:
        for peer in self._peers:
            self._send_to(peer, frame)

    def _send_to(self, peer: bytes, frame: bytes) -> bool:
        try:
            self._socket.send_multipart([peer, frame], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _receive(self) -> list[tuple[int, Message]]:
        self._refusals += len(self._events())
        gone = []
        messages = []
        if time.monotonic() > self._next_probe:  # only a send finds out that a peer has gone
            self._next_probe = time.monotonic() + PROBE_SECONDS
            gone = [peer for peer in self._peers if not self._send_to(peer, b"")]
        while readable(self._socket):
            peer, *frames = self._socket.recv_multipart()
            with contextlib.suppress(msgspec.DecodeError):  # such as a client that took this port for the endpoint
                message = self._decode(b"".join(frames))
                if peer in self._peers:
                    messages.append((self._peers[peer], message))
                elif isinstance(message, Arrive):
                    self._admit(peer, message)
        return messages + [(self._peers.pop(peer), Lost()) for peer in gone]

    def _admit(self, peer: bytes, arrival: Arrive) -> None:
        noun = self._noun
        index = arrival.index
        if self._met or index in self._peers.values():
            problem = f"two launchers say that they are {noun} {index}"
        elif arrival.count != self._count:
            problem = f"{noun} {index} counts {arrival.count} {noun}s, and {noun} 0 counts {self._count}"
        else:
            self._peers[peer] = index
            if index == self._count - 1:
                self.called = arrival.called
            return
        self._send_to(peer, msgspec.msgpack.encode(Fatal(problem)))
        if not self._met:
            raise EngineError(problem)

    def _has_peers(self) -> bool:
        return True  # what is owed to one that has gone is dropped at once


class Spoke(LauncherLink):
    def __init__(self, endpoint: str, noun: str) -> None:
        super().__init__(zmq.DEALER, HANDSHAKE_FAILURES | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, noun)
        self.endpoint = endpoint
        self._connected = False
        self._lost = False
        self._handshakes = Handshakes(guard_caller(self._socket, endpoint))
        self._beat(endpoint)
        self._socket.connect(endpoint)

    def meet(self, arrival: Arrive, patience: float) -> None:
        """Once the head has answered, it is the head's patience that counts."""
        self.send(arrival)
        deadline = time.monotonic() + patience
        head = f"{self._noun} 0"
        while not (messages := self.read(wait=True)):
            if not self._connected and time.monotonic() > deadline:
                late = f"{head} did not answer at {self.endpoint} within --start-timeout, {patience:g} s"
                raise EngineError(late + self._handshakes.hint)
        (_, first), *self._early = messages
        if not isinstance(first, Met):
            raise EngineError(first.reason if isinstance(first, Fatal) else f"{head} left before the others had come")
        self.called = first.called

    def _send(self, frame: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # after a refused handshake
            self._socket.send(frame, zmq.NOBLOCK)

    def _receive(self) -> list[tuple[int, Message]]:
        was_lost = self._lost
        messages = []
        for event in self._events():
            if self._handshakes.is_refusal(event) and not self._connected:
                raise EngineError(f"{self._noun} 0 at {self.endpoint} refused the handshake: {MISMATCH}")
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
            elif event == zmq.EVENT_DISCONNECTED and self._connected:
                self._lost = True
        while readable(self._socket):
            if frame := self._socket.recv():
                try:
                    messages.append((0, self._decode(frame)))
                except msgspec.DecodeError:
                    raise EngineError(f"{self.endpoint} is not a launcher of this version of latentserve") from None
        return [*messages, (0, Lost())] if self._lost and not was_lost else messages

    def _has_peers(self) -> bool:
        return self._connected and not self._lost
