"""/v1/chat/completions and /v1/completions, whose responses have `choices`."""

from functools import partial

from latentserve.protocol import Delta
from latentserve.runtime.chat.bodies import ChatBody, CompletionBody
from latentserve.runtime.chat.model import ChatModel, in_terms_of
from latentserve.runtime.chat.writer import ResponseWriter
from latentserve.runtime.http.delivery import Order, event
from latentserve.runtime.http.errors import ApiError


class _Writer(ResponseWriter):
    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join([event(self.chunk(delta)) for delta in deltas])

    def last(self, error: ApiError | None) -> bytes:
        last = error.body if error else self.last_chunk()
        return (event(last) if last else b"") + b"data: [DONE]\n\n"


def order_choices(model: ChatModel, body: ChatBody | CompletionBody, name: str) -> Order:
    jobs = model.prepare(body)
    writer = _Writer(model.codec, body, jobs, name)
    return Order(jobs=jobs, writer=writer, stream=body.stream, rename=partial(in_terms_of, body))
