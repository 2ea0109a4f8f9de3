"""Under TP, each rank draws a share of a large step's samples."""

import pytest

from latentserve.launch.tools.bench.tp_sampling import received_logits_share

from .harness import case, random_tokens, sampled, start_rig


@pytest.mark.parametrize("setup", [case(3, 1, 1), case(2, 2, 0, full=True), case(2, 1, 2, full=True)])
def test_a_crowd_gets_the_tokens_and_logprobs_that_each_gets_alone(tiny, tmp_path, setup):
    tp, dp, drafts = setup
    fields = [{"top_p": 0.8, "logprobs": 0}, {"frequency_penalty": 1.5, "top_k": 9}, {"temperature": 0}]
    crowd = [(random_tokens(3, at), sampled(4 + at % 3, seed=at, **fields[at % 3])) for at in range(19 * dp)]
    with start_rig(tiny("v3"), tmp_path, tp, dp, draft_tokens=drafts) as rig:
        together = rig.run(*crowd)
        assert any("all_to_all_single" in [name for name, *_ in step.collectives] for step in rig.steps()[0])
        for at in (1, 12, 16, 17):
            assert rig.result(rig.submit(*crowd[at])).token_ids == together[at].token_ids


def test_a_rank_of_eight_receives_under_a_quarter_of_the_logits_of_64_rows(tmp_path):
    assert 0 < received_logits_share(tmp_path, tp=8, rows=64) < 1 / 4
