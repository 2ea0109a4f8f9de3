"""The flags of SGLang and vLLM that mean something here."""

import logging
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
MODEL_PATH = "--model-path"  # stands for the positional MODEL
FP8_CACHES = ("fp8_e4m3", "fp8_e5m2")

logger = logging.getLogger(__name__)


def aliases_of(flag: str) -> list[str]:
    return [theirs for theirs, ours in RENAMED.items() if ours == flag]


def add_layout_switches(parser: ArgumentParser) -> None:
    for name in ("--enable-dp-attention", "--enable-expert-parallel"):
        parser.add_argument(name, action="store_true", help=SUPPRESS)


def apply_layout_switches(args: Namespace, options: dict[str, Any]) -> None:
    tp = options.get("tp", 1)
    dp = options.get("dp", 1)
    if getattr(args, "enable_dp_attention", False):
        if tp % dp:
            raise EngineError(f"with --enable-dp-attention, --tp {tp} counts all ranks, and --dp {dp} must divide it")
        options["tp"] = tp = tp // dp
    if getattr(args, "enable_expert_parallel", False):
        options.setdefault("ep", tp * dp)


def apply_fp8_caches(options: dict[str, Any]) -> None:
    if options.get("kv_dtype") in FP8_CACHES:
        logger.warning("%s means --kv-dtype fp8, the one 8-bit cache there is", options["kv_dtype"])
        options["kv_dtype"] = "fp8"
