"""Hyper-connections, pooled entries and attention over a window, against their twins."""

import pytest
import torch

from latentserve.kernels import hyper, indexer, pooling, rope, window_attention
from latentserve.kernels.act_quant import ActQuant, dequantize_activations
from latentserve.kernels.cache import EntryShape, plain_entries, write_entries_torch
from latentserve.kernels.norm import Mixer, Norm, Terms
from latentserve.kernels.paged_attention import PagedQueries

from .steps import cos_sin, history_of
from .support import DEVICE, HALF, assert_near, each_dtype, full_size, ints, normal, poisoned
from .test_sparse import lay_out


def mixed_norm(streams, hidden, dtype, last):
    products = streams if last else streams * (2 + streams)
    weight = normal(products, streams * hidden, deviation=(streams * hidden) ** -0.5)
    mixer = Mixer(streams, weight, normal(products), 1 + normal(3, deviation=0.3), eps=1e-6, iterations=20)
    return Norm(normal(hidden, dtype=dtype), 1e-6, mixer=mixer)


@each_dtype
@pytest.mark.parametrize(("tokens", "streams", "hidden"), [(3, 4, 136), full_size(50, 4, 4096), full_size(1, 2, 7168)])
@pytest.mark.parametrize("start", ["embedding", "given streams"])
def test_hyper_connections_from_first_to_last(dtype, tokens, streams, hidden, start):
    state = hyper.Streams(normal(tokens, streams, hidden, dtype=dtype) if start == "given streams" else None)
    outputs = normal(tokens, hidden, dtype=dtype), Terms(normal(tokens, 3, hidden, dtype=dtype))
    for last, output in enumerate(outputs):
        act_quant = None if last else ActQuant(torch.int8, group=32)
        arguments = output, state, mixed_norm(streams, hidden, dtype, last), act_quant
        (actual, ours), (expected, state) = hyper.hyper_norm_triton(*arguments), hyper.hyper_norm_torch(*arguments)
        assert_near(actual.values, expected.values)
        assert_near(ours.values, state.values)
        if not last:
            assert_near(ours.mix, state.mix, dtype)
            error = dequantize_activations(actual.quantized, act_quant) - actual.values
            assert error.abs().max() <= actual.quantized.scales.max() / 2 * 1.001
    assert ours.mix is None


@each_dtype
@pytest.mark.parametrize(("heads", "weighted"), [(6, False), (1, True)])
def test_norm_and_rope_of_the_last_columns(dtype, heads, weighted):
    x = normal(3, heads * 24 + 8, dtype=dtype)[:, 8:].unflatten(1, (heads, 24))
    arguments = x, normal(24) if weighted else None, 1e-6, cos_sin(9, 8), ints([8, 0, 3])
    assert_near(rope.norm_rotate_triton(*arguments), rope.norm_rotate_torch(*arguments))


@pytest.mark.parametrize(("width", "fp8"), [(8, False), (0, False), (0, True)])
def test_mla_without_rope_stores_its_keys_as_they_are(width, fp8):
    q, kv, norm, shape = normal(2, 3, width), normal(2, 24 + width), Norm(normal(24), 1e-6), EntryShape(1, 24, width)
    results = []
    for run in (rope.rope_cache_latent_triton, rope.rope_cache_latent_torch):
        cache, own = shape.allocate(2, q.dtype, DEVICE, fp8), q.clone()
        run(own, kv.clone(), norm, None, ints([5, 9]), ints([1, 0]), cache)
        results.append(plain_entries(cache, shape, q.dtype))
        assert own.equal(q) and results[-1][[1, 0], 0, 24:].equal(kv[:, 24:])
    assert_near(*results)


