"""From a request's schema, regex or grammar to an llguidance matcher over the model's vocabulary."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.runtime.messages import mask_words

from .text import TextCodec
from .trial import Trial, complaint

FIELDS = ("json_schema", "regex", "grammar")
MAX_SOURCE_BYTES = 256 << 10
MAX_TOKEN_BYTES = 512  # llguidance cannot index very long tokens, so no grammar allows them
CACHED_GRAMMARS = 64
# JSON on one line. Where white space is free, a model that is kept from what it wants to say writes it without end.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar(NamedTuple):
    field: str  # of SamplingParams
    start: LLMatcher  # never advanced: each sample takes a copy
    first_mask: bytes


def has_grammar(params: SamplingParams) -> bool:
    return params.json_schema is not None or params.regex is not None or params.grammar is not None


class _Vocabulary:
    """As llguidance wants it. The markers of thinking and tool calls are text here, as they are in an answer."""

    bos_token_id = None

    def __init__(self, codec: TextCodec, size: int, eos_ids: list[int]) -> None:
        self._codec = codec
        self.eos_token_id = eos_ids[0]
        self._special = special = {token for token in (*codec.special_ids, *eos_ids) if token < size}
        self.tokens = [text if len(text) <= MAX_TOKEN_BYTES else b"" for text in map(codec.token_bytes, range(size))]
        self.special_token_ids = sorted(special)
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that a grammar forces: the usual ones, unless they add a space or are special."""
        with contextlib.suppress(UnicodeError, RequestError, IndexError):
            ids = self._codec.encode(text.decode(), add_special_tokens=False)
            if self._special.isdisjoint(ids) and b"".join(self.tokens[token] for token in ids) == text:
                return ids
        ids = []
        at = 0
        while at < len(text):
            pieces = (text[at:end] for end in range(min(at + self._longest, len(text)), at, -1))
            if (piece := next((piece for piece in pieces if piece in self._ids), None)) is None:
                break
            ids.append(self._ids[piece])
            at += len(piece)
        return ids


class Grammars:
    """Indexing a large vocabulary takes a second or two, so make this while the workers start."""

    def __init__(self, codec: TextCodec, vocab_size: int) -> None:
        self._vocabulary = None
        if codec.has_tokenizer and (eos_ids := sorted(token for token in codec.eos_ids if 0 <= token < vocab_size)):
            self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(codec, vocab_size, eos_ids)), eos_token=eos_ids)
        self._thread = ThreadPoolExecutor(1)
        self._trial = Trial()
        self._known: dict[tuple[str, bytes], Grammar | str] = {}  # or why it is refused; only `_thread` writes

    async def of(self, params: SamplingParams) -> Grammar:
        """New grammars are compiled one at a time, beside the loop."""
        field, *others = (name for name in FIELDS if getattr(params, name) is not None)
        if others:
            raise RequestError(f"cannot be given together with {others[0]}", field=field)
        if params.ignore_eos:
            raise RequestError("structured output ends with the EOS token, so it cannot be ignored", field="ignore_eos")
        given = getattr(params, field)
        try:
            source = given.encode() if isinstance(given, str) else msgspec.json.encode(given)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"is not JSON: {error}", field=field) from None
        if len(source) > MAX_SOURCE_BYTES:
            raise RequestError(f"is larger than {MAX_SOURCE_BYTES >> 10} KiB", "too_large", field=field)
        found = self._known.get((field, source))
        found = found or await asyncio.get_running_loop().run_in_executor(self._thread, self._learn, field, source)
        if isinstance(found, str):
            raise RequestError(found, field=field)
        return found

    def _learn(self, field: str, source: bytes) -> Grammar | str:
        if (field, source) not in self._known:
            if len(self._known) == CACHED_GRAMMARS:
                del self._known[next(iter(self._known))]
            self._known[field, source] = self._compile(field, source.decode())
        return self._known[field, source]

    def _compile(self, field: str, source: str) -> Grammar | str:
        if self._vocabulary is None:
            return "needs a model with a tokenizer and an EOS token"
        if field == "regex" and (len(source) - len(source.rstrip("\\"))) % 2:  # llguidance would drop it
            return "ends in a lone backslash"
        try:
            if field == "json_schema":
                definition = LLMatcher.grammar_from_json_schema(source, defaults=JSON_STYLE)
            else:
                definition = (LLMatcher.grammar_from_regex if field == "regex" else LLMatcher.grammar_from_lark)(source)
        except ValueError as error:
            return f"cannot be read: {error!s:.500}"
        if objection := self._trial.objection(definition):
            return objection
        matcher = LLMatcher(self._vocabulary, definition, log_level=0, limits=LLParserLimits(verbose_errors=False))
        mask = matcher.compute_bitmask()[: 4 * mask_words(self._vocabulary.vocab_size)]  # it can have a spare word
        return complaint(matcher) if matcher.is_error() else Grammar(field, matcher, mask)
