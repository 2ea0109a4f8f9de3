"""From a request to all that its samples need. What can take more than a few milliseconds is done beside the loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import Consult, Generate
from latentserve.runtime.chat import wire
from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.markers import CALL_FORMATS
from latentserve.runtime.chat.model import ChatModel, Job
from latentserve.runtime.messages import EMBEDDED, EmbeddedPrompt, packed_ids
from latentserve.runtime.settings import Settings

from .bulk import check_json
from .embeds import embedded_prompt
from .frames import read_whole
from .grammars import Grammar, Grammars, Source, grammar_source, has_grammar
from .guide import Guide, Rules, needs_rules
from .sample import Reading
from .stops import StopSet
from .text import TextCodec
from .turns import Turns
from .validation import (
    check_params,
    check_routed_experts,
    check_volume,
    packed_prompt,
    prompt_ids,
    resolved_params,
    stop_strings,
)
from .vocabulary import Vocabulary

THREADS = 4
THREADS_PER_CALLER = 2
# The quota counts memory in tokens of four bytes. These are what a Python object takes of them, about.
ID_WEIGHT = 24
STRING_WEIGHT = 32
_WITHOUT_LISTS: dict[str, Any] = dict.fromkeys(("stop", "bad_words", "allowed_token_ids"))


@dataclass(kw_only=True, slots=True)
class Prepared:
    prompt: bytes  # `packed_ids`
    embedded: EmbeddedPrompt | None = None
    params: SamplingParams  # as the scheduler wants them
    reading: Reading
    weight: int  # of the parameters, in the quota's tokens
    first_mask: bytes | None = None
    rules: Rules | None = None  # for the later masks, unless the first holds for all tokens


@dataclass(slots=True)
class _Draft:
    """All but the grammar and the rules."""

    prepared: Prepared
    params: SamplingParams
    source: Source | None


def is_quick(request: Generate) -> bool:
    """Of a small frame: whether it needs no template and no masks."""
    params = request.params
    if request.messages is not None or request.body is not None:
        return False
    if request.answer and (params.thinking_token_budget is not None or params.min_tokens):
        return False
    return not (params.allowed_token_ids or params.bad_words or has_grammar(params))


class Preparer:
    def __init__(self, settings: Settings, codec: TextCodec, model: ChatModel) -> None:
        self._settings = settings
        self._codec = codec
        self.model = model
        self._vocabulary = Vocabulary(codec, settings.vocab_size)
        self._grammars = Grammars(self._vocabulary)
        self._turns = Turns(THREADS, THREADS_PER_CALLER)

    def at_once(self, request: Generate) -> Prepared:
        return self._draft(request).prepared

    async def aside(self, frame: bytes, caller: bytes, is_flat: bool) -> Prepared:
        """A request waits as its frame, whose size the quota knows; decoded, it may be sixty times as large."""
        draft = await self._turns.run(caller, lambda: self._draft(read_whole(frame, Generate, is_flat)))
        form = draft.prepared.reading.form
        fallback = form.fallback if form else None
        grammar = await self._grammar(draft.source, fallback, caller) if draft.source else None
        if grammar or needs_rules(draft.params, form):
            await self._turns.run(caller, partial(self._add_rules, draft, grammar))
        return draft.prepared

    async def consult(self, frame: bytes, caller: bytes) -> msgspec.Raw:
        def answer() -> msgspec.Raw:
            question = read_whole(frame, Consult).question
            check_json("body", question)
            return msgspec.Raw(msgspec.msgpack.encode(wire.consult(self.model, question)))

        return await self._turns.run(caller, answer)

    async def _grammar(self, source: Source, fallback: str | None, caller: bytes) -> Grammar:
        try:
            return await self._grammars.of(source, caller)
        except RequestError:
            if not fallback:
                raise
        return await self._grammars.of(Source("grammar", fallback), caller)

    def _draft(self, request: Generate) -> _Draft:
        codec = self._codec
        vocab_size = self._settings.vocab_size
        context = self.model.context
        check_params(request.params, vocab_size, self._settings.max_queue)
        if embedded := embedded_prompt(request, self._settings, context) if request.prompt_embeds else None:
            prompt, given, form = [EMBEDDED] * embedded.embeds.shape[0], request.params, None
            packed = packed_ids(prompt)
        else:
            prompt, given, form = self._job(request)[:3]
            packed = packed_prompt(prompt, "prompt" if request.messages is None else "messages", vocab_size, context)
        source = grammar_source(given)
        params = resolved_params(given, codec, vocab_size, context, len(prompt))
        check_volume(params, len(prompt))
        routing = self._settings.routed_experts if params.routed_experts else None
        if params.routed_experts:
            check_routed_experts(routing, params.n * len(prompt))

        eos_ids = () if params.ignore_eos else self._vocabulary.eos_ids
        own_ids = frozenset(params.stop_token_ids or ()).difference(eos_ids)
        is_own = bool(form and form.thinking)  # only this process knows when the thinking is over
        for_scheduler = replace(params, **_WITHOUT_LISTS, stop_token_ids=[*eos_ids, *(() if is_own else own_ids)])
        stops = stop_strings(params)
        reading = Reading(
            request_id=request.id,
            prompt_tokens=len(prompt),
            params=replace(for_scheduler, logit_bias=None, stop_token_ids=None),
            new_detokenizer=partial(codec.new_detokenizer, params.skip_special_tokens),
            stops=StopSet(stops) if stops else None,
            stop_ids=own_ids,
            form=form,
            takes_apart=request.messages is not None,
            # A grammar allows a tag in any tokens, and keeps it out of strings itself.
            tag_ids=codec.ids_of(CALL_FORMATS[form.calls].element_tokens if form and form.calls and not source else ()),
            routing=routing,
        )
        strings = [*stops, *(params.bad_words or ()), *(form.tools if form else ())]
        strings += [key for keys in form.types.values() for key in keys] if form else []
        weight = ID_WEIGHT * (len(params.logit_bias or ()) + len(own_ids))
        weight += STRING_WEIGHT * len(strings) + 2 * sum(map(len, strings))
        weight += len(source.text if source else "") + len((form and form.fallback) or "")
        weight += len(embedded.embeds.data) // 4 if embedded else 0
        prepared = Prepared(prompt=packed, embedded=embedded, params=for_scheduler, reading=reading, weight=weight)
        return _Draft(prepared, params, source)

    def _job(self, request: Generate) -> Job:
        settings = self._settings
        if request.prompt is not None and request.messages is not None:
            raise RequestError("give a prompt or messages, not both", field="prompt")
        if request.messages is None and request.body is None:
            form = None if request.answer is None else AnswerForm.read(request.answer)
            return Job(
                prompt_ids(request.prompt, request.params, self._codec, self.model.context), request.params, form
            )
        if request.answer is not None:
            raise RequestError("is only for a prompt without a body", field="answer")
        check_json("body", request.body)
        of_tools = [message.get(key) for message in request.messages or () for key in ("tool_calls", "tools")]
        check_json("messages", of_tools, (str, int))
        job = wire.prepare(self.model, request.messages, request.prompt, request.body, request.params)
        check_params(job.params, settings.vocab_size, settings.max_queue)
        return job

    def _add_rules(self, draft: _Draft, grammar: Grammar | None) -> None:
        prepared = draft.prepared
        guide = Guide(Rules(draft.params, prepared.reading.form, grammar, self._vocabulary))
        prepared.first_mask = guide.mask().tobytes()
        prepared.rules = None if guide.is_settled else guide.rules
        prepared.weight += len(prepared.first_mask) // 4
