"""Who is served next beside the loop, and what a client that never reads can make the server hold."""

import asyncio
import threading
from functools import partial

import msgspec
import zmq

from latentserve.runtime.tokenizer import outbox
from latentserve.runtime.tokenizer.turns import Turns


def test_callers_take_turns_and_cancelled_work_keeps_its_thread():
    async def main():
        turns, gate, order = Turns(1), threading.Event(), []
        first = asyncio.create_task(turns.run(b"a", gate.wait))
        names = ["a1", "a2", "a3", "b1", "b2", "c1"]
        jobs = [asyncio.create_task(turns.run(name[:1].encode(), partial(order.append, name))) for name in names]
        await asyncio.sleep(0)
        for task in (first, jobs.pop(1)):
            task.cancel()
        await asyncio.sleep(0.01)
        assert order == []
        gate.set()
        await asyncio.gather(*jobs)
        return order

    assert asyncio.run(main()) == ["b1", "c1", "a1", "b2", "a3"]


def test_refusals_for_a_client_that_never_reads_end_with_one_failure(monkeypatch):
    for name, value in (("MAX_BACKLOG_BYTES", 100), ("MAX_LATE_FRAMES", 5), ("SOCKET_FRAMES", 1)):
        monkeypatch.setattr(outbox, name, value)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as deaf:
        router.linger = deaf.linger = 0
        deaf.rcvhwm = 1
        box = outbox.Outbox(router, relay=b"")
        router.bind("inproc://clients")
        deaf.connect("inproc://clients")
        deaf.send(b"")
        client, _ = router.recv_multipart()
        for _ in range(1000):
            if not box.is_cut_off(client):
                box.send(client, b"x" * 10)
        *refusals, last = box.backlogs[client].frames
        assert len(refusals) == 11 + 4 and msgspec.msgpack.decode(last)[0]["reason"].startswith("backlog: ")
