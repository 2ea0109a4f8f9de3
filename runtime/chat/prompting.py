"""From a chat's messages and tools to the text of its prompt."""

import json
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from latentserve.errors import RequestError
from latentserve.runtime.tokenizer.bulk import check_arguments, check_floats
from latentserve.runtime.tokenizer.text import TextCodec

from .bodies import MAX_TOOLS, ChatBody, Json, Tool, convert
from .habits import Habits
from .history import ROLES, Turn, read_history, take_inline_thinking
from .markers import DEEPSEEK, KIMI, CallFormat, Tags
from .turns import CallStyle, template_messages, with_one_system_turn, with_results_from_user, with_single_user_turns

Edit = Callable[[str], str]

OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}  # these have fields of their own
THINKING_SWITCHES = ("thinking", "enable_thinking")
NO_TOOLS = "this model's chat template does not show tools; serve it with --chat-template"
EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
TAIL_TOKENS = 32  # hold a tag, even at one byte a token


class Prompt(NamedTuple):
    ids: list[int]
    opened: bool = False  # it ends inside the model's thinking
    closed: bool = False  # it ends after the place for thinking
    continues: bool = False  # it ends with words of the answer


class Prompter:
    def __init__(self, codec: TextCodec, habits: Habits) -> None:
        self._codec = codec
        self._habits = habits

    def with_all_tools(self, body: ChatBody) -> tuple[ChatBody, list[Tool]]:
        """Tools that a message declares join the request's, if the model takes any. Also those to give the template."""
        declaring = [message for message in body.messages if "tools" in message]
        if not (declaring and self._takes_tools):
            return body, body.tools
        declared = [each for message in declaring for each in _declared_tools(message)]
        known = {tool.function.name for tool in body.tools}
        new = {tool.function.name: tool for tool in declared if tool.function.name not in known}
        if len(body.tools) + len(new) > MAX_TOOLS:
            raise RequestError(f"are over {MAX_TOOLS}, with those of the messages", "too_large", field="tools")
        tools = [*body.tools, *new.values()]
        shown = body.tools if self._habits.reads_tools_of_messages else tools  # it shows the others where they stand
        return msgspec.structs.replace(body, tools=tools), shown

    def encode(self, body: ChatBody, tools: list[Tool], bound: Edit, any_role: bool = False) -> Prompt:
        """`bound` refuses or shortens a text that is too long."""
        check_floats("tools", [tool.function.parameters for tool in tools])
        for field in ("messages", "documents", "chat_template_kwargs"):
            check_floats(field, getattr(body, field))
        turns = read_history(body.messages, any_role)
        if not self._codec.has_tokenizer:
            self._codec.encode_chat([])  # refuses, with the reason
        self._check(turns)
        variables = self._variables(body)
        if any(turn.role == "tool" for turn in turns) and not self._habits.shows_results:
            turns = with_results_from_user(turns)
        if self._habits.wants_one_system_turn:
            turns = with_one_system_turn(turns)
        if self._habits.wants_single_user_turns:
            turns = with_single_user_turns(turns)
        if tools and self._shows_tools:
            turns = self._with_tools(turns, variables, tools)
        elif tools and body.tool_choice != "none":
            raise RequestError(NO_TOOLS, field="tools")
        tags = self._habits.thinking
        continues = body.continue_final_message or turns[-1].is_prefix
        if tags and self._habits.reads_reasoning:
            for turn in turns[:-1] if continues else turns:
                take_inline_thinking(turn, tags)
        if continues:
            if body.add_generation_prompt:
                raise RequestError("cannot be true for a message that is continued", field="add_generation_prompt")
            return self._continued(turns, variables, bound)
        ids = self._ids(turns, variables, bound)
        if not tags:
            return Prompt(ids)
        tail = self._codec.decode(ids[-TAIL_TOKENS:]).rstrip()
        if tail.endswith(tags.open) and body.thinks is False:  # the template has no switch
            gap = "" if self._codec.template_has(tags.open + tags.close) else "\n\n"
            return Prompt([*ids, *self._codec.encode(tags.close + gap, add_special_tokens=False)], closed=True)
        return Prompt(ids, opened=tail.endswith(tags.open), closed=tail.endswith(tags.close))

    def _check(self, turns: list[Turn]) -> None:
        """Refuses what the template would drop without a word."""
        if any(turn.calls for turn in turns) and not self._habits.call_style:
            raise RequestError("this model's chat template does not show tool calls", field="messages")
        for role in sorted({turn.role for turn in turns} - ROLES):
            if not self._habits.shows_role(role):
                raise RequestError(f"this model's chat template does not show the role {role!r:.50}", field="messages")

    def _variables(self, body: ChatBody) -> Json:
        if own := OWN_VARIABLES & body.chat_template_kwargs.keys():
            raise RequestError(f"give `{min(own)}` as a field of the request", field="chat_template_kwargs")
        variables: Json = {"add_generation_prompt": body.add_generation_prompt is not False}
        if body.documents:
            variables["documents"] = body.documents
        if body.effort:
            variables["reasoning_effort"] = body.effort
        if body.thinks is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, body.thinks)
        return variables | body.chat_template_kwargs

    def _ids(self, turns: list[Turn], variables: Json, edit: Edit) -> list[int]:
        style = self._habits.call_style if any(turn.calls for turn in turns) else None
        if style and style.decoded:
            check_arguments(call.arguments for turn in turns for call in turn.calls)
        messages = template_messages(turns, style or CallStyle(), self._habits.call_format)
        return self._codec.encode_chat(messages, variables, edit)

    @property
    def _takes_tools(self) -> bool:
        return self._habits.call_format is not None and (self._shows_tools or self._habits.reads_tools_of_messages)

    @property
    def _shows_tools(self) -> bool:
        calls = self._habits.call_format
        is_deepseek = calls is not None and calls.name == DEEPSEEK.name and self._codec.template_has(calls.call.open)
        return is_deepseek or "tools" in self._codec.template_variables

    def _with_tools(self, turns: list[Turn], variables: Json, tools: list[Tool]) -> list[Turn]:
        """Puts them among the variables. DeepSeek's templates leave it to the system prompt to list them."""
        calls = self._habits.call_format
        if "tools" in self._codec.template_variables:
            listed = msgspec.to_builtins(tools)
            for function in (tool["function"] for tool in listed) if self._habits.wants_whole_tools else ():
                function |= EMPTY_FUNCTION | function
            # Kimi's own tokenizer sorts the keys before it applies the template.
            variables["tools"] = msgspec.to_builtins(listed, order="sorted") if calls is KIMI else listed
            return turns
        assert calls
        described = _described(tools, calls)
        if turns[0].role == "system":
            return [replace(turns[0], content=f"{turns[0].content}\n\n{described}"), *turns[1:]]
        return [Turn(role="system", content=described), *turns]

    def _continued(self, turns: list[Turn], variables: Json, bound: Edit) -> Prompt:
        """The prompt ends with the last message's text."""
        *earlier, last = turns
        tags = self._habits.thinking if last.role == "assistant" else None
        if last.calls:
            raise RequestError("a message with tool calls cannot be continued", field="messages")
        if tags and (thought := _thought(last, tags)):  # templates drop thinking, or close it
            asked = variables | {"add_generation_prompt": True}
            ids = self._ids(earlier, asked, lambda text: bound(_thinking(text, tags, thought)))
            return Prompt(ids, opened=tags.close not in thought, closed=tags.close in thought, continues=True)
        mark = uuid.uuid4().hex
        before = None

        def cut(text: str) -> str:
            nonlocal before
            if mark in text:
                text = text[: text.rindex(mark)]
                before = text.rstrip().removesuffix(last.content.strip()).rstrip()
            return bound(text)

        marked = [*earlier, replace(last, content=last.content + mark)]
        ids = self._ids(marked, variables | {"add_generation_prompt": False}, cut)
        if before is None:
            raise RequestError("this model's chat template cannot continue a message", field="messages")
        opened = bool(tags and before.endswith(tags.open))
        return Prompt(ids, opened=opened, closed=not opened, continues=bool(last.content))


