"""Trained models from Hugging Face, against transformers."""

import pytest
from transformers import AutoTokenizer

from latentserve import Engine, SamplingParams
from latentserve.models.loading.files import SMALL_FILES, find_model
from latentserve.runtime.tokenizer.text import TextCodec
from tests.tiny import reference_model

from .harness import assert_matches_reference

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CONVERSATION = [
    {"role": "system", "content": "You answer in few words. Accents (é), 漢字 and 🙂 are welcome."},
    *QUESTION,
    {"role": "assistant", "content": "Paris.\n\n"},
    {"role": "user", "content": "  And of Italy?"},
]


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_prompts_and_chats_get_the_ids_that_transformers_gives(model):
    folder = find_model(model, SMALL_FILES)
    codec, tokenizer = TextCodec(folder, print), AutoTokenizer.from_pretrained(folder)
    for messages in (QUESTION, CONVERSATION):
        assert codec.encode_chat(messages) == chat_ids(tokenizer, messages)
        assert codec.encode(messages[0]["content"]) == tokenizer.encode(messages[0]["content"])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param(SMOL, {}, id="smollm"),
        pytest.param(SMOL, {"tp": 2}, id="smollm-tp2", marks=pytest.mark.full),
        pytest.param(GRANITE, {"dp": 2, "ep": 2}, id="granite-dp2-ep2", marks=pytest.mark.full),
    ],
)
def test_answers_and_logprobs_match_transformers(model, layout):
    folder = find_model(model, SMALL_FILES)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question, conversation = (chat_ids(tokenizer, messages) for messages in (QUESTION, CONVERSATION))
    greedy = SamplingParams(max_tokens=12, temperature=0, logprobs=3, prompt_logprobs=0)
    # Each of these fits the cache alone, and no two do by their ends.
    kv_tokens = (len(question) + 47) // 16 * 16 + 32
    long = [SamplingParams(max_tokens=kv_tokens - len(question), seed=n, logprobs=0, ignore_eos=True) for n in range(4)]
    long = long[: 2 * layout.get("dp", 1)]
    with Engine(model, device="cpu", quiet=True, max_step_tokens=40, kv_tokens=kv_tokens, **layout) as engine:
        answers = [engine.chat(messages, greedy) for messages in (QUESTION, CONVERSATION)]
        outputs = answers + engine.generate_batch([question] * len(long), long)
        stats = engine.stats()

    assert "Paris" in answers[0].text and "Rome" in answers[1].text
    assert stats.cached_tokens and stats.preemptions
    requests = [(question, greedy), (conversation, greedy), *((question, params) for params in long)]
    for request, output in zip(requests, outputs, strict=True):
        assert_matches_reference(folder, *request, output)
    reference_model.cache_clear()  # gigabytes
