"""A trainer's 16-bit tensors into a quantised model, against the tests' own writers of those formats."""

from unittest import mock

import pytest
import torch

from latentserve import EngineError
from latentserve.kernels.matrices import _move_e2m1_bits
from latentserve.models.loading.checkpoint import NamedTensors
from latentserve.models.loading.encoding import as_the_model_stores
from tests.formats import four_bits, writers
from tests.formats.harness import write_wide
from tests.serving.harness import start_engine

from .scenarios import scores, stacked
from .test_transformers_forms import loaded

SMALL = {"hidden_size": 128, "q_lora_rank": 128, "kv_lora_rank": 128, "moe_intermediate_size": 256}


def write(folder, kind, seed):
    """With scales that fill the format's range, as ours do."""
    with mock.patch.object(writers, "_headroom", lambda _, shape, __: torch.ones(shape)):
        return write_wide(folder, kind, seed=seed, **SMALL).folder


def updated(weights, tensors):
    source = as_the_model_stores(NamedTensors(tensors), weights)
    source.check(weights, partial=True)
    source.load(weights, 1, lambda _: None)
    return weights


@pytest.mark.parametrize(
    "kind", ["fp8-block", "fp8-block-ue8m0", "fp8-tensor-static", "int8-channel", "ct-int8-block-32x64", "awq-64"]
)
def test_a_rank_holds_what_it_would_load_from_a_quantised_checkpoint(kind, tmp_path):
    old, new = (write(tmp_path / str(seed), kind, seed) for seed in (0, 1))
    ours = updated(loaded(old, 1, tp=2), stacked(new.parent / "plain"))
    for got, wanted in zip(ours.copies, loaded(new, 1, tp=2).copies, strict=True):
        assert torch.equal(got.target.float(), wanted.target.float()), got.name


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "deepseek-fp4", "nvfp4", "modelopt"])
def test_four_bit_experts_are_the_nearest_values_under_their_scales(kind, tmp_path):
    def encode(weight):
        weight = weight * untied
        peaks = four_bits._peaks(weight, 32)
        if kind == "int4":
            scales = (peaks / 7.5).bfloat16()
            packed, values = four_bits._nearest(weight, scales.float(), torch.arange(16.0) - 8)
            return {"weight_packed": packed.view(torch.int32), "weight_scale": scales}, values
        if kind in ("nvfp4", "modelopt"):
            return four_bits.FOUR_BITS[kind].encode(weight)
        scales = writers.next_power_of_two(peaks / 6)
        packed, values = four_bits._nearest(weight, scales, four_bits.E2M1)
        tensors = {"weight_packed": packed, "weight_scale": (scales.log2() + 127).to(torch.uint8)}
        return (tensors, values) if kind == "mxfp4" else four_bits.as_deepseek(tensors, values)

    untied = 1.000123
    old = four_bits.write_four_bits(tmp_path / "old", kind, **SMALL).folder
    new = four_bits.write_four_bits(tmp_path / "new", kind, encode=encode, seed=1, **SMALL).folder
    plain = {name: each.float() * untied for name, each in stacked(new.parent / "plain").items() if ".experts." in name}
    ours, theirs = (loaded(folder, 1, tp=2) for folder in (old, new))
    for got, wanted in zip(updated(ours, plain).copies, theirs.copies, strict=True):
        if ".experts." in got.name:
            got, wanted = got.target.contiguous(), wanted.target.contiguous()
            if got.dtype == torch.int32:  # a tie may be left; FP4 also has two zeros
                if kind != "int4":
                    got, wanted = (_move_e2m1_bits(x, back=True) for x in (got, wanted))
                got, wanted = (torch.stack([x >> shift & 15 for shift in range(0, 32, 4)]) for x in (got, wanted))
                is_zero = (got & 7 == 0) & (wanted & 7 == 0) & (kind != "int4")
                assert ((got == wanted) | is_zero).float().mean() > 0.995
            else:
                assert torch.equal(got, wanted)


def test_wrong_plain_tensors_are_refused(tmp_path):
    weights = loaded(write(tmp_path, "fp8-block", 0))
    tensors = stacked(tmp_path / "plain")
    name, stack = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.experts.down_proj"
    for wrong, message in (
        ({name: tensors[name].T}, "has shape"),
        ({name: tensors[name], f"{name}_scale_inv": torch.ones(6, 1)}, "must come without"),
        ({stack: tensors[stack][:2]}, "has 2 experts"),
    ):
        with pytest.raises(EngineError, match=message):
            updated(weights, wrong)


@pytest.mark.full
def test_an_fp8_engine_takes_a_plain_folder_and_plain_tensors(tmp_path):
    first, other = (write(tmp_path / str(seed), "fp8-block", seed) for seed in (0, 1))
    with start_engine(first, dp=2) as engine:
        fresh = scores(engine)
        engine.update_weights(other.parent / "plain")
        assert scores(engine) != fresh
        engine.sleep(weights="drop")
        engine.wake()
        engine.update_weights(stacked(first.parent / "plain"))
        assert scores(engine) == fresh
