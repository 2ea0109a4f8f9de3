"""/v1/completions."""

from typing import Any

from latentserve.errors import RequestError
from latentserve.protocol import Delta
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import MAX_SAMPLES

from .answer import AnswerPlan, Json, Kind
from .backend import Backend
from .bodies import CompletionBody
from .feed import Job
from .logprobs import CompletionLogprobs
from .sampling import sampling_params
from .structure import response_schema

KIND = Kind("cmpl", "text_completion", "text_completion")
DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone


class _Choice:
    def __init__(self, codec: TextCodec, echoed: tuple[str, list[int]] | None, scored: bool) -> None:
        self._echoed = echoed
        self._logprobs = CompletionLogprobs(codec) if scored else None

    def chunk(self, delta: Delta) -> Json:
        echoed, self._echoed = self._echoed, None
        return {
            "index": delta.index,
            "text": echoed[0] + delta.text if echoed else delta.text,
            "logprobs": self._logprobs and self._logprobs.of(delta, echoed),
            "finish_reason": delta.finish_reason,
        }

    def whole(self, delta: Delta) -> Json:
        return self.chunk(delta)


def _prompts(given: str | list[Any]) -> list[str | list[int]]:
    kinds = set(map(type, given)) if isinstance(given, list) else {int}
    if int in kinds and len(kinds) > 1:
        raise RequestError("give a text, a list of token ids, or a list of these", field="prompt")
    prompts = [given] if int in kinds else list(given)
    if not prompts or not all(prompts):
        raise RequestError("is empty", field="prompt")
    return prompts


def plan_completion(backend: Backend, body: CompletionBody) -> AnswerPlan:
    codec = backend.codec
    prompts = _prompts(body.prompt)
    if not 1 <= len(prompts) * body.n <= MAX_SAMPLES:
        raise RequestError(f"a request has 1 to {MAX_SAMPLES} samples, and this has {len(prompts) * body.n}", field="n")
    defaults = backend.defaults | {"max_tokens": DEFAULT_MAX_TOKENS}
    scored = body.logprobs if body.echo else None
    overrides = {"logprobs": body.logprobs, "prompt_logprobs": scored, "json_schema": response_schema(body)}
    jobs = []
    choices = []
    for prompt in prompts:
        if isinstance(prompt, str):
            backend.check_characters("prompt", len(prompt))
            text = prompt
            ids = codec.encode(prompt, body.add_special_tokens)
        else:
            backend.check_ids("prompt", prompt)
            text = codec.decode(prompt) if body.echo and codec.has_tokenizer else ""
            ids = prompt
        jobs.append(Job(ids, sampling_params(body, defaults, backend.context - len(ids), **overrides)))
        choices += [
            _Choice(codec, (text, ids) if body.echo else None, body.logprobs is not None) for _ in range(body.n)
        ]
    aliases = {"prompt_logprobs": "logprobs", "json_schema": "response_format"}
    return AnswerPlan(kind=KIND, jobs=jobs, choices=choices, aliases=aliases)
