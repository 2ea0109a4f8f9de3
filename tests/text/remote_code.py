"""The tokenizer code of the test checkpoints: small classes with the habits of the published ones."""

import os
import re
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode  # gone from there in transformers 5

if "REMOTE_CODE_MARK" in os.environ:
    Path(os.environ["REMOTE_CODE_MARK"]).touch()


def encode_tools_to_typescript_style(tools):
    """As Kimi-K2.5's, it fails on some schemas."""
    return "".join(f"type {each['function']['name']} = {each['function']['parameters']['type']};" for each in tools)


class Base(PreTrainedTokenizer):
    """Takes the longest piece at each place. The file has one piece of bytes a line, in hex."""

    vocab_files_names = {"vocab_file": "pieces.tiktoken"}  # noqa: RUF012
    decoded = 0  # tokens so far

    def __init__(self, vocab_file, **options):
        self.pieces = [bytes.fromhex(line) for line in Path(vocab_file).read_text().split()]
        self.spellings = [self.spell(piece) for piece in self.pieces]
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {spelling: token for token, spelling in enumerate(self.spellings)} | self.added_tokens_encoder

    def _tokenize(self, text):
        if "\0" in text:
            raise BaseException("a panic")
        longest_first = b"|".join(map(re.escape, sorted(self.pieces, key=len, reverse=True)))
        return [self.spell(piece) for piece in re.findall(longest_first, text.encode())]

    def _convert_token_to_id(self, token):
        return self.spellings.index(token)

    def _convert_id_to_token(self, index):
        return self.spellings[index]

    def _pad(self, encoded_inputs, max_length, padding_strategy, pad_to_multiple_of, return_attention_mask):
        """An old signature, with which transformers' `encode` fails."""


class Spelled(Base):
    """As Kimi's and DBRX's: bytes spelled as in GPT-2."""

    default_chat_template = "{{ bos_token }}{{ messages[0].content }}<turn>"

    def spell(self, piece):
        return "".join(bytes_to_unicode()[byte] for byte in piece)


class Fast(PreTrainedTokenizerFast):
    """Builds a tokenizer of the `tokenizers` library."""

    def __init__(self, **options):
        super().__init__(tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])), **options)


class Raw(Base):
    """As GLM-4's: tokens are bytes objects, and each text gets a prefix."""

    def spell(self, piece):
        return piece

    def build_inputs_with_special_tokens(self, ids):
        return [self.bos_token_id, *ids]


class Pieces(Base):
    """As ChatGLM3's: SentencePiece with bytes for the unknown, and chats that are put together from ids."""

    def spell(self, piece):
        return piece.decode().replace(" ", "▁") if len(piece) > 1 or piece in b" ab" else f"<0x{piece[0]:02X}>"

    def _tokenize(self, text):
        return super()._tokenize(f" {text}")

    def convert_tokens_to_string(self, tokens):
        type(self).decoded += len(tokens)
        pieces = (bytes.fromhex(token[3:5]) if token[:3] == "<0x" else token.encode() for token in tokens)
        return b"".join(pieces).decode(errors="replace").replace("▁", " ").removeprefix(" ")

    def get_command(self, token):
        return {"<|user|>": 500, "<|assistant|>": 501}[token]

    def get_prefix_tokens(self):
        return [502, 503]

    def build_single_message(self, role, metadata, message):
        return [self.get_command(f"<|{role}|>"), *self.convert_tokens_to_ids(self._tokenize(metadata + message))]

    def build_chat_input(self):
        """Fails in today's transformers, as it pads."""
        raise TypeError
