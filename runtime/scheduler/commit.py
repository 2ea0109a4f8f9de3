"""From a step's result to confirmed tokens, finished requests and each request's `Progress`.

A part of a result counts only if its request has been neither aborted nor preempted since the step was planned.
"""

import functools
import math
from array import array
from itertools import repeat

import numpy as np

from latentserve.protocol import TopLogprobs
from latentserve.runtime.messages import Chunk, Progress, Result, Scores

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


@functools.cache
def _ones(length: int) -> np.ndarray:
    return np.ones(length, np.int64)


def _unless_empty(update: Progress) -> list[Progress]:
    return [update] if update.token_bytes or update.finish_reason else []


class Committer:
    """Applies one replica's results, in the order of its steps."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._totals = replica.totals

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
        """Each decode row has a *run* of samples: one, and its accepted drafts."""
        batch = self._replica.batch
        queries = step.queries
        samples = tokens[: len(step.rows) * queries]
        runs = samples.reshape(-1, queries)  # each padded with -1
        counts = (runs >= 0) @ _ones(queries)  # quicker than a sum over so short an axis

        is_quick = counts <= batch.quick_room[step.rows]
        if not np.isfinite(sampled.logprobs[: len(samples)]).all():  # rare, so all rows take the slow path
            is_quick[:] = False
        elif batch.may_stop_at(samples):
            stop_tokens = (each.request.stop_tokens for each in step.decoding)
            is_quick &= list(map(frozenset.isdisjoint, stop_tokens, runs.tolist()))
        [quick] = is_quick.nonzero()
        updates = self._append_runs(step.rows[quick], runs.take(quick, axis=0), counts[quick])
        if batch.top_logprobs:
            logprobs = sampled.logprobs[: len(samples)].tolist()
            for index, count, update in zip(quick.tolist(), counts[quick].tolist(), updates, strict=True):
                if step.decoding[index].request.wants_logprobs:
                    update.logprobs = logprobs[index * queries : index * queries + count]

        for index in (~is_quick).nonzero()[0].tolist():
            running = step.decoding[index]
            if running.is_current:
                update = self._confirm(running, runs[index, : counts[index]].tolist(), sampled, index * queries)
                updates += _unless_empty(update)
                self._totals.decoded_tokens += len(update.tokens)
            if not running.is_current:  # its row may be another's by now
                counts[index] = 1
        if queries > 1:
            batch.accept_drafts(step.rows, counts - 1)
        if routing := self._replica.routed_experts:
            by_id = {update.id: update for update in updates}
            for index, running in enumerate(step.decoding):
                if running.request.params.routed_experts and (its := by_id.get(running.request.id)):
                    its.routed_experts = routing.of_step(index * queries, len(its.tokens))
        self._totals.decode_steps += len(updates)
        return updates

    def _append_runs(self, rows: np.ndarray, runs: np.ndarray, counts: np.ndarray) -> list[Progress]:
        """Runs that end no request. They are most of the work, so this reads tables by row, and no `Request`."""
        batch = self._replica.batch
        batch.quick_room[rows] -= counts
        for row in batch.recent.add(rows, runs, counts):
            self._replica.prefix_cache.catch_up(batch.running[row])
        total = int(counts.sum())
        self._totals.generated_tokens += total
        self._totals.decoded_tokens += total
        padded = np.frombuffer(runs, f"V{runs.itemsize * runs.shape[1]}").tolist()
        ids, cached_tokens = batch.reported[:, rows].tolist()
        return list(map(Progress, ids, padded, repeat(NO_LOGPROBS), cached_tokens))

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
            return self._fail_on_nan(running, Progress(request.id, b"", [], request.cached_tokens))
        is_first = len(request.tokens) == request.prompt_length
        if chunk.sample:
            update = self._confirm(running, [int(tokens[index])], sampled, index)
            if not _unless_empty(update):  # it met a NaN, and runs again
                return update
        else:  # max_tokens is 0
            update = Progress(request.id, b"", [], cached_tokens=request.cached_tokens, finish_reason="length")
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
        self._replica.prefix_cache.catch_up(running)
        tokens = array("i")
        finish_reason = None
        for index, token in enumerate(run, first):
            if finish_reason or not math.isfinite(sampled.logprobs[index]):
                break
            tokens.append(token)
            finish_reason = request.finish_reason_after(tokens)
        request.extend(memoryview(tokens))
        self._totals.generated_tokens += len(tokens)
        indices = range(first, first + len(tokens))
        logprobs = sampled.logprobs[indices.start : indices.stop].tolist() if request.wants_logprobs else []
        update = Progress(request.id, tokens.tobytes(), logprobs, request.cached_tokens, finish_reason)
        if top := request.params.logprobs:
            update.top_logprobs = [sampled.top(index, top) for index in indices]
        if len(tokens) < len(run) and not finish_reason:
            return self._fail_on_nan(running, update)
        self._replica.prefix_cache.insert(running, len(request.tokens) - 1)
        if finish_reason:
            self._replica.remove(request)
        else:
            self._replica.batch.note_confirmed(running)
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
