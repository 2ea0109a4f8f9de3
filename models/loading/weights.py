"""What a rank wants from a checkpoint. Layers allocate their tensors and say which slices fill them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.parallel.layout import Layout

from .quantization import PLAIN_DTYPES, Header, Quantization

Index = tuple[int | slice, ...]


def span(indices: range, scale: int = 1, offset: int = 0) -> slice:
    return slice(offset + indices.start * scale, offset + indices.stop * scale)


class Copy(NamedTuple):
    name: str
    part: Index  # of the stored tensor
    target: Tensor
    convert: Callable[[Tensor], Tensor] | None = None  # between the two, on any device


@dataclass
class Weights:
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization = field(default_factory=Quantization)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the whole model, as stored
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # that each may be stored in
    copies: list[Copy] = field(default_factory=list)  # of this rank
    after_load: list[Callable[[], object]] = field(default_factory=list)  # fill tensors that derive from others
    allocated: list[Tensor] = field(default_factory=list)
    ignored: list[re.Pattern[str]] = field(default_factory=list)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.allocated.append(torch.empty(shape, dtype=dtype or self.dtype, device=self.device))
        return self.allocated[-1]

    def forget_sources(self) -> None:
        """Frees the tensors that were only needed to derive others. Nothing can be loaded afterwards."""
        for held in (self.copies, self.after_load, self.allocated):
            held.clear()

    def expect(self, name: str, *shapes: tuple[int, ...], dtypes: tuple[str, ...] = PLAIN_DTYPES) -> None:
        """The checkpoint holds this tensor in one of `shapes`, whether or not this rank reads it."""
        stored = (self.quantization.headers or {}).get(name, Header("", shapes[0])).shape
        self.shapes[name], self.dtypes[name] = stored if stored in shapes else shapes[0], dtypes

    def fill(self, target: Tensor, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        self.expect(name, shape)
        self.copies.append(Copy(name, index, target))
        return target

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(self.empty(*shape, dtype=dtype), name, shape)

    def ignore(self, pattern: str) -> None:
        self.ignored.append(re.compile(pattern))
