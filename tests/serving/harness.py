"""Starting engines and commands, and waiting for what they do."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from unittest import mock

import msgspec
import psutil

from latentserve import Engine, SamplingParams

DEADLINE = 90  # seconds; only a hang reaches it
COMMAND = [sys.executable, "-m", "latentserve"]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # fastest for a model this small

GREEDY = SamplingParams(temperature=0, max_tokens=40)
ENDLESS = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
PROMPT, ANSWER = "1234", "one thousand two hundred thirty-four"

replace = msgspec.structs.replace


def start_engine(model="demo", **options):
    with mock.patch.dict(os.environ, ONE_THREAD):
        return Engine(model, device="cpu", quiet=True, **options)


def run(*command, stdin="", timeout=DEADLINE * 2, **options):
    options = {"env": os.environ | ONE_THREAD, "capture_output": True, "errors": "surrogateescape"} | options
    return subprocess.run(list(map(str, command)), input=stdin, timeout=timeout, **options)


def wait_for(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def pid_of(engine, role="worker", rank=0):
    return next(each.pid for each in engine.stats().processes if (each.role, each.rank) == (role, rank))


def stream_through_signal(engine, params, pid, number, after=1):
    """All deltas of PROMPT's answer. The process gets the signal `after` so many."""
    stream = engine.stream(PROMPT, params)
    deltas = [next(stream) for _ in range(after)]
    os.kill(pid, number)
    return [*deltas, *stream]


def is_idle(stats):
    return (stats.running, stats.waiting, stats.kv_tokens_in_use) == (0, 0, 0)


@contextlib.contextmanager
def aborting(client):
    """The block starts ENDLESS requests and gives them up: they end early and return their pages."""
    before = client.stats().generated_tokens
    yield
    wait_for(lambda: is_idle(client.stats()))
    assert 0 < client.stats().generated_tokens - before < ENDLESS.max_tokens


def free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
