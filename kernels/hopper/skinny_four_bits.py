"""The skinny expert GEMMs for four-bit weights, which go from shared memory to registers packed, and are decoded there.

A program has all of its weights in flight at once: 64 rows of up to four K steps.
"""

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..backend import Pointer, Value, await_inputs, block_for, ceil_div, launch, triton_dtype
from ..four_bit_gemm import decode_scales, decode_values, decode_zeros, shortfall
from ..matrices import QuantizedMatrix
from ..routing import Assignment
from ..split_k import new_partials, sum_splits
from .rings import Shared, await_full, cp_async, mma_layout, new_barriers, swizzled, sync_warps
from .skinny_tiles import EXPERT_TOKENS, MOST_TOKENS, ROWS, find_tile, load_stage, picks_of, steps_of

STEP = gl.constexpr(256)  # columns: 128 bytes of words
HALF = gl.constexpr(128)  # columns that are decoded at a time
MOST_STEPS = 4
DEEP_COLUMNS = 4096  # with more, programs of half as many steps fill the SMs more evenly
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
# A thread has the words of its own A fragments; see `pack_four_bits`.
WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 4], [0, 8], [0, 16]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 32],
    )
)


@gluon.jit
def _by_half(packed: Pointer, first_step: Value, K: constexpr, STEPS: constexpr) -> Value:
    """A tuple with the scales, or the zero points, of each HALF columns. Past K, the input is zeros."""
    halves = ()
    for half in gl.static_range(2 * STEPS):
        halves += (gl.load(packed + gl.minimum(2 * first_step + half, K // HALF - 1)),)  # type: ignore[assignment]
    return halves


@gluon.jit
def _by_group(packed: Value, groups: Value, STORED: constexpr) -> Value:
    """[rows, groups] beside `groups` [rows, groups, columns], from one integer for each row."""
    layout: constexpr = gl.SliceLayout(2, groups.type.layout)
    bits: constexpr = STORED.primitive_bitwidth
    shift = bits * gl.arange(0, groups.shape[1], gl.SliceLayout(0, layout))[None, :]
    each = gl.convert_layout(packed, gl.SliceLayout(1, layout), assert_trivial=True)[:, None] >> shift
    return each.to(gl.uint16 if bits == 16 else gl.uint8).to(STORED, bitcast=True)


@gluon.jit
def _decoded(
    ring: Shared, full: Shared, scales: Value, zeros: Value, HALF_STEP: constexpr,
    DTYPE: constexpr, STORED: constexpr, ENCODING: constexpr, GROUP: constexpr,
) -> Value:  # fmt: skip
    """The A operand for HALF columns, once they have landed."""
    operand: constexpr = gl.DotOperandLayout(0, mma_layout(EXPERT_TOKENS), 2)
    words = ring.index(await_full(full, HALF_STEP // 2)).reshape([ROWS, STEP // 8]).load(WORDS)
    halves = gl.split(gl.permute(gl.reshape(words, [ROWS, 2, HALF // 8]), [0, 2, 1]))
    values = decode_values(halves[HALF_STEP % 2], DTYPE, ENCODING, True)
    values = gl.convert_layout(values, operand, assert_trivial=True)
    groups = values.reshape([ROWS, HALF // GROUP, GROUP])
    if zeros is not None:
        groups -= decode_zeros(_by_group(zeros[HALF_STEP], groups, gl.uint8), DTYPE)[:, :, None]
    groups *= decode_scales(_by_group(scales[HALF_STEP], groups, STORED), DTYPE, ENCODING, True)[:, :, None]
    return gl.convert_layout(groups.reshape([ROWS, HALF]), operand, assert_trivial=True)


@gluon.jit(do_not_specialize=["tokens"])
def _skinny_four_bit_gemm(
    x: Pointer, words: Pointer, scales: Pointer, zeros: Pointer, matrix_scales: Pointer, out: Pointer,
    tokens: Value, topk_ids: Pointer, topk_weights: Pointer, counts: Pointer, members: Pointer,
    N: constexpr, K: constexpr, X_STRIDE: constexpr, OUT_STRIDE: constexpr, PICKS: constexpr, ENCODING: constexpr,
    STORED: constexpr, GROUP: constexpr, MATRIX_ROWS: constexpr, STEPS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid and `out` are those of `_skinny_gemm`.

    An integer of `scales` or `zeros` has those of HALF columns.
    """
    dtype: constexpr = x.dtype.element_ty
    layout: constexpr = mma_layout(EXPERT_TOKENS)
    ring = gl.allocate_shared_memory(gl.int32, [STEPS, 1, ROWS, STEP // 8], words.layout)
    inputs = gl.allocate_shared_memory(dtype, [EXPERT_TOKENS, STEPS * STEP], swizzled(16))
    full = new_barriers(STEPS, 1)
    fence_async_shared()
    sync_warps()

    first_step = gl.program_id(2) * STEPS
    if topk_weights is None:  # the down GEMM may read the routing early: the first GEMM has waited for that
        await_inputs(PDL)
    expert, members, live = find_tile(topk_ids, counts, members, tokens)
    if expert < 0:
        await_inputs(PDL)
    else:
        first_row = expert * N + gl.program_id(1) * ROWS
        n = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        first_half = (first_row + n).to(gl.int64) * (K // HALF)
        stored = _by_half(scales + first_half, first_step, K, STEPS)
        if zeros is None:
            stored_zeros: constexpr = None
        else:
            stored_zeros = _by_half(zeros + first_half, first_step, K, STEPS)
        by_token: constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
        token = gl.arange(0, EXPERT_TOKENS, gl.SliceLayout(1, by_token))
        k = first_step * STEP + gl.arange(0, STEPS * STEP, gl.SliceLayout(0, by_token))[None, :]
        source = x + (picks_of(members, token, live) // PICKS * X_STRIDE)[:, None] + k
        m = gl.arange(0, EXPERT_TOKENS, gl.SliceLayout(0, layout))
        out_row = picks_of(members, m, live)
        if topk_weights is None:
            cp_async(inputs, source, (token < live)[:, None] & (k < K))
        for step in range(STEPS):  # last: behind the weights, the small loads would take microseconds
            load_stage(words, ring, full, step, first_step, first_row)
        weight = 1.0 if topk_weights is None else gl.load(topk_weights + out_row)[None, :]
        weight *= shortfall(dtype, ENCODING)
        if matrix_scales is not None:
            weight *= gl.load(matrix_scales + first_row // MATRIX_ROWS)
        if topk_weights is not None:
            # The down GEMM decodes one half while its input is made. More would take too many registers.
            values = _decoded(ring, full, stored, stored_zeros, 0, dtype, STORED, ENCODING, GROUP)
            # These two keep LLVM and ptxas from moving that work past the wait.
            values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)
            await_full(full, 0)
        await_inputs(PDL)
        if topk_weights is not None:
            cp_async(inputs, source, (token < live)[:, None] & (k < K))
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        sync_warps()

        acc = gl.zeros([ROWS, EXPERT_TOKENS], gl.float32, layout)
        for half in gl.static_range(2 * STEPS):
            if half > 0 or topk_weights is None:
                values = _decoded(ring, full, stored, stored_zeros, half, dtype, STORED, ENCODING, GROUP)
            acc = warpgroup_mma(values, inputs.slice(half * HALF, HALF, 1).permute((1, 0)), acc)
        target = out + out_row[None, :] * OUT_STRIDE + gl.program_id(2) * N + gl.program_id(1) * ROWS + n[:, None]
        gl.store(target, (acc * weight).to(out.dtype.element_ty), (m < live)[None, :])


def _scale_bytes(matrix: QuantizedMatrix) -> int:
    """Of HALF columns of a row."""
    return HALF.value // matrix.column_group * matrix.scales.element_size()


def _steps(matrix: QuantizedMatrix) -> int:
    """Of K, for one program."""
    most = MOST_STEPS if matrix.columns <= DEEP_COLUMNS else MOST_STEPS // 2
    return min(most, block_for(matrix.columns // STEP.value, 1))


def _splits(matrix: QuantizedMatrix) -> int:
    return ceil_div(matrix.columns, _steps(matrix) * STEP.value)


def suits(x: Tensor, gate_up: QuantizedMatrix, down: QuantizedMatrix) -> bool:
    return (
        x.element_size() == 2
        and x.data_ptr() % 16 == x.stride(0) % 8 == 0
        and all(_scale_bytes(each) in INTEGERS and each.scales.element_size() <= 2 for each in (gate_up, down))
        and len(x) <= MOST_TOKENS
        and gate_up.columns % STEP.value == down.columns % STEP.value == 0
        and down.columns <= MOST_STEPS * STEP.value
    )


def _launch_gemm(x: Tensor, matrix: QuantizedMatrix, out: Tensor, assignment: Assignment, *, weighted: bool) -> None:
    topk_ids, topk_weights, counts, members = assignment
    parts = 1 if matrix.matrix_scales is None else matrix.matrix_scales.shape[1]
    scales = matrix.scales.view(INTEGERS[_scale_bytes(matrix)])
    zeros = None if matrix.zeros is None else matrix.zeros.view(INTEGERS[HALF.value // matrix.column_group])
    picks = topk_ids.numel()
    launch(
        _skinny_four_bit_gemm, (picks, matrix.rows // ROWS.value, _splits(matrix)),
        x, steps_of(matrix.values, 1), scales, zeros, matrix.matrix_scales, out, len(topk_ids),
        topk_ids, topk_weights if weighted else None, counts, members,
        N=matrix.rows, K=matrix.columns, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), PICKS=picks // len(x),
        ENCODING=matrix.encoding.value, STORED=triton_dtype(matrix.scales.dtype), GROUP=matrix.column_group,
        MATRIX_ROWS=matrix.rows // parts, STEPS=_steps(matrix), num_warps=4,
    )  # fmt: skip


def skinny_four_bit_experts(
    x: Tensor, gate_up: QuantizedMatrix, down: QuantizedMatrix, assignment: Assignment, out: Tensor, clamp: float
) -> Tensor:
    """Fill and return `out`, [tokens, picks, hidden]."""
    picks = assignment.topk_ids.numel()
    partials = new_partials(out, picks, gate_up.rows, _splits(gate_up))
    _launch_gemm(x, gate_up, partials, assignment, weighted=False)
    inner = out.new_empty(picks, down.columns)
    sum_splits(partials, inner, gated=True, clamp=clamp)
    _launch_gemm(inner, down, out.view(picks, -1), assignment, weighted=True)
    return out
