"""Small chat templates with the habits of the published ones, and answers in each format."""

import json

from tests.http import templates
from tests.http.templates import written_thinking

__all__ = ["FORMAT_NAMES", "written_calls", "written_thinking"]

FORMAT_NAMES = {
    "deepseek-v3": "DeepSeek",
    "deepseek-v3.1": "DeepSeek",
    "kimi": "Kimi-K2",
    "longcat": "LongCat",
    "granite": "Granite-3",
    "gigachat": "GigaChat-3",
    "hermes": "Hermes",
}


def written_calls(form, calls):
    """`calls`, pairs of a name and arguments in JSON, as a model of that form writes them."""
    bodies = [f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}' for name, arguments in calls]
    if form == "granite":
        return f"<|tool_call|>[{', '.join(bodies)}]"
    if form == "gigachat":
        return "".join(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{body}" for body in bodies)
    if form == "hermes":
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
    return templates.written_calls(form, calls)
