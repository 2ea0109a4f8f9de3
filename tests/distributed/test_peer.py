"""Engines whose collectives are the peer kernels, run by Triton's interpreter over files that the workers map."""

import json
import math
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from latentserve import Engine, EngineError
from latentserve.parallel import peer_memory
from tests.injection import injected
from tests.models.harness import assert_matches_reference, random_tokens, sampled
from tests.serving.harness import pid_of
from tests.stateful.tiny import write_stateful

pytestmark = pytest.mark.full

LANES = 4
SIZES = {"max_running": 2, "max_step_tokens": 8, "kv_tokens": 256, "page_size": 4}


def map_files(folder, width, most_tokens=None, patience=600, broken=False):
    """Start-up as on GPUs, with its check against gloo. Made-up times favour the peer kernels up to `most_tokens`."""
    import contextlib

    from latentserve.kernels.peer.mailboxes import Mailboxes, buffer_bytes
    from latentserve.parallel import peer, peer_trial
    from latentserve.runtime.worker import joining

    mapped = []

    def map_mailboxes(nccl, scope, device, token_bytes, patience, may_share):
        group = nccl.groups[scope]
        rank = group.group.rank()
        size = buffer_bytes(group.size, LANES, token_bytes)
        paths = [Path(folder, f"{group.size}-{nccl.layout.rank - rank + each}") for each in range(group.size)]
        buffers = [torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8) for path in paths]
        mapped.append(buffers)
        return Mailboxes.over(buffers[rank], [each.data_ptr() for each in buffers], rank, LANES, token_bytes, patience)

    def connect(*args, connect=joining.Collectives.connect, **options):
        like = torch.empty(0, width)
        return peer_trial.choose_collectives(
            connect(*args, **options), like, insist=False, batch_invariant=False, most_tokens=64, patience=patience
        )

    peer_trial.map_mailboxes = map_mailboxes
    peer_trial.compiling = contextlib.nullcontext
    peer_trial.recorded = lambda work: lambda: work(0)
    peer.ONE_SHOT_LIMIT = 2
    peer_trial.CHECKED_TOKENS = (1, LANES + 1)
    peer_trial.Trial.microseconds = lambda trial, operation, tokens: (tokens, (most_tokens or math.inf) + 0.5)
    joining.Collectives.connect = connect
    if broken and os.environ["RANK"] == "1":
        gather = peer.all_gather
        peer.all_gather = lambda boxes, x, *args, **options: gather(boxes, x + 1, *args, **options)


def start(folder, buffers, faults, **options):
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    with injected(map_files, folder=buffers, width=width, **faults):
        return Engine(folder, device="cpu", **SIZES, **options)


def check(engine, folder, buffers):
    """Returns whether the requests wrote to each buffer."""
    before = {path: path.read_bytes() for path in buffers.iterdir()}
    requests = [(random_tokens(size, size), sampled(2, seed=size)) for size in (9, 1, 2)]
    for request, output in zip(requests, engine.generate_batch(*zip(*requests, strict=True)), strict=True):
        assert_matches_reference(folder, *request, output)
    return {path.read_bytes() != was for path, was in before.items()}


@pytest.mark.parametrize(
    ("kind", "most_tokens", "options"),
    [
        ("v3", None, {"tp": 2, "draft_tokens": 1}),
        ("v3", None, {"tp": 3}),
        ("v3", 4, {"dp": 2, "draft_tokens": 2}),
        ("longcat", None, {"dp": 2, "moe_dispatch": "all-to-all", "redundant_experts": 1}),
        ("v3", None, {"tp": 2, "dp": 2}),
    ],
    ids=["tp", "one-shot and two-shot", "dp, and gloo for large steps", "all-to-all", "tp x dp"],
)
def test_logprobs_match_transformers(tiny, tmp_path, kind, most_tokens, options):
    with start(tiny(kind), tmp_path, {"most_tokens": most_tokens}, **options) as engine:
        assert check(engine, tiny(kind), tmp_path) == {True}


@pytest.mark.parametrize("layout", ["tp", "dp"])
def test_hyper_connections_and_rows_that_carry_their_token_id(tmp_path, layout):
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 4}
    folder, buffers = write_stateful("v4", tmp_path / "model", compress_rates=rates), tmp_path / "buffers"
    buffers.mkdir()
    with start(folder, buffers, {}, **{layout: 2}) as engine:
        assert check(engine, folder, buffers) == {True}


def test_a_kernel_that_fails_the_check_on_one_rank_is_left_out_on_all(tiny, tmp_path, caplog):
    with start(tiny("v3"), tmp_path, {"broken": True}, dp=2) as engine:
        assert check(engine, tiny("v3"), tmp_path) == {False}
    assert "the peer kernels differ from NCCL in gather; please report" in caplog.text


def test_a_rank_that_never_comes_is_named(tiny, tmp_path):
    """The step itself never ends: after the layers it waits in gloo's gather of the logits."""
    with start(tiny("v3"), tmp_path, {"patience": 3e-3}, tp=2) as engine:  # the interpreter polls far more slowly
        os.kill(pid_of(engine, rank=1), signal.SIGSTOP)
        with pytest.raises(EngineError, match="worker 1 did not come to a collective"):
            engine.generate([1, 2], sampled(2))


@pytest.mark.parametrize(
    ("gpus", "has_atomics", "obstacle"),
    [
        ([0, 1], lambda *_: True, None),
        ([0, 2], lambda *_: True, "on another machine"),
        ([0, 0], lambda *_: True, "share a GPU"),
        ([0, 1], lambda *_: False, "no atomic operations"),
        ([0, 1], mock.Mock(side_effect=EngineError("the driver refuses")), "the driver refuses"),
        ([0, 1] * 9, lambda *_: True, "more than 16 ranks"),
    ],
)
def test_what_keeps_a_group_on_nccl(monkeypatch, gpus, has_atomics, obstacle):
    """On a machine with GPUs 0 and 1."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(peer_memory, "_gpu_id", lambda index: bytes([index]))
    monkeypatch.setattr(peer_memory, "has_atomics", has_atomics)
    group = SimpleNamespace(size=len(gpus), all_gather=lambda _: torch.tensor(gpus)[:, None])
    found = peer_memory._obstacle(group, torch.device("cpu", 0), may_share=False)
    assert obstacle in found if obstacle else found is None


def test_the_cpu_has_none():
    with pytest.raises(EngineError, match="--collectives peer needs GPUs"):
        Engine("demo", device="cpu", tp=2, collectives="peer")
