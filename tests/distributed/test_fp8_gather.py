"""Under DP attention, tokens reach 8-bit experts in 8 bits, and the router's choice is that of the unrounded token."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from latentserve.kernels.norm import Normed
from latentserve.models.batch import Batch
from tests.formats.harness import assert_matches, sample, write_wide
from tests.injection import injected
from tests.models import harness
from tests.models.harness import random_tokens, sampled, start_rig
from tests.models.in_process import InProcess, config_only
from tests.serving.harness import start_engine
from tests.tiny import CONFIGS

from .test_peer import map_files


def moe_of(folder, kind, changes=None, **options):
    config = CONFIGS[kind] | (changes or {})
    return InProcess(config_only(folder, config), dp=2, **options).model.moe_layers[0]


def test_the_logits_that_arrive_are_those_of_the_unrounded_tokens(tmp_path):
    moe = moe_of(tmp_path, "v3", quantize="fp8")
    x = torch.randn(5, moe.router.hidden)
    rows = moe.wire.pack(Normed(x), None)
    batch = Batch(tokens=None, live=None, caches={}, attention={}, collectives=None, scratch=None)
    came, batch = moe.wire.unpack(rows, batch)
    assert batch.router_logits.equal(moe.router.logits(x))
    assert came.quantized_for(moe.act_quant).values.dtype == torch.float8_e4m3fn
    assert rows.shape == (5, 40)  # words: the logits, 80 values and a scale, with gaps


@pytest.mark.parametrize(
    ("kind", "changes", "quantize"),
    [("v3", None, None), ("longcat", None, "fp8"), ("v3", {"hidden_size": 16}, "fp8")],
    ids=["16-bit experts", "identity experts", "more logits than bytes saved"],
)
def test_other_tokens_travel_as_they_are(tmp_path, kind, changes, quantize):
    moe = moe_of(tmp_path, kind, changes, quantize=quantize)
    x = torch.randn(5, moe.router.hidden)
    assert moe.wire.pack(Normed(x), None) is x


@pytest.mark.full
def test_packed_and_padded_steps_move_rows_of_words(tiny, tmp_path):
    with (
        mock.patch.object(harness, "assert_matches_reference"),  # which is not quantised
        start_rig(tiny("v3"), tmp_path, 1, 2, 2, quantize="fp8") as rig,
    ):
        rig.run((random_tokens(9, 0), sampled(2)), (random_tokens(4, 1), sampled(2)))
        packed, padded = rig.steps()[0]
    config = CONFIGS["v3"]
    layers = config["num_hidden_layers"] - config["first_k_dense_replace"]

    def rows_of_words(step):
        return [shape[0] for _, _, tensors in step.collectives for shape, dtype in tensors if dtype == "torch.int32"]

    assert rows_of_words(packed) == [9, 4] * layers
    assert rows_of_words(padded) == [2, 1] * layers


def run_shared_experts_apart():
    """As deterministic mode does."""
    from latentserve.models.layers.moe import experts

    experts._fused_shared_experts = lambda *_: []


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "tp", "apart"), [("fp8-block", 1, True), ("fp8-block", 2, False), ("int8-channel", 1, False)]
)
def test_logprobs_match_a_reference_that_rounds(tmp_path, kind, tp, apart):
    written = write_wide(tmp_path, kind)
    with injected(run_shared_experts_apart) if apart else nullcontext():
        engine = start_engine(written.folder, tp=tp, dp=2, **written.options)
    with engine:
        assert_matches(sample(engine), written, tp, 2, 2 * tp)


@pytest.mark.full
def test_the_peer_kernels_give_gloo_s_bits(tiny, tmp_path):
    """Sums of two terms have no order. The norm's kernel has one, so only the gather is the peers'."""
    requests = [(random_tokens(size, size), sampled(2, seed=size)) for size in (5, 2)]
    logprobs = []
    for peers in (nullcontext(), injected(gather_over_files, folder=tmp_path, width=CONFIGS["v3"]["hidden_size"])):
        with peers, mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            engine = start_engine(tiny("v3"), dp=2, quantize="fp8", max_step_tokens=8, max_running=2)
        with engine:
            before = [path.read_bytes() for path in sorted(tmp_path.iterdir())]
            logprobs.append([engine.generate(*request).logprobs for request in requests])
    assert logprobs[0] == logprobs[1]
    assert before != [path.read_bytes() for path in sorted(tmp_path.iterdir())]


def gather_over_files(folder, width):
    from latentserve.parallel import peer_trial

    map_files(folder, width)
    peer_trial.operations_of = lambda *_: [peer_trial.Operation.GATHER]
