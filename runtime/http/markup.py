"""Takes an answer apart into reasoning, content and tool calls, the same however its text is cut into pieces."""

import enum
import json
import uuid
from typing import Any

from latentserve.runtime.tokenizer.markers import CallFormat, Tags

from .answer import Json


class _Section(enum.Enum):
    START = enum.auto()  # only white space so far: thinking may yet begin
    THINKING = enum.auto()
    CONTENT = enum.auto()
    HEAD = enum.auto()  # of a call
    ARGUMENTS = enum.auto()


def _open_end(text: str, markers: list[str]) -> int:
    """Where the end of `text` that could become a marker starts. A marker has one `<`, its first character."""
    at = text.rfind("<")
    return at if at >= 0 and any(marker.startswith(text[at:]) for marker in markers) else len(text)


class Markup:
    """`push` and `finish` return a chat chunk's `delta`.

    White space between a marker and the start or end of a field is dropped. What looks like a call and is
    none becomes content, with its markers.
    """

    def __init__(self, thinking: Tags | None, is_thinking: bool, calls: CallFormat | None) -> None:
        self._thinking = thinking
        self._format = calls
        self._section = _Section.THINKING if is_thinking else _Section.START if thinking else _Section.CONTENT
        self._unread = ""  # could become a marker
        self._call = ""  # a head so far; or the end of the arguments so far, which could be the tail
        self._arguments: list[str] = []  # what has been passed on of the open call's
        self._spaces = {"reasoning_content": "", "content": ""}  # held until more text follows
        self._begun: set[str] = set()
        self._marked = is_thinking
        self._owes_close = False  # calls have ended the thinking, and its own tag may still come
        self._broken_off = False
        self._delta: Json = {}
        self.calls = 0

    @property
    def ends_with_calls(self) -> bool:
        """After `finish`: there are calls, and no stop string or stop token fell in the middle of the last."""
        return self.calls > 0 and not self._broken_off

    def push(self, text: str) -> Json:
        text = self._unread + text
        if self._section is _Section.START:
            assert self._thinking
            rest = text.lstrip()
            if rest.startswith(self._thinking.open):
                self._section = _Section.THINKING
                self._marked = True
                text = rest.removeprefix(self._thinking.open)
            elif self._thinking.open.startswith(rest):
                self._unread = text
                return {}
            else:
                self._section = _Section.CONTENT
        self._unread = ""
        while "<" in text:
            markers = self._markers()
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            if not found:
                cut = _open_end(text, markers)
                text, self._unread = text[:cut], text[cut:]
                break
            at, marker = min(found)
            self._write(text[:at])
            self._cross(marker)
            text = text[at + len(marker) :]
        self._write(text)
        delta, self._delta = self._delta, {}
        return delta

    def finish(self, text: str, stopped: bool) -> Json:
        """`stopped`: the answer was not cut short, so a call that is still open may be whole."""
        self._delta = self.push(text)
        self._write(self._unread)
        if self._section in (_Section.HEAD, _Section.ARGUMENTS):
            self._end_call(whole=stopped, marker="")
            self._broken_off = self._section is _Section.ARGUMENTS and not _is_json("".join(self._arguments))
        if not self._marked:
            self._add("content", self._spaces["content"])
        return self._delta

    def _markers(self) -> list[str]:
        """Those that count here."""
        calls = self._format
        section = self._format.section if self._format else None
        if self._section is _Section.THINKING:
            assert self._thinking
            return [self._thinking.close, *([section.open] if section else [])]  # Kimi may call without closing
        if calls is None:
            return []
        outside = [calls.call.open, *(section or ())]
        if self._section is not _Section.CONTENT:
            return [calls.call.close, *outside]  # a model may forget to close a call
        return [*outside, self._thinking.close] if self._thinking and self._owes_close else outside

    def _cross(self, marker: str) -> None:
        self._marked = True
        if self._thinking and (self._section is _Section.THINKING or marker == self._thinking.close):
            self._owes_close = marker != self._thinking.close
        if self._format and self._section in (_Section.HEAD, _Section.ARGUMENTS):
            self._end_call(whole=True, marker=marker if marker == self._format.call.close else "")
        self._section = _Section.HEAD if self._format and marker == self._format.call.open else _Section.CONTENT

    def _write(self, text: str) -> None:
        if self._section is _Section.THINKING:
            return self._write_text("reasoning_content", text)
        if self._section in (_Section.START, _Section.CONTENT):
            return self._write_text("content", text)
        assert self._format
        self._call += text
        if self._section is _Section.HEAD and (head := self._format.head.match(self._call)):
            self._begin_call(head["name"], head.groupdict().get("id"))
            self._section = _Section.ARGUMENTS
            self._call = self._call[head.end() :]
        if self._section is _Section.ARGUMENTS:
            sure = self._call.rstrip(self._format.tail + " \t\r\n")
            self._call = self._call[len(sure) :]
            self._add_arguments(sure)

    def _write_text(self, field: str, text: str) -> None:
        text = self._spaces[field] + text
        if self._marked and field not in self._begun:
            text = text.lstrip()
        sure = text.rstrip()
        self._spaces[field] = text[len(sure) :]
        if sure:
            self._begun.add(field)
            self._add(field, sure)

    def _end_call(self, whole: bool, marker: str) -> None:
        assert self._format
        rest, self._call = self._call, ""
        bare = rest.rstrip().removesuffix(self._format.tail).rstrip()
        if self._section is _Section.ARGUMENTS:
            needs_tail = _is_json("".join([*self._arguments, rest]))  # LongCat's is a brace, and may have been left out
            self._add_arguments(rest if not whole else rest.rstrip() if needs_tail else bare)
        elif whole and (head := self._format.head.match(bare + "{")):
            self._begin_call(head["name"], head.groupdict().get("id"))  # it has no arguments
            self._add_arguments("{}")
        elif whole and (call := _call_in_json(rest)):
            self._begin_call(call[0], None)
            self._add_arguments(call[1])
        else:
            self._write_text("content", self._format.call.open + rest + marker)

    def _add(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text

    def _begin_call(self, name: str, call_id: str | None) -> None:
        # Kimi's template shows the model the ids of its earlier calls, so they must stay its own.
        call = {"index": self.calls, "id": call_id or f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self._delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})
        self.calls += 1
        self._arguments = []

    def _add_arguments(self, text: str) -> None:
        if text:
            calls = self._delta.setdefault("tool_calls", [{"index": self.calls - 1, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += text
            self._arguments.append(text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _call_in_json(text: str) -> tuple[str, str] | None:
    """The name and arguments of a call whose keys are not as the head expects them."""
    try:
        call: Any = json.loads(text)
        name = call["name"]
        arguments = call.get("arguments") or {}
        if not name or (not arguments and call.keys() - {"name", "arguments"}):  # they may be under another key
            return None
        result = name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        "".join(result).encode()  # fails for a name that is no string, and for half a surrogate pair
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return result
