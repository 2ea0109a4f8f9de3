"""No frame ends a process, or meets an error that nobody foresaw."""

import random
from collections import Counter

import msgspec
import pytest

from latentserve import RequestError, SamplingParams
from latentserve.runtime.tokenizer import frames

from .fuzzing import PARAMS, draw_frame
from .harness import ANSWER, GREEDY, PROMPT, is_idle, wait_for
from .wire import WireClient

ROUND = 50  # frames that are open together
LAST_ID = 1 << 40


def fuzz(endpoint, seed, count):
    """Returns the kinds of replies, counted. After a round, what is still open is given up."""
    rng, seen = random.Random(seed), Counter()
    for first in range(0, count, ROUND):
        sent = {at: draw_frame(rng, at) for at in range(first, first + ROUND)}
        with WireClient(endpoint) as wire:
            for frame in sent.values():
                wire.socket.send(frame)
            last = {"type": "Generate", "id": LAST_ID, "prompt": "1", "params": {"regex": f"a{{8}}|{first}{{9}}"}}
            wire.socket.send(msgspec.msgpack.encode(last))
            is_over = False
            while not is_over:
                assert wire.socket.poll(90_000), "the server is silent"
                for reply in msgspec.msgpack.decode(wire.socket.recv()):
                    assert reply["type"] != "Failed", reply
                    assert "the server failed" not in reply.get("reason", ""), (reply, sent.get(reply["id"]))
                    assert len(reply.get("reason", "")) < 1000, sent.get(reply["id"])
                    seen["served" if "finish_reason" in reply else reply.get("field", reply["type"])] += 1
                    is_over |= reply["id"] == LAST_ID
    return seen


def test_the_frames_have_every_parameter():
    assert {"max_tokens", *PARAMS} == set(SamplingParams.__struct_fields__)


@pytest.mark.parametrize("count", [600, pytest.param(10_000, marks=pytest.mark.full)])
def test_no_frame_ends_a_process(engine, count):
    before = engine.stats()
    seen = fuzz(engine.endpoint, seed=count, count=count)
    assert seen["served"] > count // 8 and len(seen) > 25, seen
    assert engine.generate(PROMPT, GREEDY).text == ANSWER
    wait_for(lambda: is_idle(engine.stats()))
    assert (engine.stats().processes, engine.stats().restarts) == (before.processes, 0)


def test_containers_are_counted_as_msgspec_decodes_them(monkeypatch):
    def containers(value):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return 1 + sum(map(containers, items)) if isinstance(value, dict | list | tuple) else 0

    rng = random.Random(0)
    leaves = [
        0,
        -1,
        200,
        2**16,
        2**40,
        -200,
        -(2**20),
        0.5,
        None,
        "a" * 31,
        "\x91" * 99,
        "\x91" * 999,
        b"\x91" * 70_000,
    ]
    leaves += [msgspec.msgpack.Ext(1, b"\x91" * size) for size in (1, 2, 4, 8, 16, 3, 300, 70_000)]
    for _ in range(100):
        value = [rng.choice([*leaves, [], {"a": [[]] * 20}, dict.fromkeys(range(20), ())]) for _ in range(30)]
        monkeypatch.setattr(frames, "MAX_CONTAINERS", containers(value))
        frames._count_values(msgspec.msgpack.encode(value))
        with pytest.raises(RequestError, match="arrays and maps"):
            frames._count_values(msgspec.msgpack.encode([*value, []]))
