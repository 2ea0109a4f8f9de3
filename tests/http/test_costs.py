"""A request that would cost others time or memory is refused, by a limit that its message states."""

import json
from unittest import mock

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve import RequestError
from latentserve.runtime.http import intake
from tests.serving.harness import ANSWER, ENDLESS, PROMPT, is_idle, wait_for

from .harness import NAME, WEATHER, user

COMPLETIONS = "/v1/completions"
CHATS = "/v1/chat/completions"


def process_of(server, role):
    [pid] = [each.pid for each in server.engine.stats().processes if each.role == role]
    return psutil.Process(pid)


def in_chat(**fields):
    return json.dumps({"messages": user("1"), "max_tokens": 1, **fields}).encode()


def in_metadata(value):
    return b'{"prompt": "1", "max_tokens": 1, "metadata": {"a": %b}}' % value


@pytest.mark.parametrize(
    ("route", "body", "status", "limit"),
    [
        ("/detokenize", lambda: b'{"tokens": [%b5]}' % (b"5," * 15_000_000), 413, "4194304"),
        ("/detokenize", lambda: b'{"tokens": [%b5]}' % (b"5," * 300_000), 413, "262144"),
        (COMPLETIONS, lambda: in_metadata(b"[%b[]]" % (b"[]," * 10_000_000)), 413, "262144"),
        (COMPLETIONS, lambda: in_metadata(b"{%b}" % b",".join(b'"%d":1' % at for at in range(600_000))), 413, "262144"),
        (COMPLETIONS, lambda: in_metadata(b"[" * 900 + b"]" * 900), 400, "128"),
        (COMPLETIONS, lambda: in_metadata(b"1" * 4000), 400, "out of range"),
        (CHATS, lambda: in_chat(documents=[{"a": [0.1] * 200_000}]), 413, "131072 floats"),
        (CHATS, lambda: in_chat(tools=[WEATHER], guided_json="[" + "[]," * 5_000_000 + "[]]"), 413, "256 KiB"),
        ("/v1/messages", lambda: in_metadata(b"[%b1]" % (b"1.5," * 600_000)), 413, "524288"),
        ("/v1/responses", lambda: b'{"input": "1", "metadata": {"a": "%b"}}' % (b"a" * 5_000_000), 413, "4 MiB"),
    ],
    ids=[
        "15M-ids",
        "300k-ids",
        "10M-lists",
        "600k-keys",
        "deep",
        "digits",
        "floats",
        "schema",
        "600k-numbers",
        "repeated",
    ],
)
def test_a_costly_body_is_refused_and_little_of_it_is_built(server, route, body, status, limit):
    http = process_of(server, "http")
    before = http.memory_info().rss
    response = server.http.post(route, content=body())
    assert response.status_code == status and limit in response.json()["error"]["message"]
    assert peak_bytes(http) - before < 200 << 20


def peak_bytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_brackets_and_quotes_in_text_do_not_count(server):
    response = server.http.post(COMPLETIONS, content=in_metadata(json.dumps('[{",\\' * 1_000_000).encode()))
    assert response.status_code == 200


def depth_of(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(inner, list) else 0


texts = st.text('\\"[]{},a', max_size=6)
documents = st.recursive(
    texts | st.just(1), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=9
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(document=documents, scan_bytes=st.integers(1, 9))
def test_the_depth_is_the_decoders_wherever_the_slices_fall(document, scan_bytes):
    content = json.dumps(document).encode()
    with mock.patch.multiple(intake, SCAN_BYTES=scan_bytes, MAX_DEPTH=depth_of(document)):
        intake.check_shape(content)
        with pytest.raises(RequestError, match="nested"):
            intake.check_shape(b"[%b]" % content)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["1"] * 4096, "logit_bias": dict.fromkeys(map(str, range(500)), 1), "stop_token_ids": [5] * 20_000},
        {"prompt": ["1"] * 4096, "stop": [str(at).rjust(1024, "a") for at in range(256)]},
        {"prompt": [[5] * 2000] * 8, "n": 512, "echo": True, "logprobs": 5},
    ],
    ids=["ids", "stops", "logprobs"],
)
def test_large_parameters_for_many_prompts_are_refused_before_they_are_copied(server, fields):
    http = process_of(server, "http")
    before = http.memory_info().rss
    prompt_tokens = server.engine.stats().prompt_tokens
    response = server.http.post(COMPLETIONS, json=fields | {"max_tokens": 1})
    assert response.status_code == 413 and " x " in response.json()["error"]["message"]
    assert peak_bytes(http) - before < 200 << 20 and server.engine.stats().prompt_tokens == prompt_tokens


