"""Whether a step verifies drafts. In a large batch they can cost more than they yield.

Steps of each size now and then take the other choice, on trial. The choice with more tokens a second stays until the
next trial. Only steps without prefill are timed, and the others follow what those showed.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from latentserve.protocol import Load
from latentserve.runtime.settings import Settings

# In steps of one size.
FIRST_TRIAL = 32
BETWEEN_TRIALS = 256
WINDOW = 4  # the latest steps of each choice, which are compared
TRIAL = WINDOW + 2  # one is in flight when it begins, and the first with drafts has stale ones
UNTIMED_STEP = 1 / 8  # what a step with prefill counts for, so that a trial ends even if all have one


class _Size:
    """The steps whose batches lie within one doubling."""

    def __init__(self) -> None:
        self.drafts = True
        self.seconds = {drafts: deque[float](maxlen=WINDOW) for drafts in (False, True)}
        self.accepted_lengths = deque[float](maxlen=WINDOW)
        self._on_trial = False
        self._steps_left: float = FIRST_TRIAL

    def advance(self, steps: float) -> None:
        self._steps_left -= steps
        if self._steps_left <= 0:
            self._on_trial = not self._on_trial
            self._steps_left = TRIAL if self._on_trial else BETWEEN_TRIALS
            self.drafts = not self.drafts if self._on_trial else self._drafts_pay()

    def _drafts_pay(self) -> bool:
        if not self.accepted_lengths or not all(self.seconds.values()):
            return True
        return median(self.seconds[True]) <= fmean(self.accepted_lengths) * median(self.seconds[False])


class _Step(NamedTuple):
    size: _Size | None  # None for a batch that always drafts
    drafts: bool
    prefills: bool


class DraftPolicy:
    def __init__(self, settings: Settings, totals: Sequence[Load]) -> None:
        """`totals` are the replicas' own, which count on."""
        self._settings = settings
        self._totals = totals
        self._sizes = defaultdict[int, _Size](_Size)
        self._in_flight = deque[_Step]()
        self._drafted = True  # the last step that landed left new drafts
        # The totals then.
        self._runs = 0
        self._tokens = 0

    def queries(self, batch: int) -> int:
        """Of a decode row in the next step. `batch` is the most requests that a replica runs."""
        size = self._size(batch)
        return self._settings.queries if not size or size.drafts else 1

    def note_planned(self, batch: int, queries: int, *, prefills: bool) -> None:
        self._in_flight.append(_Step(self._size(batch), queries > 1, prefills))

    def note_landed(self, seconds: float) -> None:
        """The oldest step in flight is committed, `seconds` after it became the oldest."""
        size, drafts, prefills = self._in_flight.popleft()
        runs = sum(totals.decode_steps for totals in self._totals)
        tokens = sum(totals.decoded_tokens for totals in self._totals)
        if size:
            if drafts and self._drafted and runs > self._runs:
                size.accepted_lengths.append((tokens - self._tokens) / (runs - self._runs))
            if not prefills:
                size.seconds[drafts].append(seconds)
            size.advance(UNTIMED_STEP if prefills else 1)
        self._drafted = drafts
        self._runs = runs
        self._tokens = tokens

    def drop_steps_in_flight(self) -> None:
        self._in_flight.clear()

    def _size(self, batch: int) -> _Size | None:
        return self._sizes[(batch - 1).bit_length()] if batch > self._settings.always_draft_rows else None
