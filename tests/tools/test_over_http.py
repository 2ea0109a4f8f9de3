"""`status` and `bench --endpoint` with a URL: on our server, and on one that has only OpenAI's own fields."""

import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from latentserve import EngineError, RequestError
from tests.serving.harness import GREEDY, PROMPT, start_engine

from .harness import latentserve, run_here, write_lines
from .hub import running

KEY = "open-sesame"
SMALL = "--requests=6", "--prompt-tokens=30", "--output-tokens=12"


@pytest.fixture(scope="module")
def server():
    with start_engine(http_port=0, api_key=KEY, served_model_name=["first", "second"], draft_tokens=2) as engine:
        yield engine


@pytest.fixture
def bench(tmp_path):
    def bench(url, *flags):
        """The results, and the prompt and output tokens that they are rates of."""
        run_here("bench", "--endpoint", url, "--json", tmp_path / "out.json", *flags)
        results = json.loads((tmp_path / "out.json").read_text())["results"]
        return results, [round(results[name] * results["seconds"]) for name in ("prompt_tok_s", "output_tok_s")]

    return bench


def test_status_is_the_same_through_either_address(server):
    server.generate(PROMPT, GREEDY)
    flags = "--json", "--interval=0.01"
    by_url = json.loads(latentserve("status", f"{server.http_url}/v1/", "--api-key", KEY, *flags).stdout)
    by_socket = json.loads(latentserve("status", server.endpoint, *flags).stdout)
    same = "state", "model", "generated_tokens", "processes", "replicas", "expert_load"
    assert by_url["generated_tokens"] and by_url["expert_load"]
    assert [by_url[name] for name in same] == [by_socket[name] for name in same]


def test_bench_counts_what_our_server_generates(server, bench, tmp_path, capsys):
    results, counted = bench(server.http_url, "--api-key", KEY, "--model=second", *SMALL)
    assert counted == [180, 72] and results["inter_token_p99_ms"] > 0 and not capsys.readouterr().err
    lines = [{"messages": [{"role": "user", "content": PROMPT}]}, {"prompt": PROMPT, "n": 2, "max_tokens": 40}]
    counted = bench(server.http_url, "--api-key", KEY, "--input", write_lines(tmp_path / "in.jsonl", lines))[1]
    assert counted[1] == 3 * len(server.generate(PROMPT, GREEDY).token_ids)  # drafts put several in a chunk


def test_what_goes_wrong_is_named(server, bench):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for command in (["status"], ["bench", "--endpoint"]):
            with pytest.raises(EngineError, match="cannot reach"):
                run_here(*command, closed)
            with pytest.raises(EngineError, match=r"401.*--api-key"):
                run_here(*command, server.http_url)
            with pytest.raises(EngineError, match="like http://HOST:PORT"):
                run_here(*command, server.http_url.removeprefix("http://"))
    with pytest.raises(EngineError, match=r"404.*third"):
        bench(server.http_url, "--api-key", KEY, "--model=third")
    with pytest.raises(RequestError, match="context of 2048"):
        bench(server.http_url, "--api-key", KEY, "--prompt-tokens=3000")


class Strict(BaseHTTPRequestHandler):
    """Chat alone, with no extension. A chunk holds two tokens, and the usage comes last."""

    def do_GET(self):
        self.answer(*((200, '{"data": [{"id": "plain"}]}') if self.path == "/api/v1/models" else (404, "<html>")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        options = body.get("stream_options", {})
        known = {"model", "messages", "stream", "stream_options", "max_tokens", "temperature", "include_usage"}
        if self.path != "/api/v1/chat/completions" or body["model"] != "plain":
            return self.answer(404, "<html>")
        if unknown := {*body, *options} - known:
            return self.answer(400, json.dumps({"error": {"message": f"unknown: {unknown}"}}))
        text, tokens = body["messages"][0]["content"], body["max_tokens"]
        chunks = [
            {"choices": [{"delta": delta}]} for delta in [{"role": "assistant"}, *[{"content": "a b"}] * (tokens // 2)]
        ]
        if text == "fail":
            chunks.append({"error": {"message": "out of\nmemory"}})
        elif text != "cut":
            chunks.append({"choices": [{"delta": {}, "finish_reason": "length"}]})
            chunks.append({"choices": [], "usage": {"prompt_tokens": len(text.split()), "completion_tokens": tokens}})
        self.answer(200, ": hello\r\n\r\n" + "".join(f"data:{json.dumps(each)}\r\n\r\n" for each in chunks))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def strict():
    with running(ThreadingHTTPServer(("127.0.0.1", 0), Strict)) as server:
        yield f"http://127.0.0.1:{server.server_port}/api/v1"


def test_bench_on_a_server_without_extensions(strict, bench, capsys):
    assert bench(strict, *SMALL)[1] == [180, 72]
    notes = capsys.readouterr().err
    assert all(lack in notes for lack in ("no completions", "no token ids", "ignore_eos")) and "usage" not in notes
    with pytest.raises(EngineError, match="not a latentserve server"):
        run_here("status", strict)


@pytest.mark.parametrize(("text", "reason"), [("fail", "out of memory"), ("cut", "the stream ended without")])
def test_a_broken_stream_is_no_result(strict, bench, tmp_path, text, reason):
    with pytest.raises(RequestError, match=f"1 of 2 requests were refused. The first: line 2: {reason}"):
        bench(strict, "--input", write_lines(tmp_path / "in.jsonl", ["fine", text]), "--output-tokens=4")
