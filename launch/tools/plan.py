"""`latentserve plan`: the legal layouts on some GPUs, side by side."""

import json
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from latentserve.errors import EngineError
from latentserve.launch.cli.flags import flag
from latentserve.launch.options import Options, checked_options
from latentserve.launch.planning.estimates import (
    BETWEEN_NODES,
    CLOSE,
    GIB,
    H100_MEMORY_RATE,
    IN_A_NODE,
    Cluster,
    Estimate,
    Workload,
    best_of,
    estimate,
    fewest_gpus,
    variants_of,
)
from latentserve.launch.planning.sizes import ModelSizes
from latentserve.models.loading.files import find_model
from latentserve.parallel.layout import Layout

from .lone_config import config_folder

# Where there is no GPU to ask.
USUAL_GPUS = 8
USUAL_GIB = 80.0
COLUMNS = ("tp", "dp", "ep", "weights\nGiB", "~KV tokens\nin all", "~read\nGB", "~sent\nMB", "calls", "~step\nms")
VARIANTS = (
    "The last rows add --moe-dispatch all-to-all, --dense-tp 1 or --redundant-experts. Routing is taken to be "
    "uniform, so redundant experts show only their cost."
)


def plan(args: Namespace, options: dict[str, Any]) -> None:
    checked = checked_options(options)
    seen = torch.cuda.device_count()
    gpus = args.gpus or seen or USUAL_GPUS
    gib = args.gpu_memory or (torch.cuda.get_device_properties(0).total_memory / GIB if seen else USUAL_GIB)
    rate = args.memory_rate * 1e12 if args.memory_rate else H100_MEMORY_RATE
    cluster = Cluster(gib * GIB * checked.memory_fraction, args.gpus_per_node, rate)
    model, name = _read(args.model, checked)
    workload = Workload(args.batch, min(args.context, model.config.max_position_embeddings))
    estimates = [estimate(model, layout, cluster, workload) for layout in model.config.layouts(gpus)]
    if not estimates:
        raise EngineError(f"--gpus {gpus}: the model cannot be split over so many; its narrowest MLP is the limit")
    best = best_of(estimates)
    base = best_of([each for each in estimates if each.layout.ep > 1]) or best  # two of the variants need groups
    variants = [estimate(model, each, cluster, workload) for each in variants_of(model, base.layout)] if base else []
    nodes = cluster.nodes_for(gpus)
    command = None
    if best:
        given = "".join(f" {flag(option)} {_typed(value)}" for option, value in options.items())
        command = f"latentserve serve {name} {best.layout}{given}"
        if nodes > 1:
            command += f' --nnodes {nodes} --node-rank "$NODE_RANK" --dist-init-addr "$HEAD:29500"'

    if args.json:
        facts = {"model": args.model, "gpus": gpus, "gpu_memory_gib": gib, "nodes": nodes, "options": options}
        layouts = {
            "layouts": list(map(_as_json, estimates)),
            "variants": list(map(_as_json, variants)),
            "best": _as_json(best) if best else None,
        }
        print(json.dumps(facts | {"workload": workload._asdict()} | layouts | {"command": command}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{args.model} on {gpus} x {gib:.4g} GiB, decoding a batch of {workload.requests:,} at "
                  f"{workload.context:,} tokens each")  # fmt: skip
    console.print("", _table(estimates, variants, best), "")
    console.print(_legend(cluster, nodes), style="dim")
    if any(each.layout.ep > 1 for each in variants):
        console.print(VARIANTS, style="dim")
    console.print(f"\n{_verdict(model, cluster, workload, gpus, best)}")
    if command:
        console.print(f"\n  {command}", style="bold", soft_wrap=True)


def _typed(value: object) -> str:
    return shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))


def _read(model: str, options: Options) -> tuple[ModelSizes, str]:
    """The sizes, and what `serve` would be given. A lone config has no folder to serve."""
    path = Path(model).expanduser()

    def sizes(folder: Path) -> ModelSizes:
        dtype = "bfloat16" if options.dtype == "auto" else options.dtype
        fp8_cache = options.kv_dtype == "fp8"
        return ModelSizes(
            folder,
            dtype,
            quantize=bool(options.quantize),
            fp8_cache=fp8_cache,
            drafts=options.draft_tokens,
            overrides=options.hf_overrides,
        )

    if not path.is_file():
        return sizes(find_model(model, ["config.json", "hf_quant_config.json"], options.hub)), shlex.quote(model)
    with config_folder(model, path) as folder:
        return sizes(folder), "MODEL"


