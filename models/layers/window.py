"""DeepSeek-V4's attention: MQA over a sliding window and a `Compressor`'s entries, with one vector as key and value."""

import torch
from torch import Tensor

from latentserve.kernels.history import History, remember
from latentserve.kernels.matmul import grouped_matmul
from latentserve.kernels.norm import Norm, Normed, add_norm
from latentserve.kernels.rope import norm_rotate
from latentserve.kernels.window_attention import WindowRule, window_attention
from latentserve.parallel.collectives import Scope

from ..batch import Batch
from ..cache import Cache, RingSpec
from ..config import ModelConfig, Size
from ..loading.formats.shards import covering, within_covering
from ..loading.weights import Weights, span
from .compressor import Compression, Compressor
from .linear import Linear, Projection
from .wire import PLAIN_WIRE


class WindowConfig(ModelConfig, frozen=True, kw_only=True):
    head_dim: Size
    q_lora_rank: Size
    sliding_window: Size
    o_groups: Size
    o_lora_rank: Size

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")


class WindowAttention:
    """With `block`, a call takes blocks of so many tokens, which see each other and leave the window as it is."""

    scope = Scope.REPLICA
    wire = PLAIN_WIRE

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: WindowConfig,
        cos_sin: Tensor,
        compression: Compression | None = None,
        *,
        block: int = 0,
    ) -> None:
        hidden = config.hidden_size
        all_heads = config.num_attention_heads
        width = self._width = config.head_dim
        held, _ = weights.layout.heads(all_heads, all_heads)
        self._takes_blocks = bool(block)
        self._window = Cache(RingSpec(history=config.sliding_window, width=width, dtype=weights.dtype))
        self._compressor = compression and Compressor(
            weights, f"{name}.compressor", config, compression, heads=len(held), width=width, cos_sin=cos_sin
        )
        self.caches: tuple[Cache, ...] = (self._window, *(self._compressor.caches if self._compressor else ()))
        self._rule = WindowRule(
            window=config.sliding_window + block,
            sinks=weights.fill(
                weights.empty(len(held), dtype=torch.float32), f"{name}.sinks", (all_heads,), (span(held),)
            ),
            cos_sin=cos_sin,
            block=block or 1,
            batch_invariant=weights.batch_invariant,
        )

        def norm(module: str, size: int) -> Norm:
            return Norm(weights.whole(f"{name}.{module}.weight", size, dtype=torch.float32), config.rms_norm_eps)

        q_rank = config.q_lora_rank
        self._down = Linear(
            weights, hidden, Projection(f"{name}.q_a_proj", q_rank), Projection(f"{name}.kv_proj", width)
        )
        self.act_quant = self._down.act_quant
        self._q_norm = norm("q_a_norm", q_rank)
        self._kv_norm = norm("kv_norm", width)
        q = Projection(f"{name}.q_b_proj", all_heads * width, span(held, width))
        self._q_up = Linear(weights, q_rank, q, *(self._compressor.queries if self._compressor else ()))

        # Each group of heads has a matrix of its own. Ranks that share a group give it zeros for each other's heads.
        in_group = all_heads // config.o_groups
        groups = covering(held, in_group)
        self._own_heads = span(within_covering(held, in_group))
        self._grouped_heads = len(groups) * in_group
        all_ranks, ranks = config.o_groups * config.o_lora_rank, span(groups, config.o_lora_rank)
        grouped = Linear(weights, in_group * width, Projection(f"{name}.o_a_proj", all_ranks, ranks), plain=True)
        self._out_down = grouped.dequantize(weights).unflatten(0, (len(groups), -1))
        self._out = Linear(weights, all_ranks, Projection(f"{name}.o_b_proj", hidden), columns=ranks)

    def __call__(self, x: Normed, batch: Batch) -> Tensor:
        rule = self._rule
        select = self._compressor and self._compressor.start(x.values, batch)
        latent = add_norm(self._down.for_norm(x), None, self._q_norm, act_quant=self._q_up.act_quant)
        assert latent.residual is not None
        window = self._keys(latent.residual, batch)
        q, *index_queries = self._q_up(latent).split(self._q_up.sizes, dim=1)
        q = norm_rotate(q.unflatten(1, (-1, self._width)), None, self._q_norm.eps, rule.cos_sin, batch.tokens.positions)
        cache, plan = select(index_queries) if select else (None, None)
        is_idle = cache is not None and plan is None
        has_gaps = is_idle or q.shape[1] < self._grouped_heads
        mixed = (q.new_zeros if has_gaps else q.new_empty)(len(q), self._grouped_heads, self._width)
        if not is_idle:
            window_attention(q, window, rule, cache, plan, mixed[:, self._own_heads])
        if not self._takes_blocks:
            remember(window)
        grouped = mixed.view(len(q), len(self._out_down), -1)
        return self._out(grouped_matmul(grouped, self._out_down, self._out.act_quant, rule.batch_invariant))

    def fill_window(self, x: Tensor, batch: Batch) -> None:
        remember(self._keys(self._down(x), batch))

    def _keys(self, projected: Tensor, batch: Batch) -> History:
        weight, eps, *_ = self._kv_norm
        keys = norm_rotate(projected[:, None, -self._width :], weight, eps, self._rule.cos_sin, batch.tokens.positions)
        return batch.history(self._window, keys[:, 0])
