"""How the grouped GEMMs cut each expert's tokens into tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr

from .backend import Pointer, Value
from .routing import Assignment


class Tile(NamedTuple):
    tokens: int
    outputs: int  # rows of the weight matrix: half gate and half up in the first GEMM
    depth: int
    warps: int
    stages: int
    weights_first: bool = False  # weights as the tensor cores' long operand, for few tokens
    descriptors: bool = False  # contiguous operands come through the bulk copy engine


def most_tiles(assignment: Assignment, tile: Tile) -> int:
    """A bound that the host knows without the counts."""
    picks = assignment.topk_ids.numel()
    return min(picks, picks // tile.tokens + assignment.counts.shape[0])


@triton.jit
def find_tile(
    tile: Value, counts: Pointer, members: Pointer, tokens: Value,
    EXPERTS: constexpr, BLOCK_E: constexpr, BLOCK_M: constexpr,
) -> tuple[Value, Value, Value, Value]:  # fmt: skip
    """(expert, first row among all experts' rows, which rows are real, their picks).

    Past the last tile, the expert is EXPERTS or more.
    """
    every, m = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_M)
    count = tl.load(counts + every, every < EXPERTS, 0)
    tiles = tl.cdiv(count, BLOCK_M)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    done = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M
    live = done + m < tl.sum(tl.where(every == expert, count, 0))
    pick = tl.load(members + expert * tokens + done + m, live, 0)
    return expert, tl.sum(tl.where(before, count, 0)) + done, live, pick
