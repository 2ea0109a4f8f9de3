"""A tool's schema as a grammar of arguments in markup. What it allows, `ElementReader` reads as JSON that fits.

llguidance follows the schema of a value that is written in JSON. A raw string's keywords become regular expressions.
"""

import re
from typing import Any

from llguidance import regex_to_lark

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.grammars import MAX_SOURCE_BYTES, check_size
from latentserve.runtime.tokenizer.schemas import FORMAT_REGEXES, NAMED, NESTED, narrowed, whole_match

from .bodies import Function, Json
from .lark import LENIENT, STRICT, json_rule, literal, quoted
from .markers import Elements
from .value_types import MAX_DEPTH, OTHER_KEYS, TYPE_NAMES, SchemaTypes, Types, members, referred

ANY_TEXT = "/(?s:.*)/"
_CONDITIONS = {"not", "if", "$dynamicRef"}
_OF_WHOLE_OBJECTS = _CONDITIONS | {
    *("anyOf", "oneOf", "allOf", "enum", "const", "$ref", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_ANNOTATIONS = {"$defs", "definitions", "$schema", "$id", "title", "description", "default", "examples"}
_LENGTHS = ("minLength", "maxLength")
_SPACE = r"[ \t\r\n]*"
_END = _SPACE + "(<(?s:.*))?"  # no string goes on from here with `<`: the lexer would not go back to the JSON value
# Texts that are read as JSON, and so are no strings, where the schema allows that type too.
_READ_AS_JSON = {
    Types.NULL: "null" + _END,
    Types.BOOLEAN: "(true|false)" + _END,
    Types.NUMBER: r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?" + _END,
    Types.ARRAY: r"\[(?s:.*)",
    Types.OBJECT: r"\{(?s:.*)",
}


def _regex(source: str) -> str:
    return f"/{regex_to_lark(source, 'dw')}/"


class ElementGrammar:
    """The rules of one request's tools. Its work is charged, since references can multiply a schema's size."""

    def __init__(self, tags: Elements) -> None:
        self.tags = tags
        self._names: dict[str, str] = {}  # by body
        self._spent = 0
        signs = " | ".join(map(quoted, (tags.value_close, *tags.quoting)))
        self._raw = self.named("TEXT", f"{ANY_TEXT} & ~({ANY_TEXT} ({signs}) {ANY_TEXT})")
        other = self.named("value", json_rule({})) if tags.states_types else ""  # or else it passes for a string here
        self._any = f"{self.argument(None, ANY_TEXT, other)}*"

    @property
    def rules(self) -> list[str]:
        return [f"{name}: {body}" for body, name in self._names.items()]

    def arguments(self, function: Function, follows_schema: bool) -> str:
        """A tool that is not strict takes any arguments, unless it `follows_schema` and there is room for that."""
        if function.strict:
            return _Tool(self, function).arguments()
        try:
            return _Tool(self, function).arguments() if follows_schema and self._has_room else self._any
        except RequestError:
            return self._any

    @property
    def _has_room(self) -> bool:
        return self._spent <= MAX_SOURCE_BYTES

    def charge(self, size: int) -> None:
        self._spent += size
        check_size(self._spent, "tools")

    def named(self, kind: str, body: str) -> str:
        """A terminal, if `kind` is in capitals."""
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")

    def argument(self, key: str | None, string: str, value: str, listed: tuple[str, ...] = ()) -> str:
        """Its value is a `string`, or a `value` in JSON; one may be missing. No `key`: any that is not `listed`."""
        tags = self.tags
        close = quoted(tags.value_close + tags.after_value)
        ways = [(tags.text_open, self.named("TEXT", f"({self._raw} & {string}) {close}"))] if string else []
        ways += [(tags.json_open, f"{value} {close}")] if value else []
        heads = []
        for opening, rest in ways:
            after = tags.key.close + tags.after_key + opening
            if key is None:
                others = "".join(f" & ~{quoted(each)}" for each in listed if each)
                head = self.named("KEY", f'{quoted(tags.key.open)} (/[^<>"\\n]+/{others}) {quoted(after)}')
            else:
                head = quoted(tags.key.open + key + after)
            heads.append(f"{head} {rest}")
        return self.named("argument", " | ".join(heads))


class _Tool:
    def __init__(self, grammar: ElementGrammar, function: Function) -> None:
        self._grammar = grammar
        self._function = function
        self._strict = bool(function.strict)
        self._root = narrowed(function.parameters or {"additionalProperties": False}, self._strict)
        self._types = SchemaTypes(self._root)
        self._read_as = SchemaTypes(function.parameters).of_arguments()

    def _pass_over(self, what: str) -> None:
        if self._strict:
            reason = f"{self._function.name!r:.100} is strict, and {what} cannot be enforced in this model's calls"
            raise RequestError(reason, field="tools")

    def arguments(self) -> str:
        """In the schema's order."""
        schema = self._root
        if schema.keys() - _ANNOTATIONS - {"type"} == {"$ref"} and isinstance(target := self._target(schema), dict):
            schema = target
        for keyword in sorted(schema.keys() & _OF_WHOLE_OBJECTS):
            self._pass_over(f"`{keyword}` of all its arguments")
        listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        others = schema.get("additionalProperties", True)
        required = dict.fromkeys((key for key in members(schema, "required") if isinstance(key, str)), others)
        keys = listed | {key: others for key in required if key not in listed}
        parts = []
        for key, value in keys.items():
            if rule := self._argument(key, value):
                parts.append(rule if key in required else f"{rule}?")
            elif key in required:
                self._pass_over(f"the argument {key!r:.100}")
        if (not listed or "additionalProperties" in schema) and (rule := self._argument(None, others, tuple(keys))):
            parts.append(f"{rule}*")
        return " ".join(parts)

    def _argument(self, key: str | None, schema: Any, listed: tuple[str, ...] = ()) -> str:
        """Nothing, if it cannot be written."""
        grammar = self._grammar
        tags = grammar.tags
        grammar.charge(len(key or "") + 64)
        types = self._types.of(schema)
        if not types or (key and re.search('[<>"]', key)):
            return ""
        string = self._string(schema) if types & Types.STRING else ""
        if string and not tags.states_types:
            read_as = self._read_as.get(OTHER_KEYS if key is None else key, self._read_as.get(OTHER_KEYS)) or Types.ANY
            if taken := [source for kind, source in _READ_AS_JSON.items() if read_as & kind]:
                string += " & ~" + grammar.named("JSON", _regex(f"{_SPACE}({'|'.join(taken)})"))
        value = ""
        if names := [name for name, kind in TYPE_NAMES.items() if kind in types & ~Types.STRING]:
            body = json_rule(self._alone(schema, names if string else []), **STRICT if self._strict else LENIENT)
            grammar.charge(len(body))
            value = grammar.named("value", body)
        return grammar.argument(key, string, value, listed)

    def _target(self, schema: Json) -> Any:
        self._grammar.charge(len(str(schema["$ref"])))
        if (target := referred(self._root, schema["$ref"])) is None:
            self._pass_over(f"the reference {schema['$ref']!r:.100}")
            return True
        return target

    def _alone(self, schema: Any, type_names: list[str]) -> Json:
        """A part of the tool's schema as one of its own, with all that it refers to."""
        numbers: dict[int, int] = {}
        targets: list[Any] = []

        def moved(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(moved, part))
            if not isinstance(part, dict):
                return part
            result = {key: value for key, value in part.items() if key not in _ANNOTATIONS}
            for key, value in result.items():
                if key in NESTED:
                    result[key] = moved(value)
                elif key in NAMED and isinstance(value, dict):
                    result[key] = {name: moved(each) for name, each in value.items()}
            if "$ref" in part:
                target = self._target(part)
                if numbers.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                result["$ref"] = f"#/$defs/{numbers[id(target)]}"
            return result

        whole = {"allOf": [moved(schema), *([{"type": type_names}] if type_names else [])]}
        return whole | {"$defs": {str(at): moved(target) for at, target in enumerate(targets)}}  # `targets` grows

    def _string(self, schema: Any, depth: int = 0) -> str:
        """A terminal's expression for the strings that fit a schema which allows some."""
        self._grammar.charge(64)
        if not isinstance(schema, dict):
            return ANY_TEXT
        if depth > MAX_DEPTH:
            self._pass_over("so long a chain of references")
            return ANY_TEXT
        for keyword in sorted(schema.keys() & _CONDITIONS):
            self._pass_over(f"`{keyword}`")
        parts = self._own_keywords(schema)
        self._grammar.charge(sum(map(len, parts)) + sum(len(members(schema, key)) for key in ("enum", *NESTED)))
        every = [*members(schema, "allOf"), *([self._target(schema)] if "$ref" in schema else [])]
        parts += [self._string(each, depth + 1) for each in every]
        for keyword in ("anyOf", "oneOf"):
            branches = [each for each in members(schema, keyword) if self._types.of(each) & Types.STRING]
            if keyword == "oneOf" and len(branches) > 1 and not _are_distinct_constants(branches):
                self._pass_over("a `oneOf` of strings that may overlap")
            parts += [f"({' | '.join(self._string(each, depth + 1) for each in branches)})"] if branches else []
        return " & ".join(part for part in parts if part != ANY_TEXT) or ANY_TEXT

    def _own_keywords(self, schema: Json) -> list[str]:
        parts = []
        for values in (members(schema, "enum"), [schema.get("const")]):
            if strings := [literal(each) or "/(?s:.{0})/" for each in values if isinstance(each, str)]:
                parts.append(f"({' | '.join(strings)})")
        least, most = (int(n) if isinstance(n := schema.get(key), int | float) else "" for key in _LENGTHS)
        if least or most != "":
            parts.append(f"/(?s:.{{{least or 0},{most}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            parts.append(_regex(whole_match(pattern)))
        if isinstance(form := schema.get("format"), str):
            parts.append(_regex(FORMAT_REGEXES[form]) if form in FORMAT_REGEXES else ANY_TEXT)
        return parts


def _are_distinct_constants(schemas: list[Any]) -> bool:
    constants = [each.get("const") if isinstance(each, dict) else None for each in schemas]
    return len({each for each in constants if isinstance(each, str)}) == len(schemas)
