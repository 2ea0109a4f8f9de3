"""`paged_attention`'s KV splits for bf16 queries over DeepSeek's latent cache in FP8.

One warpgroup computes the scores and the softmax. A query is the sum of two e4m3 terms, which hold bf16's eight bits,
so the keys are multiplied as they are stored. Two more warpgroups load the keys and weigh their latents by the probs.
WGMMA cannot transpose bytes, so there the latents are the A operand, widened in registers, and the results are
transposed. A key's scales go into its score and its prob.

The scores' products take all of the shared memory's bandwidth, so the weighing runs during the softmax. The two then
compete for the ALUs, which is why the results are rescaled lazily.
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
# Laid over a bf16's bits, an e4m3 value is this much too small.
WIDENED = gl.constexpr(2.0**-120)
BOOST = gl.constexpr(64)  # the running maximum's prob is 2^BOOST, so that products with such values do not underflow
SLACK = gl.constexpr(28)  # it moves only for a prob 2^SLACK times its own; fp32 has room for that, and a key's scale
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
    full: Shared  # no `empty`: who loads a stage is also the last to read it


class Queries(NamedTuple):
    latent: Shared  # the high terms and the low ones
    rope: Shared
    scales: Shared


@gluon.jit
def _load_keys(keys: KeyRing, windows: Pointer, slot: Value, left: Value, stage: Value) -> None:
    """As `load_keys`."""
    halves, ropes, scales = windows
    if left > 0:
        gap = gl.maximum(BLOCK - left, 0)
        landed = keys.full.index(stage)
        mbarrier.expect(landed, 2 * halves.block_type.nbytes + ropes.block_type.nbytes + scales.block_type.nbytes)
        tma_load(halves, [slot - gap, gap, 0], landed, keys.halves.index(2 * stage))
        tma_load(halves, [slot - gap, gap, HALF], landed, keys.halves.index(2 * stage + 1))
        tma_load(ropes, [slot - gap, gap, LATENT], landed, keys.ropes.index(stage))
        tma_load(scales, [slot - gap, gap, (LATENT + ROPE) // 4], landed, keys.scales.index(stage))


@gluon.jit
def _in_two_terms(x: Value) -> Shared:
    """[2, BLOCK, columns] in e4m3. Rows past those of x hold garbage."""
    terms = gl.allocate_shared_memory(gl.float8e4nv, [2, BLOCK, x.shape[1]], swizzled(8, 2, x.shape[1]))
    high = x.to(gl.float8e4nv)
    terms.index(0).slice(0, x.shape[0], 0).store(high)
    terms.index(1).slice(0, x.shape[0], 0).store((x - high.to(gl.float16)).to(gl.float8e4nv))
    return terms


@gluon.jit
def _quantize_queries(latent: Value, rope: Value) -> Queries:
    """Scales are powers of two, so values to 2^-10 of a query's largest stay exact."""
    amax = gl.maximum(gl.max(gl.abs(latent), 1), gl.max(gl.abs(rope), 1))
    scale = scale_for(amax.to(gl.float32), 448.0, True)
    inverse = gl.div_rn(1.0, scale)[:, None]
    scales = gl.allocate_shared_memory(gl.float32, [BLOCK], PLAIN)
    scales.slice(0, scale.shape[0]).store(scale)
    return Queries(
        latent=_in_two_terms((latent * inverse).to(gl.float16)),
        rope=_in_two_terms((rope * inverse).to(gl.float16)),
        scales=scales,
    )


@gluon.jit
def _key_scales(stored: Shared, LAYOUT: constexpr) -> tuple[Value, Value]:
    """[1, keys] of the latents, and of the rope keys."""
    both, _ = gl.split(gl.permute(stored.reshape([BLOCK, 4]).load(SCALES).reshape([BLOCK, 2, 2]), [0, 2, 1]))
    latent, rope = gl.split(both)
    by_key: constexpr = gl.SliceLayout(0, LAYOUT)
    return gl.convert_layout(latent, by_key, True)[None, :], gl.convert_layout(rope, by_key, True)[None, :]


