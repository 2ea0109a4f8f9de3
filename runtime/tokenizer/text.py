"""A model's tokenizer, chat template and stop tokens."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from latentserve.errors import ContextLengthError, EngineError, RequestError
from latentserve.models.loading.files import read_text
from latentserve.runtime.settings import Settings

from .detokenizer import Detokenizer, detokenizer_factory, is_byte_level, piece_bytes, special_ids, spelled_bytes
from .encoder import ChatEncoder, load_encoder
from .literal import MARK, Literals
from .loading import SpecialTokens, StopTokens, TokenizerConfig, load_tokenizer, read_checked
from .remote import RemoteTokenizer
from .template import ChatTemplate

# Encoding takes about 450 bytes a token. So a long text is first counted in slices, and refused past MOST_TOKENS.
LONG_TEXT = 1 << 19  # characters
SLICE = 1 << 16
MOST_TOKENS = 1 << 19  # or twice the context, if that is more
TEMPLATE_FILE = "chat_template.jinja"


@contextlib.contextmanager
def _running_template() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError(f"the chat template failed: {error}", field="messages") from None


class TextCodec:
    def __init__(
        self,
        folder: Path,
        notify: Callable[[str], None],
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        *,
        model_folder: Path | None = None,
        overrides: dict[str, Any] | None = None,
    ) -> None:
        """`model_folder` has the model's configs, if they are not beside the tokenizer. `overrides` win over both."""
        self._folder = folder
        self._given_template = None if chat_template is None else ChatTemplate.from_flag(chat_template)
        if self._given_template and (line := self._given_template.spaced_line):
            notify(f"--chat-template: line {line} ends in spaces, which become part of the prompt")
        config, self._config = read_checked(folder / "tokenizer_config.json", TokenizerConfig)
        older, _ = read_checked(folder / "special_tokens_map.json", SpecialTokens)
        self._tokenizer = load_tokenizer(folder, self._config.remote_class, trust_remote_code, notify)
        if self._given_template and not self._tokenizer:
            raise EngineError("--chat-template needs a model with a tokenizer")
        self._specials = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in (*older.items(), *config.items())
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._remote = self._tokenizer if isinstance(self._tokenizer, RemoteTokenizer) else None
        self.new_detokenizer: Callable[[bool], Detokenizer] = (
            self._tokenizer.new_detokenizer
            if isinstance(self._tokenizer, RemoteTokenizer)
            else detokenizer_factory(self._tokenizer)
        )
        self._literals: Literals | None = None
        self._splits_all = False
        self._splits_calls = False
        self.context = 0
        self.token_bytes = cache(self._token_bytes)
        if isinstance(self._tokenizer, Tokenizer):
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
        for name in ("bos_token", "eos_token"):
            if self._tokenizer and self._specials.get(name) and self._special_id(name) is None:
                notify(f"the {name} {self._specials[name]!r} is not in the tokenizer's vocabulary")

        # Models spread their stop tokens over three files.
        files = [(model_folder or folder) / name for name in ("config.json", "generation_config.json")]
        configs = [read_checked(path, StopTokens, overrides)[1] for path in files]
        ids = [token for each in configs for token in each.ids]
        self.eos_ids = {token for token in [*ids, self._special_id("eos_token")] if token is not None}

        self._encoder: ChatEncoder | str | None = None  # or why it cannot be used
        has_template = self._given_template or self._config.chat_template or (folder / TEMPLATE_FILE).exists()
        if self._tokenizer and not has_template:
            self._encoder = load_encoder(folder, configs[0].model_type, trust_remote_code)
            if isinstance(self._encoder, str):
                notify(f"chats are refused: {self._encoder}")

    @classmethod
    def of(cls, settings: Settings, notify: Callable[[str], None]) -> "TextCodec":
        codec = cls(
            Path(settings.tokenizer_folder or settings.folder),
            notify,
            settings.trust_remote_code,
            settings.chat_template,
            model_folder=Path(settings.folder),
            overrides=settings.hf_overrides,
        )
        codec.context = settings.max_model_len
        if settings.split_special_tokens:
            codec.split_special_tokens()
        return codec

    def split_special_tokens(self) -> None:
        """From now on, their spellings in a chat's messages and tools stay text."""
        if self._tokenizer:
            self._literals = self._literals or Literals(self._tokenizer)
            self._splits_all = True

    def split_tokens_in_calls(self) -> None:
        """From now on, the spellings of added tokens in earlier calls stay text, also those of markers."""
        if self._tokenizer:
            self._literals = self._literals or Literals(self._tokenizer)
            self._splits_calls = True

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @cached_property
    def special_ids(self) -> set[int]:
        """The tokens that leave no text in an answer."""
        tokenizer = self._require_tokenizer("tokens")
        return tokenizer.special_ids if isinstance(tokenizer, RemoteTokenizer) else special_ids(tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = self._encode(text, "prompt", add_special_tokens)
        bos = self._special_id("bos_token") if self._config.add_bos_token and add_special_tokens else None
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def encode_chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None, edit: Callable[[str], str] = str
    ) -> list[int]:
        """`variables` are for the template: `tools`, `add_generation_prompt` and its own. `edit` gets its text."""
        if self._chat_builder:
            return self._chat_builder.build_chat(messages, (variables or {}).get("add_generation_prompt", True))
        literals = self._literals
        if literals and self._splits_calls:
            messages = literals.with_marked_calls(messages)
        if literals and self._splits_all:
            messages, variables = literals.marked(messages, variables or {})
        text = edit(self.render_chat(messages, variables))
        if literals and MARK in text:
            self._check_length(text.replace(MARK, ""), "messages")
            return literals.encode(text)
        return self._encode(text, "messages", add_special_tokens=False)  # templates write their own

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> str:
        self._require_tokenizer("messages")
        with _running_template():
            variables = self._specials | (variables or {}) | {"messages": messages}
            declared = self._remote.declared_tools(variables.get("tools")) if self._remote else {}
            return self._template.render(variables | declared)

    @property
    def template_variables(self) -> set[str]:
        """What the template reads, but for the special tokens."""
        with _running_template():
            return set() if self._chat_builder else set(self._template.variables) - self._specials.keys()

    def template_has(self, text: str) -> bool:
        with _running_template():
            return text in (self._template.source if self._given_template or self._encoder else self._own_source or "")

    def has_token(self, spelling: str) -> bool:
        return spelling in self._added_ids

    def ids_of(self, spellings: tuple[str, ...]) -> frozenset[int]:
        """Of these added tokens; none unless it has them all."""
        ids = [self._added_ids.get(each, -1) for each in spellings]
        return frozenset(() if -1 in ids else ids)

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {spelling: token for token, spelling in self.added_tokens.items()}

    def decode(self, ids: list[int]) -> str:
        """With the special tokens."""
        tokenizer = self._require_tokenizer("tokens")
        if isinstance(tokenizer, RemoteTokenizer):
            text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
            return text if self._byte_level else text.removeprefix(" ")
        return tokenizer.decode_batch([ids], skip_special_tokens=False)[0]  # unlike `decode`, it lets other threads run

    def _token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text; nothing, for an id that only pads the model's tables."""
        if token in self.added_tokens and (self._remote or token in self.special_ids):
            return self.added_tokens[token].encode()
        spelling = self._tokenizer.id_to_token(token) if self._tokenizer else None
        return (spelled_bytes if self._byte_level else piece_bytes)(spelling or "")

    @cached_property
    def _byte_level(self) -> bool:
        if isinstance(self._tokenizer, RemoteTokenizer):
            return self._tokenizer.byte_level
        return self._tokenizer is not None and is_byte_level(self._tokenizer)

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        return {token: entry.content for token, entry in added.items()}

    @property
    def _chat_builder(self) -> RemoteTokenizer | None:
        return self._remote if self._remote and self._remote.builds_chats and not self._given_template else None

    def tail(self, text: str) -> str:
        """All of it, or an end that is still far longer than the context."""
        tokens = 0
        for end in range(len(text), 0, -SLICE) if len(text) > LONG_TEXT else ():
            tokens += len(self._encode(text[max(0, end - SLICE) : end], "prompt", add_special_tokens=False))
            if tokens > max(MOST_TOKENS, 2 * self.context):
                return text[end:]
        return text

    def _check_length(self, text: str, field: str) -> None:
        if len(self.tail(text)) < len(text):
            raise ContextLengthError.of(self.context, "the prompt is far longer", field)

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        self._check_length(text, field)
        tokenizer = self._require_tokenizer(field)
        if isinstance(tokenizer, RemoteTokenizer):
            return tokenizer.encode(text, field, add_special_tokens)
        # Unlike `encode`, this lets other threads run meanwhile.
        return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _require_tokenizer(self, field: str) -> Tokenizer | RemoteTokenizer:
        if self._tokenizer is None:
            unless = " unless it is served with --trust-remote-code" if self._config.remote_class else ""
            raise RequestError(f"this model has no tokenizer{unless}; send a prompt of token ids", field=field)
        return self._tokenizer

    def _special_id(self, name: str) -> int | None:
        if isinstance(self._tokenizer, RemoteTokenizer):
            return self._tokenizer.special_id(name)
        token = self._specials.get(name)
        return self._tokenizer.token_to_id(token) if self._tokenizer and token else None

    @cached_property
    def _own_source(self) -> str | None:
        """The checkpoint's template."""
        path = self._folder / TEMPLATE_FILE
        source = read_text(path) if path.exists() else self._config.chat_template
        if isinstance(source, list):
            source = {entry.name: entry.template for entry in source}.get("default")
        return source or (self._remote.chat_template if self._remote else None)

    @cached_property
    def _template(self) -> ChatTemplate | ChatEncoder:
        if isinstance(self._encoder, str):
            raise RequestError(self._encoder, field="messages")
        if given := self._given_template or self._encoder:
            return given
        if not self._own_source:
            raise RequestError(
                "this model has no chat template; send a prompt, or serve with --chat-template", field="messages"
            )
        return ChatTemplate(self._own_source)
