"""A whole model on its Triton kernels, in the interpreter: they get the layers' own views and a scheduler's steps."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .tiny import SHORT_GROUPS, write_stateful

pytestmark = [pytest.mark.full, pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them compiled")]


def generate_on_kernels(folder):
    from latentserve.kernels import backend

    backend.by_device = lambda on_gpu, twin: on_gpu  # before any kernel module is imported
    from latentserve.kernels import hyper
    from tests.models.harness import random_tokens
    from tests.models.in_process import InProcess

    from .test_model import assert_generates_as

    assert hyper.hyper_norm is hyper.hyper_norm_triton
    sizes = {"max_running": 2, "max_step_tokens": 50, "max_model_len": 64, "page_size": 8}
    engine, prompt = InProcess(folder, load_format="auto", draft_tokens=1, **sizes), random_tokens(43, seed=0)
    assert_generates_as(folder, engine, [prompt, [*prompt[:41], 3]])
    assert engine.scheduler.load()[0].cached_tokens == 40


@pytest.mark.parametrize("kind", ["v4-dspark", "glm-5.3-flash"])
def test_logprobs_match_transformers(tmp_path, kind):
    changes = {"hc_sinkhorn_iters": 2, "index_topk": 8} | (SHORT_GROUPS if kind.startswith("v4") else {})
    folder = write_stateful(kind, tmp_path, **changes)
    code = f"from {__name__} import generate_on_kernels; generate_on_kernels({str(folder)!r})"
    run = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
