"""docs/protocol.md is enough to write a client, and no frame gets past the decoder unchecked."""

import re
import sys
from pathlib import Path
from typing import get_args

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve import RequestError, SamplingParams, protocol
from latentserve.demo import CHECKPOINT, in_words
from latentserve.errors import ErrorCode
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import check_params, prompt_ids, read_request, resolved_params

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


CODEC = TextCodec(CHECKPOINT, print)
numbers = st.integers(-2, 600) | st.integers(-(2**63), 2**64 - 1) | st.floats()
scalars = numbers | st.none() | st.booleans() | st.text(max_size=5) | st.binary(max_size=3)
keys = st.sampled_from(["role", "content"]) | st.integers(-1, 600)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)
params = st.dictionaries(st.sampled_from(SamplingParams.__struct_fields__), values, max_size=2)
plausible = st.fixed_dictionaries(
    {"type": st.just("Generate"), "id": st.just(1), "prompt": st.just("1"), "params": params}
)
changes = st.dictionaries(st.sampled_from(["type", *protocol.Generate.__struct_fields__]), values, max_size=1)


@st.composite
def frames(draw):
    frame = bytearray(msgpack.packb(draw(plausible) | draw(changes)))
    for at, byte in draw(st.lists(st.tuples(st.integers(0, len(frame) - 1), st.integers(0, 255)), max_size=1)):
        frame[at] = byte
    return bytes(frame)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(frames() | st.binary())
def test_any_frame_is_refused_or_safe_to_run(frame):
    request = read_request(frame)
    if isinstance(request, protocol.Refused):
        assert re.match(r"(?s).+: .", request.reason) and len(request.reason) < 1000
        return
    try:
        check_params(request.params, 512, 4096)
        prompt = prompt_ids(request, CODEC, 512, 64)
        checked = resolved_params(request.params, CODEC, 512, 64, len(prompt))
    except RequestError:
        return
    assert all(0 <= token < 512 for token in [*prompt, *checked.stop_token_ids, *(checked.logit_bias or ())])
    assert 0 <= checked.min_tokens <= checked.max_tokens <= 64 - len(prompt)
    assert checked.temperature >= 0 and 0 < checked.top_p <= 1 and checked.repetition_penalty > 0
