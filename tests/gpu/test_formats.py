"""Quantised weights and the FP8 cache in real engines on the GPU."""

import pytest
import torch

from latentserve import Engine, SamplingParams
from latentserve.kernels import quantized_gemm
from latentserve.parallel.layout import Layout
from tests.formats.harness import assert_matches, assert_spells_numbers, sample, write_demo, write_wide
from tests.formats.test_layers import check_attention_matrices, check_mlps
from tests.formats.writers import SPELLINGS
from tests.injection import injected
from tests.models.harness import random_tokens

from . import probes

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def start(written, logs, **options):
    with injected(probes.watch_serving, folder=logs):
        return Engine(written.folder, device="cuda", share_gpu=True, kv_tokens=4096, **written.options, **options)


def assert_only_replays(logs, world):
    for rank in range(world):
        assert set(probes.events(logs, rank)) == {"replay"}


@pytest.mark.parametrize(
    ("kind", "kv_dtype"),
    [
        ("fp8-block-ue8m0", "auto"),
        ("fp8-at-load", "fp8"),
        ("int8-block", "auto"),
        ("fp8-tensor-static", "auto"),
        ("int8-channel", "auto"),
        ("ct-fp8-block-weights", "fp8"),
        ("awq-64", "auto"),
    ],
)
def test_demo_model_is_right(kind, kv_dtype, tmp_path):
    written = write_demo(tmp_path / "model", kind)
    with start(written, tmp_path, dtype="bfloat16", kv_dtype=kv_dtype, max_running=16, max_step_tokens=128) as engine:
        assert_spells_numbers(engine, 300)
    assert_only_replays(tmp_path, 1)


@pytest.mark.parametrize(
    ("kind", "tp", "dp", "ep"), [("fp8-block", 2, 1, 1), ("int8-channel", 1, 2, 2), ("awq-64", 1, 1, 1)]
)
def test_fp32_logprobs_match_the_reference(kind, tp, dp, ep, tmp_path):
    """Steps stay within tiles of 16 tokens: in larger ones, Hopper adds FP8 products with fewer bits than fp32's."""
    written = write_wide(tmp_path, kind)
    with start(written, tmp_path, tp=tp, dp=dp, ep=ep, dtype="float32", max_running=8, max_step_tokens=16) as engine:
        samples = sample(engine)
    assert_matches(samples, written, tp, dp, ep)
    assert_only_replays(tmp_path, tp * dp)


@pytest.mark.parametrize("kind", SPELLINGS)
def test_every_format_s_layers_match_the_reference(kind, tmp_path, monkeypatch):
    """All ranks' slices in one process, and in tiles of 16 tokens as above."""
    choose_tile, written = quantized_gemm.choose_tile, write_wide(tmp_path, kind)
    monkeypatch.setattr(
        quantized_gemm, "choose_tile", lambda tokens, *rest, **more: choose_tile(min(tokens, 16), *rest, **more)
    )
    for tp in (1, 2):
        check_attention_matrices(written, tp, GPU)
    for layout in (Layout(), Layout(2), Layout(2, ep=2)):
        check_mlps(written, layout, device=GPU)


def test_no_step_size_compiles_a_kernel(tmp_path):
    """The experts' kernel depends on a step's tokens. Without graphs, no step is padded to a rehearsed size."""
    written = write_wide(tmp_path, "fp8-block", hidden_size=512, n_routed_experts=32)
    with start(written, tmp_path, dtype="bfloat16", no_cuda_graphs=True, max_running=4, max_step_tokens=256) as engine:
        for size in range(1, 257):
            assert engine.generate(random_tokens(size, size), SamplingParams(max_tokens=2, ignore_eos=True)).token_ids
    assert not (tmp_path / "rank0.log").exists(), probes.events(tmp_path, 0)
