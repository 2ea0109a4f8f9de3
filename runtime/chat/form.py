"""What has to be known of a chat to read its answer."""

from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from latentserve.errors import RequestError

from .markers import CALL_FORMATS, THINKING, Tags


class AnswerForm(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    thinking: Tags | None = None  # the answer may begin with these, or
    opened: bool = False  # the prompt has opened them
    continues: bool = False  # the prompt holds the answer's beginning, so leading white space counts
    calls: str | None = None  # a key of CALL_FORMATS
    tools: frozenset[str] = frozenset()  # no other name makes a call
    types: dict[str, dict[str, int]] = {}  # `Types` by tool and key, where a call does not state them
    max_calls: Annotated[int, Meta(ge=1)] | None = None
    calls_lead: bool = False  # the answer is calls or JSON: once it has begun as JSON, markers are text
    fallback: str | None = None  # a looser grammar, for when the request's cannot be compiled

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Self:
        """From a client's message."""
        try:
            form = msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise RequestError(str(error)[:200], field="answer") from None
        if form.thinking not in (None, *THINKING) or form.calls not in (None, *CALL_FORMATS):
            raise RequestError("names tags or a format that this server does not know", field="answer")
        if form.opened and not form.thinking:
            raise RequestError("`opened` needs `thinking`", field="answer")
        return form
