"""Masks on the GPU: inside CUDA graphs, beside drafts, with no host sync and nothing compiled while serving."""

import pytest

from latentserve import Engine, SamplingParams
from tests.injection import injected
from tests.structured.probes import delay_masks
from tests.structured.scenario import run_crowd

from . import probes

pytestmark = pytest.mark.gpu


def test_grammars_hold_among_plain_requests(tmp_path):
    sizes = {"max_running": 16, "max_step_tokens": 256, "kv_tokens": 4096}
    with injected(probes.watch_serving, folder=tmp_path), injected(delay_masks, role="scheduler", log=tmp_path / "log"):
        engine = Engine("demo", device="cuda", dtype="float32", draft_tokens=2, **sizes)
    with engine:
        run_crowd(engine, 96)
        before = engine.stats()
        alone = engine.generate("70015", SamplingParams(temperature=0, regex="[a-z ]+"))
        after = engine.stats()
        run_crowd(engine, 1)  # a plain request, in the row that has just had a mask
    assert "late" in (tmp_path / "log").read_text()
    assert alone.text == "seventy thousand fifteen"
    assert after.decode_steps - before.decode_steps == len(alone.token_ids) - 1, "a row with a mask accepted drafts"
    assert before.mean_accepted_length > 1, "the plain rows accepted none"
    assert set(probes.events(tmp_path, 0)) == {"replay"}
