"""A bad request is refused with its field named, and harms no other."""

import math
import pickle
import random

import msgspec
import pytest
import zmq

from latentserve import RequestError, SamplingParams

from .harness import ANSWER, DEADLINE, ENDLESS, GREEDY, PROMPT, aborting, is_idle, replace

NOT_REAL = [math.nan, math.inf, -math.inf, 1e300, "1", [1], None, True]
NOT_COUNT = [-2, 2**31, 2**64 - 1, 1.5, math.nan, "1", True]
BAD_PARAMS = {
    "max_tokens": [*NOT_COUNT, 2048],
    "temperature": [*NOT_REAL, -0.1],
    "top_p": [*NOT_REAL, 0, 1.01],
    "top_k": [*NOT_COUNT, None],
    "min_p": [*NOT_REAL, -0.1, 1.01],
    "seed": [1.5, math.inf, "1"],
    "n": [*NOT_COUNT, 0, None],
    "stop": ["", [""], [1], 1, "x" * 2000, ["x"] * 1000, b"x"],
    "stop_token_ids": [[-1], [512], [2**63], ["1"], [1.0], 1],
    "ignore_eos": [1, "yes", None],
    "min_tokens": [*NOT_COUNT, 2048, None],
    "frequency_penalty": [*NOT_REAL, -2.1],
    "presence_penalty": [*NOT_REAL, 2.1],
    "repetition_penalty": [*NOT_REAL, 0, -1],
    "logit_bias": [*({1: value} for value in NOT_REAL), {-1: 1}, {512: 1}, {"a": 1}, [1]],
    "logprobs": [*NOT_COUNT, 129],
    "prompt_logprobs": [*NOT_COUNT, 129],
    "logprobs_after": ["", "top_p", True, 1],
    "routed_experts": [True, 1, "yes", None],  # this engine records none
    "priority": [2**63, 1.5, "1", None],
    "cache_salt": ["", "x" * 1025, 1],
    "allowed_token_ids": [[], [-1], [512], ["1"], 1, [1] * 70_000],
    "bad_words": ["a", [""], [1], ["x" * 129], ["x"] * 1025],
    "skip_special_tokens": [1, None],
    "include_stop_str_in_output": [1, None],
    "truncate_prompt_tokens": [*NOT_COUNT, 0],
    "thinking_token_budget": [*NOT_COUNT, -1],
    "json_schema": [1, [1], "{", "[1]", {"type": "colour"}],
    "regex": [1, ["a"], b"a", "(a"],
    "grammar": [1, {}, "", "start: missing"],
}
UNSENDABLE = [2**64, -(2**63) - 1, object(), "\ud800"]
BAD_IDS = [[-1], [512], [5, -1, 6], [5, 2**31], [2**32], [2**63]]
BAD_PROMPTS = ["", [], None, *BAD_IDS, [1.0], ["a"], [[1]], 7, b"1", [5] * 2048, "1" * 2049, "1" * 10**6]
BAD_MESSAGES = [[], None, "hi", ["hi"], {"role": "user"}, [{}], [{"role": "user"}], [{"role": 1, "content": "1"}]]


@pytest.fixture
def raw(engine):
    """A hand-written client: `raw(frame or message)` sends, and `raw()` returns the next replies."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, DEADLINE * 1000
        socket.connect(engine.endpoint)

        def raw(*frames):
            if not frames:
                return msgspec.msgpack.decode(socket.recv()) or raw()
            socket.send_multipart([f if isinstance(f, bytes) else msgspec.msgpack.encode(f) for f in frames])

        yield raw


@pytest.fixture
def bystander(engine):
    """Another client's stream is under way when the test starts, and is not disturbed."""
    params = replace(ENDLESS, max_tokens=16)
    expected, stream = engine.generate(PROMPT, params).token_ids, engine.stream(PROMPT, params)
    first = next(stream)
    yield
    assert [token for delta in (first, *stream) for token in delta.token_ids] == expected
    assert engine.generate(PROMPT, GREEDY).text == ANSWER
    assert is_idle(engine.stats())


def assert_refused(raw, field, **fields):
    raw({"type": "Generate", "id": 7, **fields})
    [reply] = raw()
    assert (reply["type"], reply["id"]) == ("Refused", 7), fields
    assert reply["reason"].startswith(f"{field}: ") and reply["field"] == field, reply


@pytest.mark.parametrize("field", SamplingParams.__struct_fields__)
def test_bad_params(engine, raw, bystander, field):
    for value in BAD_PARAMS[field]:
        assert_refused(raw, field, prompt=PROMPT, params={field: value})
    for value in BAD_PARAMS[field] + UNSENDABLE:
        with pytest.raises(RequestError, match=f"^{field}: ") as refusal:
            engine.generate(PROMPT, SamplingParams(**{field: value}))
        assert refusal.value.field == field and not refusal.value.reason.startswith(f"{field}: ")


