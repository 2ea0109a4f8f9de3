"""Rings of buffers in shared memory, which a producer fills and consumers drain.

Turn t uses buffer t % stages. Its `full` mbarrier opens when the data has landed, and its `empty` one
when every consumer has released it. Each side counts turns on its own.
"""

from typing import TypeAlias

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..backend import Value

Shared: TypeAlias = gl.shared_memory_descriptor  # a buffer in shared memory, or a tuple of them

# Triton renamed these after 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def swizzled(bits: int, rank: int = 2, row_bytes: int = 128) -> gl.NVMMASharedLayout:
    """How WGMMA wants an operand in shared memory. Rows of 16 bytes are not swizzled."""
    return gl.NVMMASharedLayout(min(row_bytes, 128) if row_bytes > 16 else 0, bits, rank)


@gluon.constexpr_function
def mma_layout(columns: int, k: int = 16, warps: int = 4) -> gl.NVMMADistributedLayout:
    """Of a WGMMA accumulator: each warpgroup has 64 rows in its registers."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, k])


def tma_descriptor(base: Tensor, shape: list[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    size = base.element_size()
    return TensorDescriptor(base, shape, strides, block, swizzled(8 * size, len(shape), block[-1] * size))


@gluon.jit
def new_barriers(STAGES: constexpr, ARRIVALS: constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def await_full(full: Shared, turn: Value) -> Value:
    """Returns the stage."""
    stage = turn % full.shape[0]
    mbarrier.wait(full.index(stage), turn // full.shape[0] & 1)
    return stage


@gluon.jit
def await_empty(empty: Shared, turn: Value) -> Value:
    """Returns the stage, at once in the first phase."""
    stage = turn % empty.shape[0]
    mbarrier.wait(empty.index(stage), turn // empty.shape[0] & 1 ^ 1)
    return stage


@gluon.jit
def signal(barriers: Shared, turn: Value) -> None:
    """One arrival for all of this partition's warps."""
    sync_warps()
    mbarrier.arrive(barriers.index(turn % barriers.shape[0]))
