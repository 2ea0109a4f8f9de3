"""Checkpoints that the formats' own libraries write, against the weights that those libraries read back.

Each library runs in a process of its own, because importing it patches torch and transformers.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from latentserve.parallel.layout import Layout

from .four_bits import EXPERTS, as_deepseek, write_four_bits
from .harness import write_wide
from .test_four_bits import serve
from .test_layers import CPU, check_attention_matrices, check_mlps

pytestmark = pytest.mark.full


def written_by(library, scheme, folder):
    """Every linear layer but the head and the shared experts is quantised."""
    plain = write_wide(folder, "awq-64", skip=["."], intermediate_size=640)
    command = [sys.executable, "-m", "tests.formats.libraries", library, scheme, plain.folder, folder / scheme]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    restored = load_file(folder / f"{scheme}.dequantised")
    assert len(restored) == 2 * 5 + 3 + 5 * 3 and not any(x.equal(plain.weights[name]) for name, x in restored.items())
    return plain._replace(folder=folder / scheme, weights=plain.weights | restored)


def check_layers(written, device=CPU):
    check_attention_matrices(written, 3, device)
    for layout in (Layout(2), Layout(2, ep=2)):
        check_mlps(written, layout, fused=0, device=device)


@pytest.mark.parametrize("scheme", ["W4A16", "MXFP4", "NVFP4", "NVFP4A16"])
def test_compressed_tensors(tmp_path, scheme):
    written = written_by("compressed-tensors", scheme, tmp_path)
    serve(written, tp=2)
    check_layers(written)


def test_modelopt(tmp_path):
    written = written_by("modelopt", "NVFP4", tmp_path)
    serve(written, dp=2, ep=2)
    config = json.loads((written.folder / "config.json").read_text())
    del config["quantization_config"]  # as in NVIDIA's DeepSeek-V3.1, which leaves it to hf_quant_config.json
    (written.folder / "config.json").write_text(json.dumps(config))
    check_layers(written)


def test_deepseek_s_fp4_is_read_as_transformers_reads_it(tmp_path):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def encode(weight):
        rows, columns = weight.shape
        packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(118, 122, (rows, columns // 32), dtype=torch.uint8)
        tensors, _ = as_deepseek({"weight_packed": packed, "weight_scale": scales}, None)
        return tensors, Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["scale"], torch.float32)

    torch.manual_seed(0)
    check_mlps(write_four_bits(tmp_path, "deepseek-fp4", EXPERTS, encode=encode), Layout(2), fused=0)
