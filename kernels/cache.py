"""Entries of the KV cache. Each has two parts: latent and rope key, or key and value.

In an FP8 cache an entry is bytes: both parts in e4m3, padding, and then 16 bytes that start with each
part's fp32 scale. A scale for each token keeps small and large latents equally exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .act_quant import ActQuant, quantize_activations_torch, scale_for
from .backend import Pointer, Value
from .fp8 import from_e4m3, to_e4m3

SCALE_BYTES = tl.constexpr(16)


class EntryShape(NamedTuple):
    kv_heads: int  # on this rank
    main: int
    tail: int

    def allocate(self, slots: int, dtype: torch.dtype, device: torch.device, fp8: bool = False) -> Tensor:
        width = self.main + self.tail
        if fp8:
            width += -width % 16 + SCALE_BYTES.value
            dtype = torch.uint8
        return torch.empty(slots, self.kv_heads, width, dtype=dtype, device=device)


def write_entries_torch(cache: Tensor, slot_mapping: Tensor, main: Tensor, tail: Tensor) -> None:
    """Both parts are [tokens, kv heads, width]."""
    if cache.dtype != torch.uint8:
        cache[slot_mapping] = torch.cat([main, tail], dim=-1)
        return
    rounding = ActQuant(torch.float8_e4m3fn)
    parts = [quantize_activations_torch(part.flatten(0, 1), rounding) for part in (main, tail) if part.shape[2]]
    entries = cache.new_zeros(len(slot_mapping) * cache.shape[1], cache.shape[2])
    entries[:, : main.shape[2] + tail.shape[2]] = torch.cat([part.values.view(torch.uint8) for part in parts], dim=1)
    entries.view(torch.float32)[:, -4 : len(parts) - 4] = torch.cat([part.scales for part in parts]).T
    cache[slot_mapping] = entries.view(len(slot_mapping), *cache.shape[1:])


def plain_entries(entries: Tensor, shape: EntryShape, dtype: torch.dtype) -> Tensor:
    """[tokens, kv heads, main | tail] in `dtype`, from entries of either kind of cache."""
    if entries.dtype != torch.uint8:
        return entries.to(dtype)
    values = entries[..., : shape.main + shape.tail].view(torch.float8_e4m3fn).float()
    scales = entries.view(torch.float32)
    values[..., : shape.main] *= scales[..., -4:-3]
    values[..., shape.main :] *= scales[..., -3:-2]
    return values.to(dtype)


@triton.jit
def scale_of(entry: Pointer, PART: constexpr, ENTRY: constexpr) -> Pointer:
    return (entry + (ENTRY - SCALE_BYTES)).to(tl.pointer_type(tl.float32)) + PART


@triton.jit
def store_part(
    entry: Pointer, x: Value, column: Value,
    PART: constexpr, START: constexpr, WIDTH: constexpr, ENTRY: constexpr, NATIVE: constexpr,
) -> None:  # fmt: skip
    """Store one token's part 0 or 1. x is zero past WIDTH."""
    if entry.dtype.element_ty == tl.uint8:
        scale = scale_for(tl.max(tl.abs(x.to(tl.float32))), 448.0, False)
        tl.store(scale_of(entry, PART, ENTRY), scale)
        tl.store(entry + START + column, to_e4m3(x.to(tl.float32) / scale, NATIVE), column < WIDTH)
    else:
        tl.store(entry + START + column, x, column < WIDTH)


@triton.jit
def load_part(
    entries: Pointer, present: Value, column: Value,
    dtype: constexpr, PART: constexpr, START: constexpr, WIDTH: constexpr, ENTRY: constexpr, NATIVE: constexpr,
) -> Value:  # fmt: skip
    """[len(entries), columns] of part 0 or 1, with zeros where nothing is present."""
    part = tl.load(entries[:, None] + START + column, present[:, None] & (column < WIDTH), 0)
    if entries.dtype.element_ty == tl.uint8:
        scale = tl.load(scale_of(entries, PART, ENTRY), present, 0.0)
        return (from_e4m3(part, NATIVE).to(tl.float32) * scale[:, None]).to(dtype)
    else:
        return part
