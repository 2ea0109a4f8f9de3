"""From a chat's body to its prompt and parameters, without an engine."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from latentserve import EngineError, RequestError, SamplingParams
from latentserve.demo import CHECKPOINT
from latentserve.runtime.chat import wire
from latentserve.runtime.chat.bodies import CompletionBody, Generation, convert
from latentserve.runtime.chat.events import joined
from latentserve.runtime.chat.parser import AnswerParser
from latentserve.runtime.chat.sampling import read_defaults
from latentserve.runtime.tokenizer import template as templating
from latentserve.runtime.tokenizer import text
from tests.http.harness import WEATHER, user

from .harness import calling, job_of, model_with, prompt_of, result, tool
from .templates import TEMPLATES, written_calls
from .test_parser import NAMES, calls_in

forms = pytest.mark.parametrize("form", TEMPLATES)
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {form: model_with(tmp_path_factory.mktemp("chat"), template) for form, template in TEMPLATES.items()}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


@forms
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_calls_that_are_rendered_as_history_parse_back(models, form, data):
    model = models[form]
    calls = data.draw(calls_in(form))
    tools = list(map(tool, NAMES))
    history = [*user("Go."), calling(*((f"call_{at}", *call) for at, call in enumerate(calls)))]
    shown = prompt_of(model, history, tools=tools).partition("Go.")[2]
    parser = AnswerParser(job_of(model, history, tools=tools, reasoning_effort="none").answer)
    detokenizer = model.codec.new_detokenizer()
    events = [event for token in model.codec.encode(shown, False) for event in parser.push(detokenizer.push(token))]
    found = joined(events + parser.finish("", stopped=True))[2]
    assert [(call["name"], json.loads(call["arguments"])) for call in found] == [
        (name, json.loads(arguments)) for name, arguments in calls
    ]


@forms
def test_two_rounds_with_results_out_of_order(models, form):
    history = [
        *user("Go."),
        calling(("x", "f", {"a": 1}), ("y", "f", {"a": 2})),
        result("y", "second"),
        result("x", "first"),
        calling(("x", "g", {"a": 3})),
        result("x", "third"),
    ]
    shown = prompt_of(models[form], history, tools=[tool("f"), tool("g")]).partition("Go.")[2]
    assert shown.index("first") < shown.index("second") < shown.index('{"a": 3}') < shown.index("third")
    assert written_calls(form, [("g", '{"a": 3}')]).replace(":0", ":2") in shown
    if form == "gigachat":
        assert shown.index("first") < shown.index('{"a": 2}') < shown.index("second")
    else:
        assert written_calls(form, [("f", '{"a": 1}'), ("f", '{"a": 2}')]) in shown


def test_kimis_ids_follow_a_template_that_counts_each_turn(tmp_path):
    template = TEMPLATES["kimi"].replace("{{ c.id }}", "functions.{{ c.function.name }}:{{ loop.index0 }}")
    history = [*user("Go."), *[calling(("a", "f", {})), result("a", "done")] * 2]
    assert prompt_of(model_with(tmp_path, template), history).count("functions.f:0") == 4


@forms
@pytest.mark.parametrize(
    "arguments", ["", '{"a": "cut', "[1]", '{"a": "\\ud800"}', '{"a":' + "[" * 900 + "]" * 900 + "}"], ids=len
)
def test_any_arguments_that_a_model_wrote_can_come_back(models, form, arguments):
    shown = prompt_of(models[form], [*user("Go."), calling(("a", "f", arguments)), result("a", "done")])
    assert (arguments or "{}") in shown or json.dumps(arguments) in shown


def test_other_servers_forms_of_one_turn_give_one_prompt(models):
    function = {"name": "f", "arguments": '{"a": 1}'}
    calls = [{"id": "toolu_1", "type": "function", "function": function}]
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Look."}]
    turns = [
        assistant("Look.", reasoning_content="Hm.", tool_calls=calls),
        assistant("Look.", reasoning="Hm.", tool_calls=calls, refusal=None, annotations=[], audio=None),
        assistant("<think>\nHm.\n</think>\n\nLook.", tool_calls=calls),
        assistant(parts, tool_calls=[{"id": None, "type": None, "function": function | {"arguments": {"a": 1}}}]),
        assistant("Look.", reasoning="Hm.", function_call=function),
        assistant("Look.", reasoning="Hm.", tool_calls=[{"index": 0, "id": "toolu_1", **function}]),
    ]
    wanted = "[user]Go.[end][assistant]<think>Hm.</think>Look." + written_calls("kimi", [("f", '{"a": 1}')])
    for turn in turns:
        shown = prompt_of(models["kimi"], [*user("Go."), turn, result("toolu_1", "done")])
        assert shown == f"{wanted}[end][tool]functions.f:0done[end][assistant]"


def test_ids_may_be_numbers_and_reasoning_an_object(models, tmp_path):
    history = [*user("Go."), calling((0, "f", {}), (1, "g", {})), result(1, "second"), result(0, "first")]
    assert "functions.f:0first[end][tool]functions.g:1second" in prompt_of(models["kimi"], history)
    model = model_with(tmp_path, "{{ messages[-1].reasoning.summary }}")
    assert prompt_of(model, [assistant("a", reasoning={"summary": "b"})]) == "b"


def test_no_system_message_is_lost(models):
    messages = [SYSTEM, *user("a"), {"role": "developer", "content": "Be kind."}]
    assert prompt_of(models["deepseek-v3"], messages).startswith("Be brief.\n\nBe kind.[user]a")
    assert prompt_of(models["kimi"], messages).startswith("[system]Be brief.[end][user]a[end][system]Be kind.")


def test_a_template_that_insists_on_the_order_of_roles_gets_an_agents_history(tmp_path):
    template = (
        "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
        "{{ raise_exception('out of turn') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    messages = [SYSTEM, *user("a"), *user("b"), SYSTEM]
    assert prompt_of(model_with(tmp_path, template), messages) == "[system]Be brief.\n\nBe brief.[user]a\n\nb"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (calling(("a", "f", {})), "messages: .*does not show tool calls"),
        (assistant("a", prefix=True), "messages: .*cannot continue"),
    ],
)
def test_what_a_template_would_drop_and_cannot_be_shown_otherwise_is_refused(tmp_path, message, reason):
    template = "{# <tool_call><arg_key><arg_value> #}{% for m in messages if m.role == 'user' %}{{ m.content }}"
    with pytest.raises(RequestError, match=f"^{reason}"):
        job_of(model_with(tmp_path, template + "{% endfor %}"), [*user("a"), message])


def test_a_template_that_knows_no_tools_gets_calls_and_results_as_text(tmp_path):
    model = model_with(tmp_path, "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    shown = prompt_of(model, [*user("a"), calling(("x", "f", {"b": 1})), result("x", "done")])
    call = written_calls("hermes", [("f", '{"b": 1}')])
    assert shown == f"[user]a[assistant]{call}[user]<tool_response>\ndone\n</tool_response>"


def test_a_messages_tools_join_the_requests_unless_the_key_is_the_clients_own(models):
    def job(declared, *tools):
        return job_of(models["hermes"], [SYSTEM | {"tools": declared}, *user("a")], tools=list(tools))

    assert job([WEATHER, tool("f", description="Again.")], tool("f")) == job(None, tool("f"), WEATHER)
    assert job([]) == job(["search"]) == job("auto") == job(None) != job([WEATHER])
    with pytest.raises(RequestError, match=r"^tools: are over 2048"):
        job([tool(f"f{at}") for at in range(2048)], WEATHER)
    with pytest.raises(RequestError, match=r"^tools.*returns"):
        job([WEATHER, tool("g", returns={})])


@pytest.mark.parametrize("start", ["", "{# <tool_call><arg_key><arg_value> #}", "{{ tools or '' }}"])
def test_a_messages_tools_mean_nothing_to_a_model_that_takes_none(tmp_path, start):
    model = model_with(tmp_path, start + "{% for m in messages %}{{ m.content }}{% endfor %}")
    messages = [SYSTEM | {"tools": [WEATHER, tool("g", returns={})]}, *user("a")]
    assert job_of(model, messages) == job_of(model, [SYSTEM, *user("a")])
    with pytest.raises(RequestError, match=r"^tools: "):
        job_of(model, messages, tools=[WEATHER])


def test_tools_that_the_template_shows_in_their_message_can_be_called(tmp_path):
    template = '{# <tool_call> "arguments": #}{% for m in messages %}{{ m.content }}{{ m.tools | length }}{% endfor %}'
    model = model_with(tmp_path, template)
    messages = [{"role": "system", "content": "s", "tools": [tool("f")]}, *user("a")]
    assert prompt_of(model, messages) == "s1a0"
    assert job_of(model, messages).answer.tools == {"f"}


@pytest.mark.parametrize("key", ["prefix", "partial"])
def test_a_prefix_that_is_no_boolean(models, key):
    def prompt(value):
        return prompt_of(models["hermes"], [*user("a"), assistant("b", **{key: value})])

    assert {prompt(value) for value in (False, None, 0, "", "false", "Bob: ", [1])} == {
        "[user]a[assistant]b[assistant]"
    }
    assert {prompt(value) for value in (True, 1, "true")} == {"[user]a[assistant]b"}


@pytest.mark.parametrize("form", ["deepseek-v3", "kimi", "granite"])
@pytest.mark.parametrize("last", [assistant("The sum is"), user("Twice 4 is")[0]], ids=["assistant", "user"])
def test_a_continued_message_ends_the_prompt_as_in_transformers(models, form, last):
    messages = [SYSTEM, *user("The sum is what?"), last]
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    wanted = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATES[form], continue_final_message=True, tokenize=False
    )
    assert prompt_of(models[form], messages, continue_final_message=True) == wanted
    for key in ("prefix", "partial"):
        assert prompt_of(models[form], [*messages[:-1], last | {key: True}]) == wanted


@pytest.mark.parametrize(
    ("last", "end", "opened"),
    [
        (assistant(None, reasoning="So"), "<think>\nSo", True),
        (assistant("<think>\nSo"), "<think>\nSo", True),
        (assistant("Yes", reasoning="So."), "<think>\nSo.</think>Yes", False),
        (assistant("<think>So.</think>Yes"), "<think>\nSo.</think>Yes", False),
    ],
)
def test_continued_thinking_is_kept_though_the_template_would_drop_it(models, last, end, opened):
    messages = [*user("a"), last | {"prefix": True}]
    assert prompt_of(models["deepseek-v3"], messages) == f"[user]a[assistant]{end}"
    assert job_of(models["deepseek-v3"], messages).answer.opened is opened


def test_every_switch_for_thinking(models):
    on = [{"reasoning_effort": "low"}, {"thinking": {"type": "enabled"}}, {"reasoning": {"enabled": True}}]
    off = [{"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}]
    assert all(job_of(models["kimi"], user("a"), **fields).answer.opened for fields in on)
    for fields in off:
        assert prompt_of(models["deepseek-v3"], user("a"), **fields).endswith("<think>\n</think>\n\n")
        job = job_of(models["kimi"], user("a"), **fields)
        assert (job.answer.opened, job.params.thinking_token_budget) == (False, 0)
    outranked = job_of(models["kimi"], user("a"), reasoning_effort="high", chat_template_kwargs={"thinking": False})
    assert not outranked.answer.opened


def test_thinking_without_a_switch_is_closed_as_the_template_closes_it(tmp_path):
    template = (
        "{% for m in messages %}{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}{% endfor %}<think>"
    )
    assert prompt_of(model_with(tmp_path, template), user("a"), reasoning_effort="none") == "a<think></think>"


def test_the_template_gets_the_effort_and_documents(tmp_path):
    model = model_with(tmp_path, "{{ messages[0].content }} {{ reasoning_effort }} {{ documents[0].text }}")
    assert prompt_of(model, user("a"), reasoning_effort="max", documents=[{"text": "b"}]) == "a max b"


def test_other_markup_between_hermess_tags_is_not_taken_for_it(tmp_path):
    model = model_with(tmp_path, "{{ tools }}{{ messages }}<tool_call><function=name>")
    with pytest.raises(RequestError, match="none of the formats"):
        job_of(model, user("a"), tools=[WEATHER])


def test_defaults_come_from_the_checkpoint_and_never_overfill_the_context(tmp_path):
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": None, "max_new_tokens": 50}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    model = model_with(tmp_path, TEMPLATES["kimi"], **read_defaults(tmp_path))
    job = job_of(model, user("a"), temperature=0)
    assert job.params == SamplingParams(temperature=0, top_p=0.95, max_tokens=50)
    model.context = len(job.prompt) + 40
    assert job_of(model, user("a")).params.max_tokens is None
    (tmp_path / "generation_config.json").write_text('{"top_p": 95}')
    with pytest.raises(EngineError, match=r"generation_config\.json.*top_p"):
        read_defaults(tmp_path)


def test_a_body_has_every_sampling_parameter():
    for_trainers = {"logprobs_after", "routed_experts"}  # over HTTP, /generate has them
    assert set(SamplingParams.__struct_fields__) - set(Generation.__struct_fields__) == {"logprobs", *for_trainers}


def test_the_prompts_of_a_request_share_its_parameters(models):
    body = convert({"prompt": ["1"] * 100, "logit_bias": {"5": 1}}, CompletionBody)
    assert len({id(job.params.logit_bias) for job in models["kimi"].prepare(body)}) == 1


@pytest.mark.parametrize(
    ("body", "limit", "value", "reason"),
    [
        ("{% for a in list %}{% for b in list %}{{ b.c }}{% endfor %}{% endfor %}", "CPU_SECONDS", 0.05, "CPU time"),
        ("{{ list | tojson(indent=4) }}", "MAX_JSON_CHARACTERS", 100_000, "indented JSON"),
    ],
)
def test_a_template_whose_cost_outgrows_its_input_is_stopped(tmp_path, monkeypatch, body, limit, value, reason):
    monkeypatch.setattr(templating, limit, value)
    model = model_with(tmp_path, "{{ messages[0].content }}" + body)
    with pytest.raises(RequestError, match=reason):
        job_of(model, user("a"), chat_template_kwargs={"list": [1] * 100_000})
    assert prompt_of(model, user("a"), chat_template_kwargs={"list": []}).startswith("a")


def test_a_template_cannot_multiply_a_variable_by_the_messages(tmp_path, monkeypatch):
    model = model_with(
        tmp_path, "{{ documents | tojson }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    fields = {"chat_template_kwargs": {"eos_token": "1" * 10_000}, "truncate_prompt_tokens": 3}
    with pytest.raises(RequestError, match="more than twice what it is given"):
        job_of(model, user("a") * 2000, **fields)
    monkeypatch.setattr(templating, "FREE_CHARACTERS", 0)
    for document in ('"' * 10_000, [10**639] * 100, [1e-300 / 3] * 1000):
        assert prompt_of(model, user("a"), documents=[{"a": document}], **fields) == "111"


def test_an_sdks_role_is_read_as_people_type_it_and_never_dropped(tmp_path):
    model = model_with(tmp_path, "{% for m in messages if m.role in ('user', 'critic') %}{{ m.content }}{% endfor %}")
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(["User", " user.", "ｕｓｅｒ", "critic"])]
    assert model.codec.decode(wire.prepare(model, messages, None, None, SamplingParams()).prompt) == "0123"
    with pytest.raises(RequestError, match="does not show the role 'human'"):
        wire.prepare(model, [{"role": "human", "content": "a"}], None, None, SamplingParams())


def test_white_space_that_an_editor_left_in_a_template(tmp_path, capsys):
    clean = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n"
    assert prompt_of(model_with(tmp_path, clean + "\n  \n"), user("a")) == "a\n" and not capsys.readouterr().out
    assert prompt_of(model_with(tmp_path, clean.replace("}}", "}} ")), user("a")) == "a \n"
    assert "line 2 ends in spaces" in capsys.readouterr().out


def test_a_chat_of_more_tokens_than_are_ever_encoded_can_be_truncated(models, monkeypatch):
    for name, value in (("LONG_TEXT", 100), ("SLICE", 100), ("MOST_TOKENS", 1000)):
        monkeypatch.setattr(text, name, value)
    assert prompt_of(models["hermes"], user("1" * 5000), truncate_prompt_tokens=50).endswith("1111[assistant]")
