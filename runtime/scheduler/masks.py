"""A request with a grammar needs a mask for each token, which the tokenizer makes from the token before.

Its row is planned ahead like any other, and the mask follows the plan: the workers run the forward pass, and wait only
to sample.
"""

import math
import time

from latentserve.runtime.messages import Allow, Masks

from .batch import RunningBatch
from .request import Request, Running
from .step import InFlightStep
from .waiting import WaitingQueue

MASK_PATIENCE = 0.01  # seconds from a token's commit, after which the next step samples without that row


class GrammarMasks:
    """Each token's mask goes round: `_use`, `expect`, `receive`."""

    def __init__(self, batch: RunningBatch, waiting: WaitingQueue) -> None:
        self._batch = batch
        self._waiting = waiting
        self.rows: set[int] = set()  # whose next sample needs a mask that the workers lack

    def enter(self, running: Running, step: InFlightStep) -> None:
        """The step has its prompt's last chunk."""
        self.rows.add(running.row)
        self._use(running, step, step.work.masks)

    def leave(self, running: Running) -> None:
        self.rows.discard(running.row)

    def attach(self, step: InFlightStep) -> None:
        """The masks that have come go with the plan of their decode rows. The others are to follow it."""
        for index, running in enumerate(step.decoding):
            if running.row in self.rows:
                if running.has_mask:
                    self._use(running, step, step.work.masks)
                else:
                    step.unmasked.append(index)
        step.work.masks_follow = bool(step.unmasked)

    def take(self, step: InFlightStep) -> Masks:
        """For the step's unmasked rows. One whose mask has not come is taken out of the step, and waits for it."""
        masks = Masks({}, [])
        for index in step.unmasked:
            running = step.decoding[index]
            if running.is_current and running.has_mask:
                self._use(running, step, masks.masks)
                continue
            masks.skipped.append(index)
            if running.is_current:
                step.decoding[index] = Running(running.request, running.row, [], [])  # which is not current
                self._batch.quick_room[running.row] = -1
                self._batch.seq_lens[running.row] -= 1
                self._batch.can_decode[running.row] = False
        return masks

    def _use(self, running: Running, step: InFlightStep, masks: dict[int, bytes]) -> None:
        request = running.request
        assert request.mask
        masks[running.row] = request.mask
        if request.mask_is_last:
            self.rows.remove(running.row)
            return
        step.masked.append(running)
        running.has_mask = False
        running.mask_due = math.inf
        self._batch.can_decode[running.row] = not request.mask_was_late

    def expect(self, running: Running) -> None:
        """Its masked sample is confirmed, and the tokenizer is about to make the next mask."""
        running.request.mask = None
        running.mask_due = time.monotonic() + MASK_PATIENCE

    def receive(self, request: Request, allow: Allow) -> None:
        running = request.running
        if not running:
            self._waiting.remove(request)
        request.mask = allow.mask
        request.mask_is_last = allow.last
        if not running:
            return self._waiting.add(request)
        request.mask_was_late = time.monotonic() > running.mask_due  # then no step waits for the next
        running.has_mask = True
        self._batch.can_decode[running.row] = True
