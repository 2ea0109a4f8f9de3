"""What launchers tell each other, beside some of the lifeline's events."""

from typing import Any, Literal

import msgspec

from latentserve.errors import ErrorCode
from latentserve.launch.watchdog import Finding
from latentserve.protocol import ProcessInfo
from latentserve.runtime.lifeline import Drain, Fatal, Phase, Ready


class _Message(msgspec.Struct, tag=True):
    pass


class Arrive(_Message):
    """A follower's first message."""

    index: int
    count: int
    called: str | None  # the IP address at which it found the head


class Met(_Message):
    """All have arrived."""

    called: str | None  # the last node's


class Resolved(_Message):
    facts: dict[str, Any]  # that must be the same everywhere


class Prepared(_Message):
    """The follower has its weight files."""


class Welcome(_Message):
    """Start your workers."""

    steps_address: str
    rendezvous: str
    allow_admin: bool
    step_timeout: float


class Spawned(_Message):
    processes: list[ProcessInfo]


class Examine(_Message):
    """The engine has stalled. Answered by `Findings`."""


class Findings(_Message):
    workers: list[Finding]


class Lost(_Message):
    """Not sent: a link's own last word about a peer."""


# On the second link of an embedded engine.


class Call(_Message):
    method: str
    digests: dict[str, bytes]  # by argument


class CallReply(_Message):
    """A call gets two: once all ranks have made it, and with its result. An error is the last."""

    value: bytes = b""
    error: str | None = None
    kind: ErrorCode | Literal["engine", "timeout"] = "invalid"
    field: str | None = None  # of a `RequestError`, whose `reason` is then in `error`


Message = (
    Arrive | Met | Resolved | Prepared | Welcome | Spawned | Examine | Findings | Lost | Call | CallReply
    | Phase | Ready | Drain | Fatal
)  # fmt: skip
