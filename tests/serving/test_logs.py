"""What an engine's processes log, and where it goes."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from datetime import datetime
from unittest import mock

import httpx
import pytest

from latentserve import Client
from latentserve.protocol import Load
from latentserve.runtime import throughput
from tests.injection import injected

from .harness import COMMAND, DEADLINE, ENDLESS, ONE_THREAD, run, wait_for

LINE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (DEBUG|INFO|WARNING|ERROR) (launcher|tokenizer|scheduler|worker|http) \d+ +\S.*"
PRIVATE = "987654321"  # a prompt


def log_often():
    throughput.INTERVAL_SECONDS = 0.1


def make_noise():
    """In a worker, as it starts. Loading then takes a while, and a profile fails with a traceback."""
    from latentserve.runtime.worker import loop, profiler

    start = loop.start_worker

    def start_noisily(settings, rank, report, join):
        report(loop.Phase("fetch", 0.5))
        time.sleep(0.5)
        logging.getLogger("latentserve.runtime.worker.noise").info("an info line")
        logging.getLogger("a_library").info("a library's chatter")
        warnings.warn("a Python warning", stacklevel=1)
        os.write(2, b"native code \xff\n")
        time.sleep(0.5)
        report(loop.Phase("fetch", 1, 1.0))
        return start(settings, rank, report, join)

    loop.start_worker = start_noisily
    profiler.Profiler.start = lambda *_: 1 / 0


def inheriting():
    """The environment in which a command's children get the injections."""
    return os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


NOISY_LAUNCHER = """
import os, warnings
from latentserve.launch import supervisor
from latentserve.launch.cli.main import main
check = supervisor.check_weights
def check_noisily(settings):
    warnings.warn("a launcher's warning")
    os.write(2, b"a launcher's native code\\n")
    return check(settings)
supervisor.check_weights = check_noisily
main()
"""


def test_a_server_writes_json_and_nothing_else(tmp_path):
    def entries(text=""):
        whole = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        return [entry for entry in whole if text in entry["message"]]

    def sources(text):
        return sorted((entry["level"], entry["role"], entry["rank"]) for entry in entries(text))

    log, endpoint = tmp_path / "log", f"ipc://{tmp_path}/socket"
    flags = f"--device cpu --dp 2 --draft-tokens 1 --endpoint {endpoint} --http-port 0 --allow-admin"
    command = [sys.executable, "-c", NOISY_LAUNCHER, "serve", "demo", *flags.split()]
    with injected(make_noise), injected(log_often, "scheduler"), log.open("w") as file:
        server = subprocess.Popen([*command, "--log-format=json", "--log-level=DEBUG"], stderr=file, env=inheriting())
    try:
        wait_for(lambda: entries("ready at") or server.poll() is not None, 2 * DEADLINE)
        url = httpx.URL(entries("OpenAI API")[0]["message"].split()[-1])
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(b"no HTTP\r\n\r\n")
            wait_for(lambda: entries("status=400"))
        assert httpx.post(f"{url}/completions", json={"prompt": PRIVATE, "top_p": 2}).status_code == 400
        with Client(endpoint) as client:
            stream = client.stream(PRIVATE, ENDLESS)
            next(stream)
            figures = wait_for(lambda: entries("accepted length"))[0]["figures"]
            stream.close()
            assert figures["generated_tokens_per_second"] > 0 and 1 <= figures["accepted_length"] <= 2
            with pytest.raises(Exception, match="ZeroDivisionError"):
                client.start_profile(tmp_path)
        assert server.wait(DEADLINE) == 1
    finally:
        server.kill()
        server.wait()

    assert log.read_text().endswith("}\n") and PRIVATE not in log.read_text()
    assert all(datetime.fromisoformat(entry["time"]).tzinfo and entry["pid"] for entry in entries())
    assert sources("load weights  ")[0] == ("DEBUG", "worker", 1) and ("INFO", "worker", 0) in sources("load weights")
    assert sources("an info line") == [("INFO", "worker", 0), ("INFO", "worker", 1)]
    for text in ("a Python warning", "native code \ufffd"):
        assert sources(text) == [("WARNING", "worker", 0), ("WARNING", "worker", 1)]
    for text in ("a launcher's warning", "a launcher's native code"):
        assert sources(text) == [("WARNING", "launcher", 0)]
    assert {source[1:] for source in sources("status=400")} == {("http", 0)} and not entries("chatter")
    assert set(sources("tok/s")) == {("INFO", "scheduler", 0)}
    last = entries()[-1]
    assert last["level"] == "ERROR" and re.search(r"(?s)worker \d .*Traceback.*ZeroDivisionError", last["message"])


