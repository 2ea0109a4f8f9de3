import itertools

import pytest
import torch

from latentserve.kernels import paged_attention as paged
from latentserve.kernels import prefill_attention as prefill
from latentserve.kernels.cache import EntryShape, write_entries_torch
from latentserve.kernels.prefill_attention import Keys, Segment, tile_segments

from .support import DEVICE, HALF, assert_near, each_dtype, full_size, ints, normal, poisoned

either_cache = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])


def scattered_cache(lengths, page_size, shape, dtype, fp8):
    """Shuffled pages, with NaN in every slot that no row owns."""
    width = -(-max(lengths) // page_size)
    table = (torch.randperm(len(lengths) * width, device=DEVICE).int() + 1).view(len(lengths), width)
    cache = shape.allocate((table.numel() + 1) * page_size, dtype, table.device, fp8).fill_(255 if fp8 else torch.nan)
    for row, length in enumerate(lengths):
        position = torch.arange(length, device=DEVICE)
        parts = (normal(length, shape.kv_heads, size, dtype=dtype) for size in shape[1:])
        if length:
            write_entries_torch(cache, table[row, position // page_size] * page_size + position % page_size, *parts)
    return table, cache


def check_paged(lengths, heads, kv_heads, width, rope, page_size, queries, budget, dtype, fp8=False):
    table, cache = scattered_cache(lengths, page_size, EntryShape(kv_heads, width, rope or width), dtype, fp8)
    rows = ints(range(len(lengths))).repeat_interleave(queries)
    seq_lens = ints([length and length - back for length in lengths for back in reversed(range(queries))])
    q = normal(len(rows), heads, width, dtype=dtype)
    q_rope = normal(len(rows), heads, 16 + rope, dtype=dtype)[..., 16:] if rope else None
    plan = paged.plan_splits_triton(rows, seq_lens, table, page_size, queries, budget)
    actual, expected = (
        run(q, q_rope, cache, plan, 2 / width**0.5, poisoned(*q.shape, dtype=dtype))
        for run in (paged.paged_attention_triton, paged.paged_attention_torch)
    )
    assert_near(actual, expected)


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "width", "rope"), [(3, 1, 24, 8), (6, 2, 24, 0)], ids=["mla", "gqa"])
@pytest.mark.parametrize(("page_size", "queries", "budget"), [(4, 1, 1), (64, 1, 12), (16, 3, 12)])
def test_paged_attention(heads, kv_heads, width, rope, page_size, queries, budget, dtype):
    # With three queries, the first two see nothing of the last split of 129.
    check_paged([3, 129, 0, 64, 300], heads, kv_heads, width, rope, page_size, queries, budget, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"),
    [(3, 1, 24, 8), (6, 2, 24, 0), *(full_size(heads, 1, 512, 64) for heads in (16, 20, 128))],
)
def test_paged_attention_over_an_fp8_cache(heads, kv_heads, width, rope):
    check_paged([3, 129, 0, 300], heads, kv_heads, width, rope, 64, 1, 6, HALF, fp8=True)
    check_paged([65, 300], heads, kv_heads, width, rope, 128, 1, 1, HALF, fp8=True)


def test_paged_attention_merges_more_splits_than_one_block():
    check_paged([64 * 35], 1, 1, 16, 8, 64, 1, 40, torch.float32)
    check_paged([64 * 12] + [1] * 5, 1, 1, 16, 8, 64, 1, 40, torch.float32)


def test_many_tokens_are_merged_a_few_heads_at_a_time():
    check_paged([64 * 6, 0, *[1] * 30, 130], 6, 1, 16, 8, 64, 1, 40, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "queries", "page_size"), [(16, 1, 64), (16, 1, 16), (16, 2, 64), (20, 1, 64), (128, 1, 64), (40, 3, 16)]
)
@pytest.mark.parametrize("lengths", [[20_000], [5, 0, 4000, 17, 900] * 8], ids=["long", "ragged"])
@either_cache
def test_paged_attention_at_deepseek_width(heads, queries, page_size, lengths, fp8):
    check_paged(lengths, heads, 1, 512, 64, page_size, queries, 264, HALF, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "queries", "dtype"),
    [(40, 3, HALF), (16, 4, HALF), (64, 9, torch.float16), (8, 3, HALF), (5, 2, torch.float16)],
)
@either_cache
def test_many_queries_over_pages_of_two_blocks(heads, queries, dtype, fp8):
    """Contexts that end at a block's edge, and just past it, where the first queries see none of the last block."""
    check_paged([9, 64, 65, 0, 128, 130, 1500], heads, 1, 512, 64, 128, queries, 20, dtype, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "queries"), [(8, 2), (16, 2), (16, 9), (128, 4)])
