"""The `openai` package's Responses client against a real server."""

import itertools
import json
import uuid

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving.harness import ANSWER, PROMPT

from .harness import COUNT, NAME, SWITCH, WEATHER, user
from .probes import FAILING_SEED
from .templates import written_calls, written_thinking

FORM = "deepseek-v3.1"
CALLS = [("get_weather", '{"city": "東京"}'), ("get_weather", '{"city": "Oslo"}')]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def flat(tool):
    return {"type": "function", **tool["function"]}


def events_of(server, **body):
    """Each is valid by the package's types."""
    lines = server.http.post("/v1/responses", json=body | {"stream": True}).raise_for_status().text.split("\n\n")
    events = []
    for number, line in enumerate(lines[:-1]):
        name, data = line.split("\ndata: ")
        events.append(EVENT.validate_json(data))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
    return events


@pytest.fixture(params=["whole", "stream"])
def ask(request, server):
    def ask(input, **fields):
        if request.param == "whole":
            raw = server.openai.responses.with_raw_response.create(model=NAME, input=input, **fields)
            return Response.model_validate_json(raw.text)
        with server.openai.responses.stream(model=NAME, input=input, **fields) as stream:
            return list(stream)[-1].response

    return ask


def test_the_models_own_answer_and_its_usage(server, ask):
    usage = server.chat(user(PROMPT)).usage
    response = ask(PROMPT, metadata={"run": "1"})
    assert (response.output_text, response.status, response.metadata) == (ANSWER, "completed", {"run": "1"})
    assert (response.usage.output_tokens, response.usage.total_tokens) == (usage.completion_tokens, usage.total_tokens)
    assert server.openai.responses.input_tokens.count(model=NAME, input=PROMPT).input_tokens == usage.prompt_tokens


def test_an_answer_that_is_cut_short(ask):
    response = ask(PROMPT, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[0].status == "incomplete" and ANSWER.startswith(response.output_text)


def test_thinking_and_calls_and_the_next_round(server, ask):
    text = "Two cities.\n</think>I will look." + written_calls(FORM, CALLS)
    fields = {"tools": [flat(WEATHER)], "reasoning": {"effort": "high", "summary": "auto"}}
    response = ask("Weather?", extra_body=server.dictating(text), **fields)
    thinking, _, *calls = response.output
    assert (thinking.content[0].text, response.output_text) == ("Two cities.", "I will look.")
    assert [(call.name, call.arguments) for call in calls] == CALLS and len({call.call_id for call in calls}) == 2
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    history = [*user("Weather?"), *(item.model_dump() for item in response.output), *results]
    assert ask(history, extra_body=server.dictating("Wet.</think>It rains."), **fields).output_text == "It rains."


def test_the_order_of_events_and_their_sum(server):
    text = written_thinking(FORM, "Hm, let me see.") + "I will look." + written_calls(FORM, CALLS[:1])
    events = events_of(server, input="?", tools=[flat(WEATHER)], **server.dictating(text))

    def item(stream, *part):
        return "output_item.added", *part[:1], f"{stream}.delta", f"{stream}.done", *part[1:], "output_item.done"

    part = "content_part.added", "content_part.done"
    assert [name.removeprefix("response.") for name, _ in itertools.groupby(each.type for each in events)] == [
        *("created", "in_progress"),
        *item("reasoning_text", *part),
        *item("output_text", *part),
        *item("function_call_arguments"),
        "completed",
    ]
    output = events[-1].response.output
    assert [each.item for each in events if each.type == "response.output_item.done"] == output
    deltas = [each for each in events if each.type.endswith(".delta")]
    sums = ["".join(each.delta for each in deltas if each.item_id == item.id) for item in output]
    assert sums == ["Hm, let me see.", "I will look.", CALLS[0][1]]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "count"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "count"}]},
    ],
    ids=["named", "allowed"],
)
def test_a_forced_call(ask, choice):
    [call] = ask(PROMPT, tools=[flat(SWITCH), flat(COUNT)], tool_choice=choice, parallel_tool_calls=False).output
    assert call.name == "count" and 1 <= json.loads(call.arguments)["to"] <= 99


def test_a_text_format(server):
    class Switch(pydantic.BaseModel):
        on: bool

    assert isinstance(server.openai.responses.parse(model=NAME, input=PROMPT, text_format=Switch).output_parsed, Switch)


CODEX_TOOLS = [
    {"type": "namespace", "name": "sky", "description": "Above", "tools": [flat(WEATHER)]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search", "external_web_access": False},
]
CODEX_CALLS = [("sky__get_weather", '{"city": "Oslo"}'), ("patch", '{"input": "+a\\n"}'), ("tool_search", '{"q": "n"}')]


def test_a_round_as_codex_has_it_shows_the_model_what_its_chat_would(tight, logged):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    fields = {
        "instructions": "Be brief.",
        "input": [message("developer", "Be right.", "Be kind."), message("user", "Look.")],
        "tools": CODEX_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
    }
    output = events_of(tight, **fields, **tight.dictating("Yes." + written_calls(FORM, CODEX_CALLS)))[
        -1
    ].response.output
    _, weather, patch, search = output
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "get_weather")
    assert (patch.type, patch.input) == ("custom_tool_call", "+a\n")
    assert (search.type, search.arguments) == ("tool_search_call", {"q": "n"})

    fields["input"] += [
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        *(item.model_dump() for item in output),
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": [{"type": "input_text", "text": "Ok"}]},
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Rain"},
        {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [flat(COUNT)]},
    ]
    name = uuid.uuid4().hex
    events_of(tight, **fields, user=name, max_output_tokens=1)
    tools, conversation = logged(caller=f"127.0.0.1/{name}")[0].figures["prompt"].split("[user]")
    assert all(words in tools for words in ("Be brief.", "Be right.\nBe kind.", "start: /.+/", "### count"))
    assert "web_search" not in tools
    results = '[tool]Rain[tool]Ok[tool]{"tools": ["count"]}'
    assert conversation == f"Look.[assistant]Yes.{written_calls(FORM, CODEX_CALLS)}{results}[assistant]</think>"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input[0].content[0]", "input_image"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "not supported"),
        ({"input": []}, "input", "is empty"),
        ({"tools": [{"type": "web_search"}]}, "tools", "cannot search the web"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "a"}}}}, "text.format", ""),
        ({"input": "1" * 3000}, "input", "context_length_exceeded"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_field_as_this_api_does(server, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.responses.create(**{"model": NAME, "input": PROMPT, "stream": True} | fields)
    assert refused.value.param == param and words in refused.value.response.text


def test_a_stream_that_fails(server):
    fields = {"regex": "[a-z ]{99}", "seed": FAILING_SEED}
    *_, error, failed = events_of(server, input=PROMPT, **fields)
    assert (error.type, failed.response.status, failed.response.error.message) == ("error", "failed", error.message)
    with pytest.raises(openai.APIError):
        list(server.openai.responses.create(model=NAME, input=PROMPT, stream=True, extra_body=fields))
