"""Notices processes that live but make no progress, and finds out which one holds up the others."""

import contextlib
import ctypes
import signal
import time
from typing import NamedTuple

import psutil

from latentserve.runtime.lifeline import STACK_SIGNAL, Ping, Pulse, step_marks

from .child import Child

TICK_SECONDS = 0.5
LEAST_SILENCE_SECONDS = 10  # for the tokenizer and the scheduler, however short a step has to be
COMMAND_STEPS = 10  # writing a trace or loading weights may take as long as this many steps
STACK_SECONDS = 1


class Watchdog:
    """Counts ticks and not the clock, so that a pause of the supervisor or of all processes is no stall."""

    def __init__(self, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._silence: dict[Child, float] = {}  # of those with a ping to answer
        self._awaited = Pulse()
        self._waited = 0.0

    def tick(self, children: list[Child]) -> str | None:
        """Pings the children. Returns the report on one that has stopped answering."""
        for child in children:
            if child not in self._silence:
                child.send(Ping())
            self._silence[child] = silence = self._silence.get(child, -TICK_SECONDS) + TICK_SECONDS
            if silence > (limit := max(self._step_timeout, LEAST_SILENCE_SECONDS)):
                return report_stall(f"its loop has not answered for {limit:g} s", [child])
        return None

    def note(self, child: Child, pulse: Pulse) -> str | None:
        """Returns what the workers have been at for too long."""
        del self._silence[child]
        if child.role != "scheduler":
            return None
        self._waited = self._waited + TICK_SECONDS if pulse == self._awaited else 0.0
        self._awaited = pulse
        if pulse.command is not None:
            limit = COMMAND_STEPS * self._step_timeout
            return f"a client's command has taken more than {limit:g} s" if self._waited >= limit else None
        if pulse.step is not None and self._waited >= self._step_timeout:
            return f"step {pulse.step} has taken more than --step-timeout, {self._step_timeout:g} s"
        return None


class Finding(NamedTuple):
    """How far a process has got."""

    name: str
    rank: int
    stopped: bool  # by a signal
    phases: int
    marks: tuple[int, ...]
    stack: str

    @property
    def progress(self) -> tuple[object, ...]:
        """Of ranks that have got equally far, those in a collective are waiting for the others."""
        return not self.stopped, self.phases, self.marks, "torch/distributed/" in self.stack


def report_stall(what: str, children: list[Child]) -> str:
    return describe_stall(what, examine(children))


def examine(children: list[Child]) -> list[Finding]:
    """They must be killed afterwards."""
    # Read before any of them is disturbed.
    marks = {child: tuple(step_marks(child.settings, child.pid)) for child in children}
    stopped = [child for child in children if _is_stopped(child)]
    stacks = _stacks([child for child in children if child not in stopped]) | _stacks(stopped)
    return [
        Finding(
            name=str(each),
            rank=each.rank,
            stopped=each in stopped,
            phases=each.phases,
            marks=marks[each],
            stack=stacks[each],
        )
        for each in children
    ]


def describe_stall(what: str, findings: list[Finding]) -> str:
    """A line with those that are behind, then each one's state and stacks."""
    least = min(each.progress for each in findings)
    behind = [each.name for each in findings if each.progress == least]
    alone = len(findings) == 1
    if alone or len(behind) < len(findings):
        stopped = any(each.stopped for each in findings)
        state = "stopped by a signal" if stopped else "stuck" if alone else "behind the others"
        lines = [f"{' and '.join(behind)} {'is' if len(behind) == 1 else 'are'} {state}: {what}"]
    else:
        lines = [f"all workers are stuck at the same point: {what}"]
    for each in findings:
        begun, launched = each.marks
        where = f", {'launching' if begun > launched else 'after launching'} step {begun}" if begun else ""
        lines += ["", f"{each.name}{where}:", each.stack or "It did not write its stack."]
    return "\n".join(lines)


def _is_stopped(child: Child) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(child.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _signal_main_thread(child: Child) -> None:
    """It then stands still while the stacks are read: reading a running thread's stack can crash the process."""
    if child.process.poll() is None:
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
            tgkill(child.pid, child.pid, int(STACK_SIGNAL))
        else:
            child.process.send_signal(STACK_SIGNAL)


def _stacks(children: list[Child]) -> dict[Child, str]:
    stacks = {child: child.stack() for child in children}
    for child in children:
        _signal_main_thread(child)
        child.process.send_signal(signal.SIGCONT)  # a stopped process then writes its stack before anything else
    deadline = time.monotonic() + STACK_SECONDS
    while children and time.monotonic() < deadline:
        time.sleep(0.1)
        before, stacks = stacks, {child: child.stack() for child in children}
        if stacks == before and all(stacks.values()):
            break
    return stacks