@either_cache
def test_a_group_s_first_queries_see_none_of_its_last_split(heads, queries, fp8):
    check_paged([65, 129], heads, 1, 512, 64, 64, queries, 8, HALF, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 20, 128])
@pytest.mark.parametrize("budget", [1, 3])
@either_cache
def test_scores_that_grow_and_shrink_along_the_context(heads, budget, fp8):
    """By up to 1,000, at a rate of each head's own. The rope parts that do it are exact in FP8."""
    slots = ints(range(64 * 17))
    cache = EntryShape(1, 512, 64).allocate(len(slots), HALF, slots.device, fp8)
    rope, q_rope = (torch.zeros(*rows, 64, dtype=HALF, device=DEVICE) for rows in ([len(slots), 1], [1, heads]))
    rope[:, 0, 0] = slots // 50
    q_rope[0, :, 0] = (-2.0) ** (9 - torch.arange(heads) % 14)
    write_entries_torch(cache, slots, normal(len(slots), 1, 512, dtype=HALF), rope)
    q = normal(1, heads, 512, dtype=HALF)
    plan = paged.plan_splits_triton(ints([0]), ints([1000]), ints([list(range(1, 17))]), 64, 1, budget)
    actual, expected = (
        run(q, q_rope, cache, plan, 0.1, poisoned(*q.shape, dtype=HALF))[0]
        for run in (paged.paged_attention_triton, paged.paged_attention_torch)
    )
    assert_near(actual, expected)


def uneven_attention(heads, size, outlier):
    """A function that attends with any queries over either cache; and q. Each vector has a size of its own."""

    def uneven(rows, columns, largest):
        x = normal(*rows, columns) * largest * 0.03 ** torch.rand(*rows, 1, device=DEVICE)
        x[..., 3] *= outlier
        return x.bfloat16()

    slots = ints(range(64 * 17))
    parts = [uneven([len(slots), 1], columns, size) for columns in (512, 64)]
    q, q_rope = (uneven([1, heads], columns, 1 / size) for columns in (512, 64))
    plan = paged.plan_splits_triton(ints([0]), ints([1000]), ints([list(range(1, 17))]), 64, 1, 2)

    def attend(run, q, fp8=True):
        cache = EntryShape(1, 512, 64).allocate(len(slots), q.dtype, q.device, fp8)
        write_entries_torch(cache, slots, *parts)
        return run(q, q_rope, cache, plan, 0.1, poisoned(*q.shape, dtype=q.dtype))[0].double() / size

    return attend, q


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_an_fp8_cache_s_keys_and_the_queries_differ_in_size(heads, size):
    attend, q = uneven_attention(heads, size, outlier=1)
    assert_near(attend(paged.paged_attention_triton, q), attend(paged.paged_attention_torch, q), q.dtype)


@pytest.mark.gpu
def test_with_large_scores_the_kernel_loses_under_half_of_what_an_fp8_cache_does():
    """Hopper's sums of FP8 products keep 14 bits, which shows in scores of tens. Queries in plain e4m3 would fail."""
    attend, q = uneven_attention(128, 1.0, outlier=10)
    expected = attend(paged.paged_attention_torch, q)
    bar = (attend(paged.paged_attention_torch, q, fp8=False) - expected).norm() / 2
    in_four_bits = (q.view(torch.int16) + 8 & ~15).view(q.dtype)
    assert (attend(paged.paged_attention_triton, q) - expected).norm() < bar
    assert (attend(paged.paged_attention_torch, in_four_bits) - expected).norm() > bar


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prefill_reads_nothing_of_a_neighbour(dtype):
    """A tile's blocks reach past its sequence, and a weight of zero would not cancel a NaN there."""
    q, both, rope = (normal(300, *shape, dtype=dtype) for shape in ((2, 192), (2, 256), (64,)))
    for x in (q, both, rope):
        x[:50] = x[190:] = torch.nan
    keys, tiles = Keys(both[..., :128], rope, both[..., 128:]), ints(tile_segments([Segment(50, 140, 50, 140)], True))
    actual, expected = (torch.zeros(300, 2, 128, dtype=dtype, device=DEVICE) for _ in range(2))
    for run, out in ((prefill.prefill_attention_triton, actual), (prefill.prefill_attention_torch, expected)):
        run(q, keys, tiles, 0.1, True, out, poisoned(300, 2, dtype=torch.float32))
    assert_near(actual, expected)


