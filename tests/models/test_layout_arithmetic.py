"""Whatever the sizes, a layout gives every part of the model to exactly one rank of each group."""

from itertools import product

import pytest

from latentserve.parallel.layout import Layout, layouts_of, shard_range

LAYOUTS = [layout for world in (1, 2, 3, 4, 6, 8) for layout in layouts_of(world)]


def ranks(layout):
    return [layout.of_rank(rank) for rank in range(layout.world)]


def joined(parts):
    return [index for part in parts for index in part]


@pytest.mark.parametrize("unit", [1, 16])
def test_dealing_is_complete_even_and_aligned_where_it_can_be(unit):
    for total, count in product(range(9, 200), range(1, 10)):
        parts = [shard_range(total, count, index, unit) for index in range(count)]
        step = unit if total % unit == 0 and total >= unit * count else 1
        assert joined(parts) == list(range(total))
        assert all(part and part.start % step == 0 for part in parts)
        assert max(map(len, parts)) - min(map(len, parts)) <= step


@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (6, 2), (9, 3), (8, 1), (32, 8)])
def test_each_query_head_is_on_one_rank_with_its_kv_head(heads, kv_heads):
    for tp in range(1, heads + 1):
        held = [rank.heads(heads, kv_heads) for rank in ranks(Layout(tp, dp=2))]
        assert held[:tp] == held[tp:]
        assert joined(queries for queries, _ in held[:tp]) == list(range(heads))
        for queries, kv in held:
            # Kernels take a rank's query heads to be spread evenly over its KV heads.
            expected = [head for head in kv for _ in range(len(queries) // len(kv))]
            assert queries and [query // (heads // kv_heads) for query in queries] == expected


@pytest.mark.parametrize(("experts", "width"), [(15, 38), (8, 176)])
def test_each_channel_of_each_expert_is_on_one_rank(experts, width):
    for layout in LAYOUTS:
        held = joined(product(rank.experts(experts), rank.expert_width(width)) for rank in ranks(layout))
        assert len(held) == experts * width and set(held) == set(product(range(experts), range(width)))


def test_dense_mlps_span_all_ranks_and_the_vocabulary_spans_each_replica():
    for layout in LAYOUTS:
        assert joined(rank.mlp_width(10944) for rank in ranks(layout)) == list(range(10944))
        assert joined(rank.vocabulary(211) for rank in ranks(layout)) == list(range(211)) * layout.dp


def test_the_layouts_of_a_world():
    found = {(layout.tp, layout.dp, layout.ep) for layout in layouts_of(4)}
    assert found == {(tp, 4 // tp, ep) for tp, ep in product((1, 2, 4), repeat=2)}
