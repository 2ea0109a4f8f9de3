"""A sample's confirmed state, and its hold on a replica's resources."""

import functools
import secrets
import time
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from latentserve.protocol import FinishReason, PromptEmbeds, TopLogprobs
from latentserve.runtime.messages import Progress, Submit

from .pages import RadixNode

SAMPLE_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that a request's n samples get distinct seeds
RESERVED_TOKENS = 1 << 15  # for samples to come, so that a long sequence is seldom copied; not resident until used


@functools.lru_cache(16)
def _shared_set(tokens: tuple[int, ...]) -> frozenset[int]:
    """Most requests have the same stop tokens, and a single set stays in the CPU's cache."""
    return frozenset(tokens)


class Request:
    """Lives from arrival to finish, across preemptions."""

    __slots__ = (
        *("running", "tokens", "final_length", "stop_tokens", "id", "cached_tokens", "wants_logprobs"),
        *("params", "client", "prompt_length", "seed", "preempted", "crashes", "unscored", "uses_cache"),
        *("priority", "promoted_until", "uncached_tokens", "arrived", "queue_seconds"),
        *("mask", "masked", "mask_is_last", "mask_was_late", "embedded", "_buffer"),
    )

    def __init__(self, submit: Submit, index: int, prompt: memoryview, stop_tokens: frozenset[int]) -> None:
        params = submit.params
        assert params.max_tokens is not None
        self.id = submit.id + index
        self.params = params
        self.wants_logprobs = params.logprobs is not None
        self.client = submit.client
        self.tokens = prompt  # int32; then also confirmed samples, less the `RecentSamples`
        self._buffer = prompt  # `tokens` and room for more. Its siblings share the first, which has no room.
        self.prompt_length = len(prompt)
        self.embedded = submit.embedded
        self.final_length = self.prompt_length + params.max_tokens
        self.stop_tokens = stop_tokens
        seed = secrets.randbits(64) if params.seed is None else params.seed
        self.seed = (seed + index * SAMPLE_SEED_STRIDE) % 2**64
        self.priority = params.priority  # in the queue, where waiting can make it more urgent
        self.promoted_until = 0  # nothing preempts it for being more urgent before it has this many tokens
        self.uncached_tokens = 0  # an estimate, while it waits
        self.arrived = time.monotonic()
        self.queue_seconds = 0.0
        self.cached_tokens = 0
        self.preempted = False
        self.crashes = 0  # of workers, in a step that it was part of
        self.unscored = params.prompt_logprobs is not None  # its prompt logprobs are still owed
        self.uses_cache = True  # until it meets a NaN
        self.masked = submit.mask is not None
        self.mask = submit.mask  # for the token after `tokens`; None until it comes
        self.mask_is_last = submit.mask_is_last
        self.mask_was_late = False
        self.running: Running | None = None  # None while it waits

    @classmethod
    def samples_of(cls, submit: Submit) -> list["Request"]:
        prompt = memoryview(array("i", submit.prompt))
        stop_tokens = _shared_set(tuple(submit.params.stop_token_ids or ()))
        return [cls(submit, index, prompt, stop_tokens) for index in range(submit.params.n)]

    @property
    def is_promoted(self) -> bool:
        return len(self.tokens) < self.promoted_until

    def page_keys(self, page_size: int, lookahead: int, pages: range) -> Iterator[bytes]:
        """What a page's KV depends on, given the pages before it: its tokens, `lookahead` more, and any embeddings.

        The first also has the salt, so that each salt has a tree of its own.
        """
        for index in pages:
            key = self.tokens[index * page_size : (index + 1) * page_size + lookahead].tobytes()
            if self.embedded and index < len(self.embedded.digests):
                key += self.embedded.digests[index]
            yield key if index else key + (self.params.cache_salt or "").encode()

    def reusable_pages(self, page_size: int) -> int:
        """The last token must run to give logits, and all of them to be scored."""
        return 0 if self.unscored or not self.uses_cache else (len(self.tokens) - 1) // page_size

    @property
    def prompt_key(self) -> Hashable:
        """Equal for requests whose known tokens have the same KV, and may share it."""
        return self.tokens.tobytes(), self.params.cache_salt, *(self.embedded.digests if self.embedded else ())

    def embeds_between(self, start: int, end: int) -> PromptEmbeds | None:
        end = min(end, self.prompt_length)
        return self.embedded.embeds.rows(start, end) if self.embedded and start < end else None

    def extend(self, samples: memoryview) -> None:
        start = len(self.tokens)
        end = start + len(samples)
        if end > len(self._buffer):
            self._buffer = np.empty(min(end + RESERVED_TOKENS, self.final_length), np.int32).data
            self._buffer[:start] = self.tokens
        self._buffer[start:end] = samples
        self.tokens = self._buffer[:end]

    def finish_reason_after(self, samples: Sequence[int]) -> FinishReason | None:
        """Whether the last of these ends it. They follow its `tokens`."""
        if samples[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) + len(samples) == self.final_length else None

    def failure(self, reason: str) -> Progress:
        return Progress(self.id, b"", [], cached_tokens=self.cached_tokens, finish_reason="abort", failure=reason)


@dataclass(eq=False, slots=True)
class Running:
    """A request's hold on a row and on pages, from one admission until it finishes, aborts or is preempted."""

    request: Request
    row: int
    block_table: list[int]  # its KV pages, in order
    radix_path: list[RadixNode]  # the first len(radix_path) of those pages belong to the prefix cache
    has_mask: bool = True  # if it needs one: for the sample after those that are planned
    mask_due: float = 0.0  # when its next mask counts as late
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[TopLogprobs] = field(default_factory=list)

    @property
    def is_current(self) -> bool:
        """False once it has ended, even if the request has been admitted again."""
        return self.request.running is self
