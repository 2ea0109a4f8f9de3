import numpy as np
import pytest

from latentserve.parallel.eplb import balanced, group_loads, initial_placement, logical_to_physical


def imbalance(placement, load, groups):
    """By the table that routing reads, and not by the planner's own sums."""
    table, by_place = logical_to_physical(placement), np.zeros(len(placement))
    for expert, tokens in enumerate(load):
        places = table[table[expert] : table[expert + 1]]
        assert len(places) and (placement[places] == expert).all()
        by_place[places] += tokens / len(places)
    totals = [part.sum() for part in np.array_split(by_place, groups)]
    assert totals == pytest.approx(group_loads(placement, load, groups))
    return max(totals) / np.mean(totals)


@pytest.mark.parametrize(("experts", "redundant", "groups"), [(256, 32, 32), (256, 0, 8), (384, 16, 16), (64, 5, 7)])
def test_a_skewed_load_is_evened_out_and_then_left_alone(experts, redundant, groups):
    load = np.sort((1000 * np.random.default_rng(0).lognormal(0, 1.0, experts)).astype(np.int64))
    first = initial_placement(experts, experts + redundant, groups)
    better = balanced(first, load, groups)
    assert imbalance(first, load, groups) > 2 and imbalance(better, load, groups) < 1.05
    assert (balanced(better, load, groups) != better).mean() < 0.05


def test_one_hot_expert_gets_the_copies_and_few_others_move():
    load, first = np.array([4000] + [100] * 63), initial_placement(64, 72, 8)
    better = balanced(first, load, 8)
    assert imbalance(better, load, 8) < 1.15 and (better == 0).sum() >= 7
    assert (better != first).sum() < 24


def test_no_load_moves_nothing():
    first = initial_placement(10, 13, 4)
    assert (balanced(first, np.zeros(10, np.int64), 4) == first).all()
