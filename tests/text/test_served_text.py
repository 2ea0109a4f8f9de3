"""Text through real processes."""

import pytest
from tokenizers import Tokenizer

from latentserve import RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from tests.serving.harness import ANSWER, ENDLESS, GREEDY, PROMPT, aborting, replace, start_engine

from .vocabularies import byte_fallback, write_checkpoint


@pytest.fixture(scope="module")
def demo():
    with start_engine() as engine:
        yield engine, Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    config = {"bos_token": "<s>", "eos_token": "<turn>", "add_bos_token": True, "chat_template": "{{ bos_token }}ab"}
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, byte_fallback(), tokenizer_config=config, generation_config={"eos_token_id": [260]})
    with start_engine(folder) as engine:
        yield engine, byte_fallback()


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("sand two hun", "one thou", 4),  # starts and ends inside a token, and spans three
        ("one", "", 1),
        (["thirty", "o h", "two hundred"], "one thousand tw", 4),  # the first to be complete
        ("two hundreds", ANSWER, 8),  # nearly matched on the way
        ("-fourth", ANSWER, 8),  # and at the end
    ],
)
def test_stop_strings(demo, stop, text, tokens):
    engine, _ = demo
    params = replace(GREEDY, stop=stop, logprobs=0)
    output = engine.generate(PROMPT, params)
    assert (output.text, output.finish_reason) == (text, "stop")
    assert len(output.token_ids) == len(output.logprobs) == tokens
    assert "".join(delta.text for delta in engine.stream(PROMPT, params)) == text


def test_a_stop_string_ends_the_work_and_max_tokens_releases_a_near_match(demo):
    engine, _ = demo
    with aborting(engine):
        assert engine.generate(PROMPT, replace(ENDLESS, stop="two")).text == "one thousand "
    deltas = list(engine.stream(PROMPT, replace(GREEDY, max_tokens=3, stop="thousand two!")))
    assert [delta.text for delta in deltas] == ["one", " ", "thousand two"]
    assert deltas[-1].finish_reason == "length"


@pytest.mark.parametrize("served", [pytest.param("demo", marks=pytest.mark.full), "sentencepiece"])
def test_single_bytes_equal_a_one_shot_decode(request, served):
    engine, tokenizer = request.getfixturevalue(served)
    allowed = {*tokenizer.encode("語 a").ids, 0, 511}
    bias = {token: 100 if token in allowed else -100 for token in range(512)}
    params = SamplingParams(max_tokens=60, temperature=10, logit_bias=bias, n=32, seed=0, ignore_eos=True)
    texts, ids = [""] * 32, [[] for _ in range(32)]
    for delta in engine.stream("a", params):
        texts[delta.index] += delta.text
        ids[delta.index] += delta.token_ids
    assert texts == tokenizer.decode_batch(ids) == [sample.text for sample in engine.generate("a", params).samples]
    assert {"語", "\ufffd"} <= set("".join(texts))


def test_bos_once_and_each_files_eos(sentencepiece):
    engine, tokenizer = sentencepiece
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    expected = engine.generate([0, *tokenizer.encode("ab").ids], params).prompt_logprobs
    assert engine.generate("ab", params).prompt_logprobs == expected
    assert engine.chat([{"role": "user", "content": "-"}], params).prompt_logprobs == expected
    for token, count in ((1, 1), (2, 1), (260, 1), (259, 2)):
        assert engine.generate("a", replace(GREEDY, max_tokens=2, logit_bias={token: 100})).token_ids == [token] * count


def test_a_checkpoint_without_a_tokenizer_serves_token_ids(demo, tmp_path):
    reference, tokenizer = demo
    with start_engine(write_checkpoint(tmp_path)) as engine:
        output = engine.generate(tokenizer.encode(PROMPT).ids, GREEDY)
        assert (output.text, output.token_ids) == ("", reference.generate(PROMPT, GREEDY).token_ids)
        for field, call in [
            ("prompt", lambda: engine.generate(PROMPT)),
            ("messages", lambda: engine.chat([{"role": "user", "content": PROMPT}])),
            ("stop", lambda: engine.generate([0], SamplingParams(stop="a"))),
        ]:
            with pytest.raises(RequestError, match=f"^{field}: this model has no"):
                call()
