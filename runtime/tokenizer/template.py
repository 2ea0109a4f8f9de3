"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from latentserve.errors import EngineError
from latentserve.models.loading.files import read_text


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
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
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
            template = cls(source)
        except jinja2.TemplateSyntaxError as error:
            raise EngineError(f"--chat-template {file}, line {error.lineno}: {error.message}") from None
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise EngineError(f"--chat-template {file:.200} cannot be read: {reason}") from None
        if "messages" not in template.variables:
            raise EngineError(f"--chat-template {file} is not a chat template: it never reads `messages`")
        return template

    def render(self, variables: dict[str, Any]) -> str:
        return self._compiled.render({"add_generation_prompt": True, "tools": None, "documents": None} | variables)
