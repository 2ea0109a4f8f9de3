"""What an RL trainer does to a running engine, and rebalancing."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from latentserve import Client, EngineError, RequestError
from tests.formats.harness import write_wide
from tests.models.harness import assert_matches_reference, case, random_tokens, sampled
from tests.serving.harness import is_idle, start_engine, wait_for
from tests.tiny import write_tiny

from .scenarios import check, check_new_weights, check_rebalancing, check_sleep, tensors_of, write_skewed

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def engine(tiny):
    with start_engine(tiny("v3"), tp=2, redundant_experts=2) as engine:
        yield engine


def test_new_weights_from_a_folder_and_one_tensor_a_call_after_experts_have_moved(engine, tiny, tmp_path):
    check(engine, tiny("v3"))
    assert engine.rebalance_experts()
    check_new_weights(engine, tiny("v3"), write_tiny("v3", tmp_path, seed=1), per_call=1)


def test_wrong_weights_are_refused_whole(engine, tiny, tmp_path):
    other = dict(tensors_of(write_tiny("v3", tmp_path / "other", seed=1)))
    for wrong, message in (
        (other | {NORM: torch.ones(3)}, f"{NORM} has shape"),
        (other | {NORM: other[NORM].int()}, f"{NORM} is I32"),
        (other | {"module.norm.weight": other[NORM]}, "does not use: module.norm.weight"),
        ({NORM: [1.0]}, "not a tensor"),
        ({NORM: other[NORM].to("meta")}, "not a tensor with all its values"),
        (write_tiny("v3", tmp_path / "scaled", routed_scaling_factor=7.0), "another routed_scaling_factor"),
        (tmp_path / "nowhere", "nowhere has no .safetensors"),
        (write_tiny("v3", tmp_path / "short", num_hidden_layers=1, num_nextn_predict_layers=0), "lacks tensors"),
    ):
        with pytest.raises(RequestError, match=f"^weights: .*{message}"):
            engine.update_weights(wrong)
    check(engine, tiny("v3"))


def test_pause_holds_requests_and_abort_returns_what_they_have(engine, tiny):
    prompt, params = random_tokens(9, 0), sampled(400)
    with ThreadPoolExecutor(1) as pool:
        running, before = pool.submit(engine.generate, prompt, params), engine.stats().generated_tokens
        wait_for(lambda: engine.stats().generated_tokens > before + 2)
        engine.pause()
        paused = engine.stats()
        engine.expert_load()  # a round trip to the workers, behind any step that was wrongly planned
        assert paused.paused and paused.running == 1 and engine.stats().steps == paused.steps
        engine.abort()
        output = running.result()
        held = pool.submit(check, engine, tiny("v3"))
        wait_for(lambda: engine.stats().waiting == 3)
        engine.resume()
        held.result()
    assert output.finish_reason == "abort" and len(output.token_ids) == paused.generated_tokens - before
    assert_matches_reference(tiny("v3"), prompt, params, output)
    assert is_idle(engine.stats())


def test_a_request_goes_on_after_sleep(engine, tiny):
    check_sleep(engine, tiny("v3"))


def test_load_counts_each_routed_token_once(engine, tiny):
    engine.flush_cache()
    assert not engine.stats().kv_tokens_cached
    engine.rebalance_experts()
    engine.generate(random_tokens(50, 0), sampled(5))
    load = engine.expert_load()
    config = json.loads((tiny("v3") / "config.json").read_text())
    layers = config["num_hidden_layers"] - config["first_k_dense_replace"]
    assert [sum(layer) for layer in load.experts] == [54 * config["num_experts_per_tok"]] * layers


@pytest.mark.full
@pytest.mark.parametrize(
    "setup", [case("v3", 1, 4, "all-to-all"), case("v3", 4, 1, "gather"), case("longcat", 2, 2, "all-to-all")]
)
def test_rebalancing_evens_out_a_skewed_load_and_changes_no_output(setup, tmp_path):
    kind, tp, dp, dispatch = setup
    folder = write_skewed(kind, tmp_path)
    with start_engine(folder, tp=tp, dp=dp, moe_dispatch=dispatch, redundant_experts=8) as engine:
        check_rebalancing(engine, folder)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["fp8-block", "fp8-at-load", "fp8-tensor-static"])
def test_new_quantised_weights_one_tensor_a_call_equal_a_fresh_engine(kind, tmp_path):
    old, new = write_wide(tmp_path / "old", kind), write_wide(tmp_path / "new", kind, seed=1)

    def scores(engine):
        outputs = (engine.generate(random_tokens(size, size), sampled(4, prompt_logprobs=0)) for size in (1, 40))
        return [(out.token_ids, out.logprobs, out.top_logprobs, out.prompt_logprobs) for out in outputs]

    with start_engine(new.folder, **new.options) as fresh:
        expected = scores(fresh)
    with start_engine(old.folder, **old.options) as engine:
        assert scores(engine)[1] != expected[1]
        for item in tensors_of(new.folder):
            engine.update_weights([item])
        assert scores(engine) == expected


@pytest.mark.full
def test_a_public_socket_needs_the_flag(tiny, tmp_path):
    with start_engine(tiny("v3"), endpoint=f"ipc://{tmp_path}/socket") as engine, Client(engine.endpoint) as client:
        for name in ("pause", "resume", "sleep", "wake", "flush_cache", "rebalance_experts"):
            with pytest.raises(RequestError, match="--allow-admin"):
                getattr(client, name)()
        with pytest.raises(RequestError, match="--allow-admin"):
            client.update_weights(tiny("v3"))
        check(client, tiny("v3"))
        assert client.expert_load().imbalance == 1


@pytest.mark.full
def test_commands_behind_a_stuck_step_neither_hide_it_nor_get_lost(tiny, caplog):
    def stop_worker_in_a_step():
        [worker] = [process for process in engine.stats().processes if process.role == "worker"]
        os.kill(worker.pid, signal.SIGSTOP)
        running = pool.submit(engine.generate, [1], sampled(4))
        wait_for(lambda: engine.stats().stalled_seconds)
        return worker.pid, running

    with ThreadPoolExecutor(2) as pool, start_engine(tiny("v3"), max_restarts=3, step_timeout=3) as engine:
        pid, running = stop_worker_in_a_step()
        pausing = pool.submit(engine.pause)
        wait_for(lambda: engine.stats().paused)
        os.kill(pid, signal.SIGKILL)
        pausing.result()
        engine.resume()
        running.result()

        # To report its stack the worker is let go on, and may then take the update just before it is killed.
        _, running = stop_worker_in_a_step()
        try:
            engine.update_weights({NORM: torch.zeros_like(dict(tensors_of(tiny("v3")))[NORM])})
        except (RequestError, EngineError):
            report = caplog.text + str(engine._supervisor.stop_reason)
        else:
            report = wait_for(lambda: engine._supervisor.stop_reason)
            assert "would lose the weights" in report
        assert "more than --step-timeout, 3 s" in report
