"""`status`, and what `chat` and `demo` do only in a terminal."""

import io
import json
import os
import re
import select
import signal
import subprocess
from unittest import mock

import pytest
from rich.console import Console

from latentserve.launch.cli.prompting import _wrapped
from latentserve.launch.tools.heat_map import HeatMap
from latentserve.launch.tools.status import Snapshot, _view, rates_between
from latentserve.protocol import Delta, ExpertLoad, Load, ProcessInfo
from tests.serving.harness import (
    ANSWER,
    COMMAND,
    DEADLINE,
    ENDLESS,
    GREEDY,
    PROMPT,
    is_idle,
    pid_of,
    replace,
    start_engine,
    wait_for,
)

from .harness import error_of, latentserve, run_here


def test_rates(engine):
    before = replace(engine.stats(), running=4)
    gains = {"steps": 100, "decode_steps": 400, "decoded_tokens": 800, "generated_tokens": 806, "prompt_tokens": 50}
    gains |= {"first_tokens": 6, "first_token_seconds": 0.3}
    after = replace(before, **{name: getattr(before, name) + gain for name, gain in gains.items()})
    assert rates_between(before, after, 2) == pytest.approx((2, 25, 403, 50, 50, 10))
    assert rates_between(before, replace(after, running=0), 2).inter_token_ms is None
    assert rates_between(after, before, 2) == (2, 0, 0, 0, None, None)  # a new server counts from 0


def test_an_idle_server_as_json_and_as_text(engine):
    engine.generate(PROMPT, GREEDY)
    stats = wait_for(lambda: is_idle(stats := engine.stats()) and stats)
    shown = json.loads(latentserve("status", engine.endpoint, "--json", "--interval", 0.01).stdout)
    assert (shown["state"], shown["model"], shown["generated_tokens"]) == ("idle", "demo", stats.generated_tokens)
    assert shown["rates"]["generated_tokens_per_second"] == 0 and len(shown["replicas"]) == 1
    load = engine.expert_load()
    assert shown["expert_load"] == {"imbalance": 1, "experts": load.experts, "groups": load.groups}
    text = latentserve("status", engine.endpoint, "--interval", 0.01).stdout
    assert f"{len(load.experts)} layers x 8" in text
    assert f"{engine.endpoint} is idle" in text and "tp 1 x dp 1, ep 1" in text and "\x1b" not in text
    assert all(f"{process.role} {process.pid}" in text for process in stats.processes)
    assert re.search(rf"^ +0 +0 +0 +[+.]{{20}} +0% +{stats.kv_tokens:,} ", text, re.MULTILINE)


@pytest.mark.parametrize(("height", "encoding"), [(24, "utf-8"), (50, "utf-8"), (24, "ascii")])
def test_one_hot_expert_among_58_layers_of_256_shows_in_its_place(height, encoding):
    experts = [[100] * 256 for _ in range(58)]
    experts[57][130] = 1000
    groups = [[sum(layer[at : at + 32]) for at in range(0, 256, 32)] for layer in experts]
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=80, height=height).print(HeatMap(ExpertLoad(experts, groups), lines_above=10))
    file.seek(0)
    lines = file.read().splitlines()
    rows = [match[1] for line in lines if (match := re.fullmatch(r" *[\d-]+ (\S{64})", line))]
    assert len(lines) <= height - 10 and max(map(len, lines)) <= 80 and len(rows) > 5
    even = rows[0][0]
    assert [(y, x) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell != even] == [(len(rows) - 1, 32)]
    assert "layer 57, expert 130, 9.7x" in " ".join(lines)


def test_the_view_of_eight_replicas_fills_a_window_although_its_lines_fold(engine):
    stats = engine.stats()
    workers = [ProcessInfo("worker", rank, 4_000_000 + rank) for rank in range(32)]
    stats = replace(stats, replicas=[Load(kv_tokens=100_000, kv_tokens_in_use=16)] * 8, processes=workers)
    reading = Snapshot(stats, rates_between(stats, stats, 1), ExpertLoad([[1] * 256] * 58, [[32] * 8] * 58))
    for height in range(32, 40):
        console = Console(file=(file := io.StringIO()), width=80, height=height)
        console.print(_view(reading, engine.endpoint, console))
        assert height - 4 <= len(file.getvalue().splitlines()) <= height
    assert file.getvalue().count(" #" + "." * 19) == 8


@pytest.mark.full
def test_paused_asleep_and_a_worker_that_does_not_answer():
    def shown():
        return json.loads(latentserve("status", engine.endpoint, "--json", "--interval", 0.01).stdout)

    with start_engine(allow_admin=True) as engine:
        worker = pid_of(engine)
        os.kill(worker, signal.SIGSTOP)
        try:
            assert shown()["expert_load"] is None
        finally:
            os.kill(worker, signal.SIGCONT)
        engine.pause()
        assert shown()["state"] == "paused"
        engine.sleep()
        assert "is asleep" in latentserve("status", engine.endpoint, "--interval", 0.01).stdout


def test_a_watch_in_a_terminal_follows_the_load(engine):
    ours, theirs = os.openpty()
    command, env = (
        [*COMMAND, "status", engine.endpoint, "--watch", "--interval", "0.1"],
        {"TERM": "xterm", "COLUMNS": "80"},
    )

    def see(pattern):
        screen = ""
        while not re.search(pattern, re.sub(r"\x1b\[[\d;?]*\w", "", screen), re.DOTALL):
            assert select.select([ours], [], [], DEADLINE)[0], screen
            screen += os.read(ours, 1 << 16).decode(errors="replace")

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | env) as watch:
        try:
            see("is idle")
            next(stream := engine.stream(PROMPT, ENDLESS))
            see(r"is busy.*[1-9][\d,]* generated,.* ms between tokens")
            stream.close()
            watch.send_signal(signal.SIGINT)
            see("stopped by SIGINT")
            assert watch.wait(DEADLINE) == 130
        finally:
            watch.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.full
def test_a_watch_outlives_its_server(tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('s')}/socket"
    with start_engine(endpoint=endpoint) as first:
        command = [*COMMAND, "status", endpoint, "--watch", "--json", "--interval", "0.1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
            try:
                readings = map(json.loads, watch.stdout)
                assert next(readings)["state"] == "idle"
                first.close()
                assert any(reading["state"] == "unreachable" for reading in readings)
                with start_engine(endpoint=endpoint, dp=2):
                    found = next(reading for reading in readings if reading["state"] == "idle")
                assert (len(found["replicas"]), found["ep"]) == (2, 2)
            finally:
                watch.kill()


@pytest.mark.full
def test_no_server(tmp_path):
    assert "no engine answered" in error_of(latentserve("status", f"ipc://{tmp_path}/none"))


def test_ctrl_c_at_the_prompt_does_not_end_a_chat(engine, capsys):
    typed = [KeyboardInterrupt, PROMPT, EOFError]
    with mock.patch("sys.stdin.isatty", return_value=True), mock.patch("builtins.input", side_effect=typed):
        run_here("chat", engine.endpoint)
    assert capsys.readouterr().out.strip() == ANSWER


def test_the_demo_streams_whole_words_and_breaks_lines_between_them():
    deltas = [Delta(0, text=text) for text in ("one", " hund", "red", " six", "ty-")]
    shown = [delta.text for delta in _wrapped([*deltas, Delta(0, text="two", finish_reason="stop")], width=18)]
    assert shown == ["", "one", "", " hundred", "", f"\n{' ' * 13}sixty-two"]
