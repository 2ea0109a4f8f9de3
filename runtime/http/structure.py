"""`response_format`, forced calls and strict tools, as the engine's schema or grammar."""

import json

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.grammars import JSON_STYLE
from latentserve.runtime.tokenizer.markers import CallFormat, Spelling

from .answer import Json
from .bodies import AnyObject, ChatBody, Function, Generation, GivenSchema, Tool

NO_ARGUMENTS = {"additionalProperties": False}


def response_schema(body: Generation) -> Json | None:
    match body.response_format:
        case AnyObject():
            return {"type": "object"}
        case GivenSchema(json_schema):
            return json_schema.schema
    return None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json_rule(schema: Json, **options: bool) -> str:
    own = schema.get("x-guidance")
    return "%json " + json.dumps(schema | {"x-guidance": JSON_STYLE | options | (own if isinstance(own, dict) else {})})


def _call_rule(function: Function, spelling: Spelling, forced: bool) -> str:
    """What stands between a call's tags. A tool that is not strict is held only to what can be enforced."""
    schema = {"type": "object"} | (function.parameters or NO_ARGUMENTS if function.strict or forced else {})
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name!r:.100} must be of type object", field="tools")
    before, counted, after = spelling.head.partition("{index}")
    head = [_literal(before.replace("{name}", function.name)), "/[0-9]{1,4}/" if counted else "", _literal(after)]
    arguments = _json_rule(schema, lenient=not function.strict, coerce_one_of=not function.strict)
    return " ".join([*head, arguments, _literal(spelling.tail)])


def call_grammar(body: ChatBody, form: CallFormat, spelling: Spelling) -> str:
    """In Lark, the answers that `body` allows. Its calls are written as the model has learnt to write them."""
    named = body.tool_choice.function.name if isinstance(body.tool_choice, Tool) else None
    forced = body.tool_choice != "auto"
    schema = response_schema(body)
    functions = [tool.function for tool in body.tools if named in (None, tool.function.name)]
    bodies = " | ".join(_call_rule(function, spelling, forced) for function in functions)
    rules = [f"rest: ({bodies}) {_literal(form.call.close)}"]
    if not forced and schema is None:  # any text, but what begins as a call goes on as one
        rules += ["start: (opening rest)* TEXT", f"opening[lazy]: TEXT {_literal(form.call.open)}", "TEXT: /(?s:.*)/"]
        return "\n".join(rules)
    call = f"{_literal(form.call.open)} rest"
    more = f"({_literal(spelling.between)} {call})*" if body.parallel_tool_calls and not named else ""
    begin, end = map(_literal, form.section or ("", ""))
    instead = "" if forced or schema is None else f"| {_json_rule(schema)}"
    return "\n".join([*rules, f"start: {begin} {call} {more} {end} {instead}"])
