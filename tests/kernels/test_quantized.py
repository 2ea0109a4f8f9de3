"""Activation quantisation, the quantised GEMM in its three uses, and the FP8 cache."""

import itertools
from dataclasses import replace

import pytest
import torch

from latentserve.kernels import activation, experts, norm, quantized_gemm, rope, routing
from latentserve.kernels.act_quant import (
    ActQuant,
    block_scales,
    dequantize_activations,
    quantize_activations_torch,
    quantize_activations_triton,
    quantize_blocks,
)
from latentserve.kernels.cache import EntryShape, plain_entries
from latentserve.kernels.matrices import Encoding, QuantizedMatrix, tensors_of

from .support import DEVICE, HALF, assert_near, full_size, ints, normal, poisoned

FP8, INT8 = torch.float8_e4m3fn, torch.int8


def uniform(*shape, low=0.5, high=1.5):
    return torch.rand(shape, device=DEVICE) * (high - low) + low


def assert_same_quantization(actual, expected, act_quant):
    """A last-bit difference before quantising may move a few values to their neighbours, and no more."""
    torch.testing.assert_close(actual.scales, expected.scales, rtol=1e-5, atol=0)
    assert (actual.values.float() != expected.values.float()).float().mean() < 2e-3
    assert_near(dequantize_activations(actual, act_quant), dequantize_activations(expected, act_quant), torch.bfloat16)


ACT_QUANTS = {
    "fp8-group": lambda: ActQuant(FP8, 128),
    "fp8-ue8m0": lambda: ActQuant(FP8, 32, power_of_two=True),
    "fp8-static": lambda: ActQuant(FP8, static=uniform(1) / 300),  # clips
    "int8-token": lambda: ActQuant(INT8),
    "int8-group": lambda: ActQuant(INT8, 128),
}


@pytest.mark.parametrize("name", ACT_QUANTS)
@pytest.mark.parametrize("width", [40, 2240])
def test_quantization_alone_and_fused(name, width):
    act_quant, x, rule = ACT_QUANTS[name](), normal(9, 2 * width), norm.Norm(normal(width), 1e-6)
    x[3] = 0
    for on_gpu, twin in (
        (quantize_activations_triton(x[:, :width], act_quant), quantize_activations_torch(x[:, :width], act_quant)),
        (activation.swiglu_triton(x, act_quant), activation.swiglu_torch(x, act_quant)),
        (
            run(x[:, :width], None, rule, 1.0, act_quant).quantized
            for run in (norm.add_norm_triton, norm.add_norm_torch)
        ),
    ):
        assert_same_quantization(on_gpu, twin, act_quant)


def test_int8_ties_go_to_even():
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, 127.0]], device=DEVICE)
    assert quantize_activations_triton(x, ActQuant(INT8)).values.tolist() == [[0, 2, 2, 0, -2, -2, 126, 127]]


def test_a_norm_hands_its_quantized_output_to_an_equal_act_quant_alone():
    x, rule, static = normal(2, 256), norm.Norm(normal(256), 1e-6), uniform(1)
    for run in (norm.add_norm_triton, norm.add_norm_torch):
        normed = run(x, None, rule, act_quant=ActQuant(FP8, 128))
        assert normed.quantized_for(ActQuant(FP8, 128)) is normed.quantized is not None
        for other in (None, ActQuant(INT8, 128), ActQuant(FP8), ActQuant(FP8, 128, power_of_two=True)):
            assert normed.quantized_for(other) is None
    assert len({ActQuant(FP8, static=scale) for scale in (static, static, static.clone(), None)}) == 3


def test_weight_blocks_are_quantized_as_on_the_host():
    matrix = normal(40, 70, dtype=torch.bfloat16)
    values, scales = quantize_blocks(matrix, (16, 32))
    assert values.shape == (48, 96) and torch.equal(scales, block_scales(matrix, (16, 32)))
    assert not values[40:].float().any() and not values[:, 70:].float().any()
    for down, across in itertools.product(range(3), range(3)):
        block = matrix[16 * down :, 32 * across :][:16, :32].float().cpu()
        scale = block.abs().max() / 448
        actual = values[16 * down :, 32 * across :][: block.shape[0], : block.shape[1]].float().cpu()
        assert scales[down, across].item() == scale.item() and torch.equal(actual, (block / scale).to(FP8).float())


