"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from latentserve._version import version
from latentserve.errors import EngineError, RequestError
from latentserve.protocol import Stats
from latentserve.runtime.chat.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, Json, TokenizeBody, convert
from latentserve.runtime.chat.model import ChatModel

from .apis.choices import order_choices
from .apis.generate import GenerateBody, order_generate
from .apis.messages import count_message_tokens, order_message
from .apis.messages_body import MessagesBody
from .apis.responses import count_input_tokens, order_response
from .apis.responses_body import ResponsesBody
from .apis.tokens import detokenize, tokenize
from .backend import Backend
from .controls import ControlRoutes
from .delivery import Delivery, Order, json_response
from .exchange import HttpExchange
from .intake import decoded

B = TypeVar("B", bound=Body)
T = TypeVar("T")

STALL_SECONDS = 30  # a step that has run for this long makes the server unhealthy


class _Endpoint:
    """Starlette would wrap a plain function, and with it each event's way out, for handlers that we do not have."""

    def __init__(self, respond: Callable[[Request], Awaitable[Response]]) -> None:
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._model = backend.model
        self._version = version()
        self.table = [
            self._generating("/v1/chat/completions", ChatBody, order_choices),
            self._generating("/v1/completions", CompletionBody, order_choices),
            self._generating("/v1/responses", ResponsesBody, order_response),
            self._generating("/v1/messages", MessagesBody, order_message),
            self._computing("/v1/responses/input_tokens", ResponsesBody, count_input_tokens),
            self._computing("/v1/messages/count_tokens", MessagesBody, count_message_tokens),
            self._computing("/tokenize", TokenizeBody, tokenize),
            self._computing("/detokenize", DetokenizeBody, detokenize),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/health", self.health),
            Route("/health_generate", self.health),  # SGLang's probe
            Route("/ready", self.ready),
            Route("/metrics", self.metrics),
            Route("/stats", self.stats),
            Route("/version", self.version),
        ]
        if backend.allows_admin:
            self.table += ControlRoutes(backend).table
            self.table.append(self._generating("/generate", GenerateBody, partial(order_generate, backend.routing)))

    async def models(self, request: Request) -> Response:
        names = self._backend.names
        listed = {"object": "list", "data": [self._card(request, name) for name in names]}
        pages = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response(listed | pages if request.state.exchange.is_anthropic else listed)

    async def model(self, request: Request) -> Response:
        self._backend.check_model(name := request.path_params["name"])
        return json_response(self._card(request, name))

    async def health(self, _: Request) -> Response:
        return json_response({"status": "ok", "steps": (await self._healthy_stats()).steps})

    async def ready(self, _: Request) -> Response:
        stats = await self._healthy_stats()
        if stats.asleep or stats.paused:
            raise EngineError(f"the engine is {'asleep' if stats.asleep else 'paused'}")
        if stats.weights != "ready":
            raise EngineError(f"the weights are not whole: {stats.weights}")
        return json_response({"status": "ready"})

    async def version(self, _: Request) -> Response:
        return json_response({"version": self._version})

    async def stats(self, _: Request) -> Response:
        stats = await self._backend.stats()
        return json_response({"stats": stats, "expert_load": await self._backend.expert_load(stats)})

    async def metrics(self, _: Request) -> Response:
        try:
            stats = await self._backend.stats()
        except EngineError:
            stats = None
        load = await self._backend.expert_load(stats) if stats else None
        imbalance = load.imbalance if load else None
        return Response(self._backend.metrics.render(stats, imbalance), media_type=CONTENT_TYPE_LATEST)

    async def _healthy_stats(self) -> Stats:
        stats = await self._backend.stats()
        if stats.draining:
            raise EngineError("the engine is shutting down")
        if stats.stalled_seconds > STALL_SECONDS:
            raise EngineError(f"no step has finished for {stats.stalled_seconds:.0f} s")
        return stats

    def _generating(self, path: str, kind: type[B], make_order: Callable[[ChatModel, B, str], Order]) -> Route:
        return Route(path, _Endpoint(partial(self._answer, kind, make_order)), methods=["POST"])

    def _computing(self, path: str, kind: type[B], compute: Callable[[ChatModel, B], Json]) -> Route:
        async def respond(request: Request) -> Response:
            return await self._read(request, kind, lambda body: json_response(compute(self._model, body)))

        return Route(path, respond, methods=["POST"])

    async def _answer(
        self, kind: type[B], make_order: Callable[[ChatModel, B, str], Order], request: Request
    ) -> Delivery:
        exchange: HttpExchange = request.state.exchange

        def prepare(body: B) -> Order:
            order = make_order(self._model, body, body.model or self._backend.names[0])
            try:
                self._backend.check_jobs(order.jobs, exchange)
            except RequestError as error:
                raise order.rename(error) from None
            return order

        return Delivery(self._backend, await self._read(request, kind, prepare), exchange)

    async def _read(self, request: Request, kind: type[B], prepare: Callable[[B], T]) -> T:
        """What `prepare` makes of the checked body."""
        exchange: HttpExchange = request.state.exchange
        content = await self._backend.intake.read(request, exchange)

        def work() -> T:
            given = decoded(content, takes_ids=kind in (CompletionBody, DetokenizeBody, GenerateBody))
            body = convert(given, kind, self._model.ignored)
            exchange.name_user(body.safety_identifier or body.user)
            self._backend.check_model(body.model)
            return prepare(body)

        return await self._backend.intake.off_loop(exchange, len(content), work)

    def _card(self, request: Request, name: str) -> Json:
        backend = self._backend
        card = {"id": name, "max_model_len": self._model.context}
        if not request.state.exchange.is_anthropic:
            return card | {"object": "model", "created": backend.created, "owned_by": "latentserve"}
        return card | {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(backend.created, UTC),
            "lifecycle": "active",
            "max_input_tokens": self._model.context,
        }
