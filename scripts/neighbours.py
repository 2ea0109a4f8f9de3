"""Costly neighbours: requests with one field at its limit, over ZeroMQ and HTTP, against the demo model.

Each runs at a tenth of its size and at all of it, for the CPU time of all processes but the worker. It then runs again
while another caller sends two-token requests. The exit status is 1 if any check fails.
"""

import argparse
import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import psutil
import zmq

from latentserve import Engine, SamplingParams

MOST_WAIT_SECONDS = 1.0  # for the other caller
MOST_RATIO = 15  # of CPU time, for ten times the size
NOISE_SECONDS = 0.15
MOST_SECONDS = 120  # for one case
MOST_GROWTH_MIB = 1024  # of all processes, during one case
A = 66  # the token "a"
Json = dict[str, Any]


class Case(NamedTuple):
    name: str
    size: int
    make: Callable[[int], list[Json]]  # fields of `Generate`s, or with `url` HTTP bodies
    is_linear: bool = True  # otherwise only a limit on its time bounds it


def generate(prompt: Any = "1", **params: Any) -> list[Json]:
    return [{"prompt": prompt, "params": {"max_tokens": 2, "temperature": 0} | params}]


def chat(content: str = "1", copies: int = 1, extra: Any = None, **body: Any) -> list[Json]:
    messages = [{"role": "user", "content": content, "extra": extra}] * copies
    return [{"messages": messages, "body": body, "params": {"max_tokens": 2}}]


def stops(length: int) -> list[str]:
    """One nearly matches at every character, and the others begin to."""
    return ["a" * (length - 1) + "b", *(f"ab{at:03}".ljust(length, "c") for at in range(255))]


