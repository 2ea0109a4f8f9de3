"""The supervisors of an engine with several launchers. The head runs all but the followers' workers.

A failure anywhere goes to the head, which picks the first cause and tells everyone. Nothing is restarted.
"""

import hashlib
import json
import math
import re
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import msgspec
import torch.distributed as dist
from msgspec.structs import replace

from latentserve._secret import is_loopback
from latentserve.errors import EngineError
from latentserve.launch.child import Child, EventSource
from latentserve.launch.options import Options
from latentserve.launch.preflight import check_weights, resolve_settings
from latentserve.launch.signals import wait_interruptibly
from latentserve.launch.supervisor import GOT_SIGTERM, Supervisor
from latentserve.launch.watchdog import STACK_SECONDS, Finding, describe_stall, examine
from latentserve.models.loading.files import read_json
from latentserve.protocol import HEARTBEAT_TIMEOUT_MS, ProcessInfo
from latentserve.runtime.lifeline import Drain, Event, Fatal, Listening, Phase, Ready
from latentserve.runtime.settings import Settings

from .links import POLL_SECONDS, LauncherLink, listed
from .member import Member, interface_towards, resolve
from .messages import Examine, Findings, Lost, Message, Prepared, Resolved, Spawned, Welcome
from .thread import WorkerThread

VERDICT_SECONDS = 3  # for the head to say which failure came first
# A launcher's own business, or the head's alone.
UNSHARED = {"model", "folder", "gpus", "memory_fraction", "endpoint", "private_dir", "max_queue", "allow_admin"}
UNSHARED |= {"trust_remote_code", "chat_template", "http", "insecure", "log_level", "node", "step_timeout"}
UNSHARED |= {"split_special_tokens", "ignore_fields", "log_text", "revision", "download_dir", "tokenizer_folder"}


@dataclass(eq=False)
class _Peer:
    name: str
    role: str = "launcher"
    rank: int = -1
    phases: int = 0

    def __str__(self) -> str:
        return self.name


def _facts(settings: Settings) -> dict[str, Any]:
    config = json.dumps(read_json(Path(settings.folder, "config.json")), sort_keys=True)
    fields = msgspec.to_builtins(settings)
    shared = {name: value for name, value in (fields.pop("layout") | fields).items() if name not in UNSHARED}
    return {"a config.json with the digest": hashlib.sha256(config.encode()).hexdigest()[:12]} | shared


def _is_echo(event: Event) -> TypeGuard[Fatal]:
    """A broken collective, which may well be noticed here before the news of its cause arrives."""
    return isinstance(event, Fatal) and not event.expected and bool(re.search("gloo|NCCL", event.reason))


