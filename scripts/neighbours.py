"""Costly neighbours: requests with one field at its limit, over ZeroMQ and HTTP, against the demo model.

Each runs at a tenth of its size and at all of it, for the CPU time of all processes but the worker. It then runs again
while another caller sends two-token requests. The exit status is 1 if any check fails.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import zmq
from costly_requests import CASES, TEMPLATE, Case, Json, generate

from latentserve import Engine, SamplingParams

MOST_WAIT_SECONDS = 1.0  # for the other caller
MOST_RATIO = 15  # of CPU time, for ten times the size
NOISE_SECONDS = 0.15
MOST_SECONDS = 120  # for one case
CAP_BYTES = 2 << 30  # that a process may allocate beyond what it has at the start
ATTEMPTS = 2  # a busy machine spoils a timing now and then


class _Reply(msgspec.Struct):
    type: str
    finish_reason: str | None = None
    field: str | None = None


class Rig:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._processes = [psutil.Process(each.pid) for each in engine.stats().processes if each.role != "worker"]
        for process in self._processes:
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES, psutil.RLIM_INFINITY))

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
            trials = [child for process in self._processes for child in process.children()]
            return sum(sum(process.cpu_times()[:4]) for process in self._processes + trials)

        before = total()
        send()
        return total() - before

    def memory_mib(self) -> float:
        return sum(process.memory_info().rss for process in self._processes) / 2**20

    def beside(self, send: Callable[[], str]) -> tuple[str, float, float]:
        """How the neighbour ended, the other caller's longest wait, and the most memory that was seen in use."""
        short = SamplingParams(max_tokens=2, temperature=0)
        over_http = json.dumps({"prompt": "77", "max_tokens": 2, "user": "other"}).encode()
        probes = [
            lambda: self._engine.generate("77", short),
            lambda: self._engine.generate("77", msgspec.structs.replace(short, regex="[a-z]+")),
            lambda: self._post("/v1/completions", over_http) == "200" or sys.exit("the other caller was refused"),
        ]
        longest = memory = 0.0
        with ThreadPoolExecutor(1) as pool:
            neighbour = pool.submit(send)
            while not longest or not neighbour.done():
                for probe in probes:
                    started = time.monotonic()
                    probe()
                    longest = max(longest, time.monotonic() - started)
                    memory = max(memory, self.memory_mib())
        return neighbour.result(), longest, memory


def check_case(rig: Rig, case: Case, attempt: int) -> list[str]:
    """Prints its line, and returns its problems."""
    sizes = [case.size // 10, case.size, case.size]
    if not case.is_linear:  # other sizes, so that no cache has them
        sizes = [size - 8 * attempt - 4 * (at == 2) for at, size in enumerate(sizes)]
    small, large = (rig.cpu_seconds(rig.sender(case.make(size))) for size in sizes[:2])
    ending, wait, memory = rig.beside(rig.sender(case.make(sizes[2])))
    print(f"{case.name:<28} {ending:<22} {small:>13.2f} {large:>7.2f} {wait:>7.2f} {memory:>5.0f}", flush=True)
    problems = []
    if ending not in case.endings:
        problems.append(f"it ended with {ending}")
    if case.is_linear and large > MOST_RATIO * small + NOISE_SECONDS:
        problems.append(f"ten times the size took {large:.2f} s of CPU, against {small:.2f}")
    if wait > MOST_WAIT_SECONDS:
        problems.append(f"another caller waited {wait:.2f} s")
    return [f"{case.name}: {problem}" for problem in problems]


def check_neighbours(device: str, only: Sequence[str] = ("",)) -> list[str]:
    """Prints a line for each case, and returns the problems."""
    problems = []
    options = {"dtype": "float32", "quiet": True, "http_port": 0, "kv_tokens": 65536, "split_special_tokens": True}
    options["max_step_tokens"] = 256  # a probe waits for several steps, and on a CPU 1,000 tokens take 0.25 s
    with tempfile.NamedTemporaryFile("w") as template:
        print(TEMPLATE, end="", file=template, flush=True)
        engine = Engine("demo", device=device, chat_template=template.name, **options)
    with engine:
        rig = Rig(engine)
        rig.beside(rig.sender(generate()))
        print(f"{'neighbour':<28} {'ends with':<22} {'CPU s at 1/10':>13} {'at all':>7} {'wait s':>7} {'MiB':>5}")
        for case in (case for case in CASES if any(part in case.name for part in only)):
            for attempt in range(ATTEMPTS):
                if not (found := check_case(rig, case, attempt)):
                    break
            problems += found
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    parser.add_argument("--device", default="cpu", help="default: cpu")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sys.exit("; ".join(check_neighbours(args.device, args.only)) or None)
