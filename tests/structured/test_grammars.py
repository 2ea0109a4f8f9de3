"""What grammars allow and what is refused, without an engine."""

import asyncio
import functools
import mmap
import random
import re
from unittest import mock

import numpy as np
import pytest
from llguidance import LLParserLimits, gbnf_to_lark

from latentserve import RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.runtime.chat import markers
from latentserve.runtime.chat.bodies import ChatBody, convert
from latentserve.runtime.chat.structure import call_grammar, demand_of
from latentserve.runtime.tokenizer.grammar_quota import GrammarQuota
from latentserve.runtime.tokenizer.grammars import Grammars, grammar_source
from latentserve.runtime.tokenizer.guide import Guide, Rules
from latentserve.runtime.tokenizer.masks import MaskMaker
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.vocabulary import Vocabulary
from latentserve.runtime.tokenizer.weighing import Scale
from tests.http.harness import COUNT, WEATHER
from tests.http.templates import written_calls
from tests.text import vocabularies

CODEC = TextCodec(CHECKPOINT, print)
FORMS = {
    "deepseek-v3": markers.DEEPSEEK_FENCED,
    "deepseek-v3.1": markers.DEEPSEEK,
    "kimi": markers.KIMI,
    "longcat": markers.LONGCAT,
}


@pytest.fixture(scope="module")
def grammars():
    return Grammars(Vocabulary(CODEC, 512))


def start_of(grammars, **fields):
    return asyncio.run(grammars.of(grammar_source(SamplingParams(**fields)))).start.deep_copy()


def chain(length):
    links = {f"a{at}": {"items": {"$ref": f"#/$defs/a{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {}}}


def wide(count, required=(), value=True):
    names = [f"p{at}" for at in range(count)]
    return {"properties": dict.fromkeys(names, value), "required": [names[at] for at in required]}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"json_schema": {"type": "colour"}}, "json_schema: Invalid type"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "json_schema: Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "json_schema: no text can satisfy it"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: .*does not fetch"),
        ({"json_schema": "{'type': 1}"}, "json_schema: cannot be read"),
        ({"json_schema": {"const": {(1, 2): 3}}}, "json_schema: is not JSON"),
        ({"json_schema": {"const": "a" * 300_000}}, "json_schema: is larger"),
        ({"json_schema": {"items": wide(513)}}, "json_schema: has an object with more than 512 optional properties"),
        ({"json_schema": wide(2049, range(2049))}, "json_schema: has more than 2048 properties"),
        ({"json_schema": {"$ref": "#/$defs/a", "$defs": {"a": wide(45, value=wide(45))}}}, "json_schema: has more"),
        ({"json_schema": {"anyOf": [wide(1)] * 1025}}, "json_schema: has more than 2048 properties and branches"),
        ({"json_schema": chain(4000)}, "json_schema: is too deeply nested"),  # it overflows llguidance's stack
        # With a token that the trial's vocabulary lacks, it stops before it meets the chain.
        (
            {"grammar": "\n".join(["start: <[300]> r0", *(f"r{at}: r{at + 1}" for at in range(12000)), 'r12000: "a"'])},
            "grammar: ",
        ),
        ({"regex": "ab\\"}, "regex: ends in a lone backslash"),
        ({"regex": "(?=a)b"}, "regex: "),
        ({"grammar": "start: missing"}, "grammar: .*missing"),
        ({"regex": "a", "json_schema": {}}, "json_schema: cannot be given together with regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos: "),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(grammars, fields, reason):
    with pytest.raises(RequestError, match=f"^{reason}"):
        start_of(grammars, **fields)


def test_a_schema_s_size_is_what_gets_compiled(grammars):
    nullable = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    shared = wide(100, value={"$ref": "#/$defs/used"}) | {"$defs": {"used": wide(100), "unused": wide(3000)}}
    for schema in (wide(512), wide(1025, [512]), wide(2048, range(2048), nullable), shared):
        assert start_of(grammars, json_schema=schema).consume_tokens(CODEC.encode('{"p0":', False))


@pytest.mark.parametrize("calls", [markers.KIMI, markers.GLM])
def test_a_schema_past_the_limits_is_refused_beside_tools_or_of_a_strict_one(calls):
    def grammar(parameters, strict=False, **fields):
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}
        body = convert({"messages": [], "tools": [tool]} | fields, ChatBody)
        return call_grammar(body, calls, demand_of(body, SamplingParams()))

    assert "p511" in grammar(wide(512), tool_choice="required")
    assert "p511" not in grammar(wide(513), tool_choice="required")
    with pytest.raises(RequestError, match=r"^tools: the schema of 'f' has an object with more than 512"):
        grammar(wide(513), strict=True)
    with pytest.raises(RequestError, match=r"^guided_json: has an object with more than 512"):
        grammar(None, guided_json=wide(513))


