"""The part of config.json that all families share, under its published names."""

from typing import Annotated, Literal

import msgspec

from latentserve.parallel.layout import Layout, layouts_of

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Theta = Annotated[float, msgspec.Meta(gt=1)]


class RopeScaling(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: Literal["default", "linear", "yarn", "llama3"] | None = None
    type: Literal["default", "linear", "yarn", "llama3"] | None = None  # the older spelling
    rope_theta: Theta | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    llama_4_scaling_beta: float | None = None

    def __post_init__(self) -> None:
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor is more than high_freq_factor")

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Theta = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None  # the newer spelling, with theta inside
    torch_dtype: str | None = None
    dtype: str | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    num_nextn_predict_layers: int = 0
    # Families spell these two in their own ways.
    routed_experts: int = 0
    expert_width: Size | None = None  # if it is not intermediate_size

    @property
    def rope(self) -> RopeScaling:
        return self.rope_scaling or self.rope_parameters or RopeScaling()

    @property
    def narrowest_mlp(self) -> int:
        return min(self.intermediate_size, self.expert_width or self.intermediate_size)

    @property
    def fewest_heads(self) -> int:
        return self.num_attention_heads

    @property
    def page_multiple(self) -> int:
        """A page holds whole entries of a compressed cache."""
        return 1

    @property
    def routes_by_id(self) -> bool:
        """Whether a layer needs the tokens' ids, and not only their embeddings."""
        return False

    @property
    def most_drafts(self) -> int | None:
        return None

    @property
    def swiglu_clamp(self) -> float:
        """0 for none."""
        return 0.0

    def problem_with(self, layout: Layout) -> str | None:
        return layout.problem(self.fewest_heads, self.routed_experts, self.narrowest_mlp)

    def layouts(self, world: int) -> list[Layout]:
        """The legal ones. A dense model ignores ep, so it gets those with ep 1."""
        return [
            each for each in layouts_of(world) if not self.problem_with(each) and (self.routed_experts or each.ep == 1)
        ]
