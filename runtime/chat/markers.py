"""How models mark their thinking and their tool calls in text."""
# ruff: noqa: RUF001

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


class Spelling(NamedTuple):
    """How a model writes what stands around a call's arguments, and between two calls."""

    head: str  # maybe with {index}; this or the tail has {name}
    tail: str = ""
    between: str | None = ""  # None: a turn has one call


class Elements(NamedTuple):
    """The markup of one argument. A string stands raw in it, and any other value in JSON."""

    key: Tags
    text_open: str  # before a string, and
    json_open: str  # before any other value
    value_close: str
    quoting: tuple[str, ...]  # in a string, each of these opens an argument that the string quotes
    after_key: str = ""  # white space that the model writes
    after_value: str = ""

    @property
    def states_types(self) -> bool:
        """Otherwise the tool's schema says whether a value is a string."""
        return self.text_open != self.json_open


class CallFormat(NamedTuple):
    """Between `call`'s tags stand a head, the arguments, and a tail. They are a JSON object, or `elements`."""

    name: str
    call: Tags  # `close` is empty where the JSON's own end is the call's
    head: re.Pattern[str]  # all that precedes the arguments; has a group `name`, and maybe `id`
    spelling: Spelling
    section: Tags | None = None  # around all the calls of a turn
    enveloped: bool = False  # the head opens a JSON object, of which the arguments are a member
    listed: bool = False  # one opening tag leads a JSON list of envelopes
    ends_thinking: bool = False  # the model may open the section without closing its thinking
    separator: str = ""  # a marker that means nothing in an answer
    other_open: str = ""  # some models of the format open a call with this, and
    other_spelling: Spelling | None = None  # write it so
    elements: Elements | None = None
    margin: str = ""  # white space inside the section's tags, and twice before them
    token: str = ""  # the one added token, where the tags are text around it

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.call.open, self.other_open) if self.other_open else (self.call.open,)

    @property
    def element_tokens(self) -> tuple[str, ...]:
        """The added tokens in the tags of `elements`. Spelled in other tokens, these are a string's own text."""
        if not (tags := self.elements):
            return ()
        return (self.token,) if self.token else (*self.call, *tags.key, tags.text_open, tags.value_close)

    def written(self, calls: Iterable[tuple[int, str, str]]) -> str:
        """As a model without `elements` writes them. A call is its index, its name and its arguments in JSON."""
        head, tail, between = self.spelling
        bodies = [head.replace("{index}", str(at)).replace("{name}", name) + text + tail for at, name, text in calls]
        if self.listed:
            return f"{self.call.open}[{(between or '').join(bodies)}]"
        begin, end = self.section or ("", "")
        return begin + (between or "").join(self.call.open + body + self.call.close for body in bodies) + end


THINKING = (Tags("<longcat_think>", "</longcat_think>"), Tags("<think>", "</think>"))

_SEPARATOR = "<｜tool▁sep｜>"
_KIMI_SEPARATOR = "<|tool_call_argument_begin|>"
_GIGACHAT_ROLE_END = "<|role_sep|>\n"
_NAME = r"(?P<name>[\w.-]+)"
_ENVELOPE = re.compile(rf'[\s\[]*\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"arguments"\s*:\s*')
_ENVELOPE_HEAD = '{"name": "{name}", "arguments": '

