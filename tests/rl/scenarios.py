"""Updates from a trainer's process. They run on the CPU here, and on the GPU with NCCL and CUDA IPC."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from latentserve import RequestError, SamplingParams

MTP = "model.layers.3."  # of the tiny v3


def stacked(folder):
    """The tensors as a trainer has them: experts in stacks, no MTP layer, and in any order."""
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    state = {name: each for name, each in tensors.items() if ".experts." not in name}
    for name in tensors:
        if found := re.fullmatch(r"(.*\.experts)\.0\.down_proj\.weight", name):
            count = len(tensors[name.replace("experts.0.down_proj", "gate")])
            gate, up, down = (
                torch.stack([tensors[f"{found[1]}.{expert}.{matrix}_proj.weight"] for expert in range(count)])
                for matrix in ("gate", "up", "down")
            )
            state |= {f"{found[1]}.gate_up_proj": torch.cat([gate, up], dim=1), f"{found[1]}.down_proj": down}
    names = sorted(name for name in state if not name.startswith(MTP))
    random.Random(0).shuffle(names)
    return {name: state[name] for name in names}


def scores(engine):
    """Exact, for one layout: each request runs alone and finds no cached prefix."""
    engine.flush_cache()
    params = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, logprobs=3, prompt_logprobs=0)
    outputs = [engine.generate(list(range(first, first + 30)), params) for first in (3, 40)]
    return [(out.token_ids, out.top_logprobs, out.prompt_logprobs) for out in outputs]


@contextmanager
def trainer(endpoint, device="cpu", **env):
    """Yields a function that has it send a folder's tensors."""
    command = [sys.executable, "-m", "tests.rl.trainer", endpoint, device]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:

        def send(folder, via, version=None, die=None):
            print(json.dumps({"folder": str(folder), "via": via, "version": version, "die": die}), file=process.stdin)
            process.stdin.flush()
            assert ("sent\n" in process.stdout) == (not die)
            assert not die or process.wait(60) == -signal.SIGKILL

        try:
            yield send
            process.stdin.close()
            assert process.wait(60) in (0, -signal.SIGKILL)
        finally:
            process.kill()


def check_update(server, send, via, first, other, fresh):
    """`fresh` is what the server gave when it had just loaded `first`."""
    send(other, via, version="other")
    assert scores(server) != fresh
    send(first, via, version=via)
    assert scores(server) == fresh
    assert server.stats().weight_version == via
    assert server.generate([1], SamplingParams(max_tokens=2)).weight_versions == {0: via}


def check_death(server, send, via, where, first, other, fresh):
    before = server.stats().weight_version
    failure = r"^weights: the update to version doomed failed halfway \(the trainer has gone\); nothing runs until"
    server.pause()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.generate, [1], timeout=60)
        send(other, via, version="doomed", die=where)
        with pytest.raises(RequestError, match=failure):
            waiting.result()
    server.resume()
    with pytest.raises(RequestError, match=failure) as refusal:
        server.generate([1], timeout=60)
    stats = server.stats()
    assert (refusal.value.code, stats.weights, stats.weight_version) == ("unavailable", "failed", before)
    server.update_weights(first)
    assert scores(server) == fresh
