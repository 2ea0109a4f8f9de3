"""A checkpoint that has Python code in place of a chat template, as DeepSeek-V3.2 has."""

import fnmatch
import json
import shutil

import pytest

from latentserve import EngineError, RequestError, SamplingParams
from latentserve.runtime.tokenizer import template
from tests.http.harness import SWITCH, WEATHER, user
from tests.serving.harness import start_engine

from .harness import calling, job_of, model_of, prompt_of, result, with_encoder

SYSTEM = {"role": "system", "content": "Be brief."}
ROUND = [*user("a"), calling(("x", "f", {}), ("y", "f", {})), result("x", "b"), result("y", "c")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REMOTE_CODE_MARK", str(tmp_path / "ran"))
    return with_encoder(tmp_path / "model")


@pytest.fixture
def model(folder):
    return model_of(folder, trust_remote_code=True)


def test_thinking_is_off_unless_it_is_asked_for(model):
    assert prompt_of(model, user("a")) == "[user]a<｜Assistant｜></think>"
    for fields in ({"reasoning_effort": "low"}, {"chat_template_kwargs": {"thinking": True}}):
        assert job_of(model, user("a"), **fields).answer.opened and job_of(model, ROUND, **fields).answer.opened


def test_tools_and_every_system_message_come_first(model):
    listed = json.dumps([WEATHER])
    assert prompt_of(model, user("a"), tools=[WEATHER]).startswith(f"{listed}[user]a")
    shown = prompt_of(model, [SYSTEM, *user("a"), SYSTEM | {"role": "developer"}], tools=[WEATHER])
    assert shown == f"Be brief.\n\nBe brief.{listed}[user]a<｜Assistant｜></think>"


def test_a_prefill_and_no_generation_prompt(model):
    last = {"role": "assistant", "content": "It is", "prefix": True}
    for effort in ("none", "high"):
        assert prompt_of(model, [*user("a"), last], reasoning_effort=effort) == "[user]a<｜Assistant｜></think>It is"
    assert prompt_of(model, user("a"), add_generation_prompt=False) == "[user]a"


@pytest.mark.parametrize("messages", [ROUND[:-1], ROUND[:2], [SYSTEM]], ids=len)
def test_a_chat_after_which_the_model_has_no_turn_is_refused(model, messages):
    with pytest.raises(RequestError, match=r"^messages: .*a result for each call"):
        job_of(model, messages)


def test_the_code_has_a_templates_time(model, monkeypatch):
    monkeypatch.setattr(template, "CPU_SECONDS", 0.05)
    with pytest.raises(RequestError, match="CPU time"):
        job_of(model, user("a") * 16_000)
    assert prompt_of(model, user("a")).startswith("[user]a")


def test_tools_that_are_off_bar_the_token_that_every_tag_has(model):
    [mark] = model.codec.encode("｜DSML｜", add_special_tokens=False)
    assert job_of(model, user("a"), tools=[WEATHER], tool_choice="none").params.logit_bias == {mark: -100}


def test_special_tokens_can_be_split_in_what_a_user_wrote(model):
    model.codec.split_special_tokens()
    [mark] = model.codec.encode("｜DSML｜", add_special_tokens=False)
    assert mark in job_of(model, ROUND).prompt and mark not in job_of(model, user("<｜DSML｜invoke")).prompt


@pytest.mark.parametrize("fields", [{"messages": user("a")}, {"messages": ROUND, "tools": [WEATHER]}])
def test_without_the_flag_the_code_is_not_run_and_both_flags_are_named(folder, capsys, fields):
    with pytest.raises(RequestError, match=r"^messages: .*--trust-remote-code, or with a --chat-template"):
        job_of(model_of(folder), **fields)
    assert not (folder.parent / "ran").exists() and "--trust-remote-code" in capsys.readouterr().out


def test_a_template_outranks_the_code(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert prompt_of(model_of(folder, trust_remote_code=True), user("a")) == "a!"
    assert not (folder.parent / "ran").exists()


def test_code_that_is_broken_or_missing_is_named(folder):
    (folder / "encoding/encoding_dsv32.py").write_text("import its_own_library")
    with pytest.raises(EngineError, match=r"encoding_dsv32\.py cannot be loaded.*its_own_library"):
        model_of(folder, trust_remote_code=True)
    shutil.rmtree(folder / "encoding")
    (folder / "config.json").write_text('{"model_type": "deepseek_v32"}')
    with pytest.raises(RequestError, match=r"neither a chat template nor encoding/encoding_dsv32\.py"):
        job_of(model_of(folder, trust_remote_code=True), user("a"))
    with pytest.raises(RequestError, match="--trust-remote-code"):  # from the Hub, the code comes only with the flag
        job_of(model_of(folder), user("a"))


@pytest.mark.full
def test_a_hub_model_brings_its_encoder_and_makes_a_forced_call(folder, tmp_path, monkeypatch):
    local = tmp_path / "snapshot"
    (folder / "inference").mkdir()
    (folder / "inference/model.py").touch()

    def snapshot_download(model, allow_patterns, ignore_patterns, **options):
        for name in (str(file.relative_to(folder)) for file in folder.rglob("*.*")):
            allowed, ignored = (
                any(fnmatch.fnmatch(name, p) for p in each) for each in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored:
                (local / name).parent.mkdir(exist_ok=True, parents=True)
                shutil.copyfile(folder / name, local / name)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with start_engine("someone/model", trust_remote_code=True) as engine:
        [call] = engine.chat(user("12"), SamplingParams(max_tokens=400), tools=[SWITCH], tool_choice=SWITCH).tool_calls
    assert call["name"] == "switch" and isinstance(json.loads(call["arguments"])["on"], bool)
    assert not (local / "inference").exists()
