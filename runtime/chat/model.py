"""From a request's body to the engine's jobs."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.runtime.settings import Settings
from latentserve.runtime.tokenizer.grammars import FIELDS
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import MAX_SAMPLES, check_params, short_enough, truncated

from .bodies import ChatBody, CompletionBody, Generation, Tool
from .form import AnswerForm
from .habits import Habits
from .markers import CALL_FORMATS, CallFormat, Tags
from .prompting import Prompt, Prompter
from .sampling import read_defaults, sampling_params, with_default_length
from .structure import Demand, call_grammar, demand_of, given_demand
from .value_types import SchemaTypes

COMPLETION_TOKENS = 16  # OpenAI's default, for that route alone
MAX_PROMPT_TOKENS = 1 << 24  # of all of a request's samples
MAX_RETURNED_ENTRIES = 1 << 21  # prompt tokens that come back, with their best logprobs
GARBLED = (
    "the chat template garbles a second round of tool calls: the server writes earlier calls itself, "
    "but their results may be marked wrongly. Give a --chat-template if you use tools"
)


class Job(NamedTuple):
    """One prompt of a request."""

    prompt: list[int]
    params: SamplingParams
    answer: AnswerForm | None = None  # of a chat
    echo: str = ""  # the prompt's text, where the response repeats it


class ChatModel:
    """A request's cost here is linear in its size, and threads may share one.

    `base`, where a method takes it, is the parameters of an SDK call. They stand in for the checkpoint's defaults.
    """

    def __init__(
        self,
        codec: TextCodec,
        *,
        vocab_size: int,
        max_queue: int,
        defaults: dict[str, Any],
        ignored: Collection[str] = (),
    ) -> None:
        self.codec = codec
        self.vocab_size = vocab_size
        self.context = 0  # for its owner to set, once the engine is ready
        self.defaults = defaults
        self.ignored = ignored
        self._max_queue = max_queue
        self._base = msgspec.structs.replace(SamplingParams(**defaults), max_tokens=None)
        self._habits = Habits(codec)
        self._prompter = Prompter(codec, self._habits)
        if (calls := self.call_format) and codec.ids_of(calls.element_tokens):
            codec.split_tokens_in_calls()

    @classmethod
    def of(cls, settings: Settings, codec: TextCodec, notify: Callable[[str], None] | None = None) -> Self:
        model = cls(
            codec,
            vocab_size=settings.vocab_size,
            max_queue=settings.max_queue,
            defaults=read_defaults(Path(settings.folder)),
            ignored=settings.ignore_fields,
        )
        with contextlib.suppress(RequestError):  # a template that cannot be read fails chats alone
            if notify and model._habits.garbles_calls:
                notify(GARBLED)
        return model

    @property
    def call_format(self) -> CallFormat | None:
        with contextlib.suppress(RequestError):
            return self._habits.call_format
        return None

    def prepare(self, body: ChatBody | CompletionBody) -> list[Job]:
        return [self.prepare_chat(body)] if isinstance(body, ChatBody) else self.prepare_completion(body)

    def chat_prompt(self, body: ChatBody) -> list[int]:
        body, shown = self._prompter.with_all_tools(body)
        return self._prompter.encode(body, shown, partial(self._short_enough, "messages", self._base)).ids

    def prepare_chat(self, body: ChatBody, base: SamplingParams | None = None) -> Job:
        body, shown = self._prompter.with_all_tools(body)
        params = self._chat_params(body, base or self._base)
        demand = demand_of(body, base or self._base)
        calls = self._call_format(body, demand)
        bound = partial(self._short_enough, "messages", params)
        prompt = self._prompter.encode(body, shown, bound, any_role=base is not None)
        ids = truncated(prompt.ids, params, self.context)
        self._check_volume(body, params, len(ids))
        if base is None:
            params = with_default_length(params, self.defaults.get("max_tokens"), self.context - len(ids))
        forced = calls is not None and body.tool_choice != "auto"
        fallback = None
        if calls and (forced or demand or any(tool.function.strict for tool in body.tools)):
            params = replace(params, grammar=call_grammar(body, calls, demand))
            loose = call_grammar(body, calls, demand, loose=True)
            fallback = loose if loose != params.grammar else None
        elif demand:
            params = replace(params, **{demand.kind: demand.value})
        thinking = self._thinking(prompt, is_prescribed=forced or demand is not None)
        if body.thinks is False and self._may_think(prompt):  # the template has no switch, and the model opens the tag
            params = replace(params, thinking_token_budget=0)
        answer = AnswerForm(
            thinking=thinking,
            opened=prompt.opened,
            continues=prompt.continues,
            calls=calls.name if calls else None,
            tools=frozenset(tool.function.name for tool in body.tools if calls),
            types=_argument_types(body, calls),
            max_calls=1 if calls and not body.parallel_tool_calls else None,
            calls_lead=calls is not None and demand is not None,
            fallback=fallback,
        )
        return Job(ids, params, answer)

    def prepare_completion(self, body: CompletionBody, base: SamplingParams | None = None) -> list[Job]:
        prompts = _prompts(body.prompt)
        if not 1 <= (samples := len(prompts) * body.n) <= MAX_SAMPLES:
            raise RequestError(f"a request has 1 to {MAX_SAMPLES} samples, and this has {samples}", field="n")
        params = sampling_params(body, base or self._base)
        if body.logprobs is not None:
            params = replace(params, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None:
            if body.prompt_logprobs not in (None, body.logprobs):
                raise RequestError("must equal `logprobs` when the prompt is echoed", field="prompt_logprobs")
            params = replace(params, prompt_logprobs=body.logprobs)
        if demand := demand_of(body, base or self._base):
            params = replace(params, **{demand.kind: demand.value})
        self._check_params(body, params, len(prompts))
        default = COMPLETION_TOKENS if base is None else None
        limited = replace(params, max_tokens=default) if params.max_tokens is None else params
        jobs = []
        tokens = 0
        for prompt in prompts:
            whole = self._encoded(prompt, body.add_special_tokens, params)
            ids = truncated(whole, limited, self.context)
            self._check_volume(body, params, tokens := tokens + len(ids))
            echo = ""
            if body.echo and self.codec.has_tokenizer:
                echo = prompt if isinstance(prompt, str) and ids is whole else self.codec.decode(ids)
            jobs.append(Job(ids, with_default_length(params, default, self.context - len(ids)), echo=echo))
        return jobs

    def _encoded(self, prompt: str | list[int], add_special_tokens: bool, params: SamplingParams) -> list[int]:
        if isinstance(prompt, str):
            return self.codec.encode(self._short_enough("prompt", params, prompt), add_special_tokens)
        if not 0 <= min(prompt) <= max(prompt) < self.vocab_size:
            raise RequestError(f"holds a token id outside the vocabulary of {self.vocab_size}", field="prompt")
        return prompt

    def _short_enough(self, field: str, params: SamplingParams, text: str) -> str:
        return short_enough(text, self.codec, self.context, field, bool(params.truncate_prompt_tokens))

    def _chat_params(self, body: ChatBody, base: SamplingParams) -> SamplingParams:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("needs logprobs to be true", field="top_logprobs")
        params = sampling_params(body, base)
        if body.logprobs:
            params = replace(params, logprobs=body.top_logprobs or 0)
        if body.max_completion_tokens is not None:
            params = replace(params, max_tokens=body.max_completion_tokens)
        if body.thinking and body.thinking.budget_tokens is not None and body.thinking_token_budget is None:
            params = replace(params, thinking_token_budget=body.thinking.budget_tokens)
        if body.tools and body.tool_choice == "none" and (calls := self._habits.call_format):
            # The tools stay in the prompt, whose prefix is cached, so the model may well try to call one.
            openings = {*calls.openings, *(calls.section or ())[:1], calls.token}
            banned = {token: -100.0 for token, text in self.codec.added_tokens.items() if text in openings}
            params = replace(params, logit_bias=banned | (params.logit_bias or {}) or None)
        self._check_params(body, params, prompts=1)
        return params

    def _check_params(self, body: Generation, params: SamplingParams, prompts: int) -> None:
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("cannot be streamed", field="prompt_logprobs")
        try:
            check_params(params, self.vocab_size, self._max_queue, prompts)
        except RequestError as error:
            raise in_terms_of(body, error) from None

    def _check_volume(self, body: ChatBody | CompletionBody, params: SamplingParams, prompt_tokens: int) -> None:
        echoes = isinstance(body, CompletionBody) and body.echo
        if (tokens := prompt_tokens * params.n) > MAX_PROMPT_TOKENS:
            reason = f"prompt tokens x n is over {MAX_PROMPT_TOKENS}"
            raise RequestError(reason, "too_large", field="n" if params.n > 1 else "prompt")
        entries = tokens * (1 + (params.prompt_logprobs or 0))
        if (echoes or body.prompt_logprobs is not None) and entries > MAX_RETURNED_ENTRIES:
            reason = f"prompt tokens x n x (1 + the logprobs of each) is over {MAX_RETURNED_ENTRIES}"
            raise RequestError(reason, "too_large", field="echo" if echoes else "prompt_logprobs")

    def _call_format(self, body: ChatBody, demand: Demand | None) -> CallFormat | None:
        """None where the answer has no calls."""
        choice = body.tool_choice
        if choice == "required" and not body.tools:
            raise RequestError("a call is required, and there are no tools", field="tool_choice")
        if isinstance(choice, Tool) and all(tool.function.name != choice.function.name for tool in body.tools):
            raise RequestError(f"{choice.function.name!r:.100} is not among the tools", field="tool_choice")
        if not body.tools or choice == "none":
            return None
        if self._habits.call_format is None:
            reason = f"this model writes its calls in none of the formats that are supported: {', '.join(CALL_FORMATS)}"
            raise RequestError(reason, field="tools")
        if demand and demand.kind != "json_schema":
            raise RequestError("cannot be given together with tools", field=demand.field)
        return self._habits.call_format

    def _may_think(self, prompt: Prompt) -> bool:
        """Whether the model is one that opens the tag itself, and the prompt leaves it the choice."""
        tags = self._habits.thinking
        is_known = tags is not None and self.codec.template_has(tags.close)
        return is_known and not (prompt.opened or prompt.closed or prompt.continues)

    def _thinking(self, prompt: Prompt, is_prescribed: bool) -> Tags | None:
        """A vocabulary may have the tags though its model never thinks, so they are no way out of a grammar unless
        both the template and the vocabulary know them.
        """
        tags = self._habits.thinking
        if prompt.opened or not tags:
            return tags
        may_open = (
            self._may_think(prompt) and self.codec.has_token(tags.open) if is_prescribed else not prompt.continues
        )
        return tags if may_open else None


def in_terms_of(body: Generation, error: RequestError) -> RequestError:
    """The engine's refusal, with the name that the request has for the field."""
    names = {"prompt_logprobs": "logprobs"} if body.prompt_logprobs is None else {}
    if error.field in FIELDS and (demand := given_demand(body, SamplingParams())):
        names[demand.kind if demand.kind in FIELDS else "grammar"] = demand.field
    if isinstance(body, ChatBody):
        names = {"prompt": "messages", "logprobs": "top_logprobs", "grammar": "tools"} | names
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if body.thinking_token_budget is None:
            names["thinking_token_budget"] = "thinking.budget_tokens"
    return error.reworded(field=names.get(error.field or ""))


def _argument_types(body: ChatBody, calls: CallFormat | None) -> dict[str, dict[str, int]]:
    if not (calls and calls.elements) or calls.elements.states_types:
        return {}
    return {tool.function.name: SchemaTypes(tool.function.parameters).of_arguments() for tool in body.tools}


def _prompts(given: str | list[Any]) -> list[str | list[int]]:
    kinds = set(map(type, given)) if isinstance(given, list) else {int}
    if int in kinds and len(kinds) > 1:
        raise RequestError("give a text, a list of token ids, or a list of these", field="prompt")
    prompts = [given] if int in kinds else list(given)
    if not prompts or not all(prompts):
        raise RequestError("is empty", field="prompt")
    return prompts
