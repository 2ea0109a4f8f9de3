"""With per-request state, a prefix can be reused only as far as there is a *snapshot* of that state.

A snapshot belongs to a node of the radix tree, and goes when that does or when it is the least recently used. A prompt
leaves one where it parts from the cached pages, which is what others will share, and one at its last reusable page. The
request's latest page has a *rolling* one, which its next replaces unless somebody has used it.

The workers restore before a step and save after it. Like pages, slots are reused at once.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentserve.runtime.messages import Work
from latentserve.runtime.settings import Settings, StateSlots

from .pages import RadixNode
from .request import Running
from .step import InFlightStep

NEVER = np.iinfo(np.int64).max


@dataclass(slots=True)
class _Saver:
    """A running request's part in this."""

    cuts: list[int]  # the positions at which its prompt still has to leave a snapshot, ascending
    rolling: RadixNode | None = None
    slot: int = 0  # that its decode steps save to; no node has it yet


class Snapshots:
    def __init__(self, settings: Settings, slots: StateSlots) -> None:
        assert slots.snapshots >= slots.rows, "a row holds one slot that no node has, so any other can be taken"
        self._page_size = settings.page_size
        self._free = list(range(slots.rows + slots.snapshots, slots.rows, -1))
        self._held: OrderedDict[RadixNode, bool] = OrderedDict()  # in LRU order; whether each is rolling
        self._savers: dict[int, _Saver] = {}  # by row
        self._save_at = np.full(1 + slots.rows, NEVER)  # by row: the position of its next snapshot in decode

    @staticmethod
    def restorable(path: list[RadixNode]) -> list[RadixNode]:
        """As far as its deepest snapshot."""
        return path[: next((depth for depth in range(len(path), 0, -1) if path[depth - 1].snapshot), 0)]

    def restore(self, node: RadixNode) -> None:
        """Its slot stays as it is until the step's end."""
        self._held[node] = False
        self._held.move_to_end(node)

    def forget(self, node: RadixNode) -> None:
        del self._held[node]
        self._free.append(node.snapshot)
        node.snapshot = 0

    def enter(self, running: Running, start: int, matched: int) -> None:
        """It will compute from `start` on, though the tree has pages for `matched` tokens."""
        last = (len(running.request.tokens) - 1) // self._page_size * self._page_size
        self._savers[running.row] = _Saver(sorted({cut for cut in (matched, last) if cut > start}))

    def leave(self, running: Running) -> None:
        if saver := self._savers.pop(running.row, None):
            self._file_decoded(running, saver)
            self._save_at[running.row] = NEVER

    def chunk_end(self, running: Running, start: int, end: int) -> int:
        """`end`, or an earlier one that can have a snapshot."""
        saver = self._savers.get(running.row)
        if not saver or not saver.cuts:
            return end
        aligned = min(saver.cuts[0], end - end % self._page_size)
        return aligned if aligned > start else end

    def save_chunk(self, running: Running, end: int, node: RadixNode | None, work: Work) -> None:
        """`node` is the tree's for the page that ends with the chunk, if there is one."""
        if not (saver := self._savers.get(running.row)):
            return
        is_cut = saver.cuts[:1] == [end]
        if is_cut:
            del saver.cuts[0]
        if end == len(running.request.tokens):
            self._save_at[running.row] = end + -end % self._page_size
        elif node and not node.snapshot:
            slot = self._take_slot()
            work.state_saves[slot] = running.row, end
            self._file(saver, node, slot, rolling=not is_cut)

    def save_decodes(
        self, step: InFlightStep, least: np.ndarray, doubt: int, catch_up: Callable[[Running], None]
    ) -> None:
        """Each row starts this step between `least` and `doubt` tokens further, as the drafts in flight fare.

        So every step that may cross the position saves, and the device skips those that start past it. The last that
        it does not skip has accepted all tokens before the position.
        """
        for index in (least + doubt + step.queries > self._save_at[step.rows]).nonzero()[0].tolist():
            running = step.decoding[index]
            catch_up(running)
            saver = self._savers[running.row]
            start = int(least[index])
            if self._is_past(running):
                self._file_decoded(running, saver)
                self._save_at[running.row] = start + doubt + -(start + doubt) % self._page_size
            position = int(self._save_at[running.row])
            if start <= position < start + doubt + step.queries:
                saver.slot = saver.slot or self._take_slot()
                step.work.state_saves[saver.slot] = running.row, position

    def _is_past(self, running: Running) -> bool:
        """Whether a step that started past its snapshot's position is sure to come next, or has come."""
        return len(running.request.tokens) - 1 > int(self._save_at[running.row])

    def _file_decoded(self, running: Running, saver: _Saver) -> None:
        slot, saver.slot = saver.slot, 0
        if not slot:
            return
        depth = int(self._save_at[running.row]) // self._page_size
        node = running.radix_path[depth - 1] if depth <= len(running.radix_path) else None
        if self._is_past(running) and node and node.parent and not node.snapshot:
            self._file(saver, node, slot, rolling=True)
        else:
            self._free.append(slot)

    def _file(self, saver: _Saver, node: RadixNode, slot: int, *, rolling: bool) -> None:
        if saver.rolling and self._held.get(saver.rolling):
            self.forget(saver.rolling)
        saver.rolling = node if rolling else None
        node.snapshot = slot
        self._held[node] = rolling

    def _take_slot(self) -> int:
        if not self._free:
            self.forget(next(iter(self._held)))
        return self._free.pop()
