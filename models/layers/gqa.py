"""Grouped-query attention (GQA)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.norm import Normed
from latentserve.kernels.paged_attention import paged_attention
from latentserve.kernels.prefill_attention import Keys
from latentserve.kernels.rope import rope_cache_heads
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..cache import Cache, PagedSpec
from ..config import ModelConfig, Positive, Size
from ..loading.weights import Typical, Weights, span
from .linear import Linear, Projection
from .rope import shared_cos_sin
from .wire import PLAIN_WIRE


class GroupedConfig(ModelConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_multiplier: Positive | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")


class AttentionStyle(NamedTuple):
    """How a family's attention differs from Llama's."""

    fused: str | None = None  # the one module that holds all of q, then k, then v
    out: str = "o_proj"
    bias: bool = False  # on q, k and v
    clip: float | None = None  # bounds q, k and v
    head_norms: bool = False  # a LayerNorm for each head of q and k, before RoPE
    interleaved: bool = False  # RoPE pairs neighbours; otherwise the two halves
    rope_share: float = 1.0  # the leading part of a head that RoPE turns


LLAMA_STYLE = AttentionStyle()


def _split_entries(entries: Tensor) -> Keys:
    key, value = entries.chunk(2, dim=-1)
    return Keys(key, None, value)


class GroupedAttention:
    scope = Scope.REPLICA
    wire = PLAIN_WIRE

    def __init__(self, weights: Weights, name: str, config: GroupedConfig, style: AttentionStyle = LLAMA_STYLE) -> None:
        hidden = config.hidden_size
        all_heads = config.num_attention_heads
        all_kv = config.num_key_value_heads or all_heads
        width = self._width = config.head_dim or hidden // all_heads
        held, held_kv = weights.layout.heads(all_heads, all_kv)
        self._heads = len(held)
        self._style = style
        self._eps = config.rms_norm_eps
        self.softmax_scale = config.attention_multiplier or width**-0.5
        self._cos_sin = shared_cos_sin(weights, config, int(width * style.rope_share))
        self._kv_cache = Cache(PagedSpec(entry=EntryShape(len(held_kv), width, width), heads=len(held)))
        self.caches: tuple[Cache, ...] = (self._kv_cache,)

        parts = ("q", all_heads, held), ("k", all_kv, held_kv), ("v", all_kv, held_kv)
        qkv = [Projection(f"{name}.{part}_proj", count * width, span(mine, width)) for part, count, mine in parts]
        if style.fused:
            starts = 0, all_heads, all_heads + all_kv
            qkv = [
                Projection(f"{name}.{style.fused}", (all_heads + 2 * all_kv) * width, span(mine, width, start * width))
                for (_, _, mine), start in zip(parts, starts, strict=True)
            ]
        self._qkv = Linear(weights, hidden, *(projection._replace(bias=style.bias) for projection in qkv))
        self.act_quant = self._qkv.act_quant
        out = Projection(f"{name}.{style.out}", hidden)
        self._out = Linear(weights, all_heads * width, out, columns=span(held, width))
        if style.head_norms:
            self._gains = weights.empty(len(held) + len(held_kv), width)  # q's heads, then k's
            for (part, count, mine), gains in zip(parts, self._gains.split([len(held), len(held_kv)]), strict=False):
                weights.fill(gains, f"{name}.{part}_norm.weight", (count, width), (span(mine),), Typical(mean=1))

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        return self.output(self.attend(*self.project(x, batch), batch))

    def project(self, x: Normed, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [tokens, heads, width], after RoPE. k and v also go to the cache."""
        qkv = self._qkv(x).unflatten(1, (-1, self._width))
        if clip := self._style.clip:
            qkv.clamp_(-clip, clip)
        if self._style.head_norms:
            qk = qkv[:, : len(self._gains)]
            torch.mul(F.layer_norm(qk.float(), (self._width,), eps=self._eps), self._gains, out=qk)
        q, k, v = qkv.split([size // self._width for size in self._qkv.sizes], dim=1)
        cache, metadata = batch.paged_cache(self._kv_cache)
        positions = batch.tokens.positions
        rope_cache_heads(q, k, v, self._cos_sin, self._style.interleaved, positions, metadata.slot_mapping, cache)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cache, metadata = batch.paged_cache(self._kv_cache)
        out = metadata.new_output(q, self._heads, self._width)
        if metadata.paged_queries:
            count = len(metadata.paged_queries.rows)
            paged_attention(q[:count], None, cache, metadata.paged_queries, self.softmax_scale, out[:count])
        if metadata.expands:
            part = metadata.expanded
            own = Keys(k[part], None, v[part])
            metadata.attend_expanded(q[part], own, cache, _split_entries, self.softmax_scale, out[part])
        return out

    def output(self, attended: Tensor) -> Tensor:
        return self._out(attended.flatten(1))
