"""Rotary frequencies: plain, linear, YaRN and llama3."""

import math

import torch
from torch import Tensor

from latentserve.errors import EngineError

from ..config import ModelConfig, RopeScaling
from ..loading.weights import Weights


def yarn_mscale(rope: RopeScaling, mscale: float | None) -> float:
    return 1 + 0.1 * mscale * math.log(rope.factor) if mscale and rope.kind != "default" and rope.factor > 1 else 1


def shared_cos_sin(weights: Weights, config: ModelConfig, width: int, rope: RopeScaling | None = None) -> Tensor:
    """One table for all the layers that rotate alike. `rope` replaces the config's."""
    key = rope or config.rope, config.rope_theta, width
    if key not in weights.rope_tables:
        weights.rope_tables[key] = cos_sin_table(config, width, weights.max_len, weights.device, rope)
    return weights.rope_tables[key]


def shared_query_gains(weights: Weights, config: ModelConfig) -> Tensor | None:
    """Llama 4's factor on the query at each position, in fp32. None if it is 1 at all that can be reached."""
    beta = config.rope.llama_4_scaling_beta
    trained = config.rope.original_max_position_embeddings or config.max_position_embeddings
    if not beta or weights.max_len <= trained:
        return None
    if (key := (beta, trained)) not in weights.rope_tables:
        spans = torch.arange(weights.max_len, device=weights.device) // trained
        weights.rope_tables[key] = 1 + beta * spans.float().log1p()
    return weights.rope_tables[key]


def cos_sin_table(
    config: ModelConfig, width: int, positions: int, device: torch.device, rope: RopeScaling | None = None
) -> Tensor:
    """[positions, cos | sin] in fp32, for vectors of `width`."""
    if width % 2:
        raise EngineError(f"config.json gives RoPE {width} values a head, and it turns them in pairs")
    rope = rope or config.rope
    theta = rope.rope_theta or config.rope_theta
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    pair = torch.arange(width // 2, dtype=torch.float32)
    frequency = 1 / theta ** (2 * pair / width)
    slowed = torch.full_like(pair, rope.kind == "linear")  # 1 where the factor applies in full
    gain = 1.0
    if rope.kind == "yarn":
        low, high = (
            width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        slowed = ((pair - low) / (high - low or 1e-3)).clamp(0, 1)
        if rope.mscale and rope.mscale_all_dim:
            gain = yarn_mscale(rope, rope.mscale) / yarn_mscale(rope, rope.mscale_all_dim)
        else:
            gain = yarn_mscale(rope, 1)
        gain = rope.attention_factor or gain
    elif rope.kind == "llama3":
        turns = trained * frequency / (2 * math.pi)
        slowed = ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    frequency = frequency * (1 - slowed) + frequency / rope.factor * slowed
    if device.type == "meta":
        return torch.empty(positions, width, device=device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequency.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
