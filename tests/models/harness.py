"""A real engine on the CPU with probes in its workers, and the comparison with transformers."""

import itertools
import json
import os
import random
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
import zmq

from latentserve import Engine, SamplingParams
from latentserve.protocol import Abort, Delta, Generate, GetStats, Reply, Stats
from tests.injection import injected
from tests.tiny import VOCAB, reference_logprobs

from . import probes

TOLERANCE = 1e-3
DEADLINE = 60


def case(*values, full=False):
    """One parameter made of `values`, named after them."""
    return pytest.param(values, id="-".join(map(str, values)), marks=[pytest.mark.full] * full)


def random_tokens(count, seed):
    return random.Random(seed).choices(range(VOCAB), k=count)


def sampled(max_tokens, **fields):
    """Sampling, unlike greedy decoding, keeps a random model from repeating one token."""
    return SamplingParams(**{"max_tokens": max_tokens, "logprobs": 3, "ignore_eos": True, "seed": 1} | fields)


def assert_matches_reference(folder, prompt, params, output):
    """Every logprob asked for is there, and is what transformers gives after the same tokens."""
    tokens, first = prompt + output.token_ids, len(prompt)
    reference = reference_logprobs(folder, tokens)
    if output.finish_reason == "length":
        assert len(output.token_ids) == params.max_tokens
    parts = [(range(first, len(tokens)), output.logprobs or [], params.logprobs, output.top_logprobs)]
    if params.prompt_logprobs is not None:
        parts.append((range(1, first), output.prompt_logprobs, params.prompt_logprobs, output.prompt_top_logprobs))
    got, wanted = [], []
    for positions, logprobs, top, top_logprobs in parts:
        assert len(logprobs) == len(positions)
        got += logprobs
        wanted += [reference[at - 1, tokens[at]].item() for at in positions]
        for at, best in zip(positions, top_logprobs or [], strict=True) if top else ():
            got += 2 * list(best.values())
            wanted += reference[at - 1, list(best)].tolist() + reference[at - 1].topk(top).values.tolist()
    torch.testing.assert_close(torch.tensor(got), torch.tensor(wanted), atol=TOLERANCE, rtol=0)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Rig:
    """Speaks the wire protocol, so that it sees every message and can act between two steps."""

    def __init__(self, folder, probe_folder, socket, tp, dp):
        self.folder, self.tp, self.dp = folder, tp, dp
        self._probe_folder, self._socket = probe_folder, socket
        self._ids, self._asked, self._deltas, self._stats = itertools.count(), {}, {}, None
        self._logs, self._first_step = [[] for _ in range(tp * dp)], 1

    def submit(self, prompt, params):
        request = next(self._ids)
        self._asked[request], self._deltas[request] = (prompt, params), []
        self._socket.send(msgspec.msgpack.encode(Generate(request, prompt, params=params)))
        return request

    def abort(self, request):
        self._socket.send(msgspec.msgpack.encode(Abort(request)))

    def stats(self):
        """The scheduler has seen all that was sent before."""
        self._stats = None
        self._socket.send(msgspec.msgpack.encode(GetStats(next(self._ids))))
        while not self._stats:
            self._receive()
        return self._stats

    def result(self, request):
        """The request's one message, held against the reference."""
        while not self._deltas[request]:
            self._receive()
        (output,) = self._deltas[request]
        assert output.finish_reason
        if output.token_ids or output.finish_reason != "abort":
            assert_matches_reference(self.folder, *self._asked[request], output)
        return output

    def run(self, *requests):
        """The results of (prompt, params) pairs that all reach the scheduler before it plans any of them."""
        with self.paused():
            ids = [self.submit(*request) for request in requests]
        return [self.result(request) for request in ids]

    @contextmanager
    def paused(self, then=None):
        """Nothing is planned within the block. After it the workers go on, or run `then` steps and wait."""
        self.resume()
        self.result(self.submit([0], sampled(1)))  # earlier steps are over once this one is
        last = max(step["number"] for rank in range(self.tp * self.dp) for step in self._log(rank)[-1:])
        # Other replicas may still be in that step. After a restart, steps that were lost have numbers too.
        wait_until(lambda: (stats := self.stats()).steps >= last or stats.restarts)
        _allow_steps(self._probe_folder, last)
        blocker = self.submit([0], sampled(2))  # takes both places for steps in flight
        self.stats()
        self.abort(blocker)
        self._first_step = last + 3
        yield
        self.stats()
        if then is None:
            self.resume()
        else:
            _allow_steps(self._probe_folder, last + 2 + then)
            wait_until(lambda: self._log(0)[-1]["number"] == last + 2 + then)

    def resume(self):
        _allow_steps(self._probe_folder)

    def steps(self):
        """Each replica's steps since the last pause. Checks that all ranks issued the same collectives."""
        ranks = range(self.tp * self.dp)
        wait_until(lambda: len({len(self._log(rank)) for rank in ranks}) == 1)
        logs = [[step for step in self._log(rank) if step["number"] >= self._first_step] for rank in ranks]
        sequences = [[step["collectives"] for step in log] for log in logs]
        assert all(sequence == sequences[0] for sequence in sequences)
        assert len(ranks) == 1 or all(sequences[0])
        return [[SimpleNamespace(**step) for step in log] for log in logs[:: self.tp]]

    def _log(self, rank):
        log, lines = self._logs[rank], (self._probe_folder / f"{rank}.log").read_text().split("\n")
        log += map(json.loads, lines[len(log) : -1])
        return log

    def _receive(self):
        assert self._socket.poll(1000 * DEADLINE), "the engine is silent"
        for reply in msgspec.msgpack.decode(self._socket.recv(), type=list[Reply]):
            if isinstance(reply, Stats):
                self._stats = reply
            else:
                assert isinstance(reply, Delta) and not self._deltas[reply.id], reply
                self._deltas[reply.id].append(reply)


def _allow_steps(probe_folder, last_step=10**9):
    (probe_folder / "next").write_text(str(last_step))
    (probe_folder / "next").replace(probe_folder / "limit")


@contextmanager
def start_rig(folder, probe_folder, tp=1, dp=1, ep=1, page_size=8, also=None, **options):
    """`also` is one more injection. It comes last, as the log must be set up before the worker is imported."""
    _allow_steps(probe_folder)
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),  # threads only slow a tiny model down
        injected(probes.log_steps, folder=probe_folder),
        injected(probes.poison_unwritten_kv, page_size=page_size),
        also or nullcontext(),
    ):
        engine = Engine(folder, device="cpu", quiet=True, tp=tp, dp=dp, ep=ep, page_size=page_size, **options)
    with engine, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(engine.endpoint)
        yield Rig(folder, probe_folder, socket, tp, dp)
