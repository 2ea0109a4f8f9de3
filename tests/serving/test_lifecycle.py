"""However an engine ends, its clients hear, nothing is left running and its address is free."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest
from openai import APIStatusError, OpenAI

from latentserve import Client, EngineError, RequestError
from latentserve.demo import in_words

from . import harness
from .faults import Faults
from .harness import (
    ANSWER,
    DEADLINE,
    ENDLESS,
    GREEDY,
    PROMPT,
    free_endpoint,
    is_running,
    replace,
    start_engine,
    wait_for,
)
from .wire import WireClient, joined


class Server:
    """`latentserve serve demo`, with its temporary files and its log in `folder`."""

    def __init__(self, folder, endpoint, flags):
        self.folder, self.endpoint, self.children = folder, endpoint, {}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*harness.COMMAND, "serve", "demo", "--device", "cpu", "--endpoint", endpoint, *flags],
                env=os.environ | harness.ONE_THREAD | {"TMPDIR": str(folder)},
                stderr=log,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored in a background job
            )

    def log(self):
        return (self.folder / "log").read_text()

    def find_children(self):
        assert self.process.poll() is None, self.log()
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for role in ("tokenizer", "scheduler", "worker"):
                    if f"latentserve.runtime.{role}" in child.cmdline():
                        self.children[role] = child
        return len(self.children) == 3

    def assert_gone(self):
        self.process.wait(DEADLINE)
        wait_for(lambda: not any(is_running(child.pid) for child in self.children.values()))
        assert not list(self.folder.glob("latentserve-*"))
        assert "Traceback" not in self.log()
        if self.endpoint.startswith("tcp"):
            socket.create_server(("127.0.0.1", int(self.endpoint.rpartition(":")[2]))).close()


@pytest.fixture
def serve(tmp_path_factory):
    servers = []

    def serve(endpoint, *flags):
        servers.append(server := Server(tmp_path_factory.mktemp("s"), endpoint, flags))
        wait_for(server.find_children)
        return server

    yield serve
    for server in servers:
        for process in (server.process, *server.children.values()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.process.wait()


QUICK = {
    ("worker", "SIGKILL", "streaming"),
    ("tokenizer", "SIGKILL", "idle"),
    ("launcher", "SIGKILL", "loading"),
    ("launcher", "SIGINT", "streaming"),
    ("launcher", "SIGTERM", "loading"),
}
ENDS = [(victim, "SIGKILL") for victim in ("tokenizer", "scheduler", "worker", "launcher")]
ENDS += [("launcher", "SIGINT"), ("launcher", "SIGTERM")]
CASES = [(*end, phase) for end in ENDS for phase in ("loading", "idle", "streaming")]


@pytest.mark.parametrize(
    ("victim", "cause", "phase"),
    [pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.full]) for case in CASES],
)
def test_a_signal_ends_everything(serve, victim, cause, phase):
    server = serve(free_endpoint(), "--drain-timeout", "0")
    worker = server.children["worker"]
    with ThreadPoolExecutor() as pool, Client(server.endpoint) as client:
        if phase == "loading":
            worker.suspend()  # keeps the engine loading until the client is connected
            call = pool.submit(client.generate, PROMPT, GREEDY)
            connections = server.children["tokenizer"].net_connections
            wait_for(lambda: any(connection.status == psutil.CONN_ESTABLISHED for connection in connections()))
            time.sleep(0.5)
            worker.resume()
        else:
            client.wait_ready(timeout=DEADLINE)
        if phase == "streaming":
            stream = client.stream(PROMPT, ENDLESS)
            next(stream)
            call = pool.submit(list, stream)
        server.children.get(victim, server.process).send_signal(signal.Signals[cause])
        if phase != "idle":
            reason = "lost the connection" if victim == "tokenizer" else victim if cause == "SIGKILL" else "was s"
            with pytest.raises(EngineError, match=reason):
                call.result(DEADLINE)
        server.assert_gone()
        with pytest.raises(EngineError):
            client.stats()

    last_line = server.log().splitlines()[-1]
    assert ("ready at" in server.log()) == (phase != "loading")
    if victim != "launcher":
        assert server.process.returncode == 1
        assert victim in last_line and f"(pid {server.children[victim].pid}) was killed by SIGKILL" in last_line
    elif cause != "SIGKILL":
        assert (server.process.returncode, last_line) == (
            128 + signal.Signals[cause],
            f"latentserve: stopped by {cause}",
        )


def signal_another_thread(process, number):
    """Linux gives it to any thread while the main one starts a thread, and to the one whose id it is sent to."""
    os.kill(max({thread.id for thread in psutil.Process(process.pid).threads()} - {process.pid}), number)


def test_a_sigterm_that_another_thread_takes_ends_everything(serve):
    server = serve(free_endpoint())
    with Client(server.endpoint) as client:
        client.generate(PROMPT, GREEDY)
    signal_another_thread(server.process, signal.SIGTERM)
    server.assert_gone()


@pytest.fixture
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def serve_faulty(serve, faults):
    def serve_faulty(*flags):
        with faults.planted(), mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            return serve(free_endpoint(), *flags)

    return serve_faulty


@pytest.mark.full
@pytest.mark.parametrize("end", ["done", "deadline", "SIGTERM", "SIGINT", "another thread"])
def test_sigterm_drains_until_the_requests_or_the_time_are_over_or_a_second_signal(serve_faulty, faults, end):
    server = serve_faulty("--drain-timeout", "2" if end == "deadline" else "1000")
    with WireClient(server.endpoint) as wire, Client(server.endpoint) as client:
        client.wait_ready(timeout=DEADLINE)
        faults.set(rank0="stuck device")
        request = wire.ask("Generate", prompt=PROMPT, params={"temperature": 0})
        wire.stats()
        server.process.terminate()
        if end != "deadline":
            wait_for(lambda: client.stats().draining)
            with pytest.raises(RequestError, match="shutting down") as refusal:
                client.generate(PROMPT, GREEDY)
            assert refusal.value.code == "unavailable"
        if end.startswith("SIG"):
            server.process.send_signal(signal.Signals[end])
        if end == "another thread":
            signal_another_thread(server.process, signal.SIGTERM)
        if end == "done":
            faults.clear()
            assert joined(wire.result(request), "text") == ANSWER
        else:
            with pytest.raises(ConnectionError, match="was shut down"):
                wire.result(request)
        server.assert_gone()
    assert server.process.returncode == 128 + (signal.SIGINT if end == "SIGINT" else signal.SIGTERM)


def test_sigterm_drains_from_the_moment_that_clients_are_served(serve_faulty, faults):
    faults.set(launcher="wait", rank0="stuck device")
    server = serve_faulty("--drain-timeout", "1000")
    with WireClient(server.endpoint) as wire, Client(server.endpoint) as client:
        client.wait_ready(timeout=DEADLINE)
        request = wire.ask("Generate", prompt=PROMPT, params={"temperature": 0})
        wire.stats()
        assert "ready at" not in server.log()
        server.process.terminate()
        faults.set(launcher="go on")
        wait_for(lambda: client.stats().draining)
        faults.clear()
        assert joined(wire.result(request), "text") == ANSWER
        server.assert_gone()
    assert server.process.returncode == 128 + signal.SIGTERM


@pytest.mark.full
def test_children_die_with_the_launcher_in_a_collective_holding_the_gil_or_stopped(serve_faulty, faults):
    server = serve_faulty("--dp", "2")
    with WireClient(server.endpoint) as wire:
        processes = wire.stats()["processes"]
        server.children |= {each["pid"]: psutil.Process(each["pid"]) for each in processes}
        faults.set(rank1="hold the GIL")
        for prompt, holder in ((PROMPT, processes[-1]), ("hold the GIL", processes[0])):
            wire.ask("Generate", prompt=prompt)
            wait_for(lambda holder=holder: faults.get("holding") == str(holder["pid"]))
        server.children["scheduler"].suspend()
        server.process.kill()
        wait_for(lambda: not any(is_running(each["pid"]) for each in processes))


@pytest.mark.full
def test_an_engine_whose_owner_is_paused_keeps_its_requests():
    script = f"""
