"""The routes."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from latentserve.errors import EngineError, RequestError

from .answer import Answer, AnswerPlan, Json, json_response
from .backend import Backend, off_loop
from .bodies import Body, ChatBody, CompletionBody, DetokenizeBody, Generation, TokenizeBody, parse
from .chat import plan_chat
from .completions import plan_completion
from .feed import Origin
from .logprobs import token_text
from .prompting import Prompter

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=Generation)
T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
STALL_SECONDS = 30  # a step that has run for this long makes the server unhealthy


async def _content(request: Request) -> bytes:
    pieces = []
    size = 0
    async for piece in request.stream():
        if (size := size + len(piece)) > MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", "too_large")
        pieces.append(piece)
    return b"".join(pieces)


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
        self._prompter = Prompter(backend.codec)
        self.table = [
            Route("/v1/chat/completions", _Endpoint(self.chat), methods=["POST"]),
            Route("/v1/completions", _Endpoint(self.completions), methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
        ]

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, lambda body: plan_chat(self._backend, self._prompter, body))

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, lambda body: plan_completion(self._backend, body))

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._backend.check_model(request.path_params["name"])
        return json_response(self._card())

    async def tokenize(self, request: Request) -> Response:
        return json_response((await self._read(request, TokenizeBody, self._tokens))[1])

    async def detokenize(self, request: Request) -> Response:
        return json_response((await self._read(request, DetokenizeBody, self._text))[1])

    async def health(self, _: Request) -> Response:
        stats = await self._backend.stats()
        if stats.draining:
            raise EngineError("the engine is shutting down")
        if stats.stalled_seconds > STALL_SECONDS:
            raise EngineError(f"no step has finished for {stats.stalled_seconds:.0f} s")
        return json_response({"status": "ok", "steps": stats.steps})

    async def metrics(self, _: Request) -> Response:
        try:
            stats = await self._backend.stats()
        except EngineError:
            stats = None
        imbalance = await self._backend.expert_imbalance(stats) if stats else None
        return Response(self._backend.metrics.render(stats, imbalance), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request, kind: type[G], prepare: Callable[[G], AnswerPlan]) -> Answer:
        arrival = time.monotonic()
        body, plan = await self._read(request, kind, prepare)
        caller = request.client and request.client.host, str(body.safety_identifier or body.user)
        return Answer(self._backend, body, plan, Origin(caller, arrival))

    async def _read(self, request: Request, kind: type[B], prepare: Callable[[B], T]) -> tuple[B, T]:
        """The checked body, and what `prepare` makes of it."""
        content = await _content(request)

        def work() -> tuple[B, T]:
            body = parse(content, kind)
            self._backend.check_model(body.model)
            if isinstance(body, ChatBody | TokenizeBody):
                self._backend.check_characters("messages" if body.messages else "prompt", len(content))
            return body, prepare(body)

        return await off_loop(len(content), work)

    def _card(self) -> Json:
        backend = self._backend
        card = {"id": backend.name, "object": "model", "created": backend.created, "owned_by": "latentserve"}
        return card | {"max_model_len": backend.context}

    def _tokens(self, body: TokenizeBody) -> Json:
        codec = self._backend.codec
        if body.prompt is None:
            if body.messages is None:
                raise RequestError("give a prompt or messages", field="prompt")
            if body.add_special_tokens:
                raise RequestError("a chat template writes its own", field="add_special_tokens")
            ids = self._prompter.encode(body, body.tools)
        elif body.messages is not None or body.tools or body.chat_template_kwargs:
            raise RequestError("give a prompt or the fields of a chat, not both", field="prompt")
        else:
            ids = codec.encode(body.prompt, body.add_special_tokens is not False)
        texts = {"token_strs": [token_text(codec, token) for token in ids]} if body.return_token_strs else {}
        return {"count": len(ids), "max_model_len": self._backend.context, "tokens": ids} | texts

    def _text(self, body: DetokenizeBody) -> Json:
        self._backend.check_ids("tokens", body.tokens)
        return {"prompt": self._backend.codec.decode(body.tokens)}
