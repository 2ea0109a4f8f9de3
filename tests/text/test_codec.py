"""BOS, EOS and chat templates, from a checkpoint's files."""

import json

import pytest

from latentserve import ContextLengthError, EngineError, RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import prompt_ids

from .vocabularies import adding_bos, byte_fallback, byte_level, write_checkpoint

MESSAGES = [{"role": "system", "content": "é<b>"}, {"role": "user", "content": " 日本 "}]
TEMPLATE = """{{ bos_token }}
{% if tools is not none or documents is not none %}tools{% endif %}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools, please') }}{% endif %}
<turn>{{ message | tojson }}{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<turn>{{ strftime_now('%%') }}{% endif %}
"""
TOKENS = {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}


@pytest.fixture
def codec(tmp_path):
    def codec(tokenizer=None, **files):
        return TextCodec(write_checkpoint(tmp_path, tokenizer or byte_level(), **files), pytest.fail)

    return codec


@pytest.mark.parametrize(
    ("in_tokenizer", "flag", "count"), [(False, True, 1), (True, True, 1), (True, None, 1), (False, False, 0)]
)
def test_bos_is_added_once_if_either_file_asks(codec, in_tokenizer, flag, count):
    tokenizer = adding_bos(byte_level()) if in_tokenizer else byte_level()
    config = TOKENS | {"add_bos_token": flag, "chat_template": "{{ bos_token }}a b"}
    codec, plain = codec(tokenizer, tokenizer_config=config), byte_level().encode("a b").ids
    assert codec.encode("a b") == [0] * count + plain
    assert codec.encode_chat(MESSAGES) == [0, *plain]


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored(codec):
    tokenizer = byte_level()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    assert len(codec(tokenizer).encode("12345")) == 5


