"""Maps the buffers of a group's ranks into each other, through torch's symmetric memory."""

import os
import uuid

import torch
import torch.distributed._symmetric_memory as symmetric_memory

from latentserve.errors import EngineError
from latentserve.kernels.backend import multiprocessors
from latentserve.kernels.peer.mailboxes import MOST_RANKS, Mailboxes, buffer_bytes

from .collectives import Collectives, Scope
from .communicator import TorchCommunicator
from .cuda_ipc import has_atomics

MOST_LANES = 128


class NoPeers(EngineError):
    """All ranks raise it together, so they can go on with NCCL."""


def _agree(nccl: Collectives, device: torch.device, obstacle: str | None) -> None:
    if reason := nccl.first_reason(obstacle or "", device):
        raise NoPeers(reason)


def _gpu_id(index: int) -> bytes:
    return uuid.UUID(str(torch.cuda.get_device_properties(index).uuid)).bytes


def _obstacle(group: TorchCommunicator, device: torch.device, *, may_share: bool) -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA's GPUs"
    if group.size > MOST_RANKS:
        return f"there are more than {MOST_RANKS} ranks"
    gathered = group.all_gather(torch.tensor([list(_gpu_id(device.index))], dtype=torch.uint8, device=device))
    gpus = list(map(bytes, gathered.tolist()))
    visible = {_gpu_id(index): index for index in range(torch.cuda.device_count())}
    if not visible.keys() >= set(gpus):
        return "some ranks' GPUs are on another machine, or hidden by CUDA_VISIBLE_DEVICES"
    if len(set(gpus)) < len(gpus) and not may_share:
        return "ranks share a GPU"
    try:
        is_linked = all(has_atomics(device.index, visible[gpu]) for gpu in gpus if visible[gpu] != device.index)
    except EngineError as error:
        return str(error)
    return None if is_linked else "the links between the GPUs have no atomic operations, as NVLink has"


def map_mailboxes(
    nccl: Collectives, scope: Scope, device: torch.device, token_bytes: int, patience: float, *, may_share: bool
) -> Mailboxes:
    """Every rank of the world calls it, each for its own group of that scope."""
    group = nccl.groups[scope]
    assert isinstance(group, TorchCommunicator)
    _agree(nccl, device, _obstacle(group, device, may_share=may_share))
    # Also on separate GPUs: it makes torch skip the set-up of multicast, which the kernels do not use.
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    lanes = nccl.least(min(MOST_LANES, multiprocessors()), device)  # so that all of a kernel's programs run at once
    obstacle = None
    try:
        buffer = symmetric_memory.empty(buffer_bytes(group.size, lanes, token_bytes), dtype=torch.uint8, device=device)
        buffer.zero_()
    except RuntimeError as error:
        obstacle = f"torch has no symmetric memory here: {error}"
    _agree(nccl, device, obstacle)  # or the others would wait for this rank in the rendezvous
    try:
        addresses = list(symmetric_memory.rendezvous(buffer, group.group).buffer_ptrs)
    except RuntimeError as error:
        obstacle = f"torch cannot map the peers' memory: {error}"
    _agree(nccl, device, obstacle)
    return Mailboxes.over(buffer, addresses, group.group.rank(), lanes, token_bytes, patience)
