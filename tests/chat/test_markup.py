"""Calls whose arguments are markup: how they are read, shown as history, and held to a schema."""

import json
import random
import re
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from latentserve import RequestError
from latentserve.runtime.chat.markers import CALL_FORMATS, GLM, MARKERS
from latentserve.runtime.chat.parser import AnswerParser
from latentserve.runtime.chat.value_types import SchemaTypes
from latentserve.runtime.tokenizer.grammars import NO_FORCING
from tests.http.harness import TOKENIZER, user

from .harness import (
    calling,
    calls_of,
    deltas_of,
    job_of,
    model_of,
    model_with,
    prompt_of,
    result,
    tool,
    with_encoder,
    with_tokens,
)
from .templates import DSML_BLOCKS, MARKUP_NAMES, MARKUP_TEMPLATES, written_calls, written_thinking
from .test_parser import NAMES, PIECES, awkward, form_of, read, read_every_way, some

forms = pytest.mark.parametrize(
    "form", [each if each == "glm" else pytest.param(each, marks=pytest.mark.full) for each in MARKUP_NAMES]
)
BYTES = LLTokenizer("byte")
SCHEMA = {"properties": {"s": {"type": "string"}, "t": {"type": "string"}, "j": {"type": ["array", "number", "null"]}}}
TYPES = {name: SchemaTypes(SCHEMA).of_arguments() for name in NAMES}
JSON_PIECES = ['["a', '{"', '"]', "[", "\\", "null", "1", " ", "\n", ' string="true">', ' string="false">']
DSML_KEY_END = re.compile('" string="(true|false)">')


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    glm = with_tokens(tmp_path_factory.mktemp("chat") / "model", list(GLM.element_tokens))
    models = {form: model_with(glm.parent, text, glm) for form, text in MARKUP_TEMPLATES.items()}
    for form in DSML_BLOCKS:
        folder = with_encoder(tmp_path_factory.mktemp("chat") / "model", form=form)
        models[form] = model_of(folder, trust_remote_code=True)
    return models


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def written(form, name="f", **arguments):
    return written_calls(form, [(name, dumps(arguments))])


def tags_of(form):
    calls = CALL_FORMATS[MARKUP_NAMES[form]]
    elements = calls.elements
    return [*calls.call, *(calls.section or ()), *elements.key, elements.text_open, elements.value_close]


def calls_in(form):
    """What text alone can tell: a raw string holds any tag alone and whole calls, and one in JSON also halves."""
    whole = [written(form, "g"), written(form, "g", s="a", j=[1]), written(form, "g", s=written(form, s="b")) * 2]
    quoting = CALL_FORMATS[MARKUP_NAMES[form]].elements.quoting
    alone = [f"{tag}." for tag in sorted({*MARKERS, *tags_of(form)} - {*quoting})]
    raw = st.lists(st.sampled_from([*PIECES, *alone, *whole, "1", "null"]), max_size=6).map("".join)
    halves = st.lists(st.sampled_from([*written(form, s="@").split("@"), *PIECES]), max_size=4).map("".join)
    other = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.lists(halves, max_size=2)
    arguments = st.fixed_dictionaries({}, optional={"s": raw, "j": other, "t": raw}).map(dumps)
    return st.lists(st.tuples(st.sampled_from(NAMES), arguments), min_size=1, max_size=3)


@forms
@some
@given(data=st.data(), thought=awkward, content=awkward)
def test_what_a_model_wrote_is_recovered(form, data, thought, content):
    calls = data.draw(calls_in(form))
    text = written_thinking(form, thought) + content + written_calls(form, calls)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20))), len(text)]
    expected = thought.strip(), content.strip(), calls
    assert read(form, [text[a:b] for a, b in pairwise(cuts)], types=TYPES)[:3] == expected
    assert read_every_way(form, text, types=TYPES) == expected


@forms
@settings(some, max_examples=100)
@given(data=st.data(), flags=st.tuples(*[st.booleans()] * 3))
def test_any_jumble_of_tags_reads_the_same_in_any_pieces(form, data, flags):
    halves = [*written(form, s="@").split("@"), written(form, "other", s="@").split("@")[0]]
    halves += [written(form, **{key: 7}).split("7")[0] for key in "ju"]
    text = "".join(data.draw(st.lists(st.sampled_from([*tags_of(form), *halves * 2, *PIECES, *"f[1n"]), max_size=16)))
    options = {"stopped": flags[0], "calls_lead": flags[1], "max_calls": int(flags[2]) or None}
    _, _, calls = read_every_way(form, text, types=TYPES, **options)
    assert {name for name, _ in calls} <= set(NAMES) and not (flags[2] and len(calls) > 1)


