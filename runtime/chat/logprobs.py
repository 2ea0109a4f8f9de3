"""Logprobs in the two shapes that OpenAI has for them, and a prompt's in vLLM's."""

import codecs
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from itertools import starmap
from typing import Protocol

import msgspec

from latentserve.protocol import Delta, TopLogprobs
from latentserve.runtime.tokenizer.detokenizer import Detokenizer

from .bodies import Json

LOWEST = -9999.0  # JSON has no infinity
Scored = tuple[int, float, TopLogprobs]  # a token, its logprob, and the best at its position


class Vocabulary(Hashable, Protocol):
    """What it takes of a `TextCodec` to write a response."""

    @property
    def token_bytes(self) -> Callable[[int], bytes]: ...

    @property
    def new_detokenizer(self) -> Callable[[bool], Detokenizer]: ...


@cache
def token_text(vocabulary: Vocabulary, token: int) -> str:
    """Part of a character is spelled out, so that different tokens keep different texts."""
    content = vocabulary.token_bytes(token)
    try:
        return content.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


def encoded(part: Json) -> msgspec.Raw:
    """A long response is encoded in parts, since one call holds the GIL and the dicts are larger than their JSON."""
    return msgspec.Raw(msgspec.json.encode(part))


def _scored(ids: list[int], logprobs: list[float] | None, tops: list[TopLogprobs] | None) -> Iterable[Scored]:
    return zip(ids, logprobs or (), tops or [{}] * len(ids), strict=True)


def chat_logprobs(vocabulary: Vocabulary, delta: Delta) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text = token_text(vocabulary, token)
        content = list(vocabulary.token_bytes(token))
        return {"token": text, "logprob": max(logprob, LOWEST), "bytes": content}

    content = [
        encoded(entry(token, logprob) | {"top_logprobs": list(starmap(entry, top.items()))})
        for token, logprob, top in _scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(vocabulary: Vocabulary, prompt: list[int], delta: Delta) -> list[msgspec.Raw | None]:
    """In vLLM's shape. The prompt's own token has a rank only where it is among the best."""
    entries: list[msgspec.Raw | None] = [None]
    for token, logprob, top in _scored(prompt[1:], delta.prompt_logprobs, delta.prompt_top_logprobs):
        ranks = {each: rank for rank, each in enumerate(top, 1)}
        entry = {
            str(each): {
                "logprob": max(value, LOWEST),
                "rank": ranks.get(each),
                "decoded_token": token_text(vocabulary, each),
            }
            for each, value in ({token: logprob} | top).items()
        }
        entries.append(encoded(entry))
    return entries


def _offsets_in(text: str, pieces: Iterable[bytes]) -> Iterator[int]:
    """Where each of a text's tokens starts. One that the tokenizer added, such as the BOS, takes no room."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    at = 0
    for piece in map(utf8.decode, pieces):
        yield at
        at += next((len(form) for form in (piece, piece.removeprefix(" ")) if text.startswith(form, at)), 0)


class CompletionLogprobs:
    """For one sample's deltas, in order."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._detokenizer = vocabulary.new_detokenizer(True)  # it skips special tokens
        self._offset = 0

    def of(self, delta: Delta, echoed: tuple[str, list[int]] | None) -> Json:
        """`echoed` is a prompt's text and tokens, to come first."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed:
            text, ids = echoed
            self._offset = len(text)
            columns = {
                "tokens": [token_text(self._vocabulary, ids[0])],
                "token_logprobs": [None],  # nothing predicts the first token
                "top_logprobs": [None],
                "text_offset": list(_offsets_in(text, map(self._vocabulary.token_bytes, ids))),
            }
            self._add(columns, _scored(ids[1:], delta.prompt_logprobs, delta.prompt_top_logprobs))
        self._add(columns, _scored(delta.token_ids, delta.logprobs, delta.top_logprobs))
        for token in delta.token_ids:
            columns["text_offset"].append(self._offset)
            self._offset += len(self._detokenizer.push(token))
        return columns

    def _add(self, columns: Json, scored: Iterable[Scored]) -> None:
        for token, logprob, top in scored:
            best: dict[str, float] = {}
            for each, value in (top | {token: logprob}).items():  # the token itself is always there
                best.setdefault(token_text(self._vocabulary, each), max(value, LOWEST))
            columns["tokens"].append(token_text(self._vocabulary, token))
            columns["token_logprobs"].append(max(logprob, LOWEST))
            columns["top_logprobs"].append(encoded(best))
