"""Multi-head latent attention (MLA). Its cache holds the normed latent and the rope key. An indexer has its own."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.absorb import HeadGemm, absorb_values
from latentserve.kernels.act_quant import QuantizedActs
from latentserve.kernels.cache import EntryShape
from latentserve.kernels.norm import Norm, Normed, add_norm
from latentserve.kernels.paged_attention import paged_attention
from latentserve.kernels.prefill_attention import Keys
from latentserve.kernels.rope import rope_cache_latent
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..cache import Cache, PagedSpec
from ..config import ModelConfig, Size
from ..loading.weights import Copy, Weights, span
from .indexer import Indexer
from .linear import Linear, Projection
from .pooled_indexer import PooledIndexer
from .rope import shared_cos_sin, yarn_mscale
from .wire import PLAIN_WIRE


class LatentConfig(ModelConfig, frozen=True, kw_only=True):
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: Literal[True] = True

    @property
    def latent_norm_eps(self) -> float:
        """Fixed in DeepSeek's own code, whatever rms_norm_eps says."""
        return 1e-6

    @property
    def softmax_scale(self) -> float:
        width = self.qk_nope_head_dim + self.qk_rope_head_dim
        return width**-0.5 * yarn_mscale(self.rope, self.rope.mscale_all_dim) ** 2

    @property
    def rotates(self) -> bool:
        """Otherwise the rope parts of queries and keys stay as they are."""
        return True

    @property
    def selected_keys(self) -> int:
        """The most that a token attends to, as an indexer chooses; 0 for all."""
        return 0


def _latent_norm(weights: Weights, name: str, size: int, gain: float, eps: float) -> Norm:
    weights.expect(f"{name}.weight", (size,))
    scaled = weights.empty(size, dtype=torch.float32)
    weights.copies.append(Copy(f"{name}.weight", (), scaled, lambda stored: stored.float() * gain))
    return Norm(scaled, eps)


class Projected(NamedTuple):
    """After RoPE."""

    q: Tensor  # [tokens, heads, nope | rope]
    q_latent: Tensor  # [paged tokens, heads, latent]: the nope part, absorbed
    kv: Tensor  # [tokens, latent | rope]


