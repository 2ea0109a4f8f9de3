"""Expert-parallel load balancing (EPLB): the logical expert that each physical one holds. Arithmetic only.

Physical experts are numbered through the expert groups in turn. With redundant experts there are more of them than
logical ones, and a logical expert's tokens go to its copies in turn.
"""

import numpy as np
from numpy.typing import NDArray

from .layout import shard_range

Placement = NDArray[np.int64]  # [physical experts] the logical expert of each
GOOD_ENOUGH = 1.02  # the busiest group over the mean; weights are not moved for less


def initial_placement(logical: int, physical: int, groups: int) -> Placement:
    """Each group has its own shard of the logical experts, and then copies of the ones that follow."""
    starts = [shard_range(logical, groups, group).start for group in range(groups)]
    sizes = [len(shard_range(physical, groups, group)) for group in range(groups)]
    return np.concatenate([np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]) % logical


def group_of_experts(physical: int, groups: int) -> NDArray[np.int64]:
    return np.repeat(np.arange(groups), [len(shard_range(physical, groups, group)) for group in range(groups)])


def logical_to_physical(placement: Placement) -> NDArray[np.int32]:
    """For routing, in CSR form: where each logical expert's entries start, the end of the last, and the entries."""
    ends = np.cumsum(np.bincount(placement))
    return np.concatenate([np.append(0, ends) + len(ends) + 1, np.argsort(placement, kind="stable")]).astype(np.int32)


def group_loads(placement: Placement, load: NDArray[np.int64], groups: int) -> NDArray[np.float64]:
    """The tokens that each group would get, given each logical expert's `load`."""
    shares = (load / np.bincount(placement))[placement]
    return np.bincount(group_of_experts(len(placement), groups), shares, groups).astype(float)


def balanced(placement: Placement, load: NDArray[np.int64], groups: int) -> Placement:
    """A placement that evens out `load`, reached from this one by few changes. It is never worse."""
    before = group_loads(placement, load, groups)
    if before.max() <= GOOD_ENOUGH * before.mean():
        return placement
    copies = np.ones(len(load), np.int64)
    for _ in range(len(placement) - len(load)):
        copies[np.argmax(np.where(copies < groups, load / copies, -1))] += 1
    share = load / copies
    group = group_of_experts(len(placement), groups)

    result = placement.copy()
    missing = copies.copy()
    for physical, expert in enumerate(placement):
        missing[expert] -= 1
        if missing[expert] < 0:
            result[physical] = -1
    for expert in sorted(np.repeat(np.arange(len(load)), missing.clip(0)), key=lambda expert: -share[expert]):
        totals = np.bincount(group, share[result] * (result >= 0), groups)
        free = np.flatnonzero(result < 0)
        result[free[np.argmin(totals[group[free]])]] = expert

    # Swap one of the busiest group's experts for another group's, while that lowers the higher of the two loads.
    while (totals := np.bincount(group, share[result], groups)).max() > GOOD_ENOUGH * totals.mean():
        busiest = np.flatnonzero(group == totals.argmax())
        gain = share[result[busiest], None] - share[result]
        higher = np.maximum(totals.max() - gain, totals[group] + gain)
        mine, theirs = np.unravel_index(higher.argmin(), higher.shape)
        if higher[mine, theirs] >= totals.max() * (1 - 1e-9):
            break
        result[[busiest[mine], theirs]] = result[[theirs, busiest[mine]]]
    return result if totals.max() < before.max() else placement
