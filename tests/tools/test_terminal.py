"""A model's control bytes do not reach a terminal, and do reach a pipe."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from latentserve.demo import CHECKPOINT
from tests.serving.harness import COMMAND, DEADLINE, start_engine

from .harness import latentserve

NASTY = "\x1b]0;title\x07\r\x9b2J\x7f\té"
ESCAPED = "\\x1b]0;title\\x07\\x0d\\x9b2J\\x7f\té"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """The demo model, with a tokenizer that spells "seven" as NASTY."""
    folder = shutil.copytree(CHECKPOINT, tmp_path_factory.mktemp("terminal") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    swap = {"type": "Replace", "pattern": {"String": "seven"}, "content": NASTY}
    tokenizer["decoder"] = {"type": "Sequence", "decoders": [tokenizer["decoder"], swap]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with start_engine(folder) as engine:
        yield engine.endpoint


@pytest.mark.parametrize("words", [["generate", "7"], ["generate", "7", "7"], ["chat"]])
def test_a_terminal_gets_escapes(endpoint, words):
    ours, theirs = os.openpty()
    command = [*COMMAND, words[0], endpoint, *words[1:]]
    subprocess.run(command, input=b"7\n", stdout=theirs, timeout=DEADLINE, check=True)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # its end is an error
        while data := terminal.read(4096):
            screen += data
    shown = screen.decode().replace("\r\n", "\n")
    assert ESCAPED in shown
    assert not set(shown) & set("\x1b\x07\r\x9b\x7f")


def test_a_pipe_gets_the_text(endpoint):
    assert latentserve("generate", endpoint, "7", stdin=b"", errors=None).stdout == f"{NASTY}\n".encode()
