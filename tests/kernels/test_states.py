"""Per-request state and KDA: rings, runs, copies, and the recurrence in both of its forms."""

import numpy as np
import pytest
import torch

from latentserve.kernels import delta_rule, history, kda_terms, states
from latentserve.kernels.history import History
from latentserve.kernels.norm import Norm
from latentserve.runtime.messages import Chunk
from latentserve.runtime.worker.arrangement import runs_of

from .steps import history_of, step_of
from .support import DEVICE, HALF, assert_near, each_dtype, full_size, ints, normal


def assert_keeps_last_tokens(rings, sequences):
    assert rings[0].isnan().all()
    for ring, sequence in zip(rings[1:], sequences, strict=True):
        last = torch.arange(len(sequence))[-len(ring) :]
        assert ring[last % len(ring)].equal(sequence[last])


@pytest.mark.parametrize("remember", [history.remember_triton, history.remember_torch])
def test_a_ring_keeps_each_row_s_last_tokens(remember):
    step, sequences = history_of([(9, 2), (0, 1), (3, 12), (0, 5)], 5, 24)
    remember(step)
    assert_keeps_last_tokens(step.ring, sequences)


@pytest.mark.parametrize("begin", [states.begin_runs_triton, states.begin_runs_torch])
def test_a_decode_run_settles_to_its_start_and_a_chunk_to_its_end(begin):
    chunks = [(Chunk(3, 0, [0] * 4, True, []), 6), (Chunk(4, 32, [0] * 5, True, []), 10)]
    table = ints(np.pad(runs_of(np.array([1, 2]), 3, chunks, in_blocks=False)[0], ((0, 1), (0, 0))))
    slots = ints([[-7, 1], [8, 1], [20, 1], [99, 1], [30, 1]])
    begin(table, step_of([(10, 3), (20, 3), (0, 4), (32, 5)]).positions, slots[:, 0])
    assert table[:, states.UNSETTLED.value].tolist() == [2, 0, 0, 2, 0]
    assert slots.tolist() == [[-7, 1], [10, 1], [20, 1], [4, 1], [37, 1]]


@pytest.mark.parametrize("copy", [states.copy_states_triton, states.copy_states_torch])
def test_a_state_that_is_settled_past_the_limit_is_not_copied(copy, monkeypatch):
    monkeypatch.setattr(states, "MOST_COPY_PROGRAMS", 2)
    slots = torch.randint(100, (5, 2 * states.COPY_WORDS + 64), dtype=torch.int32, device=DEVICE)
    slots[:, 0] = ints([0, 16, 17, 0, 0])
    expected = slots[[0, 1, 2, 1, 4]]
    copy(slots, ints([[3, 1, 16], [4, 2, 16]]))
    assert slots.equal(expected)


def kda_rule(heads, width, lower_bound):
    return kda_terms.KdaRule(
        convolution=normal(3 * heads * width, 4, deviation=0.5),
        decay_bias=normal(heads * width, deviation=5) - 3,
        log_rate=normal(heads),
        lower_bound=lower_bound,
    )


@each_dtype
@pytest.mark.parametrize(("heads", "width", "lower_bound"), [(5, 12, 0.0), (2, 16, -5.0), full_size(8, 128, -5.0)])
def test_terms(dtype, heads, width, lower_bound):
    inputs, _ = history_of([(1, 1), (40, 2), (0, 4)], 4, 3 * heads * width, dtype)
    decays, betas = normal(9, 2, heads * width, dtype=dtype)[:, 0], normal(9, 2 * heads, dtype=dtype)[:, heads:]
    arguments = inputs, decays, betas, kda_rule(heads, width, lower_bound)
    actual, expected = kda_terms.kda_terms_triton(*arguments), kda_terms.kda_terms_torch(*arguments)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    log_decays = (each[..., 3 * width : 4 * width] for each in (actual, expected))
    torch.testing.assert_close(*log_decays, rtol=1e-4, atol=0)  # the smallest ones make the longest memories


