"""The memory of the grammars that each caller has in use."""

from collections import Counter
from dataclasses import dataclass

from latentserve.errors import RequestError

from .grammars import Grammar
from .guide import Guide
from .quota import Quota
from .weighing import MOST_GROWTH_RATE

MAX_GRAMMAR_BYTES = 1 << 30


@dataclass(slots=True)
class _Use:
    """Of one grammar by one caller. Sizes are the most so far."""

    requests: int = 0
    size: int = 0
    mask_seconds: float = 0
    own_growth: int = 0  # of the lexer: as much as this caller's masks had the time to add


class GrammarQuota:
    """A grammar counts once for a caller, however many requests share it.

    The share decides only whether a caller may begin with another grammar, since others can shrink it. An answer that
    has begun ends only for what its own caller's answers take: their matchers, and what they have added to lexers.
    """

    def __init__(self) -> None:
        self._quota = Quota(MAX_GRAMMAR_BYTES, "bytes of grammars and their matchers")
        self._uses: dict[tuple[bytes, Grammar], _Use] = {}
        self._matchers: Counter[int] = Counter()  # bytes, by sample
        self._answers: Counter[bytes] = Counter()  # bytes, by caller

    def take(self, caller: bytes, grammar: Grammar) -> None:
        """For one more request. Raises `RequestError` if there is no room."""
        if (caller, grammar) not in self._uses:
            self._quota.take(caller, size := grammar.size)
            self._uses[caller, grammar] = _Use(size=size)
        self._uses[caller, grammar].requests += 1

    def give_back(self, caller: bytes, grammar: Grammar) -> None:
        use = self._uses[caller, grammar]
        use.requests -= 1
        if not use.requests:
            del self._uses[caller, grammar]
            self._add(caller, to_share=-use.size, to_answers=-use.own_growth)

    def follow(self, caller: bytes, sample_id: int, guide: Guide) -> None:
        """Before each mask. Raises `RequestError` if the sample's request has to end."""
        grammar = guide.rules.grammar
        assert grammar
        use = self._uses[caller, grammar]
        use.mask_seconds += guide.mask_seconds
        # Each is what has come since the last look.
        size = max(0, grammar.size - use.size)
        grown = max(grammar.least_grown, grammar.resident)
        own_growth = max(0, min(grown, int(use.mask_seconds * MOST_GROWTH_RATE)) - use.own_growth)
        matcher = max(0, guide.matcher_bytes - self._matchers[sample_id])
        if not (size or own_growth or matcher):
            return
        use.size += size
        use.own_growth += own_growth
        self._matchers[sample_id] += matcher
        self._add(caller, to_share=size + matcher, to_answers=own_growth + matcher)
        if (own_growth or matcher) and self._answers[caller] > MAX_GRAMMAR_BYTES:
            reason = f"the matchers and lexers of this client's answers may take {MAX_GRAMMAR_BYTES} bytes"
            raise RequestError(reason, "too_large", field=grammar.field)

    def drop_sample(self, caller: bytes, sample_id: int) -> None:
        if size := self._matchers.pop(sample_id, 0):
            self._add(caller, to_share=-size, to_answers=-size)

    def _add(self, caller: bytes, to_share: int, to_answers: int) -> None:
        self._quota.add(caller, to_share)
        self._answers[caller] += to_answers
        if not self._answers[caller]:
            del self._answers[caller]
