"""A worker's device, and its place among the ranks."""

import torch

from latentserve.parallel.collectives import Collectives
from latentserve.runtime.settings import Settings


def take_device(settings: Settings, rank: int) -> torch.device:
    """Also makes the device this thread's own."""
    if settings.device != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", settings.local_rank(rank) % settings.gpus))
    return device


def join_ranks(settings: Settings, rank: int) -> tuple[torch.device, Collectives]:
    device = take_device(settings, rank)
    return device, Collectives.connect(settings.layout.of_rank(rank), device, settings.rendezvous)
