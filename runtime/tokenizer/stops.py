"""Stop strings in a stream of text, at three binary searches a character, amortised.

An automaton would take less for each character, but up to 262,144 states for each request. This takes two sorted lists.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class StopSet:
    """A request's stop strings, which its samples share."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops))
        self._firsts = {stop[0] for stop in self._stops}
        self._lasts = {stop[-1] for stop in self._stops}
        # None of these begins another, so only one can begin a text: the last that does not sort after it.
        self._reversed: list[str] = []
        for each in sorted(stop[::-1] for stop in self._stops):
            if not (self._reversed and each.startswith(self._reversed[-1])):
                self._reversed.append(each)

    def scan(self, begun: str, text: str) -> tuple[str, int]:
        """`begun` is the longest end of the text so far that begins a stop string.

        Returns the same after `text`, and 0; or where it first completes one, and how many characters that took.
        """
        stops = self._stops
        for count, character in enumerate(text, 1):
            if not begun and character not in self._firsts:
                continue
            begun += character
            while (at := bisect_left(stops, begun)) == len(stops) or not stops[at].startswith(begun):
                begun = begun[1:]  # a character leaves only once
            if character in self._lasts:
                backwards = begun[::-1]
                if backwards.startswith(self._reversed[bisect_right(self._reversed, backwards) - 1]):
                    return begun, count
        return begun, 0

    def longest_ending(self, text: str) -> str:
        return max(filter(text.endswith, self._stops), key=len)


class StopStrings:
    """Passes one sample's text on, holding back an end that could become a stop string.

    The stop that is completed first wins, so that token boundaries make no difference.
    """

    def __init__(self, stops: StopSet, keeps_stop: bool = False) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._begun = ""
        self._held = ""
        self._ahead = "", 0  # `_begun` after so many characters of the text that is pending
        self.hit: str | None = None

    def push(self, text: str) -> str:
        if not text:
            return ""
        self._begun, count = self._stops.scan(self._begun, text)
        self._ahead = self._begun, 0
        if count:
            self.hit = self._stops.longest_ending(self._begun)
        text = self._held + (text[:count] if count else text)
        cut = len(text) - (0 if self._keeps_stop else len(self.hit or self._begun))
        self._held = "" if count else text[cut:]
        return text[:cut]

    def completed_by(self, pending: str) -> bool:
        """Whether pushing this would complete a stop string. Between two pushes it only grows, or is empty."""
        begun, seen = self._ahead
        begun, count = self._stops.scan(begun, pending[seen:])
        self._ahead = begun, max(seen, len(pending))
        return count > 0

    def flush(self) -> str:
        return self._held
