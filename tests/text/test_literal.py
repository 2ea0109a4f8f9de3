"""`--split-special-tokens`, against a tokenizer that has no added tokens."""

import json

import pytest
from tokenizers import Tokenizer

from latentserve import RequestError
from latentserve.runtime.tokenizer import literal
from latentserve.runtime.tokenizer.text import TextCodec

from . import vocabularies

TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
TEXT = "a <turn> <<s></s>ab<think> <｜tool▁call｜> b"


def codec_and_plain(folder, tokenizer, template=TEMPLATE):
    codec = TextCodec(
        vocabularies.write_checkpoint(folder, tokenizer, tokenizer_config={"chat_template": template}), print
    )
    codec.split_special_tokens()
    return codec, Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))


@pytest.mark.parametrize("build", [vocabularies.byte_level, vocabularies.byte_fallback])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_spellings_are_cut_as_any_other_text(tmp_path, build, role):
    codec, plain = codec_and_plain(tmp_path, build())
    assert codec.encode_chat([{"role": role, "content": TEXT}] * 2) == [2, *plain.encode(TEXT).ids] * 2


@pytest.mark.parametrize("length", [7, 10, 13])
def test_a_spelling_that_spans_two_slices_stays_text(tmp_path, monkeypatch, length):
    monkeypatch.setattr(literal, "SLICE", length)
    codec, plain = codec_and_plain(tmp_path, vocabularies.byte_level())
    assert codec.encode_chat([{"role": "user", "content": TEXT}]) == [2, *plain.encode(TEXT).ids]


def test_the_spellings_of_all_messages_count_towards_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(literal, "MAX_MARKS", 4)
    codec, _ = codec_and_plain(tmp_path, vocabularies.byte_level())
    message = {"role": "user", "content": "<turn><turn>"}
    assert codec.encode_chat([message] * 2) == codec.encode_chat([message] * 2)
    with pytest.raises(RequestError, match="may spell out 4 special tokens"):
        codec.encode_chat([message] * 3)


def test_tools_and_earlier_answers_keep_only_the_markers(tmp_path):
    tokenizer = vocabularies.byte_level()
    codec, _ = codec_and_plain(tmp_path, tokenizer, TEMPLATE + "{{ tools | tojson }}")
    answer = {"role": "assistant", "content": TEXT, "tool_calls": [{"<s>": "<turn>"}]}
    ids = codec.encode_chat([answer], {"tools": [{"description": TEXT}]})
    assert [codec.added_tokens[token] for token in ids if token in codec.added_tokens] == ["<turn>", "<think>"]
    assert codec.decode(ids) == codec.render_chat([answer], {"tools": [{"description": TEXT}]})
