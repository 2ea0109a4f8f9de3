"""What the decode kernels share: a program's split, and the loads of its queries and of DeepSeek's latent cache."""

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
HALF = gl.constexpr(256)  # of the latent's columns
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


class Handover(NamedTuple):
    """A ring from the warpgroup that computes the softmax to those that weigh the latents."""

    probs: Shared
    factors: Shared  # each block's rescale, and at the end 1 / row_sum
    full: Shared
    empty: Shared


class Targets(NamedTuple):
    """Where the program's results go. The pointers are at its first query."""

    out: Pointer
    partial: Pointer
    partial_lse: Pointer
    first_query: Value
    live: Value  # how many queries are real
    alone: Value  # the group has no other split, so the result goes straight to `out`


def key_window(cache: Tensor, columns: int) -> TensorDescriptor:
    """[first slot, a block of slots from there, columns]. The windows overlap."""
    slots, _, entry = cache.shape
    return tma_descriptor(cache, [slots, BLOCK.value, entry], [entry, entry, 1], [1, BLOCK.value, columns])


def key_windows(cache: Tensor) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Of a 16-bit cache's latents, and of its rope keys."""
    return key_window(cache, LATENT.value), key_window(cache, ROPE.value)


@gluon.jit
def targets_at(
    out: Pointer, partial: Pointer, partial_lse: Pointer, index: Value, first_query: Value, live: Value, alone: Value
) -> Targets:
    """`index` is the first query's row of the partial results."""
    return Targets(
        out=out + first_query * LATENT,
        partial=partial + index * LATENT,
        partial_lse=partial_lse + index,
        first_query=first_query,
        live=live,
        alone=alone,
    )


@gluon.jit
def planned_split(
    splits: Pointer, number: Value, rows: Pointer, block_table: Pointer, GROUP_SIZE: constexpr, TABLE_ROW: constexpr
) -> tuple[Split, Value, Value]:
    """One of `plan_splits`; with its group's first token, and whether the group has no other."""
    first_token = gl.load(splits + 4 * number) * GROUP_SIZE
    start = gl.load(splits + 4 * number + 1)
    end = gl.load(splits + 4 * number + 2)
    alone = gl.load(splits + 4 * number + 3) == 1
    pages = block_table + gl.load(rows + first_token, end > 0, 0) * TABLE_ROW
    return Split(pages=pages, start=start, end=end, stripe=number), first_token, alone


@gluon.jit
def new_key_ring(latents: Pointer, ropes: Pointer) -> KeyRing:
    """For `key_windows`."""
    return KeyRing(
        latents=gl.allocate_shared_memory(latents.dtype, [2, 1, BLOCK, LATENT], latents.layout),
        ropes=gl.allocate_shared_memory(ropes.dtype, [2, 1, BLOCK, ROPE], ropes.layout),
        full=new_barriers(2, 1),
        empty=new_barriers(2, 1),
    )


@gluon.jit
def slot_of(split: Split, first: Value, PAGE: constexpr, FIXED_SPLITS: constexpr) -> Value:
    """Where the split's key `first` lies in the cache."""
    key = first + keys_skipped(first, split.stripe, FIXED_SPLITS) if FIXED_SPLITS else first
    return gl.load(split.pages + key // PAGE, first < split.end, 0) * PAGE + key % PAGE


@gluon.jit
def prefetch_block(cache: Pointer, slot: Value, left: Value, ENTRY: constexpr, PDL: constexpr) -> None:
    """Have one thread ask TMA to bring keys into the L2 cache. Shared memory must wait: the newest are not written."""
    entry_bytes: constexpr = ENTRY * cache.dtype.element_ty.primitive_bitwidth // 8
    if PDL:
        gl.inline_asm_elementwise(
            """{
            .reg .pred asks;
            mov.u32 $0, %tid.x;
            setp.eq.u32 asks, $0, 0;
            setp.gt.and.s32 asks, $2, 0, asks;
            @asks cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [(cache + slot.to(gl.int64) * ENTRY).to(gl.int64), gl.minimum(left, BLOCK) * entry_bytes],
            gl.int32, False, 1,
        )  # fmt: skip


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
def query_cells(
    q: Pointer, first_query: Value, live: Value, TOKEN: constexpr, HEAD: constexpr, HEADS: constexpr,
    QUERIES: constexpr, WIDTH: constexpr,
) -> tuple[Pointer, Value]:  # fmt: skip
    """[QUERIES, WIDTH], and the mask of the live ones."""
    layout: constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, QUERIES, gl.SliceLayout(1, layout))
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    q += ((first_query + row) // HEADS * TOKEN + (first_query + row) % HEADS * HEAD)[:, None] + column[None, :]
    return q, (row < live)[:, None]


@gluon.jit
def load_queries(
    q: Pointer, first_query: Value, live: Value, TOKEN: constexpr, HEAD: constexpr, HEADS: constexpr,
    QUERIES: constexpr, WIDTH: constexpr,
) -> Shared:  # fmt: skip
    cells, mask = query_cells(q, first_query, live, TOKEN, HEAD, HEADS, QUERIES, WIDTH)
    buffer = gl.allocate_shared_memory(q.dtype.element_ty, [1, QUERIES, WIDTH], swizzled(16))
    cp_async(buffer.index(0), cells, mask)
    return buffer
