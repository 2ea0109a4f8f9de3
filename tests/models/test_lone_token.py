"""An engine whose steps of one token take `kernels/lone_token.py`, which tiny models are too small for by its rule."""

import os
from pathlib import Path

import pytest

from latentserve import Engine
from tests.injection import injected
from tests.rl.replay import SIZES, assert_routed_as_reference

from .harness import assert_matches_reference, random_tokens, sampled


def suit_any_size(folder):
    from latentserve.kernels import lone_token

    run = lone_token.run_lone_token

    def run_and_note(*arguments):
        (Path(folder) / f"ran{os.environ['RANK']}").touch()
        return run(*arguments)

    lone_token.suits = lambda gate_up, down, shared: shared > 0
    lone_token.run_lone_token = run_and_note


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "tp", "ep"), [("v2-lite", 1, 1), ("v3", 2, 1), ("v3", 2, 2)])
def test_a_lone_request_matches_transformers(tiny, tmp_path, device, kind, tp, ep):
    folder, prompt, params = tiny(kind), random_tokens(20, "lone"), sampled(12, routed_experts=True)
    options = {"dtype": "float32", "share_gpu": device == "cuda", "return_routed_experts": True}
    with injected(suit_any_size, folder=tmp_path):
        engine = Engine(folder, device=device, tp=tp, ep=ep, **options, **SIZES)
    with engine:
        output = engine.generate(prompt, params)
    assert_matches_reference(folder, prompt, params, output)
    assert_routed_as_reference(folder, prompt, output)
    assert len(list(tmp_path.glob("ran*"))) == (tp if ep == 1 else 0)
