"""From config.json to a family and its checked config."""

from pathlib import Path
from typing import Any

import msgspec

from latentserve.errors import EngineError

from ..config import ModelConfig
from ..family import Family
from ..loading.files import read_config_json
from .chatglm import CHATGLM
from .command_r import COMMAND_R
from .dbrx import DBRX
from .deepseek import DEEPSEEK_MOE, DEEPSEEK_V2, DEEPSEEK_V3
from .deepseek_v32 import DEEPSEEK_V32, GLM_5
from .granite_moe import GRANITE_MOE
from .llama import LLAMA
from .longcat import LONGCAT

# (architecture, model_type, family). The architecture decides; a config without one goes by its type.
FAMILIES = (
    ("DeepseekV2ForCausalLM", "deepseek_v2", DEEPSEEK_V2),
    ("DeepseekV3ForCausalLM", "deepseek_v3", DEEPSEEK_V3),
    ("DeepseekV32ForCausalLM", "deepseek_v32", DEEPSEEK_V32),
    ("GlmMoeDsaForCausalLM", "glm_moe_dsa", GLM_5),
    ("LongcatFlashForCausalLM", "longcat_flash", LONGCAT),
    ("DeepseekForCausalLM", "deepseek", DEEPSEEK_MOE),
    ("ChatGLMModel", "chatglm", CHATGLM),
    ("ChatGLMForConditionalGeneration", "chatglm", CHATGLM),  # as fine-tuning saves it
    ("CohereForCausalLM", "cohere", COMMAND_R),
    ("DbrxForCausalLM", "dbrx", DBRX),
    ("LlamaForCausalLM", "llama", LLAMA),
    ("GraniteMoeForCausalLM", "granitemoe", GRANITE_MOE),
)


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> tuple[Family, ModelConfig]:
    path = folder / "config.json"
    raw = read_config_json(folder, overrides)
    stated = raw.get("architectures") or [raw.get("model_type")]
    if not isinstance(stated, list):
        raise EngineError(f"{path}: architectures must be a list of names")
    family = next((family for *names, family in FAMILIES if any(name in stated for name in names)), None)
    if family is None:
        known = ", ".join(architecture for architecture, _, _ in FAMILIES)
        raise EngineError(f"{path}: the architecture {stated} is not supported; these are: {known}")
    try:
        return family, msgspec.convert(raw, family.config)
    except msgspec.ValidationError as error:
        raise EngineError(f"{path}: {error}") from None
