"""The link between the supervisor and a child: JSON lines over an inherited socket.

Either end learns of the other's death, however it came about, by the end of the stream. What the
supervisor needs from a child that is stuck does not go through its Python code: see `Lifeline`.
"""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from latentserve.errors import EngineError
from latentserve.protocol import FIRST_WEIGHT_VERSION, ProcessInfo

from .logs import log_to_launcher
from .settings import Reload, Settings, StateSlots

STACK_SIGNAL = signal.SIGUSR1
LAST_CALL_SIGNAL = signal.SIGQUIT  # its number, 3, is also the seconds that the child then has left


class _Event(msgspec.Struct, tag=True):
    pass


class Start(_Event):
    settings: Settings
    role: str
    rank: int


class Listening(_Event):
    endpoint: str


class Phase(_Event):
    """A phase of start-up has got this far; at 1 it is over, and took `seconds`."""

    name: str
    done: float
    seconds: float = 0.0


class Ready(_Event):
    """From the scheduler; passed on to the tokenizer with the processes filled in.

    After a restart it also goes back to the scheduler, which may then use the new workers.
    """

    kv_tokens: int
    max_model_len: int
    processes: list[ProcessInfo] = []
    restarts: int = 0
    weight_version: str = FIRST_WEIGHT_VERSION  # that the workers started with
    states: StateSlots | None = None


class Ping(_Event):
    """To the tokenizer and the scheduler, whose loops answer with a `Pulse`."""


class Pulse(_Event):
    """The oldest step and command that the scheduler awaits."""

    step: int | None = None
    command: int | None = None


class Restart(_Event):
    """To the scheduler: the workers have been killed, and new ones are coming."""

    restarts: int


class Drain(_Event):
    """To the tokenizer, which refuses new requests and sends `Drained` when the open ones are over."""


class Drained(_Event):
    pass


class WeightsChanged(_Event):
    """From the first worker, before a client hears that its update is done."""

    reload: Reload | None  # None if new workers could not get these weights


class Fatal(_Event):
    reason: str
    expected: bool = True  # a message for the user, not a traceback
    at: float = msgspec.field(default_factory=time.monotonic)  # the same clock in all processes


Event = Start | Listening | Phase | Ready | Ping | Pulse | Restart | Drain | Drained | WeightsChanged | Fatal
decode_event = msgspec.json.Decoder(Event).decode


def send_event(link: socket.socket, event: Event) -> None:
    with contextlib.suppress(OSError):  # the reading side notices a dead peer
        link.sendall(msgspec.json.encode(event) + b"\n")


def stack_file(settings: Settings, pid: int) -> Path:
    return Path(settings.private_dir, f"stack-{pid}")


def step_marks(settings: Settings, pid: int) -> memoryview:
    """Shared memory for two numbers: the last step that a worker began to launch, and the last that it launched."""
    with open(Path(settings.private_dir, f"marks-{pid}"), "a+b") as file:
        file.truncate(16)
        return memoryview(mmap.mmap(file.fileno(), 16)).cast("q")


class Lifeline:
    """A child's end. It also sets signal handlers that run as C code, and so work while any thread holds the GIL."""

    def __init__(self) -> None:
        self._link = socket.socket(fileno=int(sys.argv[1]))
        self._lines = self._link.makefile("rb", buffering=0)  # so that no event hides from a poll
        self._sending = threading.Lock()
        start = self.receive()
        if not isinstance(start, Start):
            os._exit(1)
        self.settings = start.settings
        self.rank = start.rank
        log_to_launcher(start.role, start.rank, start.settings.log_level)
        stacks = os.open(stack_file(self.settings, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(stacks)
        faulthandler.register(STACK_SIGNAL, stacks)
        libc = ctypes.CDLL(None)
        libc.signal(LAST_CALL_SIGNAL, libc.alarm)  # a handler's argument is its signal, and SIGALRM ends the process

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, event: Event) -> None:
        with self._sending:
            send_event(self._link, event)

    def receive(self) -> Event | None:
        """Blocks. None: the supervisor is gone."""
        try:
            line = self._lines.readline()
        except OSError:
            return None
        return decode_event(line) if line.endswith(b"\n") else None

    def die_with_supervisor(self) -> None:
        def watch() -> None:
            while self.receive():
                pass
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def guard(self, work: Callable[[], object]) -> None:
        """Run `work`, from any thread. A failure is reported, and ends the process."""
        try:
            work()
            return
        except EngineError as error:
            self.send(Fatal(str(error)))
        except BaseException:
            self.send(Fatal(traceback.format_exc(), expected=False))
        os._exit(1)  # at once: a normal exit could wait for a collective or a socket

    def run(self, work: Callable[[], object]) -> NoReturn:
        """`guard`, and then end the process in any case."""
        try:
            self.guard(work)
        finally:
            os._exit(1)
