"""From a step's result to confirmed tokens, finished requests and each request's `Progress`.

A part of a result counts only if its request has been neither aborted nor preempted since the step was planned.
"""

import itertools
import math
from array import array

import numpy as np

from latentserve.protocol import TopLogprobs
from latentserve.runtime.messages import Chunk, Progress, Result, Scores
from latentserve.runtime.settings import Settings

from .replica import Replica
from .request import Running
from .step import InFlightStep

NO_LOGPROBS: list[float] = []  # msgspec encodes a list faster than a tuple
NOT_FINITE = "logits: the model gave NaN or infinity for this request; its weights or --dtype may be at fault"


class _ScoreReader:
    def __init__(self, scores: Scores, width: int) -> None:
        self.logprobs = np.frombuffer(scores.logprobs, np.float32)
        self._top_ids = np.frombuffer(scores.top_ids, np.int32)
        self._top_logprobs = np.frombuffer(scores.top_logprobs, np.float32)
        self._width = width

    def top(self, index: int, count: int) -> TopLogprobs:
        """Without the tokens that could not be drawn, whose logprobs after the filters are infinite."""
        part = slice(index * self._width, index * self._width + count)
        logprobs = self._top_logprobs[part].tolist()
        while logprobs and logprobs[-1] == -math.inf:
            logprobs.pop()
        return dict(zip(self._top_ids[part].tolist(), logprobs, strict=False))


def _unless_empty(update: Progress) -> list[Progress]:
    return [update] if update.tokens or update.finish_reason else []


