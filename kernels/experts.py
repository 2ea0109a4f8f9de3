"""Grouped expert GEMMs: gate and up with SwiGLU, then down with the routing weight."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from . import quantized_gemm
from .act_quant import QuantizedActs, dequantize_activations, quantize_activations_triton
from .backend import Pointer, Value, await_inputs, block_for, by_device, ceil_div, is_hopper, launch, runs_gluon
from .expert_tiles import Tile, find_tile, most_tiles
from .matrices import Matrices, QuantizedMatrix
from .routing import IDENTITY, Assignment

# Above this many tokens for an expert, `hopper/experts.py` is the faster. In FP8 it also saves a rounding kernel.
# Start-up rehearses sizes that double, so each kernel must serve loads over a range of at least twofold.
PIPELINE_LOAD, QUANTIZED_PIPELINE_LOAD = 32, 2


def choose_tiles(tokens_per_expert: float, element_bytes: int) -> tuple[Tile, Tile]:
    """The tiles of the two GEMMs."""
    if element_bytes == 4 or not is_hopper():
        tile = Tile(16 if tokens_per_expert <= 16 else 64, 64, 128 // element_bytes, 4, 3)
        return tile, tile
    if tokens_per_expert <= 3:
        return Tile(16, 64, 128, 4, 4, weights_first=True), Tile(16, 64, 128, 4, 4, weights_first=True)
    medium = Tile(64, 128, 64, 4, 3, descriptors=True)
    if tokens_per_expert <= 32:
        return medium, medium
    if tokens_per_expert <= 64:
        return Tile(128, 128, 64, 8, 3, descriptors=True), medium
    large = Tile(128, 256, 64, 8, 4, descriptors=tokens_per_expert > 128)  # descriptors are slow to launch
    return large, large


def run_experts_torch(
    x: Tensor,
    quantized: QuantizedActs | None,
    gate_up: Matrices,
    down: Matrices,
    assignment: Assignment,
    tokens_per_expert: float,
    batch_invariant: bool = False,
) -> Tensor:
    """Weighted expert outputs [tokens, picks, hidden]. A pick with no local expert is undefined.

    gate_up [experts, gate | up, hidden]; down [experts, hidden, width]. `quantized` is x as `gate_up` rounds
    it; with it, x's own values are not read. `tokens_per_expert` is a hint, for the choice of tiles.
    """

    def product(rows: Tensor, matrices: Matrices, expert: int) -> Tensor:
        if isinstance(matrices, Tensor):
            return (rows @ matrices[expert].T).float()
        return quantized_gemm.product_torch(rows, matrices, expert)

    tokens, picks = assignment.topk_ids.shape
    out, source = x.new_zeros(tokens * picks, x.shape[1]), x
    if quantized and isinstance(gate_up, QuantizedMatrix) and gate_up.act_quant:
        source = dequantize_activations(quantized, gate_up.act_quant)
    for expert, count in enumerate(assignment.counts.tolist()):
        if count:
            members = assignment.members[expert, :count]
            gate, up = product(source[members // picks], gate_up, expert).chunk(2, dim=1)
            result = product((F.silu(gate) * up).to(x.dtype), down, expert)
            out[members] = (result * assignment.topk_weights.flatten()[members, None]).to(x.dtype)
    return out.view(tokens, picks, -1)


@triton.jit(do_not_specialize=["tokens"])
def _expert_gemm(
    x: Pointer, matrices: Pointer, out: Pointer, counts: Pointer, members: Pointer, weights: Pointer, tokens: Value,
    EXPERTS: constexpr, PICKS: constexpr, N: constexpr, K: constexpr, GATED: constexpr, BLOCK_E: constexpr,
    BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, WEIGHTS_FIRST: constexpr, DESCRIPTORS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """GATED: gathers tokens and writes rows packed by expert. Otherwise: reads those, scatters to picks."""
    columns: constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    tile, first_column = tl.program_id(0) // tl.cdiv(N, columns), tl.program_id(0) % tl.cdiv(N, columns) * columns
    if GATED:
        await_inputs(PDL)
    # The down GEMM may read the routing early: the kernel before it has waited for that.
    expert, first_row, live, pick = find_tile(tile, counts, members, tokens, EXPERTS, BLOCK_E, BLOCK_M)
    if not GATED:
        await_inputs(PDL)
    if expert >= EXPERTS:
        return

    m, n, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    if GATED:
        x_rows = x + (pick // PICKS).to(tl.int64)[:, None] * K + k
        weight_row = (2 * expert + n // columns) * N + (first_column + n % columns) % N
    else:
        weight_row = expert * N + (first_column + n) % N
        if not DESCRIPTORS:
            x_rows = x + (first_row + m).to(tl.int64)[:, None] * K + k
    if not DESCRIPTORS:
        matrices += weight_row.to(tl.int64)[:, None] * K + k
    total = tl.zeros([BLOCK_N, BLOCK_M] if WEIGHTS_FIRST else [BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = k < (BLOCK_K if K % BLOCK_K == 0 else K - start)
        if DESCRIPTORS:
            b = matrices.load([2 * expert if GATED else expert, first_column, start]).reshape(BLOCK_N, BLOCK_K)
        else:
            b = tl.load(matrices + start, inside, 0.0)
        if DESCRIPTORS and not GATED:
            a = x.load([first_row, start])
        else:
            a = tl.load(x_rows + start, live[:, None] & inside, 0.0)
        if WEIGHTS_FIRST:
            total = tl.dot(b, tl.trans(a), total, input_precision="ieee")
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    if WEIGHTS_FIRST:
        total = tl.trans(total)

    column = first_column + tl.arange(0, columns)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [BLOCK_M, 2, columns]), [0, 2, 1]))
        result, out_row = gate * tl.sigmoid(gate) * up, first_row + m
    else:
        result, out_row = total * tl.load(weights + pick, live, 0.0)[:, None], pick
    tl.store(out + out_row.to(tl.int64)[:, None] * N + column, result, live[:, None] & (column < N))


def grouped_gemm(x: Tensor, matrices: Tensor, out: Tensor, assignment: Assignment, tile: Tile, gated: bool) -> None:
    (tokens, picks), experts, n, k = assignment.topk_ids.shape, matrices.shape[0], out.shape[-1], x.shape[1]
    halves = 2 if gated else 1
    descriptors = tile.descriptors and k * x.element_size() % 16 == 0
    a, b = x, matrices
    if descriptors:
        b = TensorDescriptor(b, [experts * halves, n, k], [n * k, k, 1], [halves, tile.outputs // halves, tile.depth])
        a = a if gated else TensorDescriptor.from_tensor(a, [tile.tokens, tile.depth])
    launch(
        _expert_gemm, (most_tiles(assignment, tile) * ceil_div(n * halves, tile.outputs),),
        a, b, out, assignment.counts, assignment.members, assignment.topk_weights, tokens,
        EXPERTS=experts, PICKS=picks, N=n, K=k, GATED=gated, BLOCK_E=block_for(experts), BLOCK_M=tile.tokens,
        BLOCK_N=tile.outputs, BLOCK_K=tile.depth, WEIGHTS_FIRST=tile.weights_first, DESCRIPTORS=descriptors,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def run_experts_triton(
    x: Tensor,
    quantized: QuantizedActs | None,
    gate_up: Matrices,
    down: Matrices,
    assignment: Assignment,
    tokens_per_expert: float,
    batch_invariant: bool = False,
) -> Tensor:
    (tokens, picks), plain_tiles = assignment.topk_ids.shape, choose_tiles(tokens_per_expert, x.element_size())
    busy, wide = min(tokens * picks, assignment.counts.shape[0]), x.dtype == torch.float32
    width, act_quant = (down.shape[2], None) if isinstance(down, Tensor) else (down.columns, down.act_quant)
    out = x.new_empty(tokens, picks, x.shape[1])
    if (
        not quantized
        and isinstance(gate_up, QuantizedMatrix)
        and gate_up.act_quant
        and gate_up.act_quant.static is None
    ):
        quantized = quantize_activations_triton(x, gate_up.act_quant)
    if tokens_per_expert > (PIPELINE_LOAD if isinstance(down, Tensor) else QUANTIZED_PIPELINE_LOAD) and runs_gluon():
        from .hopper.experts import pipelined_experts, suits

        if suits(x, gate_up, down):
            return pipelined_experts(
                x if isinstance(gate_up, Tensor) else quantized or x, gate_up, down, assignment, out
            )

    inner: Tensor | QuantizedActs
    if isinstance(gate_up, Tensor):
        inner = x.new_empty(tokens * picks, width)
        grouped_gemm(x, gate_up, inner, assignment, plain_tiles[0], gated=True)
    else:
        tile = quantized_gemm.choose_tile(tokens_per_expert, gate_up, busy, wide, batch_invariant)
        # The GEMM can round its result if a program's columns are all that a scale depends on.
        fused = (
            act_quant if act_quant and (act_quant.static is not None or act_quant.group == tile.outputs // 2) else None
        )
        inner = fused.allocate(x, tokens * picks, width) if fused else x.new_empty(tokens * picks, width)
        quantized_gemm.launch_gemm(
            quantized or x, gate_up, inner, tile, assignment, True, out_quant=fused, dtype=x.dtype
        )

    if isinstance(down, Tensor):
        assert isinstance(inner, Tensor)
        grouped_gemm(inner, down, out, assignment, plain_tiles[1], gated=False)
    else:
        if act_quant and act_quant.static is None and isinstance(inner, Tensor):
            inner = quantize_activations_triton(inner, act_quant)
        quantized_gemm.launch_gemm(
            inner,
            down,
            out,
            quantized_gemm.choose_tile(tokens_per_expert, down, busy, wide, batch_invariant),
            assignment,
        )
    return out


def moe_sum_torch(outputs: Tensor, x: Tensor, assignment: Assignment) -> Tensor:
    """[tokens, hidden]: the sum over the picks that have a local expert, or an identity expert."""
    experts, weights = assignment.topk_ids[..., None], assignment.topk_weights[..., None]
    passed = torch.where(experts == IDENTITY.value, weights * x[:, None], 0)
    return torch.where(experts >= 0, outputs.float(), passed).sum(1).to(outputs.dtype)


@triton.jit
def _moe_sum(
    outputs: Pointer, x: Pointer, experts: Pointer, weights: Pointer, out: Pointer,
    PICKS: constexpr, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    total, passed = tl.zeros([BLOCK], tl.float32), 0.0
    for pick in tl.static_range(PICKS):
        expert = tl.load(experts + token * PICKS + pick)
        total += tl.load(
            outputs + (token * PICKS + pick) * WIDTH + column, column < tl.where(expert >= 0, WIDTH, 0), 0.0
        )
        passed += tl.load(weights + token * PICKS + pick, expert == IDENTITY, 0.0)
    if passed != 0:
        total += passed * tl.load(x + token * WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def moe_sum_triton(outputs: Tensor, x: Tensor, assignment: Assignment) -> Tensor:
    tokens, picks, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    launch(
        _moe_sum, (tokens, ceil_div(width, 1024)), outputs, x, assignment.topk_ids, assignment.topk_weights, out,
        PICKS=picks, WIDTH=width, BLOCK=1024,
    )  # fmt: skip
    return out


run_experts = by_device(run_experts_triton, run_experts_torch)
moe_sum = by_device(moe_sum_triton, moe_sum_torch)
