"""Under DP attention: which replica gets a request, and when the replicas start their prefills."""

from collections.abc import Sequence

from latentserve.runtime.settings import Settings

from .replica import ROW_WORK, Replica
from .request import Request

SLACK_REQUESTS = 2  # a replica is a choice with up to this many such requests, plus an eighth, over the least work
PREFILL_PATIENCE = 6  # steps that a prompt may wait for other replicas to get one too


def place(samples: Sequence[Request], replicas: Sequence[Replica], settings: Settings) -> list[Replica]:
    """Queue one prompt's samples, and return each one's replica.

    Samples on one replica compute the prompt once, so each page that they can share keeps one more with the first.
    """
    first = samples[0]
    shared_pages = first.reusable_pages(settings.page_size) if settings.prefix_cache else 0
    together = min(1 + shared_pages, -(-settings.max_running // 4))
    uncached = {replica: replica.uncached_tokens(first) for replica in replicas}
    slack = SLACK_REQUESTS * (ROW_WORK + len(first.tokens))
    placed = []
    for start in range(0, len(samples), together):
        work = {replica: replica.work for replica in replicas}
        most = min(work.values()) * 9 // 8 + slack
        choices = [replica for replica in replicas if work[replica] <= most]
        # The earliest first token. This also spreads prompts that arrive together, so they run in one step.
        replica = min(choices, key=lambda each: (each.prefill_backlog + uncached[each], work[each]))
        for request in samples[start : start + together]:
            request.uncached_tokens = uncached[replica]
            uncached[replica] = len(first.tokens) - shared_pages * settings.page_size
            replica.add(request)
            placed.append(replica)
    return placed


class PrefillGate:
    """Every replica waits while one prefills, so prompts on several replicas cost least in the same step.

    A prompt is held only while arrivals are so frequent that another is likely to come in time.
    """

    def __init__(self) -> None:
        self._last_arrival = -PREFILL_PATIENCE  # the step before it
        self._opens_at = 0

    def note_arrival(self, step: int) -> None:
        """`step` is the last that was planned."""
        if step - self._last_arrival < PREFILL_PATIENCE and self._opens_at < step:
            self._opens_at = step + PREFILL_PATIENCE
        self._last_arrival = step

    def admits(self, step: int, replicas: Sequence[Replica]) -> bool:
        """Whether the step after `step` may start prefills."""
        if step < self._opens_at and self._may_wait(replicas):
            return False
        self._opens_at = 0
        return True

    @staticmethod
    def _may_wait(replicas: Sequence[Replica]) -> bool:
        return (
            not all(replica.prefill_backlog for replica in replicas)
            and any(replica.can_decode for replica in replicas)
            and not any(replica.must_prefill for replica in replicas)
        )
