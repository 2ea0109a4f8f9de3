"""DeepSeek-V4-Flash and V4-Pro: hyper-connections, windows with compressed entries, and hash routing at first."""

from functools import partial
from typing import Annotated, Literal

import msgspec
import torch

from latentserve.errors import EngineError
from latentserve.kernels.norm import Norm
from latentserve.kernels.routing import RoutingRule

from ..config import Positive, RopeScaling, Size, Theta
from ..family import Family
from ..layers.compressor import Compression, IndexSizes
from ..layers.dspark import Dspark, DsparkSizes
from ..layers.hyper import HyperResidual, StreamCount, hyper_connected, learnt_mixer
from ..layers.indexer import TopK
from ..layers.mlp import SwigluMatrices
from ..layers.moe import MixtureOfExperts, Router
from ..layers.moe.router import hash_table
from ..layers.mtp import DraftLayers, HyperMtpLayer
from ..layers.pre_norm import PreNormLayer, rms_norm
from ..layers.rope import shared_cos_sin
from ..layers.window import WindowAttention, WindowConfig
from ..loading.weights import Weights

Count = Annotated[int, msgspec.Meta(ge=0)]
Ratio = Literal[2, 4, 8, 16, 32, 64, 128, 256]
LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
TYPE_OF_RATIO: dict[int, LayerType] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


class TwoRopes(RopeScaling, frozen=True, kw_only=True):
    main: RopeScaling | None = None
    compress: RopeScaling | None = None


class CompressRates(msgspec.Struct, frozen=True):
    compressed_sparse_attention: Ratio = 4
    heavily_compressed_attention: Ratio = 128


class V4Config(WindowConfig, frozen=True, kw_only=True):
    routed_experts: Size = msgspec.field(name="n_routed_experts")
    expert_width: Size = msgspec.field(name="moe_intermediate_size")
    intermediate_size: int = 0  # no layer is dense
    num_experts_per_tok: Size
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: float = 1.5
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6
    index_n_heads: Size
    index_head_dim: Size
    index_topk: TopK
    compress_rope_theta: Theta = 160000.0
    dspark_block_size: Count = 0
    dspark_noise_token_id: Count = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256
    # As published, and then as transformers saves them. `__post_init__` leaves one form of each.
    qk_rope_head_dim: Size | None = None
    partial_rotary_factor: Positive | None = None
    rope_parameters: TwoRopes | None = None
    compress_ratios: tuple[Literal[0, 4, 128], ...] | None = None  # it goes on through the draft layers
    layer_types: tuple[LayerType, ...] | None = None
    compress_rates: CompressRates = CompressRates()
    num_hash_layers: Count | None = None
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle = partial(msgspec.structs.force_setattr, self)
        layers = self.num_hidden_layers
        ratios = self.compress_ratios or ()
        attentions = self.layer_types or tuple(TYPE_OF_RATIO[ratio] for ratio in ratios)
        hashed = 3 if self.num_hash_layers is None else self.num_hash_layers
        mlps = self.mlp_layer_types or ("hash_moe",) * hashed + ("moe",) * layers
        if min(len(attentions), len(mlps)) < layers:
            raise ValueError("compress_ratios, layer_types or mlp_layer_types has fewer entries than num_hidden_layers")
        if self.dspark_block_size and ratios:  # num_nextn_predict_layers does not count its layers
            settle("num_nextn_predict_layers", ratios[layers:].count(0))
        settle("layer_types", attentions[:layers])
        settle("mlp_layer_types", mlps[:layers])
        settle("intermediate_size", self.expert_width)
        settle("qk_rope_head_dim", self.qk_rope_head_dim or int(self.head_dim * (self.partial_rotary_factor or 1 / 8)))
        rope = self.rope
        if isinstance(rope, TwoRopes) and rope.main and rope.compress:
            settle("rope_theta", rope.main.rope_theta or self.rope_theta)
            settle("compress_rope_theta", rope.compress.rope_theta or self.compress_rope_theta)
            rope = rope.compress
        plain = RopeScaling(**{name: getattr(rope, name) for name in RopeScaling.__struct_fields__})
        settle(
            "rope_scaling",
            msgspec.structs.replace(plain, rope_theta=None, attention_factor=rope.attention_factor or 1.0),
        )
        for other_form in ("partial_rotary_factor", "rope_parameters", "compress_ratios", "num_hash_layers"):
            settle(other_form, None)
        if self.rope_width > min(self.head_dim, self.index_head_dim) or self.head_dim % 2:
            raise ValueError("head_dim must be even, and qk_rope_head_dim no more than it or index_head_dim")
        if self.num_experts_per_tok > self.routed_experts:
            raise ValueError("num_experts_per_tok is more than n_routed_experts")

    @property
    def rope_width(self) -> int:
        assert self.qk_rope_head_dim
        return self.qk_rope_head_dim

    @property
    def page_multiple(self) -> int:
        return max(each.ratio if each else 1 for each in map(self.compression, range(self.num_hidden_layers)))

    @property
    def routes_by_id(self) -> bool:
        return "hash_moe" in (self.mlp_layer_types or ())

    @property
    def most_drafts(self) -> int | None:
        return self.dspark_block_size or None

    def compression(self, index: int) -> Compression | None:
        assert self.layer_types
        rates = self.compress_rates
        sizes = IndexSizes(heads=self.index_n_heads, width=self.index_head_dim, top_k=self.index_topk)
        return {
            "compressed_sparse_attention": Compression(rates.compressed_sparse_attention, sizes),
            "heavily_compressed_attention": Compression(rates.heavily_compressed_attention),
        }.get(self.layer_types[index])


