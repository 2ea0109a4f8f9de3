"""Tools and thinking through a real server: what the model is shown, and what the client gets."""

import json

import jsonschema
import openai
import pytest

from .harness import COUNT, NAME, SWITCH, WEATHER, serving, user
from .templates import TEMPLATES, written_calls, written_thinking

CALLS = [("get_weather", '{"city": "東京"}'), ("get_weather", '{"city": "Oslo"}')]


@pytest.fixture(
    scope="module",
    params=[form if form == "deepseek-v3.1" else pytest.param(form, marks=pytest.mark.full) for form in TEMPLATES],
)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def served(form, server, tmp_path_factory):
    if form == "deepseek-v3.1":
        yield server
    else:
        with serving(tmp_path_factory.mktemp(form), TEMPLATES[form]) as own:
            yield own


def answer_of(server, stream, **fields):
    if not stream:
        return server.chat(user("Weather?"), **fields).choices[0]
    with server.openai.chat.completions.stream(model=NAME, messages=user("Weather?"), **fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_with_calls_and_the_prompt_of_the_next(served, form, stream):
    text = written_thinking(form, "Two cities.") + "I will look." + written_calls(form, CALLS)
    choice = answer_of(served, stream, tools=[WEATHER], **served.dictating(text))
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", CALLS)
    assert len({call.id for call in message.tool_calls}) == 2

    choice = answer_of(served, stream, tools=[WEATHER], **served.dictating(written_calls(form, CALLS[:1])))
    [call] = choice.message.tool_calls
    assert choice.message.content is None
    history = [
        *user("Weather?"),
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    before, after = served.prompt_of(history, tools=[WEATHER]).split("[user]Weather?")
    assert written_calls(form, CALLS[:1]) in after and "Rain" in after
    schema = json.dumps(WEATHER["function"]["parameters"], sort_keys=form == "kimi")
    assert schema in before and "The weather in a city" in before
    if form.startswith("deepseek"):
        assert written_calls(form, [("NAME", "ARGUMENTS")]) in before
    assert (
        served.chat(history, tools=[WEATHER], **served.dictating("It rains.")).choices[0].message.content == "It rains."
    )


def test_one_call_at_most_and_none_when_they_are_off(served, form):
    text = written_calls(form, CALLS)
    one = answer_of(served, False, tools=[WEATHER], parallel_tool_calls=False, **served.dictating(text))
    assert (one.finish_reason, calls_of(one)) == ("tool_calls", CALLS[:1])
    off = served.chat(user("a"), tools=[WEATHER], tool_choice="none", **served.dictating(text))
    assert (off.choices[0].message.content, off.choices[0].finish_reason) == (text, "stop")
    assert off.usage.prompt_tokens == served.chat(user("a"), tools=[WEATHER], max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize(
    ("choice", "parallel", "stream"),
    [
        ({"type": "function", "function": {"name": "switch"}}, True, True),
        pytest.param("required", False, False, marks=pytest.mark.full),
        pytest.param("required", True, True, marks=pytest.mark.full),
    ],
    ids=["named", "one", "any number"],
)
def test_forced_calls_fit_their_schemas(served, choice, parallel, stream):
    """Nothing is dictated here: the demo model, which knows only numbers, is made to write these."""
    fields = {"tool_choice": choice, "parallel_tool_calls": parallel, "temperature": 20, "seed": 0, "max_tokens": 1000}
    answer = answer_of(served, stream, tools=[COUNT, SWITCH], **fields)
    assert answer.finish_reason == "tool_calls" and not answer.message.content
    names = [name for name, _ in calls_of(answer)]
    assert names == ["switch"] if choice != "required" else len(names) == 1 or parallel
    for name, arguments in calls_of(answer):
        jsonschema.validate(json.loads(arguments), (COUNT if name == "count" else SWITCH)["function"]["parameters"])


def test_a_strict_tool_leaves_an_answer_in_words_alone(server):
    messages = user("12")
    loose = COUNT | {"function": COUNT["function"] | {"strict": False}}
    strict, free = (server.chat(messages, tools=[tool], max_tokens=12).choices[0].message for tool in (COUNT, loose))
    assert strict.content == free.content != ""


def test_a_call_that_is_cut_short_says_so(server):
    text = written_calls("deepseek-v3.1", [("get_weather", json.dumps({"city": "語" * 100}, ensure_ascii=False))])
    choice = answer_of(server, False, tools=[WEATHER], max_tokens=30, **server.dictating(text))
    [(_, arguments)] = calls_of(choice)
    assert choice.finish_reason == "length" and arguments.startswith('{"city": "語')
    choice = answer_of(server, False, tools=[WEATHER], stop="語", **server.dictating(text))
    assert (choice.finish_reason, calls_of(choice)) == ("stop", [("get_weather", '{"city": "')])


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_that_the_template_has_opened(server, stream):
    fields = server.dictating("Hm.\n</think>\n\nYes.") | {"extra_body": {"chat_template_kwargs": {"thinking": True}}}
    message = answer_of(server, stream, **fields).message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_a_turn_with_both_text_and_calls_loses_neither(served, form):
    call = {"id": "functions.get_weather:0", "function": {"name": "get_weather", "arguments": CALLS[0][1]}}
    prompt = served.prompt_of([*user("a"), {"role": "assistant", "content": "I will look.", "tool_calls": [call]}])
    assert written_calls(form, CALLS[:1]) in prompt.split("I will look.")[1]


def test_the_tools_follow_the_users_system_prompt(server):
    prompt = server.prompt_of([{"role": "system", "content": "Be brief."}, *user("a")], tools=[WEATHER])
    assert prompt.startswith("<|begin|>[system]Be brief.\n\n## Tools") and prompt.count("[system]") == 1


@pytest.mark.full
def test_a_model_that_has_no_format_refuses_tools(tmp_path):
    with (
        serving(tmp_path, "{{ tools }}{{ messages }}") as server,
        pytest.raises(openai.BadRequestError, match="Kimi-K2"),
    ):
        server.chat(user("a"), tools=[WEATHER])
