"""Reads a command line that was written for vLLM or SGLang."""

import difflib
import logging
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from latentserve.errors import EngineError

from .command import Command, MergeJson
from .peer_flags import FP8_CACHES, LACKING, MTP_ONLY, NEEDLESS, RENAMED, SHORT_FORMS, WIDE_CACHES
from .values import count, json_object, tokens

SGLANG_DRAFT_TOKENS = 3  # its default for DeepSeek's MTP layer
VLLM_MASTER_PORT = 29501
VLLM_RPC_PORT = 29550
GATHERING_BACKENDS = ("none", "naive", "allgather_reducescatter")

logger = logging.getLogger(__name__)


class _Total(int):
    """One of SGLang's limits, which its DP attention divides between the replicas."""


class _Noticed(Action):
    """`const` is the reason why the flag has no effect."""

    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, option_string: str | None = None) -> None:
        vars(args).setdefault("needless", {}).setdefault(self.const, []).append(option_string)


class _StaticFraction(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, option_string: str | None = None) -> None:
        args.memory_fraction = args.static_fraction = values


def _total(text: str) -> _Total:
    if text == "-1":
        raise ArgumentTypeError("there is always a limit; give a large one")
    return _Total(tokens(text))


def _dispatch(backend: str) -> str:
    return "gather" if backend in GATHERING_BACKENDS else "all-to-all"


