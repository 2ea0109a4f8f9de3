"""An FP8 checkpoint in bf16, against a reference that rounds as the authors do."""

import random

import pytest
import torch

from latentserve import Engine, SamplingParams
from latentserve.kernels.cache import EntryShape, plain_entries
from latentserve.kernels.indexer import IndexRule, prepare_index_torch
from latentserve.launch.tools.bench.checkpoints import write_checkpoint
from latentserve.launch.tools.bench.shapes import CONFIGS

from .by_the_authors import error_ratios, hadamard, rounded

NARROW = {
    "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128,
    "intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 16, "num_experts_per_tok": 2,
    "vocab_size": 512, "index_n_heads": 16, "index_topk": 64,
}  # fmt: skip


def check_accuracy(folder, changes, prompt_tokens, new_tokens, device, **options):
    """The bar is twice the error of the reference's own bf16, and a wrong selection must fail it."""
    config = CONFIGS["v32-slice-fp8"] | changes
    write_checkpoint(config, folder)
    prompt = random.Random(0).choices(range(config["vocab_size"]), k=prompt_tokens)
    params = SamplingParams(max_tokens=new_tokens, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with Engine(folder, device=device, dtype="bfloat16", quiet=True, **options) as engine:
        output = engine.generate(prompt, params)
    ids, logprobs = torch.tensor([prompt + output.token_ids]), torch.tensor([output.prompt_logprobs + output.logprobs])
    ratios = error_ratios(folder, ids, logprobs, prompt_tokens, device)
    print(ratios)
    assert max(ratios["engine", "prefill"], ratios["engine", "decode"]) <= 2 < ratios["windowed", "prefill"]


@pytest.mark.full
@pytest.mark.parametrize("options", [{"tp": 2}, {"kv_dtype": "fp8"}], ids=str)
def test_error_is_at_most_twice_the_reference_s_own(tmp_path, options):
    check_accuracy(tmp_path, NARROW, 256, 64, "cpu", max_step_tokens=100, kv_tokens=512, **options)


def test_keys_and_queries_take_the_hadamard_transform_and_then_e4m3():
    torch.manual_seed(0)
    q, key, ones, at = torch.randn(9, 4, 128), torch.randn(9, 128), torch.ones(128), torch.arange(9)
    unturned = torch.cat([torch.ones(9, 32), torch.zeros(9, 32)], dim=1)
    rule = IndexRule(gain=ones, bias=0 * ones, cos_sin=unturned, interleaved=False, power_of_two=True)
    shape = EntryShape(1, 128, 0)
    cache = shape.allocate(9, q.dtype, q.device, fp8=True)
    queries = prepare_index_torch(q, key, torch.full((9, 4), (4 * 128) ** 0.5), rule, at, at, cache)
    key = torch.nn.functional.layer_norm(key, (128,), eps=1e-6)
    torch.testing.assert_close(plain_entries(cache, shape, q.dtype)[:, 0], rounded(key @ hadamard("cpu")))
    held = queries.values.view(torch.float8_e4m3fn).float() * queries.weights[..., None]
    torch.testing.assert_close(held, rounded(q @ hadamard("cpu")))
