"""`latentserve bench`: starts an engine and measures the rows on it."""

import json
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
from latentserve.launch.options import OneRankOptions, Options, checked_options
from latentserve.models.loading.checkpoint import INDEX
from latentserve.models.loading.files import CODE_FILES, SMALL_FILES, find_model, read_json
from latentserve.runtime.settings import Settings

from ..lone_config import config_folder
from .checkpoints import write_checkpoint
from .report import Report, checked_rows
from .shapes import CONFIGS, DUMMY_ONLY
from .workloads import IDLE_ROWS, ROWS, Timer, default_rows


class _BenchEngine(Engine):
    @property
    def settings(self) -> Settings:
        return self._supervisor.settings


class _OneRankEngine(_BenchEngine):
    _options_type = OneRankOptions


def bench(args: Namespace, options: dict[str, Any]) -> None:
    rows = ROWS | IDLE_ROWS
    names = checked_rows(args.rows or default_rows(args.model), rows)
    checked = checked_options(options)
    on_gpu = checked.device != "cpu" and torch.cuda.is_available()
    report = Report(
        args.json,
        model=args.model,
        options={name: value for name, value in options.items() if name != "api_key"},
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        versions={package: version(package) for package in ("torch", "triton")},
    )
    with ExitStack() as cleanup:
        model, has_weights = _find_or_generate(args, checked, on_gpu, cleanup)
        if not has_weights:
            options = options | {"load_format": "dummy"}
        if options.get("load_format") == "dummy":
            report.note(f"{args.model} runs on dummy weights: seeded random ones, made on the device", weights="dummy")
        start = time.perf_counter()
        engine = cleanup.enter_context((_OneRankEngine if args.one_rank else _BenchEngine)(model, **options))
        ready_seconds = time.perf_counter() - start
        stats = engine.stats()
        kv_tokens = stats.replicas[0].kv_tokens
        if args.one_rank:
            describe_one_rank(report, engine.settings, kv_tokens)
        report.record("ready_s", [ready_seconds], "seconds from the start to a warm engine")
        timer = Timer(engine, engine.settings)
        for name in names:
            row = rows[name]
            if obstacle := row.obstacle(engine.settings, stats.max_model_len, kv_tokens):
                report.skip(name, obstacle)
                continue
            if sys.stdout.isatty():  # a row can take minutes, and its figure overwrites this
                print(f"{name:<22}{'measuring':>12}", end="\r", flush=True)
            row.warm_up(timer)
            report.record(name, [row.measure(timer) for _ in range(args.runs)], row.summary)
        if checked.draft_tokens and (accepted := engine.stats().mean_accepted_length):
            report.note(f"A decode step gave a request {accepted:.2f} tokens on average", mean_accepted_length=accepted)


def _find_or_generate(args: Namespace, options: Options, on_gpu: bool, cleanup: ExitStack) -> tuple[str, bool]:
    """The model to give the engine, and whether it has weights to load."""
    model = args.model
    if config := (CONFIGS | DUMMY_ONLY).get(model):
        if options.draft_tokens:
            config = config | {"num_nextn_predict_layers": 1}
        if model in DUMMY_ONLY or options.load_format == "dummy" or (args.one_rank and not args.checkpoint_dir):
            return str(cleanup.enter_context(config_folder(model, json.dumps(config).encode()))), False
        if not on_gpu:
            raise EngineError(f"the generated {model} needs a GPU; on the CPU, try `latentserve bench demo`")
        folder = args.checkpoint_dir or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="latentserve-"))
        print(f"preparing {model} in {folder}", file=sys.stderr)
        write_checkpoint(config, Path(folder))
        return folder, True
    if (path := Path(model).expanduser()).is_file():
        return str(cleanup.enter_context(config_folder(model, path))), False
    if args.one_rank:  # given a folder and not an id, the engine downloads no weights
        found = find_model(model, SMALL_FILES + CODE_FILES if options.trust_remote_code else SMALL_FILES, options.hub)
        return str(found), _holds_all_weights(found)
    return model, True


def _holds_all_weights(folder: Path) -> bool:
    index = read_json(folder / INDEX).get("weight_map")
    if index and isinstance(index, dict):
        return all((folder / file).is_file() for file in set(map(str, index.values())))
    return any(folder.glob("*.safetensors"))


def describe_one_rank(report: Report, settings: Settings, kv_tokens: int) -> None:
    """What the rows are figures of, and the collectives that they leave out."""
    layout = settings.layout
    left_out = json.loads(settings.collectives_file.read_text()) if layout.world > 1 else []
    lines = [f"One rank without its collectives: rank 0 of {layout}, with {kv_tokens:,} KV tokens"]
    if layout.dp > 1:
        lines.append(f"Batches and rates are those of all {layout.dp} replicas; this one runs its share, rounded up")
    if left_out:
        width = max(len(step["step"]) for step in left_out)
        lines.append(f"{'Left out':<{width + 2}}{'collectives':>14}{'MB':>12}")
        lines += [
            f"  {step['step']:<{width}}{step['collectives']:>14,}{step['bytes'] / 1e6:>12,.2f}" for step in left_out
        ]
    facts = {"tp": layout.tp, "dp": layout.dp, "ep": layout.ep, "kv_tokens": kv_tokens, "left_out": left_out}
    report.note("\n".join(lines), one_rank={"label": "one rank without its collectives", **facts})