def random_matrix(kind, stack, rows, columns):
    dtype, scaled_by, *inputs = kind.split("-")
    size = columns**-0.5
    dtype = FP8 if dtype == "fp8" else INT8
    row_group, column_group = {"block": (128, 128), "fine": (1, 32), "channel": (1, columns)}[scaled_by]
    row_group = 1 if stack > 1 and rows % 256 else row_group  # gate and up must each start a block
    values = torch.empty(stack, rows, columns, dtype=dtype, device=DEVICE)
    for matrix in values:
        matrix.copy_(normal(rows, columns, deviation=30).clamp(-127, 127))
    scales = uniform(stack, -(-rows // row_group), -(-columns // column_group)) * size / 30
    act_quant = {
        "group": ActQuant(dtype, column_group),
        "ue8m0": ActQuant(dtype, column_group, power_of_two=True),
        "token": ActQuant(dtype),
        "static": ActQuant(dtype, static=uniform(stack) / 30),
        "plain": None,
    }[inputs[0]]
    return QuantizedMatrix(
        encoding=Encoding.FP8 if dtype == FP8 else Encoding.INT8,
        values=values,
        scales=scales,
        rows=rows,
        columns=columns,
        row_group=row_group,
        column_group=column_group,
        act_quant=act_quant,
    )


def random_experts(kind, count, hidden, width):
    """(gate_up, down); in 16 bits without a `kind`."""
    return tuple(
        random_matrix(kind, count, rows, k) if kind else normal(count, rows, k, dtype=HALF, deviation=k**-0.5)
        for rows, k in ((2 * width, hidden), (hidden, width))
    )


KINDS = [
    *("fp8-block-group", "fp8-fine-group", "fp8-channel-token", "fp8-channel-static", "fp8-block-plain"),
    *("int8-block-group", "int8-channel-token", "int8-channel-static", "int8-channel-plain"),
]


@pytest.mark.parametrize(("kind", "count"), [("fp8-block-group", 2), ("int8-channel-static", 3)])
def test_copying_a_stack_s_tensors_copies_an_expert(kind, count):
    matrix, x = random_matrix(kind, 2, 256, 128), normal(3, 128)
    assert len(tensors_of(matrix)) == count
    for tensor in tensors_of(matrix):
        tensor[1] = tensor[0]
    assert torch.equal(*(quantized_gemm.gemm_torch(x, matrix, expert) for expert in (0, 1)))


@pytest.fixture(autouse=True)
def hopper_tiles(monkeypatch):
    """So that the interpreter meets them too."""
    if DEVICE == "cpu":
        monkeypatch.setattr(quantized_gemm, "is_hopper", lambda: True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "dtype"), [(3, HALF), (130, HALF), (3, torch.float32)])
def test_dense_gemm(kind, tokens, dtype):
    matrix, x = random_matrix(kind, 1, 200, 320), normal(tokens, 336, dtype=dtype)[:, :320]
    actual, expected = (
        run(poisoned(tokens, 216, dtype=dtype)[:, 16:], x, matrix)
        for run in (quantized_gemm.quantized_matmul_triton, quantized_gemm.quantized_matmul_torch)
    )
    # Hopper's FP8 tensor cores add with about 14 bits, whatever the output's type.
    assert_near(actual, expected, torch.float16 if dtype == torch.float32 and "fp8" in kind else dtype)


@pytest.mark.parametrize(("kind", "tokens"), [("fp8-block-group", 3), ("int8-channel-token", 20)])
def test_dense_gemm_with_split_k(kind, tokens):
    matrix, x = random_matrix(kind, 1, 72, 1664), normal(tokens, 1664, dtype=HALF)
    tile = quantized_gemm.choose_tile(tokens, matrix, gemms=1, fp32=False, batch_invariant=False)
    assert quantized_gemm._choose_split_k(tokens, matrix, tile) == 3
    runs = quantized_gemm.quantized_matmul_triton, quantized_gemm.quantized_matmul_torch
    assert_near(*(run(poisoned(tokens, 88, dtype=HALF)[:, 16:], x, matrix) for run in runs))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 100, 200, 1028])
