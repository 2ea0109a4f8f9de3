"""Thinking and tool calls come apart in the same way, wherever the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.runtime.chat.events import CallArguments, CallStart, Content, Reasoning, joined
from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.markers import CALL_FORMATS, MARKERS, THINKING
from latentserve.runtime.chat.parser import AnswerParser, AnswerPhase
from latentserve.runtime.tokenizer.detokenizer import ByteDetokenizer
from latentserve.runtime.tokenizer.stops import StopSet

from .harness import calls_of, deltas_of
from .templates import FORMAT_NAMES, MARKUP_NAMES, written_calls, written_thinking

NAMES = ["f", "g", "function", "get-time_2", "a.b"]
forms = pytest.mark.parametrize("form", FORMAT_NAMES)
some = settings(max_examples=30, deadline=None, derandomize=True, database=None)

PIECES = ["a", " ", "\n", "<", "<｜tool", "</th", "}", "{", "]", "```", '"', "\\", "語"]
awkward = st.lists(st.sampled_from(PIECES)).map("".join)


def form_of(form, **options):
    fields = {
        "thinking": THINKING[form != "longcat"],
        "calls": (FORMAT_NAMES | MARKUP_NAMES)[form],
        "tools": frozenset(NAMES),
    }
    return AnswerForm(**fields | options)


def read(form, pieces, stopped=True, **options):
    """Reasoning, content and calls, put together as a client does."""
    parser = AnswerParser(form_of(form, **options))
    events = [event for piece in pieces[:-1] for event in parser.push(piece)] + parser.finish(pieces[-1], stopped)
    reasoning, content, calls = joined(events)
    assert [call["index"] for call in calls] == list(range(parser.calls))
    assert len({call["id"] for call in calls}) == len(calls)
    state = parser.answer_start, parser.answer_end, parser.ends_with_calls
    return reasoning, content, [(call["name"], call["arguments"]) for call in calls], state


def read_every_way(form, text, **options):
    whole = read(form, [text], **options)
    for step in (1, 2, 7):
        assert read(form, [text[at : at + step] for at in range(0, len(text) + 1, step)], **options) == whole
    return whole[:3]


def calls_in(form):
    """Their strings may hold every marker, and whole calls."""
    strings = st.lists(st.sampled_from([*PIECES, *sorted(MARKERS), written_calls(form, [("g", "{}")])])).map("".join)
    nested = st.recursive(
        strings | st.integers() | st.none(),
        lambda inner: st.dictionaries(strings, inner, max_size=2) | st.lists(inner, max_size=2),
        max_leaves=3,
    )
    layouts = {"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])}
    arguments = st.builds(json.dumps, st.dictionaries(strings, nested, max_size=2), **layouts)
    return st.lists(st.tuples(st.sampled_from(NAMES), arguments), min_size=1, max_size=3)


def jumbles_in(form):
    own = [each for each in sorted(MARKERS) if each in written_thinking(form, "") + written_calls(form, [("f", "")])]
    halves = [*written_calls(form, [("f", "@")]).split("@"), written_calls(form, [("other", "@")]).split("@")[0]]
    return st.lists(st.sampled_from([*own, *halves, *PIECES, "f", "[", ",", '{"name": "f"}']), max_size=16).map("".join)


@forms
@some
@given(data=st.data(), thought=awkward, content=awkward, opened=st.booleans())
def test_what_a_model_wrote_is_recovered(form, data, thought, content, opened):
    calls = data.draw(calls_in(form))
    thinking = written_thinking(form, thought)
    text = (thinking.partition("\n")[2] if opened else thinking) + content + written_calls(form, calls)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20))), len(text)]
    expected = thought.strip(), content.strip(), calls
    assert read(form, [text[a:b] for a, b in pairwise(cuts)], opened=opened)[:3] == expected
    assert read_every_way(form, text, opened=opened) == expected


@forms
@some
@given(data=st.data(), flags=st.tuples(*[st.booleans()] * 4))
def test_any_jumble_of_markers_reads_the_same_in_any_pieces(form, data, flags):
    options = dict(zip(("opened", "stopped", "calls_lead", "max_calls"), flags, strict=True))
    _, _, calls = read_every_way(form, data.draw(jumbles_in(form)), **options | {"max_calls": int(flags[3]) or None})
    assert {name for name, _ in calls} <= set(NAMES) and not (flags[3] and len(calls) > 1)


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


def test_the_phases_and_where_the_answer_starts():
    parser = AnswerParser(form_of("kimi"))
    head, tail = written_calls("kimi", [("f", "{@}")]).split("@")
    seen = [(parser.push(text), parser.phase, parser.answer_start) for text in ("\n<", "think>a", "</think>b", head)]
    assert seen == [
        ([], AnswerPhase.START, None),
        ([Reasoning("a")], AnswerPhase.THINKING, None),
        ([Content("b")], AnswerPhase.CONTENT, len("\n<think>a</think>")),
        ([CallStart(0, "functions.f:0", "f"), CallArguments(0, "{")], AnswerPhase.CALL, len("\n<think>a</think>")),
    ]
    assert parser.finish(tail + "c", stopped=True) == [CallArguments(0, "}"), Content("c")]


def test_only_kimis_calls_end_the_thinking_and_text_may_follow_calls():
    text = "<think>a" + written_calls("kimi", [("f", "{}")])
    assert read_every_way("kimi", text) == ("a", "", [("f", "{}")])
    assert read_every_way("kimi", f"{text}</think>b </think>") == ("a", "b </think>", [("f", "{}")])
    planned = written_calls("deepseek-v3", [("f", "{}")])
    assert read_every_way("deepseek-v3", f"{planned}</think>No.", opened=True) == (planned, "No.", [])
    for form in ("longcat", "granite"):
        assert read_every_way(form, f"a {written_calls(form, [('f', '{}')])}b") == ("", "a b", [("f", "{}")])


@settings(some, max_examples=60)
@given(data=st.data(), thought=awkward, closing=st.sampled_from(["", "", "<|tool", "</think>", "</think>\n"]))
def test_a_stop_string_cuts_the_answer_at_one_place_whatever_the_tokens(data, thought, closing):
    answer = data.draw(st.sampled_from([written_calls("kimi", [("f", '{"a": 1}')])] * 3 + [""]))
    thinking = f"<think>{thought}{closing}"
    text, marker = thinking + answer, CALL_FORMATS["Kimi-K2"].section.open
    start = data.draw(st.integers(0, len(marker) - 1))
    stop = (answer or marker)[start : start + data.draw(st.integers(1, 30))]

    def outcome(cuts):
        pieces = [text[a:b].encode() for a, b in pairwise([0, *sorted(cuts), len(text)])]
        reading = {"form": form_of("kimi"), "new_detokenizer": lambda: ByteDetokenizer(pieces.__getitem__)}
        deltas = deltas_of(range(len(pieces)), 1, stops=StopSet([stop]), **reading)
        texts = ["".join(getattr(delta, field) for delta in deltas) for field in ("text", "reasoning", "content")]
        return *texts, calls_of(deltas), deltas[-1].stop_reason

    whole = outcome([])
    assert (whole[0], whole[-1]) == (thinking + answer.partition(stop)[0], stop if answer else None)
    assert outcome(range(len(text))) == outcome(data.draw(st.sets(st.integers(0, len(text))))) == whole


@forms
def test_arguments_stream_before_their_call_ends(form):
    text = written_calls(form, [("f", '{"a": "long text"}')]).partition(" text")[0]
    start, arguments = AnswerParser(form_of(form)).push(text)
    assert (start.name, arguments.text) == ("f", '{"a": "long')
    assert start.id == "functions.f:0" if form == "kimi" else start.id.startswith("call_")
    assert read_every_way(form, text, stopped=False) == ("", "", [("f", '{"a": "long')])
    assert read(form, [text])[3][2] is False


@forms
def test_a_limit_on_calls_ends_the_answer_after_the_first_whole_one(form):
    first = ("f", json.dumps({"a": written_calls(form, [("g", "{}")])}, ensure_ascii=False))
    text = written_calls(form, [first, ("g", '{"second": 1}')])
    _, content, calls, (_, end, whole) = read(form, [text], max_calls=1)
    assert (content, calls, whole) == ("", [first], True)
    assert text.index(first[1]) + len(first[1]) < end < text.index('{"second"')


@forms
def test_a_name_outside_the_tools_is_no_call_nor_is_one_in_its_strings(form):
    inner = json.dumps({"a": written_calls(form, [("f", "")])}, ensure_ascii=False)
    _, content, calls = read_every_way(form, written_calls(form, [("other", inner), ("g", "{}"), ("other", inner)]))
    assert calls == [("g", "{}")] and content.count("other") == content.count(inner) == 2


@forms
def test_markers_are_text_in_an_answer_that_has_begun_as_json(form):
    text = json.dumps({"a": written_calls(form, [("f", "")])}, ensure_ascii=False)
    assert read_every_way(form, text, calls_lead=True) == ("", text, [])
    assert read_every_way(form, "\n" + written_calls(form, [("f", "{}")]), calls_lead=True) == ("", "", [("f", "{}")])


@forms
def test_calls_that_the_model_did_not_close(form):
    calls = [("f", '{"a": {}}'), ("g", '{"b": 1}')]
    text = written_calls(form, calls).replace(CALL_FORMATS[FORMAT_NAMES[form]].call.close or "]", "")
    assert read_every_way(form, text) == ("", "", calls)


@pytest.mark.parametrize("form", ["deepseek-v3", "deepseek-v3.1", "kimi"])
def test_a_call_without_arguments(form):
    assert read_every_way(form, written_calls(form, [("f", "")])) == ("", "", [("f", "{}")])


@forms
def test_a_stop_before_the_arguments_makes_no_call_without_any(form):
    head = written_calls(form, [("f", "@")]).partition("@")[0]
    assert all(read(form, [head[:end]])[2] == [] for end in range(len(head) + 1))


@pytest.mark.parametrize("around", ["<longcat_tool_call>@</longcat_tool_call>", "<|tool_call|> [@]", "<tool_call>[@]"])
@pytest.mark.parametrize(
    ("inside", "arguments"),
    [
        ('{"name": "f"}', "{}"),
        ('{"name": "f", "arguments": null}', "{}"),
        ('{"name": "f", "arguments": {"a": {}}\n', '{"a": {}}'),
        ('{"name": "f", "arguments": {"a": 1}, "id": "}"}', '{"a": 1}'),
        ('{"arguments": {"a": "語"}, "name": "f"}', '{"a": "語"}'),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
    ],
)
def test_envelopes_in_other_shapes(around, inside, arguments):
    form = "longcat" if "longcat" in around else "granite"
    assert read_every_way(form, around.replace("@", inside)) == ("", "", [("f", arguments)])


@forms
@pytest.mark.parametrize(
    "inside",
    ["no call", "[1]", '{"name": 1}', '{"name": ""}', '{"name": "\\ud800"}', '{"name": "f", "parameters": {"a": 1}}'],
)
def test_what_is_no_call_stays_in_the_content(form, inside):
    tags = CALL_FORMATS[FORMAT_NAMES[form]].call
    for text in (f"a {tags.open}{inside}{tags.close} b", f"a {tags.open}{inside}"):
        assert read_every_way(form, text) == ("", text, [])
