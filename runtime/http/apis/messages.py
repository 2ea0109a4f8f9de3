"""/v1/messages: the answer in Anthropic's form."""

from collections.abc import Iterator

from latentserve.errors import ContextLengthError, RequestError
from latentserve.runtime.chat.bodies import Json
from latentserve.runtime.chat.model import ChatModel, Job, in_terms_of
from latentserve.runtime.chat.turns import as_object
from latentserve.runtime.http.delivery import Order
from latentserve.runtime.http.errors import ApiError

from .messages_body import MessagesBody
from .translation import Block, BlockWriter, new_id

# By a block's kind: the type of its deltas, and their key.
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = as_object(block.text or "{}")
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments}
    if block.kind == "thinking":  # clients drop a block that has no signature; nothing checks it here
        return {"type": "thinking", "thinking": block.text, "signature": block.key if block.pieces else ""}
    return {"type": "text", "text": block.text}


class _Writer(BlockWriter):
    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": name}

    def _response(self) -> Json:
        return self._head | {"content": list(map(_content, self._blocks)), "usage": self._counts()} | self._stop()

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _stop(self) -> Json:
        if self._end is None:
            reason = None
        elif self._end.finish_reason == "length":
            reason = "max_tokens"
        elif self._parser.ends_with_calls:
            reason = "tool_use"
        elif isinstance(self._end.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._end.stop_reason}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._response()}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thinking":
            signature = {"type": "signature_delta", "signature": block.key}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def _failed(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body


def _overflow(error: ContextLengthError, context: int, job: Job | None) -> RequestError:
    """This API has no codes. Its clients match these words, and read the figures to compact or to ask for less."""
    if job is None:
        words = "prompt is too long"
    elif error.field == "max_tokens":
        figures = f"{len(job.prompt)} + {job.params.max_tokens} > {context}"
        words = f"input length and `max_tokens` exceed context limit: {figures}"
    else:
        words = f"prompt is too long: {len(job.prompt)} tokens > {context} maximum"
    return error.reworded(reason=f"{words}; {error.reason}")


def order_message(model: ChatModel, body: MessagesBody, name: str) -> Order:
    chat = body.as_chat()
    try:
        job = body.prepare(model, chat)
    except ContextLengthError as error:
        raise _overflow(error, model.context, None) from None

    def rename(error: RequestError) -> RequestError:
        error = body.in_own_terms(in_terms_of(chat, error))
        return _overflow(error, model.context, job) if isinstance(error, ContextLengthError) else error

    return Order(jobs=[job], writer=_Writer(job, name), stream=body.stream, rename=rename)


def count_message_tokens(model: ChatModel, body: MessagesBody) -> Json:
    try:
        return {"input_tokens": body.count(model, body.as_chat())}
    except ContextLengthError as error:
        raise _overflow(error, model.context, None) from None
