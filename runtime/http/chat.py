"""/v1/chat/completions."""

from latentserve.errors import RequestError
from latentserve.protocol import Delta
from latentserve.runtime.tokenizer.markers import CALL_FORMATS
from latentserve.runtime.tokenizer.text import TextCodec
from latentserve.runtime.tokenizer.validation import MAX_SAMPLES

from .answer import AnswerPlan, Json, Kind
from .backend import Backend
from .bodies import ChatBody, Tool
from .feed import Job
from .logprobs import chat_logprobs
from .markup import Markup
from .prompting import Prompter
from .sampling import sampling_params
from .structure import call_grammar, response_schema

KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")


class _Choice:
    def __init__(self, codec: TextCodec, markup: Markup | None) -> None:
        self._codec = codec
        self._markup = markup
        self._begun = False

    def chunk(self, delta: Delta) -> Json:
        reason: str | None = delta.finish_reason
        if self._markup is None:
            gained = {"content": delta.text}
        elif reason is None:
            gained = self._markup.push(delta.text)
        else:
            gained = self._markup.finish(delta.text, stopped=reason == "stop")
            reason = "tool_calls" if reason == "stop" and self._markup.ends_with_calls else reason
        if not self._begun:
            self._begun = True
            gained = {"role": "assistant", **gained}
        logprobs = None if delta.logprobs is None else chat_logprobs(self._codec, delta)
        return {"index": delta.index, "delta": gained, "logprobs": logprobs, "finish_reason": reason}

    def whole(self, delta: Delta) -> Json:
        choice = self.chunk(delta)
        message = choice["message"] = choice.pop("delta")
        message.setdefault("content", None if "tool_calls" in message else "")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice


def _offered_tools(prompter: Prompter, body: ChatBody) -> list[Tool]:
    choice = body.tool_choice
    tools = [] if body.tool_choice == "none" else body.tools
    if choice == "required" and not tools:
        raise RequestError("a call is required, and there are no tools", field="tool_choice")
    if isinstance(choice, Tool) and all(tool.function.name != choice.function.name for tool in tools):
        raise RequestError(f"{choice.function.name!r:.100} is not among the tools", field="tool_choice")
    if tools and prompter.call_format is None:
        known = ", ".join(each.name for each in CALL_FORMATS)
        raise RequestError(
            f"this model writes its calls in none of the formats that are supported: {known}", field="tools"
        )
    return tools


def plan_chat(backend: Backend, prompter: Prompter, body: ChatBody) -> AnswerPlan:
    if not 1 <= body.n <= MAX_SAMPLES:
        raise RequestError(f"{body.n} is outside the range 1 to {MAX_SAMPLES}", field="n")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("needs logprobs to be true", field="top_logprobs")
    tools = _offered_tools(prompter, body)
    if tools and body.regex is not None:
        raise RequestError("cannot be given together with tools", field="regex")
    prompt = prompter.encode(body, tools)
    calls = prompter.call_format if tools else None
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    schema = response_schema(body)
    grammar = None
    prescribed = schema is not None or body.regex is not None or body.tool_choice not in ("auto", "none")
    if calls and (prescribed or any(tool.function.strict for tool in tools)):
        schema = None
        grammar = call_grammar(body, calls, prompter.spelling(calls))
    params = sampling_params(
        body,
        backend.defaults,
        backend.context - len(prompt),
        max_tokens=body.max_completion_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        stop=[*stop, calls.call.close] if calls and not body.parallel_tool_calls else None,
        json_schema=schema,
        grammar=grammar,
    )
    # A prescribed answer starts with the first token, and leaves no room for thinking.
    thinking, is_thinking = (None, False) if prescribed else (prompter.thinking, prompter.opens_thinking(prompt))
    choices = [
        _Choice(backend.codec, Markup(thinking, is_thinking, calls) if thinking or calls else None)
        for _ in range(body.n)
    ]
    aliases = {"prompt": "messages", "logprobs": "top_logprobs", "json_schema": "response_format", "grammar": "tools"}
    if body.max_completion_tokens is not None:
        aliases["max_tokens"] = "max_completion_tokens"
    return AnswerPlan(kind=KIND, jobs=[Job(prompt, params)], choices=choices, aliases=aliases)
