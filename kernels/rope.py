"""Rotary embedding fused with the cache write. Queries and keys are changed in place.

`cos_sin` is [positions, cos | sin] in fp32. `slot_mapping` gives each token's cache slot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from .absorb import HeadGemm, head_product
from .backend import (
    Pointer,
    Value,
    await_inputs,
    block_for,
    by_device,
    ceil_div,
    has_e4m3,
    launch,
    start_next,
)
from .cache import store_part, write_entries_torch
from .matmul import matmul_torch, matmul_triton
from .norm import Norm, norm_torch

HEADS_PER_PROGRAM = 16
ABSORBED_COLUMNS = 64  # of the latent, for one program


def rotate_torch(x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """x is [tokens, heads, width]; cos_sin is [tokens, width]."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    rotated = first * cos - second * sin, second * cos + first * sin
    first.copy_(rotated[0])
    second.copy_(rotated[1])


def rotate_last_torch(x: Tensor, cos_sin: Tensor, sign: int = 1) -> None:
    """As many last columns as `cos_sin` is wide, in interleaved pairs. With `sign` -1 it turns them back."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    rotate_torch(x[..., -cos_sin.shape[1] :], torch.cat([cos, sign * sin], dim=-1), interleaved=True)


def norm_rotate_torch(x: Tensor, weight: Tensor | None, eps: float, cos_sin: Tensor, positions: Tensor) -> Tensor:
    """A new tensor with the RMS norm of each head of x [tokens, heads, width], and RoPE on its last columns."""
    normed = norm_torch(x.float(), Norm(x.new_ones(()) if weight is None else weight, eps))
    rotate_last_torch(normed, cos_sin[positions])
    return normed.to(x.dtype)


def rope_cache_latent_torch(
    q_rope: Tensor, kv: Tensor, norm: Norm,
    cos_sin: Tensor | None, positions: Tensor, slot_mapping: Tensor, cache: Tensor, absorb: HeadGemm | None = None,
) -> None:  # fmt: skip
    """MLA. q_rope [tokens, heads, rope]; kv [tokens, latent | rope]; cache [slots, 1, latent | rope].

    Normalises the latent, rotates both rope parts in interleaved pairs and stores kv. `absorb` runs beside that.
    Without `cos_sin` nothing is rotated.
    """
    if absorb:
        matmul_torch(*absorb)
    latent = len(norm.weight)
    kv[:, :latent] = norm_torch(kv[:, :latent], norm)
    if cos_sin is not None:
        rotate_torch(q_rope, cos_sin[positions], interleaved=True)
        rotate_torch(kv[:, None, latent:], cos_sin[positions], interleaved=True)
    write_entries_torch(cache, slot_mapping, kv[:, None, :latent], kv[:, None, latent:])


def rope_cache_heads_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> None:
    """GQA. q, k, v [tokens, heads, width], slices of one projection; cache [slots, kv heads, key | value].

    Rotates as many leading columns of each head as `cos_sin` is wide.
    """
    for heads in (q, k):
        rotate_torch(heads[..., : cos_sin.shape[1]], cos_sin[positions], interleaved)
    write_entries_torch(cache, slot_mapping, k, v)


@triton.jit
def _load_rotated(heads: Pointer, live: Value, cos: Value, sin: Value, BLOCK: constexpr) -> Value:
    """The [heads, BLOCK] vectors that start at `heads` [heads, 1]."""
    return rotate_pairs(tl.load(heads + tl.arange(0, BLOCK)[None, :], live, 0.0).to(tl.float32), cos, sin)


@triton.jit
def last_angles(
    cos_sin: Pointer, position: Value, WIDTH: constexpr, ROPE: constexpr, BLOCK: constexpr
) -> tuple[Value, Value]:  # fmt: skip
    """(cos, sin) [1, BLOCK / 2] that turn the last ROPE of the first WIDTH columns."""
    pair = tl.arange(0, BLOCK // 2)[None, :] - (WIDTH - ROPE) // 2
    rotary = (pair >= 0) & (pair < ROPE // 2)
    cos_sin += position * ROPE + pair
    return tl.load(cos_sin, rotary, 1.0), tl.load(cos_sin + ROPE // 2, rotary, 0.0)


@triton.jit
def rotate_pairs(x: Value, cos: Value, sin: Value) -> Value:
    """x [vectors, columns] in fp32, rotated in pairs (2i, 2i + 1)."""
    first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), x.shape)


@triton.jit
def _norm_rotate(
    x: Pointer, weight: Pointer, cos_sin: Pointer, positions: Pointer, out: Pointer,
    X_TOKEN: constexpr, HEADS: constexpr, WIDTH: constexpr, ROPE: constexpr, EPS: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    gamma = 1.0 if weight is None else tl.load(weight + column, inside, 0.0).to(tl.float32)
    cos, sin = last_angles(cos_sin, tl.load(positions + token), WIDTH, ROPE, BLOCK)
    start_next(PDL)
    await_inputs(PDL)
    own = tl.load(x + token * X_TOKEN + head * WIDTH + column, inside, 0.0).to(tl.float32)
    own *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / WIDTH + EPS)
    tl.store(out + (token * HEADS + head) * WIDTH + column, rotate_pairs(own * gamma, cos, sin), inside)


def norm_rotate_triton(x: Tensor, weight: Tensor | None, eps: float, cos_sin: Tensor, positions: Tensor) -> Tensor:
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    launch(
        _norm_rotate, (tokens, heads), x, weight, cos_sin, positions, out,
        X_TOKEN=x.stride(0), HEADS=heads, WIDTH=width, ROPE=cos_sin.shape[1], EPS=eps, BLOCK=block_for(width),
        num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def _rotate_columns(heads: Pointer, live: Value, column: Value, partner: Value, cos: Value, sin: Value) -> Value:
    """The same for any pairing: each column comes with its partner, its cosine and its signed sine."""
    x = tl.load(heads + column, live, 0.0).to(tl.float32)
    return x * cos + tl.load(heads + partner, live, 0.0).to(tl.float32) * sin


@triton.jit(do_not_specialize=["products", "tokens"])
def _rope_cache_latent(
    q: Pointer, kv: Pointer, norm_weight: Pointer, cos_sin: Pointer, positions: Pointer, slot_mapping: Pointer,
    cache: Pointer, products: Value,
    Q_TOKEN: constexpr, Q_HEAD: constexpr, KV_TOKEN: constexpr, HEADS: constexpr, LATENT: constexpr, ROPE: constexpr,
    EPS: constexpr, ENTRY: constexpr, NATIVE: constexpr, BLOCK_H: constexpr, BLOCK_L: constexpr, BLOCK_R: constexpr,
    PDL: constexpr, x: Pointer = None, weight: Pointer = None, out: Pointer = None, tokens: Value = 0,
    SIZES: constexpr = None, STRIDES: constexpr = None,
) -> None:  # fmt: skip
    """The first `products` programs are those of `head_product`. Then each token has one for kv and some for q."""
    start_next(PDL)
    if x is not None:  # noqa: SIM102 (the first test is made at compile time)
        if tl.program_id(0) < products:
            head_product(tl.program_id(0), x, weight, out, tokens, SIZES, STRIDES, PDL)
            return
    parts: constexpr = 1 + (HEADS + BLOCK_H - 1) // BLOCK_H
    token = ((tl.program_id(0) - products) // parts).to(tl.int64)
    part = (tl.program_id(0) - products) % parts
    r = tl.arange(0, BLOCK_R)[None, :]
    pair = tl.arange(0, BLOCK_R // 2)[None, :]
    if cos_sin is None:
        cos = 1.0
        sin = 0.0
    else:
        cos_sin += tl.load(positions + token) * ROPE + pair
        cos = tl.load(cos_sin, pair < ROPE // 2, 0.0)
        sin = tl.load(cos_sin + ROPE // 2, pair < ROPE // 2, 0.0)
    if part == 0:
        column = tl.arange(0, BLOCK_L)
        gamma = tl.load(norm_weight + column, column < LATENT, 0.0).to(tl.float32)
        cache += tl.load(slot_mapping + token).to(tl.int64) * ENTRY
        kv += token * KV_TOKEN
        await_inputs(PDL)
        latent = tl.load(kv + column, column < LATENT, 0.0).to(tl.float32)
        key = _load_rotated(kv + LATENT + tl.zeros([1, 1], tl.int32), r < ROPE, cos, sin, BLOCK_R)
        latent = latent * tl.rsqrt(tl.sum(latent * latent) / LATENT + EPS) * gamma
        tl.debug_barrier()  # in place: every warp reads before any writes
        tl.store(kv + column, latent, column < LATENT)
        store_part(cache, latent, column, 0, 0, LATENT, ENTRY, NATIVE)
        tl.store(kv + LATENT + r, key, r < ROPE)
        store_part(cache, key, r, 1, LATENT, ROPE, ENTRY, NATIVE)
    else:
        head = ((part - 1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
        heads = q + token * Q_TOKEN + head * Q_HEAD
        await_inputs(PDL)
        rotated = _load_rotated(heads, (head < HEADS) & (r < ROPE), cos, sin, BLOCK_R)
        tl.debug_barrier()
        tl.store(heads + r, rotated, (head < HEADS) & (r < ROPE))


def rope_cache_latent_triton(
    q_rope: Tensor, kv: Tensor, norm: Norm,
    cos_sin: Tensor | None, positions: Tensor, slot_mapping: Tensor, cache: Tensor, absorb: HeadGemm | None = None,
) -> None:  # fmt: skip
    tokens, heads, rope = q_rope.shape
    heads = 0 if cos_sin is None else heads  # that are rotated
    latent = norm.weight.shape[0]
    products = 0
    fused = {}
    if absorb and absorb.is_small:
        products = absorb.tiles * ceil_div(latent, ABSORBED_COLUMNS)
        fused = absorb.arguments(ABSORBED_COLUMNS)
    elif absorb:
        matmul_triton(*absorb)
    launch(
        _rope_cache_latent, (products + tokens * (1 + ceil_div(heads, HEADS_PER_PROGRAM)),),
        q_rope, kv, norm.weight, cos_sin, positions, slot_mapping, cache, products, **fused,
        Q_TOKEN=q_rope.stride(0), Q_HEAD=q_rope.stride(1), KV_TOKEN=kv.stride(0), HEADS=heads, LATENT=latent,
        ROPE=rope, EPS=norm.eps, BLOCK_H=HEADS_PER_PROGRAM, BLOCK_L=block_for(latent), BLOCK_R=block_for(rope),
        ENTRY=cache.shape[2], NATIVE=has_e4m3(), num_warps=4 if fused else 2,
    )  # fmt: skip


@triton.jit
def _rope_cache_heads(
    q: Pointer, k: Pointer, v: Pointer, cos_sin: Pointer, positions: Pointer, slot_mapping: Pointer, cache: Pointer,
    TOKEN: constexpr, GROUP: constexpr, KV_HEADS: constexpr, WIDTH: constexpr, PAIRS: constexpr, INTERLEAVED: constexpr,
    ENTRY: constexpr, NATIVE: constexpr, BLOCK_G: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    rotary = column < 2 * PAIRS
    pair = column // 2 if INTERLEAVED else column % PAIRS
    partner = tl.where(rotary, column ^ 1 if INTERLEAVED else (column + PAIRS) % (2 * PAIRS), column)
    cos_sin += tl.load(positions + token) * 2 * PAIRS + pair
    cos = tl.load(cos_sin, rotary, 1.0)
    sin = tl.load(cos_sin + PAIRS, rotary, 0.0)
    sin = tl.where(column < partner, -sin, sin)
    cache += (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + kv_head) * ENTRY
    member = tl.arange(0, BLOCK_G)[:, None]
    queries = q + token * TOKEN + (kv_head * GROUP + member) * WIDTH
    offset = token * TOKEN + kv_head * WIDTH
    await_inputs(PDL)
    rotated = _rotate_columns(queries, (member < GROUP) & inside, column, partner, cos, sin)
    key = _rotate_columns(k + offset, inside, column, partner, cos, sin)
    value = tl.load(v + offset + column, inside, 0.0)
    tl.debug_barrier()  # in place: every warp reads before any writes
    tl.store(queries + column, rotated, (member < GROUP) & inside)
    tl.store(k + offset + column, key, inside)
    store_part(cache, key, column, 0, 0, WIDTH, ENTRY, NATIVE)
    store_part(cache, value, column, 1, WIDTH, WIDTH, ENTRY, NATIVE)


def rope_cache_heads_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> None:
    tokens, kv_heads, width = k.shape
    group = q.shape[1] // kv_heads
    launch(
        _rope_cache_heads, (tokens, kv_heads), q, k, v, cos_sin, positions, slot_mapping, cache,
        TOKEN=q.stride(0), GROUP=group, KV_HEADS=kv_heads, WIDTH=width, PAIRS=cos_sin.shape[1] // 2,
        INTERLEAVED=interleaved, ENTRY=cache.shape[2], NATIVE=has_e4m3(), BLOCK_G=block_for(group, 1),
        BLOCK=block_for(width), num_warps=2,
    )  # fmt: skip


norm_rotate = by_device(norm_rotate_triton, norm_rotate_torch)
rope_cache_latent = by_device(rope_cache_latent_triton, rope_cache_latent_torch)
rope_cache_heads = by_device(rope_cache_heads_triton, rope_cache_heads_torch)
