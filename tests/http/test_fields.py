"""The fields that users of vLLM, SGLang and OpenAI send, and the same bodies as lines of a batch file."""

import json
import re

import psutil
import pytest

from tests.serving.harness import ANSWER, PROMPT
from tests.tools.harness import run_here, write_lines

from .harness import SWITCH, TOKENIZER, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FLAG = {"type": "boolean"}
YES_OR_NO = 'root ::= ("yes" | "no") "!"'


def post(server, route=CHAT, **fields):
    given = {"messages": user(PROMPT)} if route == CHAT else {"prompt": PROMPT}
    return server.http.post(route, json=given | {"max_tokens": 40} | fields)


def text_of(server, route=CHAT, **fields):
    response = post(server, route, **fields)
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    return choice["message"]["content"] if route == CHAT else choice["text"]


def test_hints_neutral_values_and_unused_template_arguments_change_nothing(server):
    fields = {
        "store": True,
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "two"},
        "prompt_cache_retention": "24h",
        "request_id": "a",
        "length_penalty": 1.0,
        "echo": False,
        "spaces_between_special_tokens": True,
        "separate_reasoning": True,
        "bad_words": [],
        "thinking_token_budget": -1,
        "priority": 3,
        "chat_template_kwargs": {"enable_thinking": True, "colour": "red"},
    }
    assert text_of(server, **fields) == ANSWER


def test_a_field_that_a_route_lacks_passes_at_its_neutral_value(server):
    assert text_of(server, COMPLETIONS, continue_final_message=False, mcp_servers=[]) == ANSWER
    neutral = {"skip_special_tokens": True, "include_stop_str_in_output": False}
    assert server.http.post("/detokenize", json={"tokens": []} | neutral).json() == {"prompt": ""}


def test_a_count_may_have_a_point_and_a_tool_may_lack_its_type(server):
    assert text_of(server, max_tokens=2.0) == "one thousand" and post(server, max_tokens=2.5).status_code == 400
    untyped = [{"function": SWITCH["function"]}]
    assert server.prompt_of(user("1"), tools=untyped) == server.prompt_of(user("1"), tools=[SWITCH])