class LatentAttention:
    """`q_gain` and `kv_gain` multiply the two normed latents, and `position_gains` [positions] the queries.

    With `config.selected_keys`, it attends to what its `indexer` selects, or else to what the last one did.
    """

    scope = Scope.REPLICA
    wire = PLAIN_WIRE

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: LatentConfig,
        q_gain: float = 1,
        kv_gain: float = 1,
        *,
        indexer: Indexer | PooledIndexer | None = None,
        position_gains: Tensor | None = None,
    ) -> None:
        hidden = config.hidden_size
        all_heads = config.num_attention_heads
        latent = self._latent = config.kv_lora_rank
        nope = self._nope = config.qk_nope_head_dim
        rope = config.qk_rope_head_dim
        value = self._value = config.v_head_dim
        held, _ = weights.layout.heads(all_heads, all_heads)
        self._heads = len(held)
        self._batch_invariant = weights.batch_invariant
        self.softmax_scale = config.softmax_scale
        self._cos_sin = shared_cos_sin(weights, config, rope) if config.rotates else None
        pool = indexer.pool if indexer else 1
        spec = PagedSpec(entry=EntryShape(1, latent, rope), heads=len(held), top_k=config.selected_keys, pool=pool)
        self._kv_cache = Cache(spec)
        self._indexer = indexer
        self._position_gains = position_gains
        self.caches: tuple[Cache, ...] = (self._kv_cache, *(indexer.caches if indexer else ()))

        q_name = "q_b_proj" if config.q_lora_rank else "q_proj"
        q = Projection(f"{name}.{q_name}", all_heads * (nope + rope), span(held, nope + rope))
        self._q_up = None
        if q_rank := config.q_lora_rank:
            self._q_norm = _latent_norm(weights, f"{name}.q_a_layernorm", q_rank, q_gain, config.latent_norm_eps)
            self._q_up = Linear(weights, q_rank, q, *([indexer.queries] if indexer else []))
            q = Projection(f"{name}.q_a_proj", q_rank)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", latent + rope)  # last: it ends inside a block of FP8 scales
        self._down = Linear(weights, hidden, q, *(indexer.keys if indexer else ()), kv)
        self.act_quant = self._down.act_quant
        self._kv_norm = _latent_norm(weights, f"{name}.kv_a_layernorm", latent, kv_gain, config.latent_norm_eps)
        kv_up = Projection(f"{name}.kv_b_proj", all_heads * (nope + value), span(held, nope + value))
        # Both forms of attention use this matrix in 16 bits, so they agree and each block keeps its own scale.
        self._kv_up = Linear(weights, latent, kv_up, plain=True).dequantize(weights)
        self._out = Linear(weights, all_heads * value, Projection(f"{name}.o_proj", hidden), columns=span(held, value))
        per_head = self._kv_up.view(len(held), nope + value, latent)
        self._absorb_key = per_head[:, :nope].mT  # W_UK: [heads, latent, nope]
        self._absorb_value = per_head[:, nope:]  # W_UV: [heads, value, latent]

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        return self._out(self.attend(self.project(x, batch), batch))

    def project(self, x: Normed, batch: Batch) -> Projected:
        """kv also goes to the cache."""
        cache, metadata = batch.paged_cache(self._kv_cache)
        positions = batch.tokens.positions
        if self._q_up:
            select = self._indexer.start(x.values, metadata, batch) if self._indexer and metadata.candidates else None
            normed = add_norm(self._down.for_norm(x), None, self._q_norm, act_quant=self._q_up.act_quant)
            assert normed.residual is not None
            _, *index_keys, kv = normed.residual.split(self._down.sizes, dim=1)
            q = self._q_up(normed)
            if self._indexer:
                q, index_queries = q.split(self._q_up.sizes, dim=1)
            if select:
                select(index_keys, index_queries)
        else:
            q, kv = self._down(x).split(self._down.sizes, dim=1)
        if self._position_gains is not None:
            q.mul_(self._position_gains.index_select(0, positions)[:, None])
        q = q.unflatten(1, (self._heads, -1))
        paged = len(metadata.paged_queries.rows) if metadata.paged_queries else 0
        q_latent = q.new_empty(paged, self._heads, self._latent)
        absorb = HeadGemm(q[:paged, :, : self._nope], self._absorb_key, q_latent, self._batch_invariant)
        q_rope = q[..., self._nope :]
        rope_cache_latent(
            q_rope, kv, self._kv_norm, self._cos_sin, positions, metadata.slot_mapping, cache, absorb if paged else None
        )
        return Projected(q, q_latent, kv)

    def attend(self, projected: Projected, batch: Batch) -> Tensor | QuantizedActs:
        """[tokens, heads x value], for the output projection. Only this part launches by the sequences' lengths."""
        q, q_latent, kv = projected
        cache, metadata = batch.paged_cache(self._kv_cache)
        out = metadata.new_output(q, self._heads, self._value)
        if plan := metadata.paged_queries:  # MQA over the latents
            paged = len(q_latent)
            q_rope = q[:paged, :, self._nope :]
            mixed = paged_attention(q_latent, q_rope, cache, plan, self.softmax_scale, torch.empty_like(q_latent))
            quantized = absorb_values(
                mixed, self._absorb_value, out[:paged], self._out.act_quant, self._batch_invariant
            )
            if quantized and paged == len(q) and not metadata.expands:
                return quantized
        if metadata.expands:
            part = metadata.expanded
            metadata.attend_expanded(
                q[part], self._expand(kv[part]), cache, self._expand, self.softmax_scale, out[part]
            )
        return out.flatten(1)

    def _expand(self, entries: Tensor) -> Keys:
        """For MHA: every head's key and value. By cuBLAS, which has no variants for the warm-up to meet."""
        entries = entries.flatten(1)
        both = (entries[:, : self._latent] @ self._kv_up.T).unflatten(1, (self._heads, -1))
        return Keys(both[..., : self._nope], entries[:, self._latent :], both[..., self._nope :])
