"""Users' scripts: every rank of a torchrun job runs one of these functions."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from latentserve import Client, Engine, EngineError, RequestError, SamplingParams
from latentserve.demo import CHECKPOINT, in_words
from latentserve.launch.nodes import thread
from tests.serving.harness import ANSWER, COMMAND, DEADLINE, ENDLESS, GREEDY, PROMPT

UNSEEDED = SamplingParams(temperature=50, max_tokens=12, ignore_eos=True)


def rank():
    return int(os.environ["RANK"])


def embed(model="demo", **options):
    return Engine.from_torchrun(model, **{"device": "cpu", "quiet": True} | options)


def from_all(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, msgspec.msgpack.encode(value), group)
    return values


def assert_spells(engine, numbers=range(20, 30)):
    outputs = engine.generate_batch(map(str, numbers), GREEDY)
    assert [output.text for output in outputs] == list(map(in_words, numbers))


def callers_state():
    tables = dist.distributed_c10d._world
    return (
        (dist.is_initialized(), tables.group_count, len(tables.pg_map)),
        (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        (dict(os.environ), psutil.Process().children()),
    )


def one_engine_in_the_callers_group():
    dist.init_process_group("gloo")
    torch.set_num_threads(3)
    before = callers_state()
    warm = thread.warm_worker
    thread.warm_worker = lambda *args: logging.getLogger("latentserve.models").info("from a thread") or warm(*args)
    with embed(dp=2, log_level="debug") as engine:
        assert_spells(engine)
        assert all(replica.generated_tokens for replica in engine.stats().replicas)
        assert [each.pid for each in engine.stats().processes if each.role == "worker"][rank()] == os.getpid()
        first, second = (engine.generate(PROMPT, UNSEEDED) for _ in range(2))  # one replica has no prompt
        assert len(set(from_all([first, second]))) == 1 and first.token_ids != second.token_ids
        assert engine.generate_batch([], GREEDY) == []

        for message, call in (
            ("prompts: rank 1 gave other", lambda: engine.generate_batch([str(rank())], GREEDY)),
            ("prompts: rank 1 gave other", lambda: engine.generate_batch([PROMPT] * (1 - rank()), GREEDY)),
            ("params: rank 1 gave other", lambda: engine.generate(PROMPT, SamplingParams(seed=rank()))),
            ("rank 0 called stats, and rank 1 called pause", engine.pause if rank() else engine.stats),
            ("temperature", lambda: engine.generate(PROMPT, SamplingParams(temperature=-1))),
            ("prompt: a object cannot be sent", lambda: engine.generate(object(), GREEDY)),
        ):
            with pytest.raises(RequestError, match=message):
                call()
        with pytest.raises(TimeoutError):
            engine.generate(PROMPT, ENDLESS, timeout=0.05)

        for hold, state, release in (engine.pause, "paused", engine.resume), (engine.sleep, "asleep", engine.wake):
            hold()
            with pytest.raises(RequestError, match=f"it is {state}"):
                engine.generate(PROMPT, GREEDY)
            release()
        check_a_new_head(engine)
        assert engine.chat([{"role": "user", "content": PROMPT}], GREEDY).text == ANSWER
    assert callers_state() == before
    assert "latentserve-worker" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(EngineError, match="closed the engine"):
        engine.stats()
    assert len(set(from_all(rank(), dist.new_group()))) == 2
    dist.destroy_process_group()


def check_a_new_head(engine, device="cpu"):
    """With no output layer, every token is as likely as any other."""
    head = load_file(CHECKPOINT / "model.safetensors")["lm_head.weight"].to(device)
    engine.update_weights({"lm_head.weight": torch.nn.Parameter(torch.zeros_like(head))})
    logprobs = engine.generate(PROMPT, SamplingParams(max_tokens=3, logprobs=0, ignore_eos=True)).logprobs
    assert logprobs == pytest.approx([-torch.tensor(len(head)).log().item()] * 3, abs=1e-4)
    engine.update_weights([("lm_head.weight", head)])
    assert_spells(engine)


def controls(old, new):
    from tests.distributed.scenarios import check, check_new_weights, tensors_of

    old, new, norm = Path(old), Path(new), "model.norm.weight"
    with embed(old, tp=2, redundant_experts=2) as engine:
        assert not dist.is_initialized()
        check(engine, old)
        assert engine.expert_load().imbalance > 1 and engine.rebalance_experts()
        check_new_weights(engine, old, new, per_call=1)
        other = dict(tensors_of(new))
        for wrong, message in (
            (other | {norm: torch.ones(3)}, f"{norm} has shape"),
            (other | {norm: other[norm].int()}, f"{norm} is I32"),
            (other | {"module.norm": other[norm]}, "does not use: module.norm"),
            (other | {norm: other[norm].to("meta")}, "not a tensor with all its values"),
            (other | {norm: [1.0]}, "not a tensor"),
            (other if rank() else {}, "rank 1 gave other weights"),
        ):
            with pytest.raises(RequestError, match=f"^weights: .*{message}"):
                engine.update_weights(wrong)
        engine.flush_cache()
        assert not check(engine, old)[0].cached_tokens
    with embed(dp=2) as engine:  # a second engine in the same job
        threading.Timer(1, engine.abort).start()
        outputs = engine.generate_batch([PROMPT] * 200, ENDLESS)
        assert outputs[-1].finish_reason == "abort"
    dist.init_process_group("gloo")
    assert len(set(from_all(outputs))) == 1
    dist.destroy_process_group()


def two_engines_in_a_world_of_four():
    dist.init_process_group("gloo")
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    with pytest.raises(EngineError, match="that this rank belongs to"):
        embed(group=groups[1 - rank() % 2])
    with embed(group=groups[rank() % 2], **{"tp" if rank() % 2 else "dp": 2}) as engine:
        assert (engine.rank, engine.world_size) == (rank() // 2, 2)
        for _ in range(3):
            assert_spells(engine, range(rank() % 2, 20, 2))
            answers = from_all(engine.generate(PROMPT, UNSEEDED))
            assert answers[0] == answers[2] != answers[1] == answers[3]
    with embed(tp=2, dp=2) as engine:
        assert_spells(engine)
    assert len(set(from_all(rank(), groups[rank() % 2]))) == 2
    dist.destroy_process_group()


def launchers_inside_a_rank(folder):
    dist.init_process_group("gloo")
    if rank() == 0:
        with Engine("demo", device="cpu", tp=2, quiet=True) as engine:
            assert_spells(engine)
    else:
        endpoint = f"ipc://{folder}/socket"
        server = subprocess.Popen([*COMMAND, "serve", "demo", "--device", "cpu", "--endpoint", endpoint])
        with Client(endpoint) as client:
            client.wait_ready(DEADLINE)
            assert_spells(client)
        server.terminate()
        server.wait()
    assert len(set(from_all(rank()))) == 2
    dist.destroy_process_group()


def failures(broken):
    """Each leaves all ranks with the reason, and able to go on."""
    dist.init_process_group("gloo")
    for model, options, message in (
        ("demo", {"tp": 4}, "must be the job's 2 processes"),
        ("demo", {"dp": 2, "max_restarts": 1}, "--max-restarts does not work under torchrun"),
        ("demo", {"dp": 2, "max_running": 1 + rank()}, "rank 1 has max_running 2, and rank 0 has 1"),
        ("./nowhere" if rank() else "demo", {"dp": 2}, "nowhere is not a folder"),
        (broken if rank() else "demo", {"dp": 2}, "cut short"),
    ):
        with pytest.raises(EngineError, match=message):
            embed(model, **options)
        dist.barrier()

    from latentserve.runtime.worker.worker import Worker

    with embed(dp=2) as engine, pytest.MonkeyPatch.context() as patch:
        if rank():
            patch.setattr(Worker, "run", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match=r"(?s)worker 1 .*ZeroDivisionError"):
            engine.generate(PROMPT, GREEDY)
    with embed(dp=2, step_timeout=3) as engine, pytest.MonkeyPatch.context() as patch:
        if rank():
            patch.setattr(Worker, "run", lambda *_: time.sleep(1000))
        with pytest.raises(EngineError, match=r"worker 1 \(pid \d+\) is behind the others"):
            engine.generate(PROMPT, GREEDY)
    with embed(dp=2, start_timeout=10) as engine:
        if rank() == 0:
            with pytest.raises(EngineError, match="rank 1 did not call stats"):
                engine.stats()
        dist.barrier()
    if rank() == 0:
        with pytest.raises(EngineError, match="rank 1 did not come"):
            embed(dp=2, start_timeout=1)
    dist.barrier()
    dist.destroy_process_group()


def with_a_public_endpoint(endpoint):
    with embed(endpoint=endpoint, tp=2) as engine:
        assert_spells(engine)


def on_two_nodes():
    with embed(dp=2) as engine:
        assert_spells(engine)
        check_a_new_head(engine)


def sharing_a_gpu():
    os.environ |= {"NCCL_HOSTID": f"rank{rank()}", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")

    def check_own_collective():
        dist.all_reduce(ones := torch.ones(4, device="cuda"))
        assert ones.tolist() == [2] * 4

    check_own_collective()
    sizes = {"max_running": 4, "max_step_tokens": 32, "kv_tokens": 2048, "max_model_len": 256}
    with embed(dp=2, device="cuda", dtype="float32", share_gpu=True, quiet=False, **sizes) as engine:
        assert_spells(engine)
        check_own_collective()
        check_a_new_head(engine, "cuda")
        engine.sleep()
        check_own_collective()
        engine.wake()
        assert_spells(engine)
    assert "latentserve-worker" not in [thread.name for thread in threading.enumerate()]
    check_own_collective()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print(f"rank {rank()} is through", flush=True)