def test_an_operator_can_have_fields_ignored_at_any_depth(server, tight, tmp_path):
    fields = {"colour": "red", "thinking": {"type": "disabled", "keep": "all"}}
    assert [post(server, **{name: value}).json()["error"]["param"] for name, value in fields.items()] == [
        "colour",
        "thinking.keep",
    ]
    fields["stop_token_ids"] = TOKENIZER.encode("one", add_special_tokens=False).ids
    assert text_of(tight, **fields) == ANSWER
    [result] = results_of(tight, tmp_path, [{"url": CHAT, "body": {"messages": user(PROMPT)} | fields}])
    assert result["response"]["body"]["choices"][0]["message"]["content"] == ANSWER
    cached = {"type": "function", "function": SWITCH["function"] | {"cache_control": {"type": "ephemeral"}}}
    assert tight.prompt_of(user("1"), tools=[cached]) == tight.prompt_of(user("1"), tools=[SWITCH])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": FLAG}, "true|false"),
        ({"guided_json": json.dumps(FLAG), "response_format": {"type": "text"}}, "true|false"),
        ({"structured_outputs": {"json": FLAG, "disable_any_whitespace": True}}, "true|false"),
        ({"guided_regex": "[A-Z]{3}", "guided_decoding_backend": "xgrammar"}, "[A-Z]{3}"),
        ({"structured_outputs": {"regex": "[A-Z]{3}"}}, "[A-Z]{3}"),
        ({"guided_choice": ['a.*"\\\n\x7f語']}, re.escape('a.*"\\\n\x7f語')),
        ({"structured_outputs": {"choice": ["one", "one thousand two", "", "nine"]}}, "one thousand two"),
        ({"guided_grammar": YES_OR_NO}, "(yes|no)!"),
        ({"ebnf": YES_OR_NO}, "(yes|no)!"),
        ({"structured_outputs": {"grammar": 'start: "yes" "!"'}}, "yes!"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_every_form_of_structured_output(server, fields, pattern):
    assert all(re.fullmatch(pattern, text_of(server, route, **fields)) for route in (CHAT, COMPLETIONS))


def test_the_fields_that_limit_tokens_and_shape_the_text(server):
    nine = TOKENIZER.token_to_id("nine")
    assert text_of(server, allowed_token_ids=[nine], max_tokens=2) == "ninenine"
    assert "thousand" not in text_of(server, bad_words=["thousand"])
    assert text_of(server, stop="two", include_stop_str_in_output=True) == "one thousand two"
    assert text_of(server, allowed_token_ids=[0], max_tokens=1, skip_special_tokens=False) == "<|begin|>"


def test_a_prompt_is_truncated_from_the_left(server):
    kept = TOKENIZER.encode("56").ids
    response = post(server, COMPLETIONS, prompt=[30] * 3000 + kept, truncate_prompt_tokens=len(kept), echo=True).json()
    assert (response["choices"][0]["text"], response["usage"]["prompt_tokens"]) == ("<|begin|>56fifty-six", len(kept))
    usage = post(server, messages=user("1" * 200_000), truncate_prompt_tokens=-1, max_tokens=2).json()["usage"]
    assert usage["prompt_tokens"] == 2048 - 2


def test_only_the_same_salt_shares_a_prefix(server):
    usages = [post(server, messages=user("7" * 200), cache_salt=salt, max_tokens=1).json()["usage"] for salt in "aba"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


def test_prompt_logprobs_have_vllms_shape_and_the_values_of_an_echo(server):
    echoed = post(server, COMPLETIONS, echo=True, logprobs=2, max_tokens=0).json()["choices"][0]["logprobs"]
    in_chat = post(server, prompt_logprobs=2).json()["prompt_logprobs"]
    in_choice = post(server, COMPLETIONS, prompt_logprobs=2).json()["choices"][0]["prompt_logprobs"]
    for first, *rest in (in_chat, in_choice):
        assert first is None
        for token, entries, best in zip(
            TOKENIZER.encode(PROMPT).ids[1:], rest, echoed["top_logprobs"][1:], strict=True
        ):
            assert next(iter(entries)) == str(token) and {1, 2} <= {each["rank"] for each in entries.values()}
            assert {each["decoded_token"]: each["logprob"] for each in entries.values()} == pytest.approx(
                best, abs=1e-3
            )


@pytest.mark.parametrize(
    ("route", "fields", "status", "param"),
    [
        (CHAT, {"reasoning_effort": "vast"}, 400, "reasoning_effort"),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": -5}}, 400, "thinking.budget_tokens"),
        (CHAT, {"guided_regex": "(a"}, 400, "guided_regex"),
        (CHAT, {"guided_regex": "a", "guided_json": FLAG}, 400, "guided_regex"),
        (CHAT, {"guided_choice": []}, 400, "guided_choice"),
        (CHAT, {"guided_grammar": "root ::= ("}, 400, "guided_grammar"),
        (CHAT, {"structured_outputs": {"grammar": "start: absent"}}, 400, "structured_outputs"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, 400, "structured_outputs.structural_tag"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, 400, "add_generation_prompt"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, 400, "prompt_logprobs"),
        (CHAT, {"length_penalty": 2}, 400, "length_penalty"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["x"]}]}, 400, "messages[0].images"),
        (CHAT, {"messages": user("") * 16385}, 400, "messages"),
        (CHAT, {"tools": [SWITCH] * 2049}, 400, "tools"),
        (COMPLETIONS, {"prompt": [[5] * 1000] * 30, "echo": True, "logprobs": 100}, 413, "echo"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field(server, route, fields, status, param):
    response = post(server, route, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_many_prompts_with_many_biases_are_refused_before_they_multiply(server):
    [http] = [psutil.Process(each.pid) for each in server.engine.stats().processes if each.role == "http"]
    before = http.memory_info().rss, server.engine.stats().prompt_tokens
    response = post(server, COMPLETIONS, prompt=["1"] * 4096, logit_bias=dict.fromkeys(map(str, range(20_000)), 1))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "logit_bias")
    assert http.memory_info().rss - before[0] < 50 << 20 and server.engine.stats().prompt_tokens == before[1]


BODIES = [
    (CHAT, {"messages": user(PROMPT), "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 3, "n": 2}),
    (CHAT, {"messages": user(PROMPT), "tools": [SWITCH], "tool_choice": SWITCH, "model": "numbers/demo"}),
    (CHAT, {"messages": user("1"), "reasoning_effort": "low", "thinking_token_budget": 2, "guided_json": FLAG}),
    (COMPLETIONS, {"prompt": "9", "ignore_eos": True, "logit_bias": {"296": 100}}),
    (COMPLETIONS, {"prompt": PROMPT, "echo": True, "logprobs": 1, "add_special_tokens": False, "max_tokens": 2}),
    (COMPLETIONS, {"prompt": ["5", "6"], "n": 2, "prompt_logprobs": 0}),
]


def comparable(value):
    """Without what differs between two runs."""
    if isinstance(value, dict):
        varying = ("id", "created", "model", "prompt_tokens_details")
        return {key: comparable(each) for key, each in value.items() if key not in varying}
    if isinstance(value, float):
        return pytest.approx(value, abs=1e-3)
    return list(map(comparable, value)) if isinstance(value, list) else value


def results_of(server, folder, lines, *flags):
    files = "--input", write_lines(folder / "in.jsonl", lines), "--output", folder / "out.jsonl"
    run_here("generate", server.engine.endpoint, *files, *flags)
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_a_line_in_openais_form_gets_the_response_of_http(server, tmp_path):
    lines = [
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body} for at, (url, body) in enumerate(BODIES)
    ]
    results = results_of(server, tmp_path, lines)
    for line, result in zip(lines, results, strict=True):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
            line["custom_id"],
            None,
            200,
        )
        assert comparable(result["response"]["body"]) == comparable(
            server.http.post(line["url"], json=line["body"]).json()
        )
    assert results_of(server, tmp_path, lines) == results  # each has a new id if it runs again


def test_a_plain_line_means_what_its_body_means_over_http(server, tmp_path):
    results = results_of(server, tmp_path, [{"max_tokens": 120} | body for _, body in BODIES[:-1]])
    for (url, body), result in zip(BODIES, results, strict=False):
        response = server.http.post(url, json={"max_tokens": 120} | body).json()
        choice = response["choices"][0]
        assert (result["finish_reason"], result["prompt_tokens"]) == (
            choice["finish_reason"],
            response["usage"]["prompt_tokens"],
        )
        if url == COMPLETIONS:
            assert result["text"] == choice["text"]
            continue
        message = choice["message"]
        assert (result.get("reasoning"), result.get("content") or None) == (
            message.get("reasoning"),
            message["content"],
        )
        assert [call["arguments"] for call in result.get("tool_calls", ())] == [
            call["function"]["arguments"] for call in message.get("tool_calls", ())
        ]
