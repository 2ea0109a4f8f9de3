"""Starts an engine's processes and watches them. It replaces failed workers, or ends everything."""

import contextlib
import os
import select
import shutil
import signal
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from latentserve.errors import EngineError
from latentserve.models.loading.checkpoint import checkpoint_stamps
from latentserve.models.loading.files import CODE_FILES
from latentserve.protocol import FIRST_WEIGHT_VERSION, ProcessInfo
from latentserve.runtime.lifeline import (
    LAST_CALL_SIGNAL,
    Drain,
    Drained,
    Event,
    Fatal,
    Listening,
    Phase,
    Pulse,
    Ready,
    Restart,
    WeightsChanged,
)
from latentserve.runtime.settings import Settings

from .child import Child, EventSource, Role
from .console import Console
from .options import Options
from .preflight import check_weights, fetch, resolve_settings
from .signals import wait_interruptibly
from .watchdog import TICK_SECONDS, Watchdog, report_stall

T = TypeVar("T", Listening, Ready)
FAREWELL_SECONDS = 2  # for the tokenizer and the HTTP process to tell their clients
EXIT_SECONDS = 60  # for a killed process to give back its memory
LAST_LINES_SECONDS = 0.5  # for a log to end, which a process that the child started may keep open
LONGEST_SOCKET_DIR = 60  # a socket's whole path has 107 bytes
# The reasons for a stop that is no failure. The second follows a launcher's name.
SHUT_DOWN = "the engine was shut down"
GOT_SIGTERM = " got SIGTERM"


class _WorkerFailure(EngineError):
    """New workers may do better."""


