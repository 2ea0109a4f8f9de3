"""Disconnects, metrics, and a server from its start to its end."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil
import pytest

from latentserve import EngineError
from tests.injection import injected
from tests.serving.harness import (
    ANSWER,
    COMMAND,
    DEADLINE,
    ONE_THREAD,
    PROMPT,
    aborting,
    free_endpoint,
    is_running,
    pid_of,
    run,
    start_engine,
    wait_for,
)
from tests.text.vocabularies import write_checkpoint

from .harness import ENDLESS, KEY, NAME, Server, serving, user
from .probes import report_stalls_after, wait_for_file
from .templates import DEEPSEEK_V31


def test_leaving_a_stream_aborts_it(server):
    with aborting(server.engine), server.complete([PROMPT, "7"], stream=True, **ENDLESS) as stream:
        next(stream)


def test_leaving_before_a_whole_answer_aborts_it(server):
    body = json.dumps({"messages": user(PROMPT), "max_tokens": 2000, "ignore_eos": True})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    url, before = server.http.base_url, server.engine.stats().generated_tokens
    with aborting(server.engine), socket.create_connection((url.host, url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_for(lambda: server.engine.stats().generated_tokens > before)
    assert server.metrics()["latentserve_http_responses_total", "/v1/chat/completions", "499"] == 1


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    server.openai.models.retrieve(NAME)
    usage = server.complete("987654321", n=2, max_tokens=40).usage
    after, stats = server.metrics(), server.engine.stats()

    def gained(name, *labels):
        return after[f"latentserve_{name}", *labels] - before.get((f"latentserve_{name}", *labels), 0)

    assert gained("generated_tokens_total", "0") == usage.completion_tokens
    assert gained("prompt_tokens_total", "0") == 2 * usage.prompt_tokens
    assert gained("time_to_first_token_seconds_count") == gained("request_duration_seconds_bucket", "+Inf") == 2
    assert gained("inter_token_latency_seconds_count") == usage.completion_tokens - 2
    parts = gained("time_to_first_token_seconds_sum") + gained("inter_token_latency_seconds_sum")
    assert parts == pytest.approx(gained("request_duration_seconds_sum")) and parts > 0
    drafts = gained("accepted_draft_tokens_total", "0")
    assert drafts > 0 and drafts + gained("decode_steps_total", "0") == usage.completion_tokens - 2
    assert gained("http_responses_total", "/v1/completions", "200") == 1
    assert gained("http_responses_total", "/v1/models/{name}", "200") == 1
    assert (after["latentserve_up",], after["latentserve_kv_tokens", "0"]) == (1, stats.kv_tokens)
    assert (after["latentserve_paused",], after["latentserve_asleep",]) == (0, 0)


@pytest.mark.full
def test_metrics_have_the_experts_imbalance_and_do_not_wait_for_a_stuck_worker(tmp_path):
    with serving(tmp_path, DEEPSEEK_V31, dp=2) as server:
        engine = server.engine
        server.complete("987654321")
        worker = pid_of(engine)
        os.kill(worker, signal.SIGSTOP)
        try:
            metrics = server.metrics()
            assert metrics["latentserve_up",] == 1 and ("latentserve_expert_imbalance",) not in metrics
            assert server.http.get("/health").status_code == 200
        finally:
            os.kill(worker, signal.SIGCONT)
        shown = wait_for(lambda: server.metrics().get(("latentserve_expert_imbalance",)))
        assert shown == engine.expert_load().imbalance > 1
        engine.pause()
        assert server.metrics()["latentserve_paused",] == 1


def test_the_http_process_has_not_loaded_torch(server):
    def has_torch(role):
        [pid] = [each.pid for each in server.engine.stats().processes if each.role == role]
        return any("libtorch" in each.path for each in psutil.Process(pid).memory_maps())

    assert (has_torch("http"), has_torch("worker")) == (False, True)


def status_of(url):
    with contextlib.suppress(httpx.ConnectError):
        return httpx.get(url, timeout=DEADLINE).status_code


def test_from_start_up_through_a_full_queue_and_a_stall_to_a_failure(tmp_path):
    url = free_endpoint().replace("tcp", "http")
    with (
        injected(wait_for_file, path=tmp_path / "go"),
        injected(report_stalls_after, role="http", seconds=0.2),
        mock.patch.dict(os.environ, LATENTSERVE_API_KEY=KEY),
        ThreadPoolExecutor(1) as thread,
    ):
        options = {"max_queue": 2, "max_restarts": 0, "served_model_name": NAME}
        starting = thread.submit(start_engine, http_port=httpx.URL(url).port, **options)
        try:
            early = wait_for(lambda: starting.done() or status_of(f"{url}/health"))
            assert (status_of(f"{url}/ready"), status_of(f"{url}/version")) == (503, 200)
        finally:
            (tmp_path / "go").touch()
    with starting.result() as engine:
        server, pids = Server(engine, None), {each.role: each.pid for each in engine.stats().processes}
        assert (early, status_of(f"{url}/health"), status_of(f"{url}/v1/models")) == (503, 200, 401)
        stream = server.complete(PROMPT, n=2, stream=True, **ENDLESS)
        assert server.complete(PROMPT, temperature=0, user="another").choices[0].text == ANSWER
        os.kill(pids["worker"], signal.SIGSTOP)
        with pytest.raises(openai.RateLimitError):
            server.complete(PROMPT)
        wait_for(lambda: status_of(f"{url}/health") == 503)
        os.kill(pids["worker"], signal.SIGCONT)
        wait_for(lambda: status_of(f"{url}/health") == 200)
        os.kill(pids["worker"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match=r"worker 0 .* SIGKILL"):
            list(stream)
        wait_for(lambda: not is_running(pids["http"]))


@pytest.mark.full
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_sigterm_lets_an_open_stream_finish_and_sigkill_leaves_nothing(tmp_path, ending):
    flags = ["--device", "cpu", "--endpoint", f"ipc://{tmp_path}/s", "--http-port", "0", "--api-key", KEY]
    log, body = tmp_path / "log", {"prompt": PROMPT, "stream": True, "max_tokens": 500, "ignore_eos": True}
    with log.open("w") as output:
        command = [*COMMAND, "serve", "demo", *flags, "--drain-timeout", str(DEADLINE)]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | ONE_THREAD)
    try:
        url = wait_for(lambda: re.search(r"(http://\S+)/v1.*ready", log.read_text(), re.DOTALL))[1]
        children = {child.cmdline()[-2].rpartition(".")[2]: child for child in process.children()}
        client = httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=DEADLINE)
        with client, client.stream("POST", "/v1/completions", json=body) as stream:
            children["worker"].suspend()
            process.send_signal(ending)
            if ending == signal.SIGTERM:
                wait_for(lambda: status_of(f"{url}/health") == 503)
                assert client.post("/v1/completions", json=body).status_code == status_of(f"{url}/ready") == 503
                children["worker"].resume()
            *_, last, done = filter(None, stream.iter_lines())
        assert done == "data: [DONE]" and ('"length"' if ending == signal.SIGTERM else "launcher died") in last
        wait_for(lambda: not any(is_running(child.pid) for child in children.values()))
        assert KEY not in log.read_text() and "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def test_a_taken_port_is_refused_at_start_up():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(EngineError, match=r"HTTP cannot .* in use$"):
        start_engine(http_port=taken.getsockname()[1])


@pytest.mark.parametrize("key", ["", pytest.param("two secret words", marks=pytest.mark.full)])
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(key):
    with pytest.raises(EngineError, match=r"^--api-key must be") as refused:
        start_engine(http_port=0, api_key=key)
    assert "secret" not in str(refused.value)


@pytest.mark.full
def test_a_model_without_a_tokenizer_serves_token_ids_and_no_web_page(tmp_path):
    with (
        start_engine(write_checkpoint(tmp_path), http_port=0) as engine,
        httpx.Client(base_url=engine.http_url) as client,
    ):
        body = {
            "prompt": [0, 5],
            "max_tokens": 2,
            "logprobs": 0,
            "echo": True,
            "return_token_ids": True,
            "min_tokens": 2,
        }
        response = client.post("/v1/completions", json=body, headers={"origin": "null"})
        [choice] = response.json()["choices"]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in (0, 5, *choice["token_ids"])]
        assert "access-control-allow-origin" not in response.headers
        refused = client.post("/v1/chat/completions", json={"messages": user("a")})
        assert refused.status_code == 400 and "no tokenizer" in refused.text


@pytest.mark.full
def test_the_benchmark_runs():
    script = Path(__file__).parents[2] / "scripts" / "bench_http.py"
    result = run(sys.executable, script, "--connections", 64, "--tokens", 100, "--runs", 1)
    assert result.returncode == 0 and len(result.stdout.splitlines()) == 10, result.stderr
