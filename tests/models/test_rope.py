"""RoPE settings that no tiny checkpoint has, against transformers."""

import msgspec
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from latentserve.models.layers.gqa import GroupedConfig
from latentserve.models.layers.rope import cos_sin_table
from tests.tiny import CONFIGS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 640}


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"rope_type": "default", "rope_theta": 500.0},
        YARN,
        YARN | {"truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "yarn", "factor": 4.0},
        CONFIGS["llama3"]["rope_scaling"] | {"low_freq_factor": 1.0, "high_freq_factor": 1.0},
    ],
    ids=str,
)
def test_angles_match_transformers(scaling):
    raw = CONFIGS["llama3"] | {"rope_scaling": scaling}
    table = cos_sin_table(msgspec.convert(raw, GroupedConfig), 32, 100, torch.device("cpu"))
    rotary = LlamaRotaryEmbedding(LlamaConfig(**raw | {"rope_scaling": dict(scaling)}))
    cos, sin = rotary(table, torch.arange(100)[None])
    torch.testing.assert_close(table, torch.cat([cos[0, :, :16], sin[0, :, :16]], dim=1), rtol=0, atol=2e-5)
