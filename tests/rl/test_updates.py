"""New weights into a running server with two replicas."""

import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from latentserve import Client, EngineError, RequestError, WeightSender
from latentserve.demo import CHECKPOINT
from latentserve.launch.trainer_tensors import in_buckets
from latentserve.protocol import BeginUpdate, EndUpdate, JoinGroup, SendWeights
from tests.distributed.scenarios import check
from tests.injection import injected
from tests.models.harness import sampled
from tests.serving.harness import run, start_engine, wait_for

from . import probes
from .scenarios import check_death, check_update, scores, stacked, trainer

NORM = "model.norm.weight"


def test_a_trainer_broadcasts_and_then_dies_inside_a_bucket(server, fresh, tiny, other):
    with trainer(server.endpoint) as send:
        check_update(server, send, "broadcast", tiny("v3"), other, fresh)
        check_death(server, send, "broadcast", "in a bucket", tiny("v3"), other, fresh)


@pytest.mark.full
@pytest.mark.parametrize("via", ["broadcast", "files"])
def test_a_trainer_dies_between_buckets_and_the_next_takes_over(via, server, fresh, tiny, other):
    with trainer(server.endpoint) as send:
        check_death(server, send, via, "between buckets", tiny("v3"), other, fresh)
    with trainer(server.endpoint) as send:
        check_update(server, send, via, tiny("v3"), other, fresh)


@pytest.mark.full
def test_dtensors_reach_a_server_and_an_engine_inside_the_job(server, tiny, other):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    job = run(*torchrun, "-m", "tests.rl.sharded_trainer", tiny("v3"), other, server.endpoint)
    assert job.returncode == 0, job.stderr
    assert check(server, other)[0].weight_versions == {0: "sharded"}


def test_an_output_says_which_versions_made_its_tokens(server, other):
    with ThreadPoolExecutor(1) as pool, WeightSender(server) as sender:
        before = server.stats().generated_tokens
        running = pool.submit(server.generate, [1], sampled(400))
        wait_for(lambda: server.stats().generated_tokens > before)
        server.pause()
        old = server.stats().generated_tokens - before
        sender.send(stacked(other))
        server.resume()
        wait_for(lambda: server.stats().generated_tokens > before + old)
        with Client(server.endpoint) as admin:
            admin.abort_all()
        output = running.result()
    assert output.finish_reason == "abort" and output.weight_versions == {0: "0", old: "1"}
    check(server, other)


def test_one_request_is_aborted_by_its_id(server):
    server.pause()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(server.generate, [1], sampled(2), request_id=name) for name in "ab"]
        wait_for(lambda: server.stats().waiting == 2)
        server.abort("a")
        assert calls[0].result().finish_reason == "abort"
        server.resume()
        assert calls[1].result().finish_reason == "length"


def test_requests_wait_while_an_update_is_open(server, other):
    def tensors():
        yield from list(stacked(other).items())[:30]
        waiting.append(pool.submit(check, server, other, 1))
        steps = wait_for(lambda: (stats := server.stats()).waiting and stats).steps
        with Client(server.endpoint) as second, pytest.raises(RequestError, match="another client's update"):
            second.update_weights(other)
        with pytest.raises(RequestError, match="is open"):
            server.sleep()
        assert server.stats().weights == "updating" and server.stats().steps == steps
        yield from list(stacked(other).items())[30:]

    waiting = []
    with ThreadPoolExecutor(1) as pool, WeightSender(server, bucket_bytes=4096) as sender:
        sender.send(tensors())
        waiting[0].result()


def test_a_wrong_mapping_changes_nothing_and_wrong_pairs_stop_the_requests(server, fresh, tiny, other):
    new = stacked(other)
    without = {name: tensor for name, tensor in new.items() if name != NORM}
    with WeightSender(server, bucket_bytes=20_000) as sender:
        for wrong, message in (without, f"lacks {NORM}"), (without | {NORM: torch.ones(3)}, f"{NORM} has shape"):
            with pytest.raises(RequestError, match=message):
                sender.send(wrong)
            assert scores(server) == fresh
            with pytest.raises(RequestError, match=message):
                sender.send(wrong.items())
            sender.send({NORM: new[NORM]}, partial=True)  # it mends nothing
            with pytest.raises(RequestError, match=f"failed halfway .*{message}"):
                server.generate([1])
            sender.send(stacked(tiny("v3")))
            assert scores(server) == fresh


def test_any_error_comes_after_the_gathers(server, other, tmp_path):
    pairs = iter(stacked(other).items())
    with pytest.raises(FileNotFoundError):
        WeightSender(server, "files", folder=tmp_path / "absent", bucket_bytes=4096).send(pairs)
    assert next(pairs, None) is None and server.stats().weights == "ready"