def _declared_tools(message: Json) -> list[Tool]:
    """Without any function in it, the key is a client's own."""
    given = message.get("tools")
    if not isinstance(given, list) or not any(isinstance(each, dict) and "function" in each for each in given):
        return []
    return convert({"messages": [], "tools": given}, ChatBody).tools


def _thought(turn: Turn, tags: Tags) -> str:
    """The whole of a turn that has thinking, from its opening tag on."""
    if turn.reasoning:
        return tags.open + turn.reasoning + (tags.close + turn.content if turn.content else "")
    return turn.content.lstrip() if turn.content.lstrip().startswith(tags.open) else ""


def _thinking(prompt: str, tags: Tags, thought: str) -> str:
    """`prompt` and then `thought`, whose opening tag stands for any that the template has written."""
    bare = prompt.rstrip().removesuffix(tags.close).rstrip()
    if bare.endswith(tags.open):
        space = "\n" if prompt.startswith("\n", len(bare)) else ""
        return bare + space + thought.removeprefix(tags.open).removeprefix(space)
    return (bare if prompt.rstrip().endswith(tags.close) else prompt) + thought


def _described(tools: list[Tool], calls: CallFormat) -> str:
    parts = ["## Tools\nThese tools can be called:"]
    for function in (tool.function for tool in tools):
        schema = json.dumps(function.parameters or {}, ensure_ascii=False)
        parts.append(f"### {function.name}\nDescription: {function.description or ''}\n\nParameters: {schema}")
    parts.append(
        f"Write a call in exactly this form:\n{calls.written([(0, 'NAME', 'ARGUMENTS')])}\n\n"
        "NAME is a tool's name, and ARGUMENTS a JSON object that fits its parameters. "
        "Several calls stand one after another between the two outer markers."
    )
    return "\n\n".join(parts)
