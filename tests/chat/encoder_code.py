"""The chat encoder of the test checkpoints: small code with the interface and the habits of DeepSeek-V3.2's."""

import json
import os
from pathlib import Path

if "REMOTE_CODE_MARK" in os.environ:
    Path(os.environ["REMOTE_CODE_MARK"]).touch()

MARK = "｜DSML｜"


def element(tag, attributes, inside):
    return f"<{MARK}{tag}{attributes}>{inside}</{MARK}{tag}>"


def invoke(function):
    lines = []
    for key, value in json.loads(function["arguments"]).items():  # it takes only the text of an object
        is_text = isinstance(value, str)
        inside = value if is_text else json.dumps(value, ensure_ascii=False)
        lines.append(element("parameter", f' name="{key}" string="{json.dumps(is_text)}"', inside))
    return element("invoke", f' name="{function["name"]}"', "\n" + "\n".join(lines) + "\n")


def is_in_last_round(messages, at):
    """Its cost for a whole chat is quadratic."""
    return "user" not in [message["role"] for message in messages[at + 1 :]]


def encode_messages(messages, thinking_mode, drop_thinking=True):
    text, owed = "", 0
    for at, message in enumerate(messages):
        thinks = is_in_last_round(messages, at) and thinking_mode == "thinking"
        opening = "<think>" if thinks else "</think>"
        if message["role"] == "system":
            text += message["content"] + (json.dumps(message["tools"]) if message.get("tools") else "")
        elif message["role"] == "user":
            text += f"[user]{message['content']}<｜Assistant｜>{opening}"
        elif message["role"] == "tool":
            assert owed, "a result without a call"
            owed -= 1
            text += f"[result]{message['content']}[end]{'' if owed else opening}"
        else:
            calls = [invoke(call["function"]) for call in message.get("tool_calls", ())]
            owed = len(calls)
            text += (message.get("reasoning_content", "") + "</think>" if thinks else "") + message["content"]
            text += "\n\n" + element("function_calls", "", "\n" + "\n".join(calls) + "\n") if calls else ""
            text += "[end]"
    return text
