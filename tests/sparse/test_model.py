"""Sparse models inside one process: against transformers, in the shapes of graphs, and as configs spell them."""

import math

import pytest
import torch

from latentserve import EngineError
from latentserve.kernels import selection
from latentserve.launch.planning.sizes import ModelSizes
from latentserve.launch.preflight import check_weights
from latentserve.launch.tools.bench.shapes import DUMMY_ONLY
from latentserve.models.families.registry import read_config
from latentserve.models.loading.same_model import first_difference
from latentserve.parallel.layout import Layout
from latentserve.runtime.messages import DecodeGraph, PrefillGraph
from latentserve.runtime.worker.graphs import Graphs
from tests.formats.four_bits import edit_json
from tests.models.harness import TOLERANCE, random_tokens
from tests.models.in_process import InProcess, config_only
from tests.models.test_published import build
from tests.tiny import reference_logprobs, reference_model

from .tiny import SPARSE, TOP_K, sparse_shapes, write_sparse

PROMPTS = [random_tokens(4 * TOP_K, seed=0), random_tokens(TOP_K - 2, seed=1)]


def largest_error(folder, **options):
    engine, errors = InProcess(folder, load_format="auto", max_step_tokens=50, **options), []
    check_weights(engine.settings)  # as start-up does
    for prompt, (tokens, logprobs) in zip(PROMPTS, engine.generate(PROMPTS, 5), strict=True):
        expected = reference_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1]
        errors.append((torch.tensor(logprobs) - expected[range(5), tokens]).abs().max())
    return max(errors)


@pytest.mark.parametrize("kind", SPARSE)
def test_logprobs_match_transformers_and_the_other_rope_pairing_in_the_indexer_does_not(sparse, kind):
    assert largest_error(sparse(kind)) < TOLERANCE
    assert largest_error(sparse(kind), hf_overrides={"indexer_rope_interleave": kind != "glm"}) > 50 * TOLERANCE


def test_glm_s_latent_norms_take_rms_norm_eps(tmp_path):
    """As in vLLM. transformers fixes 1e-6, so here it is told otherwise."""
    one_layer = {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["dense"]}
    folder = write_sparse("glm", tmp_path, rms_norm_eps=0.1, **one_layer)
    [layer] = reference_model(str(folder)).model.layers
    layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 0.1
    assert largest_error(folder) < TOLERANCE


def test_layers_that_are_told_to_share_leave_their_indexers_unread(tmp_path):
    """transformers takes the list, and the engine an operator's pattern."""
    folder = write_sparse("glm", tmp_path, indexer_types=["full"] * 4)
    edit_json(folder / "config.json", indexer_types=["full", "shared", "shared", "full"])
    assert largest_error(folder, hf_overrides={"indexer_types": None, "index_topk_pattern": "FSSF"}) < TOLERANCE


def test_scores_are_held_for_a_slice_of_the_step_s_tokens(sparse, monkeypatch):
    held, keep_best = [], selection.keep_best
    monkeypatch.setattr(selection, "SCORE_BYTES", 8 * 16 * 128)
    monkeypatch.setattr(selection, "keep_best", lambda scores, *rest: (held.append(scores), keep_best(scores, *rest)))
    assert largest_error(sparse("glm"), max_model_len=128, page_size=8) < TOLERANCE
    assert max(2 * scores.nbytes for scores in held) == selection.SCORE_BYTES


@pytest.mark.parametrize("kind", SPARSE)
def test_what_transformers_saves_is_the_same_model(sparse, tmp_path, kind):
    reference_model(str(sparse(kind))).save_pretrained(tmp_path)
    assert first_difference(read_config(sparse(kind))[1], read_config(tmp_path)[1]) is None
    assert largest_error(tmp_path) < TOLERANCE


