"""A client's socket: sends requests, sorts replies by id and notices a lost engine."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ._secret import HANDSHAKE_FAILURES, MISMATCH, Handshakes, guard_caller
from .errors import HALF_A_PAIR, EngineError, RequestError
from .protocol import (
    HEARTBEAT_MS,
    HEARTBEAT_TIMEOUT_MS,
    MAX_FRAME_BYTES,
    VERSION,
    Abort,
    Delta,
    Failed,
    Generate,
    Refused,
    Reply,
    Request,
    check_endpoint,
)


def as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _encode(message: Any, name: str = "request") -> bytes:
    try:
        frame = msgspec.msgpack.encode(message, enc_hook=as_builtin)
        if len(frame) > MAX_FRAME_BYTES:
            raise RequestError(
                f"it is larger than the {MAX_FRAME_BYTES >> 20} MiB that a request may have", "too_large"
            )
        return frame
    except (RequestError, TypeError, ValueError, OverflowError, RecursionError) as error:
        for field in getattr(message, "__struct_fields__", ()):
            _encode(getattr(message, field), field)  # raises for the field at fault
        reason = HALF_A_PAIR if isinstance(error, UnicodeEncodeError) else str(error)
        raise RequestError(reason, getattr(error, "code", "invalid"), field=name) from None


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 <= timeout <= 1e9):
        raise RequestError(f"{timeout!r} is not a number of seconds from 0 to a billion", field="timeout")


def _timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the call was not over within its timeout of {timeout:g} s")


@contextlib.asynccontextmanager
async def time_limit(timeout: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise _timed_out(timeout) from None


def _release(context: zmq.asyncio.Context, socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
    socket.disable_monitor()
    monitor.close(linger=0)
    socket.close()
    context.term()


class Connection:
    """Belongs to the event loop that makes it."""

    def __init__(self, endpoint: str, secret: str, routing_id: bytes = b"") -> None:
        check_endpoint(endpoint)
        self._endpoint = endpoint
        self.loop = asyncio.get_running_loop()
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        if routing_id:
            self._socket.routing_id = routing_id
        self._socket.heartbeat_ivl = HEARTBEAT_MS
        self._socket.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS
        self.handshakes = Handshakes(guard_caller(self._socket, endpoint, secret))
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | HANDSHAKE_FAILURES
        self._monitor = self._socket.get_monitor_socket(events)
        # Collected along with its sockets, the context would wait forever for them to close.
        self._release = weakref.finalize(self, _release, self._context, self._socket, self._monitor)
        self._release.atexit = False
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self._release()
            raise EngineError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from None
        self._ids = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Reply | None]] = {}  # None: the call's time is up
        self._names: dict[int, str | None] = {}  # that the caller has given them
        self._connected = asyncio.Event()
        self.failure: str | None = None  # why the last engine was lost, until another answers
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]

    async def wait_connected(self, timeout: float | None) -> None:
        if not self._connected.is_set():
            try:
                await asyncio.wait_for(self._connected.wait(), timeout)
            except TimeoutError:
                hint = self.handshakes.hint
                raise EngineError(f"no engine answered at {self._endpoint} within {timeout:g} s{hint}") from None

    async def exchange(
        self, make_request: Callable[[int], Request], connect_timeout: float, timeout: float | None, name: str | None
    ) -> AsyncGenerator[Any, None]:
        """A request's replies, up to its last. Closing the generator earlier aborts the request."""
        deadline = None if timeout is None else self.loop.time() + timeout
        if not self.failure and not self._connected.is_set():
            async with time_limit(timeout):
                await self.wait_connected(connect_timeout)
        if self.failure:
            raise EngineError(self.failure)
        request = make_request(next(self._ids))
        request.version = VERSION
        frame = _encode(request)
        inbox = self._inboxes[request.id] = asyncio.Queue()
        self._names[request.id] = name
        timer = None if deadline is None else self.loop.call_at(deadline, self._time_out, request.id)
        finished = 0
        is_over = False
        try:
            self._socket.send(frame)  # done at once: the queue has no limit
            while not is_over:
                reply = await inbox.get()
                if isinstance(reply, Delta) and isinstance(request, Generate):
                    if reply.finish_reason is not None:
                        finished += 1
                    is_over = finished == request.params.n
                else:
                    is_over = True
                    if reply is None:
                        raise _timed_out(timeout)
                    if isinstance(reply, Refused):
                        raise reply.as_error()
                    if isinstance(reply, Failed):
                        raise EngineError(reply.reason)
                yield reply
        finally:
            del self._inboxes[request.id], self._names[request.id]
            if timer:
                timer.cancel()
            if not is_over:
                self._abort(request.id)

    def abort_all(self, name: str | None = None) -> None:
        """All, or all of this name. The server then sends what each request has so far."""
        for request_id, given in self._names.items():
            if name in (None, given):
                self._abort(request_id)

    async def close(self) -> None:
        linger_ms = 1000 if self._connected.is_set() else 0
        if linger_ms:
            self.abort_all()
        self._fail("the client was closed")
        self._connected.set()  # wakes those who wait for it; they find the failure
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._socket.linger = linger_ms
        self._release()

    def _abort(self, request_id: int) -> None:
        if not self.failure:
            self._socket.send(_encode(Abort(request_id, version=VERSION)))

    def _time_out(self, request_id: int) -> None:
        self._inboxes[request_id].put_nowait(None)
        self._abort(request_id)

    def _fail(self, reason: str) -> None:
        self.failure = reason
        self._connected.clear()
        for inbox in self._inboxes.values():
            inbox.put_nowait(Failed(-1, reason))

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Reply])
        while True:
            try:
                replies = decoder.decode(await self._socket.recv())
            except msgspec.DecodeError as error:
                replies = [Failed(-1, f"{self._endpoint} does not speak this client's protocol: {error}")]
            for reply in replies:
                if isinstance(reply, Failed):
                    self._fail(reply.reason)
                elif inbox := self._inboxes.get(reply.id):
                    inbox.put_nowait(reply)

    async def _watch(self) -> None:
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if self.handshakes.is_refusal(event):
                self._connected.set()  # wakes those who wait for it; they find the failure
                self._fail(f"{self._endpoint} refused the handshake. If it is an engine, {MISMATCH}")
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.failure = None
                self._connected.set()
            elif self._connected.is_set():
                await asyncio.sleep(0.05)  # the engine's last message, if any, gives a better reason
                self._fail(self.failure or f"lost the connection to the engine at {self._endpoint}")
