"""A checkpoint's tokenizer, and what its config files say of it."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from tokenizers import Tokenizer

from latentserve.errors import EngineError
from latentserve.models.loading.files import read_json, read_text

from .remote import RemoteTokenizer, load_remote

T = TypeVar("T")
Classes = list[str | None]  # the Python class and the fast one

# By (model_type, padded_vocab_size). ChatGLM3 ends a turn with <|user|> or <|observation|>, and no file says so.
UNSTATED_EOS = {("chatglm", 65024): [64795, 64797]}


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class SpecialTokens(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None


class TokenizerConfig(SpecialTokens):
    add_bos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    auto_map: dict[str, Classes | str] | Classes | None = None

    @property
    def remote_class(self) -> str | None:
        classes = self.auto_map.get("AutoTokenizer") if isinstance(self.auto_map, dict) else self.auto_map
        return classes if isinstance(classes, str) else next(filter(None, reversed(classes or [])), None)


class StopTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    model_type: str = ""
    padded_vocab_size: int = 0
    text_config: "StopTokens | None" = None  # of a model that wraps its decoder

    @property
    def ids(self) -> list[int | None]:
        stated = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        nested = self.text_config.ids if self.text_config else []
        return [*stated, *nested, *UNSTATED_EOS.get((self.model_type, self.padded_vocab_size), [])]


def read_checked(path: Path, fields: type[T], overrides: dict[str, Any] | None = None) -> tuple[dict[str, Any], T]:
    """An optional file's content, and its checked `fields`."""
    content = read_json(path) | (overrides or {})
    try:
        return content, msgspec.convert(content, fields)
    except msgspec.ValidationError as error:
        raise EngineError(f"{path}: {error}") from None


def load_tokenizer(
    folder: Path, remote_class: str | None, trusted: bool, notify: Callable[[str], None]
) -> Tokenizer | RemoteTokenizer | None:
    path = folder / "tokenizer.json"
    try:
        if path.exists():
            return Tokenizer.from_str(read_text(path))
        if remote_class and trusted:
            return load_remote(folder, remote_class)
        if remote_class:
            notify("the tokenizer is remote code, which runs only with --trust-remote-code: serving token ids only")
        elif (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists():
            # transformers brings torch along, so it is only asked for what it alone can convert.
            auto = importlib.import_module("transformers").AutoTokenizer
            return auto.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        else:
            notify("the checkpoint has no tokenizer: serving token ids only")
    except Exception as error:
        raise EngineError(f"the tokenizer in {folder} cannot be read: {error}") from None
    return None
