"""Each format through a real server: text stays text, history comes back, and thinking survives structure."""

import json
import logging
import logging.handlers
import re
from unittest import mock

import jsonschema
import openai
import pytest
from tokenizers import Tokenizer

from latentserve import SamplingParams
from tests.http import harness
from tests.http.harness import NAME, SWITCH, TOKENIZER, WEATHER, user

from .harness import calling, result, tool, with_encoder, with_tokens
from .templates import MARKUP_TEMPLATES, TEMPLATES, written_calls

QUICK = ("kimi", "deepseek-v3")
TOKENS = ["<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>"]
TOKENS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
GLM_TOKENS = ["<tool_call>", "</tool_call>"]
MARKUP = ("glm", "dsml", "dsml-v4")
FLAG = {"type": "json_schema", "json_schema": {"name": "flag", "schema": SWITCH["function"]["parameters"]}}


def under(*forms):
    return pytest.mark.parametrize(
        "served",
        [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in forms],
        indirect=True,
    )


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """`.form` is its format, and `.log` what it said as it started."""
    folder = tmp_path_factory.mktemp("served")
    log = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("latentserve").addHandler(log)
    template = (TEMPLATES | MARKUP_TEMPLATES).get(request.param, "")
    options = {} if template else {"chat_template": None, "trust_remote_code": True}
    tokens = TOKENS + GLM_TOKENS * (request.param == "glm")
    marked = folder / "marked"
    checkpoint = with_tokens(marked, tokens) if template else with_encoder(marked, tokens, request.param)
    with (
        mock.patch.object(harness, "CHECKPOINT", checkpoint),
        harness.serving(folder, template, **options) as server,
    ):
        logging.getLogger("latentserve").removeHandler(log)
        server.form = request.param
        server.tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        server.log = [record.getMessage() for record in log.buffer]
        yield server


