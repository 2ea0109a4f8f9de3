"""Kimi delta attention (KDA): linear attention with a recurrent state for each head, and nothing for each token."""

from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from latentserve.kernels.delta_rule import delta_rule
from latentserve.kernels.kda_terms import TAIL, KdaRule, gated_norm, kda_terms
from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Norm, Normed
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..cache import Cache, RingSpec, StateSpec
from ..config import ModelConfig, Size
from ..loading.weights import Copy, Weights, span
from .linear import Linear, Projection
from .wire import PLAIN_WIRE

LowerBound = Annotated[float, msgspec.Meta(lt=0)]


class KdaConfig(msgspec.Struct, frozen=True, kw_only=True):
    """`linear_attn_config`"""

    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: Size | None = None
    gate_lower_bound: LowerBound | None = None
    kda_layers: tuple[int, ...] | None = None
    use_full_rank_gate: Literal[False] = False


class DeltaAttention:
    """Ranks split its heads."""

    scope = Scope.REPLICA
    wire = PLAIN_WIRE

    def __init__(self, weights: Weights, name: str, config: ModelConfig, sizes: KdaConfig) -> None:
        hidden = config.hidden_size
        all_heads, width, taps = sizes.num_heads, sizes.head_dim, sizes.short_conv_kernel_size
        assert all_heads and width and taps
        held, _ = weights.layout.heads(all_heads, all_heads)
        heads = len(held)
        channels = span(held, width)

        def by_head(module: str) -> Projection:
            return Projection(f"{name}.{module}", all_heads * width, channels)

        low_rank = [Projection(f"{name}.{gate}_a_proj", width) for gate in "fg"]
        betas = Projection(f"{name}.b_proj", all_heads, span(held))  # last: it ends inside a block of FP8 scales
        self._in = Linear(weights, hidden, *(by_head(f"{part}_proj") for part in "qkv"), *low_rank, betas)
        self._in_sizes = [3 * heads * width, 2 * width, heads]
        self.act_quant = self._in.act_quant
        both = Linear(weights, width, by_head("f_b_proj"), by_head("g_b_proj"), plain=True).dequantize(weights)
        self._low_rank_up = both.unflatten(0, (2, -1))  # to the decays and the gates, in one launch
        self._batch_invariant = weights.batch_invariant
        self._norm = Norm(weights.whole(f"{name}.o_norm.weight", width), config.rms_norm_eps)
        self._out = Linear(weights, all_heads * width, Projection(f"{name}.o_proj", hidden), columns=channels)

        convolution = weights.empty(3, heads * width, 1, taps, dtype=torch.float32)
        for part, target in zip("qkv", convolution, strict=True):
            weights.fill(target, f"{name}.{part}_conv1d.weight", (all_heads * width, 1, taps), (channels,))
        decay_bias = weights.empty(heads * width, dtype=torch.float32)
        log_rate = weights.empty(heads, dtype=torch.float32)
        weights.expect(f"{name}.A_log", (all_heads,), (1, 1, all_heads, 1))
        weights.copies.append(Copy(f"{name}.A_log", (), log_rate, lambda stored: stored.flatten()[span(held)]))
        self._rule = KdaRule(
            convolution=convolution.view(-1, taps),
            decay_bias=weights.fill(decay_bias, f"{name}.dt_bias", (all_heads * width,), (channels,)),
            log_rate=log_rate,
            lower_bound=sizes.gate_lower_bound or 0.0,
        )

        self._inputs = Cache(RingSpec(history=taps - 1, width=3 * heads * width, dtype=weights.dtype))
        self._unsettled = Cache(RingSpec(history=0, width=heads * (4 * width + TAIL.value), dtype=torch.float32))
        self._state = Cache(StateSpec(shape=(heads, width, width), dtype=torch.float32))
        self.caches: tuple[Cache, ...] = (self._inputs, self._unsettled, self._state)

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        assert batch.runs
        qkv, low_rank, betas = self._in(x).split(self._in_sizes, dim=1)
        both = qkv.new_empty(len(qkv), *self._low_rank_up.shape[:2])
        decays, gates = matmul(low_rank.unflatten(1, (2, -1)), self._low_rank_up, both, self._batch_invariant).unbind(1)
        inputs = batch.history(self._inputs, qkv)
        terms = batch.history(self._unsettled, kda_terms(inputs, decays, betas, self._rule).flatten(1))
        mixed = delta_rule(terms, batch.caches[self._state], batch.runs, qkv.dtype == torch.float32)
        return self._out(gated_norm(mixed, gates, self._norm, inputs, terms))
