"""An embedded engine's worker: a thread of the user's process, so that it can read the user's tensors."""

import contextlib
import gc
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import zmq

from latentserve.errors import EngineError
from latentserve.launch.console import WORKER_THREAD
from latentserve.launch.watchdog import Finding
from latentserve.models.loading.checkpoint import Checkpoint, NamedTensors
from latentserve.parallel.collectives import Collectives
from latentserve.parallel.groups import break_group, open_store, private_group
from latentserve.protocol import ProcessInfo
from latentserve.runtime.lifeline import Event, Fatal, step_marks
from latentserve.runtime.settings import Settings
from latentserve.runtime.worker.controls import Controls
from latentserve.runtime.worker.joining import take_device
from latentserve.runtime.worker.loop import run_steps, warm_worker

HANDED = "\0handed"  # in place of a folder, for the tensors in `WorkerThread.handed`
END_SECONDS = 5


class WorkerThread:
    role = "worker"

    def __init__(self, settings: Settings, rank: int) -> None:
        self._settings = settings
        self.rank = rank
        self.phases = 0
        self.info = ProcessInfo("worker", rank, os.getpid())
        self.handed: NamedTensors | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._context = zmq.Context()
        self._ending = threading.Event()
        self._groups: list[dist.ProcessGroup] = []
        self._thread = threading.Thread(target=self._run, name=WORKER_THREAD, daemon=True)
        self._thread.start()

    def __str__(self) -> str:
        return f"worker {self.rank} (pid {self.info.pid})"

    def read(self) -> list[Event]:
        return [self._events.get() for _ in range(self._events.qsize())]

    def examine(self) -> Finding:
        frame = sys._current_frames().get(self._thread.ident or 0)
        stack = "".join(reversed(traceback.format_stack(frame))).rstrip() if frame else ""
        marks = tuple(step_marks(self._settings, os.getpid()))
        return Finding(name=str(self), rank=self.rank, stopped=False, phases=self.phases, marks=marks, stack=stack)

    def end(self) -> None:
        """A thread cannot be killed. One that is stuck outside a collective is left behind, and holds up no exit."""
        self._ending.set()
        threading.Thread(target=self._context.term, daemon=True).start()  # wakes it, if it waits for a plan
        self._thread.join(END_SECONDS)
        if self._thread.is_alive():  # a collective would block the GPU's stream, which the caller uses too
            threading.Thread(target=self._abort_groups, daemon=True).start()
            self._thread.join(END_SECONDS)

    def _run(self) -> None:
        self._guard(self._work)
        self._ending.wait()  # until the cause is known, closing the groups would only add other ranks' errors
        gc.collect()  # the graphs must go before the groups that they use
        self._abort_groups()
        if self._settings.device == "cuda":
            torch.cuda.empty_cache()

    def _guard(self, work: Callable[[], object]) -> None:
        try:
            work()
        except EngineError as error:
            self._events.put(Fatal(str(error)))
        except BaseException:
            self._events.put(Fatal(traceback.format_exc(), expected=False))

    @torch.no_grad()
    def _work(self) -> None:
        worker, pages = warm_worker(self._settings, self.rank, self._report, self._join)
        controls = Controls(worker, self._settings, self.rank, pages, self._report, self._open)
        with contextlib.suppress(zmq.ContextTerminated):
            run_steps(worker, controls, self._settings, self.rank, pages, self._context, self._guard)

    def _report(self, event: Event) -> None:
        if self._ending.is_set():
            raise EngineError("the engine has ended")
        self._events.put(event)

    def _open(self, folder: str) -> Checkpoint:
        return self.handed if folder == HANDED and self.handed else Checkpoint(Path(folder))

    def _join(self, settings: Settings, rank: int) -> tuple[torch.device, Collectives]:
        device, layout = take_device(settings, rank), settings.layout.of_rank(rank)
        if layout.world == 1:
            return device, Collectives(layout)
        store = open_store(settings.rendezvous)

        def group(name: str, index: int, size: int) -> dist.ProcessGroup:
            self._groups.append(private_group(dist.PrefixStore(name, store), index, size, device))
            return self._groups[-1]

        world = group("world", rank, layout.world)
        replica = partial(group, f"replica-{layout.replica}", layout.tp_rank, layout.tp)
        return device, Collectives.over(layout, device, world, replica, batch_invariant=settings.deterministic)

    def _abort_groups(self) -> None:
        groups, self._groups = self._groups, []
        for group in groups:
            break_group(group, self._settings.device)