def words(count: int) -> list[str]:
    """Of many lengths, each a token short of being written."""
    return ["a" * (at % 128) + "bcdefghi"[at // 128] for at in range(count)]


def empty_lists(count: int) -> msgspec.Raw:
    return msgspec.Raw(b"\xdd" + count.to_bytes(4) + b"\x90" * count)


def post(url: str, **body: Any) -> list[Json]:
    return [{"url": url, **body}]


def wide(count: int) -> Json:
    return {"type": "object", "properties": {f"p{at}": {"enum": [1]} for at in range(count)}}


ALL_A = {"logit_bias": {A: 100}}
FULL_BIAS = {"logit_bias": dict.fromkeys(range(512), 1)}
MESSAGE = {"role": "user", "content": "1"}
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
CASES = [
    Case("stop", 1024, lambda size: generate(stop=stops(size), max_tokens=size, n=16, **ALL_A)),
    Case("n, with full stops", 4096, lambda size: generate(n=size, stop=stops(1024), max_tokens=1)),
    Case("n, with a bias", 4096, lambda size: generate(n=size, max_tokens=1, **FULL_BIAS)),
    Case("n, with a grammar", 4096, lambda size: generate(n=size, regex="a+")),
    Case("stop_token_ids", 65536, lambda size: generate(stop_token_ids=[7] * size, n=64)),
    Case("allowed_token_ids", 65536, lambda size: generate(allowed_token_ids=[A] * size, n=64)),
    Case("bad_words", 1024, lambda size: generate(bad_words=words(size), n=16, max_tokens=150, **ALL_A)),
    Case("logprobs", 128, lambda size: generate(logprobs=size, n=16, max_tokens=200, ignore_eos=True)),
    Case("prompt_logprobs", 128, lambda size: generate([7] * 2000, prompt_logprobs=size, n=2, max_tokens=0)),
    Case("prompt of ids", 2_000_000, lambda size: generate([300] * size, truncate_prompt_tokens=9)),
    Case("prompt of text", 60 << 20, lambda size: generate("1 " * (size // 2), truncate_prompt_tokens=9)),
    Case("requests", 20_000, lambda size: generate(top_p=2) * size),
    Case("messages", 100_000, lambda size: chat(copies=size)),
    Case("a message's text", 131_000, lambda size: chat("<|end|>" * (size // 7))),
    Case("values in a message", 130_000, lambda size: chat(extra=[[0] * 15] * size)),
    Case("values past the limit", 60_000_000, lambda size: chat(extra=empty_lists(size)) * 3),
    Case("json_schema", 3000, lambda size: generate(json_schema=wide(size), max_tokens=20, n=4), is_linear=False),
    Case("regex", 100_000, lambda size: [generate(regex="a?" * (size + at))[0] for at in range(4)], is_linear=False),
    Case("grammar", 250, lambda size: generate(grammar=AMBIGUOUS, n=8, max_tokens=size, **ALL_A), is_linear=False),
    Case("HTTP prompts", 4096, lambda size: post("/v1/completions", prompt=["1"] * size, max_tokens=1, **FULL_BIAS)),
    Case("HTTP messages", 100_000, lambda size: post("/v1/chat/completions", messages=[MESSAGE] * size)),
    Case("HTTP metadata", 10_000_000, lambda size: post("/v1/completions", prompt="1", metadata={"a": [[]] * size})),
    Case("HTTP detokenize", 15_000_000, lambda size: post("/detokenize", tokens=[7] * size)),
]


class _Reply(msgspec.Struct):
    type: str
    finish_reason: str | None = None
    field: str | None = None


class Rig:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._processes = [(each.role, psutil.Process(each.pid)) for each in engine.stats().processes]

    def sender(self, requests: list[Json]) -> Callable[[], str]:
        """Encodes them. The result sends them, waits for their ends, and says what the last one's was."""
        if url := requests[0].get("url"):
            body = json.dumps({key: value for key, value in requests[0].items() if key != "url"}, separators=(",", ":"))
            return lambda: self._post(url, body.encode())
        frames = [msgspec.msgpack.encode({"type": "Generate", "id": at} | each) for at, each in enumerate(requests)]
        return lambda: self._exchange(frames, requests[0]["params"].get("n", 1))

    def _exchange(self, frames: list[bytes], n: int) -> str:
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.sndhwm = socket.rcvhwm = socket.linger = 0
            socket.rcvtimeo = 1000 * MOST_SECONDS
            socket.connect(self._engine.endpoint)
            for frame in frames:
                socket.send(frame, copy=False)
            due = len(frames) * n
            while due > 0:
                for reply in msgspec.msgpack.decode(socket.recv(), type=list[_Reply]):
                    due -= 1 if reply.finish_reason else n
                    ending = reply.finish_reason or f"{reply.type.lower()}: {reply.field}"
        return ending

    def _post(self, url: str, body: bytes) -> str:
        request = urllib.request.Request(f"{self._engine.http_url}{url}", body, {"content-type": "application/json"})
        try:
            with self._http.open(request, timeout=MOST_SECONDS) as reply:
                reply.read()
                return str(reply.status)
        except urllib.error.HTTPError as error:
            return str(error.code)

    def cpu_seconds(self, send: Callable[[], str]) -> float:
        def total() -> float:
            mine = [process for role, process in self._processes if role != "worker"]
            trials = [child for process in mine for child in process.children()]
            return sum(sum(process.cpu_times()[:4]) for process in mine + trials)

        before = total()
        send()
        return total() - before

    def memory_mib(self) -> float:
        return sum(process.memory_info().rss for _, process in self._processes) / 2**20

    def beside(self, send: Callable[[], str]) -> tuple[str, float, float]:
        """How the neighbour ended, the other caller's longest wait, and the most that memory grew."""
        short = SamplingParams(max_tokens=2, temperature=0)
        over_http = json.dumps({"prompt": "77", "max_tokens": 2, "user": "other"}).encode()
        probes = [
            lambda: self._engine.generate("77", short),
            lambda: self._engine.generate("77", msgspec.structs.replace(short, regex="[a-z]+")),
            lambda: self._post("/v1/completions", over_http) == "200" or sys.exit("the other caller was refused"),
        ]
        longest = growth = 0.0
        before = self.memory_mib()
        with ThreadPoolExecutor(1) as pool:
            neighbour = pool.submit(send)
            while not longest or not neighbour.done():
                for probe in probes:
                    started = time.monotonic()
                    probe()
                    longest = max(longest, time.monotonic() - started)
                    growth = max(growth, self.memory_mib() - before)
        return neighbour.result(), longest, growth


def check_neighbours(device: str, only: Sequence[str] = ("",)) -> list[str]:
    """Prints a line for each case, and returns the problems."""
    problems = []
    with Engine("demo", device=device, dtype="float32", quiet=True, http_port=0, kv_tokens=65536) as engine:
        rig = Rig(engine)
        rig.beside(rig.sender(generate()))
        print(f"{'neighbour':<22} {'ends with':<22} {'CPU s at 1/10':>13} {'at all':>7} {'wait s':>7} {'MiB':>5}")
        for case in (case for case in CASES if any(part in case.name for part in only)):
            small, large = (rig.cpu_seconds(rig.sender(case.make(size))) for size in (case.size // 10, case.size))
            # Another size, so that no cache has it.
            ending, wait, growth = rig.beside(rig.sender(case.make(case.size - 4 * (not case.is_linear))))
            print(f"{case.name:<22} {ending:<22} {small:>13.2f} {large:>7.2f} {wait:>7.2f} {growth:>5.0f}", flush=True)
            if case.is_linear and large > MOST_RATIO * small + NOISE_SECONDS:
                problems.append(f"{case.name}: ten times the size took {large:.2f} s of CPU, against {small:.2f}")
            if wait > MOST_WAIT_SECONDS:
                problems.append(f"{case.name}: another caller waited {wait:.2f} s")
            if growth > MOST_GROWTH_MIB:
                problems.append(f"{case.name}: memory grew by {growth:.0f} MiB")
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    parser.add_argument("--device", default="cpu", help="default: cpu")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sys.exit("; ".join(check_neighbours(args.device, args.only)) or None)
