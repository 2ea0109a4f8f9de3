"""The `anthropic` package against a real server. It validates every response and event by its own types."""

import itertools
import re
import uuid

import anthropic
import pydantic
import pytest

from tests.serving.harness import ANSWER, DEADLINE, PROMPT, aborting

from .harness import COUNT, KEY, NAME, TOKENIZER, WEATHER, user
from .probes import FAILING_SEED
from .templates import written_calls, written_thinking

FORM = "deepseek-v3.1"
CALLS = [("get_weather", '{"city": "東京"}'), ("get_weather", '{"city": "Oslo"}')]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def as_anthropic(tool):
    function = dict(tool["function"])
    return {"input_schema": function.pop("parameters"), **function}


def client_of(server, **options):
    options = {"api_key": KEY, "max_retries": 0, "timeout": DEADLINE, "_strict_response_validation": True} | options
    return anthropic.Anthropic(base_url=server.engine.http_url, **options)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(params=["whole", "stream"])
def ask(request, client):
    def ask(messages, **fields):
        fields = {"model": NAME, "max_tokens": 400, "messages": messages} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_the_models_own_answer_and_its_usage(server, client, ask):
    usage = server.chat(user(PROMPT)).usage
    message = ask(user(PROMPT))
    assert ([block.text for block in message.content], message.stop_reason) == ([ANSWER], "end_turn")
    assert message.usage.output_tokens == usage.completion_tokens
    assert client.messages.count_tokens(model=NAME, messages=user(PROMPT)).input_tokens == usage.prompt_tokens
    assert message.usage.input_tokens == usage.prompt_tokens


def test_cached_tokens_are_counted_apart(client, ask):
    messages = user(uuid.uuid4().hex * 5)
    first, second = (ask(messages, max_tokens=1).usage for _ in range(2))
    whole = client.messages.count_tokens(model=NAME, messages=messages).input_tokens
    assert (first.input_tokens, first.cache_read_input_tokens) == (whole, 0)
    assert 0 < second.cache_read_input_tokens == whole - second.input_tokens


def test_stop_reasons(ask):
    stopped = ask(user(PROMPT), stop_sequences=["never", " two"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("one thousand", "stop_sequence")
    assert stopped.stop_sequence == " two"
    assert ask(user(PROMPT), max_tokens=2).stop_reason == "max_tokens"


def test_thinking_and_calls_and_the_next_round(server, client, ask):
    text = "Two cities.\n</think>I will look." + written_calls(FORM, CALLS)
    fields = {"tools": [as_anthropic(WEATHER)], "thinking": {"type": "adaptive"}}
    message = ask(user("Weather?"), extra_body=server.dictating(text), **fields)
    thinking, words, *calls = message.content
    assert (thinking.thinking, words.text, message.stop_reason) == ("Two cities.", "I will look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("get_weather", {"city": city}) for city in ("東京", "Oslo")]
    assert thinking.signature and len({call.id for call in calls}) == 2
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    history = [*user("Weather?"), {"role": "assistant", "content": message.content}, *user(results)]
    last = ask(history, extra_body=server.dictating("Wet.</think>It rains."), **fields)
    assert (last.content[-1].text, last.stop_reason) == ("It rains.", "end_turn")


def test_a_thinking_budget(server, ask):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 3}, "extra_body": {"ignore_eos": True}}
    message = ask(user(PROMPT), max_tokens=20, **fields)
    tag = TOKENIZER.encode("</think>", add_special_tokens=False).ids
    assert message.content[0].type == "thinking"
    assert message.usage.output_tokens_details.thinking_tokens == 3 + len(tag)


def test_the_order_of_events(server, client):
    text = written_thinking(FORM, "Hm, let me see.") + "I will look." + written_calls(FORM, CALLS[:1])
    fields = {"tools": [as_anthropic(WEATHER)], "extra_body": server.dictating(text), "stream": True}
    events = client.messages.create(model=NAME, max_tokens=400, messages=user("?"), **fields)
    steps = (
        (each.delta if each.type == "content_block_delta" else each, getattr(each, "index", "")) for each in events
    )
    assert [name for name, _ in itertools.groupby(f"{step.type}{index}" for step, index in steps)] == [
        "message_start",
        *("content_block_start0", "thinking_delta0", "signature_delta0", "content_block_stop0"),
        *("content_block_start1", "text_delta1", "content_block_stop1"),
        *("content_block_start2", "input_json_delta2", "content_block_stop2"),
        *("message_delta", "message_stop"),
    ]


def test_a_call_that_is_cut_short_can_be_sent_back(server, ask):
    fields = {"tools": [as_anthropic(WEATHER)], "max_tokens": 400}
    message = ask(user("?"), extra_body=server.dictating(written_calls(FORM, CALLS).partition("京")[0]), **fields)
    assert message.stop_reason != "tool_use"
    assert ask(
        [*user("?"), {"role": "assistant", "content": message.content}, *user("Again")], **fields | {"max_tokens": 1}
    )


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "count"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_forced_call(ask, choice):
    message = ask(user(PROMPT), tools=[as_anthropic(COUNT)], tool_choice=choice)
    [call] = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "count") and 1 <= call.input["to"] <= 99