def _as_json(each: Estimate) -> dict[str, Any]:
    return {
        "tp": each.layout.tp,
        "dp": each.layout.dp,
        "ep": each.layout.ep,
        "moe_dispatch": each.layout.moe_dispatch,
        "dense_tp": each.layout.dense_tp,
        "redundant_experts": each.layout.redundant_experts,
        "weight_bytes": each.weight_bytes,
        "kv_bytes_per_token": each.kv_bytes_per_token,
        "state_bytes_per_request": each.state_bytes_per_request,
        "estimates": {
            "fits": each.fits,
            "holds_workload": each.holds_workload,
            "kv_tokens_per_replica": each.kv_tokens,
            "read_bytes_per_step": each.read_bytes,
            "sent_bytes_per_step": each.sent_bytes,
            "collectives_per_step": each.collectives,
            "launches_per_step": each.launches,
            "compute_ms": each.compute_seconds * 1e3,
            "step_ms": each.step_seconds * 1e3,
        },
    }


def _table(estimates: list[Estimate], variants: list[Estimate], best: Estimate | None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in COLUMNS:
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("")
    for each in estimates:
        _add_row(table, each, "best" if each is best else "", "bold green" if each is best else None)
    if variants:
        table.add_row()
    for each in variants:
        _add_row(table, each, _variant_name(each.layout))
    return table


def _variant_name(layout: Layout) -> str:
    if layout.redundant_experts:
        return f"{layout.redundant_experts} redundant"
    return "dense-tp 1" if layout.dense_tp else layout.moe_dispatch


def _add_row(table: Table, each: Estimate, remark: str, style: str | None = None) -> None:
    layout = each.layout
    cells = [f"{layout.tp}", f"{layout.dp}", f"{layout.ep}", f"{each.weight_bytes / GIB:,.1f}"]
    if each.fits:
        cells += [f"{each.kv_tokens * layout.dp:,}", f"{each.read_bytes / 1e9:,.1f}", f"{each.sent_bytes / 1e6:,.0f}"]
        cells += [f"{each.collectives}", f"{each.step_seconds * 1e3:,.1f}"]
        problem = "" if each.holds_workload else "too little KV"
    else:
        cells += "-----"
        problem = "does not fit"
    table.add_row(*cells, "\n".join(filter(None, [remark, problem])), style=style if each.fits else "dim")


def _legend(cluster: Cluster, nodes: int) -> str:
    links = {"in a node": IN_A_NODE} | ({"between nodes": BETWEEN_NODES} if nodes > 1 else {})
    assumed = " and ".join(
        f"{link.bytes_per_second / 1e9:g} GB/s and {link.seconds * 1e6:g} us a collective {where}"
        for where, link in links.items()
    )
    return (
        "Weights and bytes are one rank's, and calls are its collectives in a step. ~ marks an estimate. A step's "
        f"time is that of its launches, its attention and its bytes, with {cluster.memory_rate / 1e12:g} TB/s from "
        f"memory, and an assumed {assumed}."
    )


def _verdict(model: ModelSizes, cluster: Cluster, workload: Workload, gpus: int, best: Estimate | None) -> str:
    if not best:
        fewest = fewest_gpus(model, cluster, workload.context, above=gpus)
        more = f"It would fit on {fewest.world} of these GPUs" if fewest else "It needs larger GPUs"
        if fewest and fewest.world > cluster.gpus_per_node:
            more += f", on {cluster.nodes_for(fewest.world)} nodes"
        hint = "" if model.quantized else " --quantize fp8 halves the weights."
        return f"No layout fits with room for one request. {more}.{hint}"
    verdict = f"Best: {best.layout}."
    if not best.holds_workload:
        verdict += " No layout holds all those requests at once, and this one holds the most."
    elif best.layout.ep > 1:
        verdict += f" Within {CLOSE - 1:.0%} of the fastest step, the layout with more expert groups wins."
    if (nodes := cluster.nodes_for(gpus)) > 1:
        verdict += (
            f" Run this on {nodes} nodes of {gpus // nodes} GPUs, with NODE_RANK from 0 to {nodes - 1}, node 0's "
            "address in HEAD, and the same LATENTSERVE_SECRET."
        )
    return verdict