def _only(name: str, values: list[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in values:
            raise ArgumentTypeError(f"{text} is not supported: {advice_for(name) or f'use {values[0]}'}")
        return text

    return check


def advice_for(name: str) -> str | None:
    name = SHORT_FORMS.get(name, name).replace("_", "-")
    return next((advice for pattern, advice in LACKING.items() if re.search(pattern, name)), None)


def refusal(command: Command, names: list[str]) -> str:
    """For flags that `command` lacks."""
    lines = [f"unrecognized arguments: {' '.join(names)}"]
    for name in names:
        near = difflib.get_close_matches(name, [*command.flags, *command.aliases], n=1, cutoff=0.85)
        advice = advice_for(name) if "--dp" in command.flags else None
        if advice:
            lines.append(f"{name}: {advice}")
        elif near:
            lines.append(f"{name}: did you mean {near[0]}?")
        elif "--dp" in command.flags:
            lines.append(f"{name}: nothing here corresponds to it; leave it out")
    return " | ".join(lines)


def add_peer_flags(command: Command) -> None:
    """Those that have a meaning for the flags that `command` has."""
    if "--dp" in command.flags:
        _add_translated(command)
        _add_needless(command)
        command.aliases |= {f"-O{level}": f"--optimization-level={level}" for level in range(4)}
    if "--nnodes" in command.flags:
        for name in ("--master-port", "--data-parallel-rpc-port", "--data-parallel-size-local"):
            command.add_hidden(name, type=count)
        command.add_hidden("--data-parallel-start-rank", type=int)
        command.add_hidden("--master-addr")
        command.add_hidden("--data-parallel-address")
        command.add_hidden("--headless", action="store_true")
    command.aliases |= {theirs: ours for theirs, ours in (RENAMED | SHORT_FORMS).items() if ours in command.flags}


def _add_translated(command: Command) -> None:
    add = command.add_hidden
    for name in ("--enable-dp-attention", "--enable-expert-parallel"):
        add(name, action="store_true")
        command.listed.append(name)  # 0.1.0 took their abbreviations
    add("--no-enable-expert-parallel", dest="enable_expert_parallel", action="store_false")
    add("--attn-dp-size", type=count)
    add("--max-running-requests", dest="max_running", type=_total)
    add("--chunked-prefill-size", dest="max_step_tokens", type=_total)
    add("--mem-fraction-static", action=_StaticFraction, type=float)
    add("--moe-a2a-backend", dest="moe_dispatch", type=_dispatch)
    add("--all2all-backend", dest="moe_dispatch", type=_dispatch)
    add("--disable-custom-all-reduce", dest="collectives", action="store_const", const="nccl")
    add("--enable-prefix-caching", action="store_false", dest="no_prefix_cache")
    add("--no-enforce-eager", action="store_false", dest="no_cuda_graphs")
    add("--cuda-graph-backend-decode", dest="no_cuda_graphs", type=lambda backend: backend == "disabled")
    add("--no-trust-remote-code", action="store_false", dest="trust_remote_code")
    add("--tokenizer-revision")
    add("--code-revision")
    add("--speculative-config", action=MergeJson, type=json_object)
    add("--spec-method")
    add("--spec-tokens", type=count)
    add("--speculative-algorithm", type=str.upper)
    add("--speculative-num-steps", type=count)
    add("--speculative-num-draft-tokens", type=count)


def _add_needless(command: Command) -> None:
    for reason, specs in NEEDLESS.items():
        for spec in specs.split():
            name, equals, values = spec.partition("=")
            how: dict[str, Any] = {"nargs": "+" if values == "..." else None if equals else 0}
            if name.endswith("-config") and not values:
                how["type"] = json_object  # which lets `--flag.key value` through
            elif values not in ("", "..."):
                how["type"] = _only(name, values.split("|"))
            for each in (name, f"--no{name[1:]}") if name.startswith("--enable") else (name,):
                if each not in command.flags:
                    command.add_hidden(each, action=_Noticed, const=reason, **how)


def translate_nodes(args: Namespace) -> None:
    """vLLM has two ways to span nodes. Both become --nnodes, --node-rank and --dist-init-addr."""
    given = vars(args)
    replicas = given.get("dp", 1)
    local = given.get("data_parallel_size_local", replicas)
    first = given.get("data_parallel_start_rank", 0)
    if replicas % local or first % local:
        args.complain(f"--data-parallel-size-local {local} must divide --dp and the start rank: nodes are equal")
    if local < replicas and args.nnodes == 1:
        args.nnodes = replicas // local
        args.node_rank = first // local
    host = given.get("master_addr") or given.get("data_parallel_address")
    port = given.get("master_port", VLLM_MASTER_PORT)
    if "master_addr" not in given:
        port = given.get("data_parallel_rpc_port", VLLM_RPC_PORT)
    if host and args.nnodes > 1:
        args.dist_init_addr = args.dist_init_addr or f"{host}:{port}"
        args.node_rank = args.node_rank or 0
    if given.get("headless") and not args.node_rank:
        args.complain("--headless is for the nodes after the first, and needs a --node-rank above 0")


def translate_options(args: Namespace, options: dict[str, Any]) -> None:
    """Changes `options` to what the peers' flags in `args` ask for, and logs the notices."""
    given = vars(args)
    _translate_layout(given, options)
    _translate_drafts(given, options)
    _translate_formats(options)
    for name in ("tokenizer_revision", "code_revision"):
        if name in given and given[name] != options.get("revision", "main"):
            raise EngineError(f"--{name.replace('_', '-')} must equal --revision; --tokenizer takes another folder")
    if "static_fraction" in given:
        logger.warning(
            "--mem-fraction-static is taken as --memory-fraction, which also covers activations and CUDA graphs. "
            "Without it the KV cache is usually larger"
        )
    if options.get("no_prefix_cache") is False:
        logger.warning("--enable-prefix-caching is not needed: that is the default")
    for reason, names in given.get("needless", {}).items():
        logger.warning("no effect from %s: %s", ", ".join(dict.fromkeys(names)), reason)


def _translate_layout(given: dict[str, Any], options: dict[str, Any]) -> None:
    """With SGLang's DP attention, --tp counts all ranks, and its two limits are for all replicas together."""
    tp = options.get("tp", 1)
    dp = options.get("dp", 1)
    replicas = 1  # that share the totals
    if given.get("attn_dp_size", 1) > 1:
        if dp > 1:
            raise EngineError("--dp-size beside --attn-dp-size asks for separate engines; start several servers")
        options["dp"] = dp = replicas = given["attn_dp_size"]
    elif given.get("enable_dp_attention"):
        replicas = dp
    if tp % replicas:
        raise EngineError(f"with DP attention, --tp {tp} counts all ranks, and --dp {dp} must divide it")
    if replicas > 1:
        options["tp"] = tp = tp // replicas
    for name, total in options.items():
        if isinstance(total, _Total):
            options[name] = max(1, total // replicas)
    if "enable_expert_parallel" in given:
        options.setdefault("ep", tp * dp if given["enable_expert_parallel"] else 1)


def _translate_drafts(given: dict[str, Any], options: dict[str, Any]) -> None:
    config = dict(given.get("speculative_config", {}))
    if config or "spec_method" in given:
        method = str(given.get("spec_method", config.pop("method", None) or "mtp")).lower()
        drafts = given.get("spec_tokens", config.pop("num_speculative_tokens", 1))
        if config.get("model") in (None, given["model"]):
            config.pop("model", None)
        if not method.endswith("mtp") or config:
            what = next(iter(config)) if method.endswith("mtp") else f"the method {method}"
            raise EngineError(f"--speculative-config: {what} is not supported: {MTP_ONLY}")
        options.setdefault("draft_tokens", int(drafts) if str(drafts).isdecimal() else drafts)
    elif algorithm := given.get("speculative_algorithm"):
        if algorithm not in ("EAGLE", "NEXTN"):
            raise EngineError(f"--speculative-algorithm {algorithm} is not supported: {MTP_ONLY}")
        verified = given.get("speculative_num_draft_tokens", SGLANG_DRAFT_TOKENS + 1)  # counts the sample too
        options.setdefault("draft_tokens", given.get("speculative_num_steps", verified - 1))
    elif given.keys() & {"spec_tokens", "speculative_num_steps", "speculative_num_draft_tokens"}:
        raise EngineError("a number of drafts needs --speculative-algorithm or --spec-method; or use --draft-tokens K")


def _translate_formats(options: dict[str, Any]) -> None:
    if (cache := options.get("kv_dtype")) in FP8_CACHES:
        logger.warning("%s means --kv-dtype fp8, the one 8-bit cache there is", cache)
        options["kv_dtype"] = "fp8"
    elif cache in WIDE_CACHES:
        logger.warning("%s means --kv-dtype auto: the cache has the type of --dtype", cache)
        options["kv_dtype"] = "auto"
    if options.get("quantization", "fp8") != "fp8":
        logger.warning("no effect from --quantization %s: the checkpoint decides", options.pop("quantization"))