class Supervisor:
    """`start` blocks until the engine is warm. From then on a thread watches it, until it fails or is stopped."""

    _cause_seconds = 0.2  # for the cause of a traceback to show

    # `start` sets these, in this order. A follower has only the first. All other state is set in `__init__`.
    settings: Settings
    _tokenizer: Child
    _stamps: dict[str, tuple[int, int, int]]  # of the checkpoint's files
    _scheduler: Child
    _ready: Ready  # of the latest workers that got warm

    def __init__(self, options: Options, rank: int = 0) -> None:
        self._options = options
        self._console = Console(options, rank)
        self._children: list[Child] = []
        parent = tempfile.gettempdir()
        self.folder = Path(
            tempfile.mkdtemp(prefix="latentserve-", dir=parent if len(parent) < LONGEST_SOCKET_DIR else "/tmp")
        )
        self._changing = threading.RLock()  # held to start or end processes
        self._owner = os.getpid()
        self._watchdog: Watchdog | None = None
        self._next_tick = 0.0
        self._last_update: WeightsChanged | None = None
        self._drained = threading.Event()
        self.is_announced = False  # set before any client can be served
        self.stopped = threading.Event()
        self.stop_reason: str | None = None
        self.http_url: str | None = None
        # A fork of the user's process must not keep the children from noticing that this one has died.
        close = weakref.WeakMethod(self._close_links)
        os.register_at_fork(after_in_child=lambda: (method := close()) and method())

    def start(self, model: str) -> str:
        """Returns the endpoint. On any failure, nothing is left running."""
        try:
            return self._start(model)
        except BaseException as error:
            self.stop(str(error) if isinstance(error, EngineError) else "the engine was stopped while it was starting")
            if isinstance(error, EngineError):
                raise EngineError(self.stop_reason) from None
            raise

    def _resolve_settings(self, model: str) -> Settings:
        return resolve_settings(model, self._options, self.folder)

    def _start(self, model: str) -> str:
        settings = self.settings = self._resolve_settings(model)
        if settings.trust_remote_code:
            fetch(settings, CODE_FILES)
        self._tokenizer = self._spawn("tokenizer")
        listening = self._wait_for(Listening, [self._tokenizer])
        self._tokenizer.signal_when_orphaned(LAST_CALL_SIGNAL)
        if settings.http:
            http = self._spawn("http")
            http.send(listening)
            self.http_url = self._wait_for(Listening, [http]).endpoint
            http.signal_when_orphaned(LAST_CALL_SIGNAL)
            self._console.info(f"the OpenAI API will be at {self.http_url}/v1")
        elif self._options.endpoint:
            self._console.info("there is no HTTP, only the SDK's socket; --port 8000 adds the OpenAI API")
        with self._watching():
            self._console.layout(settings, check_weights(settings))
        self._stamps = checkpoint_stamps(Path(settings.folder))
        self._scheduler = self._spawn("scheduler")
        self._ready = self._wait_for(Ready, self._spawn_workers())
        self._announce()
        self._console.ready(settings, self._ready, listening.endpoint)
        self._watchdog = Watchdog(settings.step_timeout)
        threading.Thread(target=self._watch, name="latentserve-supervisor", daemon=True).start()
        return listening.endpoint

    @property
    def has_failed(self) -> bool:
        return self.stop_reason is not None and not self.stop_reason.endswith((SHUT_DOWN, GOT_SIGTERM))

    def drain(self) -> None:
        """Refuse new requests, and wait for the open ones until --drain-timeout."""
        self._tokenizer.send(Drain())
        self._console.warn(f"draining for up to {self._options.drain_timeout:g} s; a second signal stops at once")
        wait_interruptibly(self._drained, self._options.drain_timeout)

    def stop(self, reason: str = SHUT_DOWN) -> None:
        """Tell the clients why, and end every process. The first reason stands."""
        if os.getpid() != self._owner:  # a fork of the user's process does not own the engine
            return
        with self._changing:
            if self.stop_reason:
                return
            self.stop_reason = reason
            try:
                self._end_all(reason)
            finally:  # also after another Ctrl-C
                self._console.clear_bar()
                shutil.rmtree(self.folder, ignore_errors=True)
                self._drained.set()
                self.stopped.set()

    def _end_all(self, reason: str) -> None:
        try:
            fronts = [child for child in self._children if child.role in ("tokenizer", "http")]
            for child in self._children:
                if child in fronts:
                    child.send(Fatal(reason))
                else:
                    child.kill()
            deadline = time.monotonic() + FAREWELL_SECONDS
            for child in fronts:
                child.has_ended(within=deadline - time.monotonic())
        finally:
            self._end(self._children)

    def __del__(self) -> None:
        self._close_links()

    def _close_links(self) -> None:
        for child in self._children:
            child.close()

    def _watch(self) -> None:
        failure = None
        try:
            while True:
                try:
                    if failure is not None:
                        self._restart_workers(failure)
                    while True:
                        self._turn()
                except _WorkerFailure as error:  # also of a restart
                    failure = str(error)
        except Exception as error:
            self.stop(str(error) if isinstance(error, EngineError) else traceback.format_exc())

    def _restart_workers(self, failure: str) -> None:
        """Raises a plain `EngineError` if the engine has to end instead."""
        restarts = self.settings.restarts + 1
        most = self._options.max_restarts
        if self.stop_reason or restarts > most:
            raise EngineError(f"{failure}\nNo restart is left of --max-restarts {most}." if most else failure)
        began = time.monotonic()
        old = self._workers()
        if undead := self._end(old):
            raise EngineError(f"{failure}\nNo restart: {undead[0]} is still there {EXIT_SECONDS} s after SIGKILL.")
        # Only with the workers dead is it certain that no update is about to end.
        unread = [event for worker in old for event in worker.read() if isinstance(event, WeightsChanged)]
        if (update := unread[-1] if unread else self._last_update) and not update.reload:
            raise EngineError(
                f"{failure}\nThe workers are not restarted: they would lose the weights of the last update, "
                "which was not a whole folder."
            )
        self._last_update = update
        self._console.warn(f"restarting the workers ({restarts} of {most}): {failure}")
        self.settings = replace(self.settings, restarts=restarts, reload=update and update.reload)
        self._scheduler.send(Restart(restarts))
        self._children = [child for child in self._children if child not in old]
        for child in old:
            child.close()
        self._check_checkpoint()
        new = self._spawn_workers()
        self._announce()
        self._ready = self._wait_for(Ready, new)
        self._check_checkpoint()
        self._announce()
        self._scheduler.send(self._ready)
        seconds = time.monotonic() - began
        tokens = self._ready.kv_tokens
        self._console.warn(f"the workers are back after {seconds:.1f} s, with {tokens:,} KV tokens a replica")

    def _check_checkpoint(self) -> None:
        """Open requests must not go on with other weights than they began with."""
        reload = self.settings.reload
        folder = Path(reload.folder if reload else self.settings.folder)
        if changed := checkpoint_stamps(folder).items() ^ (reload.stamps if reload else self._stamps).items():
            since = "`update_weights` read it" if reload else "start-up"
            raise EngineError(f"cannot restart the workers: {folder / min(changed)[0]} has changed since {since}")

    def _announce(self) -> None:
        version = self.settings.reload.version if self.settings.reload else FIRST_WEIGHT_VERSION
        self.is_announced = True
        self._tokenizer.send(replace(self._ready, processes=self._processes(), weight_version=version))

    def _processes(self) -> list[ProcessInfo]:
        return [child.info for child in self._children]

    def _workers(self) -> list[Child]:
        return [child for child in self._children if child.role == "worker"]

    def _spawn(self, role: Role, rank: int = 0) -> Child:
        with self._changing:
            if self.stop_reason:
                raise EngineError(self.stop_reason)
            self._children.append(child := Child(self.settings, role, rank))
        if role in ("scheduler", "worker"):  # the others have clients to tell, and files to remove
            child.signal_when_orphaned(signal.SIGKILL)
        return child

    def _spawn_workers(self) -> list[Child]:
        return [self._spawn("worker", rank) for rank in range(self.settings.workers)]

    @staticmethod
    def _end(children: list[Child]) -> list[Child]:
        """Returns those that outlive SIGKILL, as one can that is stuck in a driver."""
        for child in children:
            child.kill()
        deadline = time.monotonic() + EXIT_SECONDS
        undead = [child for child in children if not child.has_ended(within=deadline - time.monotonic())]
        deadline = time.monotonic() + LAST_LINES_SECONDS
        for child in children:
            child.finish_log(within=deadline - time.monotonic())
        return undead

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Notice a death while the block keeps this thread busy, perhaps for hours with a download."""
        done = threading.Event()

        def watch() -> None:
            try:
                while not done.wait(TICK_SECONDS):
                    self._read(timeout=0)
            except EngineError as error:
                self._console.warn(f"start-up will fail once the weights are fetched: {error}")
                self.stop(str(error))

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _wait_for(self, wanted: type[T], starting: list[Child]) -> T:
        quiet = 0.0
        limit = self._options.start_timeout
        while quiet <= limit:
            tick = self._next_tick
            for event in self._turn():
                if isinstance(event, wanted) and getattr(event, "restarts", 0) == self.settings.restarts:
                    return event
                if isinstance(event, Phase):
                    quiet = 0.0
            if tick != self._next_tick:
                quiet += TICK_SECONDS
        stall = f"start-up has made no progress for --start-timeout, {limit:g} s"
        raise _WorkerFailure(self._report_stall(stall, starting))

    def _turn(self) -> list[Event]:
        """Wait for events, at most until the next tick. Raises a failure."""
        events = self._read(timeout=self._next_tick - time.monotonic())
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + TICK_SECONDS
            loops = [child for child in self._children if child.role != "worker"]
            if self._watchdog and (report := self._watchdog.tick(loops)):
                raise EngineError(report)
        return events

    def _report_stall(self, what: str, children: list[Child]) -> str:
        return report_stall(what, children)

    def _collect(self, timeout: float) -> list[tuple[EventSource, Event]]:
        poller = select.poll()
        for child in self._children:
            poller.register(child, select.POLLIN)
        poller.poll(max(0, timeout) * 1000)
        return [(child, event) for child in self._children for event in child.read()]

    def _read(self, timeout: float) -> list[Event]:
        events = self._collect(timeout)
        if any(isinstance(event, Fatal) and not event.expected for _, event in events):
            time.sleep(self._cause_seconds)  # it may be a collective that a peer's death broke
            events += self._collect(0)
        failures: dict[EventSource, Fatal] = {}  # a child's own words come before its death
        stall = None
        for child, event in events:
            match event:
                case Fatal():
                    failures.setdefault(child, event)
                case Pulse() if self._watchdog and isinstance(child, Child):
                    stall = self._watchdog.note(child, event) or stall
                case Phase():
                    if event.done == 1:
                        child.phases += 1
                    if child.role == "worker":  # other launchers log their own workers' phases
                        self._console.phase(event, child.rank)
                case Drained():
                    self._drained.set()
                case WeightsChanged():
                    self._last_update = event
        if failures:
            child, fatal = min(failures.items(), key=lambda failure: failure[1].at)
            kind = _WorkerFailure if child.role == "worker" else EngineError
            raise kind(fatal.reason if fatal.expected else f"{child} failed:\n{fatal.reason}")
        if stall and self._ready.restarts == self.settings.restarts:  # otherwise it is of workers that are gone
            raise _WorkerFailure(self._report_stall(stall, self._workers()))
        return [event for _, event in events]
