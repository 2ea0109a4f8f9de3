"""docs/protocol.md is enough to write a client, and no frame gets past the decoder unchecked."""

import re
import sys
from pathlib import Path
from typing import get_args

import pytest

from latentserve import SamplingParams, protocol
from latentserve.demo import in_words
from latentserve.errors import ErrorCode

from .harness import ANSWER, PROMPT, aborting, run
from .wire import WireClient, joined

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()


@pytest.fixture
def wire(engine):
    with WireClient(engine.endpoint) as wire:
        yield wire


def test_the_page_names_every_message_field_and_code():
    messages = [*get_args(protocol.Request), *get_args(protocol.Reply)]
    fields = [field for struct in (*messages, protocol.ProcessInfo) for field in struct.__struct_fields__]
    names = [*(message.__name__ for message in messages), *fields, *get_args(ErrorCode)]
    assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_example_on_the_page(engine):
    [script] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    result = run(sys.executable, "-c", script.replace(protocol.DEFAULT_ENDPOINT, engine.endpoint))
    assert (result.stdout, result.stderr) == (ANSWER, "")


def test_interleaved_requests_of_each_kind(engine, wire, tokenizer):
    params = {"temperature": 0, "n": 2, "logprobs": 2, "prompt_logprobs": 1, "logit_bias": {7: -1}}
    streamed = wire.ask("Generate", prompt=PROMPT, params=params, stream=True)
    chat = wire.ask("Generate", messages=[{"role": "user", "content": "77"}], params={"temperature": 0})
    ids = wire.ask("Generate", prompt=tokenizer.encode("58").ids, params={"temperature": 0})
    refused = wire.ask("Generate", prompt="1", params={"top_p": 2})
    assert [joined(wire.result(request), "text") for request in (chat, ids)] == [in_words(77), in_words(58)]
    [refusal] = wire.result(refused)
    assert refusal["reason"].startswith("top_p: ") and refusal.get("code", "invalid") == "invalid"
    deltas, expected = wire.result(streamed), engine.generate(PROMPT, SamplingParams(**params))
    for index in (0, 1):
        assert (joined(deltas, "text", index), joined(deltas, "token_ids", index)) == (ANSWER, expected.token_ids)
        for field in ("logprobs", "prompt_logprobs"):
            assert joined(deltas, field, index) == pytest.approx(getattr(expected, field), abs=1e-3)
        assert [next(iter(best)) for best in joined(deltas, "top_logprobs", index)] == expected.token_ids
    stats = wire.stats()
    assert (stats["model"], stats["running"], stats["processes"][0]["role"]) == ("demo", 0, "tokenizer")


def test_an_abort_ends_each_sample(engine, wire):
    with aborting(engine):
        request = wire.ask("Generate", prompt=PROMPT, params={"n": 2, "ignore_eos": True}, stream=True)
        while not wire.replies[request]:
            wire.receive()
        wire.abort(request)
        assert [reply["finish_reason"] for reply in wire.result(request)[-2:]] == ["abort"] * 2


@pytest.mark.parametrize(("kind", "fields"), [("GetStats", {}), ("Generate", {"new": 1}), ("Unknown", {})])
def test_another_version_is_told_so_whatever_it_sends(wire, kind, fields):
    [reply] = wire.result(wire.ask(kind, version=2, **fields))
    assert reply["reason"].startswith("version: the client speaks protocol 2 and this server 1")


def test_a_frame_past_the_limit_is_refused_by_its_id(wire):
    [reply] = wire.result(wire.ask("Generate", prompt="1" * (64 << 20)))
    assert reply["code"] == "too_large" and "64 MiB" in reply["reason"]
