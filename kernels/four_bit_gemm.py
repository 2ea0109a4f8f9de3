"""The GEMM for four-bit weights (INT4, AWQ, MXFP4, NVFP4) and 16-bit activations: dense, or grouped by expert.

The weights are the MMA's A operand, which may stay in registers. A word holds just what one thread gives to the
MMAs of 32 columns (see `pack_four_bits`), so a tile goes from shared memory to registers packed, and is decoded and
scaled there, two values to an instruction. The scales are in the weights by then, so a K step spans many groups.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .activation import silu_and_mul
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    ceil_div,
    has_e4m3,
    is_hopper,
    launch,
    multiprocessors,
    prefetch,
)
from .fp8 import from_e4m3
from .gemm_tiles import GemmTile, find_tile, most_tiles
from .matrices import QuantizedMatrix
from .routing import Assignment
from .split_k import new_partials, sum_splits

PROGRAMS_PER_SM = 3  # that are resident with the small tile; two if it is 512 deep
MOST_SPLITS = 8  # of K
LEAST_STEPS = 2  # in a split
MOST_BLOCKS = 8  # of rows, for one program of a shallow GEMM
# In bf16, e2m1 values come out 2^126 too small. Their scales make up for this power of two, and `shortfall` for the
# rest, which saves a multiplication. The weights are exact while their scales are between 2^-61 and 2^65.
SCALE_BOOST = tl.constexpr(62)


@triton.jit
def _pair(words: Value, PLACE: constexpr, ENCODING: constexpr, BF16: constexpr, PTX: constexpr) -> Value:
    """The bits of two 16-bit floats, from the values at PLACE in a word's halves.

    An integer goes into the mantissa of the power of two whose last place is 1. An e2m1 value is laid over the sign,
    the exponent's lowest bits and the mantissa's highest, which is right but for the exponent's bias.
    """
    if ENCODING == "int4" and PTX:  # the compiler takes an instruction for each constant
        one: constexpr = 0x43004300 if BF16 else 0x64006400
        operands = [words >> 4 * PLACE, tl.cast(one, tl.uint32)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, 0xF000F, $2, 0xEA;", "=r,r,r", operands, tl.uint32, True, 1)
    elif ENCODING == "int4":
        return (words >> 4 * PLACE) & 0x000F000F | (0x43004300 if BF16 else 0x64006400)
    else:
        if PLACE < 2:  # see `E2M1_BITS`
            pair = (words << 6 * PLACE) & 0x81C081C0
        elif PLACE == 2:
            pair = (words >> 4 | words << 28) & 0x81C081C0
        else:
            pair = (words << 2) & 0x80C080C0 | (words >> 6) & 0x01000100
        return pair if BF16 else pair & 0x80008000 | (pair << 3) & 0x0E000E00


@triton.jit
def decode_values(words: Value, DTYPE: constexpr, ENCODING: constexpr, PTX: constexpr) -> Value:
    """[rows, columns] in DTYPE from words [rows, columns / 8]: exact, but see SCALE_BOOST."""
    rows: constexpr = words.shape[0]
    columns: constexpr = words.shape[1] * 8
    bf16: constexpr = DTYPE == tl.bfloat16  # noqa: SIM300
    half: constexpr = tl.bfloat16 if bf16 else tl.float16
    words = words.to(tl.uint32, bitcast=True)
    even = tl.join(_pair(words, 0, ENCODING, bf16, PTX), _pair(words, 2, ENCODING, bf16, PTX))
    odd = tl.join(_pair(words, 1, ENCODING, bf16, PTX), _pair(words, 3, ENCODING, bf16, PTX))
    pairs = tl.join(even, odd)
    bits = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    bits = bits.reshape(rows, columns // 32, 4, 4, 2)  # [rows, run, thread, place, half]
    values = bits.permute(0, 1, 3, 2, 4).reshape(rows, columns).to(half, bitcast=True)
    if ENCODING == "int4":
        values -= tl.cast((128 if bf16 else 1024) + 8.0, half)
    elif not bf16:
        values *= tl.cast(2.0**14, half)
    elif PTX:  # or the compiler takes the pairs apart to scale them
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, True, 2)
    return values.to(DTYPE)


@triton.jit
def decode_scales(scales: Value, DTYPE: constexpr, ENCODING: constexpr, NATIVE: constexpr) -> Value:
    bf16: constexpr = DTYPE == tl.bfloat16  # noqa: SIM300
    if ENCODING == "mxfp4" and bf16:
        scales = ((scales.to(tl.uint16) + SCALE_BOOST) << 7).to(DTYPE, bitcast=True)
    elif ENCODING == "mxfp4":
        scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif ENCODING == "nvfp4":  # straight from fp16 to bf16 is a slow instruction
        scales = from_e4m3(scales, NATIVE).to(tl.float32) * (2.0**SCALE_BOOST if bf16 else 1.0)
    return scales.to(DTYPE)


@triton.constexpr_function
def shortfall(dtype: tl.dtype, encoding: str) -> float:
    """The factor that decoded and scaled weights lack."""
    return 2.0 ** (126 - SCALE_BOOST.value) if encoding != "int4" and dtype == tl.bfloat16 else 1.0


@triton.jit
def decode_zeros(zeros: Value, DTYPE: constexpr) -> Value:
    """What `decode_values`, which takes every zero point for 8, has still to subtract."""
    return (zeros.to(tl.float32) - 8).to(DTYPE)


@triton.jit
def _spread(by_group: Value, COLUMNS: constexpr) -> Value:
    rows: constexpr = by_group.shape[0]
    groups: constexpr = by_group.shape[1]
    return by_group[:, :, None].broadcast_to(rows, groups, COLUMNS // groups).reshape(rows, COLUMNS)


@triton.jit
def _tokens(x_rows: Pointer, live: Value, step: Value, K: constexpr, BLOCK_K: constexpr) -> Value:
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(x_rows[:, None] + k, live[:, None] if K % BLOCK_K == 0 else live[:, None] & (k < K), 0.0)


@triton.jit
def _along_rows(matrix: Pointer, row: Value, step: Value, WIDTH: constexpr, BLOCK: constexpr) -> Value:
    k = step * BLOCK + tl.arange(0, BLOCK)[None, :]
    cells = matrix + row[:, None] * WIDTH + k
    return tl.load(cells) if WIDTH % BLOCK == 0 else tl.load(cells, k < WIDTH, 0)


@triton.jit
def _k_step(
    acc: Value, a: Value, words: Pointer, scales: Pointer, zero_points: Pointer, row: Value, step: Value,
    WORDS: constexpr, GROUPS: constexpr, GROUP: constexpr, BLOCK_K: constexpr, ENCODING: constexpr, NATIVE: constexpr,
) -> Value:  # fmt: skip
    """Add the product of weights `row` with the tokens `a` to acc [rows, tokens].

    Triton decodes them in registers only while every operand derives from the loads: an `arange` sends the decoded tile
    through shared memory.
    """
    packed = _along_rows(words, row, step, WORDS, BLOCK_K // 8)
    stored = _along_rows(scales, row, step, GROUPS, BLOCK_K // GROUP)
    ptx: constexpr = NATIVE and (ENCODING != "int4" or a.shape[0] <= 16)  # with it, INT4's large tiles spill more
    values = decode_values(packed, a.dtype, ENCODING, ptx)
    if zero_points is not None:
        values -= _spread(decode_zeros(_along_rows(zero_points, row, step, GROUPS, BLOCK_K // GROUP), a.dtype), BLOCK_K)
    values *= _spread(decode_scales(stored, a.dtype, ENCODING, NATIVE), BLOCK_K)
    return tl.dot(values, tl.trans(a), acc, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens", "blocks"])
def _four_bit_gemm(
    x: Pointer, words: Pointer, scales: Pointer, zero_points: Pointer, matrix_scales: Pointer, out: Pointer,
    partials: Pointer, counts: Pointer, members: Pointer, topk_weights: Pointer, tokens: Value, blocks: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, X_STRIDE: constexpr, OUT_STRIDE: constexpr,
    GATED: constexpr, ENCODING: constexpr, WORDS: constexpr, GROUPS: constexpr, GROUP: constexpr,
    MATRIX_ROWS: constexpr, NATIVE: constexpr, BLOCK_E: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    BLOCK_K: constexpr, STAGES: constexpr, CLAMP: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """GATED: gathers tokens and writes rows packed by expert. Grouped otherwise: reads those, scatters to picks.

    If K is one step and the GEMM is not gated, a program takes `blocks` blocks of rows. Else it takes one, and the
    grid's second axis splits K: with several splits the result goes to `partials` [out's rows, splits, weight rows].
    """
    columns: constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    rows: constexpr = 2 * N if GATED else N
    m = tl.arange(0, BLOCK_M)
    n = tl.arange(0, BLOCK_N)
    if counts is None:  # tokens vary fastest, so that the weights are read once
        first_row = tl.program_id(0) % tl.cdiv(tokens, BLOCK_M) * BLOCK_M
        first_block = tl.program_id(0) // tl.cdiv(tokens, BLOCK_M) * blocks
        expert = 0 * first_row
        pick = first_row + m
        live = pick < tokens
    else:
        programs = tl.cdiv(tl.cdiv(N, columns), blocks)
        first_block = tl.program_id(0) % programs * blocks
        if GATED:
            await_inputs(PDL)
        # The down GEMM may read the routing early: the kernel before it has waited for that.
        tile = tl.program_id(0) // programs
        expert, first_row, live, pick = find_tile(tile, counts, members, tokens, EXPERTS, BLOCK_E, BLOCK_M)
    words += expert.to(tl.int64) * (rows * WORDS)
    scales += expert.to(tl.int64) * (rows * GROUPS)
    if zero_points is not None:
        zero_points += expert.to(tl.int64) * (rows * GROUPS)
    row = n // columns * N + tl.minimum(first_block * columns + n % columns, N - 1)
    if not GATED:
        if K <= BLOCK_K:  # noqa: SIM102 (the first test is made at compile time)
            if expert < EXPERTS:
                prefetch(words + row * WORDS, PDL)
                prefetch(scales + row * GROUPS, PDL)
        await_inputs(PDL)
    if expert >= EXPERTS:
        return

    x += (pick // PICKS if GATED else first_row + m).to(tl.int64) * X_STRIDE
    out_row = (first_row + m if GATED else pick).to(tl.int64)
    weight = 1.0 if GATED or counts is None else tl.load(topk_weights + pick, live, 0.0)[None, :]
    weight *= shortfall(x.dtype.element_ty, ENCODING)
    if matrix_scales is not None:
        matrix_scales += expert * (rows // MATRIX_ROWS)
    zeros = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    if K <= BLOCK_K and not GATED:
        a = _tokens(x, live, 0, K, BLOCK_K)
        for block in tl.range(first_block, tl.minimum(first_block + blocks, tl.cdiv(N, BLOCK_N)), num_stages=STAGES):
            column = block * BLOCK_N + n
            row = column if N % BLOCK_N == 0 else tl.minimum(column, N - 1)
            result = _k_step(
                zeros, a, words, scales, zero_points, row, 0, WORDS, GROUPS, GROUP, BLOCK_K, ENCODING, NATIVE
            )
            result *= weight
            if matrix_scales is not None:
                result *= tl.load(matrix_scales + row // MATRIX_ROWS)[:, None]
            inside = live[None, :] & (column < N)[:, None]
            tl.store(out + out_row[None, :] * OUT_STRIDE + column[:, None], result, inside)
    else:
        steps = tl.cdiv(K, BLOCK_K)
        split = tl.program_id(1)
        splits = tl.num_programs(1)
        acc = zeros
        for step in tl.range(split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES):
            a = _tokens(x, live, step, K, BLOCK_K)
            acc = _k_step(
                acc, a, words, scales, zero_points, row, step, WORDS, GROUPS, GROUP, BLOCK_K, ENCODING, NATIVE
            )
        acc *= weight
        if matrix_scales is not None:
            acc *= tl.load(matrix_scales + row // MATRIX_ROWS)[:, None]
        if splits > 1:
            inside = live[None, :] & (first_block * columns + n % columns < N)[:, None]
            tl.store(partials + (out_row * splits + split)[None, :] * rows + row[:, None], acc, inside)
        else:
            if GATED:
                gate, up = tl.split(acc.reshape(2, columns, BLOCK_M).permute(1, 2, 0))
                finished = silu_and_mul(gate, up, CLAMP)
            else:
                finished = acc
            column = first_block * columns + tl.arange(0, columns)[:, None]
            tl.store(out + out_row[None, :] * OUT_STRIDE + column, finished, live[None, :] & (column < N))


def choose_tile(tokens: float, k: int, *, gated: bool, fp32: bool, batch_invariant: bool) -> GemmTile:
    """`tokens` is about the most that a matrix meets."""
    if fp32 or not is_hopper():
        return GemmTile(m=16 if tokens <= 16 or batch_invariant else 64, n=64, k=32 if fp32 else 128, warps=4, stages=2)
    if tokens <= 16 and not batch_invariant:
        # In one step, a program goes on through several blocks of rows. In two, it is twice as slow.
        return GemmTile(m=16, n=64, k=512 if k <= 512 and not gated else 256, warps=4, stages=4)
    return GemmTile(m=32 if tokens <= 32 and not batch_invariant else 64, n=128, k=256, warps=4, stages=2)


def four_bit_gemm(
    x: Tensor,
    matrix: QuantizedMatrix,
    *,
    out: Tensor,
    tokens_per_matrix: float,
    assignment: Assignment | None = None,
    gated: bool = False,
    clamp: float = 0.0,
    batch_invariant: bool = False,
) -> None:
    """Dense, or grouped by `assignment`: then `tokens_per_matrix` is a mean, and a hint."""
    most = tokens_per_matrix * (2 if assignment else 1)
    stack, _, words = matrix.values.shape
    n = out.shape[-1]
    k = matrix.columns
    tile = choose_tile(most, k, gated=gated, fp32=x.dtype == torch.float32, batch_invariant=batch_invariant)
    block_k = max(matrix.column_group, min(tile.k, block_for(k, 32)))
    steps = ceil_div(k, block_k)
    row_blocks = ceil_div(matrix.rows, tile.n)
    tokens, picks = assignment.topk_ids.shape if assignment else (len(x), 1)
    tiles = most_tiles(assignment, tile) if assignment else ceil_div(tokens, tile.m)

    # Few programs leave the memory idle, and many short ones spend their time finding their tile.
    busy_tiles = max(1.0, stack * max(1 - math.exp(-tokens_per_matrix), tokens_per_matrix / tile.m))
    waves = busy_tiles * row_blocks / (PROGRAMS_PER_SM * multiprocessors())
    blocks = splits = 1
    if steps == 1 and not gated:
        blocks = max(1, min(MOST_BLOCKS, int(waves / 4)))
    elif not batch_invariant and (gated or not assignment):
        affordable = min(busy_tiles, stack) * k / (32 * len(out))  # partial sums of a quarter of the weights' bytes
        wanted = max(1, int(min(MOST_SPLITS, steps / LEAST_STEPS, 1 / waves, affordable)))
        splits = ceil_div(steps, ceil_div(steps, wanted))
    partials = new_partials(out, len(out) if splits > 1 else 1, matrix.rows, splits)

    routing = (assignment.counts, assignment.members, assignment.topk_weights) if assignment else (None, None, None)
    matrix_rows = matrix.rows // matrix.matrix_scales.shape[1] if matrix.matrix_scales is not None else 0
    launch(
        _four_bit_gemm, (tiles * ceil_div(row_blocks, blocks), splits),
        x, matrix.values, matrix.scales, matrix.zeros, matrix.matrix_scales, out, partials, *routing, tokens, blocks,
        EXPERTS=stack, PICKS=picks, N=n, K=k, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(-2), GATED=gated,
        ENCODING=matrix.encoding.value, WORDS=words, GROUPS=matrix.scales.shape[2], GROUP=matrix.column_group,
        MATRIX_ROWS=matrix_rows, NATIVE=has_e4m3(), BLOCK_E=block_for(stack), BLOCK_M=tile.m, BLOCK_N=tile.n,
        BLOCK_K=block_k, STAGES=tile.stages, CLAMP=clamp, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        sum_splits(partials, out, gated=gated, clamp=clamp)
