"""DeepSeek-V3.2 and V4 ship Python code in place of a chat template. Only `--trust-remote-code` runs it."""
# ruff: noqa: RUF001

import itertools
import json
from pathlib import Path
from typing import Any

from latentserve.errors import EngineError
from latentserve.models.loading.files import ENCODER_FILES, read_text

from .template import run_timed

Json = dict[str, Any]

_ASSISTANT = "<｜Assistant｜>"
_THINKING_TAGS = ("<think>", "</think>")  # one of them ends a prompt
# A request's levels as V4's, joined as DeepSeek's own API joins them. None is the lowest in every release, and the
# preview has no other name for it.
_EFFORTS = {"none": None, "minimal": None, "low": None, "medium": "high", "high": "high", "xhigh": "high", "max": "max"}


class ChatEncoder:
    """Stands in for a `ChatTemplate`. It fails where the code would write a broken prompt, as a template may."""

    variables = frozenset(
        {"messages", "tools", "add_generation_prompt", "thinking", "enable_thinking", "drop_thinking"}
    )

    def __init__(self, path: Path) -> None:
        names: Json = {"__name__": path.stem}
        try:
            self.source = read_text(path)
            exec(compile(self.source, path, "exec", dont_inherit=True), names)
            self._encode = names["encode_messages"]
        except Exception as error:
            raise EngineError(f"{path} cannot be loaded: {error!r}") from None

    def render(self, variables: Json) -> str:
        messages = list(map(_with_arguments_as_text, variables["messages"]))
        if any(at if each["role"] == "system" else each.get("tools") for at, each in enumerate(messages)):
            raise ValueError("a system message must come first, and no other may have `tools`")
        if tools := variables.get("tools"):
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            messages.insert(0, system | {"tools": [*system.get("tools", ()), *tools]})
        thinks = bool(variables.get("thinking") or variables.get("enable_thinking"))
        options = self._thinking_options(thinks, messages[-1], variables)
        text = run_timed(self._encode, messages, drop_thinking=variables.get("drop_thinking", True), **options)
        if not variables.get("add_generation_prompt", True):
            return text.removesuffix(_THINKING_TAGS[0]).removesuffix(_THINKING_TAGS[1]).removesuffix(_ASSISTANT)
        if not _is_the_models_turn(messages, text):
            raise ValueError("a chat must end with the user's message, or with a result for each call")
        return text

    def _thinking_options(self, thinks: bool, last: Json, variables: Json) -> Json:
        """For `encode_messages`."""
        raise NotImplementedError


class _V32Encoder(ChatEncoder):
    def _thinking_options(self, thinks: bool, last: Json, variables: Json) -> Json:
        is_plain_prefill = last["role"] == "assistant" and not (last.get("reasoning_content") or last.get("tool_calls"))
        return {"thinking_mode": "thinking" if thinks and not is_plain_prefill else "chat"}


class _V4Encoder(ChatEncoder):
    variables = ChatEncoder.variables | {"reasoning_effort"}

    def _thinking_options(self, thinks: bool, last: Json, variables: Json) -> Json:
        effort = variables.get("reasoning_effort") or "low"
        if not isinstance(effort, str) or effort not in _EFFORTS:
            raise ValueError(f"reasoning_effort is {effort!r:.50}, and must be one of {', '.join(_EFFORTS)}")
        return {"thinking_mode": "thinking" if thinks else "chat", "reasoning_effort": _EFFORTS[effort]}


_ENCODERS: dict[str, type[ChatEncoder]] = {"deepseek_v32": _V32Encoder, "deepseek_v4": _V4Encoder}


def load_encoder(folder: Path, model_type: str, trusted: bool) -> ChatEncoder | str | None:
    """Of a checkpoint without a template: its encoder, why that cannot be used, or None if it is not of that kind."""
    present = [kind for kind, file in ENCODER_FILES.items() if (folder / file).exists()]
    kind = present[0] if present and model_type not in present else model_type
    if not (file := ENCODER_FILES.get(kind)):
        return None
    if not trusted:  # from the Hub, the file then is not even fetched
        return (
            f"this model's chats are written by its own code, {file}: "
            "serve it with --trust-remote-code, or with a --chat-template"
        )
    if not present:
        return f"this model has neither a chat template nor {file}: serve it with a --chat-template"
    return _ENCODERS[kind](folder / file)


def _is_the_models_turn(messages: list[Json], prompt: str) -> bool:
    """V4's code writes a prompt though results are missing. It shows no ids, so they would answer the wrong calls."""
    if (role := messages[-1]["role"]) in ("system", "assistant", "user"):
        return role == "user"
    results = len(list(itertools.takewhile(lambda each: each["role"] == "tool", reversed(messages))))
    calls = messages[-results - 1].get("tool_calls", ()) if results < len(messages) else ()
    return results >= len(calls) and prompt.endswith(_THINKING_TAGS)


def _with_arguments_as_text(message: Json) -> Json:
    """The code fails on a call that was cut short. So this asks for objects, of which such a call is made one."""
    calls = []
    for call in message.get("tool_calls") or ():
        if not isinstance(arguments := call["function"]["arguments"], dict):
            raise TypeError("a call's arguments must be an object")
        calls.append(call | {"function": call["function"] | {"arguments": json.dumps(arguments)}})
    return message | {"tool_calls": calls} if calls else message
