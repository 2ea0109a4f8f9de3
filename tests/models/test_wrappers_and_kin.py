"""GLM-4.7-Flash, Mistral Small 4 and Kimi-K2.5 beyond `test_layouts.py`, and the relatives that are refused."""

import json
import math

import pytest
import torch

from latentserve import EngineError
from latentserve.launch.planning.sizes import ModelSizes
from latentserve.launch.tools.verify import cut_model
from latentserve.models.families.registry import read_config
from latentserve.models.loading.names import by_usual_names
from latentserve.models.loading.schemes import TensorHeader
from latentserve.parallel.layout import Layout
from tests.drafts import probes
from tests.drafts.reference import assert_drafts_match
from tests.formats.four_bits import BUT_EXPERTS, FOUR_BITS, rewrite, stack_experts
from tests.formats.harness import write_wide
from tests.formats.test_layers import check_attention_matrices, check_mlps
from tests.injection import injected
from tests.tiny import CONFIGS, published_shapes, reference_logprobs, write_tiny
from tests.tools.harness import run_here

from .harness import case, random_tokens, sampled, start_rig
from .in_process import InProcess, config_only
from .test_published import KIMI, build

GLM_FLASH = {
    "architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "vocab_size": 154880,
    "hidden_size": 2048, "num_hidden_layers": 47, "num_attention_heads": 20, "intermediate_size": 10240,
    "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "first_k_dense_replace": 1, "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1,
    "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-5, "rope_theta": 1000000,
    "max_position_embeddings": 202752, "tie_word_embeddings": False,
}  # fmt: skip
NVFP4_EXCLUDES = ["language_model.model.layers.0*", "*.self_attn*", "language_model.model.layers.*.shared_experts*"]


def kimi_k25(layers, inner=None, outer=None):
    text = KIMI | {"num_hidden_layers": layers, "quantization_config": inner}
    return CONFIGS["kimi-k2.5"] | {"text_config": text, "quantization_config": outer}


def test_glm_flash_asks_for_the_published_tensors(tmp_path):
    _, weights = build(GLM_FLASH, tmp_path, Layout(4, 1, 4))
    assert weights.shapes == published_shapes(GLM_FLASH | {"num_nextn_predict_layers": 0})
    assert round(sum(map(math.prod, weights.shapes.values())) / 1e9) == 30


def test_mistral_small_4_has_its_size_and_no_mscale(tmp_path):
    from transformers import Mistral4Config

    model, weights = build(Mistral4Config().to_dict(), tmp_path, Layout(8, 1, 8))
    assert round(sum(map(math.prod, weights.shapes.values())) / 1e9) == 119
    assert model.layers[0].attention.softmax_scale == pytest.approx(128**-0.5)


@pytest.mark.parametrize(
    "config",
    [
        kimi_k25(3, inner=FOUR_BITS["int4"].config | {"ignore": BUT_EXPERTS}),
        kimi_k25(3, outer=FOUR_BITS["modelopt"].config | {"ignore": NVFP4_EXCLUDES}),
    ],
    ids=["int4", "nvfp4"],
)
def test_kimi_s_routed_experts_alone_take_four_and_a_half_bits(tmp_path, config):
    experts = 2 * 384 * 3 * 7168 * 2048 // 16
    plain, packed = (
        ModelSizes(config_only(tmp_path, each), "bfloat16").of(Layout(16, 1, 16)) for each in (kimi_k25(3), config)
    )
    assert packed.routed_experts == pytest.approx(experts * 4.5 / 8, rel=1e-5)
    shared = 2 * 3 * 7168 * 2048 * 2  # beside plain experts each rank holds them whole, and else its share
    rest = plain.weights - plain.routed_experts - shared + shared // 16
    assert packed.weights - packed.routed_experts == rest


def assert_matches_in_process(folder, prompt):
    [(tokens, logprobs)] = InProcess(folder, load_format="auto").generate([prompt], 3)
    wanted = reference_logprobs(folder, prompt + tokens[:-1])[range(-3, 0), tokens]
    assert logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


def test_glm_flash_matches_transformers(tiny):
    assert_matches_in_process(tiny("glm-4.7-flash"), random_tokens(90, seed=0))


