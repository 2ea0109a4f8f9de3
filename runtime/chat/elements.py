"""Reads a call whose arguments are elements of markup, and writes them as JSON: the same however its text is cut.

A string stands raw, with no escapes. So its closing tag counts only before the next key or the call's end, and only
if it does not close an argument that the string itself has opened, as one does that quotes a call.

Text alone cannot tell every string from the markup around it, but tokens can: in an argument that an added token has
opened, a tag that is spelled in other tokens is text.
"""

import json
import re
from collections.abc import Callable, Mapping

import msgspec

from .markers import CallFormat, sign_finder
from .value_types import OTHER_KEYS, Types

_SPACE = re.compile(r"[ \t\r\n]*")
_UNQUOTED = re.compile(r"[-+.0-9E \t\r\n,:\[\]{}truefalsn]*")  # all that JSON has outside its strings
_QUOTED = re.compile(r'(?:[^"\\\n]++|\\.)*+', re.DOTALL)
_QUOTED_TO_TAG = re.compile(r'(?:[^"\\\n<]++|\\[^<])*+')
_BY_FIRST = {
    **dict.fromkeys("-0123456789", Types.NUMBER),
    **{"n": Types.NULL, "t": Types.BOOLEAN, "f": Types.BOOLEAN, "[": Types.ARRAY, "{": Types.OBJECT},
}


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class _Value:
    """Its text is held while it may be JSON of one of its types. Anything else is a string, which streams."""

    def __init__(self, types: Types, write: Callable[[str], None]) -> None:
        self._types = types
        self._write = write
        self._held: list[str] = []
        self._first = ""  # character, past white space
        self.is_string = False
        self.in_quotes = False
        if types == Types.STRING:
            self.add_text("")

    @property
    def may_quote(self) -> bool:
        return self._first in '"[{'

    @property
    def may_be_string(self) -> bool:
        return bool(self._types & Types.STRING)

    def add(self, text: str) -> None:
        """What JSON can hold only in its quotes."""
        (self.add_json if self.in_quotes else self.add_text)(text)

    def add_json(self, text: str) -> None:
        self._held.append(text)
        self._first = self._first or text.lstrip()[:1]
        if self._first and self.may_be_string and not self._types & _BY_FIRST.get(self._first, 0):
            self.add_text("")

    def add_text(self, text: str) -> None:
        if not self.is_string:
            self._write('"' + _escaped("".join(self._held)))
            self.is_string = True
            self.in_quotes = False
        self._write(_escaped(text))

    def end(self) -> None:
        if not self.is_string and self._is_json(text := "".join(self._held)):
            return self._write(text.strip())
        self.add_text("")
        self._write('"')

    def break_off(self, rest: str) -> None:
        if self.is_string or self.may_be_string:
            return self.add_text(rest)
        self._write("".join(self._held) + rest)

    def _is_json(self, text: str) -> bool:
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return False
        if not self.may_be_string:
            return True
        is_fraction = _BY_FIRST.get(self._first) == Types.NUMBER and not text.lstrip("-").isdecimal()
        is_padded = text != text.strip()  # templates write no space around JSON
        return not (is_padded or (is_fraction and not self._types & Types.FRACTION))


