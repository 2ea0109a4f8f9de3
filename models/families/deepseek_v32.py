"""DeepSeek-V3.2 and GLM-5 to 5.3: DeepSeek-V3 with sparse attention."""

from typing import Annotated, Literal

import msgspec

from ..config import Size
from ..family import Family
from ..layers.indexer import Indexer, TopK
from ..layers.mla import LatentAttention
from ..layers.mtp import MtpLayer
from ..layers.pre_norm import PreNormLayer
from ..layers.rope import shared_cos_sin
from ..loading.weights import Weights
from .deepseek import V3Config, build_mlp, mtp_tensors

IndexerTypes = tuple[Literal["full", "shared"], ...]


class V32Config(V3Config, frozen=True, kw_only=True):
    q_lora_rank: Size
    index_n_heads: Size
    index_head_dim: Size
    index_topk: TopK
    indexer_rope_interleave: bool = False
    index_share_for_mtp_iteration: bool = False
    # Three spellings of which layers have an indexer. The first that is given counts, and fills in the list.
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern="^[FS]+$")] | IndexerTypes | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")
        layers = self.num_hidden_layers
        steps = (max(index - self.index_skip_topk_offset + 1, 0) for index in range(layers))
        by_rule = ["shared" if step % self.index_topk_freq else "full" for step in steps]
        listed = self.indexer_types or self.index_topk_pattern or by_rule
        if len(listed) < layers:
            raise ValueError("indexer_types or index_topk_pattern has fewer entries than num_hidden_layers")
        types = tuple("full" if each in ("full", "F") else "shared" for each in listed[:layers])
        msgspec.structs.force_setattr(self, "indexer_types", types)
        if not self.has_indexer(0):
            raise ValueError("the first layer has no indexer, and no earlier selection to share")

    @property
    def selected_keys(self) -> int:
        return self.index_topk

    def has_indexer(self, index: int) -> bool:
        """A layer without one attends to the last selection. The MTP layer has its own."""
        assert self.indexer_types
        return index >= self.num_hidden_layers or self.indexer_types[index] == "full"


class Glm5Config(V32Config, frozen=True, kw_only=True):
    indexer_rope_interleave: bool = True

    @property
    def latent_norm_eps(self) -> float:
        return self.rms_norm_eps


def build_layer(weights: Weights, config: V32Config, index: int) -> PreNormLayer:
    name = f"model.layers.{index}"
    indexer = None
    if config.has_indexer(index):
        indexer = Indexer(
            weights,
            f"{name}.self_attn.indexer",
            hidden=config.hidden_size,
            heads=config.index_n_heads,
            width=config.index_head_dim,
            cos_sin=shared_cos_sin(weights, config, config.qk_rope_head_dim),
            interleaved=config.indexer_rope_interleave,
        )
    attention = LatentAttention(weights, f"{name}.self_attn", config, indexer=indexer)
    return PreNormLayer.under(name, weights, config, attention, build_mlp(weights, config, index))


def build_mtp(weights: Weights, config: V32Config) -> MtpLayer:
    index = config.num_hidden_layers
    layer = build_layer(weights, config, index)
    name = f"model.layers.{index}"
    return MtpLayer(weights, name, config, layer, selects_once=config.index_share_for_mtp_iteration)


def spare_tensors(config: V32Config) -> list[str]:
    """A layer that was trained with an indexer can be told to share."""
    sharing = (index for index in range(config.num_hidden_layers) if not config.has_indexer(index))
    return [*mtp_tensors(config), *(rf"model\.layers\.{index}\.self_attn\.indexer\..*" for index in sharing)]


DEEPSEEK_V32 = Family(V32Config, build_layer, build_draft=build_mtp, ignored=spare_tensors)
GLM_5 = Family(Glm5Config, build_layer, build_draft=build_mtp, ignored=spare_tensors)
