"""How the decode kernels bring queries, and blocks of DeepSeek's latent cache, into shared memory."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..attention_common import keys_skipped
from ..backend import Pointer, Value
from .rings import Shared, cp_async, new_barriers, swizzled, tma_descriptor, tma_load

BLOCK = gl.constexpr(64)  # keys
LATENT = gl.constexpr(512)
ROPE = gl.constexpr(64)


class Split(NamedTuple):
    pages: Pointer  # its row of the block table
    start: Value
    end: Value
    stripe: Value  # its first, with fixed splits


class KeyRing(NamedTuple):
    latents: Shared
    ropes: Shared
    full: Shared
    empty: Shared


def key_windows(cache: Tensor) -> list[TensorDescriptor]:
    """Of the latents and of the rope keys: [first slot, a block of slots from there, columns]. The windows overlap.

    A swizzled row has 128 bytes, so in FP8 the rope keys come with what follows them.
    """
    slots, _, entry = cache.shape
    return [
        tma_descriptor(cache, [slots, BLOCK.value, entry], [entry, entry, 1], [1, BLOCK.value, columns])
        for columns in (LATENT.value, 128 // cache.element_size())
    ]


@gluon.jit
def new_key_ring(latents: Pointer, ropes: Pointer) -> KeyRing:
    """For those windows."""
    return KeyRing(
        latents=gl.allocate_shared_memory(latents.dtype, [2, 1, BLOCK, LATENT], latents.layout),
        ropes=gl.allocate_shared_memory(ropes.dtype, [2, 1, BLOCK, ropes.block_shape[2]], ropes.layout),
        full=new_barriers(2, 1),
        empty=new_barriers(2, 1),
    )


@gluon.jit
def slot_of(split: Split, first: Value, PAGE: constexpr, FIXED_SPLITS: constexpr) -> Value:
    """Where the split's key `first` lies in the cache."""
    key = first + keys_skipped(first, split.stripe, FIXED_SPLITS) if FIXED_SPLITS else first
    return gl.load(split.pages + key // PAGE, first < split.end, 0) * PAGE + key % PAGE


@gluon.jit
def load_keys(keys: KeyRing, windows: Pointer, slot: Value, left: Value, stage: Value) -> None:
    """With fewer keys `left` than a block, the copy runs off the end of an earlier window, and TMA fills in zeros."""
    latent_windows, rope_windows = windows
    if left > 0:
        gap = gl.maximum(BLOCK - left, 0)
        landed = keys.full.index(stage)
        mbarrier.expect(landed, latent_windows.block_type.nbytes + rope_windows.block_type.nbytes)
        tma_load(latent_windows, [slot - gap, gap, 0], landed, keys.latents.index(stage))
        tma_load(rope_windows, [slot - gap, gap, LATENT], landed, keys.ropes.index(stage))


@gluon.jit
def load_queries(
    q: Pointer, first_query: Value, live: Value, TOKEN: constexpr, HEAD: constexpr, HEADS: constexpr,
    QUERIES: constexpr, WIDTH: constexpr,
) -> Shared:  # fmt: skip
    layout: constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, QUERIES, gl.SliceLayout(1, layout))
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    q += ((first_query + row) // HEADS * TOKEN + (first_query + row) % HEADS * HEAD)[:, None] + column[None, :]
    buffer = gl.allocate_shared_memory(q.dtype.element_ty, [1, QUERIES, WIDTH], swizzled(16))
    cp_async(buffer.index(0), q, (row < live)[:, None])
    return buffer
