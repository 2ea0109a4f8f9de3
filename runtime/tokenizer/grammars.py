"""From a request's schema, regex or grammar to an llguidance matcher over the model's vocabulary."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from llguidance import LLMatcher

from latentserve.errors import RequestError
from latentserve.params import SamplingParams

from .heap import own_bytes
from .schema_size import check_schema_size
from .schemas import narrowed
from .trial import TOO_DEEP, CompileTrial, complaint, new_matcher
from .turns import Turns
from .vocabulary import Mask, Vocabulary

FIELDS = ("json_schema", "regex", "grammar")
MAX_SOURCE_BYTES = 256 << 10
CACHED_GRAMMARS = 64
CACHED_BYTES = 256 << 20
WORN_BYTES = 64 << 20  # of growth. A lexer is full at about 100 MiB, and then fails every sample that has it
# A grammar is first given the shorter time. One that needs more starts again in a line of its own.
CPU_SECONDS = (0.05, 3)
# JSON on one line. Where white space is free, a model that is kept from what it wants to say writes it without end.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise, where only one text can follow, the mask holds only one way to cut it, which may not be the model's.
NO_FORCING = '\n%llguidance {"no_forcing": true}'


class Source(NamedTuple):
    field: str  # of SamplingParams
    text: str


@dataclass(eq=False, kw_only=True)
class Grammar:
    field: str
    start: LLMatcher  # never advanced: each sample takes a copy
    first_mask: Mask
    compiled_size: int  # in bytes
    copy_size: int
    # What `MaskMaker` has learnt of its masks.
    grown: int = 0  # an estimate of the bytes that they have added to its lexer, which all copies share
    least_grown: int = 0  # the same without sudden leaps, which may be another thread's: about half, if none is
    resident: int = 0  # a third estimate: the pages that the process took meanwhile, likewise without leaps
    unweighed_seconds: float = 0
    has_failed: bool = False
    quick_batches: int = 0  # in a row
    was_slow: bool = False
    is_costly: bool = False

    @property
    def size(self) -> int:
        return self.compiled_size + self.growth

    @property
    def growth(self) -> int:
        return max(self.grown, self.resident)


def check_size(size: int, field: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise RequestError(f"is larger than {MAX_SOURCE_BYTES >> 10} KiB", "too_large", field=field)


def has_grammar(params: SamplingParams) -> bool:
    return params.json_schema is not None or params.regex is not None or params.grammar is not None


def grammar_source(params: SamplingParams) -> Source | None:
    if not has_grammar(params):
        return None
    field, *others = (name for name in FIELDS if getattr(params, name) is not None)
    if others:
        raise RequestError(f"cannot be given together with {others[0]}", field=field)
    if params.ignore_eos:
        raise RequestError("structured output ends with the EOS token, so it cannot be ignored", field="ignore_eos")
    given = getattr(params, field)
    try:
        return Source(field, given if isinstance(given, str) else msgspec.json.encode(given).decode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"is not JSON: {error}", field=field) from None


def _definition(source: Source) -> str:
    """In llguidance's Lark. Raises `ValueError` or `RequestError`."""
    if source.field == "grammar":  # which may also be llguidance's list of grammars, in JSON
        return source.text if source.text.lstrip().startswith("{") else source.text + NO_FORCING
    if source.field == "regex":
        return json.loads(LLMatcher.grammar_from_regex(source.text))["grammars"][0]["lark_grammar"] + NO_FORCING
    given = msgspec.json.decode(source.text)
    check_schema_size(given, source.field)
    schema = json.dumps(narrowed(given))
    styled = json.loads(LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE))["grammars"][0]["json_schema"]
    return f"start: %json {json.dumps(styled)}{NO_FORCING}"


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lines = [(Turns(1), CompileTrial(seconds)) for seconds in CPU_SECONDS]
        self._known: dict[Source, Grammar | str] = {}  # or why it is refused; the last used is last

    async def of(self, source: Source, caller: bytes = b"") -> Grammar:
        """New grammars are compiled beside the loop."""
        check_size(len(source.text[: MAX_SOURCE_BYTES + 1].encode()), source.field)
        found = self._known.pop(source, None)
        if isinstance(found, Grammar) and (found.has_failed or found.growth > WORN_BYTES):
            found = None
        for turns, trial in self._lines:
            found = found or await turns.run(caller, partial(self._compile, source, trial))
        found = self._known[source] = found or f"takes more than {CPU_SECONDS[-1]} s to compile"
        while len(self._known) > CACHED_GRAMMARS or self._cached_bytes > CACHED_BYTES:
            del self._known[next(iter(self._known))]
        if isinstance(found, str):
            raise RequestError(found, field=source.field)
        return found

    @property
    def _cached_bytes(self) -> int:
        return sum(each.size for each in self._known.values() if isinstance(each, Grammar))

    def _compile(self, source: Source, trial: CompileTrial) -> Grammar | str | None:
        """None: it needs more time."""
        if found := self._known.get(source):  # for a request that was ahead in the line
            return found
        if self._vocabulary.index is None:
            return "needs a model with a tokenizer and an EOS token"
        if source.field == "regex" and (len(source.text) - len(source.text.rstrip("\\"))) % 2:
            return "ends in a lone backslash"  # llguidance would drop it
        try:
            definition = _definition(source)
            if isinstance(verdict := trial.verdict(definition), str):
                return verdict
        except ValueError as error:
            return f"cannot be read: {error!s:.500}"
        except RecursionError:
            return TOO_DEEP
        except TimeoutError:
            return None
        matcher = new_matcher(self._vocabulary.index, definition)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: self._vocabulary.mask_bytes]  # less a spare word
        if matcher.is_error():
            return complaint(matcher)
        own = own_bytes(matcher)
        return Grammar(field=source.field, start=matcher, first_mask=mask, compiled_size=verdict, copy_size=own)
