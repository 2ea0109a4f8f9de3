"""The pieces of an answer, in no API's terms."""

from collections.abc import Iterable
from typing import Any

import msgspec


class Reasoning(msgspec.Struct):
    text: str


class Content(msgspec.Struct):
    text: str


class CallStart(msgspec.Struct):
    index: int  # counts the answer's calls
    id: str
    name: str


class CallArguments(msgspec.Struct):
    """A piece of the JSON text of the call that started last."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments


def joined(events: Iterable[Event]) -> tuple[str, str, list[dict[str, Any]]]:
    """Reasoning, content and calls. A call has `index` and `arguments`, and `id` and `name` if it starts here."""
    reasoning = []
    content = []
    calls: dict[int, dict[str, Any]] = {}
    for event in events:
        if isinstance(event, Content):
            content.append(event.text)
        elif isinstance(event, Reasoning):
            reasoning.append(event.text)
        elif isinstance(event, CallStart):
            calls[event.index] = {"index": event.index, "id": event.id, "name": event.name, "arguments": []}
        else:
            calls.setdefault(event.index, {"index": event.index, "arguments": []})["arguments"].append(event.text)
    for call in calls.values():
        call["arguments"] = "".join(call["arguments"])
    return "".join(reasoning), "".join(content), list(calls.values())
