"""OpenAI's response to a chat or a completion, whole or in chunks."""

import time
import uuid

from latentserve.protocol import Delta

from .bodies import ChatBody, CompletionBody, Json, StreamOptions
from .events import joined
from .form import AnswerForm
from .logprobs import CompletionLogprobs, Vocabulary, chat_logprobs, encoded, prompt_logprobs
from .model import Job
from .parser import AnswerParser


class Usage:
    """A delta's `index` counts through all the jobs' samples, here and below."""

    def __init__(self, jobs: list[Job]) -> None:
        self._samples = jobs[0].params.n
        self.prompt = sum(len(job.prompt) for job in jobs)
        self.cached = 0
        self.generated = 0
        self.reasoning = 0  # of the generated

    def add(self, delta: Delta) -> None:
        self.generated += len(delta.token_ids)
        self.reasoning += delta.reasoning_tokens
        if delta.index % self._samples == 0:  # a prompt counts once, whatever n is
            self.cached += delta.cached_tokens

    def as_json(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


class _ChatChoice:
    def __init__(self, vocabulary: Vocabulary, body: ChatBody, form: AnswerForm | None) -> None:
        self._vocabulary = vocabulary
        self._body = body
        self._parser = AnswerParser(form) if form and (form.thinking or form.calls) else None
        self._begun = False

    def entry(self, delta: Delta) -> Json:
        reason: str | None = delta.finish_reason
        gained: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        if self._parser is None:
            gained["content"] = delta.text
        else:
            parser = self._parser
            parser.token_ends += delta.tag_ends
            events = parser.finish(delta.text, stopped=reason == "stop") if reason else parser.push(delta.text)
            self._add(gained, *joined(events))
            reason = "tool_calls" if reason == "stop" and parser.ends_with_calls else reason
        if not self._body.stream:
            gained.setdefault("content", None if "tool_calls" in gained else "")
        return {
            "index": delta.index,
            "delta" if self._body.stream else "message": gained,
            "logprobs": None if delta.logprobs is None else chat_logprobs(self._vocabulary, delta),
            "finish_reason": reason,
        }

    def _add(self, gained: Json, reasoning: str, content: str, calls: list[Json]) -> None:
        if reasoning and self._body.include_reasoning:
            gained["reasoning_content"] = gained["reasoning"] = reasoning
        if content:
            gained["content"] = content
        for call in calls:
            entry: Json = {"index": call["index"]} if self._body.stream else {}
            if "id" in call:
                entry |= {"id": call["id"], "type": "function"}
            entry["function"] = {key: call[key] for key in ("name", "arguments") if key in call}
            gained.setdefault("tool_calls", []).append(entry)


class _TextChoice:
    def __init__(self, vocabulary: Vocabulary, body: CompletionBody, job: Job) -> None:
        self._echoed = (job.echo, job.prompt) if body.echo else None
        self._logprobs = None if body.logprobs is None else CompletionLogprobs(vocabulary)

    def entry(self, delta: Delta) -> Json:
        echoed, self._echoed = self._echoed, None
        return {
            "index": delta.index,
            "text": echoed[0] + delta.text if echoed else delta.text,
            "logprobs": self._logprobs and self._logprobs.of(delta, echoed),
            "finish_reason": delta.finish_reason,
        }


class ResponseWriter:
    def __init__(self, vocabulary: Vocabulary, body: ChatBody | CompletionBody, jobs: list[Job], model: str) -> None:
        self._vocabulary = vocabulary
        self._body = body
        self._jobs = jobs
        self._options = body.stream_options or StreamOptions()
        self._choices: dict[int, _ChatChoice | _TextChoice] = {}
        self.usage = Usage(jobs)
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def whole(self, deltas: list[Delta]) -> Json:
        """Each delta is a whole sample."""
        deltas = sorted(deltas, key=lambda delta: delta.index)
        is_chat = isinstance(self._body, ChatBody)  # vLLM has the prompt's logprobs once in a chat
        entries = (self._entry(delta) | ({} if is_chat else self._scores(delta)) for delta in deltas)
        choices = list(map(encoded, entries))
        scores = self._scores(deltas[0]) if is_chat else {}
        return self._head | {"choices": choices, "usage": self.usage.as_json()} | scores

    def chunk(self, delta: Delta) -> Json:
        chunk = {**self._head, "choices": [self._entry(delta)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self.usage.as_json()
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def last_chunk(self) -> Json | None:
        return self._head | {"choices": [], "usage": self.usage.as_json()} if self._options.include_usage else None

    def _scores(self, delta: Delta) -> Json:
        if self._body.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(self._vocabulary, self._job(delta).prompt, delta)}

    def _job(self, delta: Delta) -> Job:
        return self._jobs[delta.index // self._jobs[0].params.n]

    def _entry(self, delta: Delta) -> Json:
        self.usage.add(delta)
        if (choice := self._choices.get(delta.index)) is None:
            if isinstance(self._body, ChatBody):
                choice = _ChatChoice(self._vocabulary, self._body, self._job(delta).answer)
            else:
                choice = _TextChoice(self._vocabulary, self._body, self._job(delta))
            self._choices[delta.index] = choice
        entry = choice.entry(delta)
        if self._body.return_token_ids:
            entry["token_ids"] = delta.token_ids
        return entry