def test_more_samples_than_the_queue_can_ever_hold_are_too_large(tight):
    for fields in ({"prompt": ["1"] * 400}, {"prompt": ["1"] * 20, "n": 20}, {"prompt": "1", "n": 400}):
        response = tight.http.post(COMPLETIONS, json=fields)
        assert response.status_code == 413 and "--max-queue of 300" in response.text
        assert "retry-after" not in response.headers
    assert len(tight.complete(["1"] * 300, max_tokens=1).choices) == 300


def test_open_requests_hold_a_bounded_share_of_bytes(tight):
    body = {"prompt": PROMPT, "metadata": {"a": " " * 600_000}, "max_tokens": 40}
    endless = body | {"max_tokens": ENDLESS.max_tokens, "ignore_eos": True, "stream": True}
    with tight.http.stream("POST", COMPLETIONS, json=endless):
        assert tight.http.post(COMPLETIONS, json=body).status_code == 429
        assert tight.http.post(COMPLETIONS, json=body, headers={"x-forwarded-for": "another"}).status_code == 200
    wait_for(lambda: is_idle(tight.engine.stats()))
    assert tight.http.post(COMPLETIONS, json=body).status_code == 200


def test_logprobs_that_gather_are_charged_until_they_are_written(tight):
    body = {"prompt": PROMPT, "max_tokens": 60, "ignore_eos": True, "logprobs": 128}
    response = tight.http.post(COMPLETIONS, json=body)
    assert response.status_code == 429 and "6000 top logprobs" in response.text
    assert '"error"' not in tight.http.post(COMPLETIONS, json=body | {"stream": True}).text
    for _ in range(2):  # all is given back
        assert tight.http.post(COMPLETIONS, json=body | {"max_tokens": 40}).status_code == 200


@pytest.mark.parametrize("another", [{"user": "another"}, {"extra_headers": {"x-forwarded-for": "another"}}], ids=str)
def test_a_large_batch_does_not_keep_another_caller_from_starting(tight, another):
    before = tight.engine.stats().generated_tokens
    with tight.complete(["1"] * 60, max_tokens=20, stream=True, extra_body={"ignore_eos": True}):
        assert tight.complete(PROMPT, max_tokens=40, **another).choices[0].text == ANSWER
        assert tight.engine.stats().generated_tokens - before < 60 * 20 / 2
    wait_for(lambda: is_idle(tight.engine.stats()))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "most"), [("1" * 3000, None), ("1" * 500_000, None), ("1", 5000)], ids=["3k", "500k", "max"]
)
def test_what_does_not_fit_the_context_has_the_code_and_the_phrase_that_clients_match(server, text, most, stream):
    context = server.openai.models.retrieve(NAME).max_model_len
    for ask in (lambda **rest: server.chat(user(text), **rest), lambda **rest: server.complete(["1", text], **rest)):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(max_tokens=most, stream=stream)
        assert refused.value.code == "context_length_exceeded"
        assert "context_length_exceeded" in str(refused.value)  # LangChain's test, and then LiteLLM's
        assert f"this model's maximum context length is {context} tokens" in refused.value.body["message"]
