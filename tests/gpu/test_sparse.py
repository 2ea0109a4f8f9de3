"""Sparse attention on the GPU: inside CUDA graphs, with no host sync and nothing compiled while serving."""

import pytest

from latentserve import Engine
from tests.injection import injected
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.sparse.tiny import TOP_K, write_sparse

from . import probes

pytestmark = pytest.mark.gpu


def test_fp32_logprobs_match_transformers_with_shared_selections_and_drafts(tmp_path):
    """At so high a temperature the shared noise decides, and many of a random model's drafts are accepted."""
    folder, stem = write_sparse("glm", tmp_path / "model"), random_tokens(6 * TOP_K, seed=0)
    prompts = [stem[:shared] + random_tokens(own, seed=own) for shared in (0, len(stem)) for own in (1, 20, 50)]
    params = [sampled(20, seed=index, temperature=6.0) for index in range(len(prompts))]
    sizes = {"max_running": 4, "max_step_tokens": 96, "kv_tokens": 256, "page_size": 16, "max_model_len": 216}
    with injected(probes.watch_serving, folder=tmp_path):
        engine = Engine(folder, device="cuda", dtype="float32", draft_tokens=2, **sizes)
    with engine:
        engine.generate(stem, sampled(1))
        outputs, stats = engine.generate_batch(prompts, params), engine.stats()
    for request in zip(prompts, params, outputs, strict=True):
        assert_matches_reference(folder, *request)
    assert stats.cached_tokens and stats.mean_accepted_length > 1.2
    assert set(probes.events(tmp_path, 0)) == {"replay"}
