"""The demo model: small, in DeepSeek-V3's published layout, and right on numbers it was not trained on."""

import json
import random

import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer

from latentserve import Engine, SamplingParams
from latentserve.demo import CHECKPOINT, draw_number, in_words
from tests.tiny import published_shapes

from .harness import assert_matches_reference


def test_it_is_under_five_megabytes():
    assert sum(path.stat().st_size for path in CHECKPOINT.iterdir()) < 5_000_000


def test_its_tensors_have_the_published_names_with_those_of_mtp():
    config, tensors = json.loads((CHECKPOINT / "config.json").read_text()), load_file(CHECKPOINT / "model.safetensors")
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == published_shapes(config)
    mtp = f"model.layers.{config['num_hidden_layers']}"
    assert tensors[f"{mtp}.embed_tokens.weight"].equal(tensors["model.embed_tokens.weight"])
    assert tensors[f"{mtp}.shared_head.head.weight"].equal(tensors["lm_head.weight"])


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (0, "zero"),
        (40, "forty"),
        (1019, "one thousand nineteen"),
        (700_021_300, "seven hundred million twenty-one thousand three hundred"),
    ],
)
def test_the_answer_key(number, words):
    assert in_words(number) == words


@pytest.mark.full
def test_it_spells_99_in_100_held_out_numbers():
    rng, params = random.Random(2024), SamplingParams(max_tokens=40, temperature=0, logprobs=2, prompt_logprobs=0)
    numbers = [draw_number(rng, held_out=True) for _ in range(500)]
    with Engine("demo", device="cpu", quiet=True, dp=2, ep=2) as engine:
        outputs = engine.generate_batch(map(str, numbers), params)
    wrong = {number: out.text for number, out in zip(numbers, outputs, strict=True) if out.text != in_words(number)}
    assert len(wrong) <= len(numbers) // 100, wrong
    tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    for number, output in zip(numbers[:20], outputs, strict=False):
        assert_matches_reference(CHECKPOINT, tokenizer.encode(str(number)).ids, params, output)
