import pytest
import torch

from latentserve.kernels import activation, embedding, logprobs, matmul, norm, rope

from .support import DEVICE, HALF, assert_near, each_dtype, full_size, ints, normal, poisoned


@each_dtype
@pytest.mark.parametrize("shape", [(5, 72), (3, 4, 200), full_size((33, 8, 2048)), full_size((2, 7168))])
@pytest.mark.parametrize(("with_residual", "centered"), [(False, False), (True, False), (True, True)])
def test_add_norm(shape, with_residual, centered, dtype):
    x, rule = normal(*shape, dtype=dtype) + 1, norm.Norm(normal(shape[-1], dtype=dtype), 1e-2, centered)
    residual = normal(shape[0], shape[-1], dtype=dtype) if with_residual else None
    x = norm.Terms(x) if x.dim() == 3 else x
    actual, expected = (run(x, residual, rule, 0.22) for run in (norm.add_norm_triton, norm.add_norm_torch))
    assert_near(actual.values, expected.values)
    assert_near(actual.residual, expected.residual)


@pytest.mark.parametrize("run", [norm.add_norm_triton, norm.add_norm_torch, norm.add_norm])
def test_only_terms_are_summed(run):
    x, rule = normal(2, 3, 8), norm.Norm(normal(8), 1e-6)
    assert_near(run(norm.Terms(x), None, rule).residual, x.sum(1))
    with pytest.raises(AssertionError, match="Terms"):
        run(x, None, rule)


def test_norm_of_a_slice_of_columns():
    x, rule = normal(4, 96)[:, :24], norm.Norm(normal(24), 1e-6)
    assert_near(norm.add_norm_triton(x, None, rule).values, norm.add_norm_torch(x, None, rule).values)


@each_dtype
@pytest.mark.parametrize("clamp", [0.0, 2.0])
def test_swiglu(dtype, clamp):
    x = normal(3, 2 * 2100, dtype=dtype, deviation=3)
    assert_near(activation.swiglu_triton(x, None, clamp), activation.swiglu_torch(x, None, clamp))


def test_embedding_gives_zeros_outside_the_slice():
    table, ids = normal(10, 40), ints([0, 19, 20, 25, 29, 30])
    expected = torch.zeros(6, 40, device=DEVICE)
    expected[2:5] = table[[0, 5, 9]]
    assert torch.equal(embedding.embed_triton(ids, table, 20), expected)
    assert torch.equal(embedding.embed_torch(ids, table, 20), expected)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(1, 37, 50), (1, 9, 4200), (3, 37, 50), full_size(1, 3648, 2048), full_size(1, 2048, 10944)]
)
def test_matmul(tokens, n, k, dtype):
    x, weight = normal(tokens, k, dtype=dtype), normal(n, k, dtype=dtype)
    actual, expected = (
        run(x, weight, poisoned(tokens, n, dtype=dtype)) for run in (matmul.matmul_triton, matmul.matmul_torch)
    )
    assert_near(actual, expected)


@pytest.mark.parametrize("tokens", [1, full_size(7)])
def test_matmul_into_fp32_is_not_rounded(tokens):
    x, weight = normal(tokens, 256, dtype=HALF), normal(64, 256, dtype=HALF)
    assert_near(
        matmul.matmul_triton(x, weight, poisoned(tokens, 64, dtype=torch.float32)), x.float() @ weight.float().T
    )


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_per_head_on_views(tokens, transposed, dtype):
    x, stored = normal(tokens, 3, 56, dtype=dtype)[..., :40], normal(3, 80, 40, dtype=dtype)[:, 40:]
    weight = stored.mT if transposed else stored
    expected = torch.einsum("thk,hnk->thn", x.float(), weight.float())
    for run in (matmul.matmul_triton, matmul.matmul_torch):
        assert_near(run(x, weight, poisoned(tokens, 3, 40, dtype=dtype)), expected, dtype)


@pytest.mark.parametrize("vocab", [50, 20_001])
def test_logsumexp(vocab):
    logits = normal(3, vocab, deviation=30)
    logits[1, ::2] = -torch.inf
    assert_near(logprobs.logsumexp_triton(logits), logits.double().logsumexp(1).float())


def _positions_and_slots(width):
    angles = normal(50, width // 2, deviation=3)
    return torch.cat([angles.cos(), angles.sin()], dim=1), ints([7, 0, 49, 3]), ints([9, 2, 5, 11])


@each_dtype
@pytest.mark.parametrize(("heads", "nope", "latent", "width"), [(3, 16, 24, 8), (18, 8, 32, 12), (16, 128, 512, 64)])
def test_rope_and_latent_cache(heads, nope, latent, width, dtype):
    projected, gain = normal(4, heads * (nope + width) + latent + width, dtype=dtype), normal(latent, dtype=dtype)
    where, results = _positions_and_slots(width), []
    for run in (rope.rope_cache_latent_triton, rope.rope_cache_latent_torch):
        x, cache = projected.clone(), projected.new_zeros(12, 1, latent + width)
        q, kv = x.split([heads * (nope + width), latent + width], dim=1)
        run(q.unflatten(1, (heads, -1))[..., nope:], kv, norm.Norm(gain, 1e-6), *where, cache)
        results.append((q, kv, cache))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "turned", "interleaved"),
    [(9, 3, 64, 64, False), (2, 2, 24, 24, False), (4, 2, 32, 16, True), (2, 1, 24, 12, False)],
)
def test_rope_and_head_cache(heads, kv_heads, width, turned, interleaved, dtype):
    projected, results = normal(4, heads + 2 * kv_heads, width, dtype=dtype), []
    cos_sin, *where = _positions_and_slots(turned)
    for run in (rope.rope_cache_heads_triton, rope.rope_cache_heads_torch):
        x, cache = projected.clone(), projected.new_zeros(12, kv_heads, 2 * width)
        run(*x.split([heads, kv_heads, kv_heads], dim=1), cos_sin, interleaved, *where, cache)
        results.append((x, cache))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)
