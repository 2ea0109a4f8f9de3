"""`paged_attention`'s KV splits for bf16 queries over DeepSeek's latent cache in FP8.

One warpgroup computes the scores and the softmax. A query is the sum of two e4m3 terms, which hold bf16's eight bits,
so the keys are multiplied as they are stored. Two more warpgroups each load half of the latent's columns, and weigh
them by the probs. WGMMA cannot transpose bytes, so there the latents are the A operand, widened in registers, and the
results are transposed. A key's scales go into its score and its prob.
"""

from typing import Any, NamedTuple

import torch
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..act_quant import scale_for
from ..backend import Pointer, Value, await_inputs, launch
from ..cache import SCALE_BYTES
from .latent_keys import (
    BLOCK,
    HALF,
    LATENT,
    ROPE,
    Handover,
    Split,
    Targets,
    key_window,
    planned_split,
    prefetch_block,
    query_cells,
    slot_of,
    targets_at,
)
from .rings import (
    PLAIN,
    Shared,
    await_empty,
    await_full,
    mma_layout,
    new_barriers,
    reinterpret,
    signal,
    swizzled,
    sync_warps,
    tma_load,
)

STAGES = gl.constexpr(3)
ROWS = gl.constexpr(16)  # queries that are quantised at a time; more would not fit the registers
# Laid over a bf16's bits, an e4m3 value is 2^120 too small. The probs and the results make up for that.
PROB_BOOST = gl.constexpr(2.0**100)
RESULT_BOOST = gl.constexpr(2.0**20)
# [keys, the floats that end their entries], with each key in the threads that have its scores.
SCALES = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [1, 0], [8, 0], [16, 0], [32, 0]],
        lane_bases=[[2, 0], [4, 0], [0, 0], [0, 0], [0, 0]],
        warp_bases=[[0, 0], [0, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)


class KeyRing(NamedTuple):
    halves: Shared  # of the latents: two buffers a stage
    ropes: Shared
    scales: Shared
    full: Shared  # no `empty`: who loads a part is also the last to read it


class Queries(NamedTuple):
    latent: Shared  # the high terms and the low ones
    rope: Shared
    scales: Shared


@gluon.jit
def _load_half(keys: KeyRing, windows: Pointer, slot: Value, left: Value, stage: Value, WHICH: constexpr) -> None:
    """As `load_keys`. The rope keys and the scales come with the first half."""
    halves, ropes, scales = windows
    if left > 0:
        gap = gl.maximum(BLOCK - left, 0)
        landed = keys.full.index(stage)
        rest: constexpr = 0 if WHICH else ropes.block_type.nbytes + scales.block_type.nbytes
        mbarrier.expect(landed, halves.block_type.nbytes + rest)
        tma_load(halves, [slot - gap, gap, WHICH * HALF], landed, keys.halves.index(2 * stage + WHICH))
        if WHICH == 0:
            tma_load(ropes, [slot - gap, gap, LATENT], landed, keys.ropes.index(stage))
            tma_load(scales, [slot - gap, gap, (LATENT + ROPE) // 4], landed, keys.scales.index(stage))


@gluon.jit
def _store_two_terms(x: Value, terms: Shared, FIRST: constexpr) -> None:
    high = x.to(gl.float8e4nv)
    terms.index(0).slice(FIRST, ROWS, 0).store(high)
    terms.index(1).slice(FIRST, ROWS, 0).store((x - high.to(gl.float32)).to(gl.float8e4nv))


@gluon.jit
def _quantize_queries(latents: Value, ropes: Value) -> Queries:
    """From tuples of ROWS queries. Scales are powers of two, so values to 2^-10 of a query's largest stay exact."""
    queries = Queries(
        latent=gl.allocate_shared_memory(gl.float8e4nv, [2, BLOCK, LATENT], swizzled(8)),
        rope=gl.allocate_shared_memory(gl.float8e4nv, [2, BLOCK, ROPE], swizzled(8, 2, ROPE)),
        scales=gl.allocate_shared_memory(gl.float32, [BLOCK], PLAIN),
    )
    for part in gl.static_range(len(latents)):
        amax = gl.maximum(gl.max(gl.abs(latents[part]), 1), gl.max(gl.abs(ropes[part]), 1))
        scale = scale_for(amax.to(gl.float32), 448.0, True)
        inverse = gl.div_rn(1.0, scale)[:, None]
        queries.scales.slice(part * ROWS, ROWS).store(scale)
        _store_two_terms(latents[part].to(gl.float32) * inverse, queries.latent, part * ROWS)
        _store_two_terms(ropes[part].to(gl.float32) * inverse, queries.rope, part * ROWS)
    return queries


@gluon.jit
def _read_queries(
    q: Pointer, first_query: Value, live: Value, TOKEN: constexpr, HEAD: constexpr, HEADS: constexpr,
    QUERIES: constexpr, WIDTH: constexpr,
) -> Value:  # fmt: skip
    parts = ()
    for row in gl.static_range(0, QUERIES, ROWS):
        cells, mask = query_cells(q, first_query + row, live - row, TOKEN, HEAD, HEADS, ROWS, WIDTH)
        parts += (gl.load(cells, mask, 0.0),)  # type: ignore[assignment]
    return parts


@gluon.jit
def _key_scales(stored: Shared, LAYOUT: constexpr) -> tuple[Value, Value]:
    """[1, keys] of the latents, and of the rope keys."""
    both, _ = gl.split(gl.permute(stored.reshape([BLOCK, 4]).load(SCALES).reshape([BLOCK, 2, 2]), [0, 2, 1]))
    latent, rope = gl.split(both)
    by_key: constexpr = gl.SliceLayout(0, LAYOUT)
    return gl.convert_layout(latent, by_key, True)[None, :], gl.convert_layout(rope, by_key, True)[None, :]


@gluon.jit
def _sum_in_lanes(probs: Value) -> Value:
    """[queries, 8]: what a thread can add up without a shuffle."""
    return gl.sum(probs.reshape([BLOCK, BLOCK // 8, 8]), 1)


@gluon.jit
def _scores_and_softmax(
    queries: Queries, keys: KeyRing, handover: Handover, targets: Targets, split: Split, seq_lens: Pointer,
    HEADS: constexpr, SCALE: constexpr,
) -> None:  # fmt: skip
    """Of BLOCK rows, which is what WGMMA takes. Those past the tile's queries hold garbage that nobody reads."""
    layout: constexpr = mma_layout(BLOCK, 32)
    by_query: constexpr = gl.SliceLayout(1, layout)
    query = gl.arange(0, BLOCK, by_query)
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
    seq_len = gl.load(seq_lens + (targets.first_query + query) // HEADS, query < targets.live, 0)[:, None]
    seq_len = gl.minimum(seq_len, split.end)
    query_scale = queries.scales.load(by_query) * SCALE
    row_max = gl.full([BLOCK], -1e30, gl.float32, by_query)  # finite: a query may see none of this split
    lane_sums = _sum_in_lanes(gl.zeros([BLOCK, BLOCK], gl.float32, layout))
    turns = gl.cdiv(split.end - split.start, BLOCK)
    for turn in range(turns):
        first = split.start + turn * BLOCK
        stage = await_full(keys.full, turn)
        zero = first >> 30  # not to the compiler, which would keep every address of the queries in a register
        rope = keys.ropes.index(stage).reshape([BLOCK, ROPE]).permute((1, 0))
        of_rope = gl.zeros([BLOCK, BLOCK], gl.float32, layout)
        of_latent = gl.zeros([BLOCK, BLOCK], gl.float32, layout)
        for term in gl.static_range(1, -1, -1):  # the small one first: sums of FP8 products keep only 14 bits
            of_rope = warpgroup_mma(queries.rope.index(zero + term), rope, of_rope, use_acc=term == 0, is_async=True)
            for half in gl.static_range(2):
                q = queries.latent.index(zero + term).slice(half * HALF, HALF, 1)
                k = keys.halves.index(2 * stage + half).reshape([BLOCK, HALF]).permute((1, 0))
                of_latent = warpgroup_mma(q, k, of_latent, use_acc=term == 0 or half == 1, is_async=True)
            if term == 1 and turn > 0:  # only now, so that the others multiply during this turn's softmax
                signal(handover.full, turn - 1)
        of_rope, of_latent = warpgroup_mma_wait(0, deps=[of_rope, of_latent])
        latent_scale, rope_scale = _key_scales(keys.scales.index(stage), layout)
        scores = of_latent * latent_scale + of_rope * rope_scale
        if first + 2 * BLOCK > split.end:  # a group's queries see all but its last few keys
            scores = gl.where(first + column < seq_len, scores, -float("inf"))
        # `softmax_step`, but with a scale for each query.
        new_max = gl.maximum(row_max, gl.max(scores, 1) * query_scale)
        rescale = gl.exp2(row_max - new_max)
        row_max = new_max
        probs = gl.exp2(scores * query_scale[:, None] - new_max[:, None])
        free = await_empty(handover.empty, turn)
        handover.probs.index(free).store((probs * (latent_scale * PROB_BOOST)).to(gl.bfloat16))
        handover.factors.index(free).store(rescale)
        fence_async_shared()
        lane_sums *= gl.convert_layout(rescale, gl.SliceLayout(1, lane_sums.type.layout), True)[:, None]
        lane_sums += _sum_in_lanes(probs)
    signal(handover.full, turns - 1)
    row_sum = gl.maximum(gl.convert_layout(gl.sum(lane_sums, 1), by_query, True), 1e-30)
    handover.factors.index(await_empty(handover.empty, turns)).store(RESULT_BOOST / row_sum)
    signal(handover.full, turns)
    gl.store(targets.partial_lse + query, row_max + gl.log2(row_sum), query < targets.live)


@gluon.jit
def _widen(pairs: Value, ODD: constexpr) -> Value:
    """One of the two e4m3 values in each int16, as bf16; see PROB_BOOST. `prmt` extends its sign to 16 bits."""
    order: constexpr = "0xB391" if ODD else "0xA280"
    code: constexpr = "{ prmt.b32 $0, $1, 0, " + order + "; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0; }"
    return gl.inline_asm_elementwise(code, "=r,r", [pairs], gl.bfloat16, True, 2)


@gluon.jit
def _store_columns(even: Value, odd: Value, targets: Targets, FIRST: constexpr) -> None:
    """Both are [pairs of columns, queries]."""
    result = gl.join(even, odd).permute((1, 0, 2)).reshape([even.shape[1], HALF // 2])
    query = gl.arange(0, even.shape[1], gl.SliceLayout(1, result.type.layout))[:, None]
    cell = query * LATENT + FIRST + gl.arange(0, HALF // 2, gl.SliceLayout(0, result.type.layout))[None, :]
    if targets.alone:
        gl.store(targets.out + cell, result.to(gl.bfloat16), query < targets.live)
    else:
        gl.store(targets.partial + cell, result, query < targets.live)


@gluon.jit
def _weigh_and_load_half(
    keys: KeyRing, handover: Handover, targets: Targets, split: Split, windows: Pointer,
    PAGE: constexpr, QUERIES: constexpr, WHICH: constexpr,
) -> None:  # fmt: skip
    """Shared memory transposes 16 bits as they load, so columns come in pairs: an even one and an odd one."""
    layout: constexpr = mma_layout(QUERIES)
    by_query: constexpr = gl.SliceLayout(0, layout)
    operand: constexpr = gl.DotOperandLayout(0, layout, 2)
    ring = reinterpret(keys.halves, gl.int16, [4 * STAGES, BLOCK, HALF // 4], swizzled(16))
    even_0 = gl.zeros([HALF // 4, QUERIES], gl.float32, layout)
    odd_0 = even_0
    even_1 = even_0
    odd_1 = even_0
    turns = gl.cdiv(split.end - split.start, BLOCK)
    for turn in range(turns):
        later = split.start + (turn + STAGES) * BLOCK
        slot = slot_of(split, later, PAGE, 0)
        stage = await_full(keys.full, turn)
        pairs = ring.index(4 * stage + 2 * WHICH).permute((1, 0)).load(operand)
        given = await_full(handover.full, turn)
        rescale = handover.factors.index(given).slice(0, QUERIES).load(by_query)[None, :]
        even_0 *= rescale
        odd_0 *= rescale
        even_1 *= rescale
        odd_1 *= rescale
        probs = handover.probs.index(given).slice(0, QUERIES, 0).permute((1, 0))
        even_0 = warpgroup_mma(_widen(pairs, False), probs, even_0, is_async=True)
        odd_0 = warpgroup_mma(_widen(pairs, True), probs, odd_0, is_async=True)
        even_0, odd_0 = warpgroup_mma_wait(0, deps=[even_0, odd_0])
        pairs = ring.index(4 * stage + 2 * WHICH + 1).permute((1, 0)).load(operand)
        even_1 = warpgroup_mma(_widen(pairs, False), probs, even_1, is_async=True)
        odd_1 = warpgroup_mma(_widen(pairs, True), probs, odd_1, is_async=True)
        even_1, odd_1 = warpgroup_mma_wait(0, deps=[even_1, odd_1])
        signal(handover.empty, turn)
        _load_half(keys, windows, slot, split.end - later, stage, WHICH)
    factor = handover.factors.index(await_full(handover.full, turns)).slice(0, QUERIES).load(by_query)[None, :]
    _store_columns(even_0 * factor, odd_0 * factor, targets, WHICH * HALF)
    _store_columns(even_1 * factor, odd_1 * factor, targets, WHICH * HALF + HALF // 2)


@gluon.jit
def _attend_fp8_split(
    q: Pointer, q_rope: Pointer, cache: Pointer, halves: Pointer, ropes: Pointer, scales: Pointer, block_table: Pointer,
    rows: Pointer, seq_lens: Pointer, splits: Pointer, partial: Pointer, partial_lse: Pointer, out: Pointer,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, ROPE_TOKEN: constexpr, ROPE_HEAD: constexpr, TABLE_ROW: constexpr,
    HEADS: constexpr, GROUP_SIZE: constexpr, PAGE: constexpr, SCALE: constexpr, QUERIES: constexpr,
    ENTRY: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The arguments are `_attend_split`'s. Queries are counted by token and then by head."""
    tiles: constexpr = (GROUP_SIZE * HEADS + QUERIES - 1) // QUERIES
    number = gl.program_id(0) // tiles
    skipped = gl.program_id(0) % tiles * QUERIES
    split, first_token, alone = planned_split(splits, number, rows, block_table, GROUP_SIZE, TABLE_ROW)
    slots = ()
    for stage in gl.static_range(STAGES):
        slots += (slot_of(split, split.start + stage * BLOCK, PAGE, 0),)  # type: ignore[assignment]
        prefetch_block(cache, slots[stage], split.end - split.start - stage * BLOCK, ENTRY, PDL)
    keys = KeyRing(
        halves=gl.allocate_shared_memory(halves.dtype, [2 * STAGES, 1, BLOCK, HALF], halves.layout),
        ropes=gl.allocate_shared_memory(ropes.dtype, [STAGES, 1, BLOCK, ROPE], ropes.layout),
        scales=gl.allocate_shared_memory(scales.dtype, [STAGES, 1, BLOCK, 4], scales.layout),
        full=new_barriers(STAGES, 2),
    )
    handover = Handover(
        probs=gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, BLOCK], swizzled(16)),
        factors=gl.allocate_shared_memory(gl.float32, [2, BLOCK], PLAIN),
        full=new_barriers(2, 1),
        empty=new_barriers(2, 2),
    )
    fence_async_shared()
    sync_warps()
    await_inputs(PDL)
    if split.end > 0:
        first_query = first_token * HEADS + skipped
        live = gl.minimum(GROUP_SIZE * HEADS - skipped, QUERIES)
        windows = halves, ropes, scales
        for stage in gl.static_range(STAGES):
            for half in gl.static_range(2):
                _load_half(keys, windows, slots[stage], split.end - split.start - stage * BLOCK, stage, half)
        latents = _read_queries(q, first_query, live, Q_TOKEN, Q_HEAD, HEADS, QUERIES, LATENT)
        tails = _read_queries(q_rope, first_query, live, ROPE_TOKEN, ROPE_HEAD, HEADS, QUERIES, ROPE)
        queries = _quantize_queries(latents, tails)
        fence_async_shared()
        index = number.to(gl.int64) * GROUP_SIZE * HEADS + skipped
        targets = targets_at(out, partial, partial_lse, index, first_query, live, alone)
        gl.warp_specialize(
            [
                (_scores_and_softmax, (queries, keys, handover, targets, split, seq_lens, HEADS, SCALE)),
                (_weigh_and_load_half, (keys, handover, targets, split, windows, PAGE, QUERIES, 0)),
                (_weigh_and_load_half, (keys, handover, targets, split, windows, PAGE, QUERIES, 1)),
            ],
            [4, 4], [192, 192],  # with fewer registers ptxas waits for each WGMMA
        )  # fmt: skip


def attend_fp8_splits(
    programs: int, q: Tensor, q_rope: Tensor, cache: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    values = cache.view(torch.float8_e4m3fn)
    scales = key_window(cache.view(torch.float32), SCALE_BYTES.value // 4)
    windows = key_window(values, HALF.value), key_window(values, ROPE.value), scales
    launch(
        _attend_fp8_split, (programs,), q, q_rope, cache, *windows, *tensors, num_warps=4, ENTRY=cache.shape[2],
        **constants,
    )  # fmt: skip
