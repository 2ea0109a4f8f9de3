"""The ASGI application: what every request passes before its route, and how failures end."""

import hmac
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.errors import EngineError, RequestError

from .backend import Backend
from .delivery import json_response
from .errors import ApiError
from .exchange import HttpExchange
from .routes import Routes

# Probes and scrapers have no key, and get no log line.
OPEN_PATHS = {"/health", "/health_generate", "/ready", "/metrics", "/version"}
HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


async def _no_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    raise ApiError(404, f"there is no route {scope['path']!r:.200}; the APIs are under /v1", "unknown_url")


class App:
    def __init__(self, backend: Backend, api_key: str | None) -> None:
        self._backend = backend
        self._key = api_key
        self._routes = Routes(backend).table
        self._router = Router(self._routes, redirect_slashes=False, default=_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with this, Starlette raises its refusals and does not write them itself
        exchange = scope["state"]["exchange"] = HttpExchange(scope, self._backend.logs_text)
        path = scope["path"]
        status = None

        def noting_status(message: Message) -> Awaitable[None]:  # no coroutine of its own: each token passes here
            nonlocal status
            if status is None:
                status = message["status"]
                names = (b"x-request-id", b"request-id") if exchange.is_anthropic else (b"x-request-id",)
                message["headers"] = [*message["headers"], *((name, exchange.id.encode()) for name in names)]
            return send(message)

        try:
            if path not in OPEN_PATHS:
                self._check_key(exchange.headers)
            if path != "/version":
                await self._backend.require_ready()
            await self._router(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = ApiError.of(error)
            exchange.note_error(refusal)
            if status is None:
                headers = HEADERS_OF_STATUS.get(refusal.status) or getattr(error, "headers", None)
                body = refusal.anthropic_body | {"request_id": exchange.id} if exchange.is_anthropic else refusal.body
                await json_response(body, refusal.status, headers)(scope, receive, noting_status)
            if not isinstance(error, ApiError | RequestError | EngineError | HTTPException):
                raise  # for the log
        finally:
            self._backend.intake.release(exchange)
            status = status or scope["state"].get("status", 499)  # the connection's refusal, or the client left first
            route = next((each.path_format for each in self._routes if each.path_regex.match(path)), "other")
            self._backend.metrics.responses[route, status] += 1
            if path not in OPEN_PATHS:
                exchange.end(status)

    def _check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(each.strip().encode(), self._key.encode()) for each in given):
            reason = "the API key is missing or wrong; send it as a bearer token, or as x-api-key"
            raise ApiError(401, reason, "invalid_api_key")


def build_app(backend: Backend, api_key: str | None) -> ASGIApp:
    app = App(backend, api_key)
    if api_key is None:  # any web page that the user opens could then use the server
        return app
    return CORSMiddleware(app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
