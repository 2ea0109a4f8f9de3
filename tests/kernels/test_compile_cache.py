import os
import subprocess
import sys
from pathlib import Path

import pytest

RANK = """
import contextlib, sys, torch, triton
from tests.kernels.compile_for import stand_in_for

stand_in_for("sm_90")
from latentserve.kernels import norm
from latentserve.kernels.compile_cache import each_kernel_once

triton.knobs.compilation.listener = lambda cache_hit, **details: print("hit" if cache_hit else "compiled")
print("ready", flush=True)
input()
with each_kernel_once():
    for width in (64, 4096):
        norm.add_norm_triton(torch.ones(1, width), None, norm.Norm(torch.ones(width), 1e-6))
assert triton.knobs.cache.manager_class is None
"""


@pytest.mark.full
def test_ranks_that_start_together_compile_each_kernel_once(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK], cwd=Path(__file__).parents[2], env=env, **pipes)
        for _ in range(3)
    ]
    for rank in ranks:
        assert rank.stdout.readline() == "ready\n"
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    lines = [line for rank in ranks for line in rank.communicate()[0].splitlines()]
    assert [rank.returncode for rank in ranks] == [0] * 3
    assert (lines.count("compiled"), lines.count("hit")) == (2, 4)