def test_gbnf_becomes_the_librarys_own_rules_with_two_looks_at_each():
    links = "".join(f"r{at} ::= r{at + 1}\n" for at in range(50))
    source = f'root ::= r0 loop\n# nested\nloop ::= "(" loop ")" | r9?\n{links}r50 ::= [a-z]+ | "-"'
    body = convert({"messages": [], "guided_grammar": source}, ChatBody)
    reference = gbnf_to_lark.RuleRefNode
    with mock.patch.object(reference, "is_terminal", autospec=True, side_effect=reference.is_terminal) as look:
        lark = demand_of(body, SamplingParams()).value
    assert look.call_count <= 2 * 54
    assert set(lark.splitlines()) - {""} == set(gbnf_to_lark.gbnf_to_lark(source).splitlines()) - {""}


def test_gbnf_may_repeat_a_repetition(grammars):
    body = convert({"messages": [], "guided_grammar": 'root ::= ("a"{2})+ end\nend ::= ("b"+)?'}, ChatBody)
    start = start_of(grammars, grammar=demand_of(body, SamplingParams()).value)
    texts = ["a", "aa", "aaa", "aaaa", "aabb", "b"]
    fitting = [text for text in texts if start.deep_copy().consume_tokens([*CODEC.encode(text, False), 1])]
    assert fitting == ["aa", "aaaa", "aabb"]


def test_gbnf_rules_may_have_names_that_lark_takes_for_the_same(grammars):
    rules = {"Root": '"r"', "root": "start Root a-b aB rule0", "start": '"s" start?', "a-b": '"1"', "aB": '"2"'}
    source = "".join(f"{name} ::= {rule}\n" for name, rule in (rules | {"rule0": '"0"'}).items())
    body = convert({"messages": [], "guided_grammar": source}, ChatBody)
    start = start_of(grammars, grammar=demand_of(body, SamplingParams()).value)
    texts = ["sr120", "sssr120", "r120", "sr110", "sr220", "sr12r", "s"]
    fitting = [text for text in texts if start.deep_copy().consume_tokens([*CODEC.encode(text, False), 1])]
    assert fitting == ["sr120", "sssr120"]


def test_the_cache_is_bounded_in_bytes(grammars, monkeypatch):
    def compiled(letter):
        choices = " | ".join(f'"{letter}{at}"' for at in range(1000))
        return asyncio.run(grammars.of(grammar_source(SamplingParams(grammar=f"start: ONE\nONE: {choices}"))))

    first = compiled("a")
    monkeypatch.setattr("latentserve.runtime.tokenizer.grammars.CACHED_BYTES", 1.5 * first.size)
    assert 50_000 < first.size < 1_000_000 and compiled("a") is first
    second = compiled("b")
    assert compiled("b") is second and compiled("a") is not first


def followed(grammars, letters, **fields):
    """The guide of a sample that writes them."""

    async def follow():
        params = SamplingParams(**fields)
        guide = Guide(Rules(params, None, await grammars.of(grammar_source(params)), Vocabulary(CODEC, 512)))
        made = asyncio.Queue()
        maker = MaskMaker(lambda _: True, made.put_nowait)
        for letter in letters:
            guide.advance(*CODEC.encode(letter, add_special_tokens=False))
            maker.ask(0, guide, b"")
            if isinstance(mask := (await made.get())[0], BaseException):
                raise mask
        return guide

    # Every batch is weighed. Otherwise how many are depends on the heap that earlier tests have left.
    with mock.patch("latentserve.runtime.tokenizer.weighing.SHARE", 1e9):
        return asyncio.run(follow())