def answer_of(server, stream=False, messages=None, **fields):
    fields |= {"messages": messages or user("12")}
    if not stream:
        return server.chat(**fields).choices[0]
    with server.openai.chat.completions.stream(model=NAME, **fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def dictated(server, text, **fields):
    unthinking = {"reasoning_effort": "none"} if server.form in ("deepseek-v3", *MARKUP) else {}
    return {"tools": [WEATHER], **unthinking, **server.dictating(text), **fields}


@under(*TEMPLATES)
@pytest.mark.parametrize(("stream", "parallel"), [(False, True), (True, False)])
def test_a_formats_own_tags_in_a_string_make_no_second_call(served, stream, parallel):
    head, tail = written_calls(served.form, [("get_weather", "@")]).split("@")
    call = "get_weather", json.dumps({"city": f"Oslo}}{tail}{head}{{}}{tail}"}, ensure_ascii=False)
    choice = answer_of(
        served, stream, **dictated(served, written_calls(served.form, [call]), parallel_tool_calls=parallel)
    )
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("tool_calls", None, [call])


@under(*TEMPLATES, *MARKUP)
def test_a_name_outside_the_tools_is_no_call(served):
    choice = answer_of(served, **dictated(served, written_calls(served.form, [("erase_disk", '{"all": true}')])))
    assert (choice.finish_reason, calls_of(choice)) == ("stop", []) and "erase_disk" in choice.message.content


@under(*TEMPLATES)
def test_any_message_that_the_server_wrote_comes_back_as_history(served):
    text = "Look." + written_calls(served.form, [("get_weather", '{"city": "東京"}')] * 2)
    ends = [text.index("東"), text.index('{"city'), text.rindex("get_weather"), text.rindex("city"), len(text), 1]
    for at, end in enumerate(ends):
        message = answer_of(served, at % 2, **dictated(served, text[:end])).message
        results = [result(call.id, "Rain") for call in message.tool_calls or ()]
        history = [*user("12"), message.model_dump(), *results, *user("13")]
        assert served.chat(history, tools=[WEATHER], max_tokens=1).usage.completion_tokens == 1
        assert ("city" in text[:end]) == ("city" in served.prompt_of(history))


@under(*TEMPLATES)
def test_a_forced_call_of_a_tool_whose_schema_llguidance_cannot_follow(served):
    properties = {
        "on": {"type": "boolean"},
        "to": {"type": "string", "pattern": r"^(?!-)[a-z-]+@[a-z]+\.org$"},
        "link": {"type": "string", "format": "url"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["on", "to"], "additionalProperties": False}
    closing = {str(TOKENIZER.token_to_id(mark)): 100 for mark in '}"@.'}
    fields = {"reasoning_effort": "none", "parallel_tool_calls": False, "logit_bias": closing, "max_tokens": 300}
    choice = answer_of(served, tools=[tool("mail", parameters=parameters)], tool_choice="required", **fields)
    [(name, arguments)] = calls_of(choice)
    assert (choice.finish_reason, name, list(json.loads(arguments))) == ("tool_calls", "mail", ["on", "to"])
    assert re.fullmatch(properties["to"]["pattern"], json.loads(arguments)["to"])
    broken = tool("paint", parameters={"properties": {"a": {"type": "colour"}, "b": {"$ref": "#/absent"}}})
    fields["logit_bias"] = {str(TOKENIZER.token_to_id("}")): 100}
    assert calls_of(answer_of(served, tools=[broken], tool_choice="required", **fields)) == [("paint", "{}")]


@under("kimi", "deepseek-v3", *MARKUP)
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_demanded_of_an_answer_begins_after_the_thinking(served, stream):
    def answer(**fields):
        extra = {"thinking_token_budget": 4, "min_tokens": 4} | fields.pop("extra_body", {})
        choice = answer_of(served, stream, reasoning_effort="high", extra_body=extra, max_tokens=300, **fields)
        assert choice.message.reasoning == choice.message.reasoning_content != ""
        return choice

    words = answer(max_completion_tokens=4).message.reasoning
    choice = answer(response_format=FLAG)
    assert choice.message.reasoning == words
    jsonschema.validate(json.loads(choice.message.content), FLAG["json_schema"]["schema"])
    assert answer(extra_body={"guided_choice": ["yes", "no"]}, stop=words[:2]).message.content in ("yes", "no")
    [(_, arguments)] = calls_of(answer(tools=[SWITCH], tool_choice=SWITCH))
    assert isinstance(json.loads(arguments)["on"], bool)


@under(*MARKUP)
@pytest.mark.parametrize(("stream", "parallel"), [(False, True), (True, True), (True, False)])
def test_arguments_in_markup_have_their_types_and_may_quote_a_call(served, stream, parallel):
    properties = {"zip": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
    quote = written_calls(served.form, [("plan", '{"days": 9}')])
    values = [{"zip": "10115", "days": 2, "note": f'Say "{quote}"'}, {"note": None, "other": [1, "東"]}]
    calls = [("plan", json.dumps(each, ensure_ascii=False)) for each in values]
    fields = {"tools": [tool("plan", parameters={"properties": properties})], "parallel_tool_calls": parallel}
    choice = answer_of(served, stream, **dictated(served, "Look." + written_calls(served.form, calls), **fields))
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Look.")
    assert calls_of(choice) == calls[: 1 + parallel]


@under(*MARKUP)
def test_tags_that_a_string_spells_in_other_tokens_make_no_second_call(served):
    head, tail = written_calls(served.form, [("get_weather", '{"city": "@"}')]).split("@")
    arguments = {"city": f"Oslo{tail}{head}Rome"}
    parts = (served.tokenizer, head), (TOKENIZER, arguments["city"]), (served.tokenizer, tail)
    ids = [token for tokenizer, text in parts for token in tokenizer.encode(text, add_special_tokens=False).ids]
    call = "get_weather", json.dumps(arguments, ensure_ascii=False)
    for stream, parallel in [(False, True), (True, True), (True, False)]:
        choice = answer_of(served, stream, **dictated(served, ids, parallel_tool_calls=parallel))
        assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [call])
    tools = [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}]
    body = {"messages": user("12"), "tools": tools, "max_tokens": 900, "thinking": {"type": "disabled"}}
    blocks = served.http.post("/v1/messages", json=body | served.dictating(ids)).raise_for_status().json()["content"]
    assert [block["input"] for block in blocks] == [arguments]
    history = [*user("12"), choice.message.model_dump(), result(choice.message.tool_calls[0].id, "Rain")]
    shown = served.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    added = served.tokenizer.get_added_tokens_decoder()
    assert sum(token in added for token in ids) == sum(token in added and token in ids for token in shown)


@under(*MARKUP)
def test_any_part_of_an_answer_in_markup_comes_back_as_history(served):
    text = "Look." + written_calls(served.form, [("get_weather", '{"city": "Oslo"}')] * 2)
    for at, end in enumerate(
        [text.index("slo"), text.index("city") + 2, text.rindex("weather"), text.rindex("slo"), None]
    ):
        message = answer_of(served, at % 2, **dictated(served, text[:end])).message
        results = [result(call.id, "Rain") for call in message.tool_calls]
        history = [*user("12"), message.model_dump(), *results]
        assert served.chat(history, tools=[WEATHER], max_tokens=1).usage.completion_tokens == 1
        assert served.prompt_of(history).count("Rain") == len(results) == 1 + (at > 2)
    assert text.removeprefix("Look.") in served.prompt_of(history)


@under(*MARKUP)
@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_in_markup_fits_its_schema(served, strict):
    properties = {
        "to": {"type": "string", "pattern": r"^(?!-)[a-z-]{1,4}@[a-z]{2}\.org$"},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
        "unit": {"enum": ["C", "F", None]},
    }
    parameters = {"properties": properties, "required": list(properties), "$defs": {"day": {"enum": [1, "Mon"]}}}
    fields = {"tools": [tool("mail", parameters=parameters, strict=strict)], "tool_choice": "required"}
    fields |= {"reasoning_effort": "none", "parallel_tool_calls": False, "max_tokens": 600, "temperature": 2}
    choice = answer_of(served, strict, seed=1, **fields)
    [(name, arguments)] = calls_of(choice)
    assert (choice.finish_reason, name) == ("tool_calls", "mail")
    jsonschema.validate(json.loads(arguments), parameters)


@under("kimi")
def test_usage_counts_the_thinking_and_it_can_be_left_out(served):
    extra = {"thinking": {"type": "enabled", "budget_tokens": 3}, "min_tokens": 3, "include_reasoning": False}
    response = served.chat(user("12"), extra_body=extra | {"guided_regex": "[A-Z]{2}"})
    message = response.choices[0].message
    assert response.usage.completion_tokens_details.reasoning_tokens == 4  # with the closing tag
    assert re.fullmatch("[A-Z]{2}", message.content) and "reasoning" not in message.model_dump()


@under("kimi")
def test_history_reaches_kimi_in_its_own_form(served):
    history = [
        *user("12"),
        calling(("call_7f3a9c", "get_weather", {"city": "Oslo"}), reasoning="It may rain."),
        result("call_7f3a9c", "Rain"),
        calling(("toolu_01", "get_weather", {"city": "Rome"})),
        result("toolu_01", "Sun"),
    ]
    prompt = served.prompt_of(history, tools=[WEATHER])
    assert re.findall(r"call_7f3a9c|toolu_01|functions\.\w+:\d", prompt) == [
        f"functions.get_weather:{at}" for at in (0, 0, 1, 1)
    ]
    assert json.dumps(WEATHER, sort_keys=True) in prompt and "<think>It may rain.</think>" in prompt


@under("kimi")
def test_values_that_hide_in_arguments_are_counted_before_they_are_made(served):
    history = [*user("12"), calling(("a", "f", '{"a": [' + "[]," * 5_000_000 + "[]]}"))]
    response = served.http.post("/v1/chat/completions", json={"messages": history, "truncate_prompt_tokens": 9})
    assert response.status_code == 413 and "131072 commas" in response.text


@under("kimi")
def test_a_forced_call_among_tools_whose_schemas_are_too_large_for_a_grammar(served):
    parameters = {"properties": {"a": {"description": "a" * 300_000}}}
    fields = {"tool_choice": "required", "logit_bias": {str(TOKENIZER.token_to_id("}")): 100}, "max_tokens": 200}
    fields |= {"reasoning_effort": "none", "parallel_tool_calls": False, "extra_body": {"truncate_prompt_tokens": 9}}
    assert calls_of(answer_of(served, tools=[tool("f", parameters=parameters)], **fields)) == [("f", "{}")]
    with pytest.raises(openai.APIStatusError, match="tools: is larger than 256 KiB"):
        answer_of(served, tools=[tool("f", parameters=parameters, strict=True)], **fields)


@under("kimi")
def test_a_prefix_is_continued_with_its_white_space(served):
    messages = [*user("12"), {"role": "assistant", "content": "It is", "prefix": True}]
    assert served.prompt_of(messages).endswith("[assistant]It is")
    assert answer_of(served, messages=messages, **served.dictating(" twelve.")).message.content == " twelve."


@under("kimi")
def test_a_bare_tool_is_served_and_tools_that_are_off_stay_in_the_prompt(served):
    section = TOKENIZER.get_vocab_size() + TOKENS.index("<|tool_calls_section_begin|>")
    thinking = TOKENIZER.get_vocab_size() + TOKENS.index("<think>")
    fields = {"tools": [tool("now")], "logit_bias": {"30": -50, str(thinking): -100}, "max_tokens": 3}
    fields["extra_body"] = {"allowed_token_ids": [section, 30], "return_token_ids": True}
    on = served.chat(user("12"), **fields)
    off = served.chat(user("12"), tool_choice="none", **fields)
    assert off.usage.prompt_tokens == on.usage.prompt_tokens and off.usage.prompt_tokens_details.cached_tokens > 0
    assert set(on.choices[0].token_ids) == {section} and set(off.choices[0].token_ids) == {30}


@under("kimi")
def test_the_sdk_takes_the_same_body_and_reads_its_own_answer_back(served):
    body = {"tools": [SWITCH], "tool_choice": SWITCH, "reasoning_effort": "low"}
    params = SamplingParams(temperature=0, thinking_token_budget=3, min_tokens=3, max_tokens=300)
    output = served.engine.chat(user("12"), params, **body)
    over_http = served.chat(
        user("12"), max_tokens=300, extra_body={"thinking_token_budget": 3, "min_tokens": 3}, **body
    )
    [call] = output.tool_calls
    assert [(call["name"], call["arguments"])] == calls_of(over_http.choices[0])
    assert output.reasoning == over_http.choices[0].message.reasoning
    assert output.prompt_tokens == over_http.usage.prompt_tokens
    turn = {"role": "assistant", "content": output.content, "tool_calls": output.tool_calls}
    history = [*user("12"), turn, result(call["id"], "Done"), {"role": "critic", "content": "Good"}]
    assert served.engine.chat(history, SamplingParams(max_tokens=1)).prompt_tokens > 100


@under("kimi", "deepseek-v3")
def test_a_template_that_garbles_calls_gets_a_warning_and_a_whole_example(served):
    assert any("garbles a second round" in line for line in served.log) == (served.form == "deepseek-v3")
    if served.form == "deepseek-v3":
        example = written_calls(served.form, [("NAME", "ARGUMENTS")])
        assert f"this form:\n{example}\n\n" in served.prompt_of(user("12"), tools=[WEATHER])
