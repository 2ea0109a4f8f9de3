"""A checkpoint that has Python code in place of a chat template, as DeepSeek-V3.2 and V4 have."""

import fnmatch
import json
import shutil
from pathlib import Path

import pytest

from latentserve import EngineError, RequestError, SamplingParams
from latentserve.runtime.tokenizer import template
from tests.http.harness import SWITCH, WEATHER, user
from tests.serving.harness import start_engine

from .harness import ENCODERS, calling, job_of, model_of, model_with, prompt_of, result, with_encoder
from .templates import MARKUP_NAMES, written_calls

SYSTEM = {"role": "system", "content": "Be brief."}
ROUND = [*user("a"), calling(("x", "f", {}), ("y", "f", {})), result("x", "b"), result("y", "c")]
MODEL_TYPES = {"dsml": "deepseek_v32", "dsml-v4": "deepseek_v4"}

v32 = pytest.mark.parametrize("form", ["dsml"])
v4 = pytest.mark.parametrize("form", ["dsml-v4"])


@pytest.fixture(params=ENCODERS)
def form(request):
    return request.param


@pytest.fixture
def folder(tmp_path, monkeypatch, form):
    monkeypatch.setenv("REMOTE_CODE_MARK", str(tmp_path / "ran"))
    return with_encoder(tmp_path / "model", form=form)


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


def test_each_release_has_its_own_block_of_calls(model, form):
    assert job_of(model, user("a"), tools=[WEATHER]).answer.calls == MARKUP_NAMES[form]
    assert written_calls(form, [("f", "{}")] * 2) in prompt_of(model, ROUND)


@pytest.mark.parametrize(("block", "name"), [("function_calls", "DSML"), ("tool_calls", "DSML-V4"), (" calls", None)])
def test_a_templates_block_is_found_though_it_is_pieced_together(tmp_path, block, name):
    """The last is V4.1's, which no other format may be taken for."""
    source = "{{ tools | tojson }}{% for m in messages if m.tool_calls %}{{ '<' + '｜DSML｜' + 'BLOCK>' }}{% endfor %}"
    calls = model_with(tmp_path, source.replace("BLOCK", block) + "{# <｜tool▁call▁begin｜> #}").call_format
    assert (calls and calls.name) == name


@v4
@pytest.mark.parametrize("is_preview", [False, True])
def test_every_effort_becomes_one_that_the_release_knows(folder, form, is_preview):
    if is_preview:
        with (folder / ENCODERS[form][1]).open("a") as code:
            code.write('del EFFORTS["low"]')
    model = model_of(folder, trust_remote_code=True)
    prefixes = {"minimal": "", "low": "", "medium": "[hard]", "high": "[hard]", "xhigh": "[hard]", "max": "[hardest]"}
    for effort, prefix in prefixes.items():
        for fields in (
            {"reasoning_effort": effort},
            {"chat_template_kwargs": {"thinking": True, "reasoning_effort": effort}},
        ):
            assert prompt_of(model, user("a"), **fields) == f"{prefix}[user]a<｜Assistant｜><think>"
    assert prompt_of(model, user("a"), thinking={"type": "enabled"}) == "[user]a<｜Assistant｜><think>"
    for fields in ({"reasoning_effort": "none"}, {"reasoning_effort": "max", "thinking": {"type": "disabled"}}):
        assert prompt_of(model, user("a"), **fields) == "[user]a<｜Assistant｜></think>"


@v4
@pytest.mark.parametrize("effort", ["utmost", 75, ["max"]])
def test_an_unknown_effort_is_refused_with_the_known_ones(model, effort):
    with pytest.raises(RequestError, match=r"reasoning_effort is .* one of none, minimal"):
        job_of(model, user("a"), chat_template_kwargs={"reasoning_effort": effort})


@v4
def test_earlier_reasoning_stays_only_with_tools_or_when_asked_for(model):
    chat = [*user("a"), {"role": "assistant", "content": "b", "reasoning": "Hm."}, *user("c")]
    assert "Hm." not in prompt_of(model, chat, reasoning_effort="low")
    for fields in ({"tools": [WEATHER]}, {"chat_template_kwargs": {"drop_thinking": False}}):
        assert "<think>Hm.</think>b" in prompt_of(model, chat, reasoning_effort="low", **fields)


@v4
def test_a_prefill_leaves_the_prompt_before_it_as_it_was(model):
    chat = [*user("a"), calling(("x", "f", {}), reasoning="Hm."), result("x", "b")]
    prefill = {"role": "assistant", "content": "It is", "prefix": True}
    fields = {"tools": [WEATHER], "reasoning_effort": "max"}
    assert prompt_of(model, [*chat, prefill], **fields) == prompt_of(model, chat, **fields) + "</think>It is"
    assert not job_of(model, [*chat, prefill], **fields).answer.opened


@v32
def test_a_prefill_and_no_generation_prompt(model):
    last = {"role": "assistant", "content": "It is", "prefix": True}
    for effort in ("none", "high"):
        assert prompt_of(model, [*user("a"), last], reasoning_effort=effort) == "[user]a<｜Assistant｜></think>It is"
    assert prompt_of(model, user("a"), add_generation_prompt=False) == "[user]a"


@pytest.mark.parametrize("messages", [ROUND[:-1], ROUND[:2], [SYSTEM]], ids=len)
def test_a_chat_after_which_the_model_has_no_turn_is_refused(model, messages):
    with pytest.raises(RequestError, match=r"^messages: .*a result for each call"):
        job_of(model, messages)


@v32
def test_the_code_has_a_templates_time(model, monkeypatch):
    monkeypatch.setattr(template, "CPU_SECONDS", 0.05)
    with pytest.raises(RequestError, match="CPU time"):
        job_of(model, user("a") * 16_000)
    assert prompt_of(model, user("a")).startswith("[user]a")


@v4
def test_copying_a_chat_counts_as_the_codes_time(model, monkeypatch):
    monkeypatch.setattr(template, "CPU_SECONDS", 0.05)
    with pytest.raises(RequestError, match="CPU time"):
        job_of(model, [user("a")[0] | {"labels": [[] for _ in range(200_000)]}])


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


def test_code_that_is_broken_or_missing_is_named(folder, form):
    file = ENCODERS[form][1]
    (folder / file).write_text("import its_own_library")
    with pytest.raises(EngineError, match=f"{file} cannot be loaded.*its_own_library"):
        model_of(folder, trust_remote_code=True)
    shutil.rmtree(folder / "encoding")
    (folder / "config.json").write_text(json.dumps({"model_type": MODEL_TYPES[form]}))
    with pytest.raises(RequestError, match=f"neither a chat template nor {file}"):
        job_of(model_of(folder, trust_remote_code=True), user("a"))
    with pytest.raises(RequestError, match=f"{file}.*--trust-remote-code"):  # the Hub's comes only with the flag
        job_of(model_of(folder), user("a"))


def test_the_model_type_chooses_between_two_encoders(folder, form):
    for code, file in ENCODERS.values():
        shutil.copy(Path(__file__).with_name(code), folder / file)
    (folder / "config.json").write_text(json.dumps({"model_type": MODEL_TYPES[form]}))
    assert model_of(folder, trust_remote_code=True).call_format.name == MARKUP_NAMES[form]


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
