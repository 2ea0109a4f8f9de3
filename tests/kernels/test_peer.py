"""The collectives over peer memory, with ranks that truly run at once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from .support import full_size


def run(ranks, rounds, fault=""):
    command = [sys.executable, "-m", "tests.kernels.peer_ranks", str(ranks), str(rounds), fault]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("ranks", "rounds"),
    [(2, 2), pytest.param(3, 3, marks=pytest.mark.full), *(full_size(ranks, 10_000) for ranks in (2, 4, 8))],
)
def test_every_kernel_is_exact_while_sizes_and_data_change(ranks, rounds):
    found = run(ranks, rounds)
    assert not any(found["wrong"]) and not any(found["absent"])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["one-buffer", "no-wait"])
def test_a_broken_protocol_fails_that_check(fault):
    assert any(run(8, 2000, fault)["wrong"])


@pytest.mark.full
def test_the_ranks_learn_which_one_never_came():
    assert run(3, 1, "absent")["absent"] == [0b100, 0b100, 0]
