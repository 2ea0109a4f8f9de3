"""What one client or request does wrong, or too much of, stays its own trouble."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from latentserve import AsyncClient, Client, EngineError, RequestError
from latentserve.demo import CHECKPOINT, in_words
from latentserve.runtime.tokenizer.quota import Quota
from latentserve.runtime.tokenizer.text import TextCodec

from .faults import GATED, Faults
from .harness import ANSWER, DEADLINE, ENDLESS, GREEDY, PROMPT, is_idle, replace, start_engine, wait_for
from .wire import WireClient, joined

QUEUE, ROWS, NAN_TOKEN = 16, 2, 500
LONG_TEXT = GATED + "." * 10_000
FOREVER = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = shutil.copytree(CHECKPOINT, tmp_path_factory.mktemp("model") / "demo")
    tensors = load_file(CHECKPOINT / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    with Faults(tmp_path_factory.mktemp("faults")).planted(backlog_bytes=50_000) as faults:
        engine = start_engine(folder, max_queue=QUEUE, max_running=ROWS, max_step_tokens=32, page_size=4)
    with engine:
        yield engine, faults


@pytest.fixture
def faults(rig):
    return rig[1]


@pytest.fixture
def engine(rig):
    """After each test all pages are back, and so is the whole queue."""
    engine, faults = rig
    yield engine
    faults.clear()
    wait_for(lambda: is_idle(engine.stats()))
    assert len(engine.generate("7", replace(GREEDY, n=QUEUE, max_tokens=1)).samples) == QUEUE


@pytest.mark.parametrize("fields", [{}, {"n": 2, "temperature": 1}, {"max_tokens": 0, "prompt_logprobs": 0}], ids=str)
def test_non_finite_logits_fail_their_request_alone_and_leave_no_page(engine, fields):
    params = replace(ENDLESS, max_tokens=24)
    expected, bystander = engine.generate(PROMPT, params).token_ids, engine.stream(PROMPT, params)
    first, stem = next(bystander), [9] * 8
    with pytest.raises(RequestError, match=r"^logits: .*NaN") as failure:
        engine.generate([*stem, NAN_TOKEN, *[9] * 50], replace(GREEDY, **fields))
    assert failure.value.code == "failed"
    assert [token for delta in (first, *bystander) for token in delta.token_ids] == expected
    assert engine.generate([*stem, 9], replace(GREEDY, max_tokens=1)).cached_tokens == 0


def test_non_finite_logits_end_a_stream_that_has_begun(engine):
    stream = engine.stream(PROMPT, replace(GREEDY, logit_bias={NAN_TOKEN: 100}))
    assert next(stream).token_ids == [NAN_TOKEN]
    with pytest.raises(RequestError, match=r"^logits: "):
        next(stream)


def test_a_full_queue_refuses_the_flood_and_serves_the_others_first(engine, faults):
    engine.pause()  # or both steps in flight could be planned before the second request has come
    faults.set(rank0="stuck device")
    with WireClient(engine.endpoint) as flood, WireClient(engine.endpoint) as other:
        params = {"temperature": 0, "max_tokens": 3}
        requests = [flood.ask("Generate", prompt=PROMPT, params=params) for _ in range(3 * QUEUE)]
        flood.stats()
        engine.resume()
        assert [flood.is_open(request) for request in requests] == [True] * QUEUE + [False] * 2 * QUEUE
        late = other.ask("Generate", prompt=PROMPT, params=FOREVER, stream=True)
        assert other.stats()["waiting"] == QUEUE + 1 - ROWS
        faults.clear()
        finals = [reply for request in requests for reply in flood.result(request)]
        other.stats()
        assert len(other.replies[late]) > 2 * QUEUE  # it has had a row for most of the flood's steps
    assert [reply.get("finish_reason") or reply["code"] for reply in finals] == ["length"] * QUEUE + [
        "busy"
    ] * 2 * QUEUE
    assert "--max-queue" in finals[-1]["reason"]


def test_floods_together_stay_under_twice_the_quota_and_leave_room():
    quota, held = Quota(1000, "samples"), []
    for client in (b"a", b"b", b"c"):
        held.append(0)
        with pytest.raises(RequestError, match="queue: it is full"):
            while True:
                quota.check(client, 1)
                quota.add(client, 1)
                held[-1] += 1
    assert held == [1000, 500, 250]


def test_a_batch_may_be_larger_than_the_queue(engine):
    numbers = range(3 * QUEUE)
    assert [output.text for output in engine.generate_batch(map(str, numbers), GREEDY)] == list(map(in_words, numbers))


def test_more_samples_than_the_queue_holds_are_too_large(engine):
    with pytest.raises(RequestError, match=r"^n: .*--max-queue") as refusal:
        engine.generate(PROMPT, replace(GREEDY, n=QUEUE + 1))
    assert refusal.value.code == "too_large"


def test_a_client_that_stops_reading_gets_all_up_to_a_refusal(engine):
    params, before = FOREVER | {"logprobs": 128}, engine.stats().generated_tokens
    with WireClient(engine.endpoint, rcvhwm=1, heartbeat_ivl=100, heartbeat_timeout=1000 * DEADLINE) as reader:
        request = reader.ask("Generate", prompt=PROMPT, params=params, stream=True)
        wait_for(lambda: engine.stats().generated_tokens > before)
        assert engine.generate(PROMPT, GREEDY).text == ANSWER
        wait_for(lambda: is_idle(engine.stats()))
        generated, prompt_tokens = engine.stats().generated_tokens, engine.stats().prompt_tokens
        more = reader.ask("Generate", prompt=PROMPT, params=params)
        wait_for(lambda: engine.stats().prompt_tokens > prompt_tokens and is_idle(engine.stats()))
        assert engine.stats().generated_tokens < generated + 10, "it went on sending, and was served"
        assert reader.result(more)[0]["reason"].startswith("backlog: ")
        *deltas, refusal = reader.result(request)
        assert refusal["reason"].startswith("backlog: ")
        assert (
            joined(deltas, "token_ids") == engine.generate(PROMPT, replace(ENDLESS, max_tokens=len(deltas))).token_ids
        )
        assert joined(reader.result(reader.ask("Generate", prompt=PROMPT, params={"temperature": 0})), "text") == ANSWER


def test_long_texts_wait_for_their_encoding_beside_other_requests(engine, faults):
    faults.set(gate="shut")
    with WireClient(engine.endpoint) as wire:
        requests = [wire.ask("Generate", prompt=LONG_TEXT, params={"temperature": 0, "n": 2}) for _ in range(5)]
        refused = wire.ask("Generate", prompt=LONG_TEXT, params={"top_p": 2})
        assert wire.stats()["running"] == 0
        assert engine.generate(PROMPT, GREEDY).text == ANSWER
        with pytest.raises(RequestError, match="maximum context length"):  # another client's long text has a thread
            engine.generate("1" * 10_000)
        for request in (requests[0], requests[-1]):  # one on a thread, one waiting for it
            wire.abort(request)
            assert [reply["finish_reason"] for reply in wire.result(request)] == ["abort"] * 2
        faults.clear()
        assert [joined(wire.result(request), "text", index=1) for request in requests[1:-1]] == ["seven"] * 3
        assert wire.result(refused)[0]["reason"].startswith("top_p: ")


def test_encoding_lets_other_threads_run():
    thread, turns = threading.Thread(target=TextCodec(CHECKPOINT, print).encode, args=("12 one " * 100_000,)), 0
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 10


def test_a_call_that_outlasts_its_timeout_is_aborted(engine, faults):
    faults.set(rank0="stuck device")
    chat = [{"role": "user", "content": PROMPT}]
    for call in (
        lambda timeout: engine.generate(PROMPT, ENDLESS, timeout=timeout),
        lambda timeout: engine.chat(chat, ENDLESS, timeout=timeout),
        lambda timeout: engine.generate_batch([PROMPT] * 3, ENDLESS, timeout=timeout),
        lambda timeout: list(engine.stream(PROMPT, ENDLESS, timeout=timeout)),
    ):
        with pytest.raises(TimeoutError, match=r"timeout of 0\.05 s"):
            call(0.05)
        with pytest.raises(RequestError, match=r"^timeout: "):
            call(float("nan"))
        wait_for(lambda: is_idle(engine.stats()))
    assert engine.stats().stalled_seconds > 0.1
    faults.clear()
    assert engine.generate(PROMPT, GREEDY, timeout=DEADLINE).text == ANSWER


def test_a_timeout_aborts_a_stream_that_nobody_reads_and_bounds_the_wait_for_a_server(engine, faults, tmp_path):
    async def main():
        async with AsyncClient(engine.endpoint) as client, AsyncClient(f"ipc://{tmp_path}/none") as lost:
            with pytest.raises(TimeoutError):
                await lost.stats(timeout=0.05)
            stream = client.stream(PROMPT, ENDLESS, timeout=1)
            with pytest.raises(TimeoutError):
                await anext(stream)
                while not is_idle(await client.stats()):
                    await asyncio.sleep(0.01)
                _ = [delta async for delta in stream]

    faults.set(pace=0.1)
    asyncio.run(main())


@pytest.mark.parametrize("fate", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.full)])
def test_a_vanished_client_loses_a_request_that_sends_it_nothing(engine, faults, fate):
    faults.set(pace=0.1)  # so that the request cannot end by itself
    script = f"from latentserve import *; Client({engine.endpoint!r}).generate('1', {ENDLESS})"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            wait_for(lambda: engine.stats().running)
            process.send_signal(signal.Signals[fate])
            wait_for(lambda: is_idle(engine.stats()))
        finally:
            process.kill()


@pytest.mark.full
def test_a_client_that_holds_its_gil_for_longer_than_the_heartbeat_is_kept(engine, faults):
    faults.set(pace=0.1)
    script = f"""
import ctypes
from latentserve import *
stream = Client({engine.endpoint!r}).stream('1', {replace(ENDLESS, max_tokens=150)})
next(stream)
ctypes.PyDLL(None).sleep(12)
print(len(list(stream)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=DEADLINE) == b"149\n"


@pytest.mark.full
def test_a_client_notices_a_server_that_falls_silent_and_finds_it_again(engine, faults):
    faults.set(pace=0.1)
    tokenizer = engine.stats().processes[0].pid
    with Client(engine.endpoint) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.generate, PROMPT, ENDLESS)
        wait_for(lambda: engine.stats().running)
        os.kill(tokenizer, signal.SIGSTOP)
        try:
            with pytest.raises(EngineError, match="lost the connection"):
                call.result(DEADLINE)
            wait_for(lambda: engine._client._connection.failure)
        finally:
            os.kill(tokenizer, signal.SIGCONT)
        for each in (client, engine):
            each.wait_ready(timeout=DEADLINE)