class Launcher(Supervisor):
    """With `embedded`, its one worker is a thread of this process."""

    def __init__(self, member: Member, options: Options, embedded: bool) -> None:
        super().__init__(options, member.index)
        self._member = member
        self._embedded = embedded
        self._link: LauncherLink | None = None
        self.thread: WorkerThread | None = None

    def _resolve_on_node(self, model: str, link: LauncherLink) -> Settings:
        """On the head's machine its name may stand for loopback, which is not what other nodes can reach."""
        host = self._member.host and resolve(self._member.host)
        is_local = not host or self._member.index == 0 or is_loopback(host)
        node = replace(self._member.node, interface=interface_towards(link.called if is_local else host))
        return resolve_settings(model, self._options, self.folder, node)

    def _set_node(self, **changes: str | None) -> None:
        assert self.settings.node
        self.settings = replace(self.settings, node=replace(self.settings.node, **changes))

    def _spawn_own(self) -> list[Child]:
        if not self._embedded:
            return [self._spawn("worker", rank) for rank in self._member.ranks]
        with self._changing:
            if self.stop_reason:
                raise EngineError(self.stop_reason)
            self.thread = WorkerThread(self.settings, self._member.ranks.start)
        return []

    def _processes(self) -> list[ProcessInfo]:
        return super()._processes() + ([self.thread.info] if self.thread else [])

    def _collect_own(self, timeout: float) -> list[tuple[EventSource, Event]]:
        events = super()._collect(min(timeout, POLL_SECONDS))
        return events + ([(self.thread, event) for event in self.thread.read()] if self.thread else [])

    def _examine_own(self) -> list[Finding]:
        return [self.thread.examine()] if self.thread else examine(self._workers())

    def _hear(self) -> list[tuple[int, Message]]:
        if self.stop_reason:
            raise EngineError(self.stop_reason)
        return self._link.read() if self._link else []

    def _tell(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    def _loss_of(self, index: int) -> str:
        cut = f", or the link has been silent for {HEARTBEAT_TIMEOUT_MS / 1000:g} s" if self._member.host else ""
        return f"{self._member} lost {self._member.noun} {index}: its process has died{cut}"

    def _end_all(self, reason: str) -> None:
        self._tell(Fatal(reason))  # before the workers' deaths make other errors
        try:
            super()._end_all(reason)
        finally:
            if self.thread:
                self.thread.end()
            if self._link:
                self._link.close()


class Head(Launcher):
    _cause_seconds = 1.0

    def __init__(self, member: Member, options: Options, embedded: bool) -> None:
        super().__init__(member, options, embedded)
        self._peers = {index: _Peer(f"{member.noun} {index}") for index in range(1, member.count)}
        self._unprepared = set(self._peers)
        self._remote = dict[int, list[ProcessInfo]]()
        self._starting = set(self._peers)
        self._store: dist.TCPStore | None = None
        self._leaving = False

    def _resolve_settings(self, model: str) -> Settings:
        self._link = hub = self._member.listen("launchers", self.folder, self._options)
        if self._member.port:
            self._console.info(f"waiting at {hub.endpoint} for {listed(self._member.noun, self._peers)}")
        hub.meet(self._options.start_timeout, self._console.warn)
        self.settings = self._resolve_on_node(model, hub)
        self._set_node(listen_host=self._member.listen_host(self._options.insecure))
        return self.settings

    def _spawn_workers(self) -> list[Child]:
        steps = self.settings.steps_address
        if self.settings.node and (host := self.settings.node.listen_host):
            steps = self._wait_for(Listening, [self._scheduler]).endpoint
            listener = socket.create_server((host, 0), backlog=4096)  # the store alone would take all interfaces
            port = listener.getsockname()[1]
            host = host.replace("0.0.0.0", "127.0.0.1")
            self._store = dist.TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            self._set_node(rendezvous=f"tcp://{host}:{port}")
        while self._unprepared:  # without a limit, as for this node's own download
            self._turn()
        self._tell(Welcome(steps, self.settings.rendezvous, self.settings.allow_admin, self.settings.step_timeout))
        return self._spawn_own()

    def _announce(self) -> None:
        self._tell(self._ready)
        while self._starting:  # once clients are served, a SIGTERM anywhere must drain
            self._turn()
        super()._announce()

    def _processes(self) -> list[ProcessInfo]:
        return super()._processes() + [info for index in sorted(self._remote) for info in self._remote[index]]

    def _collect(self, timeout: float) -> list[tuple[EventSource, Event]]:
        events = self._collect_own(timeout)
        for index, message in self._hear():
            peer = self._peers[index]
            match message:
                case Fatal(reason, expected):  # its clock is not ours; a message comes before the tracebacks
                    named = reason if not expected or reason.startswith(f"{peer} ") else f"{peer}: {reason}"
                    events.append((peer, Fatal(named, at=0) if expected else Fatal(named, expected=False)))
                case Lost():
                    events.append((peer, Fatal(self._loss_of(index), at=0)))
                case Phase():
                    events.append((peer, message))
                case Resolved(facts):
                    for name, ours in _facts(self.settings).items():
                        if facts.get(name) != ours:
                            raise EngineError(f"{peer} has {name} {facts.get(name)}, and {self._member} has {ours}")
                case Prepared():
                    self._unprepared.discard(index)
                case Ready():
                    self._starting.discard(index)
                case Spawned(processes):
                    self._remote[index] = processes
                case Drain() if not self._leaving:
                    self._leaving = True
                    threading.Thread(target=self._leave, args=(f"{peer}{GOT_SIGTERM}",), daemon=True).start()
        return [(source, replace(each, at=math.inf) if _is_echo(each) else each) for source, each in events]

    def drain(self) -> None:
        self._leaving = True
        super().drain()

    def _leave(self, reason: str) -> None:
        self.drain()
        self.stop(reason)

    def _report_stall(self, what: str, children: list[Child]) -> str:
        if any(child.role != "worker" for child in children):
            return super()._report_stall(what, children)
        self._tell(Examine())
        findings = self._examine_own()
        silent = set(self._peers)
        deadline = time.monotonic() + 2 * STACK_SECONDS + VERDICT_SECONDS
        while silent and self._link and time.monotonic() < deadline:
            for index, message in self._link.read(wait=True):
                if isinstance(message, Findings):
                    findings += message.workers
                    silent.discard(index)
        report = describe_stall(what, sorted(findings, key=lambda finding: finding.rank))
        return f"{listed(self._member.noun, silent)} did not answer: {what}\n\n{report}" if silent else report

    def _end_all(self, reason: str) -> None:
        super()._end_all(reason)
        self._store = None


class Follower(Launcher):
    def __init__(self, member: Member, options: Options, embedded: bool) -> None:
        super().__init__(member, options, embedded)
        self._welcome: Welcome | None = None
        self._warm: Ready | None = None

    def drain(self) -> None:
        """The engine cannot go on without these workers, so all of it drains."""
        self._tell(Drain())
        wait_interruptibly(self.stopped, self._options.drain_timeout + VERDICT_SECONDS)

    def _start(self, model: str) -> str:
        member = self._member
        self._link = spoke = member.call("launchers", self._options)
        if member.port:
            self._console.info(f"{member} is calling {member.noun} 0 at {spoke.endpoint}")
        spoke.meet(member.arrival(), self._options.start_timeout)
        self.settings = self._resolve_on_node(model, spoke)
        self._tell(Resolved(_facts(self.settings)))
        with self._watching():
            check_weights(self.settings)
        self._tell(Prepared())
        while not self._welcome:  # the head has the time limits
            self._read(POLL_SECONDS)
        self.settings = replace(
            self.settings, allow_admin=self._welcome.allow_admin, step_timeout=self._welcome.step_timeout
        )
        steps, rendezvous = map(member.reach, (self._welcome.steps_address, self._welcome.rendezvous))
        self._set_node(steps_address=steps, rendezvous=rendezvous)
        self._spawn_own()
        self._tell(Spawned(self._processes()))
        while not self._warm:
            self._read(POLL_SECONDS)
        self.is_announced = True
        if member.port:
            self._console.info(
                f"{member} is ready with {listed('worker', member.ranks)}; clients go to {member.noun} 0"
            )
        threading.Thread(target=self._watch, name="latentserve-supervisor", daemon=True).start()
        self._tell(self._warm)
        return ""

    def _read(self, timeout: float) -> list[Event]:
        failures = []
        for source, event in self._collect_own(timeout):
            if isinstance(event, Phase):
                if event.done == 1:
                    source.phases += 1
                self._console.phase(event, source.rank)
                self._tell(event)
            elif isinstance(event, Fatal):
                failures.append(event if event.expected else replace(event, reason=f"{source} failed:\n{event.reason}"))
        self._handle_messages()
        if failures:
            self._tell(failure := min(failures, key=lambda each: each.at))
            deadline = time.monotonic() + VERDICT_SECONDS
            while time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                self._handle_messages()
            raise EngineError(failure.reason)
        return []

    def _handle_messages(self) -> None:
        for index, message in self._hear():
            match message:
                case Fatal(reason):
                    raise EngineError(reason)
                case Lost():
                    raise EngineError(self._loss_of(index))
                case Welcome():
                    self._welcome = message
                case Ready():
                    self._warm = message
                case Examine():
                    self._tell(Findings(self._examine_own()))


def launcher_for(member: Member, options: Options, *, embedded: bool = False) -> Launcher:
    return (Follower if member.index else Head)(member, options, embedded)
