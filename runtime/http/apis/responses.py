"""/v1/responses: the answer as OpenAI's output items."""

import itertools
import time
from collections.abc import Iterator

import msgspec

from latentserve.errors import RequestError
from latentserve.runtime.chat.bodies import Json
from latentserve.runtime.chat.model import ChatModel, Job, in_terms_of
from latentserve.runtime.chat.turns import as_object
from latentserve.runtime.http.delivery import Order
from latentserve.runtime.http.errors import ApiError

from .responses_body import ResponsesBody
from .responses_tools import Custom, Function, Offer
from .translation import Block, BlockWriter, new_id

MAX_REPEATED_BYTES = 4 << 20  # a stream writes them three times, on the event loop
ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"thinking": "response.reasoning_text", "text": "response.output_text"}


def _part(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item_id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.key}"


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _text_event(block: Block, stage: str, fields: Json) -> Json:
    event = {"type": f"{TEXT_EVENTS[block.kind]}.{stage}", **_place(block), **fields}
    return event | {"logprobs": []} if block.kind == "text" else event


class _Writer(BlockWriter):
    def __init__(self, job: Job, body: ResponsesBody, offers: dict[str, Offer], name: str) -> None:
        super().__init__(job)
        self._offers = offers
        self._numbers = itertools.count()
        asked = {
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": body.reasoning,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": [tool for tool in body.tools if tool["type"] != "web_search"],
        }
        self._head: Json = {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in asked.items()}
        if sum(map(len, self._head.values())) > MAX_REPEATED_BYTES:
            reason = f"what a response repeats, such as tools and metadata, may have {MAX_REPEATED_BYTES >> 20} MiB"
            raise RequestError(reason, "too_large", field=max(asked, key=lambda key: len(self._head[key])))
        self._head |= {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": name}
        self._head |= {"temperature": job.params.temperature, "top_p": job.params.top_p, "truncation": "disabled"}
        self._head |= {"store": False, "background": False, "previous_response_id": None, "error": None}

    def _encoded(self, event: Json) -> bytes:
        return super()._encoded(event | {"sequence_number": next(self._numbers)})

    def _response(self) -> Json:
        is_cut = self._end is not None and self._end.finish_reason == "length"
        return self._head | {
            "status": "in_progress" if self._end is None else "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": self._counts() if self._end else None,
        }

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }

    def _item(self, block: Block, is_done: bool = True) -> Json:
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            return item | self._call(block) | {"call_id": f"call_{block.key}"}
        kind = (
            {"type": "reasoning", "summary": []}
            if block.kind == "thinking"
            else {"type": "message", "role": "assistant"}
        )
        return item | kind | {"content": [_part(block)] if is_done else []}

    def _call(self, block: Block) -> Json:
        tool, namespace = self._offers[block.name]
        if not isinstance(tool, Function | Custom):
            return {"type": "tool_search_call", "execution": "client", "arguments": as_object(block.text or "{}")}
        named = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
        if isinstance(tool, Function):
            return named | {"type": "function_call", "arguments": block.text}
        text = as_object(block.text).get("input")
        return named | {"type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}

    def _began(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response()}

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_done=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call":
            yield _text_event(block, "delta", {"delta": text})
        elif isinstance(self._offers[block.name].tool, Function):
            yield {"type": "response.function_call_arguments.delta", **_place(block), "delta": text}

    def _closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        place = _place(block)
        if block.kind != "call":
            yield _text_event(block, "done", {"text": block.text})
            yield {"type": "response.content_part.done", **place, "part": _part(block)}
        elif item["type"] == "function_call":
            yield {
                "type": "response.function_call_arguments.done",
                **place,
                "name": item["name"],
                "arguments": block.text,
            }
        elif item["type"] == "custom_tool_call":
            yield {"type": "response.custom_tool_call_input.delta", **place, "delta": item["input"]}
            yield {"type": "response.custom_tool_call_input.done", **place, "input": item["input"]}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _ended(self) -> Iterator[Json]:
        response = self._response()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: ApiError) -> Iterator[Json]:
        """Some clients look for the first of these, and others for the second."""
        for block in self._blocks[-1:]:
            block.is_cut = True
        cause = {"code": "server_error", "message": str(error)}
        yield {"type": "error", **cause, "param": error.field, **error.body}
        yield {"type": "response.failed", "response": self._response() | {"status": "failed", "error": cause}}


def order_response(model: ChatModel, body: ResponsesBody, name: str) -> Order:
    chat, offers = body.as_chat(model.ignored)
    job = body.prepare(model, chat)
    return Order(
        jobs=[job],
        writer=_Writer(job, body, offers, name),
        stream=body.stream,
        rename=lambda error: body.in_own_terms(in_terms_of(chat, error)),
    )


def count_input_tokens(model: ChatModel, body: ResponsesBody) -> Json:
    chat, _ = body.as_chat(model.ignored)
    return {"object": "response.input_tokens", "input_tokens": body.count(model, chat)}
