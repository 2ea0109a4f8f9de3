"""The worker's sockets. One thread launches steps; another waits for their results and sends them."""

import gc
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import zmq

from latentserve._secret import guard_caller
from latentserve.errors import EngineError
from latentserve.runtime.lifeline import Lifeline, Phase, step_marks
from latentserve.runtime.messages import Command, Hello, Masks, Outcome, Plan, lossless_socket
from latentserve.runtime.settings import Settings

from .controls import Controls
from .joining import join_ranks
from .results import PendingResult
from .startup import Join, start_worker
from .worker import Worker


@torch.no_grad()
def serve(lifeline: Lifeline) -> None:
    settings = lifeline.settings
    rank = lifeline.rank
    worker, pages = warm_worker(settings, rank, lifeline.send)
    gc.freeze()
    controls = Controls(worker, settings, rank, pages, lifeline.send)
    run_steps(worker, controls, settings, rank, pages, zmq.Context(), lifeline.guard)


def warm_worker(
    settings: Settings, rank: int, report: Callable[[Phase], None], join: Join = join_ranks
) -> tuple[Worker, int]:
    """`start_worker`, with a clear error for a model that does not fit."""
    try:
        return start_worker(settings, rank, report, join)
    except torch.OutOfMemoryError as error:
        detail = str(error).partition(" Including")[0]
        raise EngineError(
            f"rank {rank} does not fit its GPU; use more GPUs or a lower --max-step-tokens. {detail}"
        ) from None


def run_steps(
    worker: Worker,
    controls: Controls,
    settings: Settings,
    rank: int,
    pages: int,
    context: zmq.Context,
    guard: Callable[[Callable[[], object]], object],
) -> None:
    """Until `context` is terminated. `guard` runs another thread's work and reports its failure."""
    pending = queue.SimpleQueue[PendingResult | Outcome | None]()

    def connect() -> Any:
        socket = lossless_socket(context, zmq.DEALER)
        socket.linger = 0
        guard_caller(socket, settings.steps_address)
        socket.connect(settings.steps_address)
        return socket

    def send_results() -> None:
        with connect() as results:
            while (answer := pending.get()) is not None:
                results.send(msgspec.msgpack.encode(answer if isinstance(answer, Outcome) else answer.wait()))

    for work in (send_results, worker.model.collectives.watch):
        threading.Thread(target=guard, args=(work,), daemon=True).start()
    decode = msgspec.msgpack.Decoder(Plan | Masks | Command).decode
    postponed = deque[Command]()

    def receive_masks() -> Masks:
        """In mid-step, so a command that comes first waits for the step's end."""
        while not isinstance(message := decode(plans.recv()), Masks):
            postponed.append(message)
        return message

    worker.receive_masks = receive_masks
    marks = step_marks(settings, os.getpid())  # for the watchdog: the last step begun, and the last launched
    try:
        with connect() as plans:
            plans.send(msgspec.msgpack.encode(Hello(rank, pages, worker.kv_cache.states.slots)))
            while True:
                message = postponed.popleft() if postponed else decode(plans.recv())
                if isinstance(message, Command):
                    pending.put(controls.handle(message))
                    continue
                marks[0] = message.header.step
                result = worker.run(message)
                marks[1] = message.header.step
                if rank % settings.layout.tp == 0:  # a replica's ranks all sample the same
                    pending.put(result)
    finally:
        pending.put(None)