@pytest.mark.parametrize("budget", [1, 7, 264])
def test_splits_cover_each_context_once(budget):
    lengths = [0, 1, 64, 65, 5000, 0, 777]
    plan = paged.plan_splits_triton(ints([0] * 7), ints(lengths), ints([[0]]), 16, 1, budget)
    splits = plan.splits.tolist()
    assert sum(count > 0 for *_, count in splits) == plan.group_splits[:, 1].sum()
    for group, (first, count) in enumerate(plan.group_splits.tolist()):
        mine = splits[first : first + count]
        assert all(split[0] == group and split[1] < split[2] for split in mine)
        assert [0] + [split[2] for split in mine] == [split[1] for split in mine] + [lengths[group]]


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope", "sizes"),
    [
        (2, 2, 24, 8, [(140, 0), (1, 70), (40, 3)]),
        (9, 3, 16, 0, [(5, 0), (33, 140)]),
        (2, 2, 32, 16, [(150, 140)]),
        (1, 1, 16, 16, [(20, 1500), (3, 40)]),  # split-KV, with empty splits
        full_size(16, 16, 128, 64, [(300, 32_000)]),
        full_size(16, 16, 128, 64, [(40, 9001), (129, 70)]),
        full_size(8, 2, 128, 0, [(33, 5000)]),
        full_size(16, 16, 128, 64, [(2000, 0), (129, 3000), (1, 64), (700, 5)]),
        full_size(32, 8, 128, 0, [(1000, 0), (300, 1000)]),
        full_size(9, 3, 64, 0, [(5, 0), (128, 256), (257, 1)]),
    ],
)
def test_prefill_in_passes_equals_attention_over_the_whole_context(
    heads, kv_heads, width, rope, sizes, dtype, monkeypatch
):
    """`sizes` are (new tokens, cached tokens) for each sequence."""
    if DEVICE == "cpu":  # so that the interpreter meets its tiles too
        monkeypatch.setattr(prefill, "is_hopper", lambda: True)

    def new_keys(count):
        both = normal(count, kv_heads, 2 * width, dtype=dtype)
        return Keys(
            both[..., :width], normal(count, 16 + rope, dtype=dtype)[:, 16:] if rope else None, both[..., width:]
        )

    starts, cached_starts = ([0, *itertools.accumulate(part)] for part in zip(*sizes, strict=True))
    q, scale = normal(starts[-1], heads, width + rope, dtype=dtype), 2 / width**0.5
    own, cached = new_keys(starts[-1]), new_keys(cached_starts[-1])
    causal, halves, expected = [], ([], []), []
    for (new, old), at, old_at in zip(sizes, starts, cached_starts, strict=False):
        causal.append(Segment(at, new, at, new))
        for half, (first, count) in zip(halves, [(0, old // 2), (old // 2, old - old // 2)], strict=True):
            half += [Segment(at, new, old_at + first, count)] if count else []
        key, key_rope, value = (
            None if mine is None else torch.cat([theirs[old_at : old_at + old], mine[at : at + new]]).double()
            for mine, theirs in zip(own, cached, strict=True)
        )
        key = torch.cat([key, key_rope[:, None].expand(-1, kv_heads, -1)], dim=-1) if rope else key
        mask = torch.ones(new, old + new, dtype=torch.bool, device=DEVICE).tril(old)
        inputs = (x.transpose(0, 1) for x in (q[at : at + new].double(), key, value))
        whole = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True)
        expected.append(whole.transpose(0, 1))

    sums = []
    for run in (prefill.prefill_attention_triton, prefill.prefill_attention_torch):
        out, lse = poisoned(len(q), heads, width, dtype=dtype), poisoned(len(q), heads, dtype=torch.float32)
        run(q, own, ints(tile_segments(causal, True)), scale, True, out, lse)
        for half in halves:
            run(q, cached, ints(tile_segments(half, False)), scale, False, out, lse)
        assert_near(out, torch.cat(expected), dtype)
        sums.append(lse)
    assert_near(*sums)
