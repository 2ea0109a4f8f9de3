"""DeepSeek-V3.2 ships Python code in place of a chat template. Only `--trust-remote-code` runs it."""
# ruff: noqa: RUF001

import json
from pathlib import Path
from typing import Any

from latentserve.errors import EngineError
from latentserve.models.loading.files import ENCODER_FILE, read_text

from .template import run_timed

Json = dict[str, Any]

MODEL_TYPE = "deepseek_v32"
UNTRUSTED = (
    f"this model's chats are written by its own code, {ENCODER_FILE}: "
    "serve it with --trust-remote-code, or with a --chat-template"
)
MISSING = f"this model has neither a chat template nor {ENCODER_FILE}: serve it with a --chat-template"
_ASSISTANT = "<｜Assistant｜>"
_THINKING_TAGS = ("<think>", "</think>")  # one of them ends a prompt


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
        thinks = variables.get("thinking") or variables.get("enable_thinking")
        last = messages[-1]
        is_plain_prefill = last["role"] == "assistant" and not (last.get("reasoning_content") or last.get("tool_calls"))
        mode = "thinking" if thinks and not is_plain_prefill else "chat"
        text = run_timed(self._encode, messages, thinking_mode=mode, drop_thinking=variables.get("drop_thinking", True))
        if not variables.get("add_generation_prompt", True):
            return text.removesuffix(_THINKING_TAGS[0]).removesuffix(_THINKING_TAGS[1]).removesuffix(_ASSISTANT)
        if last["role"] in ("system", "assistant") or not text.endswith(_THINKING_TAGS):
            raise ValueError("a chat must end with the user's message, or with a result for each call")
        return text


def _with_arguments_as_text(message: Json) -> Json:
    """The code fails on a call that was cut short. So this asks for objects, of which such a call is made one."""
    calls = []
    for call in message.get("tool_calls") or ():
        if not isinstance(arguments := call["function"]["arguments"], dict):
            raise TypeError("a call's arguments must be an object")
        calls.append(call | {"function": call["function"] | {"arguments": json.dumps(arguments)}})
    return message | {"tool_calls": calls} if calls else message