@pytest.mark.parametrize(("rows", "columns"), [(2112, 7168), (24576, 1536)])
def test_dense_gemm_at_v3_width(tokens, rows, columns):
    matrix, x = random_matrix("fp8-block-group", 1, rows, columns), normal(tokens, columns, dtype=HALF)
    runs = quantized_gemm.quantized_matmul_triton, quantized_gemm.quantized_matmul_torch
    assert_near(*(run(poisoned(tokens, rows, dtype=HALF), x, matrix) for run in runs))


@pytest.mark.parametrize(
    ("first", "second", "tokens", "hidden", "width", "tokens_per_expert"),
    [
        *((kind, kind, 20, 192, 160, 4) for kind in KINDS),
        ("int8-channel-static", "int8-channel-static", 70, 128, 256, 100),
        ("fp8-block-group", "fp8-block-group", 70, 256, 128, 100),
        # The shared expert has four tiles and a half.
        pytest.param("fp8-block-group", "fp8-block-group", 560, 256, 128, 100, marks=pytest.mark.full),
        ("fp8-block-group", None, 20, 128, 128, 40),
        (None, "int8-channel-static", 20, 128, 128, 4),
        *(full_size("fp8-block-group", "fp8-block-group", n, 7168, 2048, n / 2) for n in (1, 24, 100, 600)),
        full_size("fp8-block-ue8m0", "fp8-block-ue8m0", 300, 512, 256, 100),
    ],
)
def test_experts(first, second, tokens, hidden, width, tokens_per_expert):
    def stack(kind, rows, columns):
        return random_matrix(kind, 4, rows, columns) if kind else normal(4, rows, columns, dtype=HALF, deviation=0.1)

    gate_up, down, x = stack(first, 2 * width, hidden), stack(second, hidden, width), normal(tokens, hidden, dtype=HALF)
    local, counts = routing.LocalExperts(range(1, 4), shared=1), ints([0] * 4)
    assignment = routing.route_torch(normal(tokens, 5), None, routing.RoutingRule(2), local, ints([tokens]), counts)
    used = assignment.topk_ids >= 0
    actual, expected = (
        run(x, None, gate_up, down, assignment, tokens_per_expert)[used].float()
        for run in (experts.run_experts_triton, experts.run_experts_torch)
    )
    if not second or down.act_quant is None:
        assert_near(actual, expected, HALF)
        return
    # The two quantise the inner activations from slightly different values, so some land on neighbours.
    # That must stay well under what the quantisation does as a whole.
    unquantized = experts.run_experts_torch(
        x, None, gate_up, replace(down, act_quant=None), assignment, tokens_per_expert
    )[used]
    assert (actual - expected).norm() < 0.6 * (unquantized - expected).norm()
    assert ((actual - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("mla", [True, False])
def test_fp8_cache_writes(mla):
    shape = EntryShape(1, 40, 12) if mla else EntryShape(2, 12, 12)
    sizes = torch.tensor([1e-3, 1, 3000, 0], device=DEVICE)[:, None]
    projected, gain, cos_sin = normal(4, 84) * sizes, normal(40) * 500, normal(9, 12)
    where, results = (ints([7, 0, 8, 3]), ints([3, 2, 0, 1])), []
    for write_latent, write_heads, fp8 in (
        (rope.rope_cache_latent_triton, rope.rope_cache_heads_triton, True),
        (rope.rope_cache_latent_torch, rope.rope_cache_heads_torch, True),
        (rope.rope_cache_latent_torch, rope.rope_cache_heads_torch, False),
    ):
        x, cache = projected.clone(), shape.allocate(4, torch.float32, projected.device, fp8)
        if mla:
            write_latent(x[:, None, :12], x[:, 32:], norm.Norm(gain, 1e-6), cos_sin, *where, cache)
        else:
            write_heads(*x[:, :72].unflatten(1, (6, 12)).chunk(3, dim=1), cos_sin, False, *where, cache)
        results.append(plain_entries(cache, shape, torch.float32).split([shape.main, shape.tail], dim=2))
    for actual, twin, exact in zip(*results, strict=True):
        assert_near(actual, twin)
        assert ((actual - exact).abs() <= exact.abs() / 16 + exact.abs().amax(2, keepdim=True) / 448 / 512).all()
