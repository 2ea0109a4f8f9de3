"""Four-bit weights: the layers of checkpoints that the formats' own libraries write, and a whole engine.

That has Kimi-K2.5's widths and INT4 experts, cut to two layers, in bf16 and on dummy weights: 16 GB.
Its bar is that of `test_full_size.py`. RoPE is DeepSeek-V3's, which the reference has.
"""

import random

import pytest
import torch

from latentserve import Engine, SamplingParams
from latentserve.launch.tools.bench.shapes import CONFIGS
from latentserve.models.decoder import Decoder
from latentserve.models.families.registry import read_config
from latentserve.models.loading.dummy import dummy_tensor
from latentserve.models.loading.quantization import read_quantization
from latentserve.models.loading.weights import Weights
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.layout import Layout
from tests.formats.four_bits import BUT_EXPERTS, FOUR_BITS
from tests.formats.test_libraries import check_layers, written_by
from tests.models.in_process import config_only

from .layer_by_layer import Reference

pytestmark = [pytest.mark.gpu, pytest.mark.full]

PROMPT, ANSWER = 100, 40
KIMI_SLICE = CONFIGS["v3-slice-fp8"] | {
    "vocab_size": 163840,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "quantization_config": FOUR_BITS["int4"].config | {"ignore": BUT_EXPERTS},
}


class Int4Reference(Reference):
    """It draws the engine's stored tensors, and unpacks them itself."""

    def __init__(self, folder, dtype, device, shifts=range(0, 32, 4)):
        super().__init__(folder, dtype, device)
        meta = torch.device("meta")
        self._weights = Weights(Layout(), meta, dtype, read_quantization(folder, None, False, meta))
        self._shifts = torch.tensor(shifts, dtype=torch.int32, device=device)
        Decoder(*read_config(folder), self._weights, Collectives(Layout()))

    def stored(self, name):
        return dummy_tensor(self._weights, name, torch.device(self.device))

    def tensor(self, name):
        return self.stored(name).float()

    def linear(self, x, name, round_input=False):
        if ".experts." not in name:
            return (x.float() @ self.tensor(f"{name}.weight").T).to(self.dtype)
        values = (self.stored(f"{name}.weight_packed")[..., None] >> self._shifts & 15).flatten(1) - 8
        weight = values * self.tensor(f"{name}.weight_scale").repeat_interleave(32, 1)
        return (x.float() @ weight.to(self.dtype).float().T).to(self.dtype)


def check(folder, device):
    rng = random.Random(0)
    params = SamplingParams(max_tokens=ANSWER, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    prompts = [rng.choices(range(read_config(folder)[1].vocab_size), k=PROMPT) for _ in range(16)]
    sizes = {"max_running": 16, "max_step_tokens": 256, "kv_tokens": 4096, "max_model_len": 256}
    with Engine(folder, device=device, dtype="bfloat16", load_format="dummy", quiet=True, **sizes) as engine:
        outputs = engine.generate_batch(prompts, params)
    ids = torch.tensor([prompt + out.token_ids for prompt, out in zip(prompts, outputs, strict=True)])
    served = torch.tensor([out.prompt_logprobs + out.logprobs for out in outputs])
    [exact], [in_bf16], [swapped] = (
        Int4Reference(folder, dtype, device, **fault).logprobs([ids])
        for dtype, fault in ((torch.float32, {}), (torch.bfloat16, {}), (torch.float32, {"shifts": range(28, -4, -4)}))
    )
    for phase, part in (("prefill", slice(PROMPT - 1)), ("decode", slice(PROMPT, None))):
        mine, theirs, wrong = ((x - exact)[:, part].abs().mean().item() for x in (served, in_bf16, swapped))
        print(f"{phase}: engine {mine:.4f}, reference in bf16 {theirs:.4f}, nibbles in the wrong order {wrong:.4f}")
        assert mine <= 2 * theirs < wrong


def test_error_is_at_most_twice_the_reference_s_own(tmp_path):
    check(config_only(tmp_path, KIMI_SLICE), "cuda")


@pytest.mark.parametrize(
    ("library", "scheme"),
    [*(("compressed-tensors", scheme) for scheme in ("W4A16", "MXFP4", "NVFP4")), ("modelopt", "NVFP4")],
)
def test_layers_equal_the_weights_that_the_library_reads_back(tmp_path, library, scheme):
    check_layers(written_by(library, scheme, tmp_path), torch.device("cuda"))
