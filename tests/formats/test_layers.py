"""Single layers in every format, with all ranks' slices put together in one process."""

import gc
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from latentserve.kernels.act_quant import quantize_activations
from latentserve.kernels.norm import Norm, Normed, Terms, add_norm
from latentserve.kernels.routing import RoutingRule
from latentserve.models.batch import Batch
from latentserve.models.layers.linear import Linear, Projection
from latentserve.models.layers.mlp import DenseMlp, SwigluMatrices
from latentserve.models.layers.moe import MixtureOfExperts, Router
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.formats import Shard, Stored, build_stack, shards
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights, span
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout
from tests.models.harness import case

from .harness import EXACT, write_wide
from .reference import reference_model, round_input, without_rounding
from .writers import SPELLINGS, write_quantised

CPU, TOKENS, HIDDEN = torch.device("cpu"), 96, 384
ATTENTION, DENSE, MOE = "model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.1.mlp"
MOST = 0.8  # of the tokens; in the rest a value may have been rounded the other way


def loaded(written, build, layout, device=CPU, **changes):
    """What `build(weights)` gives on each rank, with its weights in place."""
    checkpoint = Checkpoint(written.folder)
    quantization = replace(
        read_quantization(written.folder, checkpoint.headers, written.spelling.at_load, device), **changes
    )
    for rank in range(layout.world):
        weights = Weights(replace(layout, rank=rank), device, torch.float32, quantization)
        layer = build(weights)
        checkpoint.load(weights, 1, lambda done: None)
        yield layer


def normed(width=HIDDEN, act_quant=None, device=CPU):
    """Columns differ in size, so that groups have different scales and a static one clips."""
    generator = torch.Generator().manual_seed(0)
    x, gains = torch.randn(TOKENS, width, generator=generator), torch.randn(width, generator=generator).mul(0.5).exp()
    values = add_norm(x, None, Norm(gains, 1e-6)).values.to(device)
    return Normed(values, quantize_activations(values, act_quant), act_quant) if act_quant else Normed(values)


def errors(actual, wanted):
    """Of each token, relative."""
    return (actual.cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)


def product(written, module, x, shares=None):
    return round_input(written, module, x, shares) @ written.weights[f"{module}.weight"].T


def check_attention_matrices(written, tp, device=CPU, **changes):
    q_a, kv_a, q_b, out = (f"{ATTENTION}.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj"))
    held = [Layout(tp, rank=rank).heads(3, 3)[0] for rank in range(tp)]

    def build(weights):
        heads = held[weights.layout.rank]
        return (
            Linear(weights, HIDDEN, Projection(q_a, 384), Projection(kv_a, 576)),
            Linear(weights, 384, Projection(q_b, 576, span(heads, 192))),
            Linear(weights, 384, Projection(out, HIDDEN), columns=span(heads, 128)),
        )

    (downs, ups, outs), x = zip(*loaded(written, build, Layout(tp), device, **changes), strict=True), normed().values
    if changes == {"fp8_type": None}:
        written = without_rounding(written)
    both = torch.cat([product(written, q_a, x), product(written, kv_a, x)], dim=1)
    assert errors(downs[0](normed(act_quant=downs[0].act_quant, device=device)), both).max() < EXACT
    assert errors(torch.cat([up(x.to(device)) for up in ups], dim=1), product(written, q_b, x)).max() < EXACT
    total = sum(layer(x.to(device)[:, span(heads, 128)]) for layer, heads in zip(outs, held, strict=True))
    assert errors(total, product(written, out, x, [range(384)[span(heads, 128)] for heads in held])).max() < EXACT


