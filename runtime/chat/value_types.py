"""Which JSON types a tool's schema allows each argument. GLM writes the string "1" as it writes the number."""

import enum
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any
from urllib.parse import unquote

OTHER_KEYS = "</arg_key>"  # stands for those that a schema does not list: no key that is read can be this
MAX_DEPTH = 32  # of references and combinations


class Types(enum.IntFlag):
    STRING = enum.auto()
    NULL = enum.auto()
    BOOLEAN = enum.auto()
    INTEGER = enum.auto()
    FRACTION = enum.auto()
    ARRAY = enum.auto()
    OBJECT = enum.auto()
    NUMBER = INTEGER | FRACTION
    ANY = STRING | NULL | BOOLEAN | NUMBER | ARRAY | OBJECT


TYPE_NAMES = {
    "string": Types.STRING,
    "null": Types.NULL,
    "boolean": Types.BOOLEAN,
    "integer": Types.INTEGER,
    "number": Types.NUMBER,
    "array": Types.ARRAY,
    "object": Types.OBJECT,
}
_OF_VALUE = dict(zip((str, type(None), bool, int, float, list, dict), TYPE_NAMES.values(), strict=True))


def referred(root: Any, reference: Any) -> Any:
    """The schema that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and step.isdecimal() and len(step) < 9 and int(step) < len(root):
            root = root[int(step)]
        elif isinstance(root, dict) and step in root:
            root = root[step]
        else:
            return None
    return root


def members(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _either(types: Iterable[Types]) -> Types:
    return reduce(operator.or_, types, Types(0))


class SchemaTypes:
    """Each part of a schema is looked at once. Whatever is not understood allows any type."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[int, Types] = {}

    def of(self, schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return Types(0) if schema is False else Types.ANY
        if id(schema) in self._known:
            return self._known[id(schema)]
        types = self._known[id(schema)] = Types.ANY  # for a reference that leads back here
        if names := [schema["type"]] if isinstance(schema.get("type"), str) else members(schema, "type"):
            types &= _either(TYPE_NAMES.get(name, Types.ANY) if isinstance(name, str) else Types.ANY for name in names)
        for values in filter(None, (members(schema, "enum"), [schema["const"]] if "const" in schema else [])):
            types &= _either(_OF_VALUE.get(kind, Types.ANY) for kind in set(map(type, values)))
        for branches in filter(None, (members(schema, "anyOf"), members(schema, "oneOf"))):
            types &= _either(self.of(each, depth + 1) for each in branches)
        for each in (referred(self._root, schema.get("$ref")), *members(schema, "allOf")):
            types &= self.of(each, depth + 1)
        self._known[id(schema)] = types
        return types

    def of_arguments(self) -> dict[str, int]:
        """By key. Where the root combines several objects, a key may have the types of any of them."""
        found: dict[str, int] = {}
        seen = set()
        objects = [self._root]
        for schema in objects:
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            objects.append(referred(self._root, schema.get("$ref")))
            objects += [each for keyword in ("anyOf", "oneOf", "allOf") for each in members(schema, keyword)]
            listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            others = {OTHER_KEYS: other} if isinstance(other := schema.get("additionalProperties"), dict) else {}
            for key, value in (listed | others).items():
                found[key] = found.get(key, 0) | self.of(value).value
        return found
