"""Takes an answer apart into thinking, content and calls: the same however its text is cut, at a constant cost for
each character. Inside a call's JSON strings no marker counts. Arguments in markup have a reader of their own.
"""

import enum
import json
import re
import uuid
from bisect import bisect_right
from typing import Any

from .elements import ElementReader
from .events import CallArguments, CallStart, Content, Event, Reasoning
from .form import AnswerForm
from .markers import CALL_FORMATS, CallFormat, sign_finder

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)  # up to the closing quote, or to a backslash at the end
_AFTER_ENVELOPE = re.compile(r"[\s}]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_FENCE = " \t\r\n`"


class AnswerPhase(enum.Enum):
    START = enum.auto()  # only white space so far: thinking may yet begin
    THINKING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()


class _Part(enum.Enum):
    """Of a call."""

    HEAD = enum.auto()  # all of it, if it proves to be none
    ARGUMENTS = enum.auto()
    ENVELOPE = enum.auto()  # what follows the arguments in it
    TAIL = enum.auto()  # between an envelope and the closing tag, or the next item of its list


class _Trimmed:
    """Passes text on, but holds back an end made of `characters` until something else follows."""

    def __init__(self, characters: str | None = None) -> None:
        self._characters = characters
        self.held: list[str] = []
        self.begun = False

    def push(self, text: str, trims_start: bool = False) -> str:
        if not (sure := text.rstrip(self._characters)):
            self.held.append(text)
            return ""
        passed = "".join(self.held) + sure
        self.held = [text[len(sure) :]]
        trims_start &= not self.begun
        self.begun = True
        return passed.lstrip() if trims_start else passed


class _Call:
    """The call that is being read."""

    def __init__(self, opening: str) -> None:
        self.part = _Part.HEAD
        self.opening = opening
        self.head: list[str] = []
        self.arguments = _Trimmed(_FENCE)
        self.braces = 0  # those that have opened
        self.depth = 0
        self.in_string = False
        self.is_text = False  # it has proved to be no call
        self.elements: ElementReader | None = None


class AnswerParser:
    """White space between a marker and the start or end of the thinking or the content is dropped. What looks like a
    call and is none becomes content, with its tags.

    `answer_start` and `answer_end` are offsets in all the text that was pushed. The first is set once the thinking is
    over or ruled out; the second once `max_calls` are whole, and later text is ignored.

    `token_ends` takes such offsets too, in order and no later than their text: see `Delta.tag_ends`.
    """

    def __init__(self, form: AnswerForm) -> None:
        self._form = form
        self._format = CALL_FORMATS[form.calls] if form.calls else None
        self.phase = (
            AnswerPhase.THINKING if form.opened else AnswerPhase.START if form.thinking else AnswerPhase.CONTENT
        )
        self.answer_start = None if form.thinking else 0
        self.answer_end: int | None = None
        self.calls = 0
        self.token_ends: list[int] = []
        self._unread = ""  # could become a marker
        self._offset = 0  # of `_unread`
        self._reasoning = _Trimmed()
        self._reasoning.begun = form.continues
        self._content = _Trimmed()
        self._call = _Call("")
        self._ids: set[str] = set()
        self._after_marker = form.opened  # no content has come since the last one
        self._owes_close = False  # calls have ended the thinking, and its own tag may still come
        self._broken_off = False
        self._events: list[Event] = []
        self._pieces: list[str] = []  # of the last event's text
        self._enter(self.phase)

    @property
    def ends_with_calls(self) -> bool:
        """After `finish`: there are calls, and the text did not end in the middle of the last one's arguments."""
        return self.calls > 0 and not self._broken_off

    @property
    def unsure(self) -> int:
        """How many of the thinking's last characters may yet prove to begin the answer."""
        calls = self._format
        return len(self._unread) if self.phase is AnswerPhase.THINKING and calls and calls.ends_thinking else 0

    def push(self, text: str) -> list[Event]:
        self._read(text)
        return self._take_events()

    def finish(self, text: str, stopped: bool) -> list[Event]:
        """`stopped`: the answer was not cut short, so a call that is still open may be whole."""
        self._read(text)
        call = self._call
        if self.phase is AnswerPhase.START:
            self.answer_start = 0
        is_cut = False
        if self.phase is AnswerPhase.CALL and call.elements:
            is_cut = not call.elements.finish(self._unread, stopped)
            self._pass_elements(call.elements, self._unread)
            is_cut &= not call.is_text
            self._unread = ""
        if self.answer_end is None and (self.phase is not AnswerPhase.CALL or call.depth or call.part is _Part.HEAD):
            self._write(self._unread)
        if self.phase is AnswerPhase.CALL and call.part is _Part.HEAD:
            # A stop may have fallen before the arguments. Only a closed fence shows that there are none.
            self._end_head(whole=stopped and "".join(call.head).count("```") == 2)
        self._broken_off = is_cut or (
            self.phase is AnswerPhase.CALL and call.part is _Part.ARGUMENTS and call.depth > 0
        )
        if not self._after_marker:
            self._emit(Content("".join(self._content.held)))
        return self._take_events()

    def _read(self, text: str) -> None:
        text = self._unread + text
        at = 0
        while at < len(text) and self.answer_end is None and (after := self._step(text, at)) is not None:
            at = after
            if self._form.max_calls and self.calls >= self._form.max_calls and self._is_between_calls:
                self.answer_end = self._offset + at
        self._unread = text[at:] if self.answer_end is None else ""
        self._offset += at

    def _has_token(self, start: int, end: int) -> bool:
        ends = self.token_ends
        return bisect_right(ends, self._offset + start) < bisect_right(ends, self._offset + end)

    @property
    def _is_between_calls(self) -> bool:
        return self.phase is not AnswerPhase.CALL or self._call.part in (_Part.HEAD, _Part.TAIL)

    def _step(self, text: str, at: int) -> int | None:
        """Reads one run of text or one sign, and says where the next starts. None: it takes more text to know."""
        if self.phase is AnswerPhase.START:
            return self._step_start(text, at)
        if self.phase is AnswerPhase.CALL and (reader := self._call.elements):
            if (after := reader.step(text, at)) is not None:
                self._pass_elements(reader, text[at:after])
            return after
        if self.phase is AnswerPhase.CALL and self._call.in_string:
            return self._step_string(text, at)
        if self.phase is AnswerPhase.CALL and self._call.part is _Part.TAIL:
            return self._step_tail(text, at)
        found = self._finder.search(text, at)
        end = found.start() if found else len(text)
        if end > at:
            self._write(text[at:end])
            return end
        assert found
        return self._cross(found[0], at) if found[0] in self._signs else None

    def _step_start(self, text: str, at: int) -> int | None:
        assert self._form.thinking
        tag = self._form.thinking.open
        if (end := _end_of(_SPACE, text, at)) > at:
            self._write(text[at:end])
            return end
        if text.startswith(tag, at):
            self._after_marker = True
            self._enter(AnswerPhase.THINKING)
            return at + len(tag)
        if tag.startswith(text[at : at + len(tag)]):
            return None
        self.answer_start = 0
        self._enter(AnswerPhase.CONTENT)
        return at

    def _step_string(self, text: str, at: int) -> int | None:
        end = _end_of(_STRING, text, at)
        closes = text.startswith('"', end)
        if end == at and not closes:
            return None
        self._write(text[at : end + closes])
        self._call.in_string = not closes
        return end + closes

    def _step_tail(self, text: str, at: int) -> int | None:
        assert self._format
        listed = self._format.listed
        end = _end_of(_BETWEEN_ITEMS if listed else _AFTER_ENVELOPE, text, at)
        if end == at and listed and text[at] == "]":
            end += 1
            self._enter(AnswerPhase.CONTENT)
        if end > at:
            if self._call.is_text:
                self._write_content(text[at:end])
            return end
        if listed and text[at] == "{":
            self._call = _Call("")
        elif (found := self._finder.match(text, at)) and found[0] not in '"{}':
            return self._cross(found[0], at) if found[0] in self._signs else None
        else:
            self._enter(AnswerPhase.CONTENT)
        return at

    def _pass_elements(self, reader: ElementReader, text: str) -> None:
        """Hands on what the reader has made of `text`, or the text itself if it is no call."""
        call = self._call
        if call.is_text:
            self._write_content(text)
        elif call.part is _Part.HEAD:
            call.head.append(text)
            if (reader.name is not None or reader.is_over) and not self._start_call(reader.name or "", None):
                self._end_head(whole=False)
        arguments = reader.take_json()
        if call.part is _Part.ARGUMENTS:
            self._emit(CallArguments(self.calls - 1, arguments))
        if reader.is_over:
            self._enter(AnswerPhase.CONTENT)

    def _enter(self, phase: AnswerPhase) -> None:
        """Sets the signs that count in it."""
        self.phase = phase
        calls = self._format
        close = self._form.thinking.close if self._form.thinking else ""
        signs: tuple[str, ...] = ()
        if phase is AnswerPhase.THINKING:
            signs = (close, calls.section.open) if calls and calls.section and calls.ends_thinking else (close,)
        elif calls and phase is AnswerPhase.CALL:
            signs = (*_outer_markers(calls), calls.call.close, '"', "{", "}")  # a model may forget to close a call
        elif calls:
            signs = (*_outer_markers(calls), close if self._owes_close else "")
        self._signs = signs
        self._finder = sign_finder(signs)

    def _cross(self, sign: str, at: int) -> int:
        calls = self._format
        thinking = self._form.thinking
        if sign in '"{}':
            self._cross_json(sign)
            return at + 1
        if self.phase is AnswerPhase.THINKING:
            assert thinking
            self._owes_close = sign != thinking.close
            self.answer_start = self._offset + at + (0 if self._owes_close else len(sign))
        elif thinking and sign == thinking.close:
            self._owes_close = False
        elif calls and self.phase is AnswerPhase.CALL and self._call.part is _Part.HEAD:
            self._end_head(whole=True)
            if self._call.is_text and sign == calls.call.close:
                self._enter(AnswerPhase.CONTENT)
                return at  # where this tag is text
        self._after_marker = True
        self._call = _Call(sign)
        self._enter(AnswerPhase.CALL if calls and sign in calls.openings else AnswerPhase.CONTENT)
        if calls and calls.elements and self.phase is AnswerPhase.CALL:
            self._call.elements = ElementReader(calls, self._form.types, self._has_token)
        return at + len(sign)

    def _cross_json(self, sign: str) -> None:
        assert self._format
        call = self._call
        if sign == "{":
            call.braces += 1
            call.depth += 1
            if call.part is _Part.HEAD and call.braces == 1 + self._format.enveloped == call.depth:
                self._try_head("".join(call.head))
        self._write(sign)
        if sign == '"':
            call.in_string = call.depth > 0
        elif sign == "}" and call.depth:
            call.depth -= 1
            if self._format.enveloped and call.depth == 1 and call.part is _Part.ARGUMENTS:
                call.part = _Part.ENVELOPE
            elif self._format.enveloped and not call.depth:
                if call.part is _Part.HEAD:
                    self._end_head(whole=True)
                call.part = _Part.TAIL
                if call.is_text and not self._format.listed:
                    self._enter(AnswerPhase.CONTENT)

    def _write(self, text: str) -> None:
        call = self._call
        if self.phase is AnswerPhase.THINKING:
            self._emit(Reasoning(self._reasoning.push(text, trims_start=True)))
        elif self.phase is not AnswerPhase.CALL:
            self._write_content(text)
        elif call.part is _Part.HEAD:
            call.head.append(text)
        elif call.part is _Part.ARGUMENTS:
            self._emit(CallArguments(self.calls - 1, text if call.in_string else call.arguments.push(text)))

    def _write_content(self, text: str) -> None:
        if sure := self._content.push(text, trims_start=self._after_marker):
            self._after_marker = False
            self._emit(Content(sure))
            if self._form.calls_lead and not self.calls and self.phase is AnswerPhase.CONTENT:
                self._format = None
                self._enter(AnswerPhase.CONTENT)

    def _try_head(self, text: str) -> bool:
        assert self._format
        head = self._format.head.fullmatch(text)
        return head is not None and self._start_call(head["name"], head.groupdict().get("id"))

    def _start_call(self, name: str, own_id: str | None) -> bool:
        if name not in self._form.tools:
            return False
        call_id = own_id if own_id and own_id not in self._ids else f"call_{uuid.uuid4().hex[:24]}"
        self._ids.add(call_id)
        self._emit(CallStart(self.calls, call_id, name))
        self.calls += 1
        self._call.part = _Part.ARGUMENTS
        return True

    def _end_head(self, whole: bool) -> None:
        """Of a call whose arguments never began where they should: it has none, has its keys in another order, or is
        no call.
        """
        assert self._format
        call = self._call
        text = "".join(call.head)
        if whole and not self._format.enveloped and self._try_head(text.rstrip().removesuffix("```")):
            self._emit(CallArguments(self.calls - 1, "{}"))
        elif whole and (found := _call_in_json(text.lstrip("[ \t\r\n"))) and self._start_call(found[0], None):
            self._emit(CallArguments(self.calls - 1, found[1]))
        else:
            call.is_text = True
            self._write_content(call.opening + text)

    def _emit(self, event: Event) -> None:
        """Neighbours of one kind become one event."""
        if isinstance(event, CallStart):
            self._close_event()
            self._events.append(event)
        elif event.text:
            if not self._events or type(self._events[-1]) is not type(event):
                self._close_event()
                self._events.append(event)
            self._pieces.append(event.text)

    def _close_event(self) -> None:
        if self._pieces and not isinstance(last := self._events[-1], CallStart):
            last.text = "".join(self._pieces)
            self._pieces = []

    def _take_events(self) -> list[Event]:
        self._close_event()
        events, self._events = self._events, []
        return events


def _outer_markers(calls: CallFormat) -> tuple[str, ...]:
    return *calls.openings, *(calls.section or ()), calls.separator


def _end_of(run: re.Pattern[str], text: str, at: int) -> int:
    found = run.match(text, at)
    return found.end() if found else at


def _call_in_json(text: str) -> tuple[str, str] | None:
    """The name and arguments of an envelope whose keys are not as the head expects them."""
    try:
        call: Any = json.loads(text)
        name = call["name"]
        arguments = call.get("arguments") or {}
        if not arguments and call.keys() - {"name", "arguments"}:  # they may be under another key
            return None
        result = name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        "".join(result).encode()  # fails for a name that is no string, and for half a surrogate pair
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return result
