"""The one log line of a request that has finished or was refused."""

import json
import logging
import re

import msgspec

MAX_LABEL = 200  # characters of an id, a caller or a path, which the client chooses
MAX_TEXT = 8192

logger = logging.getLogger(__name__)


class RequestRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What is None stays out of the line. Counts are sums over the samples, and times those of the first to start."""

    id: str
    caller: str
    route: str  # an HTTP path, or "zmq"
    status: int | str  # HTTP's; over ZMQ, "ok" or an `ErrorCode`
    code: str | None = None  # of a refusal. Its message may quote the request, so that counts as text
    field: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float | None = None
    finish_reason: str | None = None  # with commas, where the samples differ
    # Text, which is set only with --log-text.
    error: str | None = None
    prompt: str | None = None
    answer: str | None = None

    def log(self) -> None:
        if logger.isEnabledFor(logging.INFO):
            figures = {name: _shortened(name, value) for name, value in msgspec.to_builtins(self).items()}
            line = " ".join(f"{name}={_word(value)}" for name, value in figures.items())
            logger.info("request %s", line, extra={"figures": figures})


def _shortened(name: str, value: str | float) -> str | float:
    if not isinstance(value, str):
        return round(value, 4)
    limit = MAX_TEXT if name in ("error", "prompt", "answer") else MAX_LABEL
    return value if len(value) <= limit else f"{value[: limit // 2]}...{value[-limit // 2 :]}"


def _word(value: str | float) -> str:
    """As in logfmt. No client's text can start a line or a field, or reach a terminal as a control character."""
    return str(value) if re.fullmatch(r"[\w.:/,@+-]+", str(value), re.ASCII) else json.dumps(value)
