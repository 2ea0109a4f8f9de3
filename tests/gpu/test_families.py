"""The other families on the GPU, with CUDA graphs."""

import pytest

from tests.injection import injected

from . import probes
from .test_small_models import check_fp32_logprobs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "dp"),
    [
        ("longcat", 1),
        ("longcat", 2),
        ("deepseek-moe", 1),
        ("glm4", 1),
        ("command-r-plus", 1),
        ("dbrx", 1),
        pytest.param("mistral-small-4", 1, marks=pytest.mark.full),
    ],
)
def test_fp32_logprobs_match_transformers(kind, dp, tmp_path):
    check_fp32_logprobs(kind, dp, tmp_path)


def test_a_slow_shortcut_is_waited_for(tmp_path):
    with injected(probes.delay_side_stream):
        check_fp32_logprobs("longcat", 1, tmp_path)
