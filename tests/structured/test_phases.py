"""Thinking, structure and stops in `Client.chat`, through real processes.

The demo model knows no tags, so a bias makes it write them. Its ids from 365 on are free for the markers.
"""

import json
import re
import shutil

import jsonschema
import pytest
from tokenizers import Tokenizer

from latentserve import RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.runtime.chat.markers import DEEPSEEK
from tests.http.harness import COUNT, user
from tests.http.templates import DEEPSEEK_V31
from tests.serving.harness import ANSWER, GREEDY, PROMPT, replace, start_engine

from .scenario import SCHEMA

TOKENIZER = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
TOKENIZER.add_tokens(["<think>", "</think>", *DEEPSEEK.section, *DEEPSEEK.call, "<｜tool▁sep｜>"])
ID = TOKENIZER.token_to_id
THINKS = {"chat_template_kwargs": {"thinking": True}}
MARKERS = dict.fromkeys(map(ID, [*DEEPSEEK.section, *DEEPSEEK.call, "<｜tool▁sep｜>"]), 100)
BIAS = dict.fromkeys(MARKERS, 50) | {ID("a"): 100}
SAYS_A = SamplingParams(temperature=0, max_tokens=120, thinking_token_budget=6, logit_bias=BIAS)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = shutil.copytree(CHECKPOINT, tmp_path_factory.mktemp("phases") / "model")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(DEEPSEEK_V31)
    with start_engine(folder, split_special_tokens=True, draft_tokens=1) as engine:
        yield engine


def test_a_schema_begins_after_the_thinking(engine):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    output = engine.chat(user("1"), SAYS_A, response_format=form, **THINKS)
    assert (output.reasoning, output.reasoning_tokens, output.finish_reason) == ("aaaaaa", 7, "stop")
    jsonschema.validate(json.loads(output.content), SCHEMA)
    deltas = list(engine.stream_chat(user("1"), replace(SAYS_A, json_schema=SCHEMA), **THINKS))
    for field in ("text", "reasoning", "content"):
        assert "".join(getattr(delta, field) for delta in deltas) == getattr(output, field)
    assert sum(delta.reasoning_tokens for delta in deltas) == 7


def test_a_forced_call_begins_after_the_thinking(engine):
    output = engine.chat(user("1"), SAYS_A, tools=[COUNT], tool_choice=COUNT, **THINKS)
    [call] = output.tool_calls
    assert (output.reasoning, output.content, output.tool_calls_whole, call["name"]) == ("aaaaaa", "", True, "count")
    jsonschema.validate(json.loads(call["arguments"]), COUNT["function"]["parameters"])


def test_stops_and_allowed_tokens_begin_after_the_thinking(engine):
    def ending(**fields):
        output = engine.chat(user("1"), replace(SAYS_A, max_tokens=12, **fields), **THINKS)
        assert output.reasoning == "aaaaaa"
        return output.content, len(output.token_ids), output.stop_reason

    assert ending() == ("aaaaa", 12, None)
    assert ending(stop="aaa") == ("", 10, "aaa")
    assert ending(stop="aaa", include_stop_str_in_output=True) == ("aaa", 10, "aaa")
    assert ending(stop_token_ids=[ID("a")]) == ("", 8, ID("a"))
    assert ending(allowed_token_ids=[ID("b")]) == ("bbbbb", 12, None)


def test_the_model_may_close_its_thinking_itself_and_white_space_after_it_is_no_stop(engine):
    bias = {ID("</think>"): 100, TOKENIZER.encode("\n").ids[-1]: 50}
    params = SamplingParams(temperature=0, max_tokens=9, logit_bias=bias, regex="[0-9]", stop="\n")
    output = engine.chat(user("1"), params, **THINKS)
    assert re.fullmatch(r"</think>\n\n[0-9]", output.text) and output.reasoning_tokens == 1


def test_a_marker_token_is_in_the_mask_after_a_call(engine):
    params = SamplingParams(temperature=0, max_tokens=40, logit_bias=MARKERS | {ID(DEEPSEEK.section.close): 50})
    output = engine.chat(user("1"), params, tools=[COUNT], tool_choice="required")
    assert len(output.tool_calls) > 1 and ID("<") not in output.token_ids


def test_the_limits_of_the_grammar_library_do_not_show(engine):
    wide = {"type": "object", "properties": {f"p{at}": {"enum": [1]} for at in range(512)}}
    address = {"type": "string", "pattern": r"^(?!-)[a-z-]{1,5}@[a-z]{1,5}\.org$"}
    for schema in (wide | {"additionalProperties": False}, address, {"type": "string", "format": "url"}):
        bias = {ID("9"): 30, ID("}"): 15, ID('"'): 25, ID(":"): 20, ID("-"): 10}
        output = engine.generate("1", SamplingParams(json_schema=schema, temperature=0, max_tokens=25, logit_bias=bias))
        if "format" in schema:
            assert re.match(r'"[a-zA-Z][a-zA-Z0-9+.-]*(:|$)', output.text)
        else:
            jsonschema.validate(json.loads(output.text), schema)
            assert len(output.text) > 2


def test_a_tool_whose_schema_does_not_compile_is_still_called(engine):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/none"}}}}}
    params = SamplingParams(temperature=0, max_tokens=60, logit_bias=MARKERS | {ID("}"): 100})
    [call] = engine.chat(user("1"), params, tools=[tool], tool_choice=tool).tool_calls
    assert (call["name"], call["arguments"]) == ("f", "{}")


def test_a_special_tokens_spelling_in_a_message_stays_text(engine):
    text = "a<|end|></think>"
    plain = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    plain.encode_special_tokens = True
    expected = engine.generate(plain.encode(text).ids, replace(GREEDY, max_tokens=0, prompt_logprobs=0))
    output = engine.chat(user(text), replace(GREEDY, max_tokens=0, prompt_logprobs=0))
    assert output.prompt_tokens > 10 and output.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)
    assert engine.generate(text, GREEDY).prompt_tokens == 4  # a prompt's are its author's own


def test_a_chat_without_thinking_is_all_content(engine):
    output = engine.chat(user(PROMPT), GREEDY)
    assert (output.text, output.content, output.reasoning, output.reasoning_tokens) == (ANSWER, ANSWER, "", 0)
    with pytest.raises(RequestError, match=r"^tool_choise: "):
        engine.chat(user(PROMPT), GREEDY, tool_choise="auto")