DEEPSEEK = CallFormat(
    name="DeepSeek",
    section=Tags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call=Tags("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    # V3 and R1 write `function`, the separator, the name and a code fence; V3.1 the name and the separator.
    head=re.compile(rf"\s*(?:function{_SEPARATOR}\s*)?{_NAME}\s*(?:```(?:json)?|{_SEPARATOR})\s*"),
    spelling=Spelling("{name}" + _SEPARATOR),
)
DEEPSEEK_FENCED = DEEPSEEK._replace(spelling=Spelling(f"function{_SEPARATOR}{{name}}\n```json\n", "\n```", "\n"))
KIMI = CallFormat(
    name="Kimi-K2",
    section=Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=Tags("<|tool_call_begin|>", "<|tool_call_end|>"),
    head=re.compile(rf"\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*{re.escape(_KIMI_SEPARATOR)}\s*"),
    spelling=Spelling("functions.{name}:{index}" + _KIMI_SEPARATOR),
    ends_thinking=True,
)
LONGCAT = CallFormat(
    name="LongCat",
    call=Tags("<longcat_tool_call>", "</longcat_tool_call>"),
    head=_ENVELOPE,
    spelling=Spelling("\n" + _ENVELOPE_HEAD, "}\n"),
    enveloped=True,
)
GRANITE = CallFormat(
    name="Granite-3",
    call=Tags("<|tool_call|>", ""),
    head=_ENVELOPE,
    spelling=Spelling(_ENVELOPE_HEAD, "}", ", "),
    enveloped=True,
    listed=True,
    other_open="<tool_call>",  # as granite-3.1-1b-a400m does, whatever its template asks for
    other_spelling=Spelling('{"arguments": ', ', "name": "{name}"}'),
)
GIGACHAT = CallFormat(
    name="GigaChat-3",
    call=Tags("function call" + _GIGACHAT_ROLE_END, ""),
    head=_ENVELOPE,
    spelling=Spelling(_ENVELOPE_HEAD, "}", None),
    enveloped=True,
    separator="<|message_sep|>\n\n",
)
HERMES = CallFormat(
    name="Hermes",
    call=Tags("<tool_call>", "</tool_call>"),
    head=_ENVELOPE,
    spelling=Spelling("\n" + _ENVELOPE_HEAD, "}\n", "\n"),
    enveloped=True,
)
_GLM_ELEMENTS = Elements(
    key=Tags("<arg_key>", "</arg_key>"),
    text_open="<arg_value>",
    json_open="<arg_value>",
    value_close="</arg_value>",
    quoting=("</arg_key><arg_value>", "</arg_key>\n<arg_value>"),
)
GLM = CallFormat(
    name="GLM",
    call=HERMES.call,
    head=re.compile(rf"\s*+{_NAME}\s*"),
    spelling=Spelling("{name}"),
    elements=_GLM_ELEMENTS,
)
GLM_IN_LINES = GLM._replace(  # before GLM-4.7
    spelling=Spelling("{name}\n", between="\n"), elements=_GLM_ELEMENTS._replace(after_key="\n", after_value="\n")
)
DSML = CallFormat(
    name="DSML",
    section=Tags("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    call=Tags("<｜DSML｜invoke", "</｜DSML｜invoke>"),
    head=re.compile(rf'\s++name="{_NAME}"\s*>\s*'),
    spelling=Spelling(' name="{name}">\n', between="\n"),
    elements=Elements(
        key=Tags('<｜DSML｜parameter name="', '"'),
        text_open=' string="true">',
        json_open=' string="false">',
        value_close="</｜DSML｜parameter>",
        quoting=('<｜DSML｜parameter name="',),
        after_value="\n",
    ),
    margin="\n",
    token="｜DSML｜",
)
DSML_V4 = DSML._replace(name="DSML-V4", section=Tags("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"))
CALL_FORMATS = {each.name: each for each in (LONGCAT, KIMI, DEEPSEEK, GRANITE, GIGACHAT, HERMES, GLM, DSML, DSML_V4)}

# These stay in a model's text even where its tokenizer calls them special: without them it cannot be taken apart.
MARKERS = frozenset(
    {_SEPARATOR, _KIMI_SEPARATOR, _GIGACHAT_ROLE_END, *_GLM_ELEMENTS.key, "<arg_value>", "</arg_value>"}.union(
        *THINKING, *((*each.call, *(each.section or ()), each.token) for each in CALL_FORMATS.values())
    )
    - {""}
)


@cache
def sign_finder(signs: tuple[str, ...]) -> re.Pattern[str]:
    """Finds the first of `signs`, or else an end of the text that could become one."""
    whole = [re.escape(sign) for sign in signs if sign]
    begun = {re.escape(sign[:end]) + r"\Z" for sign in signs for end in range(1, len(sign))}
    return re.compile("|".join([*whole, *sorted(begun)]) or r"\A(?!)")
