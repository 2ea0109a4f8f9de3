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

from .answer import json_response
from .backend import Backend
from .errors import ApiError
from .routes import Routes

OPEN_PATHS = {"/health", "/metrics"}  # probes and scrapers have no key
HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


async def _no_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    raise ApiError(404, f"there is no route {scope['path']!r:.200}; the OpenAI API is under /v1", "unknown_url")


class App:
    def __init__(self, backend: Backend, api_key: str | None) -> None:
        self._backend = backend
        self._key = api_key
        self._routes = Routes(backend).table
        self._router = Router(self._routes, redirect_slashes=False, default=_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with this, Starlette raises its refusals and does not write them itself
        status = None

        def noting_status(message: Message) -> Awaitable[None]:  # no coroutine of its own: each token passes here
            nonlocal status
            status = status or message["status"]
            return send(message)

        try:
            self._check_key(scope)
            await self._backend.require_ready()
            await self._router(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status is None:
                refusal = ApiError.of(error)
                headers = HEADERS_OF_STATUS.get(refusal.status) or getattr(error, "headers", None)
                await json_response(refusal.body, refusal.status, headers)(scope, receive, noting_status)
            if not isinstance(error, ApiError | RequestError | EngineError | HTTPException):
                raise  # for the log
        finally:
            route = next((each.path_format for each in self._routes if each.path_regex.match(scope["path"])), "other")
            self._backend.metrics.responses[route, status or 499] += 1  # 499: the client left first

    def _check_key(self, scope: Scope) -> None:
        if self._key is not None and scope["path"] not in OPEN_PATHS:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._key.encode()):
                raise ApiError(401, "the API key is missing or wrong; send it as a bearer token", "invalid_api_key")


def build_app(backend: Backend, api_key: str | None) -> ASGIApp:
    app = App(backend, api_key)
    if api_key is None:  # any web page that the user opens could then use the server
        return app
    return CORSMiddleware(app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