def test_bad_prompts_and_messages(engine, bystander):
    for prompt in [*BAD_PROMPTS, *UNSENDABLE]:
        with pytest.raises(RequestError, match=r"^prompt: "):
            next(engine.stream(prompt))
    for messages in [*BAD_MESSAGES, *UNSENDABLE]:
        with pytest.raises(RequestError, match=r"^messages: "):
            engine.chat(messages)


def test_bad_arguments(engine):
    for field, call in [
        ("params", lambda: engine.generate(PROMPT, {"max_tokens": 1})),
        ("params", lambda: engine.generate_batch([PROMPT], [GREEDY] * 2)),
        ("prompt_logprobs", lambda: engine.generate([5] * 2000, SamplingParams(n=100, prompt_logprobs=100))),
        ("prompt", lambda: engine.generate_batch([PROMPT, ""], GREEDY)),
        ("profile", engine.stop_profile),
        ("prompts", lambda: engine.generate_batch(PROMPT)),
        ("prompts", lambda: engine.generate_batch(None)),
        ("min_tokens", lambda: engine.generate(PROMPT, SamplingParams(min_tokens=1, stop_token_ids=list(range(512))))),
    ]:
        with pytest.raises(RequestError, match=f"^{field}: ") as refusal:
            call()
        assert refusal.value.field == field


def test_the_limits_themselves_are_served(engine):
    shared = {"max_tokens": 3, "min_tokens": 3, "logprobs": 128}
    low = {"temperature": 1e-5, "frequency_penalty": -2, "presence_penalty": -2, "repetition_penalty": 0.01}
    high = {"temperature": 1000, "top_k": 2**31 - 1, "min_p": 5e-324, "repetition_penalty": 100}
    for settings, bias in ((low | {"top_k": -1}, 100), (high, -100)):
        params = SamplingParams(logit_bias=dict.fromkeys(range(512), bias), **shared, **settings)
        output = engine.generate([0, 511], params)
        assert len(output.token_ids) == 3 and all(map(math.isfinite, output.logprobs))


def test_bad_fields_of_a_raw_request(raw, bystander):
    assert_refused(raw, "prompt")
    assert_refused(raw, "prompt", prompt="1", messages=[{"role": "user", "content": "1"}])
    assert_refused(raw, "stream", prompt="1", stream="yes")
    assert_refused(raw, "params", prompt="1", params=[])
    assert_refused(raw, "temprature", prompt="1", params={"temprature": 1})
    assert_refused(raw, "promt", promt="1")
    assert_refused(raw, "type", type="Stats")


def test_broken_frames_are_refused_one_by_one(raw, bystander):
    good = msgspec.msgpack.encode({"type": "Generate", "id": 1, "prompt": "1234", "params": {"max_tokens": 1}})
    deep = msgspec.msgpack.encode({"type": "Generate", "id": 1, "messages": [{"a": None}]})[:-1]
    rng = random.Random(0)
    for frame in [
        *(good[:cut] for cut in range(len(good))),
        *(rng.randbytes(rng.randrange(200)) for _ in range(200)),
        good + b"\0",
        good.replace(b"1234", b"\xff\xfe\xfd\xfc"),
        pickle.dumps({"type": "GetStats", "id": 1}),
        b'{"type": "GetStats", "id": 1}',
        deep + b"\x91" * 100_000 + b"\xc0",
        good[: good.index(b"\xa41234")] + b"\xdd\xff\xff\xff\xff",  # claims four billion tokens
        {"type": "GetStats"},
        {"type": "Abort", "id": "1"},
    ]:
        raw(frame)
        assert [reply["type"] for reply in raw()] == ["Refused"], frame


def test_an_oversized_frame_costs_only_its_sender(engine, bystander):
    for prompt in ("1" * (65 << 20), [5] * 2049):
        with pytest.raises(RequestError, match=r"^prompt: ") as refusal:
            engine.generate(prompt)
        assert refusal.value.code == "too_large"
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(engine.endpoint)
            socket.send(bytes(257 << 20))
            assert monitor.poll(DEADLINE * 1000)


def test_an_open_id_is_refused_and_an_abort_gives_one_final_message(engine, raw):
    with aborting(engine):
        start = engine.stats().generated_tokens
        raw({"type": "Generate", "id": 7, "prompt": PROMPT, "params": ENDLESS})
        assert_refused(raw, "id", prompt=PROMPT)
        while engine.stats().generated_tokens == start:
            pass
        for message in ("Abort", "Abort", "GetStats"):
            raw({"type": message, "id": 7})
        replies = raw()
        while replies[-1]["type"] != "Stats":
            replies += raw()
        assert [reply.get("finish_reason") for reply in replies] == ["abort", None]
