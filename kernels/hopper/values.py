"""`absorb_values` for a few tokens. A program has its weights in shared memory before the attention has ended."""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, warpgroup_mma

from ..act_quant import ActQuant, QuantizedActs, divide, quant_constants, scale_for, to_eight_bits
from ..backend import Pointer, Value, await_inputs, ceil_div, launch, start_next
from .rings import await_full, cp_async, mma_layout, new_barriers, swizzled, sync_warps, tma_descriptor, tma_load

ROWS = 128  # of a program that quantises, and so the one size of group that it can


@gluon.jit(do_not_specialize=["tokens"])
def _absorb_values(
    mixed: Pointer, weights: Pointer, out: Pointer, quantized: Pointer, scales: Pointer, tokens: Value,
    HEADS: constexpr, VALUE: constexpr, BLOCK_M: constexpr, LIMIT: constexpr, GROUP: constexpr,
    POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """The grid is (blocks of all heads' rows, tiles of tokens). Each warpgroup takes 64 rows."""
    rows: constexpr = weights.block_shape[1]
    latent: constexpr = weights.block_shape[2]
    warps: constexpr = rows // 16
    block = gl.program_id(0)
    head = block * rows // VALUE
    a = gl.allocate_shared_memory(weights.dtype, [1, rows, latent], weights.layout)
    b = gl.allocate_shared_memory(weights.dtype, [BLOCK_M, latent], swizzled(16))
    full = new_barriers(1, 1)
    fence_async_shared()
    sync_warps()
    mbarrier.expect(full.index(0), weights.block_type.nbytes)
    tma_load(weights, [head, block * rows % VALUE, 0], full.index(0), a)
    start_next(PDL)
    await_inputs(PDL)

    by_token: constexpr = gl.BlockedLayout([1, 8], [1, 32], [warps, 1], [1, 0])
    token = gl.program_id(1) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, by_token))[:, None]
    k = gl.arange(0, latent, gl.SliceLayout(0, by_token))[None, :]
    cp_async(b, mixed + (token * HEADS + head) * latent + k, token < tokens)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    await_full(full, 0 * block)
    layout: constexpr = mma_layout(BLOCK_M, warps=warps)
    product = gl.zeros([rows, BLOCK_M], gl.float32, layout)
    product = warpgroup_mma(a.reshape([rows, latent]), b.permute((1, 0)), product, use_acc=False).to(weights.dtype)

    m = gl.program_id(1) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(0, layout))
    cell = m[None, :] * (HEADS * VALUE) + block * rows + gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    gl.store(out + cell, product, m[None, :] < tokens)
    if quantized is not None:
        wide = product.to(gl.float32)
        scale = scale_for(gl.max(gl.abs(wide), 0), LIMIT, POWER_OF_TWO)
        gl.store(scales + block * tokens + m, scale, m < tokens)
        values = to_eight_bits(divide(wide, scale[None, :]), quantized.dtype.element_ty, LIMIT)
        gl.store(quantized + cell, values, m[None, :] < tokens)


def suits(weight: Tensor) -> bool:
    _, value, latent = weight.shape
    return value % ROWS == 0 and latent in (256, 512)


def absorb_few_values(
    mixed: Tensor, weight: Tensor, out: Tensor, act_quant: ActQuant | None, block_m: int
) -> QuantizedActs | None:
    tokens, heads, value = out.shape
    if act_quant and (act_quant.group != ROWS or act_quant.static is not None):
        act_quant = None
    quantized = act_quant.allocate(out, tokens, heads * value) if act_quant else None
    rows = ROWS if act_quant else ROWS // 2
    weights = tma_descriptor(weight, list(weight.shape), list(weight.stride()), [1, rows, weight.shape[2]])
    launch(
        _absorb_values, (heads * value // rows, ceil_div(tokens, block_m)), mixed, weights, out,
        *(quantized or (None, None)), tokens, HEADS=heads, VALUE=value, BLOCK_M=block_m, num_warps=rows // 16,
        **quant_constants(act_quant),
    )  # fmt: skip
    return quantized
