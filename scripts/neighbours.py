"""Costly neighbours: requests with one field at its limit, over ZeroMQ and HTTP, against the demo model.

Each runs while another caller sends two-token requests. It then runs alone, at a tenth of its size and at all of it,
for the CPU time of all processes but the worker. The exit status is 1 if any check fails.
"""

import argparse
import ctypes
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import psutil
import zmq
from costly_requests import CASES, TEMPLATE, Case, Json, generate, post

from latentserve import Engine, SamplingParams

MOST_WAIT_SECONDS = 1.0  # for the other caller
MOST_RATIO = 12  # of CPU time, for ten times the size
LEAST_SECONDS = 0.002  # that can be told from the fixed cost
CLEAR_RATIO = 11
MEASURING_SECONDS = 0.5
MOST_ROUNDS = 7
# glibc keeps all freed memory. Otherwise only the full size needs fresh pages, whose cost in a VM varies fourfold.
WARM_PAGES = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
MOST_SECONDS = 120  # for one case
CAP_BYTES = 2 << 30  # that a process may allocate beyond what it has at the start


class _Reply(msgspec.Struct):
    type: str
    finish_reason: str | None = None
    field: str | None = None


def _cpu_clock(process: psutil.Process) -> float:
    """With its children's. Those that have ended are known to a tick, and the others to a nanosecond."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise psutil.NoSuchProcess(process.pid)
    ended = sum(process.cpu_times()[2:4])
    return time.clock_gettime(clock.value) + ended + sum(map(_cpu_clock, process.children()))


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
            self._engine.stats()  # what a request leaves to be freed is its cost too
            return sum(map(_cpu_clock, self._processes))

        before = total()
        send()
        return total() - before

    def fixed_seconds(self, case: Case) -> float:
        """What any request costs that comes the same way, even one that never reaches the scheduler."""
        send = self.sender(post("/detokenize", tokens=[7]) if case.name.startswith("HTTP") else generate(top_p=2))
        return statistics.median(self.cpu_seconds(send) for _ in range(3))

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


def measure(rig: Rig, case: Case, sender: Callable[[int], Callable[[], str]]) -> tuple[float, float, float]:
    """The CPU seconds at a tenth of the size and at all of it, less the fixed cost, and their ratio.

    They are medians over rounds, of which a quick case has several, and so has one that is near the bound.
    """
    fixed = rig.fixed_seconds(case)
    tenth = case.size // 10
    rounds = []
    until = time.monotonic() + MEASURING_SECONDS
    for _ in range(MOST_ROUNDS):
        rounds.append([rig.cpu_seconds(sender(size)) - fixed for size in (tenth, case.size)])
        small, large = map(statistics.median, zip(*rounds, strict=True))
        ratio = large / max(small, LEAST_SECONDS) * 10 * tenth / case.size
        if case.budget or (ratio < CLEAR_RATIO and time.monotonic() > until):
            break
    return small, large, ratio


def check_case(rig: Rig, case: Case) -> list[str]:
    """Prints its line, and returns its problems."""
    shifts = itertools.count(step=int(case.is_cached))

    def sender(size: int) -> Callable[[], str]:
        return rig.sender(case.make(size - next(shifts)))

    ending, wait, memory = rig.beside(sender(case.size))
    small, large, ratio = measure(rig, case, sender)
    bound = f"{case.budget:.0f} s" if case.budget else f"{ratio:.1f} x"
    print(
        f"{case.name:<30} {ending:<22} {small:>13.3f} {large:>7.3f} {bound:>7} {wait:>7.2f} {memory:>5.0f}", flush=True
    )
    problems = []
    if ending not in case.endings:
        problems.append(f"it ended with {ending}")
    if case.budget and max(small, large) > case.budget:
        problems.append(f"it took {max(small, large):.2f} s of CPU, and may take {case.budget:.2f}")
    if not case.budget and ratio > MOST_RATIO:
        problems.append(f"ten times the size took {large:.3f} s of CPU, against {small:.3f}")
    if wait > MOST_WAIT_SECONDS:
        problems.append(f"another caller waited {wait:.2f} s")
    return [f"{case.name}: {problem}" for problem in problems]


def check_neighbours(device: str, only: Sequence[str] = ("",)) -> list[str]:
    """Prints a line for each case, and returns the problems."""
    problems = []
    options = {"dtype": "float32", "quiet": True, "http_port": 0, "kv_tokens": 65536, "split_special_tokens": True}
    options["max_step_tokens"] = 256  # a probe waits for several steps, and on a CPU 1,000 tokens take 0.25 s
    with tempfile.NamedTemporaryFile("w") as template, mock.patch.dict(os.environ, WARM_PAGES):
        print(TEMPLATE, end="", file=template, flush=True)
        engine = Engine("demo", device=device, chat_template=template.name, **options)
    with engine:
        rig = Rig(engine)
        rig.beside(rig.sender(generate()))
        print(f"{'neighbour':<30} {'ends with':<22} CPU s at 1/10  at all   bound  wait s   MiB")
        for case in (case for case in CASES if any(part in case.name for part in only)):
            problems += check_case(rig, case)
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    parser.add_argument("--device", default="cpu", help="default: cpu")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sys.exit("; ".join(check_neighbours(args.device, args.only)) or None)
