"""The blocking client, and the embedded engine as one."""

import inspect
import signal
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from latentserve import AsyncClient, Client, EngineError, RequestError, SamplingParams
from latentserve.demo import in_words
from latentserve.launch.nodes.embedded import TorchrunEngine

from .harness import ANSWER, ENDLESS, GREEDY, PROMPT, aborting, free_endpoint, is_idle, replace, run, wait_for


@pytest.fixture
def client(engine):
    with Client(engine.endpoint) as client:
        client.wait_ready(timeout=60)
        yield client


def test_text_ids_arrays_and_chat_give_the_same_answer(client, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    outputs = [client.generate(prompt, GREEDY) for prompt in (PROMPT, ids, tuple(ids), np.array(ids))]
    outputs.append(client.chat([{"role": "user", "content": PROMPT}], GREEDY))
    outputs.append(client.generate(PROMPT, SamplingParams(temperature=np.float32(0), n=np.int64(1))))
    assert {(output.text, output.prompt_tokens) for output in outputs} == {(ANSWER, len(ids))}
    assert "".join(delta.text for delta in client.stream_chat([{"role": "user", "content": PROMPT}], GREEDY)) == ANSWER


def test_deltas_join_to_the_output(client):
    params = replace(GREEDY, logprobs=2, prompt_logprobs=0)
    whole, deltas = client.generate(PROMPT, params), list(client.stream(PROMPT, params))
    assert [delta.finish_reason for delta in deltas] == [None] * (len(whole.token_ids) - 1) + ["stop"]
    assert "".join(delta.text for delta in deltas) == ANSWER
    for field in ("token_ids", "logprobs", "top_logprobs", "prompt_logprobs"):
        assert [item for delta in deltas for item in getattr(delta, field) or ()] == getattr(whole, field)


def test_leaving_the_loop_aborts(client):
    with aborting(client):
        for _ in client.stream(PROMPT, replace(ENDLESS, n=3)):
            stats = client.stats()
            assert stats.running and stats.kv_tokens_in_use
            break


def test_ctrl_c_aborts_a_call_and_the_client_goes_on(client):
    before = client.stats().generated_tokens

    def interrupt():
        wait_for(lambda: client.stats().generated_tokens > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with aborting(client), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            client.generate(PROMPT, ENDLESS)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert client.generate(PROMPT, GREEDY).text == ANSWER


def test_closing_aborts_open_calls_and_refuses_new_ones(engine, client):
    with ThreadPoolExecutor() as pool, aborting(engine):
        blocked = pool.submit(client.generate, PROMPT, ENDLESS)
        stream = client.stream(PROMPT, ENDLESS)
        next(stream)
        wait_for(lambda: engine.stats().running == 2)
        client.close()
    for call in (blocked.result, lambda: list(stream), client.stats, lambda: list(client.stream(PROMPT))):
        with pytest.raises(EngineError, match="closed"):
            call()


def test_a_client_killed_mid_stream_has_its_request_aborted(engine):
    script = f"""
import os
from latentserve import Client, SamplingParams
for _ in Client({engine.endpoint!r}).stream("1", {ENDLESS}):
    os.kill(os.getpid(), 9)
"""
    with aborting(engine):
        assert run(sys.executable, "-c", script).returncode == -signal.SIGKILL


def test_the_blocking_clients_have_the_methods_of_the_async_one():
    names = {name for name in vars(AsyncClient) if not name.startswith("_")}
    for name in names:
        theirs, ours = (inspect.signature(getattr(kind, name)) for kind in (AsyncClient, Client))
        assert ours.parameters == theirs.parameters and not inspect.iscoroutinefunction(getattr(Client, name))
    assert names - set(dir(TorchrunEngine)) == {"wait_ready", "stream", "stream_chat"}


def test_a_batch_keeps_its_order_and_shows_progress_on_request(client, capsys):
    numbers = [987654321, 5, 70012, 13]
    assert [output.text for output in client.generate_batch(map(str, numbers), GREEDY)] == list(map(in_words, numbers))
    assert client.generate_batch([]) == []
    assert capsys.readouterr().err == ""
    outputs = client.generate_batch([PROMPT] * 3, [replace(GREEDY, max_tokens=n) for n in (3, 1, 2)], progress=True)
    assert [len(output.token_ids) for output in outputs] == [3, 1, 2]
    assert "3/3" in capsys.readouterr().err


def test_a_refused_prompt_is_named_and_ends_its_batch(client):
    before = client.stats().generated_tokens
    with pytest.raises(RequestError, match=r"prompt: .*number 2 "):
        client.generate_batch([PROMPT, PROMPT, ""], ENDLESS)
    wait_for(lambda: is_idle(client.stats()))
    assert client.stats().generated_tokens - before < ENDLESS.max_tokens


def test_threads_share_a_client_and_clients_share_an_engine(engine, client):
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(
            lambda number: (engine, client)[number % 2].generate(str(number), GREEDY).text, range(100, 124)
        )
        assert list(texts) == [in_words(number) for number in range(100, 124)]


@pytest.mark.full
def test_3000_requests_on_one_client(client):
    tokens = [2 + index % 500 for index in range(3000)]
    outputs = client.generate_batch([[0]] * 3000, [replace(GREEDY, max_tokens=1, logit_bias={t: 100}) for t in tokens])
    assert [output.token_ids for output in outputs] == [[token] for token in tokens]


def test_stats_count_tokens(client):
    wait_for(lambda: not client.stats().stalled_seconds)  # a request that stopped can leave a step in flight
    before, params = client.stats(), replace(ENDLESS, max_tokens=3)
    assert [client.generate([401] * 40, params).cached_tokens for _ in range(2)] == [0, 32]
    after = client.stats()
    fields = ("prompt_tokens", "cached_tokens", "generated_tokens")
    assert [getattr(after, field) - getattr(before, field) for field in fields] == [80, 32, 6]
    assert (after.model, after.vocab_size, after.max_model_len, after.kv_tokens) == ("demo", 512, 2048, 2048)
    assert is_idle(after)
    assert (after.steps - before.steps, after.restarts, after.stalled_seconds) == (6, 0, 0)
    assert after.first_tokens - before.first_tokens == 2 and after.first_token_seconds > before.first_token_seconds
    assert (after.tp, after.ep, after.device, after.dtype) == (1, 1, "cpu", "float32")


def test_only_workers_load_torch(engine):
    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    engine.chat([{"role": "user", "content": PROMPT}], GREEDY)
    loaded = {process.role: has_torch(process.pid) for process in engine.stats().processes}
    assert loaded == {"tokenizer": False, "scheduler": False, "worker": True}
    script = f"""
import sys
from latentserve import AsyncClient, Client
from latentserve.launch.cli.main import main
Client({engine.endpoint!r}).generate_batch(["1"], progress=True)
sys.argv[1:] = ["generate", {engine.endpoint!r}, "7"]
main()
print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", script).stdout == "seven\nFalse\n"


def test_no_server():
    endpoint = free_endpoint()
    with Client(endpoint, connect_timeout=0.1) as client:
        for call in (lambda: client.wait_ready(timeout=0.1), client.stats, lambda: list(client.stream(PROMPT))):
            with pytest.raises(EngineError, match=f"no engine .*{endpoint}"):
                call()


@pytest.mark.parametrize(
    "endpoint", ["127.0.0.1:1", "http://127.0.0.1:1", "tcp://127.0.0.1", "inproc://a", "", 1, None]
)
def test_a_bad_address(endpoint):
    with pytest.raises(EngineError, match="tcp://HOST:PORT"), Client(endpoint) as client:
        client.stats()


def test_the_example(engine):
    result = run(sys.executable, Path(__file__).parents[2] / "examples" / "client.py", engine.endpoint)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(in_words(number) in result.stdout for number in (1234, 987654321, 7, 42, 2048))


def test_a_listener_that_hangs_up_may_want_a_secret():
    """That can be all that a client without the secret sees of a server with one."""
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        try:
            with Client(f"tcp://127.0.0.1:{listener.server_address[1]}", connect_timeout=1, secret="") as client:
                for call in (client.stats, lambda: client.wait_ready(timeout=0.1)):
                    with pytest.raises(EngineError, match=r"no engine .* hangs up.*LATENTSERVE_SECRET"):
                        call()
        finally:
            listener.shutdown()
