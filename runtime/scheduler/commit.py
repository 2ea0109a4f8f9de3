"""From a step's result to confirmed tokens, finished requests and each request's `Progress`.

A part of a result counts only if its request has been neither aborted nor preempted since the step was planned.
"""

import math

import numpy as np

from latentserve.protocol import TopLogprobs
from latentserve.runtime.messages import Chunk, Progress, Result, Scores
from latentserve.runtime.settings import Settings

from .replica import InFlightStep, Replica
from .request import Running

NOT_FINITE = "logits: the model gave NaN or infinity for this request; its weights or --dtype may be at fault"


class _ScoreReader:
    def __init__(self, scores: Scores, width: int) -> None:
        self.logprobs: list[float] = np.frombuffer(scores.logprobs, np.float32).tolist()
        self._top_ids = np.frombuffer(scores.top_ids, np.int32)
        self._top_logprobs = np.frombuffer(scores.top_logprobs, np.float32)
        self._width = width

    def top(self, index: int, count: int) -> TopLogprobs:
        part = slice(index * self._width, index * self._width + count)
        return dict(zip(self._top_ids[part].tolist(), self._top_logprobs[part].tolist(), strict=True))


class Committer:
    """Applies one replica's results, in the order of its steps."""

    def __init__(self, replica: Replica, settings: Settings) -> None:
        self._replica = replica
        self._totals = replica.totals
        self._page_size = settings.page_size
        self._queries = settings.queries

    def commit(self, step: InFlightStep, result: Result) -> list[Progress]:
        tokens = np.frombuffer(result.tokens, np.int32).tolist()
        sampled = _ScoreReader(result.sampled, step.work.top_logprobs)
        updates = self._commit_decodes(step, tokens, sampled)
        if step.prefilling:
            updates += self._commit_chunks(step, tokens, sampled, _ScoreReader(result.scored, step.work.top_logprobs))
        for running in step.masked:
            if running.is_current:
                self._replica.await_mask(running)
        return updates

    def _commit_decodes(self, step: InFlightStep, tokens: list[int], sampled: _ScoreReader) -> list[Progress]:
        generated = self._totals.generated_tokens
        rows = enumerate(step.decoding)
        if self._queries > 1:
            updates = [self._confirm_drafts(running, tokens, sampled, at) for at, running in rows if running.is_current]
        elif step.work.top_logprobs or not math.isfinite(sum(sampled.logprobs)):
            updates = [self._confirm(running, tokens, sampled, at) for at, running in rows if running.is_current]
        else:
            updates = self._confirm_plain(step.decoding, tokens, sampled)
        self._totals.decode_steps += len(updates)
        self._totals.decoded_tokens += self._totals.generated_tokens - generated
        return updates

    def _commit_chunks(
        self, step: InFlightStep, tokens: list[int], sampled: _ScoreReader, scored: _ScoreReader
    ) -> list[Progress]:
        """Only the last chunk of a prefill has something to report."""
        updates = []
        sample = len(step.decoding) * self._queries  # the index of the next chunk's
        score = 0  # and of its first prompt logprob
        for running, chunk in zip(step.prefilling, step.work.chunks, strict=True):
            request = running.request
            end = chunk.start + len(chunk.tokens)
            if running.is_current:
                self._replica.cache_prefix(running, end)
                scores = range(score, score + len(chunk.targets))
                running.prompt_logprobs += scored.logprobs[scores.start : scores.stop]
                if top := request.params.prompt_logprobs:
                    running.prompt_top_logprobs += [scored.top(index, top) for index in scores]
                if end >= len(request.tokens):
                    updates.append(self._finish_prefill(running, chunk, tokens, sampled, sample))
            score += len(chunk.targets)
            if chunk.sample:
                sample += 1
        return updates

    def _finish_prefill(
        self, running: Running, chunk: Chunk, tokens: list[int], sampled: _ScoreReader, index: int
    ) -> Progress:
        request = running.request
        if not math.isfinite(sum(running.prompt_logprobs)):
            return self._fail_on_nan(running)
        if len(request.tokens) == request.prompt_length:
            self._totals.cached_tokens += request.cached_tokens
        if chunk.sample:
            update = self._confirm(running, tokens, sampled, index)
        else:  # max_tokens is 0
            update = Progress(request.id, [], [], cached_tokens=request.cached_tokens, finish_reason="length")
            self._replica.remove(request)
        if request.unscored:
            request.unscored = False
            update.prompt_logprobs = running.prompt_logprobs
            update.prompt_top_logprobs = running.prompt_top_logprobs if request.params.prompt_logprobs else None
        return update

    def _confirm_plain(self, decoding: list[Running], tokens: list[int], sampled: _ScoreReader) -> list[Progress]:
        """Most of the scheduler's time goes here, so it makes no call for a token that ends no page or request."""
        updates = []
        page_size = self._page_size
        logprobs = sampled.logprobs
        appended = 0
        for index, running in enumerate(decoding):
            request = running.request
            if request.running is not running:
                continue
            token = tokens[index]
            length = len(request.tokens)
            if length % page_size and length + 1 < request.final_length and token not in request.stop_tokens:
                request.tokens.append(token)
                updates.append(Progress(request.id, (token,), (logprobs[index],), request.cached_tokens))
                appended += 1
            else:
                updates.append(self._confirm(running, tokens, sampled, index))
        self._totals.generated_tokens += appended
        return updates

    def _confirm_drafts(self, running: Running, tokens: list[int], sampled: _ScoreReader, at: int) -> Progress:
        """Speculative decoding: the samples of decode row `at`, up to its first rejected draft or the request's end."""
        first = at * self._queries
        update = self._confirm(running, tokens, sampled, first)
        for index in range(first + 1, first + self._queries):
            if update.finish_reason or tokens[index] < 0:
                break
            more = self._confirm(running, tokens, sampled, index)
            update.tokens = [*update.tokens, *more.tokens]
            update.logprobs = [*update.logprobs, *more.logprobs]
            update.finish_reason = more.finish_reason
            update.failure = more.failure
            if update.top_logprobs and more.top_logprobs:
                update.top_logprobs += more.top_logprobs
        if not update.finish_reason:
            self._replica.accept_drafts(running.row, len(update.tokens) - 1)
        return update

    def _confirm(self, running: Running, tokens: list[int], sampled: _ScoreReader, index: int) -> Progress:
        """Any one sample."""
        logprob = sampled.logprobs[index]
        if not math.isfinite(logprob):
            return self._fail_on_nan(running)
        request = running.request
        token = tokens[index]
        computed = len(request.tokens)
        finish_reason = request.append(token)
        update = Progress(request.id, [token], [logprob], request.cached_tokens, finish_reason)
        if computed % self._page_size == 0:
            self._replica.cache_prefix(running, computed)
        self._totals.generated_tokens += 1
        if request.params.logprobs:
            update.top_logprobs = [sampled.top(index, request.params.logprobs)]
        if finish_reason:
            self._replica.remove(request)
        return update

    def _fail_on_nan(self, running: Running) -> Progress:
        """Any of the request's pages may hold the NaN, also those that it found in the prefix cache."""
        self._replica.discard_prefix(running)
        self._replica.remove(running.request)
        return running.request.failure(NOT_FINITE)
