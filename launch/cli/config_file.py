"""`--config FILE`: flags as a YAML mapping, as vLLM and SGLang take them."""

import json
import re
from argparse import Namespace
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from latentserve.errors import HALF_A_PAIR
from latentserve.models.loading.files import read_text

from .command import Command, UsageError
from .peers import advice_for, refusal
from .values import json_object

MODEL_KEYS = ("--model", "--model-path")


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), "-+.0123456789")


def read_config_file(command: Command, file: str) -> tuple[str | None, Namespace]:
    """MODEL, if the file names it, and the flags.

    Each value is read as if it were typed after its flag, so `revision: 0123` and `api-key: no` stay text.
    """
    try:
        text = read_text(Path(file).expanduser())
        root = yaml.compose(text.expandtabs() if text.startswith("{") else text, _Loader)  # JSON may indent with tabs
    except OSError as error:
        raise UsageError(f"--config: cannot read {file}: {error.strerror}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        problem = " ".join(re.sub(r'in "<unicode string>", |:\n.*\n *\^', "", str(error)).split())
        raise UsageError(f"--config: {file} is not YAML in UTF-8 or UTF-16: {problem}") from None
    if not isinstance(root, MappingNode):
        raise UsageError(f"--config: {file} must hold lines like `max-model-len: 4096`")
    model = None
    args = Namespace()
    lines: dict[str, int] = {}  # of the flags so far
    for key, node in root.value:
        line = key.start_mark.line + 1
        try:
            name = "--" + _text(key).removeprefix("--").replace("_", "-")
            name = MODEL_KEYS[0] if name in MODEL_KEYS else command.full_name(name) or name
            if name in lines:
                raise UsageError(f"line {lines[name]} sets {name} already")
            lines[name] = line
            if node.tag.endswith(":null"):
                continue
            if name in MODEL_KEYS:
                model = _text(node)
            else:
                command.parser.parse_args(_as_words(command, name, node), args)
        except UsageError as error:
            raise UsageError(f"{file}, line {line}: {error}") from None
    return model, args


def _as_words(command: Command, name: str, node: Node) -> list[str]:
    action = command.flags.get(name)
    if name == "--config":
        raise UsageError("one file cannot name another")
    if not action:
        if advice_for(name) and isinstance(node, ScalarNode) and node.value.lower() == "false":
            return []  # a feature that we lack, turned off
        raise UsageError(refusal(command, [name]))
    if action.nargs == 0:
        opposite = command.full_name(f"--no{name[1:]}")
        return [name] if _is_true(node) else [opposite] if opposite else []
    if isinstance(node, MappingNode) and action.type is json_object:
        return [f"{name}={_as_json(node)}"]
    if isinstance(node, SequenceNode) and action.nargs == "+":
        return [name, *map(_text, node.value)] if node.value else []
    if isinstance(node, SequenceNode) and (name == "--stop" or len(node.value) == 1):
        return [f"{name}={_text(each)}" for each in node.value]
    return [f"{name}={_text(node)}"]


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise UsageError("this takes one value")
    if not node.style and node.start_mark.line != node.end_mark.line:
        raise UsageError(f"the value runs on to line {node.end_mark.line + 1}; is that indented by mistake?")
    try:  # JSON escapes an emoji as two halves, which YAML leaves apart
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise UsageError(f"the value {HALF_A_PAIR}") from None
    return text.removesuffix("\n") if node.style in ("|", ">") else text


def _is_true(node: Node) -> bool:
    truths = _Loader.bool_values | {"1": True, "0": False}
    if (text := _text(node)).lower() not in truths:
        raise UsageError(f"{text!r} is not true or false")
    return truths[text.lower()]


def _as_json(node: MappingNode) -> str:
    try:
        return json.dumps(_Loader("").construct_document(node))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UsageError(f"this is not JSON's kind of value: {error}") from None
