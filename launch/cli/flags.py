"""The flags that several commands share."""

from argparse import SUPPRESS, ArgumentTypeError, Namespace
from collections.abc import Collection
from typing import Any

import msgspec

from latentserve.errors import EngineError
from latentserve.launch.options import Options
from latentserve.models.loading.methods import METHODS
from latentserve.params import SamplingParams

from .command import Command, MergeJson
from .peer_flags import FP8_CACHES, QUANTIZATIONS, SYNONYMS, WIDE_CACHES
from .peers import translate_options
from .values import json_object, tokens, tokens_or_auto

# The headings in --help. An option that is not named here goes under "engine".
GROUPS = {
    "layout": {"tp", "dp", "ep", "moe_dispatch", "dense_tp", "redundant_experts", "collectives", "device", "share_gpu"},
    "overlap": {"two_batch_overlap", "overlap_min_tokens"},
    "files": {"revision", "download_dir", "tokenizer", "hf_overrides", "load_format", "trust_remote_code"},
    "model": {"dtype", "quantize", "quantization", "kv_dtype", "draft_tokens"},
    "requests": {"chat_template", "split_special_tokens", "ignore_fields"},
    "capacity": {"max_model_len", "max_running", "max_queue", "max_step_tokens", "kv_tokens", "memory_fraction"},
    "failures": {"max_restarts", "step_timeout", "start_timeout", "drain_timeout"},
    "connections": {"endpoint", "insecure", "allow_admin", "http_port", "http_host", "api_key", "served_model_name"},
    "logging": {"log_level", "log_format", "log_text"},
}
LISTS = ("served_model_name", "ignore_fields")  # only `serve` takes several words for them: it has no prompts
DIVIDED = ("tp", "dp", "max_running", "max_step_tokens")  # SGLang's flags do arithmetic on these
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _format_name(text: str) -> str:
    if QUANTIZATIONS.get(text, text) not in METHODS:
        raise ArgumentTypeError(f"the format {text} is not supported; these are: {', '.join(METHODS)}")
    return text


def _how_to_read(name: str, field: dict[str, Any]) -> dict[str, Any]:
    """argparse's arguments for the option with the JSON schema `field`."""
    kind = next((entry for entry in field.get("anyOf", ()) if entry.get("type") != "null"), field)
    match name:
        case "kv_dtype":
            return {"choices": [*kind["enum"], *FP8_CACHES, *WIDE_CACHES], "metavar": "{auto,fp8}"}
        case "quantization":
            return {"type": _format_name, "metavar": "fp8"}
        case "hf_overrides":
            return {"type": json_object, "action": MergeJson, "metavar": "JSON"}
        case "max_model_len":
            return {"type": tokens_or_auto, "metavar": "N"}
        case "max_step_tokens" | "kv_tokens":
            return {"type": tokens, "metavar": "N"}
    if synonyms := SYNONYMS.get(name):
        return {"choices": kind["enum"], "type": lambda text: synonyms.get(text, text)}
    if "enum" in kind:
        return {"choices": kind["enum"], "type": str.lower if name == "log_level" else type(kind["enum"][0])}
    if kind["type"] == "boolean":
        return {"action": "store_true"}
    convert, metavar = {"integer": (int, "N"), "number": (float, "X")}.get(kind["type"], (str, "ADDRESS"))
    return {"type": convert, "metavar": field.get("title", metavar)}


def add_engine_flags(command: Command, names: Collection[str] = Options.__struct_fields__) -> None:
    """The command's function then gets the options that were given, as its second argument."""
    command.parser.set_defaults(takes_options=True)
    if "tp" in names:
        command.add("--config", metavar="FILE", help="YAML with flags as keys; the command line overrides it")
    groups = {title: command.group(title) for title in (*GROUPS, "engine")}
    schema = msgspec.json.schema(Options)["$defs"]["Options"]["properties"]
    for name in names:
        how = _how_to_read(name, schema[name])
        if name in LISTS and command.name == "serve":
            how |= {"nargs": "+", "action": "append"}
        add = groups[next((title for title, members in GROUPS.items() if name in members), "engine")]
        add(flag(name), default=SUPPRESS, help=schema[name]["description"], **how)


def engine_options(args: Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(args).items() if name in Options.__struct_fields__}
    _check({name: int(options[name]) for name in DIVIDED if name in options})
    translate_options(args, options)
    _check(options)
    return options


def _check(options: dict[str, Any]) -> None:
    types = {field.name: field.type for field in msgspec.structs.fields(Options)}
    for name, value in options.items():
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise EngineError(f"{flag(name)} {value}: {error}") from None


def add_sampling_flags(command: Command) -> None:
    group = command.group("sampling")

    def add(name: str, meaning: str, **how: Any) -> None:
        group(name, default=SUPPRESS, help=meaning, **how)

    add("--max-tokens", "the longest answer (default: the rest of the context)", type=int, metavar="N")
    add("--temperature", "0, the default, is greedy", type=float, metavar="X")
    add("--top-p", "keep the likeliest tokens with this mass", type=float, metavar="X")
    add("--top-k", "keep the N likeliest tokens", type=int, metavar="N")
    add("--seed", "the sampling seed (default: a new one each time)", type=int, metavar="N")
    add("--stop", "end the answer before this; may be repeated", action="append", metavar="TEXT")


def typed_sampling(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in SAMPLING}


def sampling_params(args: Namespace) -> SamplingParams:
    return msgspec.structs.replace(SamplingParams(temperature=0.0), **typed_sampling(args))
