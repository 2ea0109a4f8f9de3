"""uvicorn's HTTP/1.1 connection, with the limits that it lacks. It would also lose the body after an `Upgrade`."""

import asyncio
from http import HTTPStatus

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from .errors import ApiError
from .exchange import HttpExchange

PATIENCE_SECONDS = 30  # for a request's head, and for a pause in its body
MIN_BYTES_PER_SECOND = 1024  # a slower body uses up that patience
MAX_HEAD_BYTES = 64 << 10
MAX_FRAMING_BYTES = 1 << 20  # all of a request but its body: the head, chunks' sizes and trailers
MAX_PIPELINED = 64
SLICE_BYTES = 16 << 10  # parsed between two checks of these limits


class Connection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None  # runs while the client owes us a request, or the rest of one
    _deadline = 0.0
    _framing_bytes = 0
    _in_head = _in_body = False
    _plain_head = b""  # of a request that offers another protocol, without the offer
    _unanswered: tuple[RequestResponseCycle, ...] = ()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._abandon()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), SLICE_BYTES):
            piece = data[start : start + SLICE_BYTES]
            self._framing_bytes += len(piece)  # `on_body` takes off its part
            try:
                self._parse(piece)
            except httptools.HttpParserError as error:
                return self._refuse(400, f"this is not an HTTP/1.1 request: {error}")
            if self._in_head and self._framing_bytes > MAX_HEAD_BYTES:
                return self._refuse(431, f"the URL and the headers are larger than {MAX_HEAD_BYTES >> 10} KiB")
            if self._framing_bytes > MAX_FRAMING_BYTES:
                return self._refuse(413, f"chunks' sizes and trailers are larger than {MAX_FRAMING_BYTES >> 20} MiB")
            if len(self.pipeline) > MAX_PIPELINED:
                return self._refuse(429, f"more than {MAX_PIPELINED} requests are pipelined")

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:  # it has stopped after the head, so read that anew
                if self.parser.get_method() == b"CONNECT":
                    raise httptools.HttpParserError("this server is no proxy") from None
                data = self._plain_head + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unset_keepalive_if_required()
        self._in_head = True
        self._start_timer()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([start, *lines, b"", b""])
            return
        super().on_headers_complete()
        self._unanswered = (*(each for each in self._unanswered if not each.response_complete), self.cycle)
        self._in_head = False
        self._in_body = True
        self._deadline = self.loop.time() + PATIENCE_SECONDS

    def on_body(self, body: bytes) -> None:
        self._framing_bytes -= len(body)
        self._deadline = min(self._deadline + len(body) / MIN_BYTES_PER_SECOND, self.loop.time() + PATIENCE_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._framing_bytes = 0
            self._stop_timer()
            super().on_message_complete()

    def _abandon(self) -> None:
        """uvicorn tells only the last of the pipelined requests, and it is the first that runs."""
        for cycle in self._unanswered:
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()

    def _start_timer(self) -> None:
        self._stop_timer()
        self._deadline = self.loop.time() + PATIENCE_SECONDS
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._check_time)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_time(self) -> None:
        if self.flow.read_paused:  # the wait is ours
            self._start_timer()
        elif (left := self._deadline - self.loop.time()) > 0:
            self._timer = self.loop.call_later(left, self._check_time)
        elif self._in_head or self._in_body:
            self._refuse(408, f"the rest of the request did not come within {PATIENCE_SECONDS:g} s")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Ends the connection, with an answer unless that would land within or before another."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        if self._in_body:
            self.scope["state"]["status"] = status  # the application has the request, and logs it
            is_our_turn = not cycle.response_started and not self.pipeline
        else:
            HttpExchange({"client": self.client, "path": "-", "headers": []}).end(status)
            is_our_turn = cycle is None or cycle.response_complete
        if is_our_turn:
            body = msgspec.json.encode(ApiError(status, message).body)
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self._abandon()
        self.transport.close()
