"""A command goes on only if every rank can."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from latentserve.errors import EngineError, RequestError
from latentserve.models.decoder import Decoder

REASON_BYTES = 2048
# What a client's files, sizes and peers can cause. Memory that has run out is a RuntimeError in torch.
REFUSABLE = EngineError, OSError, ValueError, TypeError, OverflowError, RuntimeError, MemoryError


@contextmanager
def on_all_ranks(model: Decoder, field: str) -> Iterator[None]:
    """If the block fails on any rank, all raise the first one's reason. It must run no collective of theirs."""
    device = model.weights.device
    reason = b""
    try:
        yield
    except REFUSABLE as error:
        reason = (str(error).strip() or repr(error)).encode(errors="replace")[:REASON_BYTES]
    if model.collectives.least(int(not reason), device):
        return
    mine = torch.tensor(list(reason.ljust(REASON_BYTES, b"\0")), dtype=torch.uint8, device=device)
    reasons = model.collectives.world.all_gather(mine).view(-1, REASON_BYTES).tolist()
    first = next(bytes(each).rstrip(b"\0") for each in reasons if any(each))
    raise RequestError(first.decode(errors="ignore"), field=field)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
