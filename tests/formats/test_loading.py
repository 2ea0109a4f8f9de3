"""What loading costs the host: few large reads, and little memory."""

import json
import os
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from latentserve.errors import EngineError
from latentserve.models.layers.linear import Linear, Projection
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.reading import READ_BYTES
from latentserve.models.loading.weights import Copy, Weights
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
    """Bytes: (anonymous, mapped or read from files)."""
    _, total, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return torch.tensor([4096 * (total - mapped), 4096 * mapped + psutil.Process().io_counters().read_chars])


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
    assert kind == "awq-128" or anonymous < READ_BYTES + N * K // 16  # 8-bit values need only the read's buffer


@pytest.mark.full
@pytest.mark.parametrize("kind", TENSORS)
def test_a_thread_never_holds_a_copy_of_a_large_matrix(tmp_path, kind):
    anonymous, _ = growth_while_loading(tmp_path, kind)
    assert anonymous < N * K


def test_column_slices_of_many_tensors_take_one_pass_of_large_reads(tmp_path, monkeypatch):
    stored = {f"{index}.weight": torch.randn(256, 512) for index in range(150)}
    save_file(stored, tmp_path / "model.safetensors")
    copies = [Copy(name, (slice(None), slice(64, 128)), torch.empty(256, 64)) for name in stored]
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, to, at: reads.append((at, at + len(to[0]))) or preadv(fd, to, at))
    Checkpoint(tmp_path).write(copies, 1)
    assert all(torch.equal(copy.target, stored[copy.name][copy.part]) for copy in copies)
    assert len(reads) == 3 and [start for start, _ in reads[1:]] == [stop for _, stop in reads[:-1]]


@pytest.mark.parametrize("read_bytes", [64, 1024, READ_BYTES])
def test_slices_of_a_stack_at_an_odd_offset(tmp_path, monkeypatch, read_bytes):
    """Writers other than safetensors' own need not sort by type."""
    monkeypatch.setattr("latentserve.models.loading.reading.READ_BYTES", read_bytes)
    stack = torch.randn(3, 20, 12)
    header = json.dumps(
        {
            "odd": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
            "stack": {"dtype": "F32", "shape": [3, 20, 12], "data_offsets": [3, 3 + stack.nbytes]},
        }
    ).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"abc" + stack.numpy().data)
    parts = [(), (1,), (2, slice(5, 99), slice(3, 7)), (slice(1, 3), 4)]
    copies = [Copy("stack", part, torch.empty_like(stack[part])) for part in parts]
    turned = Copy("stack", (1, slice(2, 9), slice(3, 7)), torch.empty(4, 7), torch.t)
    odd = Copy("odd", (), torch.empty(3))
    Checkpoint(tmp_path).write([*copies, turned, odd], 2)
    assert all(torch.equal(copy.target, stack[copy.part]) for copy in copies)
    assert torch.equal(turned.target, stack[turned.part].T) and odd.target.tolist() == list(b"abc")


def test_a_file_that_is_cut_after_its_check_is_named(tmp_path):
    save_file({"a": torch.ones(4096)}, path := tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    os.truncate(path, 1000)
    with pytest.raises(EngineError, match=r"model\.safetensors was cut short"):
        checkpoint.write([Copy("a", (), torch.empty(4096))], 1)
