"""Copies between host and device that never make the launching thread wait.

Host buffers come from torch's caching allocator for pinned memory. It reuses one only when no tensor refers to it and
the device has passed its copies, so any number of steps may be in flight.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

LEAST_PINNED = 1 << 16  # int32. Nearly all steps then share one size class, and pinning anew is slow


def _host_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(max(size, LEAST_PINNED), dtype=torch.int32, pin_memory=device.type == "cuda")[:size]


def pin_spare_buffers(device: torch.device) -> None:
    """Leave a few in the allocator's cache. Warm-up runs one step at a time, and so needs fewer than serving."""
    _ = [_host_buffer(LEAST_PINNED, device) for _ in range(8)]


class Upload:
    """A step's int32 arrays, packed into `buffer` by one copy. Steps run in order, so they all use the same buffer.

    Arrays lie in the order of `add`, which is how a CUDA graph finds its inputs where it was captured with them.
    """

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._size = 0
        self._packed: list[tuple[int, NDArray[np.int32]]] = []
        self._overflow: list[tuple[Tensor, NDArray[np.int32]]] = []

    def add(self, values: ArrayLike) -> Tensor:
        """The tensor that holds `values` once `send` has been called."""
        array = np.asarray(values, np.int32)
        start = self._size
        end = start + array.size + -array.size % 4  # compiled kernels assume 16-byte alignment
        if end > self._buffer.shape[0]:
            self._overflow.append((self._buffer.new_empty(array.shape), array))
            return self._overflow[-1][0]
        self._packed.append((start, array))
        self._size = end
        flat = self._buffer[start : start + array.size]
        return flat if array.ndim == 1 else flat.view(array.shape)

    def send(self) -> None:
        self._copy(self._buffer[: self._size], self._packed)
        for target, array in self._overflow:
            self._copy(target.view(-1), [(0, array)])

    @staticmethod
    def _copy(target: Tensor, arrays: list[tuple[int, NDArray[np.int32]]]) -> None:
        host = _host_buffer(target.shape[0], target.device)
        packed = host.numpy()
        for start, array in arrays:
            packed[start : start + array.size] = array.ravel()
        target.copy_(host, non_blocking=True)


def download(tensors: dict[str, Tensor], device: torch.device) -> tuple[dict[str, Tensor], torch.cuda.Event | None]:
    """Host copies of 4-byte tensors, and the event after which they are valid."""
    sizes = [tensor.numel() for tensor in tensors.values()]
    parts = _host_buffer(sum(sizes), device).split(sizes)
    copies = {
        name: part.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }
    return copies, torch.cuda.current_stream().record_event() if device.type == "cuda" else None
