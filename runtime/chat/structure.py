"""What a request demands of its answer, as the engine's schema, regex or grammar."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.runtime.tokenizer.bulk import levels
from latentserve.runtime.tokenizer.grammars import FIELDS, MAX_SOURCE_BYTES, check_size
from latentserve.runtime.tokenizer.schema_size import check_schema_size, excess_of
from latentserve.runtime.tokenizer.schemas import narrowed
from latentserve.runtime.tokenizer.trial import TOO_DEEP

from .bodies import AnyObject, ChatBody, Function, Generation, GivenSchema, Json, StructuredOutputs, Tool
from .element_grammar import ElementGrammar
from .gbnf import gbnf_as_lark
from .lark import LENIENT, STRICT, guided, json_rule, literal, quoted
from .markers import CallFormat, Spelling

ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"additionalProperties": False}
MAX_GBNF_CHARACTERS = 32 << 10  # it is translated in Python
MAX_SCHEMA_DEPTH = 128  # llguidance reads none that is deeper, and a schema in a string escapes a body's limit


class Demand(NamedTuple):
    field: str  # of the request
    kind: str  # the field of SamplingParams
    value: Any


def demand_of(body: Generation, base: SamplingParams) -> Demand | None:
    """In the engine's terms. `base` holds what an SDK call gives beside its body."""
    demand = given_demand(body, base)
    if demand and isinstance(form := body.response_format, GivenSchema) and not form.json_schema.strict:
        demand = demand._replace(value=guided(narrowed(_schema_of(demand), strict=False), LENIENT))
    return _translated(demand) if demand else None


def given_demand(body: Generation, base: SamplingParams) -> Demand | None:
    options = body.structured_outputs or StructuredOutputs()
    if options.disable_additional_properties:
        raise RequestError("say it in the schema", field="structured_outputs.disable_additional_properties")
    form = body.response_format
    forms = [
        ("response_format", "json_schema", form.json_schema.schema if isinstance(form, GivenSchema) else None),
        ("response_format", "json_schema", ANY_OBJECT if isinstance(form, AnyObject) else None),
        ("structured_outputs", "json_schema", options.json),
        ("structured_outputs", "json_schema", ANY_OBJECT if options.json_object else None),
        ("structured_outputs", "regex", options.regex),
        ("structured_outputs", "choice", options.choice),
        ("structured_outputs", "ebnf", options.grammar),
        ("guided_json", "json_schema", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "ebnf", body.guided_grammar),
        ("ebnf", "ebnf", body.ebnf),
        *((name, name, getattr(source, name)) for source in (body, base) for name in FIELDS),
    ]
    given = [Demand(*each) for each in forms if each[2] is not None]
    if len(given) == 2 and given[0].value is ANY_OBJECT and given[1].kind == "json_schema":
        del given[0]  # clients send both, and the schema says more
    if len(given) > 1:
        raise RequestError(f"cannot be given together with {given[0].field}", field=given[1].field)
    return given[0] if given else None


def _translated(demand: Demand) -> Demand:
    if demand.kind == "json_schema":  # as text, since MessagePack has no room for JSON's integers
        return demand._replace(value=_schema_text(demand))
    if demand.kind == "choice":
        if not demand.value:
            raise RequestError("has no choices", field=demand.field)
        check_size(sum(map(len, demand.value)) + len(demand.value), demand.field)
        return Demand(demand.field, "grammar", f"start: ONE\nONE: {' | '.join(map(quoted, demand.value))}")
    if demand.kind == "ebnf":
        check_size(len(demand.value), demand.field)
        return Demand(demand.field, "grammar", _as_lark(demand.value, demand.field))
    return demand


def _as_lark(source: str, field: str) -> str:
    if re.search(r"(?m)^[ \t]*(?:%llguidance\b|\??start[ \t]*:(?!:=))", source):
        return source
    if len(source) > MAX_GBNF_CHARACTERS:
        raise RequestError(f"a grammar in GBNF may have {MAX_GBNF_CHARACTERS} characters", "too_large", field=field)
    try:
        return gbnf_as_lark(source)
    except Exception as error:  # it raises plain ones
        raise RequestError(f"is neither Lark nor GBNF: {error!s:.200}", field=field) from None


def _arguments_rule(function: Function, follows_schema: bool) -> str:
    schema = ANY_OBJECT | (function.parameters or NO_ARGUMENTS)
    if function.strict:
        return json_rule(narrowed(schema), **STRICT)
    schema = narrowed(schema, strict=False) | ANY_OBJECT if follows_schema else ANY_OBJECT
    return json_rule(schema, **LENIENT)


