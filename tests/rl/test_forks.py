"""Samples of one prompt compute it once."""

import pytest

from tests.injection import injected
from tests.models import probes
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.serving.harness import start_engine

from .replay import check_forks


def test_forks_match_transformers(server, tiny):
    check_forks(server, tiny("v3"))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["llama3", "v3"])
def test_more_forks_than_tokens_are_dealt_to_tp_ranks(tiny, kind):
    with injected(probes.poison_unwritten_kv, page_size=16):
        engine = start_engine(tiny(kind), tp=2)
    with engine:
        check_forks(engine, tiny(kind), routed_experts=False)
        prompt, params = random_tokens(3, "short"), sampled(3, n=20)
        before = engine.stats().cached_tokens
        samples = engine.generate(prompt, params).samples
        assert engine.stats().cached_tokens - before == 19 * 3
        for sample in samples:
            assert_matches_reference(tiny(kind), prompt, params, sample)
        alone = engine.generate(prompt, sampled(3, n=20, prompt_logprobs=0)).samples  # scored prompts do not fork
        assert [sample.token_ids for sample in alone] == [sample.token_ids for sample in samples]
