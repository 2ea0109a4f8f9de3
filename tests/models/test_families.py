"""What family files may know, the settings that they refuse, and settings that no published config has."""

import json
import re
import sys
from pathlib import Path

import pytest

from latentserve import EngineError
from latentserve.models.families.registry import FAMILIES, read_config
from tests.tiny import CONFIGS, reference_model, write_tiny

from .harness import random_tokens, sampled, start_rig

FILES = sorted({Path(sys.modules[family.build_layer.__module__].__file__) for *_, family in FAMILIES})
# Words, also as parts of a name. A low-rank matrix has another kind of rank.
FORBIDDEN = re.compile(
    r"(?<![a-z])(layouts?|(?<!lora_)(?<!markov_)ranks?|world|[tde]p|collectives?|distributed|shard(s|ed)?|cuda"
    r"|quanti[sz][a-z]*|fp8|float8|int8|awq|rounding|format_of)(?![a-z])|latentserve\.parallel",
    re.IGNORECASE,
)
ATTN, FFN = CONFIGS["dbrx"]["attn_config"], CONFIGS["dbrx"]["ffn_config"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_family_file_knows_nothing_of_ranks_or_formats(path):
    assert not [line for line in path.read_text().splitlines() if FORBIDDEN.search(line)]


@pytest.mark.parametrize(
    ("kind", "changes", "field"),
    [
        ("longcat", {"num_layers": 0}, "num_layers"),
        ("longcat", {"q_lora_rank": None}, "q_lora_rank"),
        ("longcat", {"moe_topk": 12}, "moe_topk"),
        ("longcat", {"zero_expert_type": "zero"}, "zero_expert_type"),
        ("deepseek-moe", {"num_experts_per_tok": 16}, "num_experts_per_tok"),
        ("deepseek-moe", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("chatglm3", {"multi_query_group_num": 4}, "multi_query_group_num"),
        ("chatglm3", {"rmsnorm": False}, "rmsnorm"),
        ("chatglm3", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection"),
        ("command-r", {"logit_scale": 0}, "logit_scale"),
        ("command-r", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("dbrx", {"attn_config": ATTN | {"kv_n_heads": 4}}, "kv_n_heads"),
        ("dbrx", {"ffn_config": FFN | {"moe_top_k": 8}}, "moe_top_k"),
        ("dbrx", {"ffn_config": FFN | {"moe_normalize_expert_weights": 2}}, "moe_normalize_expert_weights"),
        ("dbrx", {"ffn_config": FFN | {"ffn_act_fn": {"name": "gelu"}}}, "ffn_act_fn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_run_is_named_as_the_config_spells_it(tmp_path, kind, changes, field):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    with pytest.raises(EngineError, match=rf"config\.json: .*{field}"):
        read_config(tmp_path)


def check(folder, probe_folder):
    with start_rig(folder, probe_folder) as rig:
        rig.run((random_tokens(100, seed=0), sampled(5, prompt_logprobs=0)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("longcat", {"mla_scale_q_lora": False, "zero_expert_num": 0}),
        ("longcat", {"mla_scale_kv_lora": False}),
        ("deepseek-moe", {"norm_topk_prob": True}),
        ("dbrx", {"ffn_config": FFN | {"moe_normalize_expert_weights": None}}),
    ],
)
def test_other_settings_match_transformers(tmp_path, kind, changes):
    check(write_tiny(kind, tmp_path / "model", **changes), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["command-r-plus", "dbrx"])
def test_a_checkpoint_saved_by_transformers_matches(tiny, tmp_path, kind):
    reference_model(str(tiny(kind))).save_pretrained(tmp_path / "saved")
    check(tmp_path / "saved", tmp_path)