import os, signal
from latentserve import Engine, SamplingParams
engine = Engine("demo", device="cpu", quiet=True, step_timeout=5)
stream = engine.stream("1", {replace(ENDLESS, max_tokens=500)})
next(stream)
os.kill(os.getpid(), signal.SIGSTOP)
print(len(list(stream)))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        wait_for(lambda: psutil.Process(owner.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(12)  # longer than any heartbeat or watchdog waits
        owner.send_signal(signal.SIGCONT)
        assert owner.communicate(timeout=DEADLINE)[0] == b"499\n"


@pytest.mark.full
def test_http_streams_outlive_a_restart_and_are_drained(serve_faulty, faults):
    port = free_endpoint().rpartition(":")[2]
    server = serve_faulty("--http-port", port, "--max-restarts", "1", "--drain-timeout", "1000")
    with (
        Client(server.endpoint) as client,
        OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0) as http,
    ):
        client.wait_ready(timeout=DEADLINE)
        faults.set(pace=0.5, start="wait")
        messages = [{"role": "user", "content": "987654321"}]
        complete = partial(http.chat.completions.create, model="demo", messages=messages, temperature=0)
        first = next(stream := iter(complete(stream=True)))
        server.children["worker"].kill()
        server.process.terminate()
        wait_for(lambda: client.stats().draining and client.stats().restarts)
        with pytest.raises(APIStatusError, match="503"):
            complete()
        faults.clear()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in (first, *stream)) == in_words(987654321)
    server.assert_gone()


