"""What a trainer asks of rollouts, inside CUDA graphs, with no host sync and nothing compiled while serving."""

import pytest

from latentserve import Engine
from tests.injection import injected
from tests.rl.replay import SIZES, check_embeds, check_forks, check_logprobs, check_rollouts

from . import probes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", [{"draft_tokens": 2}, {"dp": 2}], ids=["drafts", "packed"])
def test_rollouts_match_transformers(tiny, tmp_path, layout):
    folder = tiny("v3")
    options = {"dtype": "float32", "share_gpu": True, "return_routed_experts": True}
    with injected(probes.watch_serving, folder=tmp_path):
        engine = Engine(folder, device="cuda", **options, **SIZES, **layout)
    with engine:
        check_rollouts(engine, folder)
        check_logprobs(engine, folder)
        check_embeds(engine, folder)
        if "draft_tokens" not in layout:
            check_forks(engine, folder)
    for rank in range(layout.get("dp", 1)):
        assert set(probes.events(tmp_path, rank)) == {"replay"}
