"""A narrowed schema compiles, and allows only what the original does. Python's `re` is the reference."""

import contextlib
import datetime
import itertools
import json
import re

import pytest

from latentserve.runtime.tokenizer.schemas import narrowed

from .test_grammars import CODEC, grammars, start_of  # noqa: F401

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@([a-z]+\.)*[a-z]+$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*a*\.?a*$"  # with a letter for its digits


@pytest.fixture
def fits(grammars):  # noqa: F811
    def fits(schema, values):
        """Those of `values` that do."""
        start = start_of(grammars, json_schema=schema)
        tokens = ([*CODEC.encode(json.dumps(value), False), 1] for value in values)
        return [value for value, ids in zip(values, tokens, strict=True) if start.deep_copy().consume_tokens(ids)]

    return fits


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!-)[a-z-]+@[a-z]+$",
        ZOD_EMAIL,
        r"^(?=.*@)(?=.*\.).{2,4}$",
        r"^(?!a-)[a@-]*$",
        r"^(?![.-])(?!.*@).+$",
        PYDANTIC_DECIMAL,
    ],
)
def test_leading_lookaheads_allow_exactly_the_same(fits, pattern):
    texts = ["".join(each) for length in range(6) for each in itertools.product("a-.@", repeat=length)]
    expected = [text for text in texts if re.search(pattern, text)]
    assert expected and fits({"type": "string", "pattern": pattern}, texts) == expected


@pytest.mark.parametrize("pattern", [r"^a(?!b).", r"^(?!a)b|c", r"(?<=a)b", r"^(a)\1$", r"^(?!a+b)"])
def test_other_lookaround_is_kept_for_the_refusal_or_dropped_if_lenient(pattern):
    assert narrowed({"pattern": pattern}) == {"pattern": pattern}
    assert narrowed({"pattern": pattern}, strict=False) == {}


@pytest.mark.parametrize("pattern", [r"^a+\Z", r"(?<n>a)\k<n>", r"\cA", r"\\\bc"])
def test_other_syntax_that_llguidance_lacks_is_dropped_if_lenient(fits, pattern):
    assert fits(narrowed({"type": "string", "pattern": pattern}, strict=False), ["x", 1]) == ["x"]


@pytest.mark.parametrize(("pattern", "text"), [(r"^C:\\bin$", r"C:\bin"), (r"^\(?=a$", "(=a")])
def test_what_only_looks_like_such_syntax_is_enforced(fits, pattern, text):
    assert fits(narrowed({"type": "string", "pattern": pattern}, strict=False), ["x", text]) == [text]


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [("url", "https://a.org/b?c=d", "a b"), ("byte", "YWI=", "YWI"), ("json-pointer", "/a/~0", "a"), ("pin", "?", 1)],
)
def test_formats_that_llguidance_lacks(fits, form, good, bad):
    schema = {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"type": "string", "format": form}}}
    assert fits(schema, [[good], [bad]]) == [[good]]


@pytest.mark.parametrize(("form", "rest"), [("date", ""), ("date-time", "T23:59:59.5+01:00")])
def test_a_date_is_one_that_the_calendar_has(fits, form, rest):
    years = ["0000", "0001", "0004", "0100", "0400", "1900", "2000", "2024", "2026", "9999", "202\u0664"]
    dates = [f"{year}-{month:02}-{day:02}" for year in years for month in range(14) for day in (0, 1, *range(28, 33))]
    real = []
    for date in dates:
        with contextlib.suppress(ValueError):
            real.append(datetime.date.fromisoformat(date).isoformat() + rest)
    assert real and fits({"type": "string", "format": form}, [date + rest for date in dates]) == real


def test_a_time_has_no_sixtieth_second(fits):
    assert fits({"type": "string", "format": "time"}, ["10:20:59Z", "10:20:60Z", "24:00:00Z"]) == ["10:20:59Z"]


def test_only_keywords_are_rewritten():
    schema = {"properties": {"format": {"const": {"format": "url"}}, "uniqueItems": False}, "required": ["format"]}
    assert narrowed(schema) == schema