class ElementReader:
    """For one call, from after its opening tag. `name` is set once the head is read, to "" if that has none.

    `has_token` says whether an added token ends in a span of the text that `step` was given.
    """

    def __init__(
        self, calls: CallFormat, types: Mapping[str, Mapping[str, int]], has_token: Callable[[int, int], bool]
    ) -> None:
        assert calls.elements
        self._calls = calls
        self._tags = calls.elements
        self._types = types
        self._has_token = has_token
        self._outer = (*calls.openings, *(calls.section or ()))
        self.name: str | None = None
        self.is_over = False
        self._state: Callable[[str, int], int | None] = self._step_head
        self._held: list[str] = []  # of the head, a key, or what may be a value's end
        self._json: list[str] = []
        self._comma = ""
        self._value = _Value(Types.ANY, self._json.append)
        self._quoted = 0  # arguments that are open inside the value
        self._is_quoted_end = False  # what is held closes one of those, or is spelled
        self._goes_by_tokens = False  # an added token has opened the argument
        self._sign = 0, 0  # the span of the one that is being crossed

    def step(self, text: str, at: int) -> int | None:
        """Reads one run of text or one sign, and says where the next starts. None: it takes more text to know."""
        return self._state(text, at)

    def take_json(self) -> str:
        text = "".join(self._json)
        self._json.clear()
        return text

    def finish(self, rest: str, stopped: bool) -> bool:
        """`rest` could have become a sign. True if the call is whole, which it may be without its closing tag."""
        self.is_over = True
        if self._state == self._step_key:
            self._json.append(f'{self._comma}"{_escaped(self._take_held() + rest)}')
        elif self._state == self._step_value:
            self._value.break_off(rest)
        elif self._state == self._step_end and self._is_quoted_end and not stopped:
            self._value.break_off(self._take_held() + rest)
        elif self._state == self._step_end:
            self._value.end()
            if stopped and self._calls.call.close.startswith(rest):
                self._json.append("}")
                return True
        return False

    def _take_held(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def _until(
        self, signs: tuple[str, ...], text: str, at: int, keep: Callable[[str], None], cross: Callable[[str], bool]
    ) -> int | None:
        """`keep` gets the text before a sign. `cross` gets the sign, and says whether it is part of this call."""
        found = sign_finder(signs).search(text, at)
        end = found.start() if found else len(text)
        if end > at:
            keep(text[at:end])
            return end
        assert found
        if found[0] not in signs:
            return None
        self._sign = found.span()
        return found.end() if cross(found[0]) else at

    def _is_spelled(self, sign: str) -> bool:
        has_own = any(token in sign for token in self._calls.element_tokens)
        return self._goes_by_tokens and has_own and not self._has_token(*self._sign)

    def _step_head(self, text: str, at: int) -> int | None:
        signs = (self._tags.key.open, self._calls.call.close, *self._outer)
        return self._until(signs, text, at, self._held.append, self._end_head)

    def _end_head(self, sign: str) -> bool:
        head = self._calls.head.fullmatch(self._take_held())
        self.name = head["name"] if head and sign not in self._outer else ""
        self._json.append("{")
        return self._go_on(sign)

    def _go_on(self, sign: str) -> bool:
        """To the next key, or to the call's end."""
        if sign == self._tags.key.open:
            self._state = self._step_key
            self._goes_by_tokens = self._has_token(*self._sign)
        else:
            self._json.append("}")
            self.is_over = True
        return sign not in self._outer

    def _step_key(self, text: str, at: int) -> int | None:
        signs = (self._tags.text_open, self._tags.json_open, self._calls.call.close, *self._outer)
        return self._until(signs, text, at, self._held.append, self._end_key)

    def _end_key(self, sign: str) -> bool:
        tags = self._tags
        is_attribute = tags.states_types and sign in (tags.text_open, tags.json_open)  # with no token of its own
        if self._is_spelled(sign) or (is_attribute and not "".join(self._held[-1:]).endswith(tags.key.close)):
            self._held.append(sign)
            return True
        key = self._take_held().rstrip().removesuffix(tags.key.close)
        self._json.append(f'{self._comma}"{_escaped(key)}"')
        self._comma = ", "
        if sign not in (tags.text_open, tags.json_open):  # a key without a value: the JSON is as broken as the call
            return self._go_on(sign)
        if tags.states_types:
            types = Types.STRING if sign == tags.text_open else ~Types.STRING
        else:
            of_tool = self._types.get(self.name or "", {})
            types = Types(of_tool.get(key, of_tool.get(OTHER_KEYS, 0)) & Types.ANY) or Types.ANY
        self._json.append(": ")
        self._value = _Value(types, self._json.append)
        self._state = self._step_value
        return True

    def _step_value(self, text: str, at: int) -> int | None:
        value = self._value
        close = self._tags.value_close
        if value.is_string:
            return self._until((close, *self._tags.quoting), text, at, value.add_text, self._cross_in_value)
        if value.in_quotes and value.may_be_string and self._goes_by_tokens and text[at] != '"':
            return self._step_quotes(text, at)
        run = (_QUOTED if value.in_quotes else _UNQUOTED).match(text, at)
        assert run
        if run[0]:
            value.add_json(run[0])
            return run.end()
        if text[at] == '"' and value.may_quote:
            value.in_quotes = not value.in_quotes
            self._quoted = 0  # what JSON's quotes have opened ends with them
            value.add_json('"')
            return at + 1
        if value.in_quotes and text[at] == "\\":
            return None
        if close.startswith(text[at : at + len(close)]):
            return self._until((close,), text, at, value.add_text, self._cross_in_value)
        value.add_text("")
        return at

    def _step_quotes(self, text: str, at: int) -> int | None:
        """These may be a raw string's own, which it never closes, so tags count in them as they do in a string."""
        value = self._value
        signs = (self._tags.value_close, self._tags.text_open)
        if sign_finder(signs).match(text, at):
            return self._until(signs, text, at, value.add, self._cross_in_value)
        run = _QUOTED_TO_TAG.match(text, at + (text[at] == "<"))
        assert run
        if run.end() > at:
            value.add_json(text[at : run.end()])
        elif text[at] == "\\" and at + 1 == len(text):
            return None
        else:
            value.add_text("")
        return run.end()

    def _cross_in_value(self, sign: str) -> bool:
        is_spelled = self._is_spelled(sign)
        if sign == self._tags.value_close:
            self._is_quoted_end = is_spelled or self._quoted > 0
            self._quoted -= self._is_quoted_end and not is_spelled
            self._held.append(sign)
            self._state = self._step_end
        else:
            self._quoted += not is_spelled
            self._value.add(sign)
        return True

    def _step_end(self, text: str, at: int) -> int | None:
        """The end of a quoted call is held too: if the answer stops there, it was this call's own."""
        close = self._calls.call.close
        signs = (close, *(self._calls.section or ())[1:]) if self._is_quoted_end else (close, self._tags.key.open)
        space = _SPACE.match(text, at)
        assert space
        found = space if space[0] else sign_finder(signs).match(text, at)
        if not found:
            self._value.add(self._take_held())
            self._state = self._step_value
            return at
        if found is not space and found[0] not in signs:
            return None
        if found is space or self._is_quoted_end:
            self._held.append(found[0])
        else:
            self._held.clear()
            self._value.end()
            self._sign = found.span()
            self._go_on(found[0])
        return found.end()
