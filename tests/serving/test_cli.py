"""The `latentserve` command."""

import os
import re
import select
import shlex
import subprocess
import sys

import pytest

from latentserve.launch.cli.arguments import parse
from latentserve.launch.options import Options

from .harness import ANSWER, COMMAND, DEADLINE, PROMPT, run

COMMANDS = ["serve", "status", "demo", "generate", "chat", "plan", "verify", "bench"]
COMMANDS += ["bench --endpoint", "bench host", "bench kernels", "bench collectives"]


def latentserve(*arguments, **options):
    return run(*COMMAND, *arguments, **options)


def test_help_and_version():
    assert re.fullmatch(r"latentserve \d+\.\d+\S*\n", latentserve("--version").stdout)
    overview = latentserve("--help").stdout
    for command in COMMANDS:
        assert re.search(rf"^ +{command}\s", overview, re.MULTILINE)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns_and_its_examples_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        parse([*command.split(), "--help"])
    page = capsys.readouterr().out
    assert max(map(len, page.splitlines())) <= 80
    if command in ("serve", "demo", "generate", "chat"):
        assert all(f"--{name.replace('_', '-')}" in page for name in Options.__struct_fields__)
    examples = [shlex.split(line.partition(" < ")[0])[1:] for line in page.partition("examples:\n")[2].splitlines()]
    assert command in {parse(words).command for words in examples if "--help" not in words}


def test_help_imports_nothing_heavy():
    imported = run(sys.executable, "-X", "importtime", "-m", "latentserve", "serve", "--help").stderr
    assert "latentserve.launch.cli.flags" in imported and not re.search(
        r"\b(torch|numpy|rich|transformers)\b", imported
    )


def test_demo():
    result = latentserve("demo", "--device", "cpu", PROMPT, "--dp", "2", "7")
    assert result.returncode == 0, result.stderr
    assert "tp 1 x dp 2, ep 2" in result.stderr and re.search(r"load weights +\d+\.\d s", result.stderr)
    assert f"{PROMPT}  {ANSWER}\n" in result.stdout and "7  seven\n" in result.stdout
    assert int(re.search(r"(\d+) of 100", result.stdout)[1]) >= 95
    assert re.search(r"replica: [1-9]\d* \+ [1-9]", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "stdin", "printed"),
    [
        ([PROMPT], "", f"{ANSWER}\n"),
        (["5", "--max-tokens", "2", PROMPT], "", "five\none thousand\n"),
        (["--stop", "hun", "--stop", "zzz"], f"\ufeff{PROMPT}\r\n", "one thousand two \n"),
        (["--max-tokens", "0", "--", "-x"], "", "\n"),
    ],
)
def test_generate_on_a_server(engine, arguments, stdin, printed):
    result = latentserve("generate", engine.endpoint, *arguments, stdin=stdin)
    assert (result.returncode, result.stdout, result.stderr) == (0, printed, "")


@pytest.mark.full
def test_generate_with_its_own_engine():
    result = latentserve("generate", "demo", PROMPT, "--device", "cpu")
    assert (result.returncode, result.stdout) == (0, f"{ANSWER}\n")


@pytest.mark.full
def test_chat_with_a_hugging_face_id_remembers_and_prints_no_stray_progress_bar():
    talk = "My name is Margaret.\nWhat is my name?\n"
    result = latentserve(
        "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", "--max-tokens", 20, stdin=talk
    )
    assert "Margaret" in result.stdout.splitlines()[-1]
    assert re.match(r"\S+ \S+ INFO launcher 0 +ready at", result.stderr.splitlines()[-1])


def test_generate_into_a_closed_pipe_is_silent(engine):
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    results = [latentserve("generate", engine.endpoint, *prompts, **pipes) for prompts in (["1"], ["1", "2"])]
    os.close(writer)
    assert [(result.returncode, result.stderr) for result in results] == [(141, "")] * 2


def test_chat_from_a_pipe(engine):
    result = latentserve("chat", engine.endpoint, "--system", "Be brief.", stdin=f"\ufeff7\n\n{PROMPT}\r\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"seven\n{ANSWER}\n", "")


def test_chat_in_a_terminal_survives_a_refusal(engine):
    ours, theirs = os.openpty()
    with subprocess.Popen([*COMMAND, "chat", engine.endpoint], stdin=theirs, stdout=theirs, stderr=theirs) as chat:
        try:
            for typed, shown in (
                ("", "Ctrl-D"),
                ("1" * 2100 + "\n", "maximum context length"),
                (f"{PROMPT}\n", ANSWER),
            ):
                os.write(ours, typed.encode())
                screen = ""
                while not re.search(f"(?s){shown}.*> ", screen):
                    assert select.select([ours], [], [], DEADLINE)[0], screen
                    screen += os.read(ours, 1 << 16).decode()
            os.write(ours, b"\x04")
            assert chat.wait(DEADLINE) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "stdin", "reason"),
    [
        (["serve", "./missing"], "", "./missing is not a folder"),
        (["serve", "demo", "--tp", "0"], "", "--tp"),
        (["serve", "demo", "--max-running", "0"], "", "--max-running"),
        (["demo", "1000000000"], "", "0 to 999999999"),
        (["generate", "SERVER", "1", "--top-p", "2"], "", "top_p"),
        (["generate", "SERVER", "1", "--tp", "2"], "", "--tp has no effect"),
        (["generate", "SERVER"], "", "prompt: is empty"),
        (["generate", "SERVER"], "caf\udce9", "standard input is not UTF-8"),
        (["chat", "SERVER"], "caf\udce9", "standard input is not UTF-8"),
    ],
)
def test_an_error_is_one_line(engine, arguments, stdin, reason):
    result = latentserve(*(engine.endpoint if word == "SERVER" else word for word in arguments), stdin=stdin)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("latentserve: error: ") and reason in line


def test_a_mistyped_flag_is_not_taken_for_a_prompt(engine):
    result = latentserve("generate", engine.endpoint, "1", "--tempurature", "1")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "--tempurature" in line