def build_mlps(weights, written):
    width, dense, shared = (
        len(written.weights[f"{name}.up_proj.weight"]) for name in (f"{MOE}.experts.0", DENSE, f"{MOE}.shared_experts")
    )
    router = Router(
        weights,
        RoutingRule(2, scoring="sigmoid", normalize=True, scale=2.5),
        weights.whole(f"{MOE}.gate.weight", 5, HIDDEN),
    )
    return DenseMlp(weights, SwigluMatrices.under(DENSE, HIDDEN, dense)), MixtureOfExperts(
        weights,
        router,
        width,
        lambda expert: SwigluMatrices.under(f"{MOE}.experts.{expert}", HIDDEN, width),
        SwigluMatrices.under(f"{MOE}.shared_experts", HIDDEN, shared),
    )


def check_mlps(written, layout, fused=1, device=CPU, **changes):
    """`fused` is the number of shared experts that must run in the routed GEMMs."""
    written.weights[f"{MOE}.gate.e_score_correction_bias"].zero_()  # every expert gets its share of tokens
    live = torch.tensor([TOKENS], dtype=torch.int32, device=device)
    batch = Batch.for_mlps(live, Collectives(layout), {})
    totals = torch.zeros(2, TOKENS, HIDDEN, device=device)
    for rank, (dense, moe) in enumerate(
        loaded(written, lambda weights: build_mlps(weights, written), layout, device, **changes)
    ):
        for total, mlp in zip(totals, (dense, moe), strict=True):
            partial = mlp(normed(act_quant=mlp.act_quant, device=device), batch)
            total += partial.values.sum(1) if isinstance(partial, Terms) else partial
        assert len(moe.experts.load) == len(replace(layout, rank=rank).experts(5)) + fused
        assert moe.experts.load.min() > (1 - MOST) * TOKENS, "a wrong expert would go unnoticed"

    def errors_against(reference):
        layers = reference_model(reference, layout).model.layers
        return errors(totals, torch.stack([layer.mlp(normed().values) for layer in layers]))

    unrounded = errors_against(without_rounding(written))
    if not written.spelling.activations or changes == {"fp8_type": None}:
        assert unrounded.max() < EXACT
    else:
        rounded = errors_against(written)
        assert rounded.quantile(MOST, dim=1).max() < EXACT < unrounded.min()
        assert rounded.max() < unrounded.median()


@pytest.mark.parametrize("kind", SPELLINGS)
def test_every_format(tmp_path, kind):
    written = write_wide(tmp_path, kind)
    for tp in (1, 3):
        check_attention_matrices(written, tp)
    for layout in (Layout(), Layout(2), Layout(2, ep=2), Layout(4)):  # 4 ranks are more than an expert's blocks
        check_mlps(written, layout)


@pytest.mark.parametrize("kind", ["fp8-block", "int8-channel", "fp8-tensor-static", "awq-64"])
@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({"n_shared_experts": 2}, 2),
        ({"skip": ["shared_experts", "q_a_proj", r"0\.mlp\.up_proj"]}, 0),
        ({"skip": ["down_proj", "kv_a_proj"]}, 1),
    ],
    ids=str,
)
def test_shared_experts_and_plain_modules(tmp_path, kind, changes, fused):
    written = write_wide(tmp_path, kind, **changes)
    check_attention_matrices(written, 1)
    check_mlps(written, Layout(2), fused)


def test_shared_experts_that_meet_inside_a_block_run_apart(tmp_path):
    check_mlps(write_wide(tmp_path, "fp8-block", n_shared_experts=2, moe_intermediate_size=192), Layout(2), fused=0)


@pytest.mark.parametrize("setup", [case("fp8-block"), *(case(kind, full=True) for kind in ("fp8-at-load", "awq-64"))])
def test_the_widths_of_v2_lite(tmp_path, setup):
    written = write_wide(tmp_path, *setup, intermediate_size=10944, moe_intermediate_size=1408, n_shared_experts=2)
    for tp in (2, 16):
        check_mlps(written, Layout(tp), fused=2)


