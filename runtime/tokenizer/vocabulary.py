"""A model's tokens as bytes, and sets of them as masks."""

import contextlib
from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from latentserve.errors import RequestError
from latentserve.runtime.messages import mask_words

from .text import TextCodec

MAX_TOKEN_BYTES = 512  # llguidance cannot index very long tokens, so no grammar allows them
Mask = NDArray[np.uint8]  # a bit for each token, lowest first. None is changed once it is made


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Vocabulary:
    """The markers of thinking and tool calls are text here, as they are in an answer.

    Indexing a large one takes a second or two, so make this while the workers start.
    """

    bos_token_id = None  # this, `eos_token_id`, `special_token_ids`, `tokens` and the call are what llguidance reads

    def __init__(self, codec: TextCodec, size: int) -> None:
        self.codec = codec
        self.size = size
        self.mask_bytes = 4 * mask_words(size)
        self.everything = self.mask_of(range(size))
        self.eos_ids = sorted(token for token in codec.eos_ids if 0 <= token < size)
        self._special = {*(codec.special_ids if codec.has_tokenizer else ()), *self.eos_ids}
        self.special_token_ids = sorted(token for token in self._special if token < size)
        self.tokens = [text if len(text) <= MAX_TOKEN_BYTES else b"" for text in map(codec.token_bytes, range(size))]
        self._ids = {text: token for token, text in enumerate(self.tokens) if token not in self._special}
        self._longest = max(map(len, self._ids), default=0)
        self.spell = lru_cache(256)(self)
        self.completing = lru_cache(32)(self._completing)
        self.index = None
        if codec.has_tokenizer and self.eos_ids:
            self.eos_token_id = self.eos_ids[0]
            self.index = LLTokenizer(TokenizerWrapper(self), eos_token=self.eos_ids)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that is forced: the usual ones, unless they add a space or are special."""
        with contextlib.suppress(UnicodeError, RequestError, IndexError):
            ids = self.codec.encode(text.decode(), add_special_tokens=False)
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

    def text_of(self, token: int) -> bytes:
        return b"" if token in self._special else self.codec.token_bytes(token)

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(8 * self.mask_bytes, bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little")

    @cached_property
    def white_space(self) -> Mask:
        return self.mask_of(token for token, text in enumerate(self.tokens) if text.isspace())

    def _completing(self, marker: bytes, then: bytes | None) -> list[Mask]:
        """For each count of the marker's bytes that the text ends with, the tokens that would complete it.

        Those that have only bytes of `then` after the marker are left out.
        """
        candidates = [(token, text) for token, text in enumerate(self.tokens) if marker[-1:] in text]
        masks = []
        for written in range(len(marker)):
            ends = ((token, (marker[:written] + text).partition(marker)) for token, text in candidates)
            masks.append(self.mask_of(token for token, end in ends if end[1] and (then is None or end[2].strip(then))))
        return masks
