"""How a program of a skinny GEMM finds its tokens, and loads its weights.

With routing, there is a program for each pick. That of every eighth pick in an expert's list takes a tile of that list,
and the others end. So a program knows its expert after one load, with no search through all experts' counts.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..backend import Pointer, Value
from .rings import Shared, tma_descriptor, tma_load

ROWS = gl.constexpr(64)  # of weights, for one program
STEP_BYTES = 128  # of each row, in a K step
EXPERT_TOKENS = gl.constexpr(8)  # of a tile
MOST_TOKENS = 32 * EXPERT_TOKENS.value  # with routing: a warp looks at all of an expert's tiles at once


def steps_of(values: Tensor, steps: int, rows: int = ROWS.value) -> TensorDescriptor:
    """A matrix or a stack as [K steps, all rows, a step's columns], to load `steps` of `rows` at a time."""
    k = values.shape[-1]
    block_k = STEP_BYTES // values.element_size()
    shape = [k // block_k, values.numel() // k, block_k]
    return tma_descriptor(values, shape, [block_k, values.stride(-2), 1], [steps, rows, block_k])


@gluon.jit
def find_tile(topk_ids: Pointer, counts: Pointer, members: Pointer, tokens: Value) -> tuple[Value, Pointer, Value]:
    """(the expert, or a negative number if the pick leads no tile; the tile's picks; how many there are, or more)"""
    pick = gl.program_id(0)
    expert = gl.load(topk_ids + pick)
    members += expert * tokens
    live = (expert >= 0).to(gl.int32)
    if (expert >= 0) & (tokens > 1):
        count = gl.load(counts + expert)
        first = EXPERT_TOKENS * gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
        leads = (gl.load(members + first, first < tokens, -1) == pick) & (first < count)
        done = gl.max(gl.where(leads, first, -1), 0)
        expert = gl.where(done < 0, -1, expert)
        members += done
        live = gl.where(done < 0, 0, count - done)
    return expert, members, live


@gluon.jit
def picks_of(members: Pointer, m: Value, live: Value) -> Value:
    """Those of a tile's rows `m`. The first is the program's own, and so a lone token waits for no load."""
    if members is None:
        return m
    else:
        return gl.load(members + m, (m > 0) & (m < live), gl.program_id(0))


@gluon.jit
def load_stage(values: Pointer, ring: Shared, full: Shared, turn: Value, first_step: Value, row: Value) -> None:
    stage = turn % ring.shape[0]
    mbarrier.expect(full.index(stage), values.block_type.nbytes)
    tma_load(values, [first_step + turn * ring.shape[1], row, 0], full.index(stage), ring.index(stage))
