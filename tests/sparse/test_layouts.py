"""Sparse models give transformers' logprobs through real processes, on prompts of up to eight times `index_topk`."""

import pytest

from latentserve import Engine
from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.main import run_command
from tests.models.harness import assert_matches_reference, case, random_tokens, sampled, start_rig
from tests.models.test_layouts import STEP_TOKENS, check_under_pressure
from tests.tiny import reference_model

from .tiny import SPARSE, TOP_K, write_sparse

BASIC = [(kind, *layout) for kind in SPARSE for layout in [(1, 1, 1), (2, 1, 1), (1, 2, 2)]]
CASES = [
    *(case(*setup, "gather", full=setup != ("glm", 1, 2, 2)) for setup in BASIC),
    case("v32", 3, 1, 1, "gather", full=True),
    case("glm", 2, 2, 4, "all-to-all", full=True),
]


@pytest.mark.parametrize("setup", CASES)
def test_logprobs_match_transformers(sparse, tmp_path, setup):
    kind, *layout, dispatch = setup
    sizes = {"max_step_tokens": STEP_TOKENS, "kv_tokens": 320}
    with start_rig(sparse(kind), tmp_path, *layout, moe_dispatch=dispatch, **sizes) as rig:
        check_under_pressure(rig)


@pytest.mark.full
def test_weights_that_transformers_saved_replace_the_indexer_s_too(sparse, tmp_path):
    trained, prompt = write_sparse("glm", tmp_path / "trained", seed=1), random_tokens(4 * TOP_K, seed=0)
    reference_model(str(trained)).save_pretrained(tmp_path / "saved")
    with Engine(sparse("glm"), device="cpu", tp=2, quiet=True, allow_admin=True) as engine:
        assert_matches_reference(sparse("glm"), prompt, sampled(4), engine.generate(prompt, sampled(4)))
        engine.update_weights(tmp_path / "saved")
        assert_matches_reference(trained, prompt, sampled(4), engine.generate(prompt, sampled(4)))


@pytest.mark.full
def test_verify_passes_on_the_first_layers(sparse):
    """It raises if the logprobs differ."""
    options = ["--device", "cpu", "--tp", "2", "--reference", "transformers", "--layers", "3"]
    run_command(parse(["verify", str(sparse("glm")), *options]))