@pytest.mark.parametrize(
    ("ratio", "width", "kind", "stored"),
    [
        (4, 24, "overlapping", torch.float32),
        (4, 24, "overlapping", None),
        (16, 40, "plain", torch.uint8),
        (2, 24, "index pool", None),
        full_size(4, 512, "overlapping", HALF),
        full_size(128, 512, "plain", HALF),
        full_size(4, 128, "index pool", None),
    ],
)
def test_pooling_at_every_offset_of_a_group(ratio, width, kind, stored):
    """Entries go to the cache if they are `stored`."""
    halves = width * (1 + (kind == "overlapping"))
    parts = {"norm": Norm(normal(width), 1e-6), "cos_sin": cos_sin(5 * ratio, 8), "overlaps": halves > width}
    if kind == "index pool":
        parts = {"layer_norm": (normal(width), normal(width))}
    rule = pooling.PoolRule(position_bias=normal(ratio, halves), **parts)
    runs = [(0, 2 * ratio), *((2 * ratio + offset, ratio - offset) for offset in {0, 1, ratio // 2, ratio - 1})]
    members, _ = history_of(runs, rule.span, 2 * halves)
    tokens, shape, results = members.tokens, EntryShape(1, width, 0), []
    ends = ((tokens.positions + 1) % ratio == 0).nonzero()[:, 0]
    for run in (pooling.pool_triton, pooling.pool_torch):
        entries = shape.allocate(
            len(tokens.rows) + bool(stored), stored or torch.float32, DEVICE, stored == torch.uint8
        )
        entries.view(torch.uint8).fill_(255)
        run(members, rule, tokens.slot_mapping if stored else None, entries)
        values = plain_entries(entries, shape, torch.float32)[bool(stored) :]
        assert (~values.isnan().any(2)).sum() == (len(ends) if stored else len(values))
        results.append(values[ends] if stored else values)
    if stored == torch.uint8:  # a value may round to its neighbour
        torch.testing.assert_close(*results, rtol=2**-3, atol=1e-2)
    else:
        assert_near(*results, stored or torch.float32)


@pytest.mark.parametrize("rotary", [True, False])
def test_index_keys_that_come_ready(rotary):
    rule = indexer.IndexRule(cos_sin=cos_sin(9, 8) if rotary else None, first_rotary=16, power_of_two=False)
    q, key, weights, results = normal(3, 5, 24), normal(3, 24), normal(3, 9)[:, 4:], []
    for run in (indexer.prepare_index_triton, indexer.prepare_index_torch):
        cache = poisoned(3, 1, 24, dtype=q.dtype)
        results.append(run(q, key, weights, rule, ints([8, 2, 5]), ints([0, 1, 2]), cache))
        assert cache[:, 0].equal(key) and results[-1].values[..., :16].equal(q[..., :16])
        assert results[-1].values.equal(q) != rotary
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


def test_selected_pools_become_their_tokens_and_the_unfinished_pool():
    keys, _ = lay_out([(1, 6), (0, 1), (38, 4)], 8)
    pools, results = torch.randint(50, (11, 3), dtype=torch.int32, device=DEVICE), []
    for run in (pooling.list_pooled_triton, pooling.list_pooled_torch):
        results.append(pools.new_full((11, 15), -1))
        run(pools, keys, 4, results[-1])
    assert results[0].equal(results[1])
    assert (results[0] >= 0).sum(1).tolist() == [1, 2, 3, 4, 5, 6, 0, 14, 15, 12, 13]


@pytest.mark.parametrize(
    ("heads", "width", "window", "entries", "splits", "dtype"),
    [
        (3, 24, 20, None, False, torch.float32),
        (3, 24, 20, "paged", True, torch.float32),
        (18, 24, 20, "selected in fp8", False, HALF),
        (3, 24, 20, "blocks", True, HALF),
        full_size(16, 512, 128, "paged", True, HALF),
        full_size(64, 512, 128, "selected in fp8", False, HALF),
        full_size(64, 512, 128, "paged", True, torch.float32),
    ],
)
def test_window_attention(heads, width, window, entries, splits, dtype, monkeypatch):
    monkeypatch.setattr(window_attention, "multiprocessors", lambda: 15)
    block = 2 if entries == "blocks" else 1
    keys, _ = history_of([(0, 2), (window - 3, 4), (10 * window, 2)], window + 1, width, dtype)
    tokens, real = len(keys.values), len(keys.values) - 2
    rule = window_attention.WindowRule(
        window=window + block - 1,
        sinks=normal(heads, deviation=2),
        cos_sin=cos_sin(11 * window, 8),
        block=block,
        batch_invariant=not splits,
    )
    cache = plan = None
    if entries in ("paged", "selected in fp8"):
        counts, page_size = keys.tokens.seq_lens[:real] // 4, 4 if entries == "paged" else 1
        table = torch.stack([torch.randperm(3 * window, dtype=torch.int32, device=DEVICE) for _ in range(real)])
        plan = PagedQueries(ints(range(real)).flip(0), counts, table, page_size, 1)
        slots = 3 * window * page_size
        cache = EntryShape(1, width, 0).allocate(slots, dtype, DEVICE, page_size == 1)
        stored = normal(slots, 1, width, dtype=dtype)
        write_entries_torch(cache, ints(range(slots)), stored, stored[..., :0])
    q, results = normal(tokens, heads, width, dtype=dtype, deviation=2), []
    for run in (window_attention.window_attention_triton, window_attention.window_attention_torch):
        out = poisoned(tokens, heads + 1, width, dtype=dtype)
        run(q, keys, rule, cache, plan, out[:, 1:])
        assert out[:, 0].isnan().all() and not out[real:, 1:].any()
        results.append(out[:, 1:])
    assert_near(*results)
