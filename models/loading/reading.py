"""Brings a rank's slices from safetensors files to its device, in large sequential reads.

A read takes whole tensors, even if the rank wants a few columns of each. So a machine's ranks ask for the same bytes in
the same order, and all but the first find them in the page cache. They keep in step, since only the first waits for
the disk.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from latentserve.errors import EngineError

from .weights import Copy, Index

LARGEST_HEADER = 100_000_000  # safetensors' own limit
READ_BYTES = 32 << 20  # of a larger tensor, only the rank's own rows are read
GAP_BYTES = 1 << 20  # unwanted bytes that a read passes over, rather than end
HOST_CONVERSION_BYTES = 1 << 18  # larger tensors are converted on the GPU


class Piece(NamedTuple):
    """A copy, and where its source lies in a file."""

    copy: Copy
    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    first: int  # the byte of its first element
    span: range  # the bytes that are read for it


@dataclass
class Read:
    file: BinaryIO
    start: int
    stop: int
    pieces: list[Piece]


def read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and the byte from which their `data_offsets` count."""
    entries = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), LARGEST_HEADER)))
    return {name: entries[name] for name in entries if name != "__metadata__"}, file.tell()


def pieces_of(copy: Copy, within: Index, dtype: torch.dtype, shape: list[int], start: int) -> Iterator[Piece]:
    """For `stored[within][copy.part]`, of a tensor at the byte `start`."""
    axes = [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
    first = start
    for index in (within, copy.part):
        kept = []
        for item, (size, stride) in zip(index, axes, strict=False):
            chosen = range(size)[item]
            first += (chosen if isinstance(chosen, int) else chosen.start) * stride * dtype.itemsize
            kept += [] if isinstance(chosen, int) else [(len(chosen), stride)]
        axes = kept + axes[len(index) :]
    sizes = [size for size, _ in axes]
    strides = [stride for _, stride in axes]
    whole = range(start, start + math.prod(shape) * dtype.itemsize)
    if len(whole) <= READ_BYTES:
        yield Piece(copy, dtype, sizes, strides, first, whole)
        return
    row_bytes = strides[0] * dtype.itemsize
    height = sizes[0] if copy.convert else max(1, READ_BYTES // row_bytes)  # formats cut what they convert themselves
    for row in range(0, sizes[0], height):
        rows = min(height, sizes[0] - row)
        band = copy if copy.convert else copy._replace(target=copy.target[row : row + rows])
        at = first + row * row_bytes
        top = at - (at - start) % row_bytes
        yield Piece(band, dtype, [rows, *sizes[1:]], strides, at, range(top, top + rows * row_bytes))


def reads_of(file: BinaryIO, pieces: Iterable[Piece]) -> list[Read]:
    reads: list[Read] = []
    for piece in sorted(pieces, key=lambda piece: piece.span.start):
        if reads and _can_take(reads[-1], piece):
            reads[-1].stop = max(reads[-1].stop, piece.span.stop)
            reads[-1].pieces.append(piece)
        else:
            reads.append(Read(file, piece.span.start, piece.span.stop, [piece]))
    return reads


def _can_take(read: Read, piece: Piece) -> bool:
    is_near = piece.span.start <= read.stop + GAP_BYTES
    fits = piece.span.stop <= max(read.stop, read.start + READ_BYTES)
    is_aligned = (piece.first - read.start) % piece.dtype.itemsize == 0
    return is_near and fits and is_aligned


def copy_all(reads: list[Read], threads: int) -> Iterator[int]:
    """Yields the targets' bytes as they are filled."""
    local = threading.local()

    def run(read: Read) -> int:
        if not hasattr(local, "reader"):
            local.reader = _Reader(read.pieces[0].copy.target.device)
        local.reader.run(read)
        return sum(piece.copy.target.nbytes for piece in read.pieces)

    with ThreadPoolExecutor(threads) as pool:
        yield from (pool.map if threads > 1 else map)(run, reads)


def converted(source: Tensor, convert: Callable[[Tensor], Tensor] | None, device: torch.device) -> Tensor:
    if not convert:
        return source
    return convert(source.to(device) if source.nbytes > HOST_CONVERSION_BYTES else source)


class _Reader:
    """One thread's buffer. For a GPU it is pinned, and has a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            self._stream = torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.default_stream())  # the targets' memory may have had other uses
        self._buffer = torch.empty(READ_BYTES, dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream))

    def run(self, read: Read) -> None:
        """Few calls of torch for a piece: each gives up the GIL, which the compiler's threads are slow to return."""
        content = self._content(read)
        typed = {dtype: content.view(dtype) for dtype in {piece.dtype for piece in read.pieces}}
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        with torch.cuda.stream(self._stream):
            for piece in read.pieces:
                offset = (piece.first - read.start) // piece.dtype.itemsize
                source = typed[piece.dtype].as_strided(piece.shape, piece.strides, offset)
                if piece.copy.convert:
                    piece.copy.target.copy_(converted(source, piece.copy.convert, self._device), non_blocking=True)
                else:
                    targets.append(piece.copy.target)
                    sources.append(source)
            if targets:
                torch._foreach_copy_(targets, sources, non_blocking=True)
        if self._stream:
            self._stream.synchronize()

    def _content(self, read: Read) -> Tensor:
        """It can be viewed as any type."""
        size = read.stop - read.start
        content = self._buffer if size <= READ_BYTES else torch.empty(size + -size % 8, dtype=torch.uint8, device="cpu")
        unfilled = content.numpy().data[:size]
        while unfilled:
            count = os.preadv(read.file.fileno(), [unfilled], read.stop - len(unfilled))
            if not count:
                raise EngineError(f"{read.file.name} was cut short while it was read")
            unfilled = unfilled[count:]
        return content
