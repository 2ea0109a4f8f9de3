"""One of an engine's processes, as the supervisor sees it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Literal, Protocol

from latentserve.protocol import ProcessInfo
from latentserve.runtime.lifeline import Event, Fatal, Start, decode_event, send_event, stack_file
from latentserve.runtime.logs import relay
from latentserve.runtime.settings import Settings

from .machine import interface_variables, sharing_variables

Role = Literal["tokenizer", "scheduler", "worker", "http"]


class EventSource(Protocol):
    """Whoever sends a supervisor events."""

    rank: int
    phases: int

    @property
    def role(self) -> str: ...


def _environment(settings: Settings, role: Role, rank: int) -> dict[str, str]:
    # Children find modules where this process does, and know nothing of a torchrun around it.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    if role != "worker":
        return {"TOKENIZERS_PARALLELISM": "false"} | env | {"OPENBLAS_NUM_THREADS": "1"}
    env |= {"RANK": str(rank), "LOCAL_RANK": str(settings.local_rank(rank)), "WORLD_SIZE": str(settings.workers)}
    node = settings.node
    if 0 < settings.gpus < settings.local_workers or (node and node.share_gpu):
        env |= sharing_variables(rank)
    return interface_variables(node.interface if node else "lo") | env


class Child:
    def __init__(self, settings: Settings, role: Role, rank: int) -> None:
        self.settings = settings
        self.role = role
        self.rank = rank
        self._link, theirs = socket.socketpair()
        self._fuse = [open(end, mode, buffering=0) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]  # noqa: SIM115
        log, stderr = os.pipe()
        with theirs, open(stderr, "wb") as their_stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"latentserve.runtime.{role}", str(theirs.fileno())],
                env=_environment(settings, role, rank),
                pass_fds=[theirs.fileno(), self._fuse[0].fileno()],
                stdin=subprocess.DEVNULL,
                stderr=their_stderr,
                start_new_session=True,  # Ctrl-C reaches the supervisor alone
            )
        self.pid = self.process.pid
        self._relay = relay(log, role, rank, self.pid)
        self.info = ProcessInfo(role, rank, self.pid)
        self.phases = 0  # of start-up, finished
        self._unread = b""
        self.send(Start(settings, role, rank))

    def __str__(self) -> str:
        name = {"worker": f"worker {self.rank}", "http": "the HTTP process"}.get(self.role, f"the {self.role}")
        return f"{name} (pid {self.pid})"

    def fileno(self) -> int:
        return self._link.fileno()

    def signal_when_orphaned(self, number: signal.Signals) -> None:
        """Have the kernel signal the child's process group once this process is gone.

        The child holds a pipe that only this process could write to, so the pipe's one event is its end.
        PR_SET_PDEATHSIG would also fire when the thread that made an `Engine` ends.
        """
        with self._fuse[0] as theirs, contextlib.suppress(OSError):  # a child also ends when its lifeline does
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, number)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)

    def send(self, event: Event) -> None:
        send_event(self._link, event)

    def read(self) -> list[Event]:
        """What it has sent. If it has died, a `Fatal` that says how."""
        ended = self.process.poll() is not None
        try:
            data = self._link.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:  # a process that it forked may keep the link open
            return [self._death()] if ended else []
        except OSError:
            data = b""
        if not data:
            return [self._death()]
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [decode_event(line) for line in lines]

    def stack(self) -> str:
        """Its threads' Python stacks, if it was asked for them or has crashed."""
        try:
            return stack_file(self.settings, self.pid).read_text(errors="replace").strip()
        except OSError:
            return ""

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # with any compiler that it runs

    def has_ended(self, within: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(within)
        return self.process.returncode is not None

    def finish_log(self, within: float) -> None:
        """Once it has ended: its last lines belong before the report of its end."""
        if self._relay is not threading.current_thread():  # a finaliser can stop the engine from any thread
            self._relay.join(max(0, within))

    def close(self) -> None:
        self._link.close()
        for end in self._fuse:
            end.close()

    def _death(self) -> Fatal:
        if not self.has_ended(within=1):
            how = "died"
        elif (code := self.process.returncode) >= 0:
            how = f"exited with status {code}"
        else:
            how = f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}"
        stack = self.stack().partition("\n\nExtension modules")[0]
        return Fatal(f"{self} {how}\n{stack}".rstrip(), at=0)  # a silent death comes before the errors that it causes
