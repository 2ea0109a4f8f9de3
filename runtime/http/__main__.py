"""The HTTP process's socket, and its start and end."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import re
import resource
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from latentserve.errors import EngineError
from latentserve.runtime.chat.model import ChatModel
from latentserve.runtime.lifeline import Fatal, Lifeline, Listening, Ping, Pulse
from latentserve.runtime.settings import HttpSettings
from latentserve.runtime.tokenizer.bulk import MAX_DIGITS
from latentserve.runtime.tokenizer.relay import relay_client
from latentserve.runtime.tokenizer.text import TextCodec

from .app import build_app
from .backend import Backend
from .connection import Connection

KEY_VARIABLE = "LATENTSERVE_API_KEY"
BACKLOG = 4096
KEEP_ALIVE_SECONDS = 620  # longer than load balancers keep a connection, so that they are the ones to close it
FAREWELL_SECONDS = 1.5  # for open responses, once the engine has ended

logger = logging.getLogger(__package__)


def _api_key(http: HttpSettings) -> str | None:
    source, key = (KEY_VARIABLE, os.environ.get(KEY_VARIABLE)) if http.api_key is None else ("--api-key", http.api_key)
    if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):  # an empty one must not leave the server open
        raise EngineError(f"{source} must be printable ASCII without spaces, and not empty")
    return key and key.strip()


def _listen(http: HttpSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(http.host.strip("[]"), http.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
        if sys.platform == "linux":  # a client that stops reading would keep its answer in our memory for ever
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, KEEP_ALIVE_SECONDS * 1000)
        return listener
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise EngineError(f"HTTP cannot listen at {http.host}:{http.port}: {reason}") from None


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the supervisor decides when this process ends


def _wait_for_end(lifeline: Lifeline, loop: asyncio.AbstractEventLoop) -> None:
    while not isinstance(event := lifeline.receive(), Fatal | None):
        if isinstance(event, Ping):  # it is the loop that has to show that it turns
            loop.call_soon_threadsafe(lifeline.send, Pulse())


async def serve(lifeline: Lifeline) -> None:
    settings = lifeline.settings
    http = lifeline.settings.http
    assert http
    key = _api_key(http)
    listener = _listen(http)
    host, port, *_ = listener.getsockname()
    if key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("HTTP listens at %s with no API key: whoever reaches it can use the model", host)
    model = ChatModel.of(settings, TextCodec.of(settings, lambda _: None))  # the tokenizer process gives the notices
    if defaults := model.defaults:
        listed = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        logger.info("HTTP requests take their defaults from generation_config.json: %s", listed)
    if calls := model.call_format:
        logger.info("tool calls are read in the format %s", calls.name)
    else:
        logger.info("requests with tools will be refused: the chat template has no format of calls that is supported")
    engine = lifeline.receive()
    if not isinstance(engine, Listening):
        return
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each connection is one

    backend = Backend(relay_client(settings), model, settings)
    config = uvicorn.Config(
        build_app(backend, key),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Uvicorn(config)
    sys.setswitchinterval(0.0005)  # a chat template on another thread must not hold up the streams
    sys.set_int_max_str_digits(MAX_DIGITS)
    gc.freeze()
    gc.set_threshold(50_000)  # a step's deltas are all alive at once, and would each be walked
    lifeline.send(Listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"))
    serving = asyncio.create_task(server.serve([listener]))
    ending = asyncio.create_task(asyncio.to_thread(_wait_for_end, lifeline, asyncio.get_running_loop()))
    await asyncio.wait([serving, ending], return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        lifeline.run(serving.result)  # reports it and exits; unwinding would wait for the thread
    server.should_exit = True  # open requests hear the reason from the tokenizer process
    await asyncio.wait([serving], timeout=FAREWELL_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    lifeline = Lifeline()
    lifeline.run(lambda: uvloop.run(serve(lifeline)))
