"""GLM-5.3-Flash: hyper-connections around KDA, and around sparse MLA with a pooled indexer in every fourth layer."""

from typing import Annotated, Literal

import msgspec

from latentserve.kernels.norm import Norm

from ..config import Positive, Size
from ..family import Family
from ..layers.hyper import HyperResidual, StreamCount, hyper_connected, mean_mixer
from ..layers.indexer import TopK
from ..layers.kda import DeltaAttention, LowerBound
from ..layers.mla import LatentAttention
from ..layers.mtp import MtpLayer
from ..layers.pooled_indexer import PooledIndexer
from ..layers.pre_norm import PreNormLayer, rms_norm
from ..layers.residual import Sublayer
from ..loading.weights import Weights
from .deepseek import build_mlp, mtp_tensors
from .deepseek_v32 import IndexerTypes
from .kimi_linear import HybridConfig


class Glm5NextConfig(HybridConfig, frozen=True, kw_only=True):
    q_lora_rank: Size
    qk_rope_head_dim: Literal[0] = 0
    first_k_dense_replace: int = 3
    routed_scaling_factor: float = 2.5
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    linear_num_heads: Size = 64
    linear_lower_bound: LowerBound | None = -5.0
    mhc: Literal[True] = True
    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    index_n_heads: Size
    index_head_dim: Size
    index_topk: TopK
    index_kpool: Literal[2, 4, 8, 16] = 16
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    index_share_for_mtp_iteration: bool = False
    index_topk_freq: Literal[1] = 1
    indexer_types: IndexerTypes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_topk % self.index_kpool:
            raise ValueError("index_kpool must divide index_topk")
        if "shared" in (self.indexer_types or ()):
            raise ValueError("indexer_types: this family's layers cannot share a selection")
        msgspec.structs.force_setattr(self, "indexer_types", None)

    @property
    def swiglu_clamp(self) -> float:
        return self.swiglu_limit

    @property
    def selected_keys(self) -> int:
        return self.index_topk

    @property
    def page_multiple(self) -> int:
        return self.index_kpool


def _build_block(weights: Weights, config: Glm5NextConfig, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    attention: Sublayer
    if config.is_linear(index):
        attention = DeltaAttention(weights, f"{name}.self_attn", config, config.linear_attn_config)
    else:
        indexer = PooledIndexer(
            weights,
            f"{name}.self_attn.indexer",
            hidden=config.hidden_size,
            heads=config.index_n_heads,
            width=config.index_head_dim,
            ratio=config.index_kpool,
        )
        attention = LatentAttention(weights, f"{name}.self_attn", config, indexer=indexer)
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


def build_layer(weights: Weights, config: Glm5NextConfig, index: int) -> PreNormLayer:
    return hyper_connected(_build_block(weights, config, index), weights, f"model.layers.{index}", config)


def build_final_norm(weights: Weights, name: str, config: Glm5NextConfig) -> Norm:
    return rms_norm(weights, name, config)._replace(mixer=mean_mixer(weights, config))


def build_mtp(weights: Weights, config: Glm5NextConfig) -> MtpLayer:
    """It has sparse MLA, and a plain residual."""
    index = config.num_hidden_layers
    layer = _build_block(weights, config, index)
    return MtpLayer(weights, f"model.layers.{index}", config, layer, selects_once=config.index_share_for_mtp_iteration)


GLM5_NEXT = Family(
    Glm5NextConfig,
    build_layer,
    build_norm=build_final_norm,
    build_draft=build_mtp,
    residual=HyperResidual,
    ignored=mtp_tensors,
)
