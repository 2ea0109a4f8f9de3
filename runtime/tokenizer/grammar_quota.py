"""The memory of the grammars that each caller has in use."""

from collections import Counter

from latentserve.errors import RequestError

from .grammars import Grammar
from .guide import Guide
from .quota import Quota

MAX_GRAMMAR_BYTES = 1 << 30


class GrammarQuota:
    """A grammar counts once for a caller, however many requests share it. It and a matcher count at their most so far.

    The share decides only whether a caller may begin with another grammar. Others can shrink it, and can inflate the
    estimate of a lexer, so an answer that has begun ends only for its own caller's matchers.
    """

    def __init__(self) -> None:
        self._quota = Quota(MAX_GRAMMAR_BYTES, "bytes of grammars and their matchers")
        self._requests: Counter[tuple[bytes, Grammar]] = Counter()
        self._held: dict[tuple[bytes, Grammar | int], int] = {}  # bytes, of a grammar or of a sample's matcher
        self._matchers: Counter[bytes] = Counter()  # bytes, by caller

    def take(self, caller: bytes, grammar: Grammar) -> None:
        """For one more request. Raises `RequestError` if there is no room."""
        if (caller, grammar) not in self._requests:
            self._quota.check(caller, grammar.size)
        self._hold(caller, grammar, grammar.size)
        self._requests[caller, grammar] += 1

    def give_back(self, caller: bytes, grammar: Grammar) -> None:
        self._requests[caller, grammar] -= 1
        if not self._requests[caller, grammar]:
            del self._requests[caller, grammar]
            self._release(caller, grammar)

    def follow(self, caller: bytes, sample_id: int, guide: Guide) -> None:
        """Before each mask."""
        grammar = guide.rules.grammar
        assert grammar
        self._hold(caller, grammar, grammar.size)
        if more := self._hold(caller, sample_id, guide.matcher_bytes):
            self._matchers[caller] += more
            if self._matchers[caller] > MAX_GRAMMAR_BYTES:
                reason = f"the matchers of this client's samples may take {MAX_GRAMMAR_BYTES} bytes"
                raise RequestError(reason, "too_large", field=grammar.field)

    def drop_sample(self, caller: bytes, sample_id: int) -> None:
        if size := self._release(caller, sample_id):
            self._matchers[caller] -= size
            if not self._matchers[caller]:
                del self._matchers[caller]

    def _hold(self, caller: bytes, holder: Grammar | int, size: int) -> int:
        """Returns the growth."""
        if more := max(0, size - self._held.get((caller, holder), 0)):
            self._quota.add(caller, more)
            self._held[caller, holder] = size
        return more

    def _release(self, caller: bytes, holder: Grammar | int) -> int:
        if size := self._held.pop((caller, holder), 0):
            self._quota.add(caller, -size)
        return size
