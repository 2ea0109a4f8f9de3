"""Faults for an engine's processes. A test sets them through files in one folder, while the engine runs."""

import contextlib
import ctypes
import os
import time
import traceback
from pathlib import Path

from tests.injection import injected

POISON = 499  # a worker crashes on a prompt with this token
GATED = "wait"  # a text that starts so is not encoded while the fault "gate" is set


class Faults:
    """`rank0`, `rank1`: what that worker does at each step. `pace`: seconds that each step takes.

    `pages`: the size of a new worker's cache. `start`: what a new worker does once it has loaded.
    `launcher`: what the command does once it has let clients in.
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, **faults):
        for name, value in faults.items():
            (draft := Path(f"{self.folder}.{os.getpid()}")).write_text(str(value))
            draft.replace(self.folder / name)

    def get(self, name):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_text()

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()

    @contextlib.contextmanager
    def planted(self, backlog_bytes=None):
        """Hold it open for as long as workers may be restarted."""
        with (
            injected(in_worker, folder=self.folder),
            injected(in_tokenizer, "tokenizer", folder=self.folder, backlog_bytes=backlog_bytes),
            injected(in_launcher, "launcher", folder=self.folder),
        ):
            yield self


def hold_the_gil(faults):
    faults.set(holding=os.getpid())
    while True:
        ctypes.PyDLL(None).sleep(3600)


def in_worker(folder):
    from latentserve.runtime.worker import loop
    from latentserve.runtime.worker.results import PendingResult
    from latentserve.runtime.worker.worker import Worker

    faults, me, serving = Faults(folder), f"rank{os.environ['RANK']}", []
    start_worker, run, wait = loop.start_worker, Worker.run, PendingResult.wait

    def faulty_start(*arguments):
        worker, pages = start_worker(*arguments)
        faults.set(loaded=os.getpid())
        while faults.get("start") == "wait":
            time.sleep(0.01)
        serving.append(True)
        return worker, int(faults.get("pages") or pages)

    def faulty_run(worker, plan):
        fault = serving and faults.get(me)
        if fault == "raise":  # a report that is slow to make must not be overtaken by the other thread's end
            format_exc = traceback.format_exc
            traceback.format_exc = lambda: time.sleep(0.05) or format_exc()
            raise ZeroDivisionError("planted")
        if fault == "hold the GIL":
            hold_the_gil(faults)
        if fault == "segfault" or any(POISON in chunk.tokens for chunk in plan.work.chunks):
            ctypes.string_at(0)
        time.sleep(float(faults.get("pace") or 0))
        return run(worker, plan)

    def faulty_wait(result):
        while serving and faults.get(me) == "stuck device":  # as on a GPU, where a step is launched and never ends
            time.sleep(0.01)
        return wait(result)

    loop.start_worker, Worker.run, PendingResult.wait = faulty_start, faulty_run, faulty_wait


def in_tokenizer(folder, backlog_bytes):
    from latentserve.runtime.tokenizer import outbox
    from latentserve.runtime.tokenizer.text import TextCodec

    faults, encode = Faults(folder), TextCodec.encode

    def gated_encode(codec, text, **options):
        if text == "hold the GIL":
            hold_the_gil(faults)
        while text.startswith(GATED) and faults.get("gate"):
            time.sleep(0.01)
        return encode(codec, "7" if text.startswith(GATED) else text, **options)

    TextCodec.encode = gated_encode
    if backlog_bytes:
        outbox.MAX_BACKLOG_BYTES, outbox.SOCKET_FRAMES = backlog_bytes, 4


def in_launcher(folder):
    from latentserve.launch.console import Console

    faults, ready = Faults(folder), Console.ready

    def late_ready(*arguments):
        while faults.get("launcher") == "wait":
            time.sleep(0.01)
        ready(*arguments)

    Console.ready = late_ready


def break_links(ranks, loaded):
    """The sums of every group of so many `ranks` fail. The file `loaded` appears if any weights are read."""
    from latentserve.models.loading.checkpoint import Checkpoint
    from latentserve.parallel.communicator import TorchCommunicator

    all_reduce, write = TorchCommunicator.all_reduce, Checkpoint.write

    def broken(group, *arguments):
        if group.size == ranks:
            raise RuntimeError("the link is down")
        return all_reduce(group, *arguments)

    TorchCommunicator.all_reduce = broken
    Checkpoint.write = lambda *arguments, **options: (Path(loaded).touch(), write(*arguments, **options))[1]
