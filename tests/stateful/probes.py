"""Code that these tests inject into an engine's processes."""

import itertools


def skip_every_third_sample():
    """For the scheduler: as if its mask were late. The row has run its forward pass, and must run it again."""
    from latentserve.runtime.scheduler.masks import GrammarMasks

    take_masks, turns = GrammarMasks.take, itertools.cycle([False, False, True])

    def take_or_skip(self, step):
        awaited = [step.decoding[index] for index in step.unmasked]
        late = [running for running in awaited if running.is_current and running.has_mask and next(turns)]
        for running in late:
            running.has_mask = False
        masks = take_masks(self, step)
        for running in late:
            running.has_mask = self._batch.can_decode[running.row] = True
        return masks

    GrammarMasks.take = take_or_skip
