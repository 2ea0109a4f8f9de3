"""The batch-invariant kernels: right, and on a GPU bitwise the same for a token whatever stands beside it."""

import pytest
import torch

from latentserve.kernels import experts, logprobs, matmul, quantized_gemm, routing
from latentserve.kernels import paged_attention as paged
from latentserve.kernels.cache import EntryShape

from .support import DEVICE, HALF, assert_near, full_size, ints, normal, poisoned
from .test_attention import scattered_cache
from .test_quantized import random_matrix


def assert_same_in_every_batch(run, x, sizes):
    """`run` on the last tokens of x gives what it gives on all. The interpreter's own products are not invariant."""
    whole = run(x)
    for size in sizes if DEVICE == "cuda" else ():
        assert torch.equal(run(x[-size:].clone()), whole[-size:]), f"a batch of {size} differs"
    return whole


@pytest.mark.parametrize(
    ("tokens", "heads", "n", "k"),
    [(35, 0, 70, 40), (3, 2, 24, 72), full_size(700, 0, 3648, 2048), full_size(700, 16, 512, 128)],
)
def test_matmul(tokens, heads, n, k):
    per_head = (heads,) if heads else ()
    x = normal(tokens, *per_head, k, dtype=HALF)
    weight = normal(heads, k, n, dtype=HALF).mT if heads else normal(n, k, dtype=HALF)

    def run(rows):
        return matmul.matmul_triton(
            rows, weight, poisoned(len(rows), *per_head, n, dtype=torch.float32), batch_invariant=True
        )

    expected = torch.einsum("thk,hnk->thn" if heads else "tk,nk->tn", x.double(), weight.double())
    assert_near(assert_same_in_every_batch(run, x, [1, 16, 100]), expected, torch.float32)


def test_equal_logits_are_ranked_by_token_id():
    logits = normal(3, 500).round()
    values, ids = logprobs.top_tokens(logits, 20, batch_invariant=True)
    assert ids.tolist() == [sorted(range(500), key=lambda token: -row[token])[:20] for row in logits.tolist()]
    assert torch.equal(values, logits.gather(1, ids))


@pytest.mark.gpu
def test_quantized_matmul():
    matrix = random_matrix("fp8-block-group", 1, 2048, 1024)

    def run(rows):
        return quantized_gemm.quantized_matmul_triton(
            poisoned(len(rows), 2048, dtype=HALF), rows, matrix, batch_invariant=True
        )

    assert_same_in_every_batch(run, normal(400, 1024, dtype=HALF), [1, 40])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "fp8-block-group"])
def test_experts(kind):
    gate_up, down = (
        random_matrix(kind, 8, *shape) if kind else normal(8, *shape, dtype=HALF, deviation=0.04)
        for shape in ((768, 512), (512, 384))
    )

    def run(x):
        counts, local = ints([0] * 8), routing.LocalExperts(range(8))
        logits = x[:, :8].float().contiguous()
        assignment = routing.route_triton(logits, None, routing.RoutingRule(2), local, ints([len(x)]), counts)
        return experts.run_experts_triton(x, None, gate_up, down, assignment, len(x) / 4, batch_invariant=True)

    assert_same_in_every_batch(run, normal(1000, 512, dtype=HALF), [1, 100, 200, 400])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope", "page_size", "longest"),
    [
        pytest.param(43, 1, 24, 8, 64, 1030, marks=pytest.mark.full),
        (6, 2, 16, 0, 16, 520),
        full_size(16, 1, 512, 64, 64, 9000),
        full_size(128, 1, 512, 64, 16, 3100),
        full_size(80, 1, 512, 64, 128, 3100),
        full_size(20, 1, 512, 64, 64, 3100),
    ],
)
def test_attention(heads, kv_heads, width, rope, page_size, longest):
    """Decode rows, padding, and chunks: one over the edge of a stripe, and one that starts a prompt."""
    lengths, counts = [longest, 0, 30, 514, 4], [1, 2, 1, 5, 4]
    table, cache = scattered_cache(lengths, page_size, EntryShape(kv_heads, width, rope or width), HALF, False)
    rows = ints(range(len(lengths))).repeat_interleave(ints(counts))
    seq_lens = ints(
        [max(0, end - back) for end, count in zip(lengths, counts, strict=True) for back in range(count)[::-1]]
    )
    q = normal(len(rows), heads, width + rope, dtype=HALF)

    def run(tokens, attend=paged.paged_attention_triton):
        plan = paged.plan_fixed_splits(
            rows[tokens], seq_lens[tokens], table, page_size, heads // kv_heads, len(lengths)
        )
        main, tail = q[tokens].split([width, rope], dim=2)
        return attend(main, tail if rope else None, cache, plan, 2 / width**0.5, poisoned(*main.shape, dtype=HALF))

    every = torch.arange(len(rows), device=DEVICE)
    whole = run(every)
    assert_near(whole, run(every, paged.paged_attention_torch))
    for token in every[:, None] if DEVICE == "cuda" else ():
        assert torch.equal(run(token), whole[token])