def test_eos_is_the_union_of_three_files(codec):
    files = {"config": {"eos_token_id": 7}, "generation_config": {"eos_token_id": [8, 9]}}
    assert codec(special_tokens_map={"eos_token": {"content": "<turn>"}}, **files).eos_ids == {2, 7, 8, 9}


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        ("generation_config", "eos_token_id", "2"),
        ("config", "eos_token_id", [1, 2.5]),
        ("tokenizer_config", "add_bos_token", "false"),
        ("tokenizer_config", "eos_token", {"text": "</s>"}),
        ("tokenizer_config", "chat_template", ["a"]),
    ],
)
def test_a_field_of_the_wrong_type_is_named_and_not_guessed_at(codec, file, field, value):
    with pytest.raises(EngineError, match=rf"{file}\.json.*{field}"):
        codec(**{file: {field: value}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(tmp_path, encoding):
    write_checkpoint(tmp_path)
    config = json.dumps(TOKENS | {"chat_template": "語"}, ensure_ascii=False, indent=1)
    for name, text in (("tokenizer.json", byte_level().to_str()), ("tokenizer_config.json", config)):
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert TextCodec(tmp_path, pytest.fail).encode_chat(MESSAGES) == byte_level().encode("語").ids


@pytest.mark.parametrize("place", ["string", "named", "file"])
def test_a_chat_is_rendered_as_transformers_renders_it(codec, tmp_path, place):
    from transformers import PreTrainedTokenizerFast

    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    config = TOKENS | {"chat_template": {"string": TEMPLATE, "named": named, "file": "wrong"}[place]}
    theirs = PreTrainedTokenizerFast(tokenizer_object=byte_level(), bos_token="<s>", eos_token="</s>")
    expected = theirs.apply_chat_template(MESSAGES, chat_template=TEMPLATE, add_generation_prompt=True)["input_ids"]
    assert codec(tokenizer_config=config).encode_chat(MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        (TEMPLATE, "no tools, please"),
        ("{% if %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_the_request(codec, template, reason):
    with pytest.raises(RequestError, match=f"^messages: .*{reason}"):
        codec(tokenizer_config={"chat_template": template}).encode_chat([{"role": "tool", "content": ""}])


def test_an_eos_that_is_not_in_the_vocabulary_is_pointed_out(tmp_path):
    notices = []
    TextCodec(write_checkpoint(tmp_path, byte_level(), tokenizer_config={"eos_token": "<eot>"}), notices.append)
    assert notices == ["the eos_token '<eot>' is not in the tokenizer's vocabulary"]


def test_a_tokenizer_in_remote_code_is_not_run(tmp_path):
    notices = []
    write_checkpoint(tmp_path, tokenizer_config={"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}})
    assert not TextCodec(tmp_path, notices.append).has_tokenizer
    assert "remote code" in notices[0]


def test_a_vocabulary_without_tokenizer_json_goes_through_transformers(tmp_path):
    vocabulary = byte_level().get_vocab(with_added_tokens=False)
    write_checkpoint(tmp_path, vocab=vocabulary, tokenizer_config=TOKENS | {"tokenizer_class": "GPT2Tokenizer"})
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    assert TextCodec(tmp_path, pytest.fail).encode("abb") == [vocabulary["ab"], vocabulary["b"]]


@pytest.mark.full
def test_a_published_tokenizer_against_transformers():
    from transformers import AutoTokenizer

    from latentserve.models.loading.files import SMALL_FILES, find_model

    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", SMALL_FILES)
    ours, theirs = TextCodec(folder, pytest.fail), AutoTokenizer.from_pretrained(folder)
    ids = ours.encode_chat(MESSAGES[1:])
    assert ids == theirs.apply_chat_template(MESSAGES[1:], add_generation_prompt=True)["input_ids"]
    assert "".join(map(ours.new_detokenizer().push, ids)) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.eos_ids == {theirs.eos_token_id}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_given_template_replaces_the_checkpoints(tmp_path, encoding):
    write_checkpoint(tmp_path, byte_level(), tokenizer_config=TOKENS | {"chat_template": "wrong"})
    source = "{% for m in messages %}\n語{{ m.role }}\n{% endfor %}{{ eos_token }}\n"
    (tmp_path / "mine").write_text(source, encoding=encoding, newline="\r\n")
    codec = TextCodec(tmp_path, pytest.fail, chat_template=str(tmp_path / "mine"))
    assert codec.encode_chat(MESSAGES) == byte_level().encode("語system\n語user\n</s>").ids


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"{{ messages }}\xe9", "can't decode"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"{{ messages | shout }}", "shout"),
        (b"", "never reads `messages`"),
        (b'{"chat_template": "{{ messages[0][\\"content\\"] }}"}', "is JSON"),
    ],
)
def test_a_bad_template_file_is_refused_at_once(tmp_path, content, reason):
    write_checkpoint(tmp_path, byte_level())
    if content is not None:
        (tmp_path / "mine").write_bytes(content)
    with pytest.raises(EngineError, match=f"^--chat-template .*mine.*{reason}"):
        TextCodec(tmp_path, pytest.fail, chat_template=str(tmp_path / "mine"))


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_markers_stay_in_the_text_though_they_are_special(codec, build):
    tokenizer = build()
    tokenizer.add_special_tokens(["<longcat_tool_call>"])
    ids = [tokenizer.token_to_id(token) for token in ("a", "<turn>", "<longcat_tool_call>", "b")]
    codec = codec(tokenizer)
    assert "".join(map(codec.new_detokenizer().push, ids)) == "a<longcat_tool_call>b"
    assert codec.decode(ids) == "a<turn><longcat_tool_call>b" and codec.has_token("<longcat_tool_call>")


@pytest.mark.parametrize(("build", "start"), [(byte_level, ""), (byte_fallback, " ")])
def test_the_bytes_of_tokens_join_to_the_text(codec, build, start):
    codec = codec(build())
    assert b"".join(map(codec.token_bytes, codec.encode("a é語 b</s>"))).decode() == f"{start}a é語 b</s>"


def test_a_text_of_too_many_tokens_is_refused_unencoded_or_cut_to_its_end(monkeypatch):
    for name, value in (("LONG_TEXT", 100), ("SLICE", 40), ("MOST_TOKENS", 300)):
        monkeypatch.setattr(f"latentserve.runtime.tokenizer.text.{name}", value)
    codec, digits = TextCodec(CHECKPOINT, print), "1234567" * 100
    assert len(codec.encode(" thousand" * 120, False)) == 120
    with pytest.raises(ContextLengthError, match="far longer"):
        codec.encode(digits)
    kept = prompt_ids(digits, SamplingParams(truncate_prompt_tokens=60), codec, 64)
    assert kept == codec.encode(digits[-60:], False)
