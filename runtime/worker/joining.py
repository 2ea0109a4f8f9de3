"""A worker's device, and its process groups."""

import torch

from latentserve.parallel.collectives import Collectives
from latentserve.parallel.one_rank import OneRankCollectives
from latentserve.runtime.settings import Settings


def take_device(settings: Settings, rank: int) -> torch.device:
    """Also makes the device this thread's own."""
    if settings.device != "cuda":
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", settings.local_rank(rank) % settings.gpus))
    return device


def join_ranks(settings: Settings, rank: int) -> tuple[torch.device, Collectives]:
    device = take_device(settings, rank)
    layout = settings.layout.of_rank(rank)
    if settings.one_rank:
        return device, OneRankCollectives(layout)
    return device, Collectives.connect(layout, device, settings.rendezvous, batch_invariant=settings.deterministic)