@pytest.mark.parametrize("kind", ["fp8-block-ue8m0", "fp8-tensor-static", "fp8-at-load"])
@pytest.mark.parametrize("fp8_type", [torch.float8_e4m3fnuz, None], ids=["gfx942", "no FP8 arithmetic"])
def test_fp8_on_other_gpus(tmp_path, kind, fp8_type):
    written = write_wide(tmp_path, kind)
    check_attention_matrices(written, 3, fp8_type=fp8_type)
    check_mlps(written, Layout(2), fp8_type=fp8_type)

    stored = Stored(f"{DENSE}.up_proj.weight", (704, HIDDEN))
    wanted = written.weights[stored.name]
    assert (wanted.signbit() & (wanted == 0)).any(), "no negative zero, which is NaN in e4m3fnuz"
    matrix = load_stack(written, [[Shard(stored, range(704), range(HIDDEN))]], fp8_type=fp8_type)
    assert matrix.values.dtype == (fp8_type or torch.float8_e4m3fn)
    assert matrix.dequantize().equal(wanted)


def load_stack(written, stack, **changes):
    def build(weights):
        return build_stack(weights, stack, weights.quantization.format_of(stack[0][0].stored.name))

    return next(loaded(written, build, Layout(), **changes))


def write_modules(folder, kind, **tensors):
    (folder / "plain").mkdir()
    (folder / "plain" / "config.json").write_text("{}")
    save_file({name.replace("_", "."): x for name, x in tensors.items()}, folder / "plain" / "model.safetensors")
    return write_quantised(folder / "plain", folder / kind, kind)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(
    "kind", ["fp8-block", "ct-int8-block-32x64", "int8-channel", "fp8-tensor", "awq-64", "fp8-at-load"]
)
@pytest.mark.parametrize("columns", [range(448), range(192, 448), range(6, 134)], ids=str)
def test_any_slices_of_one_matrix_are_exact(tmp_path, monkeypatch, kind, columns):
    monkeypatch.setattr(shards, "BAND_ELEMENTS", 1)
    written, stored = write_modules(tmp_path, kind, a_weight=random(584, 448)), Stored("a.weight", (584, 448))
    for slices in ([range(64, 384), range(512, 584)], [range(3, 300), range(301, 302), range(130, 584)]):
        matrix = load_stack(written, [[Shard(stored, rows, columns) for rows in slices]])
        assert matrix.dequantize().equal(
            torch.cat([written.weights["a.weight"][span(rows), span(columns)] for rows in slices])
        )


def test_stacked_and_transposed_experts_are_quantised_at_load(tmp_path):
    plain = random(200, 320)
    written = write_modules(
        tmp_path, "fp8-at-load", a_weight=plain, b=plain.T.contiguous(), c=torch.stack([-plain, plain])
    )
    for stored in (Stored("b", (320, 200), transposed=True), Stored("c", (2, 200, 320), within=(1,))):
        matrix = load_stack(written, [[Shard(stored, range(100, 200), range(160, 320))]])
        assert matrix.dequantize().equal(written.weights["a.weight"][100:, 160:])


def test_only_outputs_with_a_bias_get_one(tmp_path):
    written = write_modules(tmp_path, "awq-64", a_weight=random(64, 128), a_bias=random(64), b_weight=random(32, 128))
    [layer] = loaded(
        written, lambda w: Linear(w, 128, Projection("a", 64, slice(8, 40), bias=True), Projection("b", 32)), Layout()
    )
    x = normed(128).values
    wanted = torch.cat(
        [(product(written, "a", x) + written.weights["a.bias"])[:, 8:40], product(written, "b", x)], dim=1
    )
    assert errors(layer(x), wanted).max() < EXACT


def live_bytes():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.device == CPU)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("kind", "each"), [("fp8-block", 1), ("fp8-at-load", 1), ("int8-channel", 1), ("awq-64", 0.5 + 3 / 64)]
)
def test_weights_stay_quantised_in_memory(tmp_path, kind, each):
    written = write_wide(tmp_path, kind)
    before = live_bytes()
    [(dense, _moe)] = loaded(written, lambda weights: build_mlps(weights, written), Layout())
    dense(normed(), None)
    assert live_bytes() - before == pytest.approx(each * 3 * HIDDEN * (704 + 6 * 384), rel=0.02)
