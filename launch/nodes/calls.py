"""Calls that every rank of an embedded engine makes. Rank 0 runs them, and all get its result or its error."""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from latentserve._connection import as_builtin
from latentserve.errors import EngineError, RequestError
from latentserve.launch.options import Options

from .launchers import VERDICT_SECONDS, Launcher
from .links import Hub, Spoke, listed
from .member import Member
from .messages import Call, CallReply, Lost


def _digest(value: Any) -> bytes:
    try:
        return hashlib.sha256(msgspec.msgpack.encode(value, enc_hook=as_builtin, order="deterministic")).digest()
    except (TypeError, ValueError, OverflowError, RecursionError):
        try:  # maps with keys that are not text cannot be sorted
            return hashlib.sha256(msgspec.msgpack.encode(value, enc_hook=as_builtin)).digest()
        except (TypeError, ValueError, OverflowError, RecursionError):
            return b""  # rank 0's client says what is wrong with it


def _error(reply: CallReply) -> Exception:
    if reply.kind == "engine":
        return EngineError(reply.error)
    if reply.kind == "timeout":
        return TimeoutError(reply.error)
    return RequestError(str(reply.error), reply.kind, field=reply.field)


class Calls:
    def __init__(self, launcher: Launcher, member: Member, options: Options) -> None:
        self._launcher = launcher
        self._member = member
        self._patience = options.start_timeout
        self.lock = threading.RLock()  # held for a call
        self._replies: list[CallReply] = []
        self._link: Hub | Spoke = (
            member.call("calls", options) if member.index else member.listen("calls", launcher.folder, options)
        )
        try:
            if isinstance(self._link, Hub):
                self._link.meet(self._patience, lambda _: None)
            else:
                self._link.meet(member.arrival(), self._patience)
        except BaseException:
            self._link.close()
            raise

    def make(self, method: str, arguments: dict[str, Any], work: Callable[[], Any], result: Any) -> Any:
        """`arguments` must be the same on all ranks. `result` is the type of what `work` returns."""
        call = Call(method, {name: _digest(value) for name, value in arguments.items()})
        with self.lock:
            self._check_engine()
            try:
                reply = self._follow(call) if self._member.index else self._lead(call, work)
            except BaseException as error:  # the ranks are out of step from here on
                known = isinstance(error, EngineError)
                self._launcher.stop(str(error) if known else f"{self._member} left {method} with {error!r}")
                self._link.send(CallReply(error=self._launcher.stop_reason, kind="engine"))
                if known:
                    raise EngineError(self._launcher.stop_reason) from None
                raise
        if reply.error is not None:
            raise _error(reply)
        return msgspec.msgpack.decode(reply.value, type=result)

    def close(self) -> None:
        self._link.close()

    def _check_engine(self) -> None:
        if self._launcher.stop_reason:
            raise EngineError(self._launcher.stop_reason)

    def _lead(self, call: Call, work: Callable[[], Any]) -> CallReply:
        calls = dict[int, Call]()
        deadline = time.monotonic() + self._patience
        while missing := set(range(1, self._member.count)) - calls.keys():
            self._check_engine()
            if time.monotonic() > deadline:
                raise self._late(listed("rank", missing), call)
            calls |= {rank: message for rank, message in self._link.read(wait=True) if isinstance(message, Call)}
        reply = next(filter(None, (_difference(call, calls[rank], rank) for rank in sorted(calls))), None)
        if reply is None:
            self._link.send(CallReply())
            try:
                reply = CallReply(msgspec.msgpack.encode(work()))
            except RequestError as error:
                reply = CallReply(error=error.reason, kind=error.code, field=error.field)
            except TimeoutError as error:
                reply = CallReply(error=str(error), kind="timeout")
        self._link.send(reply)
        return reply

    def _follow(self, call: Call) -> CallReply:
        self._link.send(call)
        deadline = time.monotonic() + self._patience + VERDICT_SECONDS  # rank 0 knows better who is missing
        while not self._receive():
            self._check_engine()
            if time.monotonic() > deadline:
                raise self._late("rank 0", call)
        if (agreed := self._replies.pop(0)).error is not None:
            return agreed
        # A rank that has its result may close the engine while ours is still on its way.
        deadline = math.inf
        while not self._receive():
            if self._launcher.stop_reason:
                deadline = min(deadline, time.monotonic() + 10 * VERDICT_SECONDS)
            if time.monotonic() > deadline:
                self._check_engine()
        return self._replies.pop(0)

    def _receive(self) -> bool:
        for _, message in self._link.read(wait=not self._replies):
            if isinstance(message, CallReply):
                self._replies.append(message)
            elif isinstance(message, Lost):
                self._launcher.stopped.wait(0 if self._replies else VERDICT_SECONDS)  # it knows the reason
                self._replies.append(CallReply(error=self._launcher.stop_reason or "lost rank 0", kind="engine"))
        return bool(self._replies)

    def _late(self, who: str, call: Call) -> EngineError:
        return EngineError(
            f"{who} did not call {call.method} within start_timeout, {self._patience:g} s: every rank makes every call"
        )


def _difference(first: Call, other: Call, rank: int) -> CallReply | None:
    if other.method != first.method:
        return CallReply(error=f"rank 0 called {first.method}, and rank {rank} called {other.method}", field="call")
    for name, digest in first.digests.items():
        if other.digests.get(name) != digest:
            reason = f"rank {rank} gave other {name} to {first.method} than rank 0; all ranks must give the same"
            return CallReply(error=reason, field=name)
    return None
