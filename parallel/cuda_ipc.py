"""GPU memory that another process of this machine can read, through CUDA's driver.

torch's own sharing is private, differs between its releases, and depends on the trainer's allocator settings.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from latentserve.errors import EngineError

HANDLE_BYTES = 64
LAZY_ENABLE_PEER_ACCESS = 1  # a worker on another GPU reads over NVLink or PCIe
NATIVE_ATOMIC_SUPPORTED = 3


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * HANDLE_BYTES),)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise EngineError(f"CUDA IPC needs NVIDIA's driver: {error}") from None


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise EngineError(f"CUDA IPC: {function} failed: {(text.value or b'').decode() or status}")


@contextmanager
def _idle(device: torch.device) -> Iterator[None]:
    """The driver's calls need the device's context on this thread, and synchronising puts it there."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        yield


def _copy(target: int, source: int, size: int, device: torch.device) -> None:
    stream = c_void_p(torch.cuda.current_stream(device).cuda_stream)
    _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), stream)


def has_atomics(source: int, target: int) -> bool:
    """Whether one GPU can run atomic operations on another's memory, as NVLink lets it and PCIe does not."""
    value = ctypes.c_int()
    _call("cuDeviceGetP2PAttribute", byref(value), NATIVE_ATOMIC_SUPPORTED, source, target)
    return bool(value.value)


class SharedBuffer:
    """The trainer's end. Every reader must have closed it before `free`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._device = device
        self._address = c_uint64()
        handle = _Handle()
        with _idle(device):
            if torch.cuda.mem_get_info()[0] < 2 * size:
                torch.cuda.empty_cache()
            _call("cuMemAlloc_v2", byref(self._address), c_size_t(size))
            try:
                _call("cuIpcGetMemHandle", byref(handle), self._address)
            except EngineError:
                self.free()
                raise
        self.handle = bytes(handle)

    def write(self, tensors: list[Tensor], offsets: list[int]) -> None:
        """Returns when they are there."""
        with _idle(self._device):
            for tensor, offset in zip(tensors, offsets, strict=True):
                assert offset + tensor.nbytes <= self.size
                source = tensor.to(self._device).contiguous()  # freed in the stream's order, so after its copy
                _copy(self._address.value + offset, source.data_ptr(), source.nbytes, self._device)
            torch.cuda.synchronize()

    def free(self) -> None:
        with _idle(self._device):
            _call("cuMemFree_v2", self._address)


class MappedBuffer:
    """A worker's end."""

    def __init__(self, handle: bytes, device: torch.device) -> None:
        if device.type != "cuda":
            raise EngineError("CUDA IPC needs an engine that runs on GPUs")
        self.handle = handle
        self._device = device
        self._address = c_uint64()
        size = c_size_t()
        with _idle(device):
            opened = _Handle.from_buffer_copy(handle)
            _call("cuIpcOpenMemHandle_v2", byref(self._address), opened, c_uint(LAZY_ENABLE_PEER_ACCESS))
            _call("cuMemGetAddressRange_v2", byref(c_uint64()), byref(size), self._address)
        self.size = size.value

    def read(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A copy, made in the current stream."""
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        if offset + tensor.nbytes > self.size:
            raise EngineError(f"a tensor ends at byte {offset + tensor.nbytes} of a buffer of {self.size}")
        _copy(tensor.data_ptr(), self._address.value + offset, tensor.nbytes, self._device)
        return tensor

    def close(self) -> None:
        with _idle(self._device):
            _call("cuIpcCloseMemHandle", self._address)
