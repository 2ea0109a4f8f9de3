"""All-to-all dispatch, whole dense MLPs and redundant experts give transformers' logprobs."""

from unittest import mock

import msgspec
import pytest

from latentserve import Engine, EngineError
from latentserve.launch import supervisor
from tests.formats.harness import assert_matches, sample, write_wide
from tests.models.harness import case, random_tokens, sampled, start_rig
from tests.models.test_layouts import STEP_TOKENS, check_under_pressure
from tests.serving.harness import start_engine

FLAGS = {
    "a": {"moe_dispatch": "all-to-all"},
    "d": {"dense_tp": 1},
    "r": {"redundant_experts": 3},
    "m": {"draft_tokens": 2},
}


def options_for(letters):
    return {name: value for letter in letters for name, value in FLAGS[letter].items()}


def with_graph_shapes(*sizes):
    """Steps up to these sizes take the shapes of CUDA graphs, and so fixed dispatch."""
    resolve_settings = supervisor.resolve_settings
    return mock.patch.object(
        supervisor,
        "resolve_settings",
        lambda *args: msgspec.structs.replace(resolve_settings(*args), graph_tokens=list(sizes)),
    )


@pytest.mark.parametrize(
    "setup",
    [
        case("v3", 2, 1, 2, "adr"),
        *(
            case(kind, *rest, full=True)
            for kind in ("v3", "longcat")
            for rest in ((1, 2, 2, "a"), (2, 2, 4, "adr"), (1, 2, 2, "dr"))
        ),
        case("longcat", 2, 2, 2, "a", full=True),  # two ranks split each expert, and both need its tokens
        case("v3", 2, 1, 1, "d", full=True),
        case("v3", 2, 4, 8, "adr", full=True),
        case("granite", 1, 2, 2, "ar", full=True),
    ],
)
def test_logprobs_match_transformers(tiny, tmp_path, setup):
    kind, *layout, letters = setup
    sizes = {"max_step_tokens": STEP_TOKENS, "kv_tokens": 320}
    with with_graph_shapes(4), start_rig(tiny(kind), tmp_path, *layout, **sizes, **options_for(letters)) as rig:
        check_under_pressure(rig)
        rig.run((random_tokens(20, seed=9), sampled(3)))  # all other replicas idle
        prefill, *_, decode = ([name for name, *_ in step.collectives] for step in rig.steps()[0])
    assert ("all_to_all_single" in prefill) == ("a" in letters) and "all_to_all_single" not in decode


@pytest.mark.full
def test_drafts_with_exact_dispatch(tiny, tmp_path):
    with start_rig(tiny("v3"), tmp_path, 2, 1, 2, **options_for("adrm")) as rig:
        rig.run(*((random_tokens(size, size), sampled(20, temperature=6.0)) for size in (1, 9, 70)))
        assert rig.stats().mean_accepted_length > 1.3


@pytest.mark.full
@pytest.mark.parametrize("kind", ["fp8-block", "awq-64", "fp8-tensor-static"])
def test_quantised_experts_travel_and_move(kind, tmp_path):
    written = write_wide(tmp_path, kind)
    with start_engine(written.folder, dp=2, **written.options, **options_for("ar")) as engine:
        first = sample(engine)
        assert engine.rebalance_experts()
        engine.flush_cache()
        for samples in (first, sample(engine)):
            assert_matches(samples, written, 1, 2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe_dispatch": "all-to-all"}, "^--moe-dispatch all-to-all needs .* ep 2 or more$"),
        ({"tp": 2, "redundant_experts": 1000}, "^--redundant-experts 1000 is more"),
    ],
)
def test_impossible_flags_are_refused(tiny, options, message):
    with pytest.raises(EngineError, match=message):
        Engine(tiny("v3"), device="cpu", **options)
