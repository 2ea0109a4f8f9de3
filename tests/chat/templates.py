"""Small chat templates with the habits of the published ones, and answers in each format."""

import json

from tests.http import templates
from tests.http.templates import written_thinking

__all__ = ["FORMAT_NAMES", "MARKUP_NAMES", "MARKUP_TEMPLATES", "TEMPLATES", "written_calls", "written_thinking"]

FORMAT_NAMES = {
    "deepseek-v3": "DeepSeek",
    "deepseek-v3.1": "DeepSeek",
    "kimi": "Kimi-K2",
    "longcat": "LongCat",
    "granite": "Granite-3",
    "gigachat": "GigaChat-3",
    "hermes": "Hermes",
}

# It prints the ids that it is given, needs every key of a tool, and opens the thinking when asked to.
_KIMI = (
    "{% for t in tools or [] %}{{ '' + t.function.description }}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson(separators=(', ', ': ')) }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think>' if thinking }}{% endif %}"
)
# As V3's and R1's: only a chat's first call opens the section, and only later ones close it. It always opens the
# thinking, and shows only the last system message.
_GARBLING = (
    "{% set seen = namespace(call=false, system='') %}"
    "{% for m in messages if m.role == 'system' %}{% set seen.system = m.content %}{% endfor %}{{ seen.system }}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ '' if seen.call else '<｜tool▁calls▁begin｜>' }}"
    "{{ '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.function.name + '\\n```json\\n' + c.function.arguments }}"
    "{{ '\\n```<｜tool▁call▁end｜>' }}{{ '<｜tool▁calls▁end｜>' if seen.call }}{% set seen.call = true %}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"
    "{{ '[assistant]<think>\\n' if add_generation_prompt }}"
)
_TURNS = "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}[assistant]"
_ENVELOPE = """{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}"""
TEMPLATES = templates.TEMPLATES | {
    "deepseek-v3": _GARBLING,
    "kimi": _KIMI,
    "granite": "{{ 'Call with <|tool_call|>. ' if tools }}" + _TURNS.replace("CALLS", ""),  # it shows no calls
    "gigachat": _TURNS.replace(  # it shows a turn's first call alone
        "CALLS",
        "{% for c in (m.tool_calls or [])[:1] %}<|message_sep|>\n\n{{ 'function call' }}<|role_sep|>\n"
        f"{_ENVELOPE}{{% endfor %}}",
    ),
    "hermes": _TURNS.replace(
        "CALLS",
        f"{{% for c in m.tool_calls %}}{{{{ '\\n' if not loop.first }}}}<tool_call>\n{_ENVELOPE}\n</tool_call>"
        "{% endfor %}",
    ),
}

# Arguments in markup. As GLM's: it wants them as a dict, and opens the thinking unless that is turned off.
_GLM = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '' if loop.first else '¶' }}<tool_call>{{ c.function.name }}¶"
    "{% for key, value in c.function.arguments.items() %}<arg_key>{{ key }}</arg_key>¶"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>¶{% endfor %}</tool_call>{% endfor %}"
    "{% endfor %}[assistant]{{ '</think>' if enable_thinking is false else '<think>' }}"
)
MARKUP_TEMPLATES = {"glm": _GLM.replace("¶", ""), "glm-4.5": _GLM.replace("¶", "\n")}
MARKUP_NAMES = {"glm": "GLM", "glm-4.5": "GLM", "dsml": "DSML", "dsml-v4": "DSML-V4"}
DSML_BLOCKS = {"dsml": "function_calls", "dsml-v4": "tool_calls"}  # these have code in place of a template


def _written_in_markup(form, calls):
    end = "\n" if form == "glm-4.5" else ""
    bodies = []
    for name, arguments in calls:
        elements = ""
        for key, value in json.loads(arguments).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            elements += f"<arg_key>{key}</arg_key>{end}<arg_value>{text}</arg_value>{end}"
        bodies.append(f"<tool_call>{name}{end}{elements}</tool_call>")
    return end.join(bodies)


def _written_in_dsml(block, calls):
    text = f"<｜DSML｜{block}>\n"
    for name, arguments in calls:
        text += f'<｜DSML｜invoke name="{name}">\n'
        for key, value in json.loads(arguments).items():
            flag, inside = (
                ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
            )
            text += f'<｜DSML｜parameter name="{key}" string="{flag}">{inside}</｜DSML｜parameter>\n'
        text += "\n" * (arguments == "{}") + "</｜DSML｜invoke>\n"
    return text + f"</｜DSML｜{block}>"


def written_calls(form, calls):
    """`calls`, pairs of a name and arguments in JSON, as a model of that form writes them."""
    if form in DSML_BLOCKS:
        return _written_in_dsml(DSML_BLOCKS[form], calls)
    if form in MARKUP_NAMES:
        return _written_in_markup(form, calls)
    bodies = [f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}' for name, arguments in calls]
    if form == "granite":
        return f"<|tool_call|>[{', '.join(bodies)}]"
    if form == "gigachat":
        return "".join(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{body}" for body in bodies)
    if form == "hermes":
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
    return templates.written_calls(form, calls)
