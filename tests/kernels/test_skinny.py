"""The kernels for steps of few tokens, against their twins."""

import pytest
import torch

from latentserve.kernels import absorb, experts, matmul, norm, quantized_gemm, rope, routing, split_k
from latentserve.kernels.act_quant import ActQuant, quantize_activations_torch
from latentserve.kernels.backend import is_skinny

from .support import DEVICE, HALF, assert_near, full_size, ints, normal, poisoned
from .test_quantized import FP8, assert_same_quantization, random_experts, random_matrix

FP8_GROUPS = ActQuant(FP8, 128)


@pytest.fixture(autouse=True)
def fused_absorption(monkeypatch):
    """So that the interpreter meets it too."""
    if DEVICE == "cpu":
        monkeypatch.setattr(absorb, "is_hopper", lambda: True)


@pytest.mark.parametrize("splits", [1, 3, 11])
def test_sums_of_splits(splits):
    partials = normal(3, splits, 2 * 384)
    plain, gated = poisoned(3, 776, dtype=HALF)[:, 8:], poisoned(3, 384, dtype=HALF)
    quantized = FP8_GROUPS.allocate(partials, 3, 384)
    split_k.sum_splits(partials, plain)
    split_k.sum_splits(partials, gated, gated=True)
    split_k.sum_splits(partials, quantized, gated=True, act_quant=FP8_GROUPS, dtype=HALF)
    gate, up = partials.sum(1).chunk(2, dim=1)
    assert_near(plain, partials.sum(1), HALF)
    assert_near(gated, torch.nn.functional.silu(gate) * up, HALF)
    assert_same_quantization(quantized, quantize_activations_torch(gated, FP8_GROUPS), FP8_GROUPS)


@pytest.mark.parametrize(("width", "rest"), [(24, 70), (256, 8), full_size(1536, 576)])
@pytest.mark.parametrize("run", [norm.add_norm_triton, norm.add_norm_torch])
def test_a_norm_sums_the_splits_of_a_wider_projection(run, width, rest):
    partials, rule = normal(3, 4, width + rest), norm.Norm(normal(width), 1e-6)
    normed = run(norm.Terms(partials, HALF), None, rule, act_quant=FP8_GROUPS)
    assert normed.values.dtype == normed.residual.dtype == HALF
    assert_near(normed.residual, partials.sum(1), HALF)
    assert_near(normed.values, norm.norm_torch(partials.sum(1)[:, :width], rule), HALF)
    assert_same_quantization(normed.quantized, quantize_activations_torch(normed.values, FP8_GROUPS), FP8_GROUPS)


@pytest.mark.parametrize(
    ("paged", "heads", "nope", "latent"),
    [(1, 3, 24, 72), (18, 2, 16, 24), (19, 9, 16, 24), full_size(19, 16, 128, 512), full_size(1, 20, 192, 512)],
)
def test_queries_are_absorbed_beside_rope(paged, heads, nope, latent):
    weight, gain = normal(heads, nope + 8, latent, dtype=HALF)[:, :nope].mT, normal(latent)
    where = normal(19, 16), ints(range(19)), ints(range(19))
    projected = normal(19, heads * (nope + 16) + latent + 16, dtype=HALF)
    results = []
    for run in (rope.rope_cache_latent_triton, rope.rope_cache_latent_torch):
        q, kv = projected.clone().split([heads * (nope + 16), latent + 16], dim=1)
        q, cache = q.unflatten(1, (heads, -1)), poisoned(19, 1, latent + 16, dtype=HALF)
        gemm = absorb.HeadGemm(q[:paged, :, :nope], weight, poisoned(paged, heads, latent, dtype=HALF))
        run(q[..., nope:], kv, norm.Norm(gain, 1e-6), *where, cache, gemm)
        results.append((q, kv, cache, gemm.out))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("act_quant", [None, FP8_GROUPS, ActQuant(FP8)], ids=["plain", "groups", "token"])