def is_other_json(text):
    try:
        return text == text.strip() and not isinstance(json.loads(text), str)
    except ValueError:
        return False


def any_calls_in(form):
    """Their strings and keys hold any tags and parts of calls or of JSON, paired or not.

    Left out is only what the format writes as it does another call: see `test_what_the_format_cannot_tell_apart`.
    """
    parts = [*written(form, s="@").split("@"), *written(form, s="@", t="@").split("@")[1:2], written(form, "g", s="a")]
    tags = sorted({*MARKERS, *tags_of(form), "<|end|>"})
    pieces = st.one_of(*map(st.sampled_from, (parts, tags, PIECES, JSON_PIECES)))
    raw = st.builds(
        lambda a, b: "".join(a + b), st.lists(st.sampled_from(JSON_PIECES), max_size=1), st.lists(pieces, max_size=5)
    )
    is_dsml = form in DSML_BLOCKS
    keys = raw.filter(lambda key: key not in SCHEMA["properties"] and not (is_dsml and DSML_KEY_END.search(key)))
    strings = raw.filter(lambda text: is_dsml or not is_other_json(text))
    untyped = strings | st.none() | st.integers() | st.lists(raw, max_size=2) | st.dictionaries(raw, raw, max_size=1)
    known = st.fixed_dictionaries({}, optional={"s": raw, "j": st.none() | st.lists(raw, max_size=2), "t": raw})
    arguments = st.builds(lambda a, b: dumps(a | b), known, st.dictionaries(keys, untyped, max_size=2))
    return st.lists(st.tuples(st.sampled_from(NAMES), arguments), min_size=1, max_size=3)


@forms
@some
@given(data=st.data(), parallel=st.booleans())
def test_any_calls_that_are_rendered_as_history_parse_back_from_their_tokens(models, form, data, parallel):
    model, calls = models[form], data.draw(any_calls_in(form))
    codec = model.codec
    fields = {"tools": [tool(name, parameters=SCHEMA) for name in NAMES], "reasoning_effort": "none"}
    history = [*user("Go.<|end|>"), calling(*((f"call_{at}", *call) for at, call in enumerate(calls)))]
    history += [result(f"call_{at}", "done") for at in range(len(calls))]
    ids = job_of(model, history, **fields).prompt
    ids = ids[ids.index(*codec.ids_of(("<|end|>",))) :]
    reading = {
        "form": job_of(model, user("Go."), parallel_tool_calls=parallel, **fields).answer,
        "new_detokenizer": codec.new_detokenizer,
        "tag_ids": codec.ids_of(model.call_format.element_tokens),
    }
    letters = {codec.token_bytes(token): token for token in range(512)}
    cuts = ([token] if token in codec.added_tokens else codec.token_bytes(token) for token in ids)
    smallest = [each if isinstance(cut, list) else letters[bytes([each])] for cut in cuts for each in cut]
    for tokens, per_step in ((ids, len(ids)), (ids, 1), (smallest, data.draw(st.integers(1, 9)))):
        assert calls_of(deltas_of(tokens, per_step, **reading)) == (calls if parallel else calls[:1])


@pytest.mark.parametrize(
    ("form", "one", "other"),
    [
        ("glm", {"u": None}, {"u": "null"}),
        ("glm", {"u": [1, "a"]}, {"u": '[1, "a"]'}),
        ("dsml", {"a": 'b" string="true">c'}, {'a" string="true">b': "c"}),
    ],
)
def test_what_the_format_cannot_tell_apart(models, form, one, other):
    def shown(arguments):
        return job_of(models[form], [*user("Go."), calling(("x", "f", arguments)), result("x", "done")]).prompt

    assert shown(one) == shown(other)
    assert read_every_way(form, written(form, **other), types=TYPES)[2] == [("f", dumps(one))]


@forms
@pytest.mark.parametrize(("key", "quoting"), [("s", str), ("u", lambda text: [text]), ("u", '["{}'.format)])
def test_tokens_in_a_string_may_quote_a_call_and_the_last_tags_may_be_spelled(models, form, key, quoting):
    codec = models[form].codec
    reading = {"form": form_of(form, types=TYPES), "new_detokenizer": codec.new_detokenizer}
    reading["tag_ids"] = codec.ids_of(models[form].call_format.element_tokens)
    arguments = {key: quoting(written(form, "g", s="a") + "@")}
    head, tail = written(form, **arguments).split("@")
    for end in (codec.encode(f"@{tail}", False), TOKENIZER.encode(f"@{tail}", add_special_tokens=False).ids):
        deltas = deltas_of(codec.encode(head, False) + end, 1, **reading)
        assert calls_of(deltas) == [("f", dumps(arguments))] and deltas[-1].tool_calls_whole