def test_a_matcher_that_grows_is_weighed_and_one_whose_masks_grow_ever_dearer_runs_out_of_time(grammars, monkeypatch):
    ambiguous = "start: s\ns: s s | /[a-z ]/"
    guide = followed(grammars, "a" * 80, grammar=ambiguous)
    assert guide.matcher_bytes > 2 * guide.rules.grammar.copy_size > 0
    monkeypatch.setattr("latentserve.runtime.tokenizer.masks.ALLOWANCE_SECONDS", 0.0005)
    monkeypatch.setattr("latentserve.runtime.tokenizer.masks.SPARE_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"^grammar: cannot be followed .*0.05 s, and 0.5 ms for each token"):
        followed(grammars, "a" * 200, grammar=ambiguous)


def test_a_lexer_s_growth_and_other_callers_keep_out_new_grammars_and_end_no_answer(grammars, monkeypatch):
    guide, other = (followed(grammars, "a", regex=regex) for regex in ("a+x", "a+y"))
    monkeypatch.setattr("latentserve.runtime.tokenizer.grammar_quota.MAX_GRAMMAR_BYTES", 10 << 20)
    quota = GrammarQuota()
    quota.take(b"a", guide.rules.grammar)
    quota.take(b"b", other.rules.grammar)
    guide.rules.grammar.grown = other.rules.grammar.grown = 9 << 20
    quota.follow(b"b", 1, other)
    quota.follow(b"a", 0, guide)
    with pytest.raises(RequestError, match=r"^queue: .*bytes of grammars"):
        quota.take(b"a", followed(grammars, "", regex="a+z").rules.grammar)


def test_what_a_caller_s_masks_add_to_lexers_ends_its_own_answer_and_no_other(grammars, monkeypatch):
    monkeypatch.setattr("latentserve.runtime.tokenizer.grammar_quota.MAX_GRAMMAR_BYTES", 10 << 20)
    quota = GrammarQuota()
    for _ in range(2):  # all is given back
        guides = [followed(grammars, "a", regex=regex) for regex in ("a+v", "a+w") * 2]
        callers = b"a", b"a", b"b", b"b"
        for caller, guide in zip(callers, guides, strict=True):
            guide.rules.grammar.least_grown = guide.rules.grammar.resident = 0
            guide.mask_seconds = 1 if caller == b"a" else 0.001
            quota.take(caller, guide.rules.grammar)
        guides[0].rules.grammar.least_grown = guides[1].rules.grammar.least_grown = 6 << 20
        for sample in (0, 2, 3):
            quota.follow(callers[sample], sample, guides[sample])
        with pytest.raises(RequestError, match=r"^regex: the matchers and lexers of this client's answers"):
            quota.follow(b"a", 1, guides[1])
        for sample, caller in enumerate(callers):
            quota.drop_sample(caller, sample)
            quota.give_back(caller, guides[sample].rules.grammar)


def test_another_thread_s_large_allocation_is_not_charged_to_an_answer(grammars):
    guide = followed(grammars, "", regex="a+u")
    with Scale().weighing([guide], {guide.rules.grammar}, iter([0, 0.001]).__next__):
        frame = bytearray(60 << 20)
    assert 0 < guide.rules.grammar.least_grown < len(frame) // 50
    assert guide.rules.grammar.resident < len(frame) // 50


def test_growth_is_seen_although_the_heap_is_too_slow_to_weigh(grammars):
    guide, scale = followed(grammars, "", regex="a+t"), Scale()
    scale._mark_seconds = 100
    with scale.weighing([guide], {guide.rules.grammar}, iter([0, 0.1]).__next__):
        lexer = mmap.mmap(-1, 40 << 20, mmap.MAP_PRIVATE)  # new pages: malloc might reuse those of earlier tests
        lexer[:: mmap.PAGESIZE] = b"x" * (len(lexer) // mmap.PAGESIZE)
    assert guide.rules.grammar.grown == 0 and guide.rules.grammar.size > 0.9 * len(lexer)


def test_a_grammar_whose_lexer_has_grown_or_is_full_is_compiled_anew(grammars, monkeypatch):
    letters, regex = random.Random(0).choices("az", k=100), "[a-z]*[a-m][a-z]{40}#"
    first = followed(grammars, letters, regex=regex).rules.grammar
    assert 500_000 < first.grown < 20_000_000 and followed(grammars, "", regex=regex).rules.grammar is first
    monkeypatch.setattr("latentserve.runtime.tokenizer.grammars.WORN_BYTES", 500_000)
    assert followed(grammars, "", regex=regex).rules.grammar is not first
    monkeypatch.undo()
    few_states = functools.partial(LLParserLimits, max_lexer_states=1000)
    monkeypatch.setattr("latentserve.runtime.tokenizer.trial.LLParserLimits", few_states)
    with pytest.raises(RequestError, match="too many states"):
        followed(grammars, letters, regex=f"{regex}?")
    assert followed(grammars, "zaz", regex=f"{regex}?").generated == 3


@pytest.mark.full
def test_a_grammar_is_refused_for_its_time_or_its_memory(grammars, monkeypatch):
    monkeypatch.setattr("latentserve.runtime.tokenizer.grammars.CPU_SECONDS", (0.001, 0.01))
    with pytest.raises(RequestError, match=r"^regex: takes more than 0.01 s"):
        start_of(Grammars(Vocabulary(CODEC, 512)), regex="a?" * 5000)
    with pytest.raises(RequestError, match=r"^regex: .*too large to compile"):  # it would keep 195 MiB
        start_of(grammars, regex="a?" * 10_000)


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"^regex: needs a model with a tokenizer"):
        start_of(Grammars(Vocabulary(TextCodec(vocabularies.write_checkpoint(tmp_path), print), 512)), regex="a")


@pytest.mark.parametrize("vocabulary", [vocabularies.byte_level, vocabularies.byte_fallback])
def test_any_walk_through_the_masks_decodes_to_a_match(tmp_path, vocabulary):
    """The pattern spells out a special token, which would leave no text, and an added one, which does."""
    (tokenizer := vocabulary()).add_tokens(["z" * 5000])  # too long for llguidance
    codec = TextCodec(vocabularies.write_checkpoint(tmp_path, tokenizer), print)
    grammars, pattern, rng = (
        Grammars(Vocabulary(codec, 500)),
        r"ab<turn>[ab é日語]{1,5} a<think>.{0,3}",
        random.Random(0),
    )
    for _ in range(30):
        matcher, detokenizer, text, token = start_of(grammars, regex=pattern), codec.new_detokenizer(), "", None
        while token not in codec.eos_ids:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            token = rng.choice(np.flatnonzero(bits).tolist())
            assert matcher.consume_token(token)
            text += detokenizer.push(token)
        assert re.fullmatch(pattern, text + detokenizer.flush())


@pytest.mark.parametrize("form", FORMS)
def test_the_answers_that_tools_allow(grammars, form):
    good, weather = ("count", '{"to": 7}'), ("get_weather", '{"city": "東京"}')
    calls = {
        "one": [good],
        "two": [good, weather],
        "other": [weather],
        "loose": [("get_weather", "{}")],
        "wrong": [("count", '{"to": 100}')],
        "unknown": [("counter", "{}")],
    }
    answers = {name: written_calls(form, each) for name, each in calls.items()}
    answers |= {"words": "a < b", "both": "<think>a</think>Well." + answers["one"], "json": '{"a": 1}'}

    def allowed(**fields):
        body = convert({"messages": [], "tools": [COUNT, WEATHER]} | fields, ChatBody)
        grammar = call_grammar(body, FORMS[form], demand_of(body, SamplingParams()))
        tokens = {name: [*CODEC.encode(text, False), *CODEC.eos_ids] for name, text in answers.items()}
        return {name for name in answers if start_of(grammars, grammar=grammar).consume_tokens(tokens[name])}

    assert allowed() == answers.keys() - {"wrong", "unknown"}
    assert allowed(tool_choice="required") == {"one", "two", "other"}
    assert allowed(tool_choice="required", parallel_tool_calls=False) == {"one", "other"}
    assert allowed(tool_choice=COUNT) == {"one"}
    assert allowed(response_format={"type": "json_object"}) == {"one", "two", "other", "loose", "json"}
