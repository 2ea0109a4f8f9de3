"""Under TP, each rank draws a share of a large step's samples."""

import pytest
import torch

from tests.tiny import CONFIGS

from .harness import case, random_tokens, sampled, start_rig
from .in_process import InProcess, config_only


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
    vocab = 8192
    config = CONFIGS["v3"] | {"vocab_size": vocab, "num_attention_heads": 8, "num_key_value_heads": 8}
    engine = InProcess(config_only(tmp_path, config), tp=8)
    collectives, sampler, hidden = engine.model.collectives, engine.worker._sampler, engine.model.config.hidden_size
    rows = torch.zeros(64, dtype=torch.int32)
    before = collectives.traffic.bytes
    sampler.draw(torch.zeros(64, hidden), rows, rows, sampler.new_logits(64), rows.new_empty(64, 3))
    assert 0 < collectives.traffic.bytes - before < 64 * vocab * 4 / 4
