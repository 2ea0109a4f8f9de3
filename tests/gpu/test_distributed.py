"""All-to-all dispatch, moving experts, new weights and sleep, with CUDA graphs and NCCL."""

import pytest

from latentserve import Engine
from tests.distributed import scenarios
from tests.formats.harness import assert_spells_numbers, write_demo
from tests.injection import injected
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.tiny import write_tiny

from . import probes

pytestmark = pytest.mark.gpu

SIZES = {"max_running": 4, "max_step_tokens": 128, "kv_tokens": 2048, "page_size": 16}
EVERYTHING = {"moe_dispatch": "all-to-all", "dense_tp": 1}


def start(folder, logs, dtype="float32", **options):
    with injected(probes.watch_serving, folder=logs, forbid_syncs=False):
        return Engine(folder, device="cuda", dtype=dtype, share_gpu=True, quiet=True, **SIZES | options)


@pytest.mark.parametrize("kind", ["v3", "longcat"])
@pytest.mark.parametrize(("tp", "dp"), [(1, 2), (2, 2)])
def test_logprobs_match_before_and_after_experts_move(kind, tp, dp, tmp_path):
    folder = scenarios.write_skewed(kind, tmp_path / "model")
    with start(folder, tmp_path, tp=tp, dp=dp, redundant_experts=2 * tp * dp, **EVERYTHING) as engine:
        scenarios.check(engine, folder, count=2, tokens=3)
        before = engine.expert_load().imbalance
        assert engine.rebalance_experts()
        scenarios.check(engine, folder, count=3, tokens=3)
        request = random_tokens(170, 0), sampled(2)  # its second chunk has a prefix
        assert_matches_reference(folder, *request, engine.generate(*request))
        assert engine.expert_load().imbalance < before - 0.2
        if dp * tp == 2:  # graphs that hold collectives are dropped and captured again
            engine.sleep()
            engine.wake()
            engine.update_weights(folder)
            scenarios.check(engine, folder, count=1, tokens=3)
    for rank in range(tp * dp):
        assert set(probes.events(tmp_path, rank)) == {"replay"}


@pytest.mark.parametrize("exact", [False, True], ids=["padded dispatch", "exact dispatch"])
def test_fp8_tokens_travel(tmp_path, exact):
    written = write_demo(tmp_path / "model", "fp8-at-load")
    options = written.options | EVERYTHING | {"no_cuda_graphs": exact}
    with start(written.folder, tmp_path, "bfloat16", dp=2, max_running=32, **options) as engine:
        assert_spells_numbers(engine, 50)


def test_new_weights_reach_the_graphs_and_sleep_gives_back_memory(tmp_path):
    old, new = (write_tiny("v3", tmp_path / str(seed), seed) for seed in (0, 1))

    def memory():
        return int((tmp_path / "reserved").read_text())

    with injected(probes.log_reserved_memory, path=tmp_path / "reserved"):
        engine = start(old, tmp_path, kv_tokens=4_000_000)
    with engine:
        scenarios.check_new_weights(engine, old, new, per_call=20)
        awake, asleep = memory(), []
        scenarios.check_sleep(engine, old, 400, lambda: asleep.append(memory()))
        print(f"reserved: {awake / 1e6:.0f} MB awake, {asleep[0] / 1e6:.0f} MB asleep, {memory() / 1e6:.0f} MB again")
        assert asleep[0] < 0.2 * awake and memory() == pytest.approx(awake, rel=0.1)
        engine.update_weights(new)
        scenarios.check(engine, new)
    assert set(probes.events(tmp_path, 0)) == {"replay"}
