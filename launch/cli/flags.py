"""The flags that several commands share, and the kinds of value that flags take."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from typing import Any

import msgspec

from latentserve.errors import EngineError
from latentserve.launch.options import Options
from latentserve.params import SamplingParams

from .aliases import FP8_CACHES, add_layout_switches, aliases_of, apply_fp8_caches, apply_layout_switches

# The headings in --help. An option that is not named here goes under "engine".
GROUPS = {
    "layout": {"tp", "dp", "ep", "moe_dispatch", "dense_tp", "redundant_experts", "device", "share_gpu"},
    "model": {"dtype", "load_format", "quantize", "kv_dtype", "draft_tokens", "trust_remote_code", "chat_template"},
    "capacity": {"max_model_len", "max_running", "max_queue", "max_step_tokens", "kv_tokens", "memory_fraction"},
    "failures": {"max_restarts", "step_timeout", "start_timeout", "drain_timeout"},
    "connections": {"endpoint", "insecure", "allow_admin", "http_port", "http_host", "api_key", "served_model_name",
                    "ignore_fields"},
    "logging": {"log_level", "log_format", "log_text"},
}  # fmt: skip


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def span(text: str) -> range:
    """`100-1024`, with both ends, or `512`."""
    ends = text.split("-", 1)
    if not all(end.isdecimal() for end in ends) or not 0 < int(ends[0]) <= int(ends[-1]):
        raise ArgumentTypeError(f"{text!r} is not a length like 512, or a range like 100-1024")
    return range(int(ends[0]), int(ends[-1]) + 1)


def add_engine_flags(parser: ArgumentParser, names: Collection[str] = Options.__struct_fields__) -> None:
    """The command's function then gets the options that were given, as its second argument."""
    parser.set_defaults(takes_options=True)
    groups = {title: parser.add_argument_group(title) for title in (*GROUPS, "engine")}
    schema = msgspec.json.schema(Options)["$defs"]["Options"]["properties"]
    for name in names:
        field = schema[name]
        kind = next((entry for entry in field.get("anyOf", ()) if entry.get("type") != "null"), field)
        how: dict[str, Any]
        if name == "kv_dtype":
            how = {"choices": [*kind["enum"], *FP8_CACHES], "metavar": f"{{{','.join(kind['enum'])}}}"}
        elif name in ("served_model_name", "ignore_fields"):
            how = {"nargs": "+", "metavar": field["title"]}
        elif "enum" in kind:
            how = {"choices": kind["enum"], "type": str.lower if name == "log_level" else type(kind["enum"][0])}
        elif kind["type"] == "boolean":
            how = {"action": "store_true"}
        else:
            convert, metavar = {"integer": (int, "N"), "number": (float, "X"), "string": (str, "ADDRESS")}[kind["type"]]
            how = {"type": convert, "metavar": field.get("title", metavar)}
        group = groups[next((title for title, members in GROUPS.items() if name in members), "engine")]
        group.add_argument(flag(name), *aliases_of(flag(name)), default=SUPPRESS, help=field["description"], **how)
    if "tp" in names:
        add_layout_switches(parser)


def engine_options(args: Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(args).items() if name in Options.__struct_fields__}
    apply_fp8_caches(options)
    types = {field.name: field.type for field in msgspec.structs.fields(Options)}
    for name, value in options.items():
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise EngineError(f"{flag(name)} {value}: {error}") from None
    apply_layout_switches(args, options)
    return options


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-tokens", type=int, metavar="N", help="the longest answer (default: the rest of the context)"
    )
    group.add_argument("--temperature", type=float, default=0.0, metavar="X", help="0, the default, is greedy")
    group.add_argument("--top-p", type=float, default=1.0, metavar="X", help="keep the likeliest tokens with this mass")
    group.add_argument("--top-k", type=int, default=0, metavar="N", help="keep the N likeliest tokens")
    group.add_argument("--seed", type=int, metavar="N", help="the sampling seed (default: a new one each time)")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")


def sampling_params(args: Namespace) -> SamplingParams:
    return SamplingParams(
        **{name: value for name, value in vars(args).items() if name in SamplingParams.__struct_fields__}
    )
