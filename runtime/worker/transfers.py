"""Copies between host and device that never make the launching thread wait."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RING = 4  # more than the steps in flight, so a buffer's last use is long over


class Upload:
    """A step's int32 arrays, packed for one copy. Each starts on 16 bytes, as compiled kernels assume."""

    def __init__(self) -> None:
        self.arrays: list[tuple[int, NDArray[np.int32]]] = []
        self.size = 0
        self._on_device: Tensor | None = None

    def add(self, values: object) -> int:
        """Returns the handle for `view`."""
        array = np.asarray(values, np.int32)
        self.arrays.append((self.size, array))
        self.size += array.size + -array.size % 4
        return len(self.arrays) - 1

    def view(self, handle: int) -> Tensor:
        assert self._on_device is not None
        start, array = self.arrays[handle]
        flat = self._on_device[start : start + array.size]
        return flat if array.ndim == 1 else flat.view(array.shape)

    def arrive(self, on_device: Tensor) -> None:
        self._on_device = on_device


class PinnedRing:
    """Host buffers used in turn, each guarded by the event of its last copy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._buffers = [self._allocate(1 << 18) for _ in range(RING)]
        self._events = [torch.cuda.Event() if self._on_gpu else None for _ in range(RING)]
        self._turn = 0

    def upload(self, upload: Upload, into: Tensor | None = None) -> None:
        """`into` is a graph's fixed input; without it, new memory is taken."""
        host = self._next(upload.size)
        packed = host.numpy()
        for start, array in upload.arrays:
            packed[start : start + array.size] = array.ravel()
        target = torch.empty_like(host, device=self._device) if into is None else into[: upload.size]
        upload.arrive(target.copy_(host, non_blocking=True))
        self._record()

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], torch.cuda.Event | None]:
        """Host copies of 4-byte tensors, valid from the event until the ring comes round."""
        sizes = [tensor.numel() for tensor in tensors]
        copies = [
            part.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
            for part, tensor in zip(self._next(sum(sizes)).split(sizes), tensors, strict=True)
        ]
        return copies, self._record()

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.int32, pin_memory=self._on_gpu)

    def _next(self, size: int) -> Tensor:
        self._turn = (self._turn + 1) % RING
        if (event := self._events[self._turn]) and not event.query():
            event.synchronize()
        if len(self._buffers[self._turn]) < size:
            self._buffers[self._turn] = self._allocate(2 * size)
        return self._buffers[self._turn][:size]

    def _record(self) -> torch.cuda.Event | None:
        if event := self._events[self._turn]:
            event.record()
        return event
