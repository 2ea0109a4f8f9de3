"""A command goes on only if every rank can."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from latentserve.errors import EngineError, RequestError
from latentserve.models.decoder import Decoder

# What a client's files, sizes and peers can cause. Memory that has run out is a RuntimeError in torch.
REFUSABLE = EngineError, OSError, ValueError, TypeError, OverflowError, RuntimeError, MemoryError


@contextmanager
def on_all_ranks(model: Decoder, field: str) -> Iterator[None]:
    """If the block fails on any rank, all raise the first one's reason. It must run no collective of theirs."""
    reason = ""
    try:
        yield
    except REFUSABLE as error:
        reason = str(error).strip() or repr(error)
    if first := model.collectives.first_reason(reason, model.weights.device):
        raise RequestError(first, field=field)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
