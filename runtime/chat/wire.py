"""Bodies that come over the engine's own socket: from `Client.chat`, and from batch files."""

from typing import Any

import msgspec

from latentserve.errors import RequestError
from latentserve.params import SamplingParams

from .bodies import BODY_OF_URL, ChatBody, CompletionBody, Json, checked, convert
from .model import ChatModel, Job

SPELLED_AT_ONCE = 4096


def prepare(
    model: ChatModel,
    messages: list[Json] | None,
    prompt: str | list[int] | None,
    body: Json | None,
    params: SamplingParams,
) -> Job:
    """A `Generate` with messages or a body. The body outranks `params`."""
    fields = {"n": params.n} | (body or {})
    if own := fields.keys() & {"messages", "prompt", "stream"}:
        raise RequestError("is the request's own field, and no part of its body", field=min(own))
    if fields["n"] != params.n:
        raise RequestError("give it in the sampling parameters", field="n")
    if messages is None:
        return model.prepare_completion(convert(fields | {"prompt": prompt}, CompletionBody, model.ignored), params)[0]
    try:
        return model.prepare_chat(convert(fields | {"messages": messages}, ChatBody, model.ignored), params)
    except RequestError as error:
        if error.field and error.field.startswith("messages["):
            raise error.reworded(reason=str(error).removeprefix("messages"), field="messages") from None
        if error.field == "top_logprobs" and "top_logprobs" not in fields:
            raise error.reworded(field="logprobs") from None
        raise


class AskJobs(msgspec.Struct, tag=True):
    """Answered by `Jobs`."""

    url: str
    body: Json


class Jobs(msgspec.Struct):
    jobs: list[Job]
    ignored: list[str]


class AskTokens(msgspec.Struct, tag=True):
    """Answered by `Tokens`, for the ids from `start` on."""

    start: int


class Tokens(msgspec.Struct):
    spellings: list[bytes]  # none at the vocabulary's end
    special: list[int]


def consult(model: ChatModel, question: Json) -> Any:
    """What a client without the tokenizer needs in order to serve a body as the HTTP process does."""
    asked: AskJobs | AskTokens = checked(question, AskJobs | AskTokens)  # type: ignore[arg-type]
    if isinstance(asked, AskJobs):
        if asked.url not in BODY_OF_URL:
            raise RequestError(f"is none of {', '.join(BODY_OF_URL)}", field="url")
        jobs = model.prepare(convert(asked.body, BODY_OF_URL[asked.url], model.ignored))
        return Jobs(jobs, list(model.ignored))
    ids = range(model.vocab_size)[max(asked.start, 0) :][:SPELLED_AT_ONCE]
    special = model.codec.special_ids if model.codec.has_tokenizer else ()
    return Tokens(list(map(model.codec.token_bytes, ids)), [token for token in ids if token in special])
