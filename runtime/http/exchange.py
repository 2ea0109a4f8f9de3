"""One request's identity, and what its log line will say."""

import re
import time
import uuid
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from latentserve.runtime.request_log import MAX_LABEL, RequestRecord

from .errors import ApiError


class HttpExchange:
    def __init__(self, scope: Scope, logs_text: bool = False) -> None:
        self.arrival = time.monotonic()
        self.logs_text = logs_text
        self.headers = Headers(scope=scope)
        given = self.headers.get("x-request-id", "")
        self.id = given if re.fullmatch(rf"[ -~]{{1,{MAX_LABEL}}}", given) else uuid.uuid4().hex
        forwarded = self.headers.get("x-forwarded-for", "").partition(",")[0].strip()[:MAX_LABEL]
        self.address: str = forwarded or (scope["client"][0] if scope["client"] else "-")
        self.record = RequestRecord(id=self.id, caller=self.address, route=scope["path"], status=0)
        self.is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in self.headers
        self.abort_id: str | None = None  # with one, it can be aborted, and then returns what it has
        self.body_bytes = 0  # that are charged to its address

    @property
    def caller(self) -> str:
        """Whose share of the engine it uses."""
        return self.record.caller

    def name_user(self, user: Any) -> None:
        if isinstance(user, str | int) and user != "":
            self.record.caller = f"{self.address}/{str(user)[:MAX_LABEL]}"

    def note_error(self, error: ApiError) -> None:
        self.record.code = error.code
        self.record.field = error.field
        if self.logs_text:
            self.record.error = str(error)

    def end(self, status: int) -> None:
        self.record.status = status
        self.record.seconds = time.monotonic() - self.arrival
        self.record.log()