def test_an_output_format(client):
    class Switch(pydantic.BaseModel):
        on: bool

    message = client.messages.parse(model=NAME, max_tokens=99, messages=user(PROMPT), output_format=Switch)
    assert isinstance(message.parsed_output, Switch)


def prompt_seen(tight, logged, **fields):
    name = uuid.uuid4().hex
    with client_of(tight) as client:
        client.beta.messages.create(model=NAME, max_tokens=1, metadata={"user_id": name}, **fields)
    return logged(caller=f"127.0.0.1/{name}")[0].figures["prompt"]


def test_a_request_as_claude_code_sends_it_shows_the_model_what_its_chat_would(tight, logged):
    def text(words):
        return {"type": "text", "text": words, **CACHED}

    def call(at, name):
        return {"type": "tool_use", "id": f"toolu_{at}", "name": name, "input": {"city": "Oslo"}}

    found = [{"type": "tool_reference", "tool_name": "count"}]
    seen = prompt_seen(
        tight,
        logged,
        betas=["claude-code-20250219", "interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[text("x-anthropic-billing-header: cc_version=2.1.0;"), text("Be brief."), text("Be right.")],
        messages=[
            *user([text("Look."), {"type": "document", "source": {"type": "text", "data": "A map"}}]),
            {"role": "system", "content": [text("Old")], "clear_at": "next_user_message"},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("Yes."), call(1, "a")]},
            {"role": "assistant", "content": [call(2, "b")]},
            *user(
                [
                    {"type": "tool_result", "tool_use_id": "toolu_2", "content": found},
                    {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No city", "is_error": True},
                    text("Go on."),
                ]
            ),
            {"role": "system", "content": [text("It is late.")]},
        ],
        tools=[
            as_anthropic(WEATHER) | CACHED,
            as_anthropic(COUNT) | {"defer_loading": True},
            {"name": "hidden", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    calls = [{"id": name, "function": {"name": name, "arguments": '{"city": "Oslo"}'}} for name in "ab"]
    chat = [
        {"role": "system", "content": "Be brief.\nBe right."},
        *user("Look.\nA map"),
        {"role": "assistant", "content": "Yes.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No city"},
        {"role": "tool", "tool_call_id": "b", "content": "The tool count can now be called."},
        *user("Go on."),
        {"role": "system", "content": "It is late."},
    ]
    assert seen == tight.prompt_of(chat, tools=[WEATHER, COUNT], chat_template_kwargs={"thinking": True})


def test_a_last_message_of_the_assistant_is_continued(tight, logged):
    seen = prompt_seen(tight, logged, messages=[*user("Count."), {"role": "assistant", "content": "One, two"}])
    assert seen.endswith("[user]Count.[assistant]One, two")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([IMAGE])}, r"messages\[0\].content\[0\].type: 'image' is not supported"),
        (
            {"messages": user([{"type": "tool_use", "id": "a", "name": "a", "input": {}}])},
            "belongs in a message of the as",
        ),
        ({"messages": []}, "messages: is empty"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]: .*Anthropic's own"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice: 'absent' is not among"),
        ({"stop_sequences": [""]}, "stop_sequences: "),
        ({"container": "one"}, "container: is not supported"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}, "output_config.format: "),
        # Claude Code reads the figures in these.
        ({"messages": user("1" * 3000)}, r"prompt is too long: 3001 tokens > 2048 maximum"),
        ({"messages": user("1" * 500_000)}, "prompt is too long; this model's maximum context length is 2048"),
        ({"max_tokens": 32000}, r"input length and `max_tokens` exceed context limit: 5 \+ 32000 > 2048"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_is_in_anthropics_form(ask, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refused:
        ask(**{"messages": user(PROMPT)} | fields)
    response = anthropic.types.ErrorResponse.model_validate(refused.value.body)
    assert response.error.type == "invalid_request_error" and response.request_id == refused.value.request_id
    assert re.search(words, response.error.message)


def test_keys_and_models(server, client):
    with client_of(server, api_key="wrong") as stranger, pytest.raises(anthropic.AuthenticationError) as refused:
        stranger.messages.count_tokens(model=NAME, messages=user(PROMPT))
    assert refused.value.body["error"]["type"] == "authentication_error"
    with client_of(server, api_key=None, auth_token=KEY) as bearer:
        assert [model.id for model in bearer.models.list()] == [NAME]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(model="other", max_tokens=1, messages=user(PROMPT))


def test_a_stream_that_fails_or_is_left(server, client):
    fields = {"model": NAME, "messages": user(PROMPT), "max_tokens": 2000, "stream": True}
    stream = client.messages.create(**fields, extra_body={"regex": "[a-z ]{99}", "seed": FAILING_SEED})
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)
    with aborting(server.engine), client.messages.create(**fields, extra_body={"ignore_eos": True}) as stream:
        next(stream)
