import pytest
import torch

from latentserve.kernels import lone_token
from latentserve.kernels.routing import Hashed, LocalExperts, Route, RoutingRule
from latentserve.kernels.timing import recorded

from .support import DEVICE, HALF, assert_near, full_size, ints, normal
from .test_experts import RULES


class Layer:
    def __init__(self, hidden, width, rule, shared, router_dtype=HALF):
        choices, self.rule = RULES[rule] if isinstance(rule, str) else rule
        self.local = LocalExperts(range(choices - self.rule.identity_experts), shared)
        self.router = normal(choices, hidden, dtype=router_dtype, deviation=2 * hidden**-0.5)
        self.bias = None if self.rule.scoring == "softmax" else normal(choices, deviation=0.1)
        self.gate_up = normal(len(self.local), 2 * width, hidden, dtype=HALF, deviation=hidden**-0.5)
        self.down = normal(len(self.local), hidden, width, dtype=HALF, deviation=width**-0.5)

    def run(self, run, x, live, clamp=0.0, **more):
        counts = torch.zeros(len(self.local), dtype=torch.int32, device=DEVICE)
        route = Route(self.bias, self.rule, self.local, live, counts, **more)
        counters = counts.new_zeros(lone_token.counters_for(route))
        return run(x, self.router, route, self.gate_up, self.down, counters, clamp)

    def check(self, x, routing, outputs, clamp=0.0, **more):
        expected_routing, expected = self.run(lone_token.run_lone_token_torch, x, ints([1]), clamp, **more)
        assert torch.equal(routing.topk_ids, expected_routing.topk_ids)
        assert_near(routing.topk_weights, expected_routing.topk_weights)
        used = (routing.topk_ids >= 0) & (routing.topk_weights > 0)
        assert_near(outputs[used], expected[used])


@pytest.mark.parametrize(
    ("hidden", "width", "rule", "shared", "clamp"),
    [
        (2048, 24, (8, RoutingRule(2)), 2, 0.0),
        (328, 200, "three_groups", 1, 0.3),  # no load is whole
        (64, 32, "identity", 1, 0.0),
        full_size(2048, 1408, "greedy", 2, 0.0),  # DeepSeek-V2-Lite
        full_size(2048, 176, "greedy", 2, 0.0),  # at tp 8
        full_size(2048, 1536, (64, RoutingRule(4, "sigmoid", normalize=True, scale=1.8)), 1, 0.0),  # GLM-4.7-Flash
        full_size(5120, 384, "group_limited", 2, 0.0),  # DeepSeek-V2 at tp 4
        full_size(7168, 512, "noaux_tc", 1, 7.0),  # DeepSeek-V3 at tp 4
    ],
)
def test_it_matches_the_three_operations_that_it_joins(hidden, width, rule, shared, clamp):
    layer, x = Layer(hidden, width, rule, shared), normal(1, hidden, dtype=HALF)
    layer.check(x, *layer.run(lone_token.run_lone_token_triton, x, ints([1]), clamp), clamp)


def test_with_an_fp32_router_it_records_and_counts_its_choices():
    layer, x = Layer(64, 32, "three_groups", 1, torch.float32), normal(1, 64, dtype=HALF)
    load, record = ints([5] * 16).long(), ints([[-1] * 3])
    routing, outputs = layer.run(lone_token.run_lone_token_triton, x, ints([1]), load=load, record=record)
    layer.check(x, routing, outputs)
    assert torch.equal(record, routing.topk_ids[:, :3])
    assert torch.equal(load, 5 + routing.topk_ids[0].bincount())


def test_hash_routing():
    layer, x = Layer(64, 32, (8, RoutingRule(2, "sqrtsoftplus", normalize=True)), 1), normal(1, 64, dtype=HALF)
    layer.bias, hashed = None, Hashed(ints([1]), ints([[0, 1], [3, 6]]))
    routing, outputs = layer.run(lone_token.run_lone_token_triton, x, ints([1]), hashed=hashed)
    assert routing.topk_ids.tolist() == [[3, 6, 8]]
    layer.check(x, routing, outputs, hashed=hashed)


def test_a_token_of_padding_takes_no_expert_and_reads_inside_the_stacks():
    layer, load = Layer(64, 32, "three_groups", 1), ints([0] * 16).long()
    layer.down = torch.cat([layer.down[:1] * torch.nan, layer.down])[1:]
    routing, outputs = layer.run(lone_token.run_lone_token_triton, normal(1, 64, dtype=HALF), ints([0]), load=load)
    assert (routing.topk_ids == -1).all()
    assert not load.any()
    assert outputs.isfinite().all()


@pytest.mark.parametrize(
    ("hidden", "width", "shared", "dtype", "suits"),
    [
        (2048, 1408, 2, torch.bfloat16, True),  # DeepSeek-V2-Lite
        (2048, 1536, 1, torch.float16, True),  # GLM-4.7-Flash
        (2048, 1408, 2, torch.float32, False),
        (2048, 1408, 0, torch.bfloat16, False),
        (2048, 1404, 2, torch.bfloat16, False),
        (256, 128, 2, torch.bfloat16, False),
        (7168, 256, 1, torch.bfloat16, False),
        (7168, 2048, 1, torch.bfloat16, False),
    ],
)
def test_which_experts_it_takes(hidden, width, shared, dtype, suits, monkeypatch):
    monkeypatch.setattr(lone_token, "is_hopper", lambda: True)
    stacks = (torch.empty(4, *shape, dtype=dtype, device="meta") for shape in ((2 * width, hidden), (hidden, width)))
    assert lone_token.suits(*stacks, shared) == suits


@pytest.mark.gpu
def test_no_program_reads_what_an_earlier_token_left():
    """The turns of a graph share their buffers, and each starts while the one before still runs."""
    layer, xs, live = Layer(2048, 1408, "greedy", 2), normal(16, 1, 2048, dtype=HALF), ints([1])
    expected = []
    for x in xs:
        routing, outputs = layer.run(lone_token.run_lone_token_triton, x, live)
        layer.check(x, routing, outputs)
        expected.append(outputs)
    actual = torch.empty_like(expected := torch.stack(expected))
    route = Route(None, layer.rule, layer.local, live, ints([0] * len(layer.local)))
    counters = ints([[0] * lone_token.counters_for(route)] * len(xs))

    def run_all(_):
        counters.zero_()
        arguments = layer.router, route, layer.gate_up, layer.down
        outputs = [lone_token.run_lone_token_triton(x, *arguments, own)[1] for x, own in zip(xs, counters, strict=True)]
        torch.stack(outputs, out=actual)

    replay = recorded(run_all)
    for _ in range(500):
        order = torch.randperm(len(xs), device=DEVICE)
        xs.copy_(xs[order])
        expected = expected[order]
        replay()
        assert torch.equal(actual, expected)
