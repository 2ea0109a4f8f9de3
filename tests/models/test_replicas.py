"""Replicas with unequal work. The rig holds each answer against transformers, and the ranks' collectives
against each other's."""

import pytest

from .harness import case, random_tokens, sampled, start_rig

CASES = [
    case("v3", 1, 2, 2),
    case("v3", 2, 2, 4, full=True),
    case("v3", 1, 2, 1, full=True),
    case("v3", 2, 2, 2, full=True),
    case("granite", 2, 2, 4, full=True),
]


@pytest.fixture(scope="module", params=CASES)
def rig(request, tiny, tmp_path_factory):
    kind, *layout = request.param
    with start_rig(tiny(kind), tmp_path_factory.mktemp("probes"), *layout, max_step_tokens=40) as rig:
        yield rig


def live_counts(rig):
    return [step.live for step in rig.steps()[0]]


def test_one_request_beside_an_idle_replica(rig):
    """At ep 4, a lone token's three experts also leave at least one rank with none."""
    rig.run((random_tokens(11, seed=1), sampled(4, prompt_logprobs=2)))
    assert live_counts(rig) == [[11, 0], [1, 0], [1, 0], [1, 0]]


def test_one_replica_finishes_long_before_the_other(rig):
    rig.run((random_tokens(5, seed=2), sampled(1)), (random_tokens(5, seed=3), sampled(50)))
    assert live_counts(rig) == [[5, 5]] + [[0, 1]] * 49


def test_one_replica_decodes_while_the_other_prefills(rig):
    rig.run((random_tokens(3, seed=4), sampled(5)), (random_tokens(155, seed=5), sampled(2, prompt_logprobs=0)))
    assert live_counts(rig) == [[3, 40], [1, 40], [1, 40], [1, 35], [1, 1]]


def test_token_counts_of_one_and_seven(rig):
    rig.run(*((random_tokens(size, seed=6), sampled(2, prompt_logprobs=1)) for size in (1, 7)))
    assert live_counts(rig) == [[1, 7], [1, 1]]


def test_the_same_prompt_gives_the_same_answer_on_each_replica(rig):
    first, second = rig.run(*[(random_tokens(21, seed=7), sampled(10))] * 2)
    assert live_counts(rig)[0] == [21, 21]
    assert first.token_ids == second.token_ids
