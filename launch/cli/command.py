"""One command's parser. argparse gets each flag under its full name; the other spellings are resolved here."""

import json
import re
import shutil
import textwrap
from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from .values import json_object, merged

# The flags of 0.1.0. An abbreviation that fits one of them keeps its meaning as others are added.
FIRST_FLAGS = """
    --nnodes --node-rank --dist-init-addr --tp --dp --ep --moe-dispatch --dense-tp --redundant-experts --device
    --share-gpu --dtype --quantize --kv-dtype --trust-remote-code --draft-tokens --chat-template --max-model-len
    --max-running --max-step-tokens --kv-tokens --memory-fraction --max-queue --max-restarts --step-timeout
    --start-timeout --drain-timeout --endpoint --insecure --allow-admin --http-port --http-host --api-key
    --served-model-name --page-size --deterministic --no-prefix-cache --no-cuda-graphs --enable-dp-attention
    --enable-expert-parallel --watch --json --interval --input --output --max-tokens --temperature --top-p --top-k
    --seed --stop --system --gpus --gpu-memory --gpus-per-node --memory-rate --batch --context --reference --layers
    --tolerance --mean-tolerance --rows --runs --checkpoint-dir --rate --concurrency --requests --prompt-tokens
    --output-tokens --help
""".split()  # noqa: SIM905
FLAG = re.compile(r"-[A-Za-z]\S*|--[A-Za-z][^\s=]*(=.*)?", re.DOTALL)


class UsageError(Exception):
    pass


class Parser(ArgumentParser):
    def __init__(self, description: str, examples: list[str], **settings: Any) -> None:
        super().__init__(
            description=textwrap.fill(description, max(40, shutil.get_terminal_size().columns - 2)),
            epilog="examples:" + "".join(f"\n  latentserve {example}" for example in examples),
            formatter_class=RawDescriptionHelpFormatter,
            **settings,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def complain(self, message: object) -> NoReturn:
        self.exit(2, f"latentserve: error: {message} (see `{self.prog} --help`)\n")


class MergeJson(Action):
    """For a flag that takes a JSON object, whole or as `--flag.key value`."""

    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, option_string: str | None = None) -> None:
        setattr(args, self.dest, merged(getattr(args, self.dest, {}), values))


class Command:
    def __init__(self, commands: Any, usage: str, function: str, summary: str, *examples: str) -> None:
        """`usage` is the name, in lower case, and the positionals. `function` is `module:name` in `launch`."""
        self.name = re.split(r" [A-Z\[]", usage)[0]
        self.parser: Parser = commands.add_parser(
            self.name,
            usage=f"latentserve {usage} [flags]",
            help=summary,
            description=summary,
            examples=examples,
            allow_abbrev=False,
        )
        self.parser.set_defaults(
            command=self.name, function=function, takes_options=False, complain=self.parser.complain
        )
        self.flags: dict[str, Action] = {}
        self.aliases: dict[str, str] = {}  # these and hidden flags cannot be abbreviated
        self.listed = ["--help"]
        self.add = partial(self.add_to, self.parser)

    def add_to(self, container: Any, name: str, **how: Any) -> None:
        action = container.add_argument(name, **how)
        if name.startswith("-"):
            self.flags[name] = action
            if action.help != SUPPRESS:
                self.listed.append(name)

    def group(self, title: str) -> Callable[..., None]:
        """`add`, under a heading."""
        return partial(self.add_to, self.parser.add_argument_group(title))

    def add_hidden(self, name: str, **how: Any) -> None:
        self.add(name, help=SUPPRESS, default=SUPPRESS, **how)

    def full_name(self, name: str) -> str | None:
        name = name.replace("_", "-")
        name = self.aliases.get(name, name)
        return name if name.partition("=")[0] in self.flags else None

    def spelt_out(self, words: list[str]) -> Iterator[str]:
        """argparse never takes a word that looks like a flag for a value, so each can be looked at alone."""
        rest = iter(words)
        for word in rest:
            if word == "--":
                yield from (word, *rest)
            elif not FLAG.fullmatch(word):
                yield word
            else:
                name, equals, value = word.partition("=")
                base, _, path = name.partition(".")
                if (
                    path
                    and (full := self.full_name(base))
                    and getattr(self.flags.get(full), "type", None) is json_object
                ):
                    yield f"{full}={_nested(path, value if equals else next(rest, None))}"
                else:
                    yield (self.full_name(name) or self._unabbreviated(name)) + equals + value

    def _unabbreviated(self, name: str) -> str:
        fitting = [flag for flag in self.listed if name.startswith("--") and flag.startswith(name)]
        fitting = [flag for flag in fitting if flag in FIRST_FLAGS] or fitting
        if len(fitting) > 1:
            raise UsageError(f"ambiguous option: {name} could match {', '.join(fitting)}")
        return fitting[0] if fitting else name


def _nested(path: str, text: str | None) -> str:
    if text is None:
        raise UsageError(f"the key {path} needs a value")
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    for key in reversed(path.split(".")):
        value = {key: value}
    return json.dumps(value)
