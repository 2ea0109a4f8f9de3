"""The sizes of a JSON schema past which llguidance's time to compile it grows with their square."""

from collections.abc import Iterator
from typing import Any

from latentserve.errors import RequestError
from latentserve.runtime.chat.value_types import members, referred

from .schemas import NESTED, Json

MAX_PARTS = 2048
MAX_OPTIONAL_RUN = 512
FREE_BRANCHES = 8  # a short list, such as that of a type or null, costs no more than its property


def excess_of(schema: Any) -> str | None:
    """Which limit it passes."""
    parts = 0
    for each in _reachable(schema):
        properties = _named(each, "properties")
        required = {key for key in members(each, "required") if isinstance(key, str)}
        parts += len(required.union(properties))
        parts += sum(count for key in each.keys() & NESTED if (count := len(members(each, key))) > FREE_BRANCHES)
        if parts > MAX_PARTS:
            return f"has more than {MAX_PARTS} properties and branches"
        run = 0
        for key in properties:
            run = 0 if key in required else run + 1
            if run > MAX_OPTIONAL_RUN:
                return f"has an object with more than {MAX_OPTIONAL_RUN} optional properties in a row"
    return None


def check_schema_size(schema: Any, field: str, subject: str = "") -> None:
    if excess := excess_of(schema):
        raise RequestError(f"{subject} {excess}".lstrip(), "too_large", field=field)


def _named(schema: Json, keyword: str) -> Json:
    return found if isinstance(found := schema.get(keyword), dict) else {}


def _reachable(root: Any) -> Iterator[Json]:
    """Each once. A definition that nothing refers to is not compiled."""
    seen = set()
    found = [root]
    for each in found:
        if isinstance(each, dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            found.append(referred(root, each.get("$ref")))
            found += [*_named(each, "properties").values(), *_named(each, "patternProperties").values()]
            for key in each.keys() & NESTED:
                found += members(each, key) or [each[key]]
