"""Limits on free-form JSON. Reading or writing it is one call that holds the GIL, so Python measures it first."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from latentserve.errors import RequestError

MAX_DIGITS = 640  # for `sys.set_int_max_str_digits`: an integer's cost is quadratic
MAX_FLOATS = 1 << 17  # writing one takes up to 2 µs
MAX_ARGUMENT_VALUES = 1 << 17
VALUE_CHARACTERS = 32  # hold a float and its punctuation
_JSON_TYPES = {dict, list, str, int, float, bool, type(None)}


def levels(value: Any) -> Iterator[list[Any]]:
    """All the keys and values at each depth."""
    level = [value]
    while level:
        yield level
        members = (
            (*each, *each.values()) if type(each) is dict else each for each in level if type(each) in (dict, list)
        )
        level = list(itertools.chain.from_iterable(members))


def characters_in(value: Any) -> int:
    """About the most that it takes as text, without escapes."""
    return sum(
        VALUE_CHARACTERS + (len(each) if type(each) is str else each.bit_length() // 3 if type(each) is int else 0)
        for level in levels(value)
        for each in level
    )


def check_json(field: str, value: Any, key_types: tuple[type, ...] = (str,)) -> None:
    """MessagePack holds more than JSON does: bytes, times, NaN, and keys of any type."""
    for each in itertools.chain.from_iterable(levels(value)):
        if type(each) not in _JSON_TYPES or (type(each) is float and not math.isfinite(each)):
            what = each if type(each) is float else f"a value of type {type(each).__name__}"
            raise RequestError(f"is not JSON: it holds {what}", field=field)
        if type(each) is dict and not all(type(key) in key_types for key in each):
            raise RequestError("is not JSON: it holds a key that is no string", field=field)


def check_floats(field: str, value: Any) -> None:
    if sum(type(each) is float for level in levels(value) for each in level) > MAX_FLOATS:
        raise RequestError(f"may hold {MAX_FLOATS} floats", "too_large", field=field)


def check_arguments(texts: Iterable[str]) -> None:
    """Of calls that will be decoded. Their values hide in strings from the limits on a body or a frame."""
    if sum(text.count(sign) for text in texts for sign in ",[{") > MAX_ARGUMENT_VALUES:
        reason = f"the arguments of its calls may hold {MAX_ARGUMENT_VALUES} commas and opening brackets"
        raise RequestError(reason, "too_large", field="messages")
