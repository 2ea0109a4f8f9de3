"""JSON schemas, rewritten where llguidance lacks a keyword. Whatever fits the result fits the original."""

import re
from typing import Any

Json = dict[str, Any]

OWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
NARROWER_FORMATS = {
    **dict.fromkeys(("url", "uri-reference", "iri", "iri-reference"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
}
_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
FORMAT_PATTERNS = {
    "byte": _BASE64,
    "base64": _BASE64,
    "json-pointer": r"^(/([^/~]|~[01])*)*$",
    "relative-json-pointer": r"^(0|[1-9][0-9]*)(#|(/([^/~]|~[01])*)*)$",
    "uri-template": r"^([A-Za-z0-9._~:/?#@!$&()*+,;=-]|\{[A-Za-z0-9_]+\})*$",
}
NEUTRAL: tuple[tuple[str, Any], ...] = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("propertyNames", {}),
)

# Keywords that hold a schema or a list of them, and those that hold one for each name. None is under a negation.
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")

_CLASS = r"\[(?:[^\]\\]|\\.)+\]"
_CHARACTER = rf"(?:[^\\()\[\]{{}}|.*+?^$]|\\[^A-Za-z0-9]|\\[dswDSW]|{_CLASS})"
_PIECE = re.compile(r"\\.|\[(?:[^\]\\]|\\.)*+\]?|.", re.DOTALL)  # an unclosed class runs to the end: one scan
_RUN = re.compile(rf"(\.\*)?({_CHARACTER}{{1,32}}?)(?:\.\*)?")
_ONLY = re.compile(rf"\^?({_CHARACTER})\*\$")
_UNSUPPORTED = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


def narrowed(schema: Any, strict: bool = True) -> Any:
    """Unless `strict`, a pattern that cannot be enforced is dropped, and so the result may allow more."""
    if isinstance(schema, list):
        return [narrowed(each, strict) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: value for key, value in schema.items() if (key, value) not in NEUTRAL}
    for key, value in schema.items():
        if key in _NESTED:
            result[key] = narrowed(value, strict)
        elif key in _NAMED and isinstance(value, dict):
            result[key] = {name: narrowed(each, strict) for name, each in value.items()}

    patterns = []
    if isinstance(form := result.get("format"), str) and form not in OWN_FORMATS:
        del result["format"]  # one that is unknown is a mere annotation, says the standard
        if form in NARROWER_FORMATS:
            result["format"] = NARROWER_FORMATS[form]
        elif form in FORMAT_PATTERNS:
            patterns.append(FORMAT_PATTERNS[form])
    if isinstance(pattern := result.get("pattern"), str) and _UNSUPPORTED.search(pattern):
        parts = _without_lookaheads(pattern)
        if parts or not strict:
            del result["pattern"]
            patterns += parts
    if patterns and isinstance(others := result.get("allOf", []), list):
        result["allOf"] = [*others, *({"pattern": each} for each in patterns)]
    return result


def _without_lookaheads(pattern: str) -> list[str]:
    """Patterns that together imply `^(?=A)(?!B)...REST`. None for any other use of look-around."""
    parts = []
    pieces = _PIECE.findall(pattern)
    if pieces[:1] != ["^"]:
        return []
    start = 1  # of the group that is open, or of the rest
    depth = 0
    for at, piece in enumerate(pieces):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return []
        if piece == ")" and not depth and pieces[start : start + 3] in (["(", "?", "="], ["(", "?", "!"]):
            inside = "".join(pieces[start + 3 : at])
            parts.append(f"^(?:{inside})" if pieces[start + 2] == "=" else _avoiding(inside))
            start = at + 1
    parts.append("^" + "".join(pieces[start:]))
    return parts if all(part and not _UNSUPPORTED.search(part) for part in parts) else []


def _avoiding(run: str) -> str:
    """A pattern for texts that do not start with a run of characters or, after `.*`, do not hold it; or that are not
    made of one class alone. Or "".
    """
    if only := _ONLY.fullmatch(run):
        return f"[^{_in_class(only[1])}]"
    if not (found := _RUN.fullmatch(run)):
        return ""
    characters = list(map(_in_class, re.findall(_CHARACTER, found[2])))
    first, *later = characters
    if found[1]:  # the second never follows the first, and so that none is overlooked, nor does the first itself
        return f"^(?:[^{first}]|{first}[^{first}{later[0]}])*{first}?$" if later else f"^[^{first}]*$"
    return "^(?:" + "|".join(f"{''.join(characters[:at])}(?:[^{each}]|$)" for at, each in enumerate(characters)) + ")"


def _in_class(character: str) -> str:
    return character if character[0] in "[\\" else re.escape(character)
