"""Token by token to text. The pieces join to a one-shot decode without special tokens (but for the
markers of thinking and tool calls), at a bounded cost for each token.
"""

import codecs
import functools
import json
import re
from collections.abc import Callable

from tokenizers import Tokenizer

from latentserve.runtime.chat.markers import MARKERS

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Detokenizer:
    """Gives no text: for models without a tokenizer."""

    def push(self, token: int) -> str:
        """The text that no later token can change."""
        return ""

    def pending(self) -> str:
        """Whole characters that are held back only because a later byte could spoil them."""
        return ""

    def flush(self) -> str:
        return ""


class ByteDetokenizer(Detokenizer):
    """For byte-level vocabularies, where each token is a string of bytes."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class WindowDetokenizer(Detokenizer):
    """For other vocabularies: decodes new tokens behind the last decoded one, which fixes their spacing."""

    LONGEST_CHARACTER = 4  # in tokens

    def __init__(
        self, spelling: Callable[[int], str | None], decode: Callable[[list[int]], str], special: set[int]
    ) -> None:
        self._spelling = spelling
        self._decode = decode
        self._special = special
        self._context: list[int] = []
        self._context_length = 0  # in characters
        self._held: list[int] = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._run: str | None = ""  # the held byte tokens as text; None once one of them is invalid

    def push(self, token: int) -> str:
        spelling = self._spelling(token)
        if spelling is None or token in self._special:
            return ""
        self._held.append(token)
        # A run of byte tokens decodes as a whole: one bad byte spoils all of it.
        if byte := BYTE_TOKEN.fullmatch(spelling):
            try:
                if self._run is not None:
                    self._run += self._utf8.decode(bytes.fromhex(byte[1]))
            except UnicodeDecodeError:
                self._run = None
            return ""
        self._utf8.reset()
        self._run = ""
        text = self.flush()
        if text.endswith("\ufffd") and len(self._held) < self.LONGEST_CHARACTER:
            return ""
        self._context, self._held = self._held, []
        self._context_length = len(self._decode(self._context))
        return text

    def pending(self) -> str:
        unfinished, _ = self._utf8.getstate()
        return "" if unfinished or self._run is None else self._run

    def flush(self) -> str:
        return self._decode(self._context + self._held)[self._context_length :]


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


def spelled_bytes(spelling: str | bytes) -> bytes:
    """What a token of a byte-level vocabulary stands for."""
    if isinstance(spelling, bytes):
        return spelling
    alphabet = _byte_alphabet()
    if all(character in alphabet for character in spelling):
        return bytes(alphabet[character] for character in spelling)
    return spelling.encode()  # an added token, written as plain text


def piece_bytes(spelling: str) -> bytes:
    """What a token of a SentencePiece vocabulary stands for."""
    byte = BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()


def is_byte_level(tokenizer: Tokenizer) -> bool:
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    return [step.get("type") for step in decoder.get("decoders", [decoder])] == ["ByteLevel"]


def special_ids(tokenizer: Tokenizer) -> set[int]:
    """The tokens that leave no text."""
    added = tokenizer.get_added_tokens_decoder()
    return {token for token, entry in added.items() if entry.special and entry.content not in MARKERS}


def detokenizer_factory(tokenizer: Tokenizer | None) -> Callable[[bool], Detokenizer]:
    """Its argument is whether special tokens are skipped."""
    if tokenizer is None:
        return lambda *_: Detokenizer()
    special = special_ids(tokenizer)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
    byte_level = is_byte_level(tokenizer)

    @functools.cache
    def any_bytes(token: int) -> bytes:
        spelling = tokenizer.id_to_token(token) or ""
        return spelling.encode() if token in special else spelled_bytes(spelling)

    @functools.cache
    def plain_bytes(token: int) -> bytes:
        return b"" if token in special else any_bytes(token)

    def new(skips_special: bool = True) -> Detokenizer:
        if byte_level:
            return ByteDetokenizer(plain_bytes if skips_special else any_bytes)
        return WindowDetokenizer(tokenizer.id_to_token, decode, special if skips_special else set())

    return new
