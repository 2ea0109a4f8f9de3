"""The errors that users see."""

from typing import Literal

# The request is wrong; it is past a size limit; the queue is full; the engine is shutting down;
# the engine could not run it.
ErrorCode = Literal["invalid", "too_large", "busy", "unavailable", "failed"]


class RequestError(Exception):
    """One request was refused or has failed. The message starts with the field or limit; the engine goes on.

    `field` names that field or limit, if there is one, and `reason` is the rest of the message.
    """

    def __init__(self, message: str, code: ErrorCode = "invalid", *, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.code = code
        self.field = field
        self.reason = message


class EngineError(Exception):
    """The engine could not start, has failed or cannot be reached."""
