"""A worker's device, and its process groups."""

import contextlib
import os
from pathlib import Path
from typing import Any

import psutil
import torch

from latentserve.parallel.collectives import Collectives
from latentserve.parallel.one_rank import OneRankCollectives
from latentserve.parallel.peer_trial import choose_collectives
from latentserve.runtime.settings import Settings


def take_device(settings: Settings, rank: int) -> torch.device:
    """Also makes the device this thread's own."""
    if settings.device != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", settings.local_rank(rank) % settings.gpus))
    return device


def cpus_beside(pci_device: Path, allowed: set[int]) -> set[int]:
    """Those of `allowed` on the device's NUMA node; all, if it has none or the system does not say."""
    try:
        spans = [part.split("-") for part in (pci_device / "local_cpulist").read_text().strip().split(",") if part]
    except OSError:
        return allowed
    return allowed & {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)} or allowed


def _bind_to_numa_node(device: torch.device) -> None:
    """Launches and pinned buffers then stay on the GPU's side of the machine."""
    gpu: Any = torch.cuda.get_device_properties(device)  # its stub lacks the PCI fields
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    cpus = cpus_beside(Path("/sys/bus/pci/devices", address), os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def join_ranks(settings: Settings, rank: int) -> tuple[torch.device, Collectives]:
    device = take_device(settings, rank)
    if device.type == "cuda" and settings.local_workers > 1:
        _bind_to_numa_node(device)
    layout = settings.layout.of_rank(rank)
    if settings.one_rank:
        return device, OneRankCollectives(layout)
    collectives = Collectives.connect(layout, device, settings.rendezvous, batch_invariant=settings.deterministic)
    if device.type != "cuda" or layout.world == 1 or settings.collectives == "nccl":
        return device, collectives
    return device, choose_collectives(
        collectives,
        torch.empty(0, settings.hidden_size, dtype=getattr(torch, settings.dtype), device=device),
        insist=settings.collectives == "peer",
        batch_invariant=settings.deterministic,
        most_tokens=-(-settings.max_step_tokens // (layout.tp if layout.sequence_parallel else 1)),
        patience=2 * settings.step_timeout,  # the watchdog comes first: its report has the ranks' stacks
    )
