"""A history as the messages that one template wants."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from latentserve.runtime.tokenizer.bulk import levels

from .bodies import Json
from .history import Call, Turn
from .markers import HERMES, KIMI, THINKING, CallFormat

MAX_DEPTH = 200  # of arguments that a template gets as a dict: its `tojson` recurses


class CallStyle(NamedTuple):
    """How a template wants an earlier turn with tool calls."""

    decoded: bool = False  # arguments as a dict, and not as JSON text
    alone: bool = False  # in a turn of their own, whose content is None
    single: bool = False  # one call a turn
    written: bool = False  # as part of the content, in the model's format, or in Hermes's if it has none
    counts_each_turn: bool = False  # Kimi's ids start from 0 again


def template_messages(turns: list[Turn], style: CallStyle, calls: CallFormat | None) -> list[Json]:
    ids: dict[Call, str] = {}
    numbers = itertools.count()
    messages = []
    for turn in _one_call_each(turns) if style.single else turns:
        numbers = itertools.count() if style.counts_each_turn else numbers
        numbered = [(next(numbers), call) for call in turn.calls]
        # Kimi copies the ids that it is shown, and takes the name of its next call from such an id.
        ids |= {call: f"functions.{call.name}:{at}" if calls is KIMI else call.id for at, call in numbered}
        message = turn.others | {"role": turn.role, "content": turn.content}
        if turn.reasoning:
            message |= {"reasoning_content": turn.reasoning, "reasoning": turn.reasoning}
        if call_id := (turn.answers and ids[turn.answers]) or turn.call_id:
            message["tool_call_id"] = call_id
        if turn.calls and style.written:
            made = ((at, call.name, _unsplittable(call.arguments)) for at, call in numbered)
            message["content"] += (calls or HERMES).written(made)
        elif turn.calls:
            if style.alone:
                messages += [message.copy()] if turn.content else []
                message["content"] = None
            message["tool_calls"] = [_tool_call(call, ids[call], style.decoded) for call in turn.calls]
        messages.append(message)
    return messages


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    if not (systems := [turn for turn in turns if turn.role == "system"]):
        return turns
    merged = replace(systems[0], content="\n\n".join(turn.content for turn in systems))
    return [merged, *(turn for turn in turns if turn.role != "system")]


def with_single_user_turns(turns: list[Turn]) -> list[Turn]:
    merged = []
    for role, group in itertools.groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        merged += [replace(run[-1], content="\n\n".join(turn.content for turn in run))] if role == "user" else run
    return merged


def with_results_from_user(turns: list[Turn]) -> list[Turn]:
    return [
        Turn(role="user", content=f"<tool_response>\n{turn.content}\n</tool_response>") if turn.role == "tool" else turn
        for turn in turns
    ]


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each call is followed by its result."""
    results = {turn.answers: turn for turn in turns if turn.answers}
    for turn in turns:
        for at, call in enumerate(turn.calls):
            yield Turn(role=turn.role, content="", calls=[call]) if at else replace(turn, calls=[call])
            if call in results:
                yield results[call]
        if not turn.calls and not turn.answers:
            yield turn


def _unsplittable(arguments: str) -> str:
    """The same JSON. Templates drop all the content before a tag that closes thinking."""
    for tags in THINKING:
        arguments = arguments.replace(tags.close, tags.close.replace("/", "\\/"))
    return arguments


def _tool_call(call: Call, call_id: str, decoded: bool) -> Json:
    arguments = as_object(call.arguments) if decoded else call.arguments
    return {"type": "function", "id": call_id, "function": {"name": call.name, "arguments": arguments}}


def as_object(arguments: str) -> Json:
    """What is no JSON object, such as a call that was cut short, is shown as one string."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        decoded = msgspec.json.decode(arguments, type=dict)
        if not any(itertools.islice(levels(decoded), MAX_DEPTH, None)):
            return decoded
    return {"invalid_json": arguments}
