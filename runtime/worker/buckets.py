"""Where a bucket of new weights comes from: a broadcast, another process's GPU memory, or a folder."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from latentserve.errors import EngineError
from latentserve.models.loading.checkpoint import DTYPES, Checkpoint, ListedTensors
from latentserve.models.loading.schemes import TensorHeader
from latentserve.parallel.cuda_ipc import MappedBuffer
from latentserve.parallel.weight_group import WeightGroup
from latentserve.protocol import JoinGroup, SendWeights, TensorSpec
from latentserve.runtime.settings import Settings


def _dtype(spec: TensorSpec) -> torch.dtype:
    if spec.dtype not in DTYPES:
        raise EngineError(f"{spec.name} is {spec.dtype}, and only {', '.join(DTYPES)} can be sent")
    return DTYPES[spec.dtype]


def listed(specs: list[TensorSpec], fetch: Callable[[str], Tensor] | None = None) -> ListedTensors:
    headers = {spec.name: TensorHeader(spec.dtype, spec.shape, "given") for spec in specs}
    if len(headers) < len(specs):
        raise EngineError("a bucket names a tensor twice")
    return ListedTensors(headers, fetch)


class Buckets:
    def __init__(
        self, settings: Settings, rank: int, device: torch.device, open_folder: Callable[[str], Checkpoint]
    ) -> None:
        self._workers = settings.workers
        self._rank = rank
        self._device = device
        self._open_folder = open_folder
        self._groups: dict[str, WeightGroup] = {}
        self._mapped: MappedBuffer | None = None  # kept until the update ends, since mapping takes milliseconds

    def join(self, action: JoinGroup) -> None:
        """A group of the same name is left: its trainer has been started again."""
        self.leave(action.name)
        if action.first_rank + self._workers > action.world_size:
            raise EngineError(
                f"its {self._workers} workers do not fit ranks {action.first_rank} to {action.world_size - 1}"
            )
        if action.backend == "nccl" and self._device.type != "cuda":
            raise EngineError("an engine on the CPU can only join with gloo")
        device = self._device if action.backend == "nccl" else torch.device("cpu")
        address, rank = (action.host, action.port), action.first_rank + self._rank
        group = WeightGroup.of_worker(action.name, address, rank, action.world_size, device, action.timeout)
        self._groups[action.name] = group

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.leave()

    def receive(self, action: SendWeights) -> Checkpoint:
        if [action.group, action.cuda_ipc, action.folder].count(None) < 2:
            raise EngineError("give one of group, cuda_ipc and folder")
        if action.group is not None:
            return self._from_group(action.group, action.tensors)
        if action.cuda_ipc is not None:
            return self._from_buffer(action.cuda_ipc, action.tensors)
        return listed(action.tensors) if action.folder is None else self._open_folder(action.folder)

    def unmap(self) -> None:
        mapped, self._mapped = self._mapped, None
        if mapped:
            with suppress(EngineError):  # its trainer may have died
                mapped.close()

    def _from_group(self, name: str, specs: list[TensorSpec]) -> Checkpoint:
        """Names and shapes are checked afterwards: the trainer is broadcasting, and must not be left waiting."""
        if not (group := self._groups.get(name)):
            raise EngineError(f"the workers are in no group {name!r}; after a failure or a restart, join anew")
        try:
            tensors = [torch.empty(spec.shape, dtype=_dtype(spec), device=group.device) for spec in specs]
            group.broadcast(tensors)
        except BaseException:
            self.leave(name)
            raise
        return listed(specs, dict(zip((spec.name for spec in specs), tensors, strict=True)).__getitem__)

    def _from_buffer(self, handle: bytes, specs: list[TensorSpec]) -> Checkpoint:
        """A rank reads only the tensors of which it holds a part."""
        if not self._mapped or self._mapped.handle != handle:
            self.unmap()
            self._mapped = MappedBuffer(handle, self._device)
        mapped = self._mapped
        by_name = {spec.name: spec for spec in specs}
        return listed(specs, lambda name: mapped.read(by_name[name].offset, by_name[name].shape, _dtype(by_name[name])))