@gluon.jit
def _sum_in_lanes(probs: Value) -> Value:
    """[queries, 4]: what a thread can add up without a shuffle."""
    return gl.sum(gl.sum(probs.reshape([BLOCK, BLOCK // 8, 4, 2]), 1), 2)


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
    offset = gl.full([BLOCK], -1e30, gl.float32, by_query)  # finite: a query may see none of this split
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
        if turn > 0:  # only now, so that the others multiply during this turn's softmax
            signal(handover.full, turn - 1)
        free = await_empty(handover.empty, turn)
        of_rope, of_latent = warpgroup_mma_wait(0, deps=[of_rope, of_latent])
        latent_scale, rope_scale = _key_scales(keys.scales.index(stage), layout)
        scores = of_latent * latent_scale + of_rope * rope_scale
        if first + 2 * BLOCK > split.end:  # a group's queries see all but its last few keys
            scores = gl.where(first + column < seq_len, scores, -float("inf"))
        wanted = gl.max(scores, 1) * query_scale - BOOST
        new_offset = gl.where(wanted > offset + SLACK, wanted, offset)
        rescale = gl.exp2(offset - new_offset)
        offset = new_offset
        probs = gl.exp2(scores * query_scale[:, None] - offset[:, None])
        lane_sums *= gl.convert_layout(rescale, gl.SliceLayout(1, lane_sums.type.layout), True)[:, None]
        lane_sums += _sum_in_lanes(probs)
        handover.probs.index(free).store((probs * latent_scale).to(gl.bfloat16))
        handover.factors.index(free).store(rescale)
        fence_async_shared()
    signal(handover.full, turns - 1)
    row_sum = gl.maximum(gl.convert_layout(gl.sum(lane_sums, 1), by_query, True), 1.0)
    handover.factors.index(await_empty(handover.empty, turns)).store(1 / WIDENED / row_sum)
    signal(handover.full, turns)
    gl.store(targets.partial_lse + query, offset + gl.log2(row_sum), query < targets.live)


@gluon.jit
def _widen(pairs: Value, ODD: constexpr) -> Value:
    """One of the two e4m3 values in each int16, as bf16; see WIDENED. `prmt` extends its sign to 16 bits."""
    order: constexpr = "0xB391" if ODD else "0xA280"
    code: constexpr = "{ prmt.b32 $0, $1, 0, " + order + "; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0; }"
    return gl.inline_asm_elementwise(code, "=r,r", [pairs], gl.bfloat16, True, 2)


@gluon.jit
def _store_half(even: Value, odd: Value, targets: Targets, FIRST: constexpr) -> None:
    """Both are [pairs of columns, queries]."""
    result = gl.join(even, odd).permute((1, 0, 2)).reshape([even.shape[1], HALF])
    query = gl.arange(0, even.shape[1], gl.SliceLayout(1, result.type.layout))[:, None]
    cell = query * LATENT + FIRST + gl.arange(0, HALF, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store((targets.out if targets.alone else targets.partial) + cell, result.to(gl.bfloat16), query < targets.live)


@gluon.jit
def _weigh_and_load(
    keys: KeyRing, handover: Handover, targets: Targets, split: Split, windows: Pointer,
    PAGE: constexpr, QUERIES: constexpr,
) -> None:  # fmt: skip
    """Shared memory transposes 16 bits as they load, so columns come in pairs: an even one and an odd one."""
    layout: constexpr = mma_layout(QUERIES, warps=8)
    by_query: constexpr = gl.SliceLayout(0, layout)
    in_each_warp: constexpr = gl.BlockedLayout([2], [32], [8], [0])
    operand: constexpr = gl.DotOperandLayout(0, layout, 2)
    halves = reinterpret(keys.halves, gl.int16, [2 * STAGES, BLOCK, HALF // 2], swizzled(16))
    even_0 = gl.zeros([HALF // 2, QUERIES], gl.float32, layout)
    odd_0 = even_0
    even_1 = even_0
    odd_1 = even_0
    turns = gl.cdiv(split.end - split.start, BLOCK)
    for turn in range(turns):
        later = split.start + (turn + STAGES) * BLOCK
        slot = slot_of(split, later, PAGE, 0)
        stage = await_full(keys.full, turn)
        pairs = halves.index(2 * stage).permute((1, 0)).load(operand)
        given = await_full(handover.full, turn)
        factors = handover.factors.index(given)
        if gl.max((factors.load(in_each_warp) < 1).to(gl.int32)) > 0:
            rescale = factors.slice(0, QUERIES).load(by_query)[None, :]
            even_0 *= rescale
            odd_0 *= rescale
            even_1 *= rescale
            odd_1 *= rescale
        probs = handover.probs.index(given).slice(0, QUERIES, 0).permute((1, 0))
        # The registers hold two operands: one is widened while the other is multiplied.
        even_0 = warpgroup_mma(_widen(pairs, False), probs, even_0, is_async=True)
        odd_0 = warpgroup_mma(_widen(pairs, True), probs, odd_0, is_async=True)
        pairs = halves.index(2 * stage + 1).permute((1, 0)).load(operand)
        even_0, pairs = warpgroup_mma_wait(1, deps=[even_0, pairs])
        even_1 = warpgroup_mma(_widen(pairs, False), probs, even_1, is_async=True)
        odd_0, pairs = warpgroup_mma_wait(1, deps=[odd_0, pairs])
        odd_1 = warpgroup_mma(_widen(pairs, True), probs, odd_1, is_async=True)
        sync_warps()  # all have the stage's latents in their registers
        _load_keys(keys, windows, slot, split.end - later, stage)
        even_1, odd_1 = warpgroup_mma_wait(0, deps=[even_1, odd_1])
        signal(handover.empty, turn)
    factor = handover.factors.index(await_full(handover.full, turns)).slice(0, QUERIES).load(by_query)[None, :]
    _store_half(even_0 * factor, odd_0 * factor, targets, 0)
    _store_half(even_1 * factor, odd_1 * factor, targets, HALF)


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
        full=new_barriers(STAGES, 1),
    )
    handover = Handover(
        probs=gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, BLOCK], swizzled(16)),
        factors=gl.allocate_shared_memory(gl.float32, [2, BLOCK], PLAIN),
        full=new_barriers(2, 1),
        empty=new_barriers(2, 1),
    )
    fence_async_shared()
    sync_warps()
    await_inputs(PDL)
    if split.end > 0:
        first_query = first_token * HEADS + skipped
        live = gl.minimum(GROUP_SIZE * HEADS - skipped, QUERIES)
        windows = halves, ropes, scales
        latent = gl.load(*query_cells(q, first_query, live, Q_TOKEN, Q_HEAD, HEADS, QUERIES, LATENT), 0.0)
        rope = gl.load(*query_cells(q_rope, first_query, live, ROPE_TOKEN, ROPE_HEAD, HEADS, QUERIES, ROPE), 0.0)
        for stage in gl.static_range(STAGES):
            _load_keys(keys, windows, slots[stage], split.end - split.start - stage * BLOCK, stage)
        queries = _quantize_queries(latent, rope)
        fence_async_shared()
        index = number.to(gl.int64) * GROUP_SIZE * HEADS + skipped
        targets = targets_at(out, partial, partial_lse, index, first_query, live, alone)
        gl.warp_specialize(
            [
                (_weigh_and_load, (keys, handover, targets, split, windows, PAGE, QUERIES)),
                (_scores_and_softmax, (queries, keys, handover, targets, split, seq_lens, HEADS, SCALE)),
            ],
            [4], [120],  # which leaves the others 192 registers; with fewer, ptxas waits for each WGMMA
        )  # fmt: skip


def attend_fp8_splits(
    programs: int, q: Tensor, q_rope: Tensor, cache: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    values = cache.view(torch.float8_e4m3fn)
    scales = key_window(cache.view(torch.float32), SCALE_BYTES.value // 4)
    windows = key_window(values, HALF.value), key_window(values, ROPE.value), scales
    launch(
        _attend_fp8_split, (programs,), q, q_rope, cache, *windows, *tensors, num_warps=8, maxnreg=168,
        ENTRY=cache.shape[2], **constants,
    )  # fmt: skip
