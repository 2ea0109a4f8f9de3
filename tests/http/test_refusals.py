"""Each refusal has OpenAI's body, the right status and the field's name."""

import json

import httpx
import openai
import pytest

from tests.serving.harness import ANSWER, PROMPT, is_idle, wait_for

from .harness import KEY, NAME, WEATHER, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {
    CHAT: {"messages": user(PROMPT), "max_tokens": 1},
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 1},
    "/tokenize": {"prompt": PROMPT},
    "/detokenize": {"tokens": [5]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
BAD_FUNCTION = {"name": "a", "strict": True, "parameters": {"properties": {"b": {"type": "colour"}}}}


@pytest.mark.parametrize(
    ("route", "fields", "status", "param"),
    [
        (CHAT, {"model": "other"}, 404, "model"),
        (CHAT, {"temperature": -1}, 400, "temperature"),
        (CHAT, {"temperature": -1, "stream": True}, 400, "temperature"),
        (CHAT, {"temperature": "hot"}, 400, "temperature"),
        (CHAT, {"n": 10**9}, 400, "n"),
        (CHAT, {"seed": 2**64}, 400, "seed"),
        (CHAT, {"max_completion_tokens": 5000}, 400, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 500}, 400, "top_logprobs"),
        (CHAT, {"logit_bias": {"one": 1}}, 400, "logit_bias"),
        (CHAT, {"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        (CHAT, {"stroe": True}, 400, "stroe"),
        (CHAT, {"response_format": {"type": "yaml"}}, 400, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "response_format.json_schema"),
        (CHAT, {"response_format": BAD_FORMAT, "stream": True}, 400, "response_format"),
        (COMPLETIONS, {"prompt": ["1", "2"], "min_tokens": -(2**64)}, 400, "min_tokens"),
        (COMPLETIONS, {"prompt": ["1", "2"], "max_tokens": 2**64}, 400, "max_tokens"),
        (COMPLETIONS, {"response_format": BAD_FORMAT}, 400, "response_format"),
        (CHAT, {"regex": "(a"}, 400, "regex"),
        (CHAT, {"regex": "a", "tools": [WEATHER]}, 400, "regex"),
        (CHAT, {"tool_choice": WEATHER}, 400, "tool_choice"),
        (CHAT, {"stream_options": {"include_all": True}}, 400, "stream_options.include_all"),
        (CHAT, {"messages": None}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, 400, "messages[0].role"),
        (CHAT, {"messages": user(None)}, 400, "messages[0].content"),
        (CHAT, {"messages": user([IMAGE])}, 400, "messages[0].content"),
        (CHAT, {"messages": user("1" * 3000)}, 400, "messages"),
        (CHAT, {"messages": user("1" * 200_000)}, 400, "messages"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs"),
        (CHAT, {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"tools": [{"type": "custom"}]}, 400, "tools[0].type"),
        (CHAT, {"tools": [WEATHER | {"function": {"name": "a b"}}]}, 400, "tools[0].function.name"),
        (CHAT, {"tools": [WEATHER | {"function": BAD_FUNCTION}]}, 400, "tools"),
        (COMPLETIONS, {"prompt": ""}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [[5], []]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [5, "a"]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [-1], "echo": True}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [[5], [5] * 3000], "max_tokens": 2000, "ignore_eos": True}, 400, "prompt"),
        (COMPLETIONS, {"best_of": 2}, 400, "best_of"),
        (COMPLETIONS, {"suffix": "a"}, 400, "suffix"),
        ("/tokenize", {"messages": user("a")}, 400, "prompt"),
        ("/detokenize", {"tokens": [512]}, 400, "tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field(server, route, fields, status, param):
    response = server.http.post(route, json=VALID[route] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert error["message"].startswith(f"{param}: ")
    wait_for(lambda: is_idle(server.engine.stats()))


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{'a': 1}", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 100_000],
    ids=len,
)
def test_a_body_that_is_not_json(server, content):
    response = server.http.post(COMPLETIONS, content=content)
    assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "text", ["\ud83d", "\ud83d and more text", "\ude00", "\ud83d\ud83d", "\ud83d\n", "\ud83dab"], ids=ascii
)
@pytest.mark.parametrize("rest", [{}, {"max_tokens": 1}])
def test_half_a_surrogate_pair_is_named(server, text, rest):
    response = server.http.post(COMPLETIONS, content=json.dumps({"prompt": text} | rest))
    assert response.status_code == 400 and "half of a UTF-16 surrogate pair" in response.text


def test_a_huge_body_a_wrong_route_and_a_wrong_method(server):
    responses = server.http.post(CHAT, content=bytes(33 << 20)), server.http.get("/models"), server.http.get(CHAT)
    assert [response.status_code for response in responses] == [413, 404, 405]
    assert all(response.json()["error"]["message"] for response in responses)


def test_the_openai_package_raises_the_matching_errors(server):
    with pytest.raises(openai.BadRequestError, match="top_p") as refused:
        server.chat(user(PROMPT), top_p=2, stream=True)
    assert (refused.value.param, refused.value.code) == ("top_p", "invalid")
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.openai.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError) as refused:
        server.openai.with_options(api_key=KEY + "x").models.list()
    assert KEY not in refused.value.response.text
    assert server.chat(user(PROMPT)).choices[0].message.content == ANSWER


def test_only_probes_scrapes_and_preflights_need_no_key(server):
    with httpx.Client(base_url=server.engine.http_url) as keyless:
        assert [keyless.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        assert {keyless.post(route, json=body).status_code for route, body in VALID.items()} == {401}
        for header in (KEY.encode(), f"Basic {KEY}".encode(), b"Bearer", b"Bearer \xe9"):
            assert keyless.get("/v1/models", headers={"authorization": header}).status_code == 401
        asking = {"origin": "null", "access-control-request-method": "POST"}
        assert keyless.options(CHAT, headers=asking).headers["access-control-allow-origin"] == "*"