def test_a_refusal_to_start_is_json_too():
    result = run(*COMMAND, "serve", "demo", "--log-format", "json", "--kv-dtype", "fp8_e4m3", "--tp", "7")
    note, error = map(json.loads, result.stderr.splitlines())
    assert "fp8_e4m3 means" in note["message"]
    assert result.returncode == 1 and error["level"] == "ERROR" and error["message"].startswith("--tp 7")


@pytest.mark.full
def test_on_a_terminal_lines_pass_above_the_bar_and_none_interrupts_an_answer():
    ours, theirs = os.openpty()
    command = [*COMMAND, "chat", "demo", "--device", "cpu"]
    with injected(make_noise), injected(log_often, "scheduler"):
        chat = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=inheriting())
    os.close(theirs)
    os.set_blocking(ours, False)
    received = bytearray()

    def has_shown(text):
        try:
            received.extend(os.read(ours, 1 << 16))
        except BlockingIOError:
            assert chat.poll() is None, received
        return text in received

    try:
        chat.stdin.write(b"7\n")
        chat.stdin.flush()
        wait_for(lambda: has_shown(b"seven"), 2 * DEADLINE)
        time.sleep(1.5)  # `serve` would have logged its throughput by now
        chat.send_signal(signal.SIGTERM)
        wait_for(lambda: has_shown(b"SIGTERM\r\n"))
        chat.wait(DEADLINE)
    finally:
        chat.kill()
        chat.communicate()
        os.close(ours)
    written = re.sub(r"\033\[\d+m", "", received.decode()).split("\r\n")
    screen = [line.rpartition("\r\033[K")[2] for line in written]
    [after] = [at + 1 for at, line in enumerate(screen) if line.endswith("an info line")]
    assert "[##########          ] 50%" in written[after] and not any("#" in line for line in screen)
    assert re.fullmatch(r"\d\d:\d\d:\d\d INFO worker 0 +an info line", screen[after - 1])
    assert "ready at" in screen[-4] and screen[-3:] == ["seven", "latentserve: stopped by SIGTERM", ""]


PROGRAM = """
import logging, sys
from latentserve import Engine
with Engine("demo", device="cpu", quiet=True):
    assert not logging.root.handlers and logging.root.level == logging.WARNING
print("---", file=sys.stderr)
logging.basicConfig(format="mine: %(role)s %(rank)s %(message)s")
Engine("demo", device="cpu").close()
"""


@pytest.mark.full
def test_an_engine_is_quiet_but_for_warnings_and_gives_way_to_the_programs_handlers():
    with injected(make_noise):
        result = run(sys.executable, "-c", PROGRAM, env=inheriting())
    assert result.returncode == 0, result.stderr
    quiet, configured = (part.splitlines() for part in result.stderr.split("---\n"))
    logged = [line for line in quiet if "warnings.warn(" not in line]  # a warning quotes its source
    assert len(logged) == 2 and all(re.fullmatch(LINE, line) and "WARNING worker 0" in line for line in logged)
    assert all(line.startswith("mine: ") for line in configured if "warnings.warn(" not in line)
    assert sum("ready at" in line for line in configured) == configured.count("mine: worker 0 an info line") == 1


def test_throughput_is_of_busy_intervals_alone(caplog):
    def lines_at(now, **counters):
        caplog.clear()
        with mock.patch.object(throughput.time, "monotonic", return_value=now):
            log.update([Load(kv_tokens=500, **counters)] * 2)
        return caplog.messages

    caplog.set_level(logging.INFO, throughput.logger.name)
    log = throughput.ThroughputLog(drafts=True)
    assert not lines_at(0) and not lines_at(100) and not lines_at(105, prompt_tokens=200, running=1)
    totals = {"prompt_tokens": 200, "cached_tokens": 50, "generated_tokens": 31, "decoded_tokens": 30}
    totals["decode_steps"] = 20
    assert lines_at(110, running=1, waiting=3, kv_tokens_in_use=100, **totals) == [
        "prompt 40.0 tok/s, generated 6.2 tok/s, running 2, waiting 6, KV cache 20.0%, prefix cache hits 25.0%, "
        "accepted length 1.50"
    ]
    assert not lines_at(120, **totals) and not lines_at(130, **totals)
    [line] = lines_at(140, **totals | {"generated_tokens": 36})
    assert line.startswith("prompt 0.0 tok/s, generated 1.0 tok/s, running 0") and "accepted" not in line
