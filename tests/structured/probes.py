"""Faults for the scheduler process."""

import itertools
from pathlib import Path


def delay_masks(log):
    """Every third mask that a step awaits comes just too late. `log` gets a line for each."""
    from latentserve.runtime.scheduler.replica import Replica

    take_masks, turns = Replica.take_masks, itertools.count()

    def take_some(replica, step):
        ready = [each for each in map(step.decoding.__getitem__, step.unmasked) if each.is_current and each.has_mask]
        late = [running for running in ready if next(turns) % 3 == 0]
        for running in late:
            running.has_mask = False
        masks = take_masks(replica, step)
        for running in late:
            running.has_mask = replica._can_decode[running.row] = True
            with Path(log).open("a") as file:
                print("late", file=file)
        return masks

    Replica.take_masks = take_some
