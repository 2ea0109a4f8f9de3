"""The memory of the grammars that each caller has in use."""

from collections import Counter

from .grammars import Grammar
from .guide import Guide
from .quota import Quota

MAX_GRAMMAR_BYTES = 1 << 30


class GrammarQuota:
    """A grammar counts once for a caller, however many requests share it. It and a matcher count at their most so far.

    What takes more raises `RequestError` if there is no room.
    """

    def __init__(self) -> None:
        self._quota = Quota(MAX_GRAMMAR_BYTES, "bytes of grammars and their matchers")
        self._requests: Counter[tuple[bytes, Grammar]] = Counter()
        self._held: dict[tuple[bytes, Grammar | int], int] = {}  # bytes, of a grammar or of a sample's matcher

    def take(self, caller: bytes, grammar: Grammar) -> None:
        """For one more request."""
        self._hold(caller, grammar, grammar.size)
        self._requests[caller, grammar] += 1

    def give_back(self, caller: bytes, grammar: Grammar) -> None:
        self._requests[caller, grammar] -= 1
        if not self._requests[caller, grammar]:
            del self._requests[caller, grammar]
            self._release(caller, grammar)

    def follow(self, caller: bytes, sample_id: int, guide: Guide) -> None:
        """Before each mask."""
        assert guide.rules.grammar
        self._hold(caller, guide.rules.grammar, guide.rules.grammar.size)
        self._hold(caller, sample_id, guide.matcher_bytes)

    def drop_sample(self, caller: bytes, sample_id: int) -> None:
        self._release(caller, sample_id)

    def _hold(self, caller: bytes, holder: Grammar | int, size: int) -> None:
        if (more := size - self._held.get((caller, holder), 0)) > 0:
            self._quota.take(caller, more)
            self._held[caller, holder] = size

    def _release(self, caller: bytes, holder: Grammar | int) -> None:
        if size := self._held.pop((caller, holder), 0):
            self._quota.add(caller, -size)
