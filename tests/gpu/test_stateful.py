"""Models with per-request state on the GPU: in CUDA graphs, with no host sync and nothing compiled while serving."""

import pytest

from latentserve import Engine
from tests.injection import injected
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.stateful.test_rounding import CUT, check_accuracy
from tests.stateful.tiny import STATEFUL, write_stateful

from . import probes

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


@pytest.mark.parametrize("kind", STATEFUL)
def test_fp32_logprobs_match_transformers_with_snapshots_and_drafts(tmp_path, kind):
    folder, stem = write_stateful(kind, tmp_path / "model"), random_tokens(301, seed=0)
    prompts = [stem[:shared] + random_tokens(own, seed=own) for shared in (0, len(stem)) for own in (1, 20, 70)]
    params = [sampled(30, seed=index, temperature=6.0) for index in range(len(prompts))]
    sizes = {"max_running": 4, "max_step_tokens": 160, "kv_tokens": 1024, "max_model_len": 512}
    drafts = 0 if kind == "kimi-linear" else 2
    with injected(probes.watch_serving, folder=tmp_path):
        engine = Engine(folder, device="cuda", dtype="float32", draft_tokens=drafts, **sizes)
    with engine:
        engine.generate(stem, sampled(1))
        outputs, stats = engine.generate_batch(prompts, params), engine.stats()
    for request in zip(prompts, params, outputs, strict=True):
        assert_matches_reference(folder, *request)
    assert stats.cached_tokens >= 3 * 256 and (not drafts or stats.mean_accepted_length > 1.2)
    assert set(probes.events(tmp_path, 0)) == {"replay"}


@pytest.mark.parametrize("kind", CUT)
def test_error_at_full_width_is_at_most_twice_the_reference_s_own(tmp_path, kind):
    """Four layers, 16 experts and a small vocabulary. The prompt is long enough for the indexers to choose.

    V4's compressors and shared experts take the side stream.
    """
    cut = {"n_routed_experts": 16, "vocab_size": 16160}
    with injected(probes.delay_side_stream):
        check_accuracy(kind, tmp_path, cut, 3000, 200, "cuda", max_running=4, max_step_tokens=2048, kv_tokens=8192)
