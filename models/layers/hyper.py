"""Manifold-constrained hyper-connections (mHC): a residual of several streams, which each norm's `mixer` collapses."""

import math
from typing import Literal, Protocol

import torch
from torch import Tensor

from latentserve.kernels.hyper import Streams, hyper_norm
from latentserve.kernels.norm import Mixer, Norm, Normed

from ..batch import Batch
from ..loading.weights import Weights
from .pre_norm import PreNormLayer
from .residual import Partial, Residual, Sublayer

StreamCount = Literal[2, 4, 8]


class HyperConfig(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def hc_mult(self) -> int: ...
    @property
    def hc_eps(self) -> float: ...
    @property
    def hc_sinkhorn_iters(self) -> int: ...


def learnt_mixer(weights: Weights, prefix: str, config: HyperConfig, *, last: bool = False) -> Mixer:
    streams = config.hc_mult
    products = streams if last else streams * (2 + streams)
    return Mixer(
        streams=streams,
        weight=weights.whole(f"{prefix}fn", products, streams * config.hidden_size, dtype=torch.float32),
        bias=weights.whole(f"{prefix}base", products, dtype=torch.float32),
        scale=weights.whole(f"{prefix}scale", 1 if last else 3, dtype=torch.float32),
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )


def mean_mixer(weights: Weights, config: HyperConfig) -> Mixer:
    """A last one, whose sigmoids are all 1 / streams."""
    streams = config.hc_mult
    weight = torch.zeros(streams, streams * config.hidden_size, device=weights.device)
    bias = weight.new_full((streams,), -math.log(streams - 1))
    return Mixer(streams=streams, weight=weight, bias=bias, scale=weight.new_zeros(1), eps=0.0)


def hyper_connected(layer: PreNormLayer, weights: Weights, name: str, config: HyperConfig) -> PreNormLayer:
    return layer._replace(
        attention_norm=layer.attention_norm._replace(mixer=learnt_mixer(weights, f"{name}.attn_hc.", config)),
        mlp_norm=layer.mlp_norm._replace(mixer=learnt_mixer(weights, f"{name}.ffn_hc.", config)),
    )


class HyperResidual(Residual):
    """Every stream starts as `start`, plus its own part of `streams` [tokens, streams, hidden]."""

    def __init__(self, batch: Batch, start: Partial, streams: Tensor | None = None) -> None:
        super().__init__(batch, start)
        self._streams = Streams(streams)

    def _add_and_norm(self, pending: Partial, norm: Norm, consumer: Sublayer | None) -> Normed:
        assert pending.scale == 1
        output = pending.values
        if self._collectives.groups[pending.scope].size > 1:
            output = self._collectives.reduce_before(norm, pending.tensor(), pending.scope, self._batch.live)
        normed, self._streams = hyper_norm(output, self._streams, norm, self._act_quant_for(consumer))
        self._total = self._streams.values
        return normed
