"""Keeps a special token's spelling in a chat as text, though the template's own do not stay so: everywhere with
`--split-special-tokens`, and always in earlier calls whose strings stand raw in markup.

A mark goes into each spelling before the template runs. Added tokens are looked for before a text is normalised, so
the marked ones are missed; the normaliser then removes the marks, and the text is cut as any other.
"""

import itertools
import json
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

from latentserve.errors import RequestError
from latentserve.runtime.chat.markers import MARKERS

from .remote import RemoteTokenizer

Json = dict[str, Any]

MARK = secrets.token_hex(8)
SLICE = 1 << 19  # characters for one search, which holds the GIL. A mark between two breaks a spelling that spans them
MAX_MARKS = 1 << 19  # they lengthen a text severalfold, and each copy of it holds the GIL
OWN_ROLES = ("system", "assistant")  # these hold the markers of thinking and calls that the server writes


def _any_of(words: Collection[str]) -> str:
    """A pattern in the shape of a trie, whose cost does not grow with the number of words."""
    if "" in words:
        return ""
    groups = itertools.groupby(sorted(words), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class _Marker:
    """For one chat."""

    def __init__(self) -> None:
        self._marks = 0

    def __call__(self, value: Any, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            slices = (value[start : start + SLICE] for start in range(0, len(value), SLICE))
            return MARK.join(self._in_slice(each, spellings) for each in slices)
        if isinstance(value, dict):
            return {self(key, spellings): self(each, spellings) for key, each in value.items()}
        return [self(each, spellings) for each in value] if isinstance(value, list) else value

    def _in_slice(self, text: str, spellings: re.Pattern[str]) -> str:
        text, marks = spellings.subn(rf"\g<0>{MARK}", text)
        self._marks += marks
        if self._marks > MAX_MARKS:
            raise RequestError(f"may spell out {MAX_MARKS} special tokens", "too_large", field="messages")
        return text


class Literals:
    def __init__(self, tokenizer: Tokenizer | RemoteTokenizer) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, RemoteTokenizer) else _removing_marks(tokenizer)
        added = tokenizer.get_added_tokens_decoder().values()
        # DeepSeek's role tokens are not called special.
        words = {each.content for each in added if each.special or each.content[:1] in "<[" or each.content in MARKERS}
        words = {word for word in words if len(word) > 1}
        self._all = re.compile(f"(?={_any_of(words)})(?s:.)")
        self._no_markers = re.compile(f"(?={_any_of(words - MARKERS)})(?s:.)")

    def marked(self, messages: list[Json], variables: Json) -> tuple[list[Json], Json]:
        marked = _Marker()
        messages = [marked(each, self._no_markers if each.get("role") in OWN_ROLES else self._all) for each in messages]
        listed = variables.keys() & {"tools", "documents"}
        return messages, variables | {name: marked(variables[name], self._all) for name in listed}

    def with_marked_calls(self, messages: list[Json]) -> list[Json]:
        marked = _Marker()
        return [
            each | {"tool_calls": marked(each["tool_calls"], self._all)} if "tool_calls" in each else each
            for each in messages
        ]

    def encode(self, text: str) -> list[int]:
        if isinstance(self._tokenizer, RemoteTokenizer):  # it has no normaliser, so a mark is a boundary of tokens
            return [token for part in text.split(MARK) for token in self._tokenizer.encode(part, "messages", False)]
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _removing_marks(tokenizer: Tokenizer) -> Tokenizer:
    config = json.loads(tokenizer.to_str())
    for token in config["added_tokens"]:
        token["normalized"] = False
    removal = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
    config["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [config["normalizer"]])]}
    return Tokenizer.from_str(json.dumps(config))