class Committer:
    """Applies one replica's results, in the order of its steps."""

    def __init__(self, replica: Replica, settings: Settings) -> None:
        self._replica = replica
        self._totals = replica.totals
        self._page_size = settings.page_size

    def commit(self, step: InFlightStep, result: Result) -> list[Progress]:
        if routing := self._replica.routed_experts:
            routing.write(result, step.work.page_copies)
        tokens = np.frombuffer(result.tokens, np.int32)
        sampled = _ScoreReader(result.sampled, step.work.top_logprobs)
        updates = self._commit_decodes(step, tokens, sampled) if step.decoding else []
        if step.prefilling:
            updates += self._commit_chunks(step, tokens, sampled, _ScoreReader(result.scored, step.work.top_logprobs))
        for running in step.masked:
            if running.is_current:
                self._replica.masks.expect(running)
        return updates

    def _commit_decodes(self, step: InFlightStep, tokens: np.ndarray, sampled: _ScoreReader) -> list[Progress]:
        """Each decode row has a *run* of samples: one, and its accepted drafts.

        Most of the scheduler's time goes here, so it makes no call for a run that ends no page or request.
        """
        queries = step.queries
        tokens = tokens[: len(step.decoding) * queries]
        [kept] = (tokens >= 0).nonzero()
        counts = np.bincount(kept // queries, minlength=len(step.decoding))
        logprobs = sampled.logprobs[kept]
        all_finite = bool(np.isfinite(logprobs).all())
        tokens = tokens[kept]
        all_tokens = tokens.tolist()
        token_array = array("i", tokens.tobytes())  # to append from, with no work for each token
        none_stops = all_finite and not self._replica.batch.may_stop_at(all_tokens)
        all_logprobs = logprobs.tolist() if self._replica.batch.top_logprobs else []
        page_size = self._page_size
        updates: list[Progress] = []
        dropped = []  # the indices of rows that ran no more before this step, or do not after it
        filled = []  # rows that may have a page for the prefix cache; one loop for all misses the CPU's cache less
        num_quick = len(all_tokens)  # less those that `_confirm` takes, and counts itself
        start = 0
        for index, running, end in zip(itertools.count(), step.decoding, counts.cumsum().tolist()):
            request = running.request
            run = all_tokens[start:end]
            length = len(request.tokens) + len(run)
            if length < running.quick_length and (none_stops or (all_finite and request.stop_tokens.isdisjoint(run))):
                request.tokens += token_array[start:end]
                reported = all_logprobs[start:end] if request.wants_logprobs else NO_LOGPROBS
                updates.append(Progress(request.id, run, reported, request.cached_tokens))
                if length > running.page_end:
                    filled.append(running)
                    running.page_end = length + -length % page_size
            else:
                num_quick -= len(run)
                if running.is_current:
                    update = self._confirm(running, run, sampled, index * queries)
                    updates += _unless_empty(update)
                    self._totals.decoded_tokens += len(update.tokens)
                if not running.is_current:
                    dropped.append(index)
            start = end
        cache = self._replica.prefix_cache
        for running in filled:
            cache.insert(running, len(running.request.tokens) - 1)
        if queries > 1:
            if dropped:
                counts[dropped] = 1
            self._replica.batch.accept_drafts(step.rows, counts - 1)
        if routing := self._replica.routed_experts:
            by_id = {update.id: update for update in updates}
            for index, running in enumerate(step.decoding):
                if running.request.params.routed_experts and (its := by_id.get(running.request.id)):
                    its.routed_experts = routing.of_step(index * queries, len(its.tokens))
        self._totals.decode_steps += len(updates)
        self._totals.generated_tokens += num_quick
        self._totals.decoded_tokens += num_quick
        return updates

    def _commit_chunks(
        self, step: InFlightStep, tokens: np.ndarray, sampled: _ScoreReader, scored: _ScoreReader
    ) -> list[Progress]:
        """Only the last chunk of a prefill has something to report."""
        updates = []
        sample = len(step.decoding) * step.queries  # the index of the next chunk's
        score = 0  # and of its first prompt logprob
        for running, chunk in zip(step.prefilling, step.work.chunks, strict=True):
            request = running.request
            end = chunk.start + len(chunk.tokens)
            if running.is_current:
                is_last = end >= len(request.tokens)
                # First, since caching can trade a page for one whose step is still in flight.
                routed_experts = self._prefilled_experts(running) if is_last else b""
                self._replica.prefix_cache.insert(running, end)
                scores = range(score, score + len(chunk.targets))
                running.prompt_logprobs += scored.logprobs[scores.start : scores.stop].tolist()
                if top := request.params.prompt_logprobs:
                    running.prompt_top_logprobs += [scored.top(index, top) for index in scores]
                if is_last:
                    update = self._finish_prefill(running, chunk, tokens, sampled, sample)
                    update.routed_experts = routed_experts
                    updates += _unless_empty(update)
            score += len(chunk.targets)
            if chunk.sample:
                sample += 1
        return updates

    def _prefilled_experts(self, running: Running) -> bytes:
        """After a preemption, the choices that gave the earlier samples stand."""
        request = running.request
        routing = self._replica.routed_experts
        if not routing or not request.params.routed_experts:
            return b""
        end = len(request.tokens)
        start = 0 if end == request.prompt_length else end - 1
        return routing.of_positions(running.block_table, start, min(end, request.final_length - 1))

    def _finish_prefill(
        self, running: Running, chunk: Chunk, tokens: np.ndarray, sampled: _ScoreReader, index: int
    ) -> Progress:
        request = running.request
        if not math.isfinite(sum(running.prompt_logprobs)):
            return self._fail_on_nan(running, Progress(request.id, [], [], request.cached_tokens))
        is_first = len(request.tokens) == request.prompt_length
        if chunk.sample:
            update = self._confirm(running, [int(tokens[index])], sampled, index)
            if not _unless_empty(update):  # it met a NaN, and runs again
                return update
        else:  # max_tokens is 0
            update = Progress(request.id, [], [], cached_tokens=request.cached_tokens, finish_reason="length")
            self._replica.remove(request)
        if is_first:
            self._totals.cached_tokens += request.cached_tokens if chunk.fork_of is None else request.prompt_length
            update.queue_seconds = request.queue_seconds
        if request.unscored:
            request.unscored = False
            update.prompt_logprobs = running.prompt_logprobs
            update.prompt_top_logprobs = running.prompt_top_logprobs if request.params.prompt_logprobs else None
        return update

    def _confirm(self, running: Running, run: list[int], sampled: _ScoreReader, first: int) -> Progress:
        """Any run of samples, up to the request's end. `first` is the index of its first in the step."""
        request = running.request
        tokens = []
        finish_reason = None
        for index, token in enumerate(run, first):
            if finish_reason or not math.isfinite(sampled.logprobs[index]):
                break
            finish_reason = request.append(token)
            tokens.append(token)
        self._totals.generated_tokens += len(tokens)
        indices = range(first, first + len(tokens))
        logprobs = sampled.logprobs[indices.start : indices.stop].tolist() if request.wants_logprobs else []
        update = Progress(request.id, tokens, logprobs, request.cached_tokens, finish_reason)
        if top := request.params.logprobs:
            update.top_logprobs = [sampled.top(index, top) for index in indices]
        if len(tokens) < len(run) and not finish_reason:
            return self._fail_on_nan(running, update)
        self._replica.prefix_cache.insert(running, len(request.tokens) - 1)
        if finish_reason:
            self._replica.remove(request)
        return update

    def _fail_on_nan(self, running: Running, update: Progress) -> Progress:
        """Any of the request's pages may hold the NaN, and one from the prefix cache may have it from another request.

        So it fails only after a second run without the cache. Until then the update may be empty.
        """
        request = running.request
        self._replica.prefix_cache.discard(running)
        if running.radix_path:
            request.uses_cache = False
            self._replica.preempt(request)
            return update
        self._replica.remove(request)
        update.finish_reason = "abort"
        update.failure = NOT_FINITE
        return update
