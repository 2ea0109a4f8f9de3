"""The order in which a replica's waiting requests are admitted."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Mapping

from .request import Request

AGING_ADMISSIONS = 16  # of more urgent requests, after which the one that has waited longest is promoted
PROMOTION_TOKENS = 256  # that it may then generate before it is less urgent again

Turns = OrderedDict[bytes, OrderedDict[Request, None]]  # by client; none is empty


class WaitingQueue:
    """The most urgent priority goes first. Within it, the client with the fewest rows; equals take turns.

    A client's preempted requests come before its others, which keep their order.
    """

    def __init__(self) -> None:
        self._by_age: OrderedDict[Request, None] = OrderedDict()
        self._levels: dict[int, Turns] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # of the levels, ascending
        self._unmasked: set[Request] = set()  # preempted while the tokenizer makes their mask; in no level
        self.passed_over: list[Request] = []  # while one step is planned; in no level
        self._overtaken = 0  # how often, since the oldest became the oldest
        self.tokens = 0  # of all requests, and
        self.uncached_tokens = 0  # those that the prefix cache lacked when they came

    def __len__(self) -> int:
        return len(self._by_age) + len(self._unmasked)

    def is_ready(self, request: Request) -> bool:
        return request in self._by_age

    @property
    def top_priority(self) -> int | None:
        return self._priorities[0] if self._priorities else None

    def first(self, rows: Mapping[bytes, int]) -> Request | None:
        """`rows`: of each client that has any."""
        if not self._priorities:
            return None
        turns = self._levels[self._priorities[0]]
        rowless = (client for client in turns if client not in rows)
        client = next(rowless, None)
        return next(iter(turns[min(turns, key=rows.__getitem__) if client is None else client]))

    def first_short(self, tokens: int, overtaken: Request) -> Request | None:
        """Another client's next, if it is as urgent as `overtaken` and has no more than `tokens` to compute."""
        if not self._priorities or self._priorities[0] > overtaken.priority:
            return None
        turns = self._levels[self._priorities[0]]
        heads = (next(iter(requests)) for client, requests in turns.items() if client != overtaken.client)
        return next((request for request in heads if request.uncached_tokens <= tokens), None)

    def add(self, request: Request) -> None:
        self.tokens += len(request.tokens)
        self.uncached_tokens += request.uncached_tokens
        if request.masked and request.mask is None:
            self._unmasked.add(request)
            return
        self._by_age[request] = None
        self._enter_level(request, at_head=request.preempted)

    def remove(self, request: Request) -> None:
        self.tokens -= len(request.tokens)
        self.uncached_tokens -= request.uncached_tokens
        if request in self._unmasked:
            self._unmasked.remove(request)
            return
        del self._by_age[request]
        self._leave_level(request)

    def admit(self, request: Request) -> None:
        """`remove` it, and use up its client's turn."""
        oldest = next(iter(self._by_age))
        self.remove(request)
        if request.client in (turns := self._levels.get(request.priority, OrderedDict())):
            turns.move_to_end(request.client)
        if request is oldest:
            self._overtaken = 0
        elif request.priority < oldest.priority:
            self._overtaken += 1
        if self._overtaken >= AGING_ADMISSIONS:
            self._overtaken = 0
            self._promote(oldest)

    def pass_over(self, request: Request) -> None:
        """Until `put_back`, only requests of its priority may be admitted."""
        self._leave_level(request)
        self.passed_over.append(request)

    def put_back(self) -> None:
        while self.passed_over:
            self._enter_level(self.passed_over.pop(), at_head=True)

    def _promote(self, request: Request) -> None:
        priority = self._priorities[0]
        self._leave_level(request)
        request.priority = priority
        request.promoted_until = len(request.tokens) + PROMOTION_TOKENS
        self._enter_level(request, at_head=True)

    def _enter_level(self, request: Request, *, at_head: bool) -> None:
        if request.priority not in self._levels:
            self._levels[request.priority] = OrderedDict()
            insort(self._priorities, request.priority)
        turns = self._levels[request.priority]
        requests = turns.setdefault(request.client, OrderedDict())
        requests[request] = None
        if at_head:
            requests.move_to_end(request, last=False)
            turns.move_to_end(request.client, last=False)

    def _leave_level(self, request: Request) -> None:
        turns = self._levels[request.priority]
        del turns[request.client][request]
        if not turns[request.client]:
            del turns[request.client]
        if not turns:
            del self._levels[request.priority]
            self._priorities.remove(request.priority)
