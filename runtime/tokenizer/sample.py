"""One sample's way from the scheduler's tokens to the client's deltas."""

from collections.abc import Callable
from dataclasses import dataclass

from latentserve.params import SamplingParams
from latentserve.protocol import Delta, FinishReason, RoutedExperts
from latentserve.runtime.chat.events import joined
from latentserve.runtime.chat.form import AnswerForm
from latentserve.runtime.chat.parser import AnswerParser
from latentserve.runtime.messages import Progress
from latentserve.runtime.settings import RoutingShape

from .detokenizer import Detokenizer
from .phases import Phases
from .stops import StopSet, StopStrings


@dataclass(frozen=True, kw_only=True, slots=True)
class Reading:
    """How a request's tokens become text, and where they end. Its samples share this."""

    request_id: int = 0
    prompt_tokens: int = 0
    params: SamplingParams
    new_detokenizer: Callable[[], Detokenizer]
    stops: StopSet | None = None
    stop_ids: frozenset[int] = frozenset()  # the request's own, of which the scheduler may not know
    form: AnswerForm | None = None
    takes_apart: bool = False  # into the deltas' reasoning, content and calls
    tag_ids: frozenset[int] = frozenset()  # the added tokens that tell the markup of calls from their strings
    routing: RoutingShape | None = None  # if it has asked for its routed experts


