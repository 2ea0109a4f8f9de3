"""A lone token's router, routing and experts in one kernel, for weights in 16 bits.

As separate kernels they leave the memory idle until the routing is known, and again between the two GEMMs. Here each
program multiplies a few rows of one matrix by a vector, and asks for those rows before it waits for the vector. The
programs come in this order, so the shared experts keep the memory busy while the token is routed:

    the router | shared gate and up | shared down | routed gate and up | routed down

A program waits only for earlier ones, so they need not all be resident at once. GPUs start programs in order, but CUDA
does not promise it: a wait that does not end traps.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .activation import silu_and_mul
from .backend import Pointer, Value, await_inputs, by_device, is_hopper, launch
from .experts import run_experts_torch
from .matmul import matmul_torch
from .matrices import Matrices
from .routing import Assignment, Route, route_token, route_torch, with_constants_packed

# The experts for which it was timed, and beats the separate kernels.
SIZES = range(2 << 20, 48 << 20)  # bytes of one
NARROWEST = 1 / 16  # width over hidden size
ROUTER_BYTES = 8 << 10  # of a program, which holds them in its registers
EXPERT_BYTES = 48 << 10
LOAD = 1024  # elements: 16 bytes for each thread
APART = tl.constexpr(8)  # ints between counters: a sector of L2 each
PATIENCE = tl.constexpr(1 << 24)  # polls, so some seconds; a wait takes microseconds


def suits(gate_up: Matrices, down: Matrices, shared: int) -> bool:
    """`shared` is the number of shared experts in the stacks."""
    if not (isinstance(gate_up, Tensor) and isinstance(down, Tensor)) or down.is_cpu or not is_hopper():
        return False
    hidden, width = down.shape[1:]
    return (
        shared > 0
        and down.element_size() == 2
        and hidden % 8 == width % 8 == 0
        and 3 * down[0].nbytes in SIZES
        and width >= NARROWEST * hidden
    )


def counters_for(route: Route) -> int:
    """One for the router, and one for each pick."""
    return APART.value * (1 + route.rule.top_k + route.local.shared)


def run_lone_token_torch(
    x: Tensor, router: Tensor, route: Route, gate_up: Tensor, down: Tensor, counters: Tensor, clamp: float = 0.0
) -> tuple[Assignment, Tensor]:
    """`matmul`, `route` and `run_experts` for x [1, hidden]. `counters` [counters_for(route)] must be zeros."""
    assignment = route_torch(matmul_torch(x, router, x.new_empty(1, len(router), dtype=torch.float32)), *route)
    return assignment, run_experts_torch(x, None, gate_up, down, assignment, 0, clamp=clamp)


@triton.jit
def _count(counter: Pointer, SEMANTICS: constexpr) -> Value:
    tl.debug_barrier()  # so the release covers all threads' stores
    return tl.atomic_add(counter, 1, sem=SEMANTICS)


@triton.jit
def _await_count(counter: Pointer, wanted: Value, PDL: constexpr) -> None:
    """Only after `await_inputs`: the kernel before may itself be waiting, for another rank."""
    polls = 0
    while (tl.atomic_add(counter, 0, sem="acquire") < wanted) & (polls < PATIENCE):
        polls += 1
    if PDL:  # noqa: SIM102 (the first test is made at compile time)
        if polls == PATIENCE:
            tl.inline_asm_elementwise("{ trap; mov.u32 $0, 0; }", "=r,r", [polls], tl.int32, False, 1)


@triton.jit
def _load_rows(matrix: Pointer, row: Value, K: constexpr, BLOCK_K: constexpr, EVICTION: constexpr) -> tl.tuple:
    blocks = ()
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        blocks += (tl.load(matrix + row[:, None] * K + k, k < K, 0.0, eviction_policy=EVICTION),)  # type: ignore[assignment]
    return blocks


@triton.jit
def _multiply(blocks: tl.tuple, vector: Pointer, K: constexpr) -> Value:
    rows: constexpr = blocks[0].shape[0]
    block_k: constexpr = blocks[0].shape[1]
    acc = tl.zeros([rows, block_k // 8], tl.float32)
    for block in tl.static_range(len(blocks)):
        k = block * block_k + tl.arange(0, block_k)[None, :] + tl.zeros([rows, 1], tl.int32)
        products = blocks[block].to(tl.float32) * tl.load(vector + k, k < K, 0.0).to(tl.float32)
        acc += tl.sum(tl.reshape(products, [rows, block_k // 8, 8]), 2)  # a thread's own eight
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize_on_alignment=["load", "record", "ids"])
def _lone_token(
    x: Pointer, router: Pointer, gate_up: Pointer, down: Pointer, inner: Pointer, out: Pointer, counters: Pointer,
    logits: Pointer, bias: Pointer, live: Pointer, topk_ids: Pointer, topk_weights: Pointer, counts: Pointer,
    members: Pointer, load: Pointer, table: Pointer, record: Pointer, ids: Pointer, named: Pointer, tokens: Value,
    block: Value, copy_offset: Value, routing: tl.tuple,
    HIDDEN: constexpr, WIDTH: constexpr, CHOICES: constexpr, HELD: constexpr, TOP_K: constexpr, SHARED: constexpr,
    CLAMP: constexpr, ROUTER_ROWS: constexpr, GATE_ROWS: constexpr, DOWN_ROWS: constexpr, BLOCK_K: constexpr,
    DOWN_K: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid is (the token, tasks).

    The router's counter has its programs and then the routing. A pick's has its programs of gate and up.
    """
    routers: constexpr = CHOICES // ROUTER_ROWS
    gates: constexpr = WIDTH // GATE_ROWS
    downs: constexpr = HIDDEN // DOWN_ROWS
    task = tl.program_id(1)
    if task < routers:
        choice = task * ROUTER_ROWS + tl.arange(0, ROUTER_ROWS)
        router_rows = _load_rows(router, choice, HIDDEN, BLOCK_K, "")
        await_inputs(PDL)
        tl.store(logits + choice, _multiply(router_rows, x, HIDDEN))
        if _count(counters, "acq_rel") == routers - 1:
            route_token(
                logits, bias, live, topk_ids, topk_weights, counts, members, load, table, record, ids, named, tokens,
                block, copy_offset, *routing, False,
            )  # fmt: skip
            _count(counters, "release")
    else:
        task -= routers
        is_routed = task >= SHARED * (gates + downs)
        task -= tl.where(is_routed, SHARED * (gates + downs), 0)
        down_task = task - tl.where(is_routed, TOP_K, SHARED) * gates
        pick = tl.where(is_routed, 0, TOP_K) + tl.where(down_task < 0, task // gates, down_task // downs)
        expert = HELD + pick - TOP_K
        if is_routed:
            await_inputs(PDL)
            _await_count(counters, routers + 1, PDL)
            expert = tl.maximum(tl.load(topk_ids + pick), 0)  # for a pick with none, any will do
        cells = expert.to(tl.int64) * (WIDTH * HIDDEN)
        stored = counters + APART * (1 + pick)
        # Weights that leave L2 first spare what the next kernels need.
        if down_task < 0:
            first = task % gates * GATE_ROWS
            line = tl.arange(0, 2 * GATE_ROWS)
            pairs = _load_rows(
                gate_up + 2 * cells, first + line // 2 + line % 2 * WIDTH, HIDDEN, BLOCK_K, "evict_first"
            )
            await_inputs(PDL)
            gate, up = tl.split(tl.reshape(_multiply(pairs, x, HIDDEN), [GATE_ROWS, 2]))
            tl.store(inner + pick * WIDTH + first + tl.arange(0, GATE_ROWS), silu_and_mul(gate, up, CLAMP))
            _count(stored, "release")
        else:
            row = down_task % downs * DOWN_ROWS + tl.arange(0, DOWN_ROWS)
            down_rows = _load_rows(down + cells, row, WIDTH, DOWN_K, "evict_first")
            await_inputs(PDL)
            _await_count(stored, gates, PDL)
            weight = tl.load(topk_weights + pick, is_routed, 1.0)
            tl.store(out + pick * HIDDEN + row, _multiply(down_rows, inner + pick * WIDTH, WIDTH) * weight)


def _rows_within(budget: int, rows: int, row_bytes: int) -> int:
    """The largest power of two that divides `rows` and fits, or 1."""
    return math.gcd(rows, 1 << max(1, budget // row_bytes).bit_length() - 1)


def run_lone_token_triton(
    x: Tensor, router: Tensor, route: Route, gate_up: Tensor, down: Tensor, counters: Tensor, clamp: float = 0.0
) -> tuple[Assignment, Tensor]:
    hidden, width = down.shape[1:]
    logits = x.new_empty(1, len(router), dtype=torch.float32)
    assignment, routing = route.prepare(logits)
    picks = assignment.topk_ids.numel()
    router_rows = _rows_within(ROUTER_BYTES, len(router), router[0].nbytes)
    gate_rows = _rows_within(EXPERT_BYTES, width, 2 * x.nbytes)
    down_rows = _rows_within(EXPERT_BYTES, hidden, width * down.element_size())
    tasks = len(router) // router_rows + picks * (width // gate_rows + hidden // down_rows)
    out = x.new_empty(1, picks, hidden)
    launch(
        _lone_token, (1, tasks), x, router, gate_up, down, x.new_empty(picks, width), out, counters,
        **with_constants_packed(routing),
        HIDDEN=hidden, WIDTH=width, CHOICES=len(router), HELD=len(route.local.routed), TOP_K=route.rule.top_k,
        SHARED=route.local.shared, CLAMP=clamp, ROUTER_ROWS=router_rows, GATE_ROWS=gate_rows, DOWN_ROWS=down_rows,
        BLOCK_K=LOAD if hidden % LOAD == 0 else LOAD // 4, DOWN_K=max(64, LOAD // min(down_rows, 8)), num_warps=4,
    )  # fmt: skip
    return assignment, out


run_lone_token = by_device(run_lone_token_triton, run_lone_token_torch)
