import numpy as np
import pytest
import torch

from latentserve.kernels import experts, routing
from latentserve.kernels.routing import LocalExperts, RoutingRule
from latentserve.kernels.timing import recorded
from latentserve.parallel.eplb import logical_to_physical

from .support import DEVICE, HALF, assert_near, full_size, ints, normal
from .test_four_bits import random_four_bits
from .test_quantized import random_experts, random_matrix

RULES = {
    "greedy": (64, RoutingRule(6)),
    "group_limited": (160, RoutingRule(6, groups=8, top_groups=3, scale=16.0)),
    "noaux_tc": (256, RoutingRule(8, "sigmoid", 8, 4, group_by_best_two=True, normalize=True, scale=2.5)),
    "one_group": (384, RoutingRule(8, "sigmoid", group_by_best_two=True, normalize=True, scale=2.827)),
    "sqrtsoftplus": (256, RoutingRule(6, "sqrtsoftplus", normalize=True, scale=1.5)),
    "identity": (24, RoutingRule(6, scale=6.0, identity_experts=8)),
    "three_groups": (15, RoutingRule(3, "sigmoid", 3, 2, group_by_best_two=True)),
}


def assign(run, logits, bias, rule, local, live):
    return run(logits, bias, rule, local, ints(live), ints([0] * len(local)))


def member_sets(assignment):
    return [set(row[:count].tolist()) for row, count in zip(assignment.members, assignment.counts, strict=True)]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("split", [False, True])
