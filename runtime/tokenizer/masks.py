"""Makes grammars' masks beside the loop, so that a costly grammar delays only other costly ones.

Cheap grammars share one batch on several cores. A batch can only be timed as a whole, so a grammar that is new, or was
in a slow batch, has small batches to itself for a while. One that proves costly moves to a second thread, at which
callers take turns.
"""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par

from latentserve.errors import RequestError

from .cores import Cores
from .grammars import Grammar
from .guide import Guide
from .trial import complaint
from .turns import Turns
from .vocabulary import Mask
from .weighing import Scale

MASK_THREADS = 8
WATCHED_BATCHES = 8  # in a row that must be quick, before a grammar joins the others
SMALL_BATCH = 4
LARGE_BATCH = 32  # of one grammar among the others: its masks may turn dear at any token
APART_BYTES = 2 << 20  # of a lexer's growth. Past it a grammar is weighed alone, so that no other is charged for it
SLOW_SECONDS = 0.005  # a batch is slow if it takes this, and
SECONDS_PER_MASK = 0.0002  # this for each of its masks
MOST_SECONDS = 5  # for one mask
# A request's masks may take so much CPU time each, on average, and together this much more.
ALLOWANCE_SECONDS = 0.02
SPARE_SECONDS = 5
Masks = dict[int, Mask | BaseException]  # by sample


class _Ask(NamedTuple):
    sample_id: int
    guide: Guide
    grammar: Grammar
    caller: bytes


class MaskMaker:
    """What is asked for in one turn of the loop is made together, and given to `deliver`."""

    def __init__(self, is_open: Callable[[int], bool], deliver: Callable[[Masks], None]) -> None:
        self._is_open = is_open
        self._deliver = deliver
        self._asked: list[_Ask] = []
        self._is_busy = False
        self._quick = Turns(1)
        self._slow = Turns(1)
        self._scales = {self._quick: Scale(), self._slow: Scale()}
        self._costly: dict[bytes, list[_Ask]] = {}  # by caller, while its task runs
        self._tasks: set[asyncio.Task[None]] = set()

    def ask(self, sample_id: int, guide: Guide, caller: bytes) -> None:
        """For the matcher's mask after the guide's unmatched tokens."""
        assert guide.rules.grammar
        self._route(_Ask(sample_id, guide, guide.rules.grammar, caller))

    def _route(self, ask: _Ask) -> None:
        if not ask.grammar.is_costly:
            self._asked.append(ask)
            if self._is_busy:
                return
            self._is_busy = True
            task = asyncio.create_task(self._serve_cheap())
        elif ask.caller in self._costly:
            return self._costly[ask.caller].append(ask)
        else:
            self._costly[ask.caller] = [ask]
            task = asyncio.create_task(self._serve_costly(ask.caller))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_cheap(self) -> None:
        while self._asked:
            asked, self._asked = self._asked, []
            batches: defaultdict[Grammar | None, list[_Ask]] = defaultdict(list)
            taken: Counter[Grammar] = Counter()
            for ask in asked:
                grammar = ask.grammar
                is_watched = grammar.quick_batches < WATCHED_BATCHES
                if grammar.is_costly or taken[grammar] == (SMALL_BATCH if is_watched else LARGE_BATCH):
                    self._route(ask)
                else:
                    taken[grammar] += 1
                    batches[grammar if is_watched or grammar.growth > APART_BYTES else None].append(ask)
            await self._make(self._quick, b"", list(batches.values()), self._cores)
        self._is_busy = False

    async def _serve_costly(self, caller: bytes) -> None:
        line = self._costly[caller]
        while line:
            ask = line.pop(0)
            if ask.grammar.is_costly:
                await self._make(self._slow, caller, [[ask]], self._one_core)
            else:
                self._route(ask)
        del self._costly[caller]

    async def _make(self, turns: Turns, caller: bytes, batches: list[list[_Ask]], cores: Cores) -> None:
        batches = [live for batch in batches if (live := [ask for ask in batch if self._is_open(ask.sample_id)])]
        self._deliver(await turns.run(caller, partial(_made, batches, cores, self._scales[turns])))

    @cached_property
    def _cores(self) -> Cores:
        return Cores(min(MASK_THREADS, len(os.sched_getaffinity(0))))

    @cached_property
    def _one_core(self) -> Cores:
        return Cores(1)


def _made(batches: list[list[_Ask]], cores: Cores, scale: Scale) -> Masks:
    masks: Masks = {}
    for batch in batches:
        try:
            masks |= _made_together(batch, cores, scale)
        except BaseException as error:  # a panic is no Exception
            masks |= {ask.sample_id: error for ask in batch}
    return masks


def _made_together(batch: list[_Ask], cores: Cores, scale: Scale) -> Masks:
    guides = [ask.guide for ask in batch]
    grammars = {ask.grammar for ask in batch}
    matchers = [guide.matcher for guide in guides]  # a new one is copied here, and must not pass for a lexer's growth
    words = np.zeros((len(batch), len(batch[0].grammar.first_mask) // 4), np.int32)
    with scale.weighing(guides, grammars, cores.cpu_seconds):
        started = time.monotonic()
        for guide in guides:
            if len(guide.unmatched) > 1:
                guide.matcher.consume_tokens(guide.unmatched[:-1])
        consume_token_par(cores.executor, [(guide.matcher, guide.unmatched[-1]) for guide in guides])
        fill_next_token_bitmask_par(cores.executor, [(matcher, at) for at, matcher in enumerate(matchers)], words)
        seconds = time.monotonic() - started

    for grammar in grammars:
        _judge(grammar, seconds / (SLOW_SECONDS + SECONDS_PER_MASK * len(batch)), is_alone=len(grammars) == 1)
    for guide in guides:  # a shared batch's time may be another's; after a slow one, each grammar is timed alone
        guide.rules.mask_overrun += (guide.mask_seconds if len(grammars) == 1 else 0) - ALLOWANCE_SECONDS
    masks = zip(batch, words.view(np.uint8), strict=True)
    return {ask.sample_id: _failure(ask, seconds / len(batch)) or mask for ask, mask in masks}


def _judge(grammar: Grammar, slowness: float, is_alone: bool) -> None:
    """One slow batch may be the machine's doing. Two in a row, or a very slow one, are the grammar's."""
    is_slow = slowness > 1
    if is_slow and is_alone and (grammar.was_slow or slowness > 4):
        grammar.is_costly = True
    grammar.was_slow = is_slow
    grammar.quick_batches = 0 if is_slow else grammar.quick_batches + 1
    if grammar.is_costly and grammar.quick_batches == WATCHED_BATCHES:
        grammar.is_costly = False
        grammar.quick_batches = 0


def _failure(ask: _Ask, seconds: float) -> RequestError | None:
    if (matcher := ask.guide.matcher).is_error():
        ask.grammar.has_failed = True
        why = complaint(matcher)
    elif seconds > MOST_SECONDS:
        why = f"one mask takes more than {MOST_SECONDS} s"
    elif ask.guide.rules.mask_overrun > SPARE_SECONDS:
        why = f"its masks may take {SPARE_SECONDS} s, and {1000 * ALLOWANCE_SECONDS:g} ms for each token, of CPU time"
    else:
        return None
    reason = f"cannot be followed after {ask.guide.generated} tokens: {why}"
    return RequestError(reason, "failed", field=ask.grammar.field)
