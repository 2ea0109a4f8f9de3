"""Routing replay: the experts that each token took."""

from unittest import mock

import numpy as np
import pytest
from tokenizers import Tokenizer

from latentserve import Engine, EngineError, RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.launch import supervisor
from latentserve.runtime.settings import RoutingShape
from latentserve.runtime.tokenizer.validation import check_routed_experts
from tests.injection import injected
from tests.models.harness import case, random_tokens, sampled
from tests.serving.harness import replace, start_engine

from . import probes
from .replay import SIZES, assert_routed_as_reference, check_rollouts, reference_choices, router_calls

LAYOUTS = {
    "one": {},
    "tp": {"tp": 2},
    "dp": {"dp": 2, "redundant_experts": 2},
    "tp-dp": {"tp": 2, "dp": 2, "ep": 2},
    "sequence-parallel": {"tp": 2, "dense_tp": 1},
    "all-to-all": {"tp": 2, "dp": 2, "moe_dispatch": "all-to-all", "redundant_experts": 4},
}


@pytest.mark.parametrize(
    "setup",
    [
        case("v3", "one", 3, "graphs", full=True),
        case("v3", "dp", 2, "graphs", full=True),
        case("v3", "all-to-all", 1, "graphs", full=True),
        case("v2", "tp-dp", 0, "eager", full=True),
        case("v2-lite", "sequence-parallel", 0, "graphs", full=True),
        case("longcat", "dp", 0, "eager", full=True),
        case("granite", "tp", 0, "eager", full=True),
    ],
)
def test_they_are_the_choices_of_transformers(tiny, setup):
    kind, layout, drafts, form = setup
    graphs = {"graph_rows": [2, 6], "graph_tokens": [15, 48]} if form == "graphs" else {}
    resolve = supervisor.resolve_settings
    with (
        mock.patch.object(supervisor, "resolve_settings", lambda *args: replace(resolve(*args), **graphs)),
        injected(probes.capture_nothing),
    ):
        engine = start_engine(tiny(kind), return_routed_experts=True, draft_tokens=drafts, **SIZES, **LAYOUTS[layout])
    with engine:
        check_rollouts(engine, tiny(kind))
        assert not drafts or engine.stats().mean_accepted_length > 1.3
        if "redundant_experts" in LAYOUTS[layout]:
            assert engine.rebalance_experts()
            check_rollouts(engine, tiny(kind), seed=1)


@pytest.mark.full
def test_a_stop_string_among_accepted_drafts_cuts_them_too():
    prompt = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json")).encode("123456").ids
    with start_engine(draft_tokens=3, return_routed_experts=True) as engine:
        for stop in "hundred", "twenty", "three", "thousand":
            output = engine.generate(prompt, SamplingParams(temperature=0, stop=stop, routed_experts=True))
            assert output.stop_reason == stop
            assert_routed_as_reference(CHECKPOINT, prompt, output)
        assert engine.stats().mean_accepted_length > 2


def test_cached_prompts_and_prompts_that_are_only_scored(server, tiny):
    prompt = random_tokens(40, "cached")
    server.generate(prompt, sampled(1))
    for params in sampled(5, routed_experts=True), sampled(0, routed_experts=True):
        output = server.generate(prompt, params)
        assert output.cached_tokens == 32
        assert_routed_as_reference(tiny("v3"), prompt, output)
    alone = server.generate([5], sampled(0, routed_experts=True))
    assert np.asarray(alone.routed_experts).shape[:2] == (0, 2)


def test_they_come_best_first_by_score_and_bias(server, tiny):
    prompt = random_tokens(30, "best first")
    output = server.generate(prompt, sampled(10, routed_experts=True))
    calls = router_calls(tiny("v3"), prompt + output.token_ids[:-1])
    merits = [logits.sigmoid() + router.e_score_correction_bias for router, (logits, *_) in calls]
    chosen = np.take_along_axis(np.stack(merits, axis=1), np.asarray(output.routed_experts), axis=-1)
    assert chosen.shape[-1] > 1 and (np.diff(chosen) < 0).all()


def test_a_stream_keeps_the_choices_that_made_each_token_across_an_update_and_an_abort(server, tiny, other):
    prompt = random_tokens(20, "stream")
    deltas = []
    for delta in server.stream(prompt, sampled(2000, routed_experts=True), request_id="r"):
        deltas.append(delta)
        if len(deltas) == 3:
            server.update_weights(other, version="new")
        elif "new" in dict(delta.weight_versions).values():
            server.abort("r")
    tokens = prompt + [token for delta in deltas for token in delta.token_ids]
    [change] = [len(prompt) - 1 + at for delta in deltas[1:] for at, _ in delta.weight_versions]
    routed = np.sort(np.concatenate([delta.routed_experts for delta in deltas]))
    assert deltas[-1].finish_reason == "abort"
    assert np.array_equal(routed[:change], reference_choices(tiny("v3"), tokens[:change]))
    assert np.array_equal(routed[change:], reference_choices(other, tokens[:-1])[change:])


def test_refusals(tiny):
    with pytest.raises(EngineError, match=r"--return-routed-experts: .* has no experts"):
        Engine(tiny("llama3"), return_routed_experts=True, device="cpu")
    with pytest.raises(RequestError, match="routed_experts: needs an engine with --return-routed-experts"):
        check_routed_experts(None, 1)
    deepseek = RoutingShape(moe_layers=list(range(3, 61)), all_layers=61, top_k=8, dtype="uint8")
    check_routed_experts(deepseek, 64 * 32768)
    with pytest.raises(RequestError, match="routed_experts: those of the prompt x n take"):
        check_routed_experts(deepseek, 128 * 32768)
