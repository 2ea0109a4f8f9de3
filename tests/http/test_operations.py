"""What an operator sees: the request log, metrics, readiness, the version and the names."""

from importlib import metadata

import httpx
import pytest

from tests.serving.harness import ANSWER, GREEDY, PROMPT, aborting

from .harness import ENDLESS, NAME, user
from .probes import FAILING_SEED

CHAT = "/v1/chat/completions"


def test_a_request_has_one_line_with_its_id_and_no_text(server, logged):
    body = {"messages": user(PROMPT), "n": 2, "user": "ann\nstatus=500"}
    response = server.http.post(CHAT, json=body, headers={"x-request-id": "trace-1"})
    usage = response.json()["usage"]
    server.engine.generate(PROMPT, GREEDY)
    assert len(logged(route="zmq")) == 1  # the SDK's; the tokenizer wrote none for the request before it
    [line] = logged(id="trace-1")
    figures = line.figures
    assert response.headers["x-request-id"] == "trace-1"
    assert 0 <= figures.pop("queue_seconds") <= figures.pop("first_token_seconds") <= figures.pop("seconds")
    assert figures == {
        "id": "trace-1",
        "caller": "127.0.0.1/ann\nstatus=500",
        "route": CHAT,
        "status": 200,
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "generated_tokens": usage["completion_tokens"],
        "finish_reason": "stop",
    }
    assert line.getMessage().startswith('request id=trace-1 caller="127.0.0.1/ann\\nstatus=500" route=/v1/chat')


@pytest.mark.parametrize(
    ("fields", "headers", "status", "code"),
    [
        ({"temperature": -1}, {}, 400, "invalid"),
        ({"regex": "(secret"}, {}, 400, "invalid"),
        ({"max_tokens": 5000, "stream": True}, {}, 400, "context_length_exceeded"),
        ({"model": "secret"}, {}, 404, "model_not_found"),
        ({}, {"authorization": "Bearer secret"}, 401, "invalid_api_key"),
        ({}, {"authorization": "", "x-request-id": "secret" * 99}, 401, "invalid_api_key"),
    ],
)
def test_a_refusal_has_one_line_and_a_made_up_id(server, logged, fields, headers, status, code):
    response = server.http.post(CHAT, json={"messages": user("secret")} | fields, headers=headers)
    [line] = logged(id=response.headers["x-request-id"])
    assert (line.figures["status"], line.figures["code"]) == (status, code)
    assert "secret" not in line.getMessage() and "finish_reason" not in line.figures


def test_streams_that_are_left_or_fail_are_logged_and_counted(server, logged):
    before = server.metrics()
    with aborting(server.engine), server.complete(PROMPT, stream=True, user="left", **ENDLESS) as stream:
        next(stream)
    assert logged(caller="127.0.0.1/left", finish_reason="abort")[0].figures["generated_tokens"] > 0
    failing = {"prompt": PROMPT, "regex": "[a-z ]{99}", "seed": FAILING_SEED, "stream": True, "user": "failed"}
    assert '"error"' in server.http.post("/v1/completions", json=failing).text
    assert logged(caller="127.0.0.1/failed", finish_reason="error")[0].figures["code"] == "failed"
    usage = server.complete(["1", PROMPT], max_tokens=3, extra_body={"ignore_eos": True}).usage
    gained = {key: value - before.get(key, 0) for key, value in server.metrics().items()}
    reasons = {key[1]: value for key, value in gained.items() if key[0] == "latentserve_requests_finished_total"}
    assert reasons == {"stop": 0, "length": 2, "abort": 1, "error": 1}
    assert gained["latentserve_request_prompt_tokens_sum",] == usage.prompt_tokens
    assert [gained["latentserve_request_generated_tokens_bucket", most] for most in ("2.0", "5.0")] == [0, 2]


def test_queue_time_is_the_wait_for_a_row(tight):
    before = tight.metrics()
    tight.complete(["1"] * 16, max_tokens=30, extra_body={"ignore_eos": True})  # four rounds on four rows
    gained = {key[0]: value - before.get(key, 0) for key, value in tight.metrics().items()}
    first_token = gained["latentserve_time_to_first_token_seconds_sum"]
    assert gained["latentserve_request_queue_time_seconds_count"] == 16
    assert first_token / 2 < gained["latentserve_request_queue_time_seconds_sum"] < first_token


def test_text_is_logged_when_asked_for(tight, logged):
    tight.chat(user(PROMPT), user="text")
    [line] = logged(caller="127.0.0.1/text")
    assert line.figures["prompt"].endswith(PROMPT) and line.figures["answer"] == ANSWER


@pytest.mark.parametrize(("stop", "go", "word"), [("pause", "resume", "paused"), ("sleep", "wake", "asleep")])
def test_a_halted_engine_is_healthy_and_not_ready(tight, stop, go, word):
    with httpx.Client(base_url=tight.engine.http_url) as keyless:
        getattr(tight.engine, stop)()
        try:
            ready, health = keyless.get("/ready"), keyless.get("/health")
        finally:
            getattr(tight.engine, go)()
        assert (ready.status_code, health.status_code, keyless.get("/ready").status_code) == (503, 200, 200)
        assert word in ready.text


def test_the_version_and_sglangs_probe_are_open_and_the_stats_need_the_key(server):
    url = server.engine.http_url
    assert httpx.get(f"{url}/health_generate").status_code == 200
    assert httpx.get(f"{url}/version").json() == {"version": metadata.version("latentserve")}
    assert httpx.get(f"{url}/stats").status_code == 401
    assert server.http.get("/stats").json()["stats"]["kv_tokens"] == server.engine.stats().kv_tokens


def test_each_served_name_is_listed_and_answers_as_itself(tight):
    assert [model.id for model in tight.openai.models.list()] == [NAME, "alias"]
    assert tight.openai.models.retrieve("alias").id == "alias"
    for asked, named in ((NAME, NAME), ("alias", "alias"), (None, NAME)):
        assert tight.http.post(CHAT, json={"model": asked, "messages": user("1")}).json()["model"] == named
