"""From the words of a command line to a command's arguments."""

import re
from argparse import Namespace
from collections.abc import Collection

from .command import Command, UsageError
from .commands import all_commands
from .config_file import MODEL_KEYS, read_config_file
from .flags import LISTS
from .peers import add_peer_flags, refusal, translate_nodes


def parse(words: list[str]) -> Namespace:
    overview, commands = all_commands()
    name, rest = _split_command(words, commands)
    parser = commands[name].parser if name else overview
    try:
        if name:
            return _parse_command(commands[name], rest)
        overview.parse_args(words[:1])  # prints the help or the version, or says what is wrong
        overview.error("the first word must be a command")
    except UsageError as error:
        parser.complain(error)


def _split_command(words: list[str], names: Collection[str]) -> tuple[str, list[str]]:
    """The command's name, and the words after it. argparse has no sub-commands beside a positional, `bench`'s MODEL."""
    if len(words) > 1 and " ".join(words[:2]) in ("bench host", "bench kernels", "bench collectives"):
        return " ".join(words[:2]), words[2:]
    for at, word in enumerate(words if words[:1] == ["bench"] else []):
        name, _, address = word.partition("=")
        if name == "--endpoint":
            return "bench --endpoint", [*words[1:at], *filter(None, [address]), *words[at + 1 :]]
    return (words[0], words[1:]) if words and words[0] in names else ("", words)


def _parse_command(command: Command, words: list[str]) -> Namespace:
    add_peer_flags(command)
    words = _with_model_first(command, list(command.spelt_out(words)))
    args, rest = command.parser.parse_known_args(words)
    from_file_lists: dict[str, int] = {}  # how many uses of each came from the file
    if (file := getattr(args, "config", None)) is not None:
        model, from_file = read_config_file(command, file)
        from_file_lists = {name: len(getattr(from_file, name, ())) for name in LISTS}
        args, rest = command.parser.parse_known_args(words, from_file)
        if model and "model" in args and args.model == command.parser.get_default("model"):
            args.model = model
    _take_late_positionals(command, args, rest)
    if command.name == "serve":
        _settle_lists(args, from_file_lists)
        translate_nodes(args)
    if "--model" not in command.flags and getattr(args, "model", "") is None:
        raise UsageError("the following arguments are required: MODEL")
    return args


def _with_model_first(command: Command, words: list[str]) -> list[str]:
    """The value of --model or --model-path is the first positional."""
    for at, word in enumerate(words[: words.index("--")] if "--" in words else words):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") in MODEL_KEYS and name not in command.flags:
            if equals:
                return [value, *words[:at], *words[at + 1 :]]
            if at + 1 == len(words):
                raise UsageError(f"argument {name}: expected one argument")
            return [words[at + 1], *words[:at], *words[at + 2 :]]
    return words


def _take_late_positionals(command: Command, args: Namespace, rest: list[str]) -> None:
    """argparse leaves over the positionals that come after a flag, and prompts such as `-1x`."""
    split = rest.index("--") if "--" in rest else len(rest)
    late = rest[:split] + rest[split + 1 :]
    if unknown := [word.partition("=")[0] for word in rest[:split] if re.fullmatch(r"--?[A-Za-z]\S*", word)]:
        raise UsageError(refusal(command, unknown))
    if command.name == "generate":
        args.prompts = [*args.prompts, *late]
    elif command.name == "demo" and all(word.isdecimal() for word in late):
        args.numbers = [*args.numbers, *map(int, late)]
    elif rest:
        raise UsageError(f"unrecognized arguments: {' '.join(rest)}")


def _settle_lists(args: Namespace, from_file: dict[str, int]) -> None:
    """Each use of these flags took all the words after it, and the last of them may be MODEL."""
    for use in (use for name in LISTS for use in getattr(args, name, [])[from_file.get(name, 0) :]):
        if args.model is None and len(use) > 1:
            args.model = use.pop()
    if "served_model_name" in args:
        names = args.served_model_name[-1]
        args.served_model_name = names if len(names) > 1 else names[0]
    if "ignore_fields" in args:
        args.ignore_fields = [field for use in args.ignore_fields for field in use]
