"""The flags of SGLang and vLLM that mean something here."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from latentserve.errors import EngineError

RENAMED = {
    "--tp-size": "--tp",
    "--tensor-parallel-size": "--tp",
    "--dp-size": "--dp",
    "--data-parallel-size": "--dp",
    "--ep-size": "--ep",
    "--context-length": "--max-model-len",
    "--max-running-requests": "--max-running",
    "--max-num-seqs": "--max-running",
    "--chunked-prefill-size": "--max-step-tokens",
    "--max-num-batched-tokens": "--max-step-tokens",
    "--kv-cache-dtype": "--kv-dtype",
    "--gpu-memory-utilization": "--memory-fraction",
    "--host": "--http-host",
    "--port": "--http-port",
}
FP8_CACHES = ("fp8_e4m3", "fp8_e5m2")


def in_own_words(words: list[str]) -> list[str]:
    """`words` start with the command. The value of `--model-path` becomes its first positional."""
    end = words.index("--") if "--" in words else len(words)
    own: list[str] = []
    for word in words[:end]:
        name, equals, value = word.partition("=")
        if name in ("--kv-cache-dtype", "--model-path") and equals:
            own += [RENAMED.get(name, name), value]
        else:
            own.append(RENAMED.get(name, name) + equals + value)
    for at, (name, value) in enumerate(zip(own, own[1:], strict=False)):  # noqa: RUF007 (the list changes)
        if name == "--kv-dtype" and value in FP8_CACHES:
            print(f"latentserve: note: {value} means --kv-dtype fp8, the one 8-bit cache there is", file=sys.stderr)
            own[at + 1] = "fp8"
    if "--model-path" in own[1:-1]:
        at = own.index("--model-path", 1)
        own = [own[0], own[at + 1], *own[1:at], *own[at + 2 :]]
    return own + words[end:]


def add_layout_switches(parser: ArgumentParser) -> None:
    for name in ("--enable-dp-attention", "--enable-expert-parallel"):
        parser.add_argument(name, action="store_true", help=SUPPRESS)


def apply_layout_switches(args: Namespace, options: dict[str, Any]) -> None:
    tp, dp = options.get("tp", 1), options.get("dp", 1)
    if getattr(args, "enable_dp_attention", False):
        if tp % dp:
            raise EngineError(f"with --enable-dp-attention, --tp {tp} counts all ranks, and --dp {dp} must divide it")
        options["tp"] = tp = tp // dp
    if getattr(args, "enable_expert_parallel", False):
        options.setdefault("ep", tp * dp)
