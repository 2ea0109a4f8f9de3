"""Per-request state. All of a request's lies in one *slot*, so one copy makes a snapshot of it or restores one.

Slot 0 is null. Then come the rows, and then the scheduler's snapshots.
"""

import math

import torch
from torch import Tensor

from latentserve.kernels.rows import StepTokens
from latentserve.kernels.states import Runs, begin_runs, copy_states
from latentserve.models.cache import Cache, PagedSpec
from latentserve.runtime.settings import StateSlots

ALIGN = 256  # bytes


class States:
    def __init__(self, caches: list[Cache], draft_tokens: int, device: torch.device) -> None:
        self._device = device
        self._places: dict[Cache, tuple[slice, torch.dtype, tuple[int, ...]]] = {}
        end = ALIGN  # the first word is the position to which the state is settled
        for cache in caches:
            if not isinstance(spec := cache.spec, PagedSpec):
                shape = spec.shape_for(draft_tokens)
                size = math.prod(shape) * spec.dtype.itemsize
                self._places[cache] = slice(end, end + size), spec.dtype, shape
                end += size + -size % ALIGN
        # None for a model without such state. One row serves the warm-up, until start-up has divided the memory.
        self.slots = StateSlots(rows=1, snapshots=0, slot_bytes=end) if self._places else None
        self.release()

    def allocate(self) -> None:
        if slots := self.slots:
            count = 1 + slots.rows + slots.snapshots
            memory = torch.zeros(count, slots.slot_bytes, dtype=torch.uint8, device=self._device)
            self.words = memory.view(torch.int32)
            for cache, (place, dtype, shape) in self._places.items():
                self.tensors[cache] = memory[:, place].view(dtype).unflatten(1, shape)

    def release(self) -> None:
        self.words = torch.empty(0, 1, dtype=torch.int32, device=self._device)
        self.tensors: dict[Cache, Tensor] = {}

    def begin(self, runs: Runs, tokens: StepTokens) -> None:
        if len(runs.table):
            begin_runs(runs.table, tokens.positions, self.words[:, 0])

    def copy(self, copies: Tensor | None) -> None:
        if copies is not None and self.slots:
            copy_states(self.words, copies)