@each_dtype
@pytest.mark.parametrize(("heads", "width"), [(5, 12), (6, 128)])
def test_gated_norm_gives_zeros_for_padding_and_fills_both_rings(dtype, heads, width):
    runs = [(1, 1), (40, 2), (0, 4)]
    inputs, all_inputs = history_of(runs, 4, 3 * heads * width, dtype)
    terms, all_terms = history_of(runs, 1, heads * (4 * width + kda_terms.TAIL.value))
    x, gates = normal(9, heads, width), normal(9, 2, heads * width, dtype=dtype)[:, 1]
    x[7:] = torch.nan
    arguments = x, gates, Norm(normal(width, dtype=dtype), 1e-5), inputs, terms
    actual = kda_terms.gated_norm_triton(*arguments)
    assert_keeps_last_tokens(inputs.ring, all_inputs)
    assert_keeps_last_tokens(terms.ring, all_terms)
    assert_near(actual, kda_terms.gated_norm_torch(*arguments))
    assert not actual[7:].any()


def random_terms(tokens, heads, width):
    """Keys that are nearly parallel and decays from none to total, which are the hard cases for the chunked form."""
    q, v = normal(2, tokens, heads, width)
    k = torch.nn.functional.normalize(normal(heads, width) + 0.3 * normal(tokens, heads, width), dim=2)
    log_decay = -(normal(heads, width, deviation=3) - 3 + normal(tokens, heads, width)).exp().clamp(max=60)
    beta = (2 + normal(tokens, heads, 1)).sigmoid().expand(-1, -1, kda_terms.TAIL.value)
    return torch.cat([q, k, v, log_decay, beta], dim=2).flatten(1)


def recur(run, terms, state, decodes, chunks, *, in_blocks, exact=True):
    """(outputs, states) of a step whose rows all have 2 unsettled tokens, unless they start at 0."""
    spans = [(start, 3) for start in decodes] + chunks
    firsts = np.cumsum([0, *(size for _, size in spans)]).tolist()
    prompts = [
        (Chunk(row + 1, spans[row][0], [0] * spans[row][1], True, []), firsts[row])
        for row in range(len(decodes), len(spans))
    ]
    table, blocks = (
        ints(np.pad(each, ((0, 1), (0, 0))))
        for each in runs_of(np.arange(1, len(decodes) + 1), 3, prompts, in_blocks=in_blocks)
    )
    table[: len(spans), states.UNSETTLED.value] = ints([2 * (start > 0) for start, _ in spans])
    own, ring = terms[: firsts[-1] + 2].clone(), terms[-5 * (1 + len(spans)) :].unflatten(0, (-1, 5))
    state = state.clone()
    out = run(History(own, ring, step_of(spans)), state, states.Runs(table, blocks), exact)
    return out[: firsts[-1]], state


@pytest.mark.parametrize(
    ("heads", "width", "long", "in_blocks", "exact"),
    [
        (1, 24, 35, True, True),
        (2, 16, 18, False, True),
        full_size(8, 128, 1000, True, True),
        full_size(8, 128, 1000, True, False),
    ],
)
def test_the_recurrence(heads, width, long, in_blocks, exact):
    terms, state = random_terms(long + 60, heads, width), normal(6, heads, width, width)
    state[[3, 5]] = torch.nan  # rows that start afresh
    step = terms, state, [7, 31], [(0, 2), (48, long), (0, 17)]
    actual = recur(delta_rule.delta_rule_triton, *step, in_blocks=in_blocks, exact=exact)
    expected = recur(delta_rule.delta_rule_torch, *step, in_blocks=False)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, torch.float32 if exact else HALF)
    assert actual[1][0].equal(state[0])


def test_a_decode_run_leaves_its_own_tokens_out_of_the_state():
    terms, state = random_terms(20, 1, 16), normal(2, 1, 16, 16)
    _, first = recur(delta_rule.delta_rule_triton, terms, state, [7], [], in_blocks=False)
    terms[:3] *= 0.5
    _, second = recur(delta_rule.delta_rule_triton, terms, state, [7], [], in_blocks=False)
    assert first.equal(second) and not first.equal(state)
