"""GLM-5.2 as NVIDIA publishes it: routed experts in NVFP4, and all else in 16 bits, with the MTP layer's experts."""

import shutil

import pytest

from latentserve import Engine
from tests.formats.four_bits import FOUR_BITS, edit_json, rewrite
from tests.models.harness import assert_matches_reference, random_tokens, sampled, start_rig
from tests.models.test_layouts import STEP_TOKENS, check_under_pressure

from .tiny import SPARSE, TOP_K, write_sparse

pytestmark = pytest.mark.full

MTP = f"model.layers.{SPARSE['glm']['num_hidden_layers']}."


def write_nvfp4(folder, seed=0):
    """The checkpoint, and a plain one with the same values."""
    plain = write_sparse("glm", folder / "plain", seed, moe_intermediate_size=48)
    packed, restored = shutil.copytree(plain, folder / "packed"), {}

    def quantise(tensors):
        for name in [name for name in tensors if ".experts." in name and not name.startswith(MTP)]:
            parts, restored[name] = FOUR_BITS["modelopt"].encode(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
        return tensors

    rewrite(packed, quantise)
    rewrite(plain, lambda tensors: tensors | restored)
    edit_json(packed / "config.json", quantization_config=FOUR_BITS["modelopt"].config)
    return packed, plain


def test_with_chunks_cache_hits_and_preemption(tmp_path):
    packed, plain = write_nvfp4(tmp_path)
    with start_rig(packed, tmp_path, tp=2, max_step_tokens=STEP_TOKENS, kv_tokens=320) as rig:
        rig.folder = plain
        check_under_pressure(rig)


def test_with_drafts_a_rebalancing_and_new_weights(tmp_path):
    (old, old_plain), (new, new_plain) = (write_nvfp4(tmp_path / str(seed), seed) for seed in (0, 1))
    prompts, params = [random_tokens(size, size) for size in (4 * TOP_K, 5)], sampled(8, temperature=6.0)

    def check(plain):
        for prompt, output in zip(prompts, engine.generate_batch(prompts, params), strict=True):
            assert_matches_reference(plain, prompt, params, output)

    layout = {"dp": 2, "redundant_experts": 2, "moe_dispatch": "all-to-all"}
    with Engine(old, device="cpu", quiet=True, draft_tokens=2, kv_tokens=512, **layout) as engine:
        check(old_plain)
        assert engine.rebalance_experts()
        check(old_plain)
        engine.update_weights(new)
        check(new_plain)
        assert engine.stats().mean_accepted_length > 1.2
