"""A generation's response, whole or as server-sent events, in any of the APIs. The client's leaving aborts it."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from latentserve.errors import EngineError, RequestError
from latentserve.protocol import Delta
from latentserve.runtime.chat.model import Job

from .backend import Backend
from .errors import ApiError
from .exchange import HttpExchange
from .feed import Feed

BYTES_PER_LOGPROB = 16  # writing one costs about as much as tokenising these
ROUTED_PER_BYTE = 32  # and so many bytes of routed experts as much as one
LINE_ENDS = {end.encode(): b"\\u%04x" % ord(end) for end in "\x85\u2028\u2029"}  # to some clients, though not to JSON
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the events
]


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def event(content: dict[str, Any]) -> bytes:
    data = msgspec.json.encode(content)
    if not data.isascii():
        for raw, escaped in LINE_ENDS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


def named_event(content: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


class Writer(Protocol):
    """Writes one request's deltas in its API's form: either `whole`, or `events` and then `last`."""

    def whole(self, deltas: list[Delta]) -> dict[str, Any] | list[dict[str, Any]]: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def last(self, error: ApiError | None) -> bytes: ...


class Order(NamedTuple):
    """What a route makes of its body."""

    jobs: list[Job]
    writer: Writer
    stream: bool
    rename: Callable[[RequestError], RequestError]  # gives the engine's refusal the request's name for the field
    abort_id: str | None = None


def _cost(deltas: list[Delta]) -> int:
    """Of writing them, in bytes to tokenise."""
    cost = 0
    for delta in deltas:
        cost += len(delta.text) + (len(delta.routed_experts.data) // ROUTED_PER_BYTE if delta.routed_experts else 0)
        if scored := len(delta.logprobs or ()) + len(delta.prompt_logprobs or ()):
            best = delta.top_logprobs or delta.prompt_top_logprobs
            cost += BYTES_PER_LOGPROB * scored * (1 + len(best[0]) if best else 1)
    return cost


class Delivery(Response):
    def __init__(self, backend: Backend, order: Order, exchange: HttpExchange) -> None:
        self._backend = backend
        self._order = order
        self._exchange = exchange
        exchange.abort_id = order.abort_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read: only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if not answering.done():
            await asyncio.wait([answering])  # its feed fills in the log line
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        order = self._order
        with closing(self._backend.generate(order.jobs, self._exchange, order.stream)) as feed:
            try:
                await feed.start()
                deltas = await feed.take()  # even a stream's status waits, so that a refusal is an HTTP error
            except RequestError as error:
                raise order.rename(error) from None
            if order.stream:
                return await self._stream(deltas, feed, send)
        off_loop = self._backend.intake.off_loop
        response = await off_loop(self._exchange, _cost(deltas), lambda: json_response(order.writer.whole(deltas)))
        await response(scope, receive, send)

    async def _stream(self, deltas: list[Delta], feed: Feed, send: Send) -> None:
        writer = self._order.writer
        off_loop = self._backend.intake.off_loop
        failure = None
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            while deltas:
                if events := await off_loop(self._exchange, _cost(deltas), partial(writer.events, deltas)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                deltas = await feed.take()
        except (RequestError, EngineError) as error:
            failure = ApiError.of(error)
            self._exchange.note_error(failure)
        await send({"type": "http.response.body", "body": writer.last(failure)})
