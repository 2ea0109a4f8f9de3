"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import contextlib
import copy
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from latentserve.errors import EngineError
from latentserve.models.loading.files import read_text

from .bulk import characters_in

# A template's cost can grow faster than its input. An ordinary one takes a fraction of this for the longest chat.
CPU_SECONDS = 3
MAX_JSON_CHARACTERS = 64 << 20  # indentation multiplies them
FREE_CHARACTERS = 16 << 20  # of a prompt, beyond twice its input. A loop multiplies a variable such as `eos_token`
STEPS_BETWEEN_CHECKS = 64

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))  # in its thread's CPU time
_steps = itertools.count()


def _step() -> None:
    if not next(_steps) % STEPS_BETWEEN_CHECKS and time.thread_time() > _deadline.get():
        raise TimeoutError(f"it may take {CPU_SECONDS} s of CPU time, and needs more for this request")


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    earlier = _deadline.set(time.thread_time() + CPU_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(earlier)


def run_timed(function: Callable[..., str], *args: Any, **options: Any) -> str:
    """A checkpoint's own code gets a template's time, which is checked whenever a function of its file is called.

    So it is in `deepcopy`, through which DeepSeek-V4's encoder puts every message and schema.
    """
    files = function.__code__.co_filename, copy.deepcopy.__code__.co_filename

    def check(frame: FrameType, event: str, arg: Any) -> None:
        if frame.f_code.co_filename in files:
            _step()

    earlier = sys.gettrace()
    with _timed():
        sys.settrace(check)  # for this thread alone
        try:
            return function(*args, **options)
        finally:
            sys.settrace(earlier)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Every loop of a template looks something up, so that is where its time is checked."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _step()
        return super().getitem(obj, argument)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    pieces = []
    length = 0
    for piece in encoder.iterencode(value):
        _step()
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_JSON_CHARACTERS:
            raise OverflowError(f"indented JSON may have {MAX_JSON_CHARACTERS} characters")
    return "".join(pieces)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self.source = source
        self._compiled = environment.from_string(source)
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))  # those that it may read

    @classmethod
    def from_flag(cls, file: str) -> "ChatTemplate":
        try:
            source = read_text(Path(file).expanduser())
            if re.match(r'\s*\{\s*"', source):  # such as a tokenizer_config.json
                raise EngineError(f"--chat-template {file} is JSON; give a file that holds the Jinja template alone")
            # Editors leave blank lines at the end. After the last block they would be the end of every prompt.
            template = cls(source.rstrip() if source.rstrip().endswith("%}") else source)
        except jinja2.TemplateSyntaxError as error:
            raise EngineError(f"--chat-template {file}, line {error.lineno}: {error.message}") from None
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise EngineError(f"--chat-template {file:.200} cannot be read: {reason}") from None
        if "messages" not in template.variables:
            raise EngineError(f"--chat-template {file} is not a chat template: it never reads `messages`")
        return template

    @property
    def spaced_line(self) -> int | None:
        """The first line that ends in spaces which are printed, as is seldom meant."""
        for line, kind, text in self._compiled.environment.lex(self.source):
            if kind == "data" and (found := re.search(r"[ \t]\n", text)):
                return line + text.count("\n", 0, found.start())
        return None

    def render(self, variables: dict[str, Any]) -> str:
        variables = {"add_generation_prompt": True, "tools": None, "documents": None} | variables
        allowance = cache(lambda: FREE_CHARACTERS + 2 * characters_in(variables))
        pieces = []
        length = 0
        with _timed():
            for piece in self._compiled.generate(variables):
                pieces.append(piece)
                if (length := length + len(piece)) > FREE_CHARACTERS and length > allowance():
                    raise OverflowError(f"it may write {FREE_CHARACTERS} characters more than twice what it is given")
        return "".join(pieces)
