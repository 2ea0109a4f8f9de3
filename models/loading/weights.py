"""What a rank wants from a checkpoint. Layers allocate their tensors and say which slices fill them."""

import re
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.parallel.layout import Layout

from .quantization import Quantization
from .schemes import PLAIN_DTYPES

Index = tuple[int | slice, ...]


def span(indices: range, scale: int = 1, offset: int = 0) -> slice:
    return slice(offset + indices.start * scale, offset + indices.stop * scale)


class Copy(NamedTuple):
    name: str
    part: Index  # of the stored tensor
    target: Tensor
    convert: Callable[[Tensor], Tensor] | None = None  # between the two, on any device


class Typical(NamedTuple):
    """What dummy weights hold in a stored tensor: normal values, random bits for packed ones, or indices."""

    mean: float = 0
    std: float = 0
    random_bits: bool = False
    below: int = 0


@dataclass
class Weights:
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization = field(default_factory=Quantization)
    _: KW_ONLY
    max_len: int = 1  # positions, for RoPE's tables
    batch_invariant: bool = False  # layers add a token's terms in an order that no other token changes

    # The whole model's tensors as they are stored, by name.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # that each may have
    typical: dict[str, Typical] = field(default_factory=dict)  # where its shape does not tell
    ignored: list[re.Pattern[str]] = field(default_factory=list)

    # This rank's.
    copies: list[Copy] = field(default_factory=list)
    after_load: list[Callable[[], object]] = field(default_factory=list)  # fill tensors that derive from others
    allocated: list[Tensor] = field(default_factory=list)
    resident_bytes: int = 0  # of `allocated`, less what only loading needs
    rope_tables: dict[Hashable, Tensor] = field(default_factory=dict)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.allocated.append(tensor)
        self.resident_bytes += tensor.nbytes
        return tensor

    def derive(self, target: Tensor, sources: list[Tensor], compute: Callable[[], Tensor]) -> None:
        """After each load, `target` is computed from `sources`, which serve nothing else."""
        self.after_load.append(lambda: target.copy_(compute()))
        self.resident_bytes -= sum(source.nbytes for source in sources)

    def forget_sources(self) -> None:
        """Frees the tensors that were only needed to derive others. Nothing can be loaded afterwards."""
        for held in (self.copies, self.after_load, self.allocated):
            held.clear()

    def expect(
        self,
        name: str,
        *shapes: tuple[int, ...],
        dtypes: tuple[str, ...] = PLAIN_DTYPES,
        typical: Typical | None = None,
    ) -> None:
        """The checkpoint holds this tensor in one of `shapes`, whether or not this rank reads it."""
        header = (self.quantization.headers or {}).get(name)
        self.shapes[name] = header.shape if header and header.shape in shapes else shapes[0]
        self.dtypes[name] = dtypes
        if typical:
            self.typical[name] = typical

    def fill(
        self, target: Tensor, name: str, shape: tuple[int, ...], index: Index = (), typical: Typical | None = None
    ) -> Tensor:
        self.expect(name, shape, typical=typical)
        self.copies.append(Copy(name, index, target))
        return target

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(self.empty(*shape, dtype=dtype), name, shape)

    def ignore(self, *patterns: str) -> None:
        self.ignored += [rule for rule in map(re.compile, patterns) if rule not in self.ignored]
