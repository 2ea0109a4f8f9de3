"""GLM-4.7-Flash: DeepSeek-V3's arithmetic, tensors and MTP layer."""

from ..config import Positive
from ..family import Family
from .deepseek import V3Config, build_layer, build_mtp, mtp_tensors


class Glm4MoeLiteConfig(V3Config, frozen=True, kw_only=True):
    first_k_dense_replace: int = 1
    rms_norm_eps: Positive = 1e-5
    routed_scaling_factor: float = 1.8

    @property
    def latent_norm_eps(self) -> float:
        """As in vLLM. transformers fixes 1e-6, and the authors publish no code."""
        return self.rms_norm_eps


GLM4_MOE_LITE = Family(Glm4MoeLiteConfig, build_layer, build_draft=build_mtp, ignored=mtp_tensors)
