"""One rank of DeepSeek-V3 at full width, cut to two layers, on dummy weights."""

import numpy as np
import pytest

from latentserve import SamplingParams
from latentserve.launch.tools.bench.engine import _OneRankEngine
from latentserve.launch.tools.bench.shapes import DUMMY_ONLY
from tests.injection import injected
from tests.models.in_process import config_only

from . import probes

pytestmark = pytest.mark.gpu

CONFIG = DUMMY_ONLY["v3-fp8"] | {"num_hidden_layers": 2, "first_k_dense_replace": 1}


@pytest.mark.parametrize("layout", [{"tp": 8}, {"dp": 8}], ids=str)
def test_it_serves_in_graphs_and_routes_about_uniformly(tmp_path, layout):
    sizes = {"max_running": 8, "max_step_tokens": 512, "kv_tokens": 8192, "max_model_len": 4096}
    with injected(probes.watch_serving, folder=tmp_path, forbid_syncs=False):
        engine = _OneRankEngine(config_only(tmp_path, CONFIG), load_format="dummy", draft_tokens=1, **sizes, **layout)
    prompts = np.random.default_rng(0).integers(10, 16_000, (4, 1000)).tolist()
    with engine:
        outputs = engine.generate_batch(prompts, SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
        load = np.array(engine.expert_load().experts)[:, : 256 // layout.get("dp", 1)]
    assert [len(output.token_ids) for output in outputs] == [8] * 4
    print(f"tokens an expert: {load.min()} to {load.max()}, {load.mean():.0f} on average")
    assert load.mean() == pytest.approx(layout.get("dp", 1) * 4000 * 8 / 256, rel=0.1)
    assert load.min() > load.mean() / 3 and load.max() < 2 * load.mean()
    assert set(probes.events(tmp_path, 0)) == {"replay"}
