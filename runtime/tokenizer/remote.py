"""A tokenizer that is Python code in the checkpoint. Only `--trust-remote-code` leads here.

Such classes were written for many releases of transformers, and their `encode`, `decode` and padding
break first. So this calls only the small methods underneath, which every one of them has.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from latentserve.errors import RequestError
from latentserve.runtime.chat.markers import MARKERS

from .detokenizer import ByteDetokenizer, Detokenizer, WindowDetokenizer, spelled_bytes
from .template import run_timed

PROBE = "é 語"  # byte-level tokens of it join to its UTF-8; no other kind does


@contextlib.contextmanager
def _refusing(field: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # a panic in tiktoken is no Exception
        raise RequestError(f"the tokenizer failed: {error!r:.200}", field=field) from None


class RemoteTokenizer:
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._added = theirs.added_tokens_decoder
        self.special_ids = {*theirs.all_special_ids, *(token for token, each in self._added.items() if each.special)}
        self.special_ids -= {token for token, added in self._added.items() if added.content in MARKERS}
        self.byte_level = b"".join(map(spelled_bytes, theirs.tokenize(PROBE))).strip() == PROBE.encode()
        self.id_to_token = functools.cache(self._spelling)
        self.chat_template = theirs.chat_template or getattr(theirs, "default_chat_template", None)
        # ChatGLM3 reads role tokens in a text as plain text, so its chats cannot come from a template.
        self.builds_chats = hasattr(theirs, "build_chat_input") and hasattr(theirs, "get_command")

    def declared_tools(self, tools: Any) -> dict[str, str]:
        """Kimi-K2.5's tokenizer gives its template the tools in TypeScript. Where that fails, the template has JSON."""
        declare = getattr(sys.modules.get(type(self._theirs).__module__), "encode_tools_to_typescript_style", None)
        try:
            return {"tools_ts_str": run_timed(declare, tools)} if declare and tools else {}
        except TimeoutError:
            raise
        except Exception:
            return {}

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return self._added

    def special_id(self, name: str) -> int | None:
        return getattr(self._theirs, f"{name}_id")

    def encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        with _refusing(field):
            ids = self._theirs.convert_tokens_to_ids(self._theirs.tokenize(text))
            return self._theirs.build_inputs_with_special_tokens(ids) if add_special_tokens else ids

    def build_chat(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> list[int]:
        with _refusing("messages"):
            ids = list(self._theirs.get_prefix_tokens())
            for message in messages:
                ids += self._theirs.build_single_message(message["role"], "", message["content"])
            return [*ids, self._theirs.get_command("<|assistant|>")] if add_generation_prompt else ids

    def new_detokenizer(self, skips_special: bool = True) -> Detokenizer:
        skipped = self.special_ids if skips_special else set()
        if self.byte_level:
            return ByteDetokenizer(lambda token: b"" if token in skipped else self._token_bytes(token))
        return WindowDetokenizer(self.id_to_token, self.decode, skipped)

    def decode(self, ids: list[int]) -> str:
        return self._theirs.convert_tokens_to_string([self.id_to_token(token) for token in ids])

    def _spelling(self, token: int) -> Any:
        """A string or bytes; None for the ids that only pad the model's tables."""
        with contextlib.suppress(LookupError, ValueError):
            return self._theirs.convert_ids_to_tokens(token) or None
        return None

    def _token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].content.encode()
        return spelled_bytes(self.id_to_token(token) or b"")


def load_remote(folder: Path, reference: str) -> Tokenizer | RemoteTokenizer:
    """`reference` is "module.Class". Unlike `AutoTokenizer`, this leaves the model's own config code alone."""
    # Moonlight and the first Kimi-K2 import this from where transformers 4 had it.
    moved = importlib.import_module("transformers.convert_slow_tokenizer").bytes_to_unicode
    vars(importlib.import_module("transformers.models.gpt2.tokenization_gpt2")).setdefault("bytes_to_unicode", moved)
    find_class = importlib.import_module("transformers.dynamic_module_utils").get_class_from_dynamic_module
    theirs = find_class(reference, folder).from_pretrained(folder, trust_remote_code=True)
    return theirs.backend_tokenizer if theirs.is_fast else RemoteTokenizer(theirs)
