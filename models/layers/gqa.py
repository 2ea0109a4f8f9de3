"""Grouped-query attention."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.norm import Normed
from latentserve.kernels.paged_attention import paged_attention
from latentserve.kernels.prefill_attention import Keys
from latentserve.kernels.rope import rope_cache_heads

from ..batch import Batch
from ..config import ModelConfig, Positive, Size
from ..loading.weights import Weights, span
from .linear import Linear, Output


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
    def __init__(self, weights: Weights, name: str, config: GroupedConfig, style: AttentionStyle = LLAMA_STYLE) -> None:
        hidden, all_heads = config.hidden_size, config.num_attention_heads
        all_kv, width = config.num_key_value_heads or all_heads, config.head_dim or hidden // all_heads
        held, held_kv = weights.layout.heads(all_heads, all_kv)
        self.heads, self.cache_entry = len(held), EntryShape(len(held_kv), width, width)
        self.rope_width, self._width, self._style = int(width * style.rope_share), width, style
        self._scale, self._eps = config.attention_multiplier or width**-0.5, config.rms_norm_eps

        parts = ("q", all_heads, held), ("k", all_kv, held_kv), ("v", all_kv, held_kv)
        outputs = [Output(f"{name}.{part}_proj", count * width, span(mine, width)) for part, count, mine in parts]
        if style.fused:
            starts, size = (0, all_heads, all_heads + all_kv), (all_heads + 2 * all_kv) * width
            outputs = [
                Output(f"{name}.{style.fused}", size, span(mine, width, start * width))
                for (_, _, mine), start in zip(parts, starts, strict=True)
            ]
        self._qkv = Linear(weights, hidden, *(output._replace(bias=style.bias) for output in outputs))
        self.rounding = self._qkv.rounding
        self._out = Linear(weights, all_heads * width, Output(f"{name}.{style.out}", hidden), columns=span(held, width))
        if style.head_norms:
            self._gains = weights.empty(len(held) + len(held_kv), width)  # q's heads, then k's
            for (part, count, mine), gains in zip(parts, self._gains.split([len(held), len(held_kv)]), strict=False):
                weights.fill(gains, f"{name}.{part}_norm.weight", (count, width), (span(mine),))

    def _project(self, x: Normed) -> tuple[Tensor, ...]:
        """q, k and v as [tokens, heads, width], slices of one tensor."""
        qkv = self._qkv(x).unflatten(1, (-1, self._width))
        if clip := self._style.clip:
            qkv.clamp_(-clip, clip)
        if self._style.head_norms:
            qk = qkv[:, : len(self._gains)]
            torch.mul(F.layer_norm(qk.float(), (self._width,), eps=self._eps), self._gains, out=qk)
        return qkv.split([size // self._width for size in self._qkv.sizes], dim=1)

    def __call__(self, x: Normed, batch: Batch, cache: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self._project(x)
        rope_cache_heads(q, k, v, angles, self._style.interleaved, batch.tokens.positions, batch.tokens.slots, cache)
        out, expanded = batch.attention_output(q, self.heads, self._width), batch.expanded
        if batch.paged:
            count = batch.paged.rows.shape[0]
            paged_attention(q[:count], None, cache, batch.paged, self._scale, out[:count])
        if expanded.stop > expanded.start:
            own = Keys(k[expanded], None, v[expanded])
            batch.attend_expanded(q[expanded], own, cache, self.cache_entry, _split_entries, self._scale, out[expanded])
        return self._out(out.flatten(1))
