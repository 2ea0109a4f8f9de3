import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from latentserve.kernels import backend

from .compile_for import TARGETS

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(name, marks=pytest.mark.full) for name in ("sm_80", "gfx942"))]
)
def test_every_kernel_compiles_and_fits_shared_memory(target):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for", target]
    run = subprocess.run(command, cwd=ROOT, env=env | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    compiled = [line.split() for line in run.stdout.splitlines()]
    hopper = target == "sm_90" and backend.triton_version() <= backend.NEWEST_GLUON
    paths = [path for path in (ROOT / "kernels").glob("**/*.py") if hopper or path.parent.name != "hopper"]
    source = "".join(path.read_text() for path in paths)
    assert {name for name, _ in compiled} == set(re.findall(r"\blaunch\(\s*(_\w+),", source))
    assert [name for name, shared in compiled if int(shared) > TARGETS[target][2]] == []
