"""Logprobs after the temperature, and after the filters."""

import pytest

from latentserve import RequestError
from tests.models.harness import TOLERANCE, sampled
from tests.serving.harness import start_engine
from tests.tiny import reference_logprobs

from .replay import check_logprobs


@pytest.mark.full
def test_they_are_those_of_transformers_processors(server, tiny):
    check_logprobs(server, tiny("v3"))


@pytest.mark.full
def test_with_drafts_and_samples_dealt_to_tp_ranks(tiny):
    with start_engine(tiny("v3"), tp=2, draft_tokens=2) as engine:
        check_logprobs(engine, tiny("v3"))


@pytest.mark.parametrize(("greedy", "heat"), [({"temperature": 0}, 1), ({"temperature": 2.0, "top_k": 1}, 2)])
def test_greedy_tokens(server, tiny, greedy, heat):
    own = reference_logprobs(tiny("v3"), [5, 6])
    drawn = server.generate([5, 6], sampled(1, logprobs_after="filters", prompt_logprobs=0, **greedy))
    assert drawn.logprobs == [0] and drawn.top_logprobs == [{own[1].argmax().item(): 0}]
    assert drawn.prompt_logprobs == pytest.approx([own[0, 6].item()], abs=TOLERANCE)
    scaled = server.generate([5, 6], sampled(1, logprobs_after="temperature", **greedy))
    assert scaled.logprobs == pytest.approx([(own[1] / heat).log_softmax(0).max().item()], abs=TOLERANCE)


def test_an_unknown_stage_is_refused(server):
    with pytest.raises(RequestError, match=r"^logprobs_after: .*penalties"):
        server.generate([5], sampled(1, logprobs_after="penalties"))
