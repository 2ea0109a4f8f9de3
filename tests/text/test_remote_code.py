"""Tokenizers that are code in the checkpoint."""

import fnmatch
import random
import shutil
from pathlib import Path

import pytest

from latentserve import EngineError, RequestError, SamplingParams
from latentserve.runtime.tokenizer.text import TextCodec
from tests.serving.harness import start_engine

from .vocabularies import write_checkpoint

BYTES = [bytes([byte]) for byte in range(256)]
WORDS = [b" a", b"ab", "日".encode()]
STRADDLING = ["語".encode()[:2], "語語".encode()[2:5]]  # the second ends one character and begins the next
BOS, EOS, TURN, THINK = range(300, 304)
ADDED = {BOS: "<s>", EOS: "</s>", TURN: "<turn>", THINK: "<thé>"}
KINDS = {"Spelled": BYTES + WORDS + STRADDLING, "Raw": BYTES + WORDS + STRADDLING, "Pieces": BYTES + WORDS}
CHAT = [{"role": "user", "content": "ab"}]


@pytest.fixture(autouse=True)
def private_module_cache(tmp_path, monkeypatch):
    """transformers copies remote code there before it imports it."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


def write_remote(folder, kind, **config):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("remote_code.py"), folder / "tokenization_own.py")
    (folder / "pieces.tiktoken").write_text("\n".join(piece.hex() for piece in KINDS[kind]))
    defaults = {
        "auto_map": {"AutoTokenizer": [f"tokenization_own.{kind}", None]},
        "added_tokens_decoder": {token: {"content": text, "special": token != THINK} for token, text in ADDED.items()},
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    return write_checkpoint(folder, tokenizer_config=defaults | config)


@pytest.fixture
def codec(tmp_path):
    return lambda kind, **config: TextCodec(write_remote(tmp_path, kind, **config), pytest.fail, trust_remote_code=True)


def pieces(codec, ids):
    detokenizer = codec.new_detokenizer()
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize(
    ("kind", "config", "prompt", "chat"),
    [
        ("Spelled", {}, [257, TURN], [BOS, 257, TURN]),
        ("Spelled", {"add_bos_token": True, "chat_template": "<s>a"}, [BOS, 257, TURN], [BOS, 97]),
        ("Raw", {"add_bos_token": True, "chat_template": "<s>a"}, [BOS, 257, TURN], [BOS, 97]),
        ("Pieces", {"chat_template": "wrong"}, [256, 98, TURN], [502, 503, 500, 256, 98, 501]),
    ],
)
def test_prompts_and_chats_start_as_the_model_wants(codec, kind, config, prompt, chat):
    codec = codec(kind, **config)
    assert codec.encode("ab<turn>") == prompt
    assert codec.encode_chat(CHAT) == chat
    assert EOS in codec.eos_ids


@pytest.mark.parametrize("kind", KINDS)
def test_random_tokens_equal_a_one_shot_decode(codec, kind):
    codec, rng = codec(kind), random.Random(0)
    known = dict(enumerate(KINDS[kind])) | {THINK: ADDED[THINK].encode()}
    likely = [*range(256, 262), *ADDED, 511, *"語👧 \n".encode()]  # some ids are past the vocabulary
    for _ in range(500):
        ids = [rng.choice(likely) if rng.random() < 0.9 else rng.randrange(256) for _ in range(rng.randrange(20))]
        text = b"".join(known.get(token, b"") for token in ids).decode(errors="replace")
        assert "".join(pieces(codec, ids)) == (text.removeprefix(" ") if kind == "Pieces" else text), ids


@pytest.mark.parametrize("kind", KINDS)
def test_markers_are_kept_and_a_decode_shows_special_tokens(codec, kind):
    added = {token: {"content": text, "special": True} for token, text in (ADDED | {THINK: "</think>"}).items()}
    codec, ids = codec(kind, added_tokens_decoder=added), [97, 256, THINK, *"語".encode(), TURN]
    assert "".join(pieces(codec, ids)) == "a a</think>語" and codec.has_token("</think>")
    assert codec.decode(ids) == "a a</think>語<turn>"


@pytest.mark.parametrize("kind", ["Spelled", "Raw"])
def test_a_split_character_comes_as_soon_as_it_is_whole(codec, kind):
    assert pieces(codec(kind), [259, *[260] * 8, "語".encode()[2]]) == ["", *["語"] * 9, ""]


@pytest.mark.parametrize("token", [0x9E, 32, 256])
def test_thousands_of_tokens_cost_a_bounded_amount_each(codec, token):
    codec, ids = codec("Pieces"), [token] * 3000 + [97, 98]
    theirs = type(codec._remote._theirs)
    before = theirs.decoded
    assert "".join(pieces(codec, ids)).endswith("ab")
    assert 0 < theirs.decoded - before < 10 * len(ids)


def test_a_tokenizer_that_fails_refuses_that_request(codec):
    codec = codec("Pieces")
    with pytest.raises(RequestError, match=r"^prompt: .*a panic"):
        codec.encode("\0")
    with pytest.raises(RequestError, match=r"^messages: .*critic"):
        codec.encode_chat([{"role": "critic", "content": ""}])


def test_the_tokenizers_own_declaration_of_tools_reaches_the_template(codec):
    codec = codec("Spelled", chat_template="{{ tools_ts_str or tools | length }}")
    tools = [{"function": {"name": "f", "parameters": {"type": "object"}}}]
    assert codec.render_chat(CHAT, {"tools": tools}) == "type f = object;"
    assert codec.render_chat(CHAT, {"tools": [*tools, {"function": {"name": "g"}}]}) == "2"


def test_a_fast_class_is_preferred(codec):
    assert codec("Raw", auto_map=["tokenization_own.Raw", "tokenization_own.Fast"]).encode("abb") == [2, 1]


def test_a_missing_package_is_named(tmp_path):
    (write_remote(tmp_path, "Raw") / "tokenization_own.py").write_text("import its_own_library\n")
    with pytest.raises(EngineError, match="pip install its_own_library"):
        TextCodec(tmp_path, pytest.fail, trust_remote_code=True)


def test_without_the_flag_the_code_is_not_run_and_the_flag_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("REMOTE_CODE_MARK", str(tmp_path / "ran"))
    notices = []
    codec = TextCodec(write_remote(tmp_path, "Raw"), notices.append)
    assert not (tmp_path / "ran").exists() and "--trust-remote-code" in notices[0]
    with pytest.raises(RequestError, match=r"^messages: .*--trust-remote-code"):
        codec.encode_chat(CHAT)


@pytest.mark.parametrize("trusted", [True, False])
def test_a_hub_model_brings_its_code_only_with_the_flag(tmp_path, monkeypatch, trusted):
    hub, local = write_remote(tmp_path / "hub", "Spelled"), tmp_path / "snapshot"
    local.mkdir()

    def snapshot_download(model, allow_patterns, **options):
        for file in hub.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copyfile(file, local / file.name)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setenv("REMOTE_CODE_MARK", str(tmp_path / "ran"))
    params = SamplingParams(max_tokens=2, temperature=0, logit_bias={258: 100})
    with start_engine("someone/model", trust_remote_code=trusted) as engine:
        output = engine.chat(CHAT, params) if trusted else engine.generate([0], params)
    assert (output.token_ids, output.text) == ([258, 258], "日日" * trusted)
    assert (local / "tokenization_own.py").exists() == (tmp_path / "ran").exists() == trusted


@pytest.mark.parametrize(
    ("config", "ids"),
    [
        ({"padded_vocab_size": 65024, "eos_token_id": 2}, {2, 64795, 64797}),
        ({"padded_vocab_size": 151552, "eos_token_id": [151329, 151336, 151338]}, {151329, 151336, 151338}),
    ],
)
def test_chatglm3_stops_at_its_role_tokens_and_glm4_does_not_at_those_ids(tmp_path, config, ids):
    write_checkpoint(tmp_path, config=config | {"model_type": "chatglm"})
    assert TextCodec(tmp_path, lambda notice: None).eos_ids == ids
