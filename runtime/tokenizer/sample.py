"""One sample's way from the scheduler's tokens to the client's deltas."""

from latentserve.params import SamplingParams
from latentserve.protocol import Delta, FinishReason
from latentserve.runtime.messages import Progress

from .detokenizer import Detokenizer


class StopStrings:
    """Passes text on, holding back an end that could become a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.hit = False

    def push(self, text: str) -> str:
        text = self._held + text
        # The stop that is completed first wins, so that token boundaries make no difference.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.hit = True
            self._held = ""
            return text[: min(found)[1]]
        cut = min(self._open_match(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def completed_by(self, text: str) -> bool:
        """Whether pushing `text` would end in a stop string."""
        return bool(text) and any((self._held + text[-len(stop) :]).endswith(stop) for stop in self._stops)

    def flush(self) -> str:
        return self._held

    @staticmethod
    def _open_match(text: str, stop: str) -> int:
        """Where the longest end of `text` that begins `stop` starts."""
        at = text.find(stop[0], max(0, len(text) - len(stop)))
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        return len(text) if at < 0 else at


class Sample:
    def __init__(
        self, request_id: int, index: int, prompt_tokens: int, params: SamplingParams, detokenizer: Detokenizer
    ) -> None:
        self._params = params
        self._detokenizer = detokenizer
        self._stops = StopStrings(list(params.stop)) if params.stop else None
        self.generated = 0
        self._delta = self._empty_delta(request_id, index)
        self._delta.prompt_tokens = prompt_tokens
        self._texts: list[str] = []

    @property
    def finished(self) -> bool:
        return self._delta.finish_reason is not None

    @property
    def _armed_stops(self) -> StopStrings | None:
        return self._stops if self.generated >= self._params.min_tokens else None

    def add(self, progress: Progress) -> None:
        delta = self._delta
        if not self.generated:
            delta.cached_tokens = progress.cached_tokens
            delta.prompt_logprobs = progress.prompt_logprobs
            delta.prompt_top_logprobs = progress.prompt_top_logprobs
        for index, token in enumerate(progress.tokens):
            self.generated += 1
            delta.token_ids.append(token)
            if delta.logprobs is not None:
                delta.logprobs.append(progress.logprobs[index])
            if delta.top_logprobs is not None and progress.top_logprobs:
                delta.top_logprobs.append(progress.top_logprobs[index])
            is_stop_token = progress.finish_reason == "stop" and index == len(progress.tokens) - 1
            if not is_stop_token and self._write(self._detokenizer.push(token)):
                return
            if (stops := self._armed_stops) and stops.completed_by(self._detokenizer.pending()):
                return self.finish("stop")
        if progress.finish_reason:
            self.finish(progress.finish_reason)

    def finish(self, reason: FinishReason) -> None:
        if not self._write(self._detokenizer.flush()):
            self._texts.append(self._stops.flush() if self._stops else "")
            self._delta.finish_reason = reason

    def take_delta(self) -> Delta:
        """All that was added since the last call."""
        delta, self._delta = self._delta, self._empty_delta(self._delta.id, self._delta.index)
        delta.text = "".join(self._texts)
        self._texts = []
        return delta

    def _write(self, text: str) -> bool:
        """Add text; true if it completes a stop string."""
        if stops := self._armed_stops:
            text = stops.push(text)
            if stops.hit:
                self._delta.finish_reason = "stop"
        self._texts.append(text)
        return self.finished

    def _empty_delta(self, request_id: int, index: int) -> Delta:
        wanted = self._params.logprobs
        return Delta(request_id, index, logprobs=None if wanted is None else [], top_logprobs=[] if wanted else None)
