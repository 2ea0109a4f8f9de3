"""Lists of tokens and words, special tokens, truncation and the context's end, against transformers."""

import time

import pytest

from latentserve import ContextLengthError, RequestError

from .harness import ANSWER, GREEDY, PROMPT, replace
from .wire import WireClient

EOS = 1


def greedy(reference, prompt, count, is_allowed):
    tokens = []
    while len(tokens) < count and tokens[-1:] != [EOS]:
        ranked = reference(prompt + tokens)[-1].argsort(descending=True).tolist()
        tokens.append(next(token for token in ranked if is_allowed([*tokens, token])))
    return tokens


def test_allowed_token_ids(engine, reference, tokenizer):
    prompt, allowed = tokenizer.encode(PROMPT).ids, list(range(280, 365, 2))
    params = replace(GREEDY, max_tokens=8, allowed_token_ids=allowed)
    assert engine.generate(prompt, params).token_ids == greedy(reference, prompt, 8, lambda ids: ids[-1] in allowed)


def test_min_tokens_holds_with_allowed_token_ids(engine):
    params = replace(GREEDY, allowed_token_ids=[EOS, 300], logit_bias={EOS: 100}, min_tokens=3)
    assert engine.generate(PROMPT, params).token_ids == [300, 300, 300, EOS]


@pytest.mark.parametrize("word", ["thousand", "two hundred", "one"])
def test_bad_words(engine, reference, tokenizer, word):
    prompt = tokenizer.encode(PROMPT).ids
    forms = [tokenizer.encode(each, add_special_tokens=False).ids for each in (word, f" {word}")]
    expected = greedy(reference, prompt, 12, lambda ids: all(ids[-len(form) :] != form for form in forms))
    output = engine.generate(prompt, replace(GREEDY, max_tokens=12, bad_words=[word]))
    assert output.token_ids == expected and word in ANSWER and not output.text.startswith(ANSWER[:25])


def test_demands_that_leave_no_token_fail_their_request(engine, tokenizer):
    params = replace(GREEDY, regex="ab", allowed_token_ids=[tokenizer.token_to_id("a")])
    with pytest.raises(RequestError, match=r"^allowed_token_ids: no token is allowed after 1 tokens"):
        engine.generate(PROMPT, params)


def test_special_tokens_and_stops_in_the_text(engine, tokenizer):
    def ending(**fields):
        output = engine.generate(PROMPT, replace(GREEDY, **fields))
        return output.text, output.stop_reason

    [thousand] = tokenizer.encode(" thousand", add_special_tokens=False).ids
    assert ending(skip_special_tokens=False) == ending(include_stop_str_in_output=True) == (ANSWER, None)
    assert ending(skip_special_tokens=False, include_stop_str_in_output=True) == (ANSWER + "<|end|>", None)
    assert ending(skip_special_tokens=False, logit_bias={0: 100}, max_tokens=2) == ("<|begin|>" * 2, None)
    assert ending(stop=["and t", "x"], include_stop_str_in_output=True) == ("one thousand t", "and t")
    assert ending(stop_token_ids=[thousand]) == ("one", thousand)
    assert ending(stop_token_ids=[thousand], include_stop_str_in_output=True) == ("one thousand", thousand)


def test_truncation_keeps_the_end(engine, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    assert engine.generate([7] * 5000 + ids, replace(GREEDY, truncate_prompt_tokens=len(ids))).text == ANSWER
    fitted = engine.generate("7" * 200_000, replace(GREEDY, truncate_prompt_tokens=-1, max_tokens=2040, stop=" "))
    assert fitted.prompt_tokens == 8


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "field", "code"),
    [
        ([5] * 2049, 1, "prompt", "too_large"),
        ("1" * 10**6, 1, "prompt", "too_large"),
        ([5] * 2048, None, "prompt", "too_large"),
        ([5] * 2000, 49, "max_tokens", "invalid"),
    ],
    ids=["ids", "text", "full", "max_tokens"],
)
def test_what_does_not_fit_the_context_has_its_own_error(engine, prompt, max_tokens, field, code):
    with pytest.raises(ContextLengthError, match="model's maximum context length is 2048 tokens") as refusal:
        engine.generate_batch([prompt], replace(GREEDY, max_tokens=max_tokens))
    assert (refusal.value.field, refusal.value.code) == (field, code)


def test_queue_time_is_the_wait_for_a_row(engine):
    engine.pause()
    with WireClient(engine.endpoint) as wire:
        request = wire.ask("Generate", prompt=PROMPT, params={"max_tokens": 1})
        wire.stats()
        time.sleep(0.2)
        engine.resume()
        assert wire.result(request)[0]["queue_seconds"] >= 0.2
