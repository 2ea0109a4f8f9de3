"""Every format in real processes: a wide random model against the reference, and the demo model's answers."""

import pytest

from latentserve import Engine
from tests.models.harness import case

from .harness import assert_matches, assert_spells_numbers, sample, write_demo, write_wide
from .writers import SPELLINGS

VARIANTS = {
    "v3": {},
    "two shared": {"n_shared_experts": 2},
    "no q_a": {"q_lora_rank": None},
    "plain q_a and shared": {"skip": ["q_a_proj", "shared_experts"]},
    "plain kv_a and down": {"skip": ["kv_a_proj", "down_proj"]},
    "gqa": {"family": "llama"},
    "gqa, plain k": {"family": "llama", "skip": ["k_proj"]},
}
QUICK = [
    ("fp8-block", "v3", 2, 1, 1),
    ("int8-channel-no-config", "two shared", 1, 2, 2),
]
FULL = [
    *((kind, "v3", *layout) for kind in SPELLINGS for layout in [(1, 1, 1), (2, 1, 1), (1, 2, 2)]),
    ("fp8-tensor-static", "plain q_a and shared", 1, 1, 1),
    ("awq-128", "gqa", 2, 1, 1),
    ("fp8-block", "plain q_a and shared", 2, 1, 2),
    ("fp8-block", "two shared", 2, 2, 1),  # more ranks than an expert has blocks
    ("fp8-block", "gqa", 2, 1, 1),
    ("fp8-block-ue8m0", "no q_a", 3, 1, 1),
    ("fp8-at-load", "gqa", 3, 1, 1),
    ("fp8-tensor-static", "gqa", 2, 1, 1),
    ("int8-channel", "gqa, plain k", 2, 1, 1),
    ("awq-64", "plain kv_a and down", 2, 1, 1),
]


@pytest.mark.parametrize("setup", [case(*setup, full=setup not in QUICK) for setup in dict.fromkeys(QUICK + FULL)])
def test_logprobs_match_the_reference(tmp_path, setup):
    kind, variant, tp, dp, ep = setup
    written = write_wide(tmp_path, kind, **VARIANTS[variant])
    with Engine(
        written.folder, device="cpu", quiet=True, tp=tp, dp=dp, ep=ep, kv_tokens=2048, **written.options
    ) as engine:
        samples = sample(engine)
    assert_matches(samples, written, tp, dp, ep)


@pytest.mark.parametrize("setup", [case("fp8-at-load", "fp8"), *(case(kind, "auto", full=True) for kind in SPELLINGS)])
def test_the_demo_model_is_right(tmp_path, setup):
    kind, kv_dtype = setup
    written = write_demo(tmp_path, kind)
    with Engine(
        written.folder, device="cpu", quiet=True, kv_dtype=kv_dtype, kv_tokens=4096, **written.options
    ) as engine:
        assert_spells_numbers(engine, 300)
