"""The tokenizer process's sockets."""

import asyncio
import contextlib
import gc
import logging
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop
import zmq

from latentserve._secret import check_exposure, guard_listener
from latentserve.errors import EngineError, RequestError
from latentserve.protocol import HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS, MAX_FRAME_BYTES, Failed, Refused, check_endpoint
from latentserve.runtime.chat.model import ChatModel
from latentserve.runtime.lifeline import Drain, Drained, Event, Fatal, Lifeline, Listening, Ping, Pulse, Ready
from latentserve.runtime.messages import LoadReport, Outcome, Progress, lossless_socket, readable

from .bulk import MAX_DIGITS
from .frames import peek_id
from .frontend import Frontend
from .inbox import Inbox
from .outbox import Outbox
from .prepare import Preparer
from .relay import relay_id
from .text import TextCodec

SLICE_SECONDS = 0.002
FAREWELL_MS = 500
RETRY_SECONDS = 0.01  # for a backlog: ZeroMQ does not say when one client has room again
PROBE_SECONDS = 1  # nor when one has gone; only a send finds that out

logger = logging.getLogger(__package__)


def _bind(router: zmq.Socket, endpoint: str, insecure: bool) -> str:
    check_endpoint(endpoint)
    address = endpoint
    if endpoint.startswith("ipc://"):  # ZeroMQ would take the path over from a live server, or delete a file
        path = Path(endpoint.removeprefix("ipc://"))
        if path.exists() and not path.is_socket():
            raise EngineError(f"cannot listen at {endpoint}: that path exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(str(path))
            raise EngineError(f"cannot listen at {endpoint}: Address already in use")
    else:  # ZeroMQ binds to numbers and interfaces, but not to names such as localhost
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        if host not in ("*", *(name for _, name in socket.if_nameindex())):
            try:
                address = f"tcp://{(host := socket.gethostbyname(host))}:{port}"
            except (OSError, UnicodeError):
                raise EngineError(f"cannot listen at {endpoint}: {host} has no IPv4 address") from None
        try:
            check_exposure(host, insecure)
        except EngineError as error:
            raise EngineError(f"cannot listen at {endpoint}: {error}") from None
        guard_listener(router)
    try:
        router.bind(address)
    except zmq.ZMQError as error:
        raise EngineError(f"cannot listen at {endpoint}: {zmq.strerror(error.errno or 0)}") from None
    return router.getsockopt_string(zmq.LAST_ENDPOINT)


class _Progress(Progress, tag=Progress.__name__):
    """The best logprobs stay encoded: they go to the client as they are."""

    top_logprobs: list[msgspec.Raw] | None = None  # type: ignore[assignment]
    prompt_top_logprobs: list[msgspec.Raw] | None = None  # type: ignore[assignment]


class TokenizerServer:
    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline = lifeline
        self._context = zmq.Context()
        self._clients = lossless_socket(self._context, zmq.ROUTER)
        self._clients.maxmsgsize = 4 * MAX_FRAME_BYTES  # up to here a frame is read, so that it can be refused
        self._inbox = Inbox()
        self._outbox = Outbox(self._clients, relay_id(lifeline.settings))
        self._scheduler = lossless_socket(self._context, zmq.DEALER)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(list[_Progress | LoadReport | Outcome]).decode
        self._next_turn: asyncio.Handle | None = None
        self._frontend: Frontend | None = None  # until the engine is ready, frames wait in the inbox

    def run(self) -> None:
        settings = self._lifeline.settings
        # An address takes the options set before it. The owner cannot vanish alone, and may be paused by Ctrl-Z.
        self._clients.bind(settings.owner_address)
        self._clients.heartbeat_ivl = HEARTBEAT_MS
        self._clients.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS
        endpoint = _bind(self._clients, settings.endpoint, settings.insecure)
        self._scheduler.bind(settings.requests_address)
        event = uvloop.new_event_loop().run_until_complete(self._serve(endpoint))

        waiting = {*self._inbox.frames, *(self._frontend.waiting_clients() if self._frontend else ())}
        while readable(self._clients):
            waiting.add(self._clients.recv_multipart()[0])
        farewell = self._encode([Failed(-1, event.reason if isinstance(event, Fatal) else "the launcher died")])
        for client in waiting:
            self._outbox.send(client, farewell)
        if endpoint.startswith("ipc://") and (path := Path(endpoint.removeprefix("ipc://"))).is_socket():
            path.unlink(missing_ok=True)  # while still listening, so that it cannot be a successor's
        self._context.destroy(linger=FAREWELL_MS)
        if event is None:
            shutil.rmtree(settings.private_dir, ignore_errors=True)

    async def _serve(self, endpoint: str) -> Event | None:
        """Returns the supervisor's last word."""
        settings = self._lifeline.settings
        self._loop = loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Event | None] = loop.create_future()
        loop.set_exception_handler(self._crash)
        sys.setswitchinterval(0.0005)  # the longest that Python on another thread holds up this one
        sys.set_int_max_str_digits(MAX_DIGITS)
        for each in (self._clients, self._scheduler):
            loop.add_reader(each.fileno(), self._turn)
        self._probe()
        codec = await asyncio.to_thread(TextCodec.of, settings, logger.info)
        model = await asyncio.to_thread(ChatModel.of, settings, codec, logger.warning)
        self._lifeline.send(Listening(endpoint))
        self._preparer = await asyncio.to_thread(Preparer, settings, codec, model)
        loop.add_reader(self._lifeline.fileno(), self._from_supervisor)
        return await self._ended

    def _crash(self, _loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        if not self._ended.done():
            self._ended.set_exception(details.get("exception") or RuntimeError(details["message"]))

    def _from_supervisor(self) -> None:
        match event := self._lifeline.receive():
            case Ping():
                self._lifeline.send(Pulse())
            case Ready() if self._frontend:
                self._frontend.ready = event
            case Ready():
                gc.freeze()
                self._frontend = Frontend(self._lifeline.settings, self._preparer, event, self._turn)
                self._turn()
            case Drain() if self._frontend:
                self._frontend.draining = True
                self._turn()
            case _:
                self._loop.remove_reader(self._lifeline.fileno())
                self._ended.set_result(event)

    def _probe(self) -> None:
        if frontend := self._frontend:
            for client in frontend.watched_clients():
                if client not in self._outbox.backlogs:
                    frontend.to_clients.setdefault(client, [])
        self._turn()
        self._loop.call_later(PROBE_SECONDS, self._probe)

    def _turn(self) -> None:
        """Each kind of work gets a slice of time, so that no flood of one keeps another waiting."""
        frontend = self._frontend
        clients = self._clients
        scheduler = self._scheduler
        inbox = self._inbox
        for _ in _slice():
            if not readable(clients):
                break
            self._receive()
        if frontend:
            for _ in _slice():
                if not readable(scheduler):
                    break
                for update in self._decode(scheduler.recv()):
                    frontend.from_scheduler(update)
            self._flush(frontend)
            if inbox.frames:
                for _ in _slice():
                    frontend.from_client(*inbox.take())
                    if not inbox.frames:
                        break
                self._flush(frontend)
        else:
            readable(scheduler)  # takes the signal of its connecting, on which the loop would otherwise spin
            self._outbox.retry()
            self._outbox.gone.clear()

        # A ZeroMQ socket's descriptor only signals changes, and any call on the socket may take the signal.
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None
        if readable(clients) or (frontend and (readable(scheduler) or inbox.frames)):
            self._next_turn = self._loop.call_soon(self._turn)
        elif self._outbox.backlogs:
            self._next_turn = self._loop.call_later(RETRY_SECONDS, self._turn)
        elif frontend and frontend.draining and not frontend.requests:
            self._lifeline.send(Drained())

    def _receive(self) -> None:
        client, *parts = self._clients.recv_multipart()
        frame = b"".join(parts)
        if self._outbox.is_cut_off(client):
            return
        try:
            self._inbox.add(client, frame)
        except RequestError as error:
            if self._frontend:
                self._frontend.refuse_unopened(client, peek_id(frame), error)
            else:
                self._outbox.send(client, self._encode([Refused.of(peek_id(frame), error)]))

    def _flush(self, frontend: Frontend) -> None:
        outbox = self._outbox
        if outbox.backlogs:
            outbox.retry()
        while True:
            for client in outbox.past_limit():  # also of the requests that it has only just sent
                frontend.refuse_all(client, RequestError(outbox.complaint, "too_large", field="backlog"))
            if not frontend.to_clients:
                break
            while frontend.to_clients:
                client, replies = frontend.to_clients.popitem()
                outbox.send(client, self._encode(replies))
        while outbox.gone:
            frontend.forget(outbox.gone.pop())
        for message in frontend.to_scheduler:
            self._scheduler.send(self._encode(message))
        frontend.to_scheduler.clear()


def _slice() -> Iterator[None]:
    """Yields once, and again until the time is up."""
    end = time.monotonic() + SLICE_SECONDS
    yield
    while time.monotonic() < end:
        yield


if __name__ == "__main__":
    lifeline = Lifeline()
    lifeline.run(lambda: TokenizerServer(lifeline).run())
