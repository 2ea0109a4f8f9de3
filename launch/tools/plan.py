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
)
from latentserve.launch.planning.sizes import ModelSizes
from latentserve.models.loading.files import find_model

from .lone_config import config_folder

# Where there is no GPU to ask.
USUAL_GPUS = 8
USUAL_GIB = 80.0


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
    nodes = cluster.nodes_for(gpus)
    command = None
    if best:
        given = "".join(f" {flag(option)} {_typed(value)}" for option, value in options.items())
        command = f"latentserve serve {name} {best.layout}{given}"
        if nodes > 1:
            command += f' --nnodes {nodes} --node-rank "$NODE_RANK" --dist-init-addr "$HEAD:29500"'

    if args.json:
        facts = {"model": args.model, "gpus": gpus, "gpu_memory_gib": gib, "nodes": nodes, "options": options}
        layouts = {"layouts": [_as_json(each) for each in estimates], "best": _as_json(best) if best else None}
        print(json.dumps(facts | {"workload": workload._asdict()} | layouts | {"command": command}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{args.model} on {gpus} x {gib:.4g} GiB, decoding {workload.requests:,} requests of "
                  f"{workload.context:,} tokens")  # fmt: skip
    console.print("", _table(estimates, best), "")
    console.print(_legend(cluster, nodes), style="dim")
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
        drafts = bool(options.draft_tokens)
        return ModelSizes(
            folder,
            dtype,
            quantize=bool(options.quantize),
            fp8_cache=fp8_cache,
            drafts=drafts,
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
        "weight_bytes": each.weight_bytes,
        "kv_bytes_per_token": each.kv_bytes_per_token,
        "estimates": {
            "fits": each.fits,
            "holds_workload": each.holds_workload,
            "kv_tokens_per_replica": each.kv_tokens,
            "read_bytes_per_step": each.read_bytes,
            "sent_bytes_per_step": each.sent_bytes,
            "step_ms": each.step_seconds * 1e3,
        },
    }


def _table(estimates: list[Estimate], best: Estimate | None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("tp", "dp", "ep", "weights\nGiB", "~KV tokens\nin all", "~read\nGB", "~sent\nMB", "~step\nms"):
        table.add_column(title, justify="right")
    table.add_column("")
    for each in estimates:
        layout = each.layout
        cells = [f"{layout.tp}", f"{layout.dp}", f"{layout.ep}", f"{each.weight_bytes / GIB:,.1f}"]
        if not each.fits:
            table.add_row(*cells, *"----", "does not fit", style="dim")
            continue
        cells += [f"{each.kv_tokens * layout.dp:,}", f"{each.read_bytes / 1e9:,.1f}", f"{each.sent_bytes / 1e6:,.0f}"]
        remarks = ["best"] if each is best else []
        if not each.holds_workload:
            remarks.append("too little KV")
        style = "bold green" if each is best else None
        table.add_row(*cells, f"{each.step_seconds * 1e3:,.1f}", ", ".join(remarks), style=style)
    return table


def _legend(cluster: Cluster, nodes: int) -> str:
    links = {"in a node": IN_A_NODE} | ({"between nodes": BETWEEN_NODES} if nodes > 1 else {})
    assumed = " and ".join(
        f"{link.bytes_per_second / 1e9:g} GB/s and {link.seconds * 1e6:g} us a collective {where}"
        for where, link in links.items()
    )
    return (
        "Weights and bytes are one rank's. ~ marks an estimate. Real steps are slower: this is only the time to "
        f"move their bytes, at {cluster.memory_rate / 1e12:g} TB/s from memory, and an assumed {assumed}."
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