def test_routing(name, split):
    count, rule = RULES[name]
    real = count - rule.identity_experts
    local = LocalExperts(range(real // 3, real - 2), 2, 1, 3, False) if split else LocalExperts(range(real), 1)
    # The bias makes every score negative, which trips a mask of zeros.
    bias = normal(count, deviation=0.1) - 2 if rule.scoring != "softmax" else None
    inputs = normal(12, count), bias, rule, local, [4, 0, 2] if split else [11]
    actual, expected = (assign(run, *inputs) for run in (routing.route_triton, routing.route_torch))
    assert torch.equal(actual.topk_ids, expected.topk_ids)
    assert_near(actual.topk_weights, expected.topk_weights)
    assert member_sets(actual) == member_sets(expected)
    assert (actual.topk_ids[-1] == -1).all()
    assert (actual.topk_ids == routing.IDENTITY.value).any() == (real < count and not split)


@pytest.mark.parametrize("run", [routing.route_triton, routing.route_torch])
def test_hash_routing_weighs_the_named_experts_and_counts_one_twice_if_it_is_named_twice(run):
    table, ids, logits = ints([[5, 2, 9], [4, 4, 0], [7, 7, 7]]), ints([2, 0, 1]), normal(3, 11, deviation=8)
    rule, local = RoutingRule(3, "sqrtsoftplus", normalize=True), LocalExperts(range(11))
    routed = run(logits, None, rule, local, ints([3]), ints([0] * 11), hashed=routing.Hashed(ids, table))
    scores = torch.nn.functional.softplus(logits).sqrt().gather(1, table[ids].long())
    expected = torch.zeros_like(logits).scatter_add(1, table[ids].long(), scores / scores.sum(1, keepdim=True))
    assert all(len(set(picks)) == 3 for picks in routed.topk_ids.tolist())
    assert_near(torch.zeros_like(logits).scatter(1, routed.topk_ids.long(), routed.topk_weights), expected)


@pytest.mark.parametrize("run", [routing.route_triton, routing.route_torch])
@pytest.mark.parametrize(("count", "dtype"), [(256, torch.uint8), (384, torch.int16)])
def test_routing_records_logical_experts_in_its_own_columns(run, count, dtype):
    local = LocalExperts(range(3, 9), shared=1, table=ints(logical_to_physical(np.arange(count)[::-1])))
    logits, table = normal(5, count), torch.full((6, 9), 7, dtype=dtype, device=DEVICE)
    logits[:, -1] = 9
    expected = table.clone()
    expected[:5, 3:6] = logits.topk(3).indices
    run(logits, None, RoutingRule(3, identity_experts=2), local, ints([5]), ints([0] * 7), None, table[:, 3:6])
    assert table.equal(expected)


def test_routing_deals_tokens_to_an_expert_s_copies_and_another_rank_can_take_over():
    (count, rule), placement = RULES["identity"], np.array([3, *range(15, -1, -1), 3, 7])
    logits, table = normal(30, count), ints(logical_to_physical(placement))
    logits[:, 3] = 9
    plain = assign(routing.route_torch, logits, None, rule, LocalExperts(range(16)), [30]).topk_ids
    for route, take_over in (
        (routing.route_triton, routing.assign_triton),
        (routing.route_torch, routing.assign_torch),
    ):
        placed = assign(route, logits, None, rule, LocalExperts(range(19), table=table, copy_offset=1), [30])
        assert torch.equal(torch.where(placed.topk_ids < 0, placed.topk_ids, ints(placement)[placed.topk_ids]), plain)
        assert placed.topk_ids[:, 0].tolist() == [13, 17, 0] * 10
        mine = take_over(placed.topk_ids, placed.topk_weights, range(12, 18), ints([0] * 6))
        assert member_sets(mine) == member_sets(placed)[12:18]
        assert torch.equal(mine.topk_ids >= 0, (placed.topk_ids >= 12) & (placed.topk_ids < 18))


@pytest.mark.parametrize(
    ("route", "take_over"), [(routing.route_triton, routing.assign_triton), (routing.route_torch, routing.assign_torch)]
)
def test_load_adds_up_over_calls_and_leaves_their_lists_alone(route, take_over):
    (count, rule), local = RULES["identity"], LocalExperts(range(2, 9), shared=1)
    loads = torch.full((3, 9), 2**32 - 1, device=DEVICE)  # the first token carries into the high word
    expected = loads.clone()
    for tokens in (12, 7):
        inputs = normal(tokens, count), None, rule, local, ints([tokens - 2])
        plain = routing.route_torch(*inputs, ints([0] * 8))
        routed = route(*inputs, ints([0] * 8), loads[0, :8])
        taken = take_over(plain.topk_ids, plain.topk_weights, range(3, 8), ints([0] * 5), loads[1, :5])
        assert member_sets(routed) == member_sets(plain) and member_sets(taken) == member_sets(plain)[3:]
        expected[0, :8] += plain.counts
        expected[1, :5] += plain.counts[3:]
    assert torch.equal(loads, expected)


@pytest.mark.parametrize("name", ["greedy", "three_groups"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_still_choose_distinct_experts(name):
    count, rule = RULES[name]
    assignment = assign(routing.route_triton, normal(2, count) * torch.nan, None, rule, LocalExperts(range(count)), [2])
    for chosen in assignment.topk_ids.tolist():
        assert len(set(chosen)) == rule.top_k and all(0 <= expert < count for expert in chosen)


@pytest.mark.parametrize(
    ("tokens", "count", "hidden", "width", "tokens_per_expert", "dtype"),
    [
        (40, 5, 72, 40, 1, torch.float32),
        (40, 5, 72, 21, 100, torch.float32),
        *((70, 3, 136, 72, tokens_per_expert, HALF) for tokens_per_expert in (0.1, 1, 10, 40, 100, 1000)),
        *(full_size(tokens, 64, 2048, 1408, tokens * 6 / 64, HALF) for tokens in (1, 16, 128, 512, 1024, 4096)),
        full_size(2000, 300, 256, 128, 40, torch.float16),
    ],
)
def test_expert_gemms(tokens, count, hidden, width, tokens_per_expert, dtype, monkeypatch):
    monkeypatch.setattr(experts, "is_hopper", lambda: True)  # so that the interpreter meets its tiles
    local = LocalExperts(range(1, count + 1), shared=1)
    logits = normal(tokens, count + 2)
    logits[:, 2] = -100  # an expert that gets no token
    assignment = assign(
        routing.route_torch,
        logits,
        None,
        RoutingRule(min(6, count - 1), identity_experts=1),
        local,
        [max(1, tokens - 2)],
    )
    x = normal(tokens, hidden, dtype=dtype)
    gate_up = normal(len(local), 2 * width, hidden, dtype=dtype, deviation=hidden**-0.5)
    down = normal(len(local), hidden, width, dtype=dtype, deviation=width**-0.5)
    actual = experts.run_experts_triton(x, None, gate_up, down, assignment, tokens_per_expert)
    expected = experts.run_experts_torch(x.float(), None, gate_up.float(), down.float(), assignment, tokens_per_expert)
    used = assignment.topk_ids >= 0
    assert_near(actual[used], expected[used], dtype)
    actual[~used] = torch.nan
    for shared in (None, normal(tokens, hidden, dtype=dtype)):
        total = experts.moe_sum_triton(actual, x, assignment, shared)
        assert_near(total, experts.moe_sum_torch(expected, x, assignment, shared), dtype)


@pytest.mark.parametrize(
    ("kind", "hidden", "tokens_per_expert"),
    [
        (None, 128, 1),
        ("int8-channel-plain", 128, 1),
        ("mxfp4", 128, 20),
        ("mxfp4", 1056, 0.6),  # split-K
        *(full_size(kind, 4096, hint) for kind in (None, "fp8-block-group", "mxfp4") for hint in (0.01, 100)),
    ],
)
def test_every_kind_of_expert_gemm_clamps(kind, hidden, tokens_per_expert):
    def stack(rows, columns):
        if not kind:
            return normal(2, rows, columns, dtype=HALF, deviation=columns**-0.5)
        return (random_four_bits if kind == "mxfp4" else random_matrix)(kind, 2, rows, columns)

    width = 512 if hidden == 4096 else 32
    assignment = assign(routing.route_torch, normal(3, 2), None, RoutingRule(1), LocalExperts(range(2)), [3])
    x = normal(3, hidden, dtype=HALF)
    arguments = x, None, stack(2 * width, hidden), stack(hidden, width), assignment, tokens_per_expert
    actual, expected = (
        run(*arguments, clamp=0.3).float() for run in (experts.run_experts_triton, experts.run_experts_torch)
    )
    assert (
        (actual - expected).norm()
        < 0.02 * expected.norm()
        < 0.05 * (experts.run_experts_torch(*arguments) - expected).norm()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, "fp8-block-group"])
@pytest.mark.parametrize(("count", "width", "tokens"), [(3, 256, 99), (70, 256, 99), (3, 2048, 600), (20, 384, 1500)])
def test_the_down_gemm_starts_early_but_reads_only_finished_experts(kind, count, width, tokens, monkeypatch):
    """Most SMs have no last tile of the first GEMM. In a graph they go on at once, to the last call's rows."""
    gate_up, down = random_experts(kind, count, 7168, width)
    local = LocalExperts(range(count))
    assignment = assign(routing.route_torch, normal(tokens, count), None, RoutingRule(2), local, [tokens])
    inputs, outputs = normal(4, tokens, 7168, dtype=HALF), []

    def run(turn):
        return experts.run_experts_triton(inputs[turn], None, gate_up, down, assignment, 100, batch_invariant=True)

    run(0)
    replay = recorded(lambda turn: outputs.append(run(turn)), len(inputs))
    monkeypatch.setattr(experts, "runs_gluon", lambda: False)
    expected = torch.stack([run(turn) for turn in range(len(inputs))])
    for _ in range(200):
        replay()
        assert torch.equal(torch.stack(outputs), expected)


@pytest.mark.gpu
def test_a_rank_whose_experts_get_no_token():
    x, local = normal(200, 256, dtype=HALF), LocalExperts(range(4))
    assignment = assign(routing.route_torch, normal(200, 4), None, RoutingRule(2), local, [0])
    outputs = experts.run_experts_triton(x, None, *(normal(4, 256, k, dtype=HALF) for k in (256, 128)), assignment, 100)
    assert not experts.moe_sum_triton(outputs, x, assignment).any()
