"""The four-bit GEMM in its three uses, against the twin that dequantises first."""

from dataclasses import replace

import pytest
import torch

from latentserve.kernels import experts, four_bit_gemm, quantized_gemm, routing
from latentserve.kernels.backend import runs_gluon
from latentserve.kernels.matrices import Encoding, QuantizedMatrix, tensors_of

from .support import DEVICE, HALF, assert_near, ints, normal, poisoned
from .test_quantized import random_matrix, uniform

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows that no pick has hold garbage

KINDS = ["int4", "awq", "mxfp4", "nvfp4"]


def random_four_bits(kind, stack, rows, columns, group=None):
    group = group or (16 if kind == "nvfp4" else 32)
    words = torch.randint(-(2**31), 2**31, (stack, rows, 4 * -(-columns // 32)), dtype=torch.int32, device=DEVICE)
    scales, size, whole = uniform(stack, rows, -(-columns // group), low=0.2, high=1.8), columns**-0.5 / 4, None
    zeros = torch.randint(16, scales.shape, dtype=torch.uint8, device=DEVICE) if kind == "awq" else None
    if kind in ("int4", "awq"):
        scales = (scales * size).to(HALF).to(HALF if kind == "int4" else torch.float16)
    elif kind == "mxfp4":
        scales = ((scales * size).log2().round() + 127).to(torch.uint8)
    else:
        scales, whole = (scales * 200).to(torch.float8_e4m3fn).view(torch.uint8), uniform(stack, 2) * size / 200
    return QuantizedMatrix(
        encoding=Encoding("int4" if kind == "awq" else kind),
        values=words,
        scales=scales,
        zeros=zeros,
        matrix_scales=whole,
        rows=rows,
        columns=columns,
        row_group=1,
        column_group=group,
        act_quant=None,
    )


@pytest.fixture(autouse=True)
def hopper_tiles(monkeypatch):
    """So that the interpreter meets them too."""
    if DEVICE == "cpu":
        monkeypatch.setattr(four_bit_gemm, "is_hopper", lambda: True)


@pytest.fixture
def grids(monkeypatch):
    """Each launch's (splits of K, blocks of rows for a program)."""
    seen, launch = [], four_bit_gemm.launch

    def noting(kernel, grid, *args, **constants):
        if kernel is four_bit_gemm._four_bit_gemm:
            seen.append((grid[1], args[-1]))
        launch(kernel, grid, *args, **constants)

    monkeypatch.setattr(four_bit_gemm, "launch", noting)
    return seen


def dense(x, matrix, **options):
    runs = quantized_gemm.quantized_matmul_triton, quantized_gemm.quantized_matmul_torch
    return [run(poisoned(len(x), matrix.rows + 16, dtype=x.dtype)[:, 16:], x, matrix, **options) for run in runs]


@pytest.mark.parametrize("kind", KINDS)
def test_every_value_is_decoded_exactly(kind):
    """With one column a token, a result is one weight, rounded once."""
    matrix = random_four_bits(kind, 1, 64, 64)
    actual, expected = dense(torch.eye(64, dtype=HALF, device=DEVICE), replace(matrix, matrix_scales=None))
    assert actual.equal(expected) and expected.unique().numel() > 16


@pytest.mark.parametrize(
    ("kind", "tokens", "columns", "group", "dtype"),
    [
        ("int4", 130, 384, 128, HALF),
        ("int4", 3, 104, 8, torch.float32),  # a shard that ends inside a word's run, and starts inside a group
        ("awq", 3, 320, 16, HALF),
        ("awq", 130, 320, 64, HALF),
        ("awq", 3, 320, 64, torch.float32),
        ("mxfp4", 20, 320, 32, HALF),
        ("nvfp4", 12, 48, 16, HALF),
        ("nvfp4", 3, 80, 16, torch.float32),
    ],
)
def test_dense_gemm(kind, tokens, columns, group, dtype):
    x = poisoned(tokens, columns + 16, dtype=dtype)[:, :columns].copy_(normal(tokens, columns))
    assert_near(*dense(x, random_four_bits(kind, 1, 200, columns, group)))


@pytest.mark.parametrize("kind", ["awq", "nvfp4"])
def test_dense_gemm_with_split_k(grids, kind):
    assert_near(*dense(normal(3, 1664, dtype=HALF), random_four_bits(kind, 1, 72, 1664)))
    assert grids == [(3, 1)]


def run_experts(gate_up, down, tokens, top_k, held, hint=None, **options):
    """Expert 0 is another rank's."""
    x, local = normal(tokens, gate_up.columns, dtype=HALF), routing.LocalExperts(range(1, held + 1))
    logits, rule = normal(tokens, held + 1), routing.RoutingRule(top_k)
    assignment = routing.route_torch(logits, None, rule, local, ints([tokens]), ints([0] * held))
    return [
        run(x, None, gate_up, down, assignment, hint or tokens * top_k / held, **options)[assignment.topk_ids >= 0]
        for run in (experts.run_experts_triton, experts.run_experts_torch)
    ]


@pytest.mark.parametrize(
    ("kind", "tokens", "hidden", "width", "split"),
    [
        ("int4", 2, 1056, 96, True),
        ("mxfp4", 20, 160, 160, False),
        ("nvfp4", 70, 144, 48, False),
        ("awq", 70, 128, 256, False),
    ],
)
def test_experts(grids, kind, tokens, hidden, width, split):
    gate_up, down = random_four_bits(kind, 3, 2 * width, hidden), random_four_bits(kind, 3, hidden, width)
    assert_near(*run_experts(gate_up, down, tokens, 2, 3))
    assert (grids[0][0] > 1) == split


def test_a_program_takes_several_blocks_of_a_shallow_matrix(grids, monkeypatch):
    monkeypatch.setattr(four_bit_gemm, "multiprocessors", lambda: 1)
    gate_up, down = random_four_bits("nvfp4", 4, 64, 816), random_four_bits("nvfp4", 4, 816, 32)
    assert_near(*run_experts(gate_up, down, 6, 2, 4))
    assert grids[1] == (1, 4)  # of 13


@pytest.mark.full
def test_four_bits_before_eight():
    gate_up, down = random_four_bits("mxfp4", 3, 320, 160), random_matrix("int8-channel-plain", 3, 160, 160)
    assert_near(*run_experts(gate_up, down, 20, 2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "tokens"), [("int4", 1), ("int4", 24), ("int4", 600), ("nvfp4", 1), ("awq", 100), ("awq", 600)]
)
def test_experts_of_kimi_at_tp_8(kind, tokens):
    gate_up, down = random_four_bits(kind, 64, 512, 7168), random_four_bits(kind, 64, 7168, 256)
    assert_near(*run_experts(gate_up, down, tokens, 8, 64))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "width"), [("mxfp4", 512), ("mxfp4", 384), ("awq", 512)])
def test_experts_of_v4_whose_down_gemm_is_one_long_step(grids, kind, width):
    gate_up, down = random_four_bits(kind, 64, 2 * width, 4096), random_four_bits(kind, 64, 4096, width)
    assert_near(*run_experts(gate_up, down, 48, 6, 64))
    assert grids[-1][1] > 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "group", "hidden", "width"),
    [
        ("int4", 32, 7168, 256),
        ("int4", 128, 1280, 768),
        ("mxfp4", 32, 512, 512),
        ("nvfp4", 16, 2048, 256),
        ("awq", 128, 2048, 256),
        ("awq", 32, 512, 512),
    ],
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_skinny_experts(grids, kind, group, hidden, width, tokens):
    gate_up, down = (random_four_bits(kind, 4, *shape, group) for shape in ((2 * width, hidden), (hidden, width)))
    assert_near(*run_experts(gate_up, down, tokens, 3, 4, hint=0.01))
    assert not grids or not runs_gluon()


@pytest.mark.gpu
def test_a_token_s_result_does_not_depend_on_the_batch():
    matrix, x = random_four_bits("int4", 1, 256, 2048), normal(200, 2048, dtype=HALF)
    alone, together = (dense(x[:count], matrix, batch_invariant=True)[0] for count in (1, 200))
    assert alone.equal(together[:1])


@pytest.mark.parametrize("kind", ["awq", "nvfp4"])
def test_copying_a_stack_s_tensors_copies_an_expert(kind):
    matrix = random_four_bits(kind, 2, 64, 64)
    for tensor in tensors_of(matrix):
        tensor[1] = tensor[0]
    assert matrix.dequantize(0).equal(matrix.dequantize(1))