def test_bad_commands_are_refused(server, fresh):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        group = {"name": "g", "host": "127.0.0.1", "port": unused.getsockname()[1], "timeout": 0.2}
        for action, message in (
            (JoinGroup(0, **group, world_size=3, backend="gloo"), "no trainer answers"),
            (JoinGroup(0, **group, world_size=2, backend="gloo"), "2 workers do not fit"),
            (JoinGroup(0, **group, world_size=3, backend="nccl"), "only join with gloo"),
            (EndUpdate(0), "no open update"),
        ):
            with pytest.raises(RequestError, match=message):
                server._run("_command", action, 60)
    for source, message in ({"group": "g"}, "in no group"), ({"cuda_ipc": bytes(64)}, "runs on GPUs"):
        server._run("_command", BeginUpdate(0), 60)
        with pytest.raises(RequestError, match=message):
            server._run("_command", SendWeights(0, **source), 60)
    assert scores(server) == fresh


def test_buckets_are_bounded_by_the_largest_matrix(other):
    tensors = stacked(other)
    largest = max(tensor.nbytes for tensor in tensors.values() if tensor.dim() < 3)
    sizes = [sum(each.nbytes for each in bucket.values()) for bucket in in_buckets(tensors.items(), largest // 2)]
    assert max(sizes) == largest < max(tensor.nbytes for tensor in tensors.values())
    assert sum(sizes) == sum(tensor.nbytes for tensor in tensors.values())


def test_dropped_weights_come_back_by_an_update_between_the_two_wakings(server, other):
    server.sleep(weights="drop")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(check, server, other, 1)
        with pytest.raises(RequestError, match="asleep"):
            server.update_weights(other)
        server.wake(cache=False)
        assert wait_for(lambda: (stats := server.stats()).waiting and stats).weights == "dropped"
        server.update_weights(stacked(other))
        assert (stats := server.stats()).asleep and stats.waiting and stats.weights == "ready"
        server.wake()
        waiting.result()


def test_nothing_runs_on_dropped_weights(server, fresh, tiny):
    server.sleep()
    server.sleep(weights="drop")
    server.wake(weights=False)
    assert server.stats().asleep
    server.wake(cache=False)
    *most, last = stacked(tiny("v3")).items()
    server.update_weights(most)
    with pytest.raises(RequestError, match=f"sleep has dropped them; .* has brought {last[0]}$"):
        server.generate([1])
    server.update_weights([last])
    assert scores(server) == fresh


@pytest.mark.full
def test_a_copy_that_does_not_fit_is_refused_and_a_dropped_model_keeps_its_drafts(tiny):
    with injected(probes.fill_the_host):
        engine = start_engine("demo", draft_tokens=1)
    with engine:
        before = engine.generate("1234", sampled(8, temperature=0))
        with pytest.raises(RequestError, match=r'a copy of the weights needs .*weights="drop"'):
            engine.sleep()
        steps = engine.stats().decode_steps
        assert not engine.stats().asleep and steps < 7
        engine.sleep(weights="drop")
        engine.wake()
        engine.update_weights(stacked(CHECKPOINT))
        assert engine.generate("1234", sampled(8, temperature=0)).logprobs == before.logprobs
        assert engine.stats().decode_steps == 2 * steps


@pytest.mark.full
def test_one_broadcast_reaches_two_servers_after_experts_have_moved(server, tiny, other):
    with start_engine(tiny("v3"), tp=2, redundant_experts=2) as second:
        check(second, tiny("v3"))
        assert second.rebalance_experts()
        with WeightSender([server, second], bucket_bytes=20_000) as sender:
            sender.send(stacked(other))
        check(server, other)
        check(second, other)


@pytest.mark.full
def test_a_restart_reloads_the_last_folder_and_never_loses_an_update(tiny, other, tmp_path):
    def kill_worker():
        [worker] = [process for process in engine.stats().processes if process.role == "worker"]
        os.kill(worker.pid, signal.SIGKILL)

    folder = shutil.copytree(other, tmp_path / "step-7")
    with start_engine(tiny("v3"), max_restarts=3) as engine:
        engine.update_weights(folder, version=7)
        with pytest.raises(RequestError, match="lacks"):
            WeightSender(engine, "files").send(list(stacked(tiny("v3")).items())[:30])
        kill_worker()
        wait_for(lambda: engine.stats().weights == "ready")
        assert check(engine, other)[0].weight_versions == {0: "7"}
        (folder / "config.json").touch()
        kill_worker()
        with pytest.raises(EngineError, match=r"step-7/config\.json has changed since `update_weights`"):
            engine.generate([1], sampled(4))
    with start_engine(tiny("v3"), max_restarts=1) as engine:
        engine.update_weights(stacked(other))
        kill_worker()
        with pytest.raises(EngineError, match="would lose the weights"):
            engine.generate([1], sampled(4))