class Sample:
    def __init__(self, reading: Reading, index: int) -> None:
        self._reading = reading
        self._params = reading.params
        self.generated = 0
        self._delta = self._empty_delta(index)
        self._delta.prompt_tokens = reading.prompt_tokens
        self._texts: list[str] = []
        self._length = 0  # of the tokens' text
        self._reasoning_sent = 0
        self._is_begun = False
        self._weight_version = ""  # of its last token
        self._routed_experts: list[bytes] = []
        self._routed_tokens_sent = 0

    def _begin(self) -> None:
        """Not before it is needed: a request may have thousands of samples that wait."""
        reading = self._reading
        form = reading.form
        self._is_begun = True
        self._detokenizer = reading.new_detokenizer()
        self._stops = StopStrings(reading.stops, self._params.include_stop_str_in_output) if reading.stops else None
        self._phases = Phases(form) if form and (form.thinking or form.max_calls) else None
        self._parser = AnswerParser(form) if form and reading.takes_apart else None  # sees what the stops let through

    @property
    def finished(self) -> bool:
        return self._delta.finish_reason is not None

    @property
    def unsent_top_logprobs(self) -> int:
        of_prompt = len(self._delta.prompt_top_logprobs or ()) * (self._params.prompt_logprobs or 0)
        return of_prompt + len(self._delta.top_logprobs or ()) * (self._params.logprobs or 0)

    @property
    def _armed_stops(self) -> StopStrings | None:
        return self._stops if self.generated >= self._params.min_tokens else None

    def add(self, progress: Progress, weight_version: str = "") -> None:
        delta = self._delta
        if not self._is_begun:
            self._begin()
            delta.cached_tokens = progress.cached_tokens
            delta.queue_seconds = progress.queue_seconds
            delta.prompt_logprobs = progress.prompt_logprobs
            delta.prompt_top_logprobs = progress.prompt_top_logprobs
        tokens = progress.tokens
        if weight_version != self._weight_version and tokens:
            self._weight_version = weight_version
            delta.weight_versions.append((self.generated, weight_version))
        if self._reading.routing:
            self._routed_experts.append(progress.routed_experts)
        phases = self._phases
        for index, token in enumerate(tokens):
            self.generated += 1
            delta.token_ids.append(token)
            if delta.logprobs is not None:
                delta.logprobs.append(progress.logprobs[index])
            if delta.top_logprobs is not None and progress.top_logprobs:
                delta.top_logprobs.append(progress.top_logprobs[index].copy())  # or it would hold the whole frame
            is_own_stop = token in self._reading.stop_ids and self._may_stop()
            if is_own_stop or (progress.finish_reason == "stop" and index == len(tokens) - 1):
                delta.stop_reason = token if is_own_stop else None
                keeps_text = self._params.include_stop_str_in_output
                if not self._take(self._text_of(token) if keeps_text else ""):
                    self.finish("stop")
                return
            if self._take(self._text_of(token)):
                return
            stops = None if phases and not phases.has_answer else self._armed_stops
            if stops and stops.completed_by(self._detokenizer.pending()):
                return self.finish("stop")
        if progress.finish_reason:
            self.finish(progress.finish_reason)

    def finish(self, reason: FinishReason) -> None:
        if self._is_begun:
            rest = self._detokenizer.flush()
            if rest and self._take(rest, is_token=False):
                return
            if self._phases and self._phases.is_thinking:
                self._texts.append(self._phases.flush())
            elif self._phases and self._write(self._phases.flush()):
                return
        self._end(reason)

    def take_delta(self) -> Delta:
        """All that was added since the last call."""
        delta, self._delta = self._delta, self._empty_delta(self._delta.index)
        delta.text = "".join(self._texts)
        self._texts = []
        if self._is_begun and (routing := self._reading.routing):
            delta.routed_experts = self._take_routed_experts(routing)
        if self._is_begun and self._phases:
            delta.reasoning_tokens = self._phases.reasoning_tokens - self._reasoning_sent
            self._reasoning_sent = self._phases.reasoning_tokens
        if self._is_begun and (parser := self._parser):
            reason = delta.finish_reason
            parser.token_ends += delta.tag_ends
            events = parser.finish(delta.text, stopped=reason == "stop") if reason else parser.push(delta.text)
            delta.reasoning, delta.content, delta.tool_calls = joined(events)
            delta.tool_calls_whole = reason is not None and parser.ends_with_calls
        elif self._reading.takes_apart:
            delta.content = delta.text
        return delta

    def _take_routed_experts(self, routing: RoutingShape) -> RoutedExperts:
        """A stop string can end the sample before the last of the tokens that came together."""
        tokens = self._reading.prompt_tokens + self.generated - 1 - self._routed_tokens_sent
        data = b"".join(self._routed_experts)[: tokens * routing.token_bytes]
        self._routed_experts = []
        self._routed_tokens_sent += tokens
        return RoutedExperts((tokens, len(routing.moe_layers), routing.top_k), routing.dtype, data)

    def _text_of(self, token: int) -> str:
        text = self._detokenizer.push(token)
        self._length += len(text)
        if token in self._reading.tag_ids:
            self._delta.tag_ends.append(self._length)
            if self._phases:
                self._phases.note_token(self._length)
        return text

    def _may_stop(self) -> bool:
        return self.generated > self._params.min_tokens and not (self._phases and self._phases.is_thinking)

    def _take(self, text: str, is_token: bool = True) -> bool:
        """Add text of any phase; true if the sample ends with it."""
        if not (phases := self._phases):
            return self._write(text)
        counted = phases.reasoning_tokens
        thinking, answer = phases.push(text)
        if not is_token and phases.reasoning_tokens > counted:
            phases.reasoning_tokens -= 1
        self._texts.append(thinking)
        if not self._write(answer) and phases.is_over:
            self._end("stop")
        return self.finished

    def _write(self, text: str) -> bool:
        """Add text of the answer; true if it completes a stop string."""
        if stops := self._armed_stops:
            text = stops.push(text)
            if stops.hit:
                self._delta.finish_reason = "stop"
                self._delta.stop_reason = stops.hit
        self._texts.append(text)
        return self.finished

    def _end(self, reason: FinishReason) -> None:
        if self._is_begun and self._stops:
            self._texts.append(self._stops.flush())
        self._delta.finish_reason = reason

    def _empty_delta(self, index: int) -> Delta:
        wanted = self._params.logprobs
        request_id = self._reading.request_id
        return Delta(request_id, index, logprobs=None if wanted is None else [], top_logprobs=[] if wanted else None)