def test_json_may_hold_a_tag_s_token_alone(models):
    codec = models["glm"].codec
    reading = {"form": form_of("glm", types=TYPES), "new_detokenizer": codec.new_detokenizer}
    arguments = {"u": ["<arg_value>", "</arg_value>."], "s": "a"}
    ids = codec.encode(written("glm", **arguments), False)
    deltas = deltas_of(ids, 1, tag_ids=codec.ids_of(GLM.element_tokens), **reading)
    assert calls_of(deltas) == [("f", dumps(arguments))]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 12\n", " 12\n"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 12\n", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, '[1], "b": [2]', '[1], "b": [2]'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, '5" wide', '5" wide'),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, '{"b": NaN}', '{"b": NaN}'),
        ({}, '{"b": false}', {"b": False}),
        ({}, '{"b": false}\n', '{"b": false}\n'),
        ({}, " 12", " 12"),
        ({}, "", ""),
    ],
)
def test_the_schema_says_what_glms_text_means(schema, text, value):
    types = SchemaTypes({"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}}).of_arguments()
    assert read_every_way("glm", written("glm", a=text), types={"f": types})[2] == [("f", dumps({"a": value}))]


def test_dsml_states_the_types_itself():
    arguments = {"j": "12", "s": 12, "t": None}
    assert read_every_way("dsml", written("dsml", **arguments), types=TYPES)[2] == [("f", dumps(arguments))]


@forms
def test_a_string_streams_and_a_call_that_is_cut_short_says_so(form):
    text = written(form, j=1, s="long text")
    start, arguments = AnswerParser(form_of(form, types=TYPES)).push(text.partition(" text")[0])
    assert (start.name, arguments.text) == ("f", '{"j": 1, "s": "long')
    closed = text.index(tags_of(form)[-1], text.index("long")) + len(tags_of(form)[-1])
    for end in range(closed):
        _, _, calls, (_, _, whole) = read(form, [text[:end]], types=TYPES)
        is_between = calls == [("f", '{"j": 1}')]  # a stop there cannot be told from a missing closing tag
        assert whole == is_between
    assert read(form, [text[:closed]], types=TYPES)[2:] == ([("f", '{"j": 1, "s": "long text"}')], (0, None, True))
    assert read(form, [text[:closed]], stopped=False, types=TYPES)[3][2] is False


@forms
def test_a_string_that_opens_an_argument_and_never_closes_it_makes_no_second_call(form):
    value = written(form, "g", s="a") + written(form, "g", s="@").split("@")[0]
    assert read_every_way(form, written(form, s=value), types=TYPES) == ("", "", [("f", dumps({"s": value}))])


@forms
def test_what_is_no_call_stays_in_the_content_with_the_calls_that_it_quotes(form):
    quote = written(form, s="a")
    text = written_calls(form, [("other", dumps({"s": quote})), ("g", "{}")])
    _, content, calls = read_every_way(form, text, types=TYPES)
    assert calls == [("g", "{}")] and "other" in content and quote in content
    opening, closing = tags_of(form)[:2]
    for text in (f"a {opening} no call {closing} b", f"a {opening}f"):
        assert read_every_way(form, text) == ("", text, [])


def matcher_for(model, parameters, strict=True, **fields):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"} | fields
    job = job_of(model, user("Go."), tools=[tool("f", parameters=parameters, strict=strict)], **fields)
    matcher = LLMatcher(BYTES, job.params.grammar + NO_FORCING, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, job.answer


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


DEFINITIONS = {
    "word": {"type": "string", "minLength": 2, "maxLength": 3},
    "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
}
VALUES = [  # a schema, values that it allows, and values that it does not
    ({"type": "string"}, ["", "12", 'a<b "\n語', "<tool_call>"], []),
    ({"$ref": "#/$defs/word"}, ["ab", "語<<"], ["a", "abcd"]),
    ({"$ref": "#/$defs/tree"}, [[], [[], [[]]]], [[1], "a"]),
    ({"enum": ["", "a", "1", None]}, ["", "a", "1", None], ["b", 2]),
    ({"type": "string", "pattern": "^a/|b$", "maxLength": 4}, ["a/x", "xb"], ["xa/", "bx"]),
    ({"type": "string", "pattern": "(^|-)(ab)+(c|$)", "maxLength": 6}, ["ab", "x-abcx"], ["xab", "abx"]),
    ({"type": "string", "pattern": "^(?!-)[a-z-]{1,3}$"}, ["a-"], ["-a", "abcd"]),
    ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, ["no", "12", None], ["nothing"]),
    ({"type": ["string", "integer"], "minimum": 50, "maxLength": 3}, [50, '5"', "a"], [49]),
    ({"oneOf": [{"const": "a"}, {"const": "b"}, {"type": "boolean"}]}, ["b", True], ["c"]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "2026-12-31"], ["2026-02-29", "2026-04-31"]),
    ({"type": "string", "format": "date-time"}, ["2026-01-31T23:59:00.5+01:00"], ["2026-01-31"]),
    ({"type": "string", "format": "url"}, ["https://a.org:80/b?c=%20#d", "mailto:a@b.org"], ["a b"]),
    ({"type": "string", "format": "email"}, ["a.b+c@d.org"], ["a"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.255.1"], ["1.2.3.256"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "fe80::1:2"], ["1::2::3"]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    ({"type": "string", "format": "duration"}, ["P1DT2H", "PT5S"], ["P"]),
    ({}, ["nothing", 1.5, None, {"a": "</arg_value></tool_call>"}], []),
]


@forms
@pytest.mark.parametrize(("schema", "good", "bad"), VALUES, ids=range(len(VALUES)))
def test_a_grammar_allows_what_fits_and_whatever_it_allows_is_read_as_a_call_that_fits(models, form, schema, good, bad):
    parameters = {"properties": {"a": schema, "b": {"type": "boolean"}}, "required": ["a"], "$defs": DEFINITIONS}
    start, answer = matcher_for(models[form], parameters)
    assert all(
        allows(start, written(form, a=value)) and allows(start, written(form, a=value, b=True)) for value in good
    )
    assert not any(allows(start, written(form, **each)) for each in [{}, {"b": True}, *({"a": each} for each in bad)])
    rng = random.Random(0)
    pieces = [piece.encode() for piece in [*tags_of(form), *PIECES, "null", "1", "[", "true"]]
    for _ in range(4):
        matcher, text = start.deep_copy(), b""
        while not matcher.is_accepting():
            if matcher.validate_tokens(list(piece := rng.choice(pieces))) < len(piece):
                piece = bytes([rng.choice([at for at, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias])])
            assert matcher.consume_tokens(list(piece))
            text += piece
        [(_, arguments)] = read(form, [text.decode()], types=answer.types)[2]
        jsonschema.validate(json.loads(arguments), parameters, format_checker=jsonschema.FormatChecker())


@forms
def test_grammars_of_no_arguments_of_any_keys_and_of_several_calls(models, form):
    model = models[form]
    bare, _ = matcher_for(model, None, parallel_tool_calls=True)
    assert allows(bare, written_calls(form, [("f", "{}")] * 2)) and not allows(bare, written(form, a=1))
    counts, answer = matcher_for(model, {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "string"}})
    assert allows(counts, written(form, a=1, b="2")) and not allows(counts, written(form, a="x"))
    assert read(form, [written(form, a=1, b="2")], types=answer.types)[2] == [("f", '{"a": 1, "b": "2"}')]
    free, _ = matcher_for(model, SCHEMA, tool_choice="auto")
    assert allows(free, f"Look. {written(form, j=1)}") and not allows(free, f"Look. {written(form, j=True)}")
    assert not allows(free, written(form, s=written(form, s="a")))


@forms
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "string", "not": {"const": "b"}}}},
        {"properties": {"a": {"oneOf": [{"type": "string"}, {"maxLength": 1}]}}},
        {"properties": {"a": {"$ref": "#/absent"}}},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(models, form, parameters):
    with pytest.raises(RequestError, match=r"^tools: 'f' is strict, and .* cannot be enforced"):
        matcher_for(models[form], parameters)
    assert allows(matcher_for(models[form], parameters, strict=False)[0], written(form, a="b"))


def test_references_cannot_multiply_a_grammar(models):
    doubling = {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 9} for at in range(14)} | {"14": {"const": "a"}}
    parameters = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": doubling}
    with pytest.raises(RequestError, match="256 KiB"):
        matcher_for(models["glm"], parameters)
    assert allows(matcher_for(models["glm"], parameters, strict=False)[0], written("glm", b="c"))


@forms
def test_two_rounds_with_results_out_of_order_and_a_call_that_was_cut_short(models, form):
    history = [*user("Go."), calling(("x", "f", {"a": 1}), ("y", "f", {"a": "b"})), result("y", "second")]
    history += [result("x", "first"), calling(("x", "g", '{"a": "cut'), reasoning="Hm."), result("x", "third")]
    shown = prompt_of(models[form], history, tools=[tool("f"), tool("g")], reasoning_effort="low").partition("Go.")[2]
    assert written_calls(form, [("f", '{"a": 1}'), ("f", '{"a": "b"}')]) in shown and shown.endswith("<think>")
    assert shown.index("first") < shown.index("second") < shown.index("Hm.") < shown.index('{"a": "cut')
