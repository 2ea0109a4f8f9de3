"""`latentserve bench`: starts an engine and measures the rows on it."""

import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from latentserve.errors import EngineError
from latentserve.launch.engine import Engine
from latentserve.launch.options import checked_options

from .checkpoints import CONFIGS, write_checkpoint
from .report import Report, checked_rows
from .workloads import ROWS, Timer, default_rows


def bench(args: Namespace, options: dict[str, Any]) -> None:
    names = checked_rows(args.rows or default_rows(args.model), ROWS)
    on_gpu = checked_options(options).device != "cpu" and torch.cuda.is_available()
    report = Report(
        args.json,
        model=args.model,
        options={name: value for name, value in options.items() if name != "api_key"},
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        versions={package: version(package) for package in ("torch", "triton")},
    )
    with ExitStack() as cleanup:
        model = args.model
        if model in CONFIGS:
            if not on_gpu:
                raise EngineError(f"the generated {model} needs a GPU; on the CPU, try `latentserve bench demo`")
            model = args.checkpoint_dir or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="latentserve-"))
            print(f"preparing {args.model} in {model}", file=sys.stderr)
            draft_layer = {"num_nextn_predict_layers": 1} if options.get("draft_tokens") else {}
            write_checkpoint(CONFIGS[args.model] | draft_layer, Path(model))
        start = time.perf_counter()
        engine = cleanup.enter_context(Engine(model, **options))
        report.record("ready_s", [time.perf_counter() - start], "seconds from the start to a warm engine")
        timer, context = Timer(engine), engine.stats().max_model_len
        for name in names:
            row = ROWS[name]
            if row.context > context:
                report.skip(name, f"needs a context of {row.context} tokens")
            else:
                if sys.stdout.isatty():  # a row can take minutes, and its figure overwrites this
                    print(f"{name:<22}{'measuring':>12}", end="\r", flush=True)
                row.warm_up(timer)
                report.record(name, [row.measure(timer) for _ in range(args.runs)], row.summary)