@pytest.mark.parametrize("setup", [case(1, 1, 1, full=True), case(1, 2, 2, full=True)])
def test_glm_flash_drafts_with_its_mtp_layer(tiny, tmp_path, setup):
    folder, logging = tiny("glm-4.7-flash"), injected(probes.log_drafts, folder=tmp_path)
    prompt = random_tokens(70, seed=0)
    with start_rig(folder, tmp_path, *setup, draft_tokens=2, max_step_tokens=48, also=logging) as rig:
        [output] = rig.run((prompt, sampled(6, seed=7, prompt_logprobs=0)))
    assert assert_drafts_match(folder, tmp_path, 1, {7: prompt + output.token_ids}) == {7: {1, 2}}


def test_mistral_s_queries_grow_only_after_the_trained_length(tiny, tmp_path):
    """Later tokens take other experts, which changes the shapes of the products and so the rounding of earlier ones."""
    text = CONFIGS["mistral-small-4"]["text_config"]
    flat = text | {"rope_parameters": text["rope_parameters"] | {"llama_4_scaling_beta": 0.0}}
    folders = tiny("mistral-small-4"), write_tiny("mistral-small-4", tmp_path, text_config=flat)
    prompt = random_tokens(90, seed=0)
    gaps = torch.sub(*(reference_logprobs(folder, prompt) for folder in folders)).abs().amax(1)
    assert gaps[:64].max() < 1e-4 and gaps[64:].min() > 0.01
    for folder in folders:
        assert_matches_in_process(folder, prompt[:63])  # its samples come from positions 62, 63 and 64
        assert_matches_in_process(folder, prompt)


def test_fp8_as_mistral_spells_it(tmp_path):
    """A stack's gate and up have one scale, and one for their input."""
    written = write_wide(tmp_path, "fp8-tensor-static")

    def respell(tensors):
        for up in [
            name.removesuffix(".weight") for name in tensors if ".experts." in name and "up_proj.weight" in name
        ]:
            if (gate := up.replace("up_proj", "gate_proj")) in written.input_scales:
                scale = tensors[f"{up}.weight_scale"] = tensors[f"{gate}.weight_scale"]
                written.weights[f"{up}.weight"] = tensors[f"{up}.weight"].float() * scale
        respelled = {}
        for name, x in stack_experts(tensors, "_").items():
            if name.endswith("_weight_scale"):
                respelled[name.replace("weight_scale", "scale_inv")] = x[:, :1, None]
            else:
                usual = name.replace("input_scale", "activation_scale").replace("weight_scale", "weight_scale_inv")
                respelled[usual] = x.amax(1) if name.endswith("_input_scale") else x
        return respelled

    rewrite(written.folder, respell)
    check_attention_matrices(written, 3)
    check_mlps(written, Layout(2, ep=2))


def test_a_stack_whose_gate_and_up_share_a_block_is_refused():
    def stack(rows):
        values, scales = TensorHeader("F8_E4M3", (3, rows, 256)), TensorHeader("F32", (3, -(-rows // 128), 2))
        return by_usual_names({"a.experts.gate_up_proj": values, "a.experts.gate_up_proj_scale_inv": scales})

    assert stack(512)["a.experts.2.up_proj.weight_scale_inv"].part == (2, slice(2, 4))
    for rows in (400, 384, 200):
        with pytest.raises(EngineError, match="gate and up meet inside a block"):
            stack(rows)


def test_overrides_and_a_cut_reach_the_text_model(tiny, tmp_path):
    folder = tiny("kimi-k2.5")
    for overrides in ({"num_hidden_layers": 2}, {"text_config": {"num_hidden_layers": 2}}):
        assert read_config(folder, overrides)[1] == read_config(cut_model(str(folder), 2, tmp_path / str(overrides)))[1]
    assert len(InProcess(tmp_path / str(overrides), load_format="auto").model.layers) == 2


@pytest.mark.full
@pytest.mark.parametrize("kind", ["kimi-k2.5", "mistral-small-4"])
def test_verify_against_transformers(tiny, capsys, kind):
    run_here("verify", tiny(kind), "--device", "cpu", "--reference", "transformers", "--layers", "2")
    assert "The layout agrees with the reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "deepseek_v41", "text_config": {}}, r"DeepSeek-V4\.1 "),
        ({"architectures": ["KimiK3ForConditionalGeneration"], "text_config": KIMI}, "Kimi-K3 .*attention residuals"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral"}}, r"text_config: .*\['mistral'\]"),
        ({"model_type": "kimi_k25"}, "needs a text_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_relative_that_is_lacking_is_named(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match=words):
        read_config(tmp_path)
