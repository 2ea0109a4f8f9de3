"""DeepSeek-V3's steps at --dp 8: little padding, and nearly all in graphs."""

import pytest

from latentserve.launch.preflight import GRAPH_ROWS, GRAPH_TOKENS
from latentserve.launch.tools.bench.dp_steps import TRAFFIC, count_steps
from latentserve.runtime.step_forms import packed_buckets, packed_tokens

from .stand_in import Simulation


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "prefix")) for name in TRAFFIC]
)
def test_steps_with_prefill_are_live_and_in_graphs(name):
    graphs = {"graph_rows": GRAPH_ROWS, "graph_tokens": GRAPH_TOKENS}
    counts = count_steps(Simulation(vocab_size=129_280, page_size=64, **graphs).settings, TRAFFIC[name], 300)
    assert counts.live_share >= 0.85 and counts.eager_share < 0.05


def test_every_total_has_a_bucket_with_a_graph():
    buckets = packed_buckets(Simulation(tp=2, dp=3, max_step_tokens=1001).settings)
    assert sorted({packed_tokens(live) for live in range(1, 3 * 1001 + 1)}) == buckets
    assert all(live <= packed_tokens(live) <= max(live + 63, 1.25 * live) for live in range(1, 20_000))
