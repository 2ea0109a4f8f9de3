"""`response_format` through the `openai` package. The demo model knows no JSON: the masks write it."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.serving.harness import ANSWER, PROMPT

from .harness import NAME, TOKENIZER, WEATHER, user
from .probes import FAILING_SEED


class Lamp(pydantic.BaseModel):
    colour: Literal["red", "green"]
    on: bool


class Room(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=30)
    lamps: list[Lamp] = pydantic.Field(min_length=1, max_length=2)


@pytest.mark.parametrize("thinking", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_pydantic_model_whole_and_streamed(server, thinking):
    fields = {"model": NAME, "messages": user(PROMPT), "response_format": Room, "n": 2, "temperature": 3, "seed": 0}
    fields["extra_body"] = {"chat_template_kwargs": {"thinking": thinking}, "thinking_token_budget": 3}
    whole = [choice.message.parsed for choice in server.openai.chat.completions.parse(**fields).choices]
    with server.openai.chat.completions.stream(**fields) as events:
        streamed = [choice.message.parsed for choice in events.get_final_completion().choices]
    assert streamed == whole and [type(room) for room in whole] == [Room, Room]


def test_any_object_and_a_regex(server):
    closing = {str(TOKENIZER.token_to_id(mark)): 100 for mark in '"}'}
    answer = server.chat(user(PROMPT), response_format={"type": "json_object"}, logit_bias=closing, max_tokens=50)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    flag = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
    assert server.complete(PROMPT, extra_body={"response_format": flag}).choices[0].text in ("true", "false")
    assert re.fullmatch("[A-Z]{4}", server.complete(PROMPT, extra_body={"regex": "[A-Z]{4}"}).choices[0].text)


def test_a_sample_that_fails_is_a_500_or_a_streams_last_event(server):
    fields = {"seed": FAILING_SEED, "extra_body": {"regex": "[A-Z]{20}"}}
    with pytest.raises(openai.InternalServerError, match="cannot be followed") as failure:
        server.chat(user(PROMPT), **fields)
    assert (failure.value.status_code, failure.value.code, failure.value.param) == (500, "failed", "regex")
    chunks = []
    with pytest.raises(openai.APIError, match="cannot be followed"):
        chunks.extend(server.chat(user(PROMPT), stream=True, **fields))
    assert len("".join(chunk.choices[0].delta.content for chunk in chunks)) == 2  # the third token has no text
    assert server.chat(user(PROMPT)).choices[0].message.content == ANSWER


@pytest.mark.parametrize("strict", [None, False, True])
def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced(server, strict):
    schema = {"type": "array", "items": {"enum": [7]}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
    response = server.http.post("/v1/chat/completions", json={"messages": user(PROMPT), "response_format": form})
    if strict:
        assert response.status_code == 400 and "uniqueItems" in response.json()["error"]["message"]
    else:
        assert response.json()["choices"][0]["message"]["content"] == "[7]"


def test_a_schema_may_hold_an_integer_of_over_64_bits(server):
    schema = {"type": "boolean", "examples": [2**70]}
    response = server.complete(["1", "2"], extra_body={"guided_json": schema})
    assert {choice.text for choice in response.choices} <= {"true", "false"}


@pytest.mark.parametrize("depth", [200, 20_000])
def test_a_deep_schema_in_a_string_is_refused_beside_tools(server, depth):
    body = {"messages": user(PROMPT), "tools": [WEATHER], "guided_json": '{"items":' * depth + "{}" + "}" * depth}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and "guided_json: is too deeply nested" in response.text
