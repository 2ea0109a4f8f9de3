"""Follows samples through their grammars, and makes the mask for each next token beside the loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par

from latentserve.errors import RequestError
from latentserve.params import SamplingParams

from .grammars import Grammar
from .trial import complaint

MASK_THREADS = 8
Masks = dict[int, bytes | RequestError]  # by sample


class Guide:
    """One sample's place in its grammar."""

    def __init__(self, grammar: Grammar, params: SamplingParams) -> None:
        self.grammar = grammar
        self._params = params
        self.generated = 0

    @cached_property
    def matcher(self) -> LLMatcher:
        return self.grammar.start.deep_copy()

    def with_min_tokens(self, mask: bytes) -> bytes:
        """The sample may not stop early, unless its grammar allows nothing else."""
        if self.generated >= self._params.min_tokens:
            return mask
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        bits[self._params.stop_token_ids or []] = 0
        return np.packbits(bits, bitorder="little").tobytes() if bits.any() else mask


class MaskMaker:
    """What is asked for in one turn of the loop is made together, on several cores, and given to `deliver`."""

    def __init__(self, deliver: Callable[[Masks], None]) -> None:
        self._deliver = deliver
        self._asked: dict[int, tuple[Guide, int]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._busy = False

    def ask(self, sample_id: int, guide: Guide, token: int) -> None:
        """For the mask that follows `token`."""
        self._asked[sample_id] = guide, token
        if not self._busy:
            self._busy = True
            asyncio.get_running_loop().call_soon(self._start)

    def _start(self) -> None:
        asked, self._asked = self._asked, {}
        asyncio.get_running_loop().run_in_executor(self._thread, self._make, asked).add_done_callback(self._made)

    def _made(self, masks: asyncio.Future[Masks]) -> None:
        self._busy = bool(self._asked)
        if self._busy:
            self._start()
        self._deliver(masks.result())

    @cached_property
    def _cores(self) -> LLExecutor:
        return LLExecutor(min(MASK_THREADS, len(os.sched_getaffinity(0))))

    def _make(self, asked: dict[int, tuple[Guide, int]]) -> Masks:
        guides = [guide for guide, _ in asked.values()]
        words = np.zeros((len(guides), len(guides[0].grammar.first_mask) // 4), np.int32)
        consume_token_par(self._cores, [(guide.matcher, token) for guide, token in asked.values()])
        fill_next_token_bitmask_par(self._cores, [(guide.matcher, at) for at, guide in enumerate(guides)], words)
        masks: Masks = {}
        for sample_id, guide, mask in zip(asked, guides, words, strict=True):
            guide.generated += 1
            if guide.matcher.is_error():
                reason = f"cannot be followed after {guide.generated} tokens: {complaint(guide.matcher)}"
                masks[sample_id] = RequestError(reason, "failed", field=guide.grammar.field)
            else:
                masks[sample_id] = guide.with_min_tokens(mask.tobytes())
        return masks
