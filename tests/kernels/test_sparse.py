"""Sparse attention's kernels against their twins: the indexer's vectors and scores, the selection, and attention."""

from unittest import mock

import pytest
import torch

from latentserve.kernels import indexer, selection
from latentserve.kernels.cache import EntryShape, plain_entries, write_entries_torch
from latentserve.kernels.paged_attention import (
    PagedQueries,
    paged_attention_torch,
    paged_attention_triton,
    plan_splits_triton,
)

from .support import DEVICE, HALF, assert_near, full_size, ints, normal, poisoned

FP8 = torch.uint8
FULL = pytest.mark.full


def lay_out(spans, page_size, context=None):
    """(PagedQueries, slots of the cache) for a row of each (first seq_len, tokens); a seq_len of 0 is padding."""
    pages = [-(-(first + count - 1) // page_size) if first else 0 for first, count in spans]
    table = torch.zeros(1 + len(spans), -(-context // page_size) if context else max(pages), dtype=torch.int32)
    for row, own in enumerate((1 + torch.randperm(sum(pages))).split(pages), 1):
        table[row, : len(own)] = own
    rows = [row if first else 0 for row, (first, count) in enumerate(spans, 1) for _ in range(count)]
    seq_lens = [first and first + at for first, count in spans for at in range(count)]
    return PagedQueries(ints(rows), ints(seq_lens), table.to(DEVICE), page_size, 1), (1 + sum(pages)) * page_size


def index_rule(width, rope, positions, interleaved=False, power_of_two=False):
    angles = normal(positions, rope // 2, deviation=3)
    return indexer.IndexRule(
        gain=1 + normal(width, deviation=0.3),
        bias=normal(width, deviation=0.5),
        cos_sin=torch.cat([angles.cos(), angles.sin()], dim=1),
        interleaved=interleaved,
        power_of_two=power_of_two,
    )


def prepared(prepare, fused, weights, rule, slot_mapping, stored, slots=None):
    """(queries, cache) from a projection's output [tokens, key | queries]."""
    width = len(rule.gain)
    cache = EntryShape(1, width, 0).allocate(slots or len(fused), fused.dtype, DEVICE, stored == FP8)
    cache.view(FP8).fill_(255)  # NaN in every type
    positions = torch.arange(len(fused), dtype=torch.int32, device=DEVICE) % len(rule.cos_sin)
    q = fused[:, width:].unflatten(1, (-1, width))
    return prepare(q, fused[:, :width], weights, rule, positions, slot_mapping, cache), cache


def weighted(queries):
    values = queries.values.view(torch.float8_e4m3fn) if queries.values.dtype == FP8 else queries.values
    return values.float() * queries.weights[..., None]


@pytest.mark.parametrize(
    ("heads", "width", "rope", "stored", "interleaved", "power_of_two"),
    [
        (20, 24, 16, torch.float32, False, False),
        (3, 24, 8, FP8, True, False),
        (32, 128, 64, HALF, True, False),
        (64, 128, 64, FP8, False, True),
    ],
    ids=str,
)
def test_index_vectors(heads, width, rope, stored, interleaved, power_of_two):
    fused = normal(3, (1 + heads) * width, dtype=HALF if stored == FP8 else stored)
    inputs = fused, normal(3, heads), index_rule(width, rope, 3, interleaved, power_of_two), ints([2, 0, 1]), stored
    (queries, cache), (wanted, wanted_cache) = (
        prepared(prepare, *inputs) for prepare in (indexer.prepare_index_triton, indexer.prepare_index_torch)
    )
    keys, wanted_keys = (plain_entries(each, EntryShape(1, width, 0), torch.float32) for each in (cache, wanted_cache))
    precision = torch.bfloat16 if stored == FP8 else stored  # a value near a tie may round the other way
    assert_near(keys, wanted_keys, precision)
    assert_near(weighted(queries), weighted(wanted), precision)


def random_index(tokens, slots, heads, width, stored):
    """Queries for `tokens`, and a full cache."""
    dtype = HALF if stored == FP8 else stored
    rule = index_rule(width, 16, 50)
    every = torch.arange(slots, device=DEVICE)
    prepare = indexer.prepare_index_torch
    _, cache = prepared(prepare, normal(slots, 2 * width, dtype=dtype), normal(slots, 1), rule, every, stored)
    fused = normal(tokens, (1 + heads) * width, dtype=dtype)
    return prepared(prepare, fused, normal(tokens, heads), rule, every[:tokens], stored)[0], cache


RAGGED = [(300, 1), (9, 1), (70, 2), (14, 7), (0, 2)]  # decode rows, a chunk that passes top_k, padding
LONG = [(131_072, 1), (100, 1), (20_000, 4), (2040, 300), (0, 3)]


@pytest.mark.parametrize(
    ("spans", "top_k", "heads", "width", "page_size", "stored"),
    [
        (RAGGED[1:], 16, 5, 24, 8, torch.float32),
        (RAGGED, 16, 32, 32, 8, HALF),
        (RAGGED, 16, 64, 128, 64, FP8),
        full_size(LONG, 2048, 64, 128, 64, FP8),
        full_size(LONG, 2048, 32, 128, 16, FP8),
        full_size(LONG, 2048, 32, 128, 64, HALF),
    ],
)
def test_index_scores(spans, top_k, heads, width, page_size, stored):
    keys, slots = lay_out(spans, page_size)
    queries, cache = random_index(len(keys.rows), slots, heads, width, stored)
    shape = len(keys.rows), keys.block_table.shape[1] * page_size
    actual, expected = poisoned(*shape, dtype=torch.float32), poisoned(*shape, dtype=torch.float32)
    indexer.index_scores_triton(*queries, cache, keys, top_k, actual)
    indexer.index_scores_torch(*queries, cache, keys, top_k, expected)
    assert torch.equal(actual.isnan(), expected.isnan())
    # Hopper adds up FP8 products in fewer bits than fp32's.
    assert_near(actual.nan_to_num(), expected.nan_to_num(), torch.float16 if stored == FP8 else torch.float32)


SCORES = {
    "normal": lambda shape: normal(*shape),
    "ties": lambda shape: normal(*shape).round() * normal(*shape).sign(),  # with zeros of both signs
    "negative": lambda shape: -normal(*shape, deviation=20).exp(),
    "equal": lambda shape: torch.zeros(shape, device=DEVICE),
    "rising": lambda shape: normal(*shape).abs().cumsum(1),
    "periodic": lambda shape: normal(*shape) + 9 * (torch.arange(shape[1], device=DEVICE) % 16 < 8),  # unequal shares
}
# Around top_k, the lanes, a tile, and a word of 32 keys a lane.
EDGES = [(0, 1), (12, 2), (32, 2), (259, 1), (1025, 1)]
FULL_EDGES = [(0, 1), (2047, 3), (4096, 3), (32_767, 3), (131_072, 2), (1 << 20, 1), (5000, 40)]


@pytest.mark.parametrize(
    ("spans", "top_k", "kind"),
    [
        (EDGES, 12, "normal"),
        ([(70, 1)], 12, "ties"),
        *(pytest.param(EDGES[:-1] if kind == "equal" else EDGES, 16, kind, marks=FULL) for kind in SCORES),
        *(full_size(FULL_EDGES, 2048, kind) for kind in SCORES),
    ],
)
def test_selection_is_that_of_a_stable_sort(spans, top_k, kind):
    assert_selects_as_a_sort(spans, top_k, kind, in_shares=False)


@pytest.mark.parametrize(
    ("spans", "top_k", "kind"),
    [
        ([(0, 1), (20, 1), (512, 2), (811, 1)], 32, "normal"),
        *(pytest.param([(811, 1)], 32, kind, marks=() if kind == "periodic" else FULL) for kind in SCORES),
        *(full_size(FULL_EDGES, top_k, kind) for top_k in (512, 2048) for kind in SCORES),
    ],
)
def test_so_is_a_selection_in_shares(monkeypatch, spans, top_k, kind):
    monkeypatch.setattr(selection, "SHARE_ROOM", min(selection.SHARE_ROOM, top_k))
    launches = mock.Mock(wraps=selection.launch)
    monkeypatch.setattr(selection, "launch", launches)
    assert_selects_as_a_sort(spans, top_k, kind, in_shares=True)
    assert launches.call_count == 2


@pytest.mark.parametrize(("kind", "is_taken"), [("normal", True), ("periodic", False)])
def test_the_shares_shortlist_is_taken_unless_their_scores_are_unequal(monkeypatch, kind, is_taken):
    """It shows in the order of the slots."""
    monkeypatch.setattr(selection, "SHARE_ROOM", 128)
    keys, _ = lay_out([(2100, 1)], 16)
    scores = SCORES[kind]((1, keys.block_table.shape[1] * 16))
    alone, in_shares = (ints([[-1] * 128]) for _ in range(2))
    selection.keep_best_triton(scores, keys, alone)
    selection.keep_best_triton(scores, keys, in_shares, in_shares=True)
    assert in_shares.equal(alone) != is_taken


def assert_selects_as_a_sort(spans, top_k, kind, *, in_shares):
    keys, _ = lay_out(spans, 16)
    scores = SCORES[kind]((len(keys.rows), keys.block_table.shape[1] * 16))
    scores[torch.arange(scores.shape[1], device=DEVICE) >= keys.seq_lens[:, None]] = torch.inf
    actual, expected = (ints([[-1] * top_k] * len(keys.rows)) for _ in range(2))
    selection.keep_best_triton(scores, keys, actual, in_shares)
    selection.keep_best_torch(scores + 0, keys, expected)
    assert torch.equal(actual.sort().values, expected.sort().values)


@pytest.mark.parametrize(("seq_len", "in_shares"), [(41, False), (297, False), (297, True)])
def test_scores_of_any_bits_select_distinct_slots_of_the_row(monkeypatch, seq_len, in_shares):
    """The warm-up's scores are garbage."""
    monkeypatch.setattr(selection, "SHARE_ROOM", 16)
    keys, _ = lay_out([(seq_len, 2)], 16)
    bits = torch.randint(-(2**31), 2**31, (2, keys.block_table.shape[1] * 16), dtype=torch.int32, device=DEVICE)
    bits[1] = -1
    slots = ints([[-1] * 12] * 2)
    selection.keep_best_triton(bits.view(torch.float32), keys, slots, in_shares)
    for chosen in slots.tolist():
        assert len(set(chosen)) == 12 and {slot // 16 for slot in chosen} <= set(keys.block_table[1].tolist())


@pytest.mark.parametrize(
    ("counts", "heads", "latent", "rope", "fp8", "budget"),
    [
        ([130, 0, 7], 5, 32, 16, False, 8),
        ([70, 0, 7], 5, 32, 16, True, 0),
        full_size([2048], 16, 512, 64, False, 132),
        full_size([2048, 0, 1, 700] * 40, 16, 512, 64, False, 132),
        full_size([2048, 0, 1, 700], 8, 512, 64, True, 132),
        full_size([2048, 0, 1, 700] * 20, 128, 512, 64, False, 66),
    ],
)
def test_attention_over_selected_slots(monkeypatch, counts, heads, latent, rope, fp8, budget):
    monkeypatch.setattr(selection, "plan_splits", plan_splits_triton)
    top_k, size = max(counts), 4 * max(counts)
    cache = EntryShape(1, latent, rope).allocate(size, HALF, DEVICE, fp8)
    parts = (normal(size, 1, width, dtype=HALF) for width in (latent, rope))
    write_entries_torch(cache, torch.arange(size, device=DEVICE), *parts)
    slots = torch.rand(len(counts), size, device=DEVICE).argsort()[:, :top_k].int()
    slots[torch.arange(top_k, device=DEVICE) >= ints(counts)[:, None]] = 1 << 30  # never written, and never to be read
    plan = selection.plan_selected(slots, ints(counts), budget)
    q, q_rope = (normal(len(counts), heads, width, dtype=HALF) for width in (latent, rope))
    actual, expected = (
        attend(q, q_rope, cache, plan, latent**-0.5, poisoned(*q.shape, dtype=HALF))
        for attend in (paged_attention_triton, paged_attention_torch)
    )
    assert_near(actual, expected)
