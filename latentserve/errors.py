"""The errors that users see."""

from typing import Literal, Self

# The request is wrong; it is past a size limit; the queue is full; the engine is shutting down;
# the engine could not run it.
ErrorCode = Literal["invalid", "too_large", "busy", "unavailable", "failed"]
HALF_A_PAIR = "holds half a surrogate pair, which is no character; it may have been cut in the middle of an emoji"


class RequestError(Exception):
    """One request was refused or has failed. The message starts with the field or limit; the engine goes on.

    `field` names that field or limit, if there is one, and `reason` is the rest of the message.
    """

    def __init__(self, message: str, code: ErrorCode = "invalid", *, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.code = code
        self.field = field
        self.reason = message

    def reworded(self, *, reason: str | None = None, field: str | None = None) -> Self:
        """The same kind of error, in a caller's own terms."""
        return type(self)(reason or self.reason, self.code, field=field or self.field)


class ContextLengthError(RequestError):
    """The prompt, or the prompt and `max_tokens`, do not fit the context."""

    @classmethod
    def of(cls, context: int, excess: str, field: str) -> Self:
        """Agent frameworks match this phrase, and then shorten the history."""
        reason = f"this model's maximum context length is {context} tokens, and {excess}"
        return cls(reason, "invalid" if field == "max_tokens" else "too_large", field=field)


class EngineError(Exception):
    """The engine could not start, has failed or cannot be reached."""
