"""JSON schemas, rewritten where llguidance lacks a keyword. Whatever fits the result fits the original."""

import re
from typing import Any

Json = dict[str, Any]

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = r"(0[48]|[2468][048]|[13579][26])"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DATE = rf"({_YEAR}-({_DAY})|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,48}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,3}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"
_IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
# The formats that llguidance knows in JSON. For a string that stands outside JSON, each has a regex of its usual forms.
FORMAT_REGEXES = {
    "date-time": f"{_DATE}T{_TIME}",
    "time": _TIME,
    "date": _DATE,
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//({_HOST}(:\d+)?)?([/?]{_IN_URI}*)?|/?[\w+]{_IN_URI}*)(#{_IN_URI}*)?",
}
NARROWER_FORMATS = {
    **dict.fromkeys(("url", "uri-reference", "iri", "iri-reference"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
}
_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
FORMAT_PATTERNS = {
    # llguidance's own forms of these allow dates and times that do not exist.
    **{form: f"^({FORMAT_REGEXES[form]})$" for form in ("date", "time", "date-time")},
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
NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
NAMED = ("properties", "patternProperties", "$defs", "definitions")

_CLASS = r"\[(?:[^\]\\]|\\.)+\]"
_CHARACTER = rf"(?:[^\\()\[\]{{}}|.*+?^$]|\\[^A-Za-z0-9]|\\[dswDSW]|{_CLASS})"
_PIECE = re.compile(r"\\.|\[(?:[^\]\\]|\\.)*+\]?|.", re.DOTALL)  # an unclosed class runs to the end: one scan
_RUN = re.compile(rf"(\.\*)?({_CHARACTER}{{1,32}}?)(?:\.\*)?")
_ONLY = re.compile(rf"\^?({_CHARACTER})\*\$")
_UNSUPPORTED = re.compile(r"(?<!\\)(?:\\\\)*+(?:\(\?<?[=!]|\\[1-9bBckZ])")  # unless it is itself escaped


def narrowed(schema: Any, strict: bool = True) -> Any:
    """Unless `strict`, a pattern that cannot be enforced is dropped, and so the result may allow more."""
    if isinstance(schema, list):
        return [narrowed(each, strict) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: value for key, value in schema.items() if (key, value) not in NEUTRAL}
    for key, value in schema.items():
        if key in NESTED:
            result[key] = narrowed(value, strict)
        elif key in NAMED and isinstance(value, dict):
            result[key] = {name: narrowed(each, strict) for name, each in value.items()}

    patterns = []
    if isinstance(form := result.get("format"), str) and (form in FORMAT_PATTERNS or form not in FORMAT_REGEXES):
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


def whole_match(pattern: str) -> str:
    """A regex without anchors for the texts in which `pattern` is found. One that is at no branch's edge stays."""
    return _padded(_PIECE.findall(pattern), "(?s:.*)", "(?s:.*)", levels=8)


def _padded(pieces: list[str], before: str | None, after: str | None, levels: int) -> str:
    """`before` and `after` go where a branch has no anchor. None: that side is not the pattern's edge."""
    branches: list[list[list[str]]] = [[]]  # of atoms: a piece, or a whole group
    depth = 0
    for piece in pieces:
        if depth:
            branches[-1][-1].append(piece)
        elif piece == "|":
            branches.append([])
        else:
            branches[-1].append([piece])
        depth += (piece == "(") - (piece == ")")
    regexes = []
    for atoms in branches:
        starts, ends = before is not None and atoms[:1] == [["^"]], after is not None and atoms[-1:] == [["$"]]
        atoms = atoms[starts : len(atoms) - ends] or [[]]
        texts = []
        for at, atom in enumerate(atoms):
            is_repeated = at + 1 < len(atoms) and atoms[at + 1][0] in "*+?{"
            left = None if at else "" if starts else before
            right = None if at + 1 < len(atoms) else "" if ends else after
            inside = atom[3:-1] if atom[1:3] == ["?", ":"] else atom[1:-1]
            if levels and atom[-1:] == [")"] and inside[:1] != ["?"] and not is_repeated:
                texts.append(f"(?:{_padded(inside, left, right, levels - 1)})")
            else:
                texts.append("".join([left or "", *atom, right or ""]))
        regexes.append("".join(texts))
    return "|".join(regexes)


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
