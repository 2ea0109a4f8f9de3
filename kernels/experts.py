"""Grouped expert GEMMs: gate and up with SwiGLU, then down with the routing weight."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from . import quantized_gemm
from .act_quant import QuantizedActs, dequantize_activations, quantize_activations_triton
from .activation import silu_and_mul, silu_and_mul_torch
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    is_hopper,
    launch,
    loads_first,
    runs_gluon,
)
from .four_bit_gemm import four_bit_gemm
from .gemm_tiles import GemmTile, find_tile, most_tiles
from .matrices import FOUR_BITS, Matrices, QuantizedMatrix, is_four_bits
from .routing import IDENTITY, Assignment

# Above this many tokens for an expert, `hopper/experts.py` beats the general kernels. In FP8 it also saves a launch.
# Warm-up runs sizes that double, so each kernel must serve a range of at least twofold.
PIPELINE_TOKENS = 1
# Up to these, the skinny GEMMs beat both, where they suit.
SKINNY_TOKENS = 0.25
FP8_SKINNY_TOKENS = 1
FOUR_BIT_SKINNY_TOKENS = 0.5


def choose_tiles(tokens_per_expert: float, element_bytes: int) -> tuple[GemmTile, GemmTile]:
    """The tiles of the two GEMMs."""
    if element_bytes == 4 or not is_hopper():
        tile = GemmTile(m=16 if tokens_per_expert <= 16 else 64, n=64, k=128 // element_bytes, warps=4, stages=3)
        return tile, tile
    if tokens_per_expert <= 3:
        small = GemmTile(m=16, n=64, k=128, warps=4, stages=4, swap_ab=True)
        return small, small
    medium = GemmTile(m=64, n=128, k=64, warps=4, stages=3, tma=True)
    if tokens_per_expert <= 32:
        return medium, medium
    if tokens_per_expert <= 64:
        return GemmTile(m=128, n=128, k=64, warps=8, stages=3, tma=True), medium
    # TMA descriptors make a launch slow.
    large = GemmTile(m=128, n=256, k=64, warps=8, stages=4, tma=tokens_per_expert > 128)
    return large, large


def run_experts_torch(
    x: Tensor,
    quantized: QuantizedActs | None,
    gate_up: Matrices,
    down: Matrices,
    assignment: Assignment,
    tokens_per_expert: float,
    batch_invariant: bool = False,
    clamp: float = 0.0,
) -> Tensor:
    """Weighted expert outputs [tokens, picks, hidden]. A pick with no local expert is undefined.

    gate_up [experts, gate | up, hidden]; down [experts, hidden, width]. `quantized` is x as `gate_up` quantises
    it; with it, x's own values are not read. `tokens_per_expert` is a hint, for the choice of tiles.
    """

    def gemm(rows: Tensor, matrices: Matrices, expert: int) -> Tensor:
        if isinstance(matrices, Tensor):
            return (rows @ matrices[expert].T).float()
        return quantized_gemm.gemm_torch(rows, matrices, expert)

    tokens, picks = assignment.topk_ids.shape
    out = x.new_zeros(tokens * picks, x.shape[1])
    source = x
    if quantized and isinstance(gate_up, QuantizedMatrix) and gate_up.act_quant:
        source = dequantize_activations(quantized, gate_up.act_quant)
    for expert, count in enumerate(assignment.counts.tolist()):
        if count:
            members = assignment.members[expert, :count]
            inner = silu_and_mul_torch(gemm(source[members // picks], gate_up, expert), clamp)
            result = gemm(inner.to(x.dtype), down, expert)
            out[members] = (result * assignment.topk_weights.flatten()[members, None]).to(x.dtype)
    return out.view(tokens, picks, -1)


@triton.jit(do_not_specialize=["tokens"])
def _expert_gemm(
    x: Pointer, matrices: Pointer, out: Pointer, counts: Pointer, members: Pointer, topk_weights: Pointer,
    tokens: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr, BLOCK_E: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, SWAP_AB: constexpr, TMA: constexpr, CLAMP: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """GATED: gathers tokens and writes rows packed by expert. Otherwise: reads those, scatters to picks."""
    columns: constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile = tl.program_id(0) // tl.cdiv(N, columns)
    first_column = tl.program_id(0) % tl.cdiv(N, columns) * columns
    if GATED:
        await_inputs(PDL)
    # The down GEMM may read the routing early: the kernel before it has waited for that.
    expert, first_row, live, pick = find_tile(tile, counts, members, tokens, EXPERTS, BLOCK_E, BLOCK_M)
    if not GATED:
        await_inputs(PDL)
    if expert >= EXPERTS:
        return

    m = tl.arange(0, BLOCK_M)
    n = tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    if GATED:
        x_rows = x + (pick // PICKS).to(tl.int64)[:, None] * K + k
        weight_row = (2 * expert + n // columns) * N + (first_column + n % columns) % N
    else:
        weight_row = expert * N + (first_column + n) % N
        if not TMA:
            x_rows = x + (first_row + m).to(tl.int64)[:, None] * K + k
    if not TMA:
        matrices += weight_row.to(tl.int64)[:, None] * K + k
    acc = tl.zeros([BLOCK_N, BLOCK_M] if SWAP_AB else [BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        if TMA:
            b = matrices.load([2 * expert if GATED else expert, first_column, start]).reshape(BLOCK_N, BLOCK_K)
        else:
            b = tl.load(matrices + start, inside, 0.0)
        a = x.load([first_row, start]) if TMA and not GATED else tl.load(x_rows + start, live[:, None] & inside, 0.0)
        if SWAP_AB:
            acc = tl.dot(b, tl.trans(a), acc, input_precision="ieee")
        else:
            acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
    if SWAP_AB:
        acc = tl.trans(acc)

    column = first_column + tl.arange(0, columns)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, [BLOCK_M, 2, columns]), [0, 2, 1]))
        result = silu_and_mul(gate, up, CLAMP)
        out_row = first_row + m
    else:
        result = acc * tl.load(topk_weights + pick, live, 0.0)[:, None]
        out_row = pick
    tl.store(out + out_row.to(tl.int64)[:, None] * N + column, result, live[:, None] & (column < N))


def _grouped_gemm(
    x: Tensor, matrices: Tensor, *, out: Tensor, tile: GemmTile, assignment: Assignment, gated: bool, clamp: float = 0.0
) -> None:
    tokens, picks = assignment.topk_ids.shape
    experts = matrices.shape[0]
    n = out.shape[-1]
    k = x.shape[1]
    halves = 2 if gated else 1
    tma = tile.tma and k * x.element_size() % 16 == 0
    a = x
    b = matrices
    if tma:
        b = TensorDescriptor(b, [experts * halves, n, k], [n * k, k, 1], [halves, tile.n // halves, tile.k])
        a = a if gated else TensorDescriptor.from_tensor(a, [tile.m, tile.k])
    launch(
        _expert_gemm, (most_tiles(assignment, tile) * ceil_div(n * halves, tile.n),),
        a, b, out, assignment.counts, assignment.members, assignment.topk_weights, tokens,
        EXPERTS=experts, PICKS=picks, N=n, K=k, GATED=gated, BLOCK_E=block_for(experts), BLOCK_M=tile.m,
        BLOCK_N=tile.n, BLOCK_K=tile.k, SWAP_AB=tile.swap_ab, TMA=tma, CLAMP=clamp, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip


def _run_skinny(
    x: Tensor | QuantizedActs,
    gate_up: Matrices,
    down: Matrices,
    assignment: Assignment,
    tokens_per_expert: float,
    out: Tensor,
    clamp: float,
) -> bool:
    """Fills `out` if the skinny GEMMs suit."""
    from .hopper import skinny, skinny_four_bits

    if isinstance(x, Tensor) and is_four_bits(gate_up) and is_four_bits(down):
        suits = tokens_per_expert <= FOUR_BIT_SKINNY_TOKENS and skinny_four_bits.suits(x, gate_up, down)
        if suits:
            skinny_four_bits.skinny_four_bit_experts(x, gate_up, down, assignment, out, clamp)
        return suits
    most = SKINNY_TOKENS if isinstance(down, Tensor) else FP8_SKINNY_TOKENS
    suits = tokens_per_expert <= most and skinny.suits_experts(x, gate_up, down, out)
    if suits:
        skinny.skinny_experts(x, gate_up, down, assignment, out, clamp)
    return suits


def run_experts_triton(
    x: Tensor,
    quantized: QuantizedActs | None,
    gate_up: Matrices,
    down: Matrices,
    assignment: Assignment,
    tokens_per_expert: float,
    batch_invariant: bool = False,
    clamp: float = 0.0,
) -> Tensor:
    tokens, picks = assignment.topk_ids.shape
    rows = tokens * picks
    width = down.shape[2] if isinstance(down, Tensor) else down.columns
    x_quant = None if isinstance(gate_up, Tensor) else gate_up.act_quant
    inner_quant = None if isinstance(down, Tensor) else down.act_quant
    out = x.new_empty(tokens, picks, x.shape[1])
    if not quantized and x_quant and x_quant.static is None:
        quantized = quantize_activations_triton(x, x_quant)
    source = x if isinstance(gate_up, Tensor) else quantized or x
    may_be_skinny = runs_gluon() and not batch_invariant
    if may_be_skinny and _run_skinny(source, gate_up, down, assignment, tokens_per_expert, out, clamp):
        return out
    if tokens_per_expert > PIPELINE_TOKENS and runs_gluon():
        from .hopper.experts import pipelined_experts, suits

        if suits(x, gate_up, down):
            return pipelined_experts(source, gate_up, down, assignment, out, clamp)

    def quantized_tile(matrix: QuantizedMatrix) -> GemmTile:
        gemms = min(rows, assignment.counts.shape[0])
        return quantized_gemm.choose_tile(
            tokens_per_expert, matrix, gemms=gemms, fp32=x.dtype == torch.float32, batch_invariant=batch_invariant
        )

    four_bits = partial(
        four_bit_gemm, assignment=assignment, tokens_per_matrix=tokens_per_expert, batch_invariant=batch_invariant
    )
    gate_up_tile, down_tile = choose_tiles(tokens_per_expert, x.element_size())
    inner: Tensor | QuantizedActs
    if isinstance(gate_up, Tensor):
        inner = x.new_empty(rows, width)
        _grouped_gemm(x, gate_up, out=inner, tile=gate_up_tile, assignment=assignment, gated=True, clamp=clamp)
    elif gate_up.encoding in FOUR_BITS:
        inner = x.new_empty(rows, width)
        four_bits(x, gate_up, out=inner, gated=True, clamp=clamp)
    else:
        tile = quantized_tile(gate_up)
        # The GEMM can quantise its result if a program's columns are all that a scale depends on.
        fusable = inner_quant and (inner_quant.static is not None or inner_quant.group == tile.n // 2)
        fused = inner_quant if fusable else None
        inner = fused.allocate(x, rows, width) if fused else x.new_empty(rows, width)
        quantized_gemm.launch_gemm(
            source, gate_up, out=inner, tile=tile, assignment=assignment, gated=True, clamp=clamp, out_quant=fused,
            dtype=x.dtype,
        )  # fmt: skip

    if isinstance(down, Tensor):
        assert isinstance(inner, Tensor)
        _grouped_gemm(inner, down, out=out, tile=down_tile, assignment=assignment, gated=False)
    elif down.encoding in FOUR_BITS:
        assert isinstance(inner, Tensor)
        four_bits(inner, down, out=out.view(rows, -1))
    else:
        if inner_quant and inner_quant.static is None and isinstance(inner, Tensor):
            inner = quantize_activations_triton(inner, inner_quant)
        quantized_gemm.launch_gemm(inner, down, out=out, tile=quantized_tile(down), assignment=assignment)
    return out


def moe_sum_torch(outputs: Tensor, x: Tensor, assignment: Assignment, shared: Tensor | None = None) -> Tensor:
    """[tokens, hidden]: `shared` and the sum over the picks that have a local expert, or an identity expert."""
    experts = assignment.topk_ids[..., None]
    passed = torch.where(experts == IDENTITY.value, assignment.topk_weights[..., None] * x[:, None], 0)
    total = torch.where(experts >= 0, outputs.float(), passed).sum(1)
    return (total if shared is None else total + shared).to(outputs.dtype)


@triton.jit
def _moe_sum(
    outputs: Pointer, x: Pointer, topk_ids: Pointer, topk_weights: Pointer, shared: Pointer, out: Pointer,
    PICKS: constexpr, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    acc = tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        acc += tl.load(shared + token * WIDTH + column, column < WIDTH, 0.0)
    identity_weight = 0.0
    for pick in tl.static_range(PICKS):
        expert = tl.load(topk_ids + token * PICKS + pick)
        acc += tl.load(outputs + (token * PICKS + pick) * WIDTH + column, column < tl.where(expert >= 0, WIDTH, 0), 0.0)
        identity_weight += tl.load(topk_weights + token * PICKS + pick, expert == IDENTITY, 0.0)
    if identity_weight != 0:
        acc += identity_weight * tl.load(x + token * WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, acc, column < WIDTH)


def moe_sum_triton(outputs: Tensor, x: Tensor, assignment: Assignment, shared: Tensor | None = None) -> Tensor:
    tokens, picks, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    launch(
        _moe_sum, (tokens, ceil_div(width, 1024)), outputs, x, assignment.topk_ids, assignment.topk_weights, shared,
        out, PICKS=picks, WIDTH=width, BLOCK=1024, **loads_first(),
    )  # fmt: skip
    return out


run_experts = by_device(run_experts_triton, run_experts_torch)
moe_sum = by_device(moe_sum_triton, moe_sum_torch)
