"""Thinking and tool calls come apart in the same way, wherever the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.runtime.http.markup import Markup
from latentserve.runtime.tokenizer.markers import DEEPSEEK, KIMI, LONGCAT, MARKERS, THINKING

from .templates import written_calls, written_thinking

FORMATS = {"deepseek-v3": DEEPSEEK, "deepseek-v3.1": DEEPSEEK, "kimi": KIMI, "longcat": LONGCAT}
forms = pytest.mark.parametrize("form", FORMATS)
some = settings(max_examples=60, deadline=None, derandomize=True, database=None)

awkward = st.lists(st.sampled_from(["a", " ", "\n", "<", "<｜tool", "</th", "}", "{", "```", '"', "\\", "語"])).map(
    "".join
)
values = st.recursive(awkward | st.integers(), lambda inner: st.dictionaries(awkward, inner, max_size=2), max_leaves=3)
arguments = st.dictionaries(awkward, values, max_size=2).map(lambda value: json.dumps(value, ensure_ascii=False))
calls = st.lists(st.tuples(st.sampled_from(["f", "function", "get-time_2", "a.b"]), arguments), min_size=1, max_size=3)


def read(form, pieces, is_thinking=False, stopped=True):
    """Reasoning, content and calls, put together as a client does."""
    markup = Markup(THINKING[form != "longcat"], is_thinking, FORMATS[form])
    deltas = [*map(markup.push, pieces[:-1]), markup.finish(pieces[-1], stopped)]
    found = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in found)
        name, text = found.get(call["index"], (call["function"].get("name"), ""))
        found[call["index"]] = name, text + call["function"]["arguments"]
    assert list(found) == list(range(markup.calls))
    texts = ("".join(delta.get(field, "") for delta in deltas) for field in ("reasoning_content", "content"))
    return *texts, list(found.values())


def read_every_way(form, text, **options):
    whole = read(form, [text], **options)
    assert read(form, [*text, ""], **options) == whole
    for step in (2, 7):
        assert read(form, [text[at : at + step] for at in range(0, len(text) + 1, step)], **options) == whole
    return whole


@forms
@some
@given(thought=awkward, content=awkward, calls=calls, opened=st.booleans())
def test_what_a_model_wrote_is_recovered(form, thought, content, calls, opened):
    thinking = written_thinking(form, thought)
    text = (thinking.partition("\n")[2] if opened else thinking) + content + written_calls(form, calls)
    assert read_every_way(form, text, is_thinking=opened) == (thought.strip(), content.strip(), calls)


@forms
@some
@given(data=st.data(), is_thinking=st.booleans(), stopped=st.booleans())
def test_any_jumble_of_markers_reads_the_same_in_any_pieces(form, data, is_thinking, stopped):
    own = [
        marker for marker in sorted(MARKERS) if marker in written_thinking(form, "") + written_calls(form, [("f", "")])
    ]
    heads = written_calls(form, [("f", "@")]).split("@")
    text = "".join(
        data.draw(st.lists(st.sampled_from([*own, *heads, "f", " ", "\n", "{", "}", "<", "```"]), max_size=12))
    )
    read_every_way(form, text, is_thinking=is_thinking, stopped=stopped)


@forms
@some
@given(text=awkward)
def test_a_plain_answer_is_left_as_it_is(form, text):
    assert read_every_way(form, text) == ("", text, [])


def test_thinking_tags_count_only_at_the_start():
    text = "Write <think> and </think>."
    assert read_every_way("kimi", text) == ("", text, [])
    assert read_every_way("kimi", f"<think>a</think>{text}") == ("a", text, [])
    assert read_every_way("kimi", "<think>cut short </thi", stopped=False) == ("cut short </thi", "", [])


def test_calls_end_the_thinking_and_text_may_follow_them():
    text = "<think>a" + written_calls("kimi", [("f", "{}")])
    assert read_every_way("kimi", text) == ("a", "", [("f", "{}")])
    assert read_every_way("kimi", f"{text}</think>b </think>") == ("a", "b </think>", [("f", "{}")])
    assert read_every_way("longcat", f"a {written_calls('longcat', [('f', '{}')])}b") == ("", "a b", [("f", "{}")])


@forms
def test_arguments_stream_before_their_call_ends(form):
    text = written_calls(form, [("f", '{"a": "long text"}')]).partition(" text")[0]
    [call] = Markup(None, False, FORMATS[form]).push(text)["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a": "long'}
    assert call["id"] == "functions.f:0" if form == "kimi" else call["id"].startswith("call_")
    assert read_every_way(form, text, stopped=False) == ("", "", [("f", '{"a": "long')])


@forms
def test_calls_that_the_model_did_not_close(form):
    calls = [("f", '{"a": {}}'), ("g", '{"b": 1}')]
    text = written_calls(form, calls).replace(FORMATS[form].call.close, "")
    assert read_every_way(form, text) == ("", "", calls)


@pytest.mark.parametrize("form", ["deepseek-v3", "deepseek-v3.1", "kimi"])
def test_a_call_without_arguments(form):
    assert read_every_way(form, written_calls(form, [("f", "")])) == ("", "", [("f", "{}")])


@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ('{"name": "f"}', "{}"),
        ('{"name": "f", "arguments": null}', "{}"),
        ('{"name": "f", "arguments": {"a": {}}\n', '{"a": {}}'),
        ('{"arguments": {"a": "語"}, "name": "f"}', '{"a": "語"}'),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
    ],
)
def test_longcats_json_in_other_shapes(inside, arguments):
    assert read_every_way("longcat", f"<longcat_tool_call>{inside}</longcat_tool_call>") == ("", "", [("f", arguments)])


@forms
@pytest.mark.parametrize(
    "inside",
    ["no call", "[1]", '{"name": 1}', '{"name": ""}', '{"name": "\\ud800"}', '{"name": "f", "parameters": {"a": 1}}'],
)
def test_what_is_no_call_stays_in_the_content(form, inside):
    tags = FORMATS[form].call
    for text in (f"a {tags.open}{inside}{tags.close} b", f"a {tags.open}{inside}"):
        assert read_every_way(form, text) == ("", text, [])
