"""How models mark their thinking and their tool calls in text."""
# ruff: noqa: RUF001

import re
from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


class Spelling(NamedTuple):
    """How a model writes what stands around a call's arguments, and between two calls."""

    head: str  # with {name}, and maybe {index}
    tail: str = ""
    between: str = ""


class CallFormat(NamedTuple):
    """Between `call`'s tags stand a head, a JSON object of arguments, and a tail."""

    name: str
    section: Tags | None  # around all the calls of a turn
    call: Tags
    head: re.Pattern[str]  # has a group `name`, and maybe `id`; what it matches, no later text can change
    spelling: Spelling
    tail: str = ""


THINKING = (Tags("<longcat_think>", "</longcat_think>"), Tags("<think>", "</think>"))

_SEPARATOR = "<｜tool▁sep｜>"
_KIMI_SEPARATOR = "<|tool_call_argument_begin|>"
_NAME = r"(?P<name>[\w.-]+)"

DEEPSEEK = CallFormat(
    name="DeepSeek",
    section=Tags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call=Tags("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    # V3 and R1 write `function`, the separator, the name and a code fence; V3.1 the name and the separator.
    head=re.compile(rf"\s*(?:function{_SEPARATOR}\s*)?{_NAME}\s*(?:```(?:json)?|{_SEPARATOR})\s*(?=\{{)"),
    spelling=Spelling("{name}" + _SEPARATOR),
    tail="```",
)
DEEPSEEK_FENCED = Spelling("function" + _SEPARATOR + "{name}\n```json\n", "\n```", between="\n")
KIMI = CallFormat(
    name="Kimi-K2",
    section=Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=Tags("<|tool_call_begin|>", "<|tool_call_end|>"),
    head=re.compile(rf"\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*{re.escape(_KIMI_SEPARATOR)}\s*(?=\{{)"),
    spelling=Spelling("functions.{name}:{index}" + _KIMI_SEPARATOR),
)
LONGCAT = CallFormat(
    name="LongCat",
    section=None,
    call=Tags("<longcat_tool_call>", "</longcat_tool_call>"),
    head=re.compile(rf'\s*\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"arguments"\s*:\s*(?=\{{)'),
    spelling=Spelling('\n{"name": "{name}", "arguments": ', "}\n"),
    tail="}",
)
CALL_FORMATS = (LONGCAT, KIMI, DEEPSEEK)

# These stay in a model's text even where its tokenizer calls them special: without them it cannot be taken apart.
MARKERS = frozenset(
    {_SEPARATOR, _KIMI_SEPARATOR}.union(*THINKING, *((*each.call, *(each.section or ())) for each in CALL_FORMATS))
)
