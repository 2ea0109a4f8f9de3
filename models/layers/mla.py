"""Multi-head latent attention. The cache holds the normed latent and the rope key, nothing else."""

from typing import Literal

import torch
from torch import Tensor

from latentserve.kernels.cache import EntryShape
from latentserve.kernels.matmul import matmul
from latentserve.kernels.norm import Norm, Normed, add_norm
from latentserve.kernels.paged_attention import paged_attention
from latentserve.kernels.prefill_attention import Keys
from latentserve.kernels.rope import rope_cache_latent

from ..batch import Batch
from ..config import ModelConfig, Size
from ..loading.weights import Copy, Weights, span
from .linear import Linear, Output
from .rope import yarn_gain

LATENT_NORM_EPS = 1e-6  # fixed in DeepSeek's own code, whatever rms_norm_eps says


class LatentConfig(ModelConfig, frozen=True, kw_only=True):
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: Literal[True] = True


def _latent_norm(weights: Weights, name: str, size: int, gain: float) -> Norm:
    weights.expect(f"{name}.weight", (size,))
    scaled = weights.empty(size, dtype=torch.float32)
    weights.copies.append(Copy(f"{name}.weight", (), scaled, lambda stored: stored.float() * gain))
    return Norm(scaled, LATENT_NORM_EPS)


class LatentAttention:
    """`q_gain` and `kv_gain` multiply the two normed latents."""

    def __init__(
        self, weights: Weights, name: str, config: LatentConfig, q_gain: float = 1, kv_gain: float = 1
    ) -> None:
        hidden, all_heads, q_rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        latent, nope, rope, value = (
            config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        )  # fmt: skip
        held, _ = weights.layout.heads(all_heads, all_heads)
        self.heads, self.rope_width, self.cache_entry = len(held), rope, EntryShape(1, latent, rope)
        self._latent, self._nope, self._value = latent, nope, value
        self._scale = (nope + rope) ** -0.5 * yarn_gain(config.rope, config.rope.mscale_all_dim) ** 2

        q = Output(f"{name}.{'q_b_proj' if q_rank else 'q_proj'}", all_heads * (nope + rope), span(held, nope + rope))
        self._q_up = None
        if q_rank:
            self._q_norm = _latent_norm(weights, f"{name}.q_a_layernorm", q_rank, q_gain)
            self._q_up, q = Linear(weights, q_rank, q), Output(f"{name}.q_a_proj", q_rank)
        self._down = Linear(weights, hidden, q, Output(f"{name}.kv_a_proj_with_mqa", latent + rope))
        self.rounding = self._down.rounding
        self._kv_norm = _latent_norm(weights, f"{name}.kv_a_layernorm", latent, kv_gain)
        self._kv_up = Linear(
            weights,
            latent,
            Output(f"{name}.kv_b_proj", all_heads * (nope + value), span(held, nope + value)),
            plain=True,
        )
        self._out = Linear(weights, all_heads * value, Output(f"{name}.o_proj", hidden), columns=span(held, value))
        # Both forms of attention use this matrix in 16 bits, so they agree and each block keeps its own
        # scale. The absorbed ones are views: [heads, latent, nope] and [heads, value, latent].
        per_head = self._kv_up.dequantize(weights).view(self.heads, nope + value, latent)
        self._absorb_key, self._absorb_value = per_head[:, :nope].mT, per_head[:, nope:]

    def __call__(self, normed: Normed, batch: Batch, cache: Tensor, angles: Tensor) -> Tensor:
        x = normed.values
        q, kv = self._down(normed).split(self._down.sizes, dim=1)
        if self._q_up:
            q = self._q_up(add_norm(q, None, self._q_norm, 1.0, self._q_up.rounding))
        q = q.unflatten(1, (self.heads, -1))
        q_rope, tokens = q[..., self._nope :], batch.tokens
        rope_cache_latent(q_rope, kv, self._kv_norm, angles, tokens.positions, tokens.slots, cache)

        out, expanded = batch.attention_output(x, self.heads, self._value), batch.expanded
        if batch.paged:  # absorbed: queries move into the latent space and results come back from it
            count = batch.paged.rows.shape[0]
            q_latent = matmul(
                q[:count, :, : self._nope], self._absorb_key, x.new_empty(count, self.heads, self._latent)
            )
            mixed = paged_attention(
                q_latent, q_rope[:count], cache, batch.paged, self._scale, x.new_empty(q_latent.shape)
            )
            matmul(mixed, self._absorb_value, out[:count])
        if expanded.stop > expanded.start:
            batch.attend_expanded(
                q[expanded],
                self._expand(kv[expanded]),
                cache,
                self.cache_entry,
                self._expand,
                self._scale,
                out[expanded],
            )
        return self._out(out.flatten(1))

    def _expand(self, entries: Tensor) -> Keys:
        entries = entries.flatten(1)
        both = self._kv_up(entries[:, : self._latent]).unflatten(1, (self.heads, -1))
        return Keys(both[..., : self._nope], entries[:, self._latent :], both[..., self._nope :])
