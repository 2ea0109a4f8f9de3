"""Follows the memory that masks add to matchers and to grammars' lexers, in a small share of their time."""

import contextlib
import time
from collections.abc import Callable, Iterator

from .grammars import Grammar
from .guide import Guide
from .heap import growth, heap_mark, own_bytes, resident_bytes

SHARE = 0.05
MATCHER_SECONDS = 0.01  # of its masks between two weighings, at least
MOST_GROWN_BYTES = 128 << 20  # llguidance lets no lexer grow much more, so the rest is the estimate's error
MOST_GROWTH_RATE = 1 << 30  # bytes for a CPU second of masks: three times the fastest that was measured


def _bounded(grown: float) -> int:
    return min(max(int(grown), 0), MOST_GROWN_BYTES)


def _possible(rate: float) -> float:
    return min(max(rate, -MOST_GROWTH_RATE), MOST_GROWTH_RATE)


class Scale:
    """Other threads' allocations meanwhile pass for a lexer's, but never for a matcher's."""

    def __init__(self) -> None:
        self._mark_seconds = 0.0  # the last of each: a mark's depends on the state of the heap
        self._batch_seconds = 0.0

    @contextlib.contextmanager
    def weighing(self, guides: list[Guide], grammars: set[Grammar], cpu_seconds: Callable[[], float]) -> Iterator[None]:
        """Around a batch of masks. One that is weighed stands for those since the last.

        On a fragmented heap few are, and those miss a lexer's leaps. So every batch also counts the pages that it took.
        """
        unweighed = max(each.unweighed_seconds for each in grammars) + self._batch_seconds
        is_due = unweighed * SHARE >= 2 * self._mark_seconds
        before = self._mark() if is_due else 0
        resident = resident_bytes()
        started = cpu_seconds()
        yield
        seconds = self._batch_seconds = max(cpu_seconds() - started, 1e-9)
        taken = _possible((resident_bytes() - resident) / seconds) * seconds
        rate = growth(before, self._mark()) / seconds if is_due else 0
        for grammar in grammars:
            grammar.resident = _bounded(grammar.resident + taken / len(grammars))
            grammar.unweighed_seconds += seconds
            if is_due:
                share = grammar.unweighed_seconds / len(grammars)
                grammar.grown = _bounded(grammar.grown + rate * share)
                grammar.least_grown = _bounded(grammar.least_grown + _possible(rate) * share)
                grammar.unweighed_seconds = 0
        for guide in guides:
            guide.mask_seconds = seconds / len(guides)
            guide.seconds_to_weighing -= guide.mask_seconds
        guide = min(guides, key=lambda each: each.seconds_to_weighing)  # only one: marks hold the GIL
        if is_due and guide.seconds_to_weighing < -MATCHER_SECONDS:
            started = time.thread_time()
            guide.matcher_bytes = own_bytes(guide.matcher)
            guide.seconds_to_weighing = (time.thread_time() - started) / SHARE

    def _mark(self) -> int:
        started = time.thread_time()
        mark = heap_mark()
        self._mark_seconds = time.thread_time() - started
        return mark
