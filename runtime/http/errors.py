"""Failures, as statuses and as OpenAI's and Anthropic's error bodies."""

from typing import Any

from starlette.exceptions import HTTPException

from latentserve.errors import ContextLengthError, EngineError, RequestError

STATUS_OF_CODE = {"invalid": 400, "too_large": 413, "busy": 429, "failed": 500, "unavailable": 503}
TYPE_OF_STATUS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ANTHROPIC_TYPE_OF_STATUS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
CONTEXT_CODE = "context_length_exceeded"


class ApiError(Exception):
    """As in a `RequestError`, the message starts with the field at fault, if there is one."""

    def __init__(self, status: int, message: str, code: str | None = None, *, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status = status
        self.code = code
        self.field = field

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ContextLengthError():  # LangChain looks for the code in the message
                return cls(400, f"{error.reason} ({CONTEXT_CODE})", CONTEXT_CODE, field=error.field)
            case RequestError():
                return cls(STATUS_OF_CODE[error.code], error.reason, error.code, field=error.field)
            case EngineError():  # the rest of its message, a traceback, is for the operator
                return cls(503, str(error).partition("\n")[0].removesuffix(":"), "unavailable")
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "the HTTP server failed on this request; its log has the cause")

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPE_OF_STATUS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPE_OF_STATUS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}
