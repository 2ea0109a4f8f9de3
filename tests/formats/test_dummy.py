"""--load-format dummy, and one rank without its peers: what a benchmark on them stands on."""

import json
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from latentserve import SamplingParams
from latentserve.kernels.matrices import QuantizedMatrix
from tests.models import harness
from tests.models.harness import case, random_tokens, sampled, start_rig
from tests.models.in_process import InProcess, config_only
from tests.serving.harness import start_engine
from tests.tiny import CONFIGS, VOCAB

from .harness import WIDE
from .writers import SPELLINGS

MANY_EXPERTS = CONFIGS["v3"] | {"hidden_size": 256, "n_routed_experts": 32, "n_group": 4, "topk_group": 2}


def assert_about_uniform(load):
    """`load` is [layers, experts]."""
    assert load.min() > load.mean() / 3 and load.max() < 2 * load.mean(), load


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_family_runs_from_its_config_alone(tmp_path, kind):
    engine = InProcess(config_only(tmp_path, CONFIGS[kind]))
    engine.generate([random_tokens(400, 0)], 2)  # fails on logits that are not finite
    if engine.model.moe_layers:
        assert_about_uniform(engine.worker.eplb.load()[0])


@pytest.mark.parametrize("kind", [kind for kind, spelling in SPELLINGS.items() if spelling.config or spelling.at_load])
def test_weights_are_in_the_config_s_format_and_keep_their_input_s_size(tmp_path, kind):
    spelling = SPELLINGS[kind]
    config = CONFIGS["v3"] | WIDE["v3"] | {"intermediate_size": 768, "quantization_config": spelling.config}
    engine = InProcess(config_only(tmp_path, config), quantize="fp8" if spelling.at_load else None)
    engine.generate([random_tokens(100, 0)], 2)
    stack = engine.model.moe_layers[0].experts._down
    assert isinstance(stack, QuantizedMatrix) and stack.values.dtype == (
        torch.int32 if "awq" in kind else spelling.dtype
    )
    first, second = stack.dequantize(0), stack.dequantize(1)
    assert first.square().sum(1).mean() == pytest.approx(1, rel=0.1) and not first.equal(second)
    assert_about_uniform(engine.worker.eplb.load()[0])


def test_every_layout_and_every_start_has_the_same_model(tmp_path):
    prompts = [random_tokens(20, seed) for seed in range(2)]
    expected = InProcess(config_only(tmp_path, CONFIGS["v3"])).generate(prompts, 5)
    with start_engine(tmp_path, load_format="dummy", tp=2, ep=2, draft_tokens=1) as engine:
        outputs = engine.generate_batch(
            prompts, SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0)
        )
    for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
        assert output.token_ids == tokens and output.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"dp": 4},
        {"dp": 4, "quantize": "fp8"},
        {"tp": 2, "dp": 2},
        {"dp": 4, "moe_dispatch": "all-to-all"},
        {"tp": 4, "ep": 4},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.parametrize("graphs", [{}, {"graph_tokens": [256]}], ids=["eager", "graph shapes"])
def test_one_rank_s_experts_get_their_share_of_all_replicas_tokens(tmp_path, options, graphs):
    engine = InProcess(config_only(tmp_path, MANY_EXPERTS), graphs, **options)
    layout = engine.settings.layout
    held = layout.vocabulary(VOCAB)
    [(tokens, _)] = engine.generate([[token % len(held) for token in random_tokens(256, 0)]], 4)
    assert all(token in held for token in tokens), "such a token would embed to zeros"
    load = engine.worker.eplb.load()[0][:, :8]
    assert load.mean() == pytest.approx(layout.dp * 259 * MANY_EXPERTS["num_experts_per_tok"] / 32, rel=0.15)
    assert_about_uniform(load)


@pytest.mark.parametrize("tp", [2, 4])
def test_one_rank_s_decode_steps_read_as_many_experts_as_uniform_routing(tmp_path, tp):
    rows, experts, picks = 48, 256, 2
    config = MANY_EXPERTS | {"n_routed_experts": experts, "num_experts_per_tok": picks, "vocab_size": 8192}
    engine = InProcess(config_only(tmp_path, config), tp=tp, max_running=rows)
    run, busy = engine.worker.run, []

    def counted(plan):
        engine.worker.eplb.reset_load()
        result = run(plan)
        if plan.work.num_decodes == rows:
            busy.append((engine.worker.eplb.load()[0][:, :experts] > 0).sum(1))
        return result

    with mock.patch.object(engine.worker, "run", counted):
        answers = engine.generate([random_tokens(4, seed) for seed in range(rows)], 6)
    assert all(token < 8192 // tp for tokens, _ in answers for token in tokens), "such a token would embed to zeros"
    assert np.mean(busy) == pytest.approx(experts * (1 - (1 - picks / experts) ** rows), rel=0.1)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_absent_replicas_tokens_choose_other_experts(tmp_path, quantize):
    engine = InProcess(config_only(tmp_path, MANY_EXPERTS), dp=8, ep=1, quantize=quantize)
    engine.generate([[5]], 1)
    assert ((engine.worker.eplb.load()[0] > 0).sum(1) > 3 * MANY_EXPERTS["num_experts_per_tok"]).all()


@pytest.mark.parametrize(
    "setup",
    [case("v3", 2, 1, None, full=True), case("longcat", 2, 2, None, full=True), case("v3", 1, 2, "fp8", full=True)],
)
def test_one_rank_counts_the_collectives_that_real_ranks_run(tiny, tmp_path, setup):
    kind, tp, dp, quantize = setup
    with start_rig(tiny(kind), tmp_path, tp, dp, quantize=quantize) as rig:
        # The reference is not quantised.
        with mock.patch.object(harness, "assert_matches_reference") if quantize else nullcontext():
            rig.run(*[([request + 1], sampled(3)) for request in range(dp)])
        [*_, step] = rig.steps()[0]
    sizes = [4 * max(torch.Size(shape).numel() for shape, _ in tensors) for _, _, tensors in step.collectives]
    alone = InProcess(config_only(tmp_path, CONFIGS[kind]), tp=tp, dp=dp, ep=1, quantize=quantize)
    first = json.loads(alone.settings.collectives_file.read_text())[0]
    assert first == {"step": "decode, 1 row a replica", "collectives": len(sizes), "bytes": sum(sizes)}
