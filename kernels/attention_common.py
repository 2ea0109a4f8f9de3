"""What the general attention kernels share with their forms in `hopper/`."""

import triton
import triton.language as tl
from triton.language import constexpr

from .backend import Value

TILE_QUERIES = 128  # of a prefill tile
HEADS_TOGETHER = 8  # prefill heads that run at one time, so that their keys stay in the L2 cache
SPLIT_GRANULE = tl.constexpr(128)  # keys
STRIPE = tl.constexpr(512)  # keys; stripes go round-robin to a fixed number of KV splits


@triton.jit
def softmax_step(scores: Value, row_max: Value, SCALE: constexpr) -> tuple[Value, Value, Value]:
    """One key block of the online softmax, in base 2: (unnormalised probs, rescale of earlier terms, new row_max)."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    rescale = tl.exp2(row_max - new_max)
    probs = tl.exp2(scores * SCALE - new_max[:, None])
    return probs, rescale, new_max


@triton.jit
def prefix_split(keys: Value, split: Value, splits: Value) -> tuple[Value, Value]:
    """(keys before it, its keys) of one of the even splits of a prefix. The last ones may have none."""
    size = ((keys + splits - 1) // splits + SPLIT_GRANULE - 1) // SPLIT_GRANULE * SPLIT_GRANULE
    return split * size, tl.minimum(keys - split * size, size)


@triton.jit
def keys_in_split(seq_len: Value, split: Value, SPLITS: constexpr) -> Value:
    """How many of the first `seq_len` keys lie in stripes split, split + SPLITS, and so on."""
    rest = seq_len % (SPLITS * STRIPE) - split * STRIPE
    return seq_len // (SPLITS * STRIPE) * STRIPE + tl.minimum(tl.maximum(rest, 0), STRIPE)


@triton.jit
def keys_skipped(first: Value, split: Value, SPLITS: constexpr) -> Value:
    """How many keys of other splits' stripes lie before this split's key number `first`."""
    return (first // STRIPE * (SPLITS - 1) + split) * STRIPE