@pytest.mark.full
def test_a_fork_of_the_owner_does_not_keep_an_engine_alive():
    script = """
import os, sys
from latentserve import Engine
engine = Engine("demo", device="cpu", quiet=True)
pids = [process.pid for process in engine.stats().processes]
if os.fork():
    os.kill(os.getpid(), 9)
print(*pids, flush=True)
sys.stdin.read()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        pids = list(map(int, owner.stdout.readline().split()))
        wait_for(lambda: len(pids) == 3 and not any(map(is_running, pids)))


@pytest.mark.full
def test_a_death_during_the_download_is_noticed_before_it_ends(caplog):
    def download(settings):
        [tokenizer] = set(psutil.Process().children()) - before
        tokenizer.kill()
        wait_for(lambda: "start-up will fail" in caplog.text)
        return 0

    before = set(psutil.Process().children())
    with (
        mock.patch("latentserve.launch.supervisor.check_weights", download),
        pytest.raises(EngineError, match=r"the tokenizer .* SIGKILL"),
    ):
        start_engine()


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_a_client_outlives_a_killed_server_and_finds_its_successor(serve, tmp_path_factory, scheme):
    endpoint = free_endpoint() if scheme == "tcp" else f"ipc://{tmp_path_factory.mktemp('s')}/socket"
    server = serve(endpoint)
    with Client(endpoint) as client:
        client.wait_ready(timeout=DEADLINE)
        for process in (server.process, server.children["tokenizer"]):  # neither has time to tidy up
            process.send_signal(signal.SIGSTOP)
        for process in (server.process, server.children["tokenizer"]):
            process.kill()
        with pytest.raises(EngineError, match="lost the connection"):
            client.generate(PROMPT, GREEDY)
        wait_for(lambda: not any(is_running(child.pid) for child in server.children.values()))
        with start_engine(endpoint=endpoint):
            client.wait_ready(timeout=DEADLINE)
            assert client.generate(PROMPT, GREEDY).text == ANSWER
    assert not os.path.exists(endpoint.removeprefix("ipc://"))


@pytest.mark.full
def test_a_dead_rank_is_named_and_not_its_peer():
    with start_engine(dp=2) as engine:
        processes = engine.stats().processes
        stream = engine.stream(PROMPT, ENDLESS)
        next(stream)
        os.kill(processes[-1].pid, signal.SIGKILL)
        for call in (lambda: list(stream), engine.stats):
            with pytest.raises(EngineError, match=r"worker 1 .* SIGKILL"):
                call()
        wait_for(lambda: not any(is_running(process.pid) for process in processes))


def test_engines_started_at_once_end_when_closed_or_dropped():
    with ThreadPoolExecutor() as pool:
        closed, dropped = pool.map(lambda host: start_engine(endpoint=f"tcp://{host}:0"), ["127.0.0.1", "localhost"])
    assert closed.generate(PROMPT, GREEDY).text == dropped.generate(PROMPT, GREEDY).text == ANSWER
    pids = [process.pid for process in closed.stats().processes + dropped.stats().processes]
    closed.close()
    closed.close()
    with pytest.raises(EngineError, match="shut down"):
        closed.stats()
    del dropped
    gc.collect()
    assert not any(map(is_running, pids))


@pytest.mark.full
def test_a_script_that_never_closes_its_engine_exits_cleanly(tmp_path):
    script = tmp_path / "script.py"  # with no __main__ guard
    script.write_text("""
from latentserve import Engine, SamplingParams
engine = Engine("demo", device="cpu", quiet=True)
stream = engine.stream("1", SamplingParams(ignore_eos=True))
next(stream)
print(*(process.pid for process in engine.stats().processes))
""")
    result = harness.run(sys.executable, script)
    assert (result.returncode, result.stderr) == (0, "")
    assert [is_running(int(pid)) for pid in result.stdout.split()] == [False] * 3
