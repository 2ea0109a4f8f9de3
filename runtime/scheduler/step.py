"""What the scheduler remembers of a step between its plan and its result."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from latentserve.runtime.messages import Work

from .request import Running

STEPS_IN_FLIGHT = 2


@dataclass
class InFlightStep:
    """One replica's part of a step whose result has not come, and who asked for each part of it."""

    work: Work
    queries: int  # of a decode row
    rows: np.ndarray  # that decode
    decoding: list[Running]  # one for each of those
    prefilling: list[Running] = field(default_factory=list)  # one for each chunk
    masked: list[Running] = field(default_factory=list)  # those that sample under a mask
    forkable: dict[Hashable, int] = field(default_factory=dict)  # by `prompt_key`: the chunk that ends that prompt
    unmasked: list[int] = field(default_factory=list)  # indices of `decoding` whose masks are to follow

    @property
    def masks_due(self) -> float:
        """Until when those are worth waiting for."""
        awaited = map(self.decoding.__getitem__, self.unmasked)
        return max((each.mask_due for each in awaited if each.is_current and not each.has_mask), default=0.0)