def _arguments_rules(functions: list[Function], calls: CallFormat, follows: bool) -> tuple[list[str], list[str]]:
    """A rule's body for each function, and the rules that those name."""
    followed = [follows and not excess_of(function.parameters) for function in functions]
    if not calls.elements:
        return list(map(_arguments_rule, functions, followed)), []
    grammar = ElementGrammar(calls.elements)
    strict_first = sorted(enumerate(functions), key=lambda each: not each[1].strict)  # only the others can give way
    bodies = {at: grammar.arguments(function, followed[at]) for at, function in strict_first}
    blank = f" {literal(calls.margin)}?" if calls.margin else ""  # DSML has an empty line for no arguments
    return [(bodies[at] or '""') + blank for at in range(len(functions))], grammar.rules


def _call_rule(name: str, arguments: str, spelling: Spelling) -> str:
    """What stands between a call's tags."""
    before, counted, after = spelling.head.replace("{name}", name).partition("{index}")
    head = [literal(before), "/[0-9]{1,4}/" if counted else "", literal(after)]
    return " ".join([*head, arguments, literal(spelling.tail.replace("{name}", name))])


def _schema_text(demand: Demand) -> str:
    try:
        text = demand.value if isinstance(demand.value, str) else msgspec.json.encode(demand.value).decode()
    except TypeError as error:
        raise RequestError(f"is not JSON: {error}", field=demand.field) from None
    check_size(len(text), demand.field)
    return text


def _schema_of(demand: Demand) -> Json:
    try:
        schema = msgspec.json.decode(_schema_text(demand), type=dict)
    except msgspec.DecodeError as error:
        raise RequestError(f"cannot be read: {error}", field=demand.field) from None
    except RecursionError:
        raise RequestError(TOO_DEEP, field=demand.field) from None
    if any(itertools.islice(levels(schema), MAX_SCHEMA_DEPTH, None)):
        raise RequestError(TOO_DEEP, field=demand.field)
    return schema


def _schemas_bytes(functions: Iterable[Function]) -> int:
    return sum(map(len, {msgspec.json.encode(function.parameters) for function in functions}))


def call_grammar(body: ChatBody, calls: CallFormat, demand: Demand | None = None, loose: bool = False) -> str:
    """In Lark, the answers that `body` allows. Its calls are written as the model has learnt to write them.

    A forced call of a tool that is not strict follows what can be enforced of its schema, or with `loose` nothing.
    """
    named = body.tool_choice.function.name if isinstance(body.tool_choice, Tool) else None
    forced = body.tool_choice != "auto"
    functions = [tool.function for tool in body.tools if named in (None, tool.function.name)]
    check_size(_schemas_bytes(function for function in functions if function.strict), "tools")
    follows_schemas = forced and not loose and _schemas_bytes(functions) <= MAX_SOURCE_BYTES
    for function in (function for function in functions if function.strict):
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f"the parameters of {function.name!r:.100} must be of type object", field="tools")
        check_schema_size(function.parameters, "tools", f"the schema of {function.name!r:.100}")
    schemas, shared = _arguments_rules(functions, calls, follows_schemas)
    rule_of = {schema: f"arguments_{at}" for at, schema in enumerate(schemas)}
    bodies = " | ".join(
        _call_rule(function.name, rule_of[schema], spelling)
        for function, schema in zip(functions, schemas, strict=True)
        for spelling in filter(None, (calls.spelling, calls.other_spelling))
    )
    opening = f"({' | '.join(map(literal, calls.openings))})"
    between = literal(calls.spelling.between or "")
    several = body.parallel_tool_calls and not named and calls.spelling.between is not None
    rules = [f"call: {bodies}", *(f"{rule}: {schema}" for schema, rule in rule_of.items()), *shared]
    if calls.listed:
        rules.append(f'rest: "[" call {f"({between} call)*" if several else ""} "]"')
    else:
        rules.append(f"rest: call {literal(calls.call.close)}")
    if not forced and demand is None:  # any text, but what begins as a call goes on as one
        rules += ["start: (opening rest)* TEXT", f"opening[lazy]: TEXT {opening}", "TEXT: /(?s:.*)/"]
        return "\n".join(rules)
    more = f"({between} {opening} rest)*" if several and not calls.listed else ""
    begin, end = map(literal, calls.section or ("", ""))
    if margin := literal(calls.margin):
        begin, end = f"{literal(calls.margin * 2)}? {begin} {margin}", f"{margin} {end}"
    instead = ""
    if demand and not forced:
        check_schema_size(content := _schema_of(demand), demand.field)
        instead = f"| {json_rule(narrowed(content))}"
    return "\n".join([*rules, f"start: {begin} {opening} rest {more} {end} {instead}"])
