"""The kinds of value that flags take."""

import json
import math
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any

SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as in vLLM and SGLang


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def tokens(text: str) -> int:
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text.strip()):
        return int(Decimal(found[1]) * SUFFIXES[found[2]])
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number of tokens, like 32768, 32k (32,000) or 32K") from None


def tokens_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else tokens(text)


def amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def span(text: str) -> range:
    """`100-1024`, with both ends, or `512`."""
    ends = text.split("-", 1)
    if not all(end.isdecimal() for end in ends) or not 0 < int(ends[0]) <= int(ends[-1]):
        raise ArgumentTypeError(f"{text!r} is not a length like 512, or a range like 100-1024")
    return range(int(ends[0]), int(ends[-1]) + 1)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            both[key] = merged(first[key], second[key])
    return both
