"""Measure how many tokens the HTTP process can stream.

usage: python scripts/bench_http.py [--connections 256] [--tokens 400] [--runs 3]

The HTTP process is the real one. This process is both its engine and its clients. Each step gives every
request one token. The engine either offers a fixed rate and waits for nobody, or starts a step when the last
has been read; then each token is an event and a write of its own, which is the dearest case.
"""

import argparse
import asyncio
import itertools
import json
import os
import select
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import httptools
import msgspec
import psutil
import uvloop
import zmq
import zmq.asyncio

from latentserve.launch.child import Child
from latentserve.launch.options import Options
from latentserve.launch.preflight import resolve_settings
from latentserve.protocol import Delta, Generate, Reply, Request, Stats
from latentserve.runtime.lifeline import Listening
from latentserve.runtime.settings import Settings

RATES = (None, 25_000, 100_000)  # tokens a second
WORDS = [" The", " weather", " in", " 東京", " is", " <b>", " mild", ".\n\n"]
CHAT = {"messages": [{"role": "user", "content": "What is the weather like?"}]}
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
ROWS = {
    "completions": ("/v1/completions", {"prompt": "What is the weather like?"}),
    "chat, read for thinking and tool calls": ("/v1/chat/completions", CHAT | {"tools": TOOLS}),
    "chat with logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True}),
}
TEMPLATE = "{{ tools | tojson }}{{ messages[0].content }}{# </think> <|tool_call_begin|> #}"


class Reader(asyncio.Protocol):
    """One connection. It only counts events as they come; `text` reads them afterwards."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._received = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._received.append(data)
        self._run.note_events(data.count(b"}\n\n"))

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def text(self) -> str:
        self._body = b""
        httptools.HttpResponseParser(self).feed_data(b"".join(self._received))
        choices = [json.loads(event[6:])["choices"][0] for event in self._body.split(b"\n\n")[:-2]]
        return "".join(choice.get("text") or choice["delta"].get("content", "") for choice in choices)


class Run:
    def __init__(self, router: zmq.asyncio.Socket, url: SplitResult, connections: int, tokens: int) -> None:
        self._router = router
        self._url = url
        self._connections = connections
        self._tokens = tokens
        self._events = 0
        self._read = asyncio.Event()

    def note_events(self, count: int) -> None:
        self._events += count
        if count and self._events % self._connections == 0:
            self._read.set()

    async def measure(
        self, server: psutil.Process, rate: int | None, path: str, fields: dict[str, object]
    ) -> tuple[float, ...]:
        """Tokens for each second of the server's CPU time and of the clock, and in each event."""
        body = json.dumps(fields | {"stream": True, "max_tokens": self._tokens})
        head = f"POST {path} HTTP/1.1\r\nhost: bench\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
        readers = [Reader(self) for _ in range(self._connections)]
        cpu = sum(server.cpu_times()[:2])
        for reader in readers:
            connecting = asyncio.get_running_loop().create_connection(
                lambda r=reader: r, self._url.hostname, self._url.port
            )
            (await connecting)[0].write((head + body).encode())
        peer = b""
        requests = []
        while len(requests) < self._connections:
            peer, frame = await self._router.recv_multipart()
            requests.append(msgspec.msgpack.decode(frame, type=Generate))
        words = [WORDS[step % len(WORDS)] for step in range(self._tokens)]
        start = time.perf_counter()
        for step, word in enumerate(words, 1):
            reason = "length" if step == self._tokens else None
            logprobs = [-0.25] if fields.get("logprobs") else None
            deltas = [Delta(each.id, 0, word, [step % 300], logprobs, finish_reason=reason) for each in requests]
            if rate:
                await asyncio.sleep(start + step * len(deltas) / rate - time.perf_counter())
            self._read.clear()
            await reply(self._router, peer, deltas)
            if not rate:
                await self._read.wait()
        for reader in readers:
            await reader.closed.wait()
        seconds = time.perf_counter() - start
        cpu = sum(server.cpu_times()[:2]) - cpu
        if any(reader.text() != "".join(words) for reader in readers):
            raise SystemExit("a stream's text is not what the engine sent")
        return tuple(self._connections * self._tokens / each for each in (cpu, seconds, self._events))


async def reply(router: zmq.asyncio.Socket, peer: bytes, replies: list[Reply]) -> None:
    await router.send_multipart([peer, msgspec.msgpack.encode(replies)])


async def measure(args: argparse.Namespace, settings: Settings, http: Child) -> None:
    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as router:
        router.bind(settings.owner_address)
        http.send(Listening(settings.endpoint))
        select.select([http], [], [])
        serving = http.read()[0]
        server = psutil.Process(http.pid)
        if not isinstance(serving, Listening):
            raise SystemExit(f"the HTTP process did not start: {serving}")
        peer, frame = await router.recv_multipart()  # it asks for the engine's sizes
        asked = msgspec.msgpack.decode(frame, type=Request)
        sizes = {"vocab_size": 512, "max_model_len": 1 << 20}
        layout = {"tp": 1, "ep": 1, "device": "cpu", "dtype": "float32", "processes": [], "replicas": []}
        await reply(router, peer, [Stats(id=asked.id, model="demo", **layout, **sizes)])
        print(f"{'Tokens':40} {'offered':>9} {'a second':>9} {'a CPU-s':>9} {'an event':>9}")
        for (name, row), rate in itertools.product(ROWS.items(), RATES):
            runs = (Run(router, urlsplit(serving.endpoint), args.connections, args.tokens) for _ in range(args.runs))
            rates = [await asyncio.wait_for(run.measure(server, rate, *row), 600) for run in runs]
            by_cpu, by_clock, by_event = map(statistics.median, zip(*rates, strict=True))
            print(f"{name:40} {rate or 'in step':>9} {by_clock:9.0f} {by_cpu:9.0f} {by_event:9.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in (("--connections", 256), ("--tokens", 400), ("--runs", 3)):
        parser.add_argument(flag, type=int, default=default, metavar="N")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "chat.jinja")).write_text(TEMPLATE)
        settings = resolve_settings(
            "demo", Options(device="cpu", http_port=0, chat_template=str(template)), Path(folder)
        )
        os.environ.pop("LATENTSERVE_API_KEY", None)
        http = Child(settings, "http", 0)
        try:
            uvloop.run(measure(args, settings, http))
        finally:
            http.kill()
            http.process.wait()


if __name__ == "__main__":
    main()