def _build_moe(weights: Weights, name: str, config: V4Config, *, hashed: bool) -> MixtureOfExperts:
    hidden, routed, width = config.hidden_size, config.routed_experts, config.expert_width
    rule = RoutingRule(
        config.num_experts_per_tok, scoring=config.scoring_func, normalize=True, scale=config.routed_scaling_factor
    )
    gate = weights.whole(f"{name}.gate.weight", routed, hidden)
    if hashed:
        table = hash_table(weights, f"{name}.gate.tid2eid", (config.vocab_size, rule.top_k), routed)
        router = Router(weights, rule, gate, table=table)
    else:
        bias = weights.whole(f"{name}.gate.e_score_correction_bias", routed, dtype=torch.float32)
        router = Router(weights, rule, gate, bias)
    return MixtureOfExperts(
        weights,
        router,
        width,
        lambda expert: SwigluMatrices.under(f"{name}.experts.{expert}", hidden, width),
        SwigluMatrices.under(f"{name}.shared_experts", hidden, width),
        clamp=config.swiglu_limit,
    )


def _build_block(
    weights: Weights,
    name: str,
    config: V4Config,
    compression: Compression | None = None,
    *,
    hashed: bool = False,
    block: int = 0,
) -> PreNormLayer:
    """Only layers with compressed entries scale their RoPE."""
    scaled = msgspec.structs.replace(config.rope, rope_theta=config.compress_rope_theta)
    cos_sin = shared_cos_sin(weights, config, config.rope_width, scaled if compression else RopeScaling())
    attention = WindowAttention(weights, f"{name}.self_attn", config, cos_sin, compression, block=block)
    moe = _build_moe(weights, f"{name}.mlp", config, hashed=hashed)
    return hyper_connected(PreNormLayer.under(name, weights, config, attention, moe), weights, name, config)


def build_layer(weights: Weights, config: V4Config, index: int) -> PreNormLayer:
    assert config.mlp_layer_types
    hashed = config.mlp_layer_types[index] == "hash_moe"
    return _build_block(weights, f"model.layers.{index}", config, config.compression(index), hashed=hashed)


def build_final_norm(weights: Weights, name: str, config: V4Config) -> Norm:
    mixer = learnt_mixer(weights, f"{name.removesuffix('.norm')}.hc_head.hc_", config, last=True)
    return rms_norm(weights, name, config)._replace(mixer=mixer)


def build_drafts(weights: Weights, config: V4Config) -> DraftLayers:
    if not (block := config.dspark_block_size):
        final_norm = build_final_norm(weights, "mtp.0.norm", config)
        return HyperMtpLayer(weights, "mtp.0", config, _build_block(weights, "mtp.0", config), final_norm)
    taps = config.dspark_target_layer_ids
    if not taps or list(taps) != sorted(set(taps) & set(range(config.num_hidden_layers))):
        raise EngineError(f"config.json: dspark_target_layer_ids must be layers of the model, ascending, not {taps}")
    names = [f"mtp.{index}" for index in range(config.num_nextn_predict_layers)]
    layers = [_build_block(weights, name, config, block=block) for name in names]
    sizes = DsparkSizes(
        block=block, noise_token=config.dspark_noise_token_id, taps=taps, markov_rank=config.dspark_markov_rank
    )
    return Dspark(weights, names, config, layers, build_final_norm(weights, f"{names[-1]}.norm", config), sizes)


DEEPSEEK_V4 = Family(
    V4Config,
    build_layer,
    build_norm=build_final_norm,
    build_draft=build_drafts,
    residual=HyperResidual,
    ignored=lambda config: [r"mtp\..*"],
)
