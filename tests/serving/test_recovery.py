"""Dead and stuck workers are named. With --max-restarts they are replaced, and clients see only a pause."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from latentserve import EngineError, RequestError
from latentserve.demo import CHECKPOINT

from .faults import POISON, Faults
from .harness import (
    ANSWER,
    DEADLINE,
    ENDLESS,
    GREEDY,
    PROMPT,
    is_idle,
    is_running,
    pid_of,
    replace,
    start_engine,
    wait_for,
)

STEP_TIMEOUT = 4
SAMPLED = replace(ENDLESS, max_tokens=60, temperature=1.5, seed=5, presence_penalty=0.5, logprobs=1, prompt_logprobs=0)


@pytest.fixture
def faults(tmp_path_factory):
    with Faults(tmp_path_factory.mktemp("faults")).planted() as faults:
        yield faults


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def joined(deltas, field):
    return [item for delta in deltas for item in getattr(delta, field) or ()]


@pytest.mark.parametrize(
    "options",
    [{"dp": 2}, pytest.param({"tp": 2, "draft_tokens": 2}, marks=pytest.mark.full)],
    ids=["dp2", "tp2-drafts"],
)
def test_streams_go_on_after_a_kill_and_then_a_stopped_worker_is_named(faults, pool, caplog, options):
    with start_engine(max_restarts=1, step_timeout=STEP_TIMEOUT, **options) as engine:
        prompts, before = ["12", "987654", [7] * 40], engine.stats()
        expected = engine.generate_batch(prompts, SAMPLED)
        faults.set(pace=0.1, start="wait")
        streams = [engine.stream(prompt, SAMPLED) for prompt in prompts]
        deltas = [[next(stream), next(stream)] for stream in streams]
        os.kill(victim := pid_of(engine, rank=1), signal.SIGKILL)

        wait_for(lambda: engine.stats().restarts)
        arriving = pool.submit(engine.generate, PROMPT, GREEDY)
        wait_for(lambda: engine.stats().waiting == 4)
        assert engine.stats().stalled_seconds > 0
        with pytest.raises(RequestError, match="restarted") as refusal:
            engine.stop_profile()
        engine.pause()
        assert refusal.value.code == "unavailable" and engine.stats().paused
        engine.resume()
        faults.clear()
        for first, stream, whole in zip(deltas, streams, expected, strict=True):
            got = [*first, *stream]
            assert (joined(got, "token_ids"), "".join(joined(got, "text"))) == (whole.token_ids, whole.text)
            for field in ("logprobs", "prompt_logprobs"):
                assert joined(got, field) == pytest.approx(getattr(whole, field), abs=1e-3)
        assert arriving.result(DEADLINE).text == ANSWER
        after = engine.stats()
        assert is_idle(after) and after.restarts == 1
        assert [old == new for old, new in zip(before.processes, after.processes, strict=True)] == [1, 1, 0, 0]
        assert f"(1 of 1): worker 1 (pid {victim}) was killed by SIGKILL" in caplog.text

        os.kill(victim := pid_of(engine, rank=1), signal.SIGSTOP)
        with pytest.raises(EngineError, match=rf"^worker 1 \(pid {victim}\) is stopped .*--step-timeout") as failure:
            engine.generate(PROMPT, ENDLESS)
        _, first, second = re.split(r"\n\n(?=worker \d)", str(failure.value))
        assert "torch/distributed" in first and "in serve" in second and "No restart is left" in second
        wait_for(lambda: not any(is_running(process.pid) for process in before.processes + after.processes))


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("raise", r"^worker 1 \(pid \d+\) failed:\nTraceback.*ZeroDivisionError: planted"),
        ("segfault", r"^worker 1 \(pid \d+\) was killed by SIGSEGV.*in faulty_run"),
        ("hold the GIL", r"^worker 1 \(pid \d+\) is behind the others: step 1 .*worker 0.*worker 1.*in hold_the_gil"),
        ("stuck device", r"^all workers are stuck .*: step 1 .*after launching step 2.*in faulty_wait"),
    ],
    ids=lambda value: value[:12],
)
def test_the_report_gives_the_first_cause(faults, fault, report):
    with start_engine(dp=2, step_timeout=STEP_TIMEOUT) as engine:
        faults.set(rank1=fault)
        with pytest.raises(EngineError, match=f"(?s){report}"):
            engine.generate(PROMPT, GREEDY)


@pytest.mark.full
def test_neither_a_long_prefill_nor_idleness_is_a_stall(faults):
    with start_engine(step_timeout=STEP_TIMEOUT, max_step_tokens=16) as engine:
        faults.set(pace=STEP_TIMEOUT / 8)
        assert engine.generate([7] * 16 * 20, replace(GREEDY, max_tokens=1)).token_ids
        faults.clear()
        with pytest.raises(AssertionError, match="never held"):
            wait_for(lambda: engine.stats().stalled_seconds, seconds=1.5 * STEP_TIMEOUT)
        assert engine.generate(PROMPT, GREEDY).text == ANSWER


@pytest.mark.full
def test_a_stopped_scheduler_is_named():
    with start_engine(step_timeout=STEP_TIMEOUT, max_restarts=1) as engine:
        os.kill(pid_of(engine, "scheduler"), signal.SIGSTOP)
        with pytest.raises(EngineError, match=r"(?s)^the scheduler .* is stopped .*not answered.* in run"):
            engine.generate(PROMPT, ENDLESS)


@pytest.mark.full
def test_a_stopped_http_process_is_named():
    with start_engine(step_timeout=STEP_TIMEOUT, http_port=0) as engine:
        [http] = [child for child in psutil.Process().children() if "latentserve.runtime.http" in child.cmdline()]
        http.suspend()
        with pytest.raises(EngineError, match=r"^the HTTP process .* is stopped .*not answered"):
            while True:  # until the engine ends, or the test's time limit
                engine.generate(PROMPT, ENDLESS)


@pytest.mark.full
def test_a_start_that_makes_no_progress_fails(faults):
    faults.set(start="wait")
    with pytest.raises(EngineError, match=r"(?s)^worker 0 .* is stuck: .*--start-timeout"):
        start_engine(start_timeout=15)


@pytest.mark.full
def test_a_poison_request_fails_alone(faults):
    with start_engine(max_restarts=3) as engine:
        params = replace(ENDLESS, max_tokens=100)
        expected = engine.generate(PROMPT, params).token_ids
        faults.set(pace=0.05)
        streams = [engine.stream(PROMPT, params) for _ in range(3)]
        firsts = [next(stream) for stream in streams]
        with pytest.raises(RequestError, match="crashed three times") as failure:
            engine.generate([3, POISON], GREEDY)
        faults.clear()
        assert failure.value.code == "failed"
        for first, stream in zip(firsts, streams, strict=True):
            assert joined([first, *stream], "token_ids") == expected
        assert engine.stats().restarts == 3


@pytest.mark.full
def test_a_stuck_worker_and_one_that_dies_while_loading_are_replaced_by_one_with_a_smaller_cache(faults, pool):
    with start_engine(max_restarts=2, step_timeout=STEP_TIMEOUT) as engine:
        first = pid_of(engine)
        faults.set(rank0="stuck device", start="wait", pages=8)
        short, long = (pool.submit(engine.generate, PROMPT, params) for params in (GREEDY, ENDLESS))
        wait_for(lambda: engine.stats().stalled_seconds)
        command = pool.submit(engine.stop_profile)  # gives the workers ten times as long
        wait_for(lambda: faults.get("loaded") != str(first))
        with pytest.raises(RequestError, match="restarted"):
            command.result(DEADLINE)
        os.kill(int(faults.get("loaded")), signal.SIGKILL)
        faults.set(rank0="", start="")
        assert short.result(DEADLINE).text == ANSWER
        with pytest.raises(RequestError, match="after a restart the KV cache holds 128 tokens"):
            long.result(DEADLINE)
        stats = engine.stats()
        assert (stats.restarts, stats.kv_tokens, stats.max_model_len) == (2, 128, 128)


@pytest.mark.full
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_checkpoint_that_changed_is_not_served(faults, pool, tmp_path, when):
    weights = shutil.copytree(CHECKPOINT, tmp_path / "demo") / "model.safetensors"
    with start_engine(weights.parent, max_restarts=5) as engine:
        first = pid_of(engine)
        faults.set(rank0="stuck device", start="wait")
        call = pool.submit(engine.generate, PROMPT, GREEDY)
        wait_for(lambda: engine.stats().running)
        if when == "during":
            os.kill(first, signal.SIGKILL)
            wait_for(lambda: faults.get("loaded") != str(first))
        with weights.open("r+b") as file:  # the size stays
            file.seek(-2, os.SEEK_END)
            file.write(b"\0\0")
        if when == "before":
            os.kill(first, signal.SIGKILL)
            wait_for(lambda: not is_running(first))
        faults.clear()
        with pytest.raises(EngineError, match=r"model\.safetensors has changed since start-up"):
            call.result(DEADLINE)
