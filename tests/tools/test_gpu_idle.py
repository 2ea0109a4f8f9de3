"""The benchmark's rows of the GPU's idle time."""

import asyncio
import json

import pytest

from latentserve import EngineError, RequestError
from latentserve.launch.tools.bench import gpu_idle
from latentserve.launch.tools.bench.stand_ins import RequestMix
from tests.serving.harness import start_engine


def trace(*events):
    listed = [{"ph": "X", "cat": cat, "ts": start, "dur": end - start} for cat, start, end in events]
    return json.dumps({"traceEvents": [{"ph": "M", "name": "process_name"}, *listed]}).encode()


def test_idle_time_is_what_no_kernel_or_copy_covers():
    overlapping = [("kernel", 120, 130), ("kernel", 100, 150), ("kernel", 140, 160)]
    traced = trace(*overlapping, ("cpu_op", 0, 500), ("gpu_memcpy", 185, 200))
    assert [gpu_idle.idle_share(traced, skipped) for skipped in (0, 0.5, 0.8)] == [0.25, 0.5, 0.25]
    with pytest.raises(EngineError, match="recorded no kernel"):
        gpu_idle.idle_share(trace(("cpu_op", 0, 500)))


@pytest.mark.full
def test_an_engine_is_traced_under_traffic_and_left_idle(monkeypatch):
    monkeypatch.setattr(gpu_idle, "TRACED_SECONDS", 0.5)
    monkeypatch.setattr(gpu_idle, "BUSY", ["cpu_op"])
    traffic = RequestMix(prompt=(3, 9), answer=(2, 6), shared_prefix=20)
    with start_engine() as engine:
        traced = asyncio.run(gpu_idle.trace_traffic(engine.endpoint, traffic, 4, lambda tokens: [7] * tokens))
        assert 0 < gpu_idle.idle_share(traced) < 1
        assert engine.stats().cached_tokens
        with pytest.raises(RequestError, match="prompt"):
            asyncio.run(gpu_idle.trace_traffic(engine.endpoint, traffic, 4, lambda tokens: [10**6] * tokens))
        assert engine.stats().running == 0