@pytest.mark.parametrize(
    ("tokens", "heads", "value", "latent"), [(1, 3, 40, 24), full_size(1, 5, 256, 256), full_size(33, 16, 128, 512)]
)
def test_values_are_absorbed_and_quantized_where_a_program_has_whole_groups(tokens, heads, value, latent, act_quant):
    mixed, weight = normal(tokens, heads, latent, dtype=HALF), normal(heads, 8 + value, latent, dtype=HALF)[:, 8:]
    out = poisoned(tokens, heads, value, dtype=HALF)
    quantized = absorb.absorb_values_triton(mixed, weight, out, act_quant)
    assert_near(out, torch.einsum("thk,hnk->thn", mixed.float(), weight.float()), HALF)
    assert (quantized is not None) == (act_quant is FP8_GROUPS and value % 128 == 0)
    if quantized:
        assert_same_quantization(quantized, quantize_activations_torch(out.flatten(1), act_quant), act_quant)


@pytest.mark.parametrize("act_quant", [None, FP8_GROUPS, ActQuant(FP8)], ids=["plain", "groups", "token"])
@pytest.mark.parametrize(
    ("tokens", "groups", "rows", "columns"),
    [(2, 3, 40, 64), full_size(3, 4, 64, 512), full_size(1, 2, 1024, 4096), full_size(48, 2, 1024, 4096)],
)
def test_a_grouped_gemm_quantizes_as_it_sums_its_splits(tokens, groups, rows, columns, act_quant):
    x, weight = normal(tokens, groups, columns, dtype=HALF), normal(groups, rows, columns, dtype=HALF)
    plain = matmul.grouped_matmul(x, weight, None)
    assert_near(plain, torch.einsum("tgk,gnk->tgn", x.float(), weight.float()).flatten(1), HALF)
    result = matmul.grouped_matmul(x, weight, act_quant)
    if act_quant is FP8_GROUPS and columns == 4096 and is_skinny(tokens):
        assert_same_quantization(result, quantize_activations_torch(plain, act_quant), act_quant)
    else:
        assert torch.equal(result, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 13, 64, 65, 128, 201, 300])
@pytest.mark.parametrize(("rows", "columns"), [(2112, 7168), (7168, 2048), (200, 128), (3072, 1408), (12288, 1408)])
def test_dense_gemms(tokens, rows, columns):
    matrix, x = random_matrix("fp8-block-group", 1, rows, columns), normal(tokens, columns + 8, dtype=HALF)[:, 8:]
    expected = quantized_gemm.gemm_torch(x, matrix)
    out = poisoned(tokens, rows + 8, dtype=HALF)
    assert_near(quantized_gemm.quantized_matmul_triton(out[:, :rows], x, matrix), expected, HALF)
    assert out[:, rows:].isnan().all()
    left = quantized_gemm.quantized_matmul_triton(poisoned(tokens, rows, dtype=HALF), x, matrix, leave_terms=True)
    assert_near(left.values.sum(1) if isinstance(left, norm.Terms) else left, expected, HALF)

    weight = normal(rows // 2, columns, dtype=HALF)
    exact = matmul.matmul_triton(x, weight, poisoned(tokens, rows // 2, dtype=torch.float32))
    assert_near(exact, x.double() @ weight.double().T, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5, 30])
@pytest.mark.parametrize(
    ("kind", "hidden", "width"),
    [("fp8-block-group", 7168, 256), ("fp8-block-ue8m0", 2176, 2048), (None, 2048, 1408), (None, 192, 64)],
)
def test_experts_pick_by_pick(kind, hidden, width, tokens):
    gate_up, down = random_experts(kind, 6, hidden, width)
    x, local = normal(tokens, hidden, dtype=HALF), routing.LocalExperts(range(1, 6), shared=1)
    live = ints([max(1, tokens - 1)])
    assignment = routing.route_torch(normal(tokens, 8), None, routing.RoutingRule(4), local, live, ints([0] * 6))
    used = assignment.topk_ids >= 0
    actual, expected = (
        run(x, None, gate_up, down, assignment, 0.01)[used].float()
        for run in (experts.run_experts_triton, experts.run_experts_torch)
    )
    if kind:  # some inner activations land on their neighbours; see `test_quantized.test_experts`
        assert ((actual - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()
    else:
        assert_near(actual, expected, HALF)
