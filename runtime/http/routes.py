"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib import metadata
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from latentserve.errors import EngineError, RequestError
from latentserve.protocol import Stats
from latentserve.runtime.chat.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, Json, TokenizeBody, convert
from latentserve.runtime.chat.logprobs import token_text
from latentserve.runtime.chat.model import ChatModel
from latentserve.runtime.chat.prompting import short_enough

from .backend import Backend
from .choices import order_choices
from .delivery import Delivery, Order, json_response
from .exchange import Exchange
from .intake import decoded

B = TypeVar("B", bound=Body)
T = TypeVar("T")

MIN_DETOKENIZE_LIMIT = 1 << 18  # ids; a longer context raises it
STALL_SECONDS = 30  # a step that has run for this long makes the server unhealthy


def _version() -> str:
    try:
        return metadata.version("latentserve")
    except metadata.PackageNotFoundError:
        return "unknown"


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
        self._version = _version()
        self.table = [
            Route("/v1/chat/completions", _Endpoint(self.chat), methods=["POST"]),
            Route("/v1/completions", _Endpoint(self.completions), methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
            Route("/health", self.health),
            Route("/ready", self.ready),
            Route("/metrics", self.metrics),
            Route("/stats", self.stats),
            Route("/version", self.version),
        ]

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, order_choices)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, order_choices)

    async def models(self, request: Request) -> Response:
        names = self._backend.names
        listed = {"object": "list", "data": [self._card(request, name) for name in names]}
        pages = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response(listed | pages if request.state.exchange.is_anthropic else listed)

    async def model(self, request: Request) -> Response:
        self._backend.check_model(name := request.path_params["name"])
        return json_response(self._card(request, name))

    async def tokenize(self, request: Request) -> Response:
        return await self._read(request, TokenizeBody, lambda body: json_response(self._tokens(body)))

    async def detokenize(self, request: Request) -> Response:
        return await self._read(request, DetokenizeBody, lambda body: json_response(self._text(body)))

    async def health(self, _: Request) -> Response:
        return json_response({"status": "ok", "steps": (await self._healthy_stats()).steps})

    async def ready(self, _: Request) -> Response:
        stats = await self._healthy_stats()
        if stats.asleep or stats.paused:
            raise EngineError(f"the engine is {'asleep' if stats.asleep else 'paused'}")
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
        return Response(self._backend.metrics.render(stats, load and load.imbalance), media_type=CONTENT_TYPE_LATEST)

    async def _healthy_stats(self) -> Stats:
        stats = await self._backend.stats()
        if stats.draining:
            raise EngineError("the engine is shutting down")
        if stats.stalled_seconds > STALL_SECONDS:
            raise EngineError(f"no step has finished for {stats.stalled_seconds:.0f} s")
        return stats

    async def _answer(
        self, request: Request, kind: type[B], make_order: Callable[[ChatModel, B, str], Order]
    ) -> Delivery:
        exchange: Exchange = request.state.exchange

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
        exchange: Exchange = request.state.exchange
        content = await self._backend.intake.read(request, exchange)

        def work() -> T:
            body = convert(decoded(content), kind, self._model.ignored)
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

    def _tokens(self, body: TokenizeBody) -> Json:
        model = self._model
        if body.prompt is None:
            if not body.messages:
                raise RequestError("give a prompt or messages", field="prompt")
            if body.add_special_tokens:
                raise RequestError("a chat template writes its own", field="add_special_tokens")
            ids = model.chat_prompt(body)
        elif body.messages or body.tools or body.chat_template_kwargs:
            raise RequestError("give a prompt or the fields of a chat, not both", field="prompt")
        else:
            text = short_enough(body.prompt, model.context, "prompt")
            ids = model.codec.encode(text, body.add_special_tokens is not False)
        texts = {"token_strs": [token_text(model.codec, token) for token in ids]} if body.return_token_strs else {}
        return {"count": len(ids), "max_model_len": model.context, "tokens": ids} | texts

    def _text(self, body: DetokenizeBody) -> Json:
        model = self._model
        if len(body.tokens) > (limit := max(model.context, MIN_DETOKENIZE_LIMIT)):
            raise RequestError(f"give at most {limit}", "too_large", field="tokens")
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < model.vocab_size:
            raise RequestError(f"holds a token id outside the vocabulary of {model.vocab_size}", field="tokens")
        return {"prompt": model.codec.decode(body.tokens)}