def test_a_graph_selects_for_every_step_from_what_it_captured(tmp_path, monkeypatch):
    """Like a CUDA graph, the closure of the capture keeps its sizes and reads the same memory again."""
    folder = config_only(tmp_path, SPARSE["glm"] | {"num_hidden_layers": 2, "index_topk": 8})
    sizes = {"max_running": 3, "max_step_tokens": 40, "page_size": 8, "draft_tokens": 2}
    prompts = [[token % 100 for token in random_tokens(size, size)] for size in (12, 30, 1, 50, 5)]
    prompts.append([*prompts[1][:27], 3])
    expected = InProcess(folder, **sizes).generate(prompts, 4)
    captured, replayed = {}, set()
    monkeypatch.setattr(Graphs, "capture", lambda self, form, launch: captured.update({form: launch}))
    engine = InProcess(folder, {"graph_rows": [1, 3], "graph_tokens": [16, 40]}, **sizes)
    monkeypatch.setattr(Graphs, "run", lambda self, form, launch: (replayed.add(type(form)), captured[form]()))
    for (tokens, logprobs), wanted in zip(engine.generate(prompts, 4), expected, strict=True):
        assert tokens == wanted[0] and logprobs == pytest.approx(wanted[1], abs=1e-4)
    assert replayed == {DecodeGraph, PrefillGraph}


FP8_BLOCKS = {"quantization_config": DUMMY_ONLY["v32-fp8"]["quantization_config"]}


@pytest.mark.parametrize(
    ("changes", "options", "index_keys"),
    [
        ({}, {"dtype": "bfloat16"}, torch.bfloat16),
        ({}, {"dtype": "bfloat16", "kv_dtype": "fp8"}, torch.uint8),
        ({}, {"dtype": "bfloat16", "quantize": "fp8"}, torch.uint8),
        (FP8_BLOCKS, {"dtype": "bfloat16"}, torch.uint8),
        (FP8_BLOCKS, {"dtype": "float32"}, torch.float32),
    ],
)
def test_when_index_keys_are_rounded(tmp_path, changes, options, index_keys):
    engine = InProcess(config_only(tmp_path, SPARSE["v32"] | {"num_hidden_layers": 1} | changes), **options)
    [(_, logprobs)] = engine.generate([random_tokens(2 * TOP_K, seed=0)], 2)
    _, keys = engine.worker.kv_cache.tensors.values()
    assert keys.dtype == index_keys and all(map(math.isfinite, logprobs))


@pytest.mark.parametrize(
    ("changes", "full"),
    [
        ({}, [0, 1, 2, 3]),
        ({"index_topk_pattern": "FSSF"}, [0, 3]),
        ({"index_topk_freq": 2}, [0, 1, 3]),
        ({"index_topk_freq": 2, "indexer_types": ["full", "shared", "shared", "shared", "shared"]}, [0]),
    ],
)
def test_which_layers_have_an_indexer(tmp_path, changes, full):
    _, config = read_config(config_only(tmp_path, SPARSE["glm"] | {"indexer_types": None} | changes))
    assert [index for index in range(5) if config.has_indexer(index)] == [*full, 4]  # 4 is the MTP layer


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"indexer_types": ["shared"] * 4}, "first layer has no indexer"),
        ({"indexer_types": ["full"]}, "fewer entries"),
        ({"mlp_layer_types": ["dense"]}, "fewer entries"),
        ({"index_head_dim": 8}, "index_head_dim is less"),
        ({"index_topk": 0}, "index_topk"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, changes, reason):
    with pytest.raises(EngineError, match=reason):
        read_config(config_only(tmp_path, SPARSE["glm"] | changes))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "billions", "layers", "indexers"), [("v32-fp8", 671.9, 61, 61), ("glm-5.2-fp8", 743.4, 78, 21)]
)
def test_the_published_sizes(tmp_path, name, billions, layers, indexers):
    config = DUMMY_ONLY[name]
    _, weights = build(config, tmp_path, Layout(1, 64, 64))
    listed = config | {"indexer_types": list(read_config(tmp_path)[1].indexer_types), "num_nextn_predict_layers": 0}
    wanted = {name: shape for name, shape in weights.shapes.items() if not name.endswith("_scale_inv")}
    assert wanted == sparse_shapes(listed)
    assert round(sum(map(math.prod, wanted.values())) / 1e9, 1) == billions
    assert ModelSizes(tmp_path, "bfloat16").of(Layout(1, 64, 64)).kv_per_token == layers * 1152 + indexers * 144
