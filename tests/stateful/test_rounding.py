"""V4-Flash and GLM-5.3-Flash in their published formats and in bf16, against transformers on the same values."""

import json
import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from latentserve import Engine, SamplingParams
from latentserve.launch.tools.bench.shapes import DUMMY_ONLY
from tests.formats.four_bits import _mxfp4, as_deepseek
from tests.formats.writers import FP8, next_power_of_two

from .tiny import text_of, write_stateful

CUT = {
    "v4": DUMMY_ONLY["v4-flash"] | {"compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1},
    "glm-5.3-flash": DUMMY_ONLY["glm-5.3-flash"]
    | {"layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2, "first_k_dense_replace": 1},
}
NARROW = {
    "hidden_size": 256, "num_attention_heads": 8, "q_lora_rank": 128, "moe_intermediate_size": 128,
    "num_experts_per_tok": 2, "n_routed_experts": 8, "vocab_size": 512, "index_n_heads": 16, "index_topk": 32,
}  # fmt: skip
NARROWER = {
    "v4": {"head_dim": 128, "o_groups": 2, "o_lora_rank": 128},
    "glm-5.3-flash": {
        "num_key_value_heads": 8,
        "intermediate_size": 256,
        "kv_lora_rank": 128,
        "linear_attn_config": {"num_heads": 4, "head_dim": 32},
    },
}
# As they are published, and as transformers' parameters are called.
IN_FP8 = {
    "v4": (r"\.(wq_a|wq_b|attn\.wkv|wo_a|wo_b|shared_experts\.w\d)\.", r"(q_[ab]|attn\.kv|o_b)_proj|shared_experts"),
    "glm-5.3-flash": (r"mlp\..*_proj|[13]\.self_attn\.(q_a|q_b|kv_a|o)_proj",) * 2,
}


def in_blocks(x, height, power_of_two):
    """(e4m3 values, scales, what they stand for) of a matrix in blocks of `height` x 128."""
    blocks = x.float().unflatten(1, (-1, 128)).unflatten(0, (-1, height))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / 448
    scales = next_power_of_two(scales) if power_of_two else scales
    values = (blocks / scales).to(FP8)
    return values.view(x.shape), scales[:, 0, :, 0].contiguous(), (values.float() * scales).view(x.shape)


def write_twins(kind, scratch, changes, device):
    """A quantised checkpoint, and a plain one with the values that it stands for."""
    text = CUT[kind] | {"num_hidden_layers": 4, "num_nextn_predict_layers": 0} | changes
    stated = {key: text.pop(key) for key in ("quantization_config", "expert_dtype") if key in text}
    stated["quantization_config"] = {
        key: value for key, value in stated["quantization_config"].items() if key != "ignored_layers"
    }
    plain, quantized = write_stateful(kind, scratch / "plain", **text), scratch / "quantized"
    tensors, stored = load_file(plain / "model.safetensors", device), {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if re.search(r"\.(wo_b|w2|o_proj|down_proj)\.", name):  # as in a trained model, no block drowns the residual
            tensor.mul_(0.3)
        if kind == "v4" and re.search(r"\.experts\.\d", name):
            parts, tensors[name] = as_deepseek(*_mxfp4(tensor.float()))
        elif re.search(IN_FP8[kind][0], name) and "visual" not in name:
            values, scales, tensors[name] = in_blocks(tensor, 128, kind == "v4")
            parts = {"scale": scales.to(torch.float8_e8m0fnu)} if kind == "v4" else {"weight_scale_inv": scales}
            parts["weight"] = values
        else:
            stored[name] = tensor
            continue
        stored |= {f"{module}.{part}": value for part, value in parts.items()}
    quantized.mkdir()
    for folder, content in ((plain, tensors), (quantized, stored)):
        save_file(content, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | stated))
    return quantized, plain, text_of(config)


@torch.no_grad()
def by_transformers(kind, folder, ids, dtype, device):
    """Each token's logprob. In bf16, the inputs of the FP8 matrices are rounded as the authors round them."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    maker = AutoModelForCausalLM if kind == "v4" else AutoModelForImageTextToText
    model = maker.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    model, ids, linear = model.to(device), ids.to(device), F.linear
    for module in model.modules():  # transformers 5.17 keeps V4's norms in fp32, and they then give fp32
        if type(module).__name__.endswith("RMSNorm"):
            module.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
    fp8 = [each for name, each in model.named_parameters() if re.search(IN_FP8[kind][1], name)]
    rounds = {each.untyped_storage().data_ptr() for each in fp8 if dtype != torch.float32}

    def rounding_linear(x, weight, bias=None):
        if weight.untyped_storage().data_ptr() in rounds:
            x = in_blocks(x.reshape(-1, x.shape[-1]), 1, kind == "v4")[2].to(x.dtype).view(x.shape)
        return linear(x, weight, bias)

    with mock.patch.object(F, "linear", rounding_linear):
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits
    return logits.float().log_softmax(2).gather(2, ids[:, 1:, None])[..., 0].cpu()


def check_accuracy(kind, scratch, changes, prompt_tokens, new_tokens, device, **options):
    """The bar is twice the error of the reference's own bf16. An answer to another prompt must fail it."""
    quantized, plain, config = write_twins(kind, scratch, changes, device)
    prompt = random.Random(0).choices(range(config["vocab_size"]), k=prompt_tokens)
    params = SamplingParams(max_tokens=new_tokens, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with Engine(
        quantized, device=device, dtype="bfloat16", quiet=True, max_model_len=2 * prompt_tokens, **options
    ) as engine:
        output = engine.generate(prompt, params)
    ids = torch.tensor([prompt + output.token_ids, prompt[::-1] + output.token_ids])
    exact, after_another = by_transformers(kind, plain, ids, torch.float32, device)
    [in_bf16] = by_transformers(kind, plain, ids[:1], torch.bfloat16, device)
    ours = torch.tensor(output.prompt_logprobs + output.logprobs)

    def ratio(logprobs, part):
        return ((logprobs - exact)[part].abs().mean() / (in_bf16 - exact)[part].abs().mean()).item()

    prefill, decode = slice(prompt_tokens - 1), slice(prompt_tokens, None)
    ratios = ratio(ours, prefill), ratio(ours, decode), ratio(after_another, decode)
    print("prefill, decode and the control:", ratios)
    assert max(ratios[:2]) <= 2 < ratios[2]


@pytest.mark.full
@pytest.mark.parametrize("kind", CUT)
@pytest.mark.parametrize("options", [{"dp": 2}, {"tp": 2, "kv_dtype": "fp8"}], ids=str)
def test_error_is_at_most_twice_the_reference_s_own(tmp_path, kind, options):
    check_accuracy(
        kind, tmp_path, NARROW | NARROWER[kind], 300, 64, "cpu", max_step_tokens=100, kv_tokens=512, **options
    )
