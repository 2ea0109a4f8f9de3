"""A request until its last reply, and its line in the log."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from latentserve.errors import RequestError
from latentserve.protocol import Delta
from latentserve.runtime.request_log import RequestRecord

from .grammars import Grammar


@dataclass(eq=False, slots=True, kw_only=True)
class OpenRequest:
    """It holds `n` samples, `tokens` and its `grammar` of its caller's quotas."""

    client: bytes
    id: int
    caller: bytes  # the client, and whom it speaks for
    stream: bool
    n: int
    record: RequestRecord | None  # None: its client keeps the log
    tokens: int = 0
    grammar: Grammar | None = None
    arrived: float = field(default_factory=time.monotonic)
    samples: set[int] = field(default_factory=set)  # those that have not finished
    preparing: asyncio.Task[Any] | None = None
    texts: list[str] | None = None  # of the first sample, if the log shows text
    _reasons: set[str] = field(default_factory=set)

    def note(self, delta: Delta) -> None:
        if not (record := self.record):
            return
        record.generated_tokens = (record.generated_tokens or 0) + len(delta.token_ids)
        if record.queue_seconds is None and (delta.token_ids or delta.finish_reason == "length"):
            record.queue_seconds = delta.queue_seconds
            record.cached_tokens = delta.cached_tokens
        if delta.finish_reason:
            self._reasons.add(delta.finish_reason)
        if self.texts is not None and not delta.index:
            self.texts.append(delta.text)

    def log(self, error: RequestError | None, shows_text: bool) -> None:
        if not (record := self.record):
            return
        record.seconds = time.monotonic() - self.arrived
        record.finish_reason = ",".join(sorted(self._reasons | ({"abort"} if self.samples else set()))) or None
        record.answer = "".join(self.texts) if self.texts else None
        log_ending(record, error, shows_text)


def new_record(client: bytes, request_id: int, caller: str = "") -> RequestRecord:
    return RequestRecord(id=str(request_id), caller=caller or client.hex(), route="zmq", status="ok")


def log_ending(record: RequestRecord, error: RequestError | None, shows_text: bool) -> None:
    if error:
        record.status = error.code
        record.field = error.field
        record.error = str(error) if shows_text else None
    record.log()
