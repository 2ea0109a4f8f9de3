"""Faults for the scheduler process."""

import itertools
from pathlib import Path


def delay_masks(log):
    """Every third mask that a step awaits comes just too late. `log` gets a line for each."""
    from latentserve.runtime.scheduler.masks import GrammarMasks

    take_masks, turns = GrammarMasks.take, itertools.count()

    def take_some(self, step):
        ready = [each for each in map(step.decoding.__getitem__, step.unmasked) if each.is_current and each.has_mask]
        late = [running for running in ready if next(turns) % 3 == 0]
        for running in late:
            running.has_mask = False
        masks = take_masks(self, step)
        for running in late:
            running.has_mask = self._batch.can_decode[running.row] = True
            with Path(log).open("a") as file:
                print("late", file=file)
        return masks

    GrammarMasks.take = take_some
