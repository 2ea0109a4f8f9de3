"""Sparse models give transformers' logprobs through real processes, on prompts of up to eight times `index_topk`."""

import pytest

from tests.models.harness import case, start_rig
from tests.models.test_layouts import STEP_TOKENS, check_under_pressure

CASES = [
    case("v32", 1, 1, 1, full=True),
    case("v32", 2, 1, 1),
    case("v32", 1, 2, 2, full=True),
    case("glm", 1, 1, 1, full=True),
    case("glm", 2, 1, 1, full=True),
    case("glm", 1, 2, 2),
]


@pytest.mark.parametrize("setup", CASES)
def test_logprobs_match_transformers(sparse, tmp_path, setup):
    kind, *layout = setup
    with start_rig(sparse(kind), tmp_path, *layout, max_step_tokens=STEP_TOKENS, kv_tokens=320) as rig:
        check_under_pressure(rig)
