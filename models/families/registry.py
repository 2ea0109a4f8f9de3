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
from .deepseek_v4 import DEEPSEEK_V4
from .deepseek_v32 import DEEPSEEK_V32, GLM_5
from .glm4_moe_lite import GLM4_MOE_LITE
from .glm5_next import GLM5_NEXT
from .granite_moe import GRANITE_MOE
from .kimi_linear import KIMI_LINEAR
from .llama import LLAMA
from .longcat import LONGCAT
from .mistral4 import MISTRAL4
from .wrappers import WRAPPERS, text_config, wrapped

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
    ("DeepseekV3ForCausalLM", "kimi_k2", DEEPSEEK_V3),
    ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", GLM4_MOE_LITE),
    ("Mistral4ForCausalLM", "mistral4", MISTRAL4),
    ("DeepseekV4ForCausalLM", "deepseek_v4", DEEPSEEK_V4),
    ("KimiLinearForCausalLM", "kimi_linear", KIMI_LINEAR),
    ("Glm5NextTextModel", "glm5_next_text", GLM5_NEXT),
)
# Relatives that need what is not here: (architecture, model_type, name, what it needs).
LACKING = (
    ("DeepseekV41ForCausalLM", "deepseek_v41", "DeepSeek-V4.1", "Engram, and no entries that layers share"),
    ("KimiK3ForConditionalGeneration", "kimi_k3", "Kimi-K3", "attention residuals, and no latent experts"),
)


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> tuple[Family, ModelConfig]:
    path = folder / "config.json"
    raw = read_config_json(folder, overrides)
    stated = _names(raw, path)
    if any(architecture in stated or model_type == raw.get("model_type") for architecture, model_type in WRAPPERS):
        if not isinstance(raw.get("text_config"), dict):
            raise EngineError(f"{path}: {stated[0]} needs a text_config")
        raw = text_config(raw)
        family = wrapped(_family(_names(raw, path), f"{path}: text_config"))
    else:
        family = _family(stated, str(path))
    try:
        return family, msgspec.convert(raw, family.config)
    except msgspec.ValidationError as error:
        raise EngineError(f"{path}: {error}") from None


def _names(raw: dict[str, Any], path: Path) -> list[Any]:
    stated = raw.get("architectures") or [raw.get("model_type")]
    if not isinstance(stated, list):
        raise EngineError(f"{path}: architectures must be a list of names")
    return stated


def _family(stated: list[Any], where: str) -> Family:
    for architecture, model_type, family in FAMILIES:
        if architecture in stated or model_type in stated:
            return family
    for architecture, model_type, name, needs in LACKING:
        if architecture in stated or model_type in stated:
            raise EngineError(f"{where}: {name} ({architecture}) is not supported: latentserve has no {needs}")
    known = ", ".join(dict.fromkeys(architecture for architecture, *_ in FAMILIES))
    raise EngineError(f"{where}: the architecture {stated} is not supported; these are: {known}, and some wrappers")
