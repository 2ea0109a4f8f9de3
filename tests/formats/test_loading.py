"""What loading costs the host: the pages of a rank's own slices, and little memory besides."""

import json
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from latentserve.models.layers.linear import Linear, Projection
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.layout import Layout

from .writers import FP8, SPELLINGS

CPU, N, K = torch.device("cpu"), 32768, 8192
TENSORS = {
    "fp8-at-load": {"weight": ((N, K), torch.bfloat16)},
    "fp8-block": {"weight": ((N, K), FP8), "weight_scale_inv": ((N // 128, K // 128), torch.float32)},
    "awq-128": {
        "qweight": ((K, N // 8), torch.int32),
        "qzeros": ((K // 128, N // 8), torch.int32),
        "scales": ((K // 128, N), torch.float16),
    },
}


def resident():
    """Bytes: (anonymous, mapped from files)."""
    _, total, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return 4096 * torch.tensor([total - mapped, mapped])


def growth_while_loading(folder, kind, rows=slice(None), columns=slice(None)):
    """(anonymous memory at its peak, beyond the layer's own; file pages read, as a share of the file)"""
    path = folder / "model.safetensors"
    save_file({f"a.{name}": torch.ones(shape, dtype=dtype) for name, (shape, dtype) in TENSORS[kind].items()}, path)
    (folder / "config.json").write_text(json.dumps({"quantization_config": SPELLINGS[kind].config}))
    checkpoint = Checkpoint(folder)
    quantization = read_quantization(folder, checkpoint.headers, SPELLINGS[kind].at_load, CPU)
    weights = Weights(Layout(), CPU, torch.bfloat16, quantization)
    _layer = Linear(weights, K, Projection("a", N, rows), columns=columns)
    for copy in weights.copies:
        copy.target.zero_()
    before = peak = resident()
    progress = []
    loading = threading.Thread(target=checkpoint.load, args=(weights, 1, progress.append))
    loading.start()
    while loading.is_alive():
        loading.join(0.002)
        peak = peak.maximum(resident())
    assert progress[-1] == 1
    anonymous, mapped = (peak - before).tolist()
    print(f"{anonymous >> 20} MiB anonymous, {mapped >> 20} MiB of files")
    share = mapped / path.stat().st_size
    path.unlink()
    return anonymous, share


@pytest.mark.parametrize("kind", ["fp8-block", pytest.param("awq-128", marks=pytest.mark.full)])
def test_a_rank_reads_only_its_slice(tmp_path, kind):
    quarter = {"columns": slice(K // 4, K // 2)} if kind == "awq-128" else {"rows": slice(N // 4, N // 2)}
    anonymous, share = growth_while_loading(tmp_path, kind, **quarter)
    assert 0.2 < share < 0.4
    assert kind == "awq-128" or anonymous < N * K // 16  # 8-bit values go straight from the file's pages


@pytest.mark.full
@pytest.mark.parametrize("kind", TENSORS)
def test_a_thread_never_holds_a_copy_of_a_large_matrix(tmp_path, kind):
    anonymous, _ = growth_while_loading(tmp_path, kind)
    assert anonymous < N * K
