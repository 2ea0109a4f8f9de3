"""No body fails a route or ends a process. The bodies are rich valid ones, with a few values changed anywhere."""

import copy
import json
import random

import pytest

from latentserve.runtime.chat.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from latentserve.runtime.http.apis.messages_body import MessagesBody
from latentserve.runtime.http.apis.responses_body import ResponsesBody
from tests.serving.harness import ANSWER, PROMPT, is_idle, wait_for

from .harness import COUNT, user
from .test_messages import as_anthropic
from .test_responses import CODEX_TOOLS, flat

SCHEMA = COUNT["function"]["parameters"]
TEXT = [{"type": "text", "text": "1"}]
CHAT = {
    "messages": [
        {"role": "system", "content": TEXT},
        {
            "role": "assistant",
            "reasoning": "2",
            "tool_calls": [{"id": "a", "function": {"name": "count", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "3"},
        *user("4"),
    ],
    "tools": [COUNT],
    "tool_choice": "auto",
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "chat_template_kwargs": {"a": 1},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        *user([{"type": "document", "source": {"type": "text", "data": "1"}}]),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "2"}, *TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "count", "input": {"to": 1}}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "b"}]}]),
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "b"}}]},
    ],
    "tools": [as_anthropic(COUNT)],
    "tool_choice": {"type": "tool", "name": "count"},
    "thinking": {"type": "adaptive"},
    "stop_sequences": ["a"],
    "metadata": {"user_id": "a"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
RESPONSES = {
    "instructions": "1",
    "input": [
        *user(TEXT),
        {"type": "reasoning", "summary": TEXT},
        {"type": "function_call", "call_id": "a", "name": "count", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "2"},
        {"type": "function_call_output", "call_id": "a", "output": TEXT},
        {"type": "tool_search_output", "tools": [flat(COUNT)]},
    ],
    "tools": CODEX_TOOLS[1:],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "count"}]},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
COMPLETION = {"prompt": [[5, 6], "1"], "echo": True, "logprobs": 1, "logit_bias": {"5": 1}, "stop": ["a"]}
ROUTES = {
    "/v1/chat/completions": (ChatBody, CHAT),
    "/v1/completions": (CompletionBody, COMPLETION),
    "/v1/messages": (MessagesBody, MESSAGES),
    "/v1/messages/count_tokens": (MessagesBody, MESSAGES),
    "/v1/responses": (ResponsesBody, RESPONSES),
    "/v1/responses/input_tokens": (ResponsesBody, RESPONSES),
    "/tokenize": (TokenizeBody, CHAT),
    "/detokenize": (DetokenizeBody, {"tokens": [5, 300]}),
}
NUMBERS = [0, 1, 2, -1, -2, 511, 512, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, 1e308, 5e-324]
WORDS = [
    "",
    " ",
    "\0",
    "\n",
    "東",
    "{",
    "<think>",
    "</think>",
    "<|end|>",
    "<｜tool▁call▁begin｜>",
    "9" * 5000,
    "٣",
    "{index}",
]
ODD = [None, True, False, [], {}, [[]], [None], [""], {"": None}, {"$ref": "#"}, json.loads("[" * 110 + "]" * 110)]


def places(value):
    """Each container within `value`, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


PARTS = [holder[key] for _, body in ROUTES.values() for holder, key in places(body)]


def mutated(rng, kind, valid):
    body = {key: value for key, value in json.loads(json.dumps(valid)).items() if rng.random() < 0.9}
    if "stream" in kind.__struct_fields__:
        body["stream"] = rng.random() < 0.5
    for _ in range(rng.randint(1, 2)):
        value = copy.deepcopy(rng.choice(rng.choice([NUMBERS, WORDS, ODD, PARTS])))
        holder, key = rng.choice(list(places(body)) or [(body, "model")])
        move = rng.random()
        if move < 0.35:
            body[rng.choice(kind.__struct_fields__)] = rng.choice([value, value, [value]])
        elif move < 0.5 and holder:
            del holder[key]
        elif move < 0.8 and holder:  # of the same type, so that it gets past the decoder
            alike = [each for each in (*NUMBERS, *WORDS, *ODD, *PARTS) if type(each) is type(holder[key])]
            holder[key] = copy.deepcopy(rng.choice(alike))
        else:
            holder[key] = value
    if "max_tokens" in kind.__struct_fields__ and body.get("max_tokens") in (None, 511, 512):
        body["max_tokens"] = 1  # for speed, as is the next
    return {
        key: value
        for key, value in body.items()
        if key not in ("n", "max_output_tokens", "max_completion_tokens") or value not in (511, 512)
    }


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("route", ROUTES)
def test_no_body_fails_a_route(server, route, count):
    rng = random.Random(f"{route} {count}")
    statuses = set()
    for _ in range(count):
        content = json.dumps(mutated(rng, *ROUTES[route]))
        response = server.http.post(route, content=content)
        assert response.status_code in (200, 400, 404, 413), (response.text, content)
        if "event-stream" in response.headers["content-type"]:
            assert '"error":{' not in response.text, (response.text, content)
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
    wait_for(lambda: is_idle(server.engine.stats()))
    assert server.chat(user(PROMPT)).choices[0].message.content == ANSWER
