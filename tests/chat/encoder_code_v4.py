"""Small code with the interface and the habits of DeepSeek-V4's chat encoder, for the test checkpoints."""

import copy
import json
import os
from pathlib import Path

if mark := os.environ.get("REMOTE_CODE_MARK"):
    Path(mark).touch()

MARK = "｜DSML｜"
BLOCK = "tool_calls"
EFFORTS = {None: "", "low": "", "high": "[hard]", "max": "[hardest]"}


def parameter(key, value):
    flag, inside = ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
    return f'<{MARK}parameter name="{key}" string="{flag}">{inside}</{MARK}parameter>'


def block(calls):
    lines = [f"<{MARK}{BLOCK}>"]
    for function in (call["function"] for call in calls):
        try:
            arguments = json.loads(function["arguments"])
        except (TypeError, ValueError):  # an object is garbled without an error
            arguments = {"arguments": function["arguments"]}
        parameters = "\n".join(parameter(*each) for each in arguments.items())
        lines += [f'<{MARK}invoke name="{function["name"]}">', parameters, f"</{MARK}invoke>"]
    return "\n".join([*lines, f"</{MARK}{BLOCK}>"])


def encode_messages(messages, thinking_mode, drop_thinking=True, reasoning_effort=None):
    """Results are the user's words, and nothing counts them."""
    messages = copy.deepcopy(messages)
    thinks = thinking_mode == "thinking"
    keeps_all = not drop_thinking or any(message.get("tools") for message in messages)
    asks = [message["role"] in ("user", "tool") for message in messages]
    last_question = max((at for at, each in enumerate(asks) if each), default=-1)
    text = EFFORTS[reasoning_effort] * thinks
    for at, message in enumerate(messages):
        shows_thinking = thinks and (keeps_all or at >= last_question)
        if message["role"] == "system":
            text += message["content"] + (json.dumps(message["tools"]) if message.get("tools") else "")
        elif asks[at]:
            text += "\n\n" if at and asks[at - 1] else "[user]"
            text += message["content"] if message["role"] == "user" else f"[result]{message['content']}[end]"
            if at + 1 == len(messages) or messages[at + 1]["role"] == "assistant":
                text += "<｜Assistant｜>" + ("<think>" if shows_thinking else "</think>")
        else:
            text += (message.get("reasoning_content", "") + "</think>") * shows_thinking + message["content"]
            text += f"\n\n{block(message['tool_calls'])}[end]" if message.get("tool_calls") else "[end]"
    return text
