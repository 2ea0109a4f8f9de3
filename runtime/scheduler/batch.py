"""A replica's running requests: their rows, their block tables, and how far each is planned.

Pages and rows are reused at once, even with a step in flight that still touches them: the device runs
steps in order, so the old step is done with them before the new one starts.
"""

from collections import Counter
from typing import TypeVar

import numpy as np

from .pages import PagePool, RadixNode
from .recent import RecentSamples
from .request import Request, Running

FEW_STOP_TOKENS = 8  # a search of a step's samples for each is quicker than a look at each row
Key = TypeVar("Key")


def _count_down(counts: Counter[Key], key: Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class RunningBatch:
    def __init__(self, rows: int, page_size: int, queries: int, pool: PagePool) -> None:
        self._page_size = page_size
        self._pool = pool
        self.free_rows = list(range(rows, 0, -1))  # row 0 is null
        self.running: dict[int, Running] = {}  # by row, oldest first
        self.client_rows: Counter[bytes] = Counter()  # none is 0
        self.priority_rows: Counter[int] = Counter()
        self.top_logprobs: dict[int, int] = {}  # for each row that wants any logprobs: how many top ones
        self._stop_token_rows: Counter[frozenset[int]] = Counter()
        self._block_table_changes: dict[tuple[int, int], int] = {}  # (row, index): page, not yet sent

        # False in three cases: the row is free, its prefill has chunks to go, or it sits out steps until a mask comes.
        self.can_decode = np.zeros(1 + rows, bool)
        # By row, in tokens.
        self.seq_lens = np.zeros(1 + rows, np.int64)  # KV once the steps in flight land, if they accept no draft
        self.allocated_lens = np.zeros(1 + rows, np.int64)  # KV that its block table has slots for
        self.max_seq_lens = np.zeros(1 + rows, np.int64)  # KV after its last step: all but its last token

        # By row, for committing decode steps.
        self.recent = RecentSamples(rows, page_size, queries)
        self.reported = np.zeros((2, 1 + rows), np.int64)  # its id, and its cached tokens
        # Samples that need only be appended, unless one is a stop token. It is -1 until a request's first is confirmed,
        # which is after all steps of the row's last holder.
        self.quick_room = np.full(1 + rows, -1)

    def add(self, request: Request, path: list[RadixNode], new_pages: int, computed: int) -> Running:
        """It holds `path` already. Its first `computed` tokens need no chunk."""
        row = self.free_rows.pop()
        block_table = [node.page for node in path] + self._pool.allocate_many(new_pages)
        running = Running(request=request, row=row, block_table=block_table, radix_path=path)
        request.running = self.running[row] = running
        self.client_rows[request.client] += 1
        self.priority_rows[request.params.priority] += 1
        self._stop_token_rows[request.stop_tokens] += 1
        for index, page in enumerate(block_table):
            self._block_table_changes[row, index] = page
        self.allocated_lens[row] = len(block_table) * self._page_size
        self.seq_lens[row] = computed
        self.reported[:, row] = request.id, request.cached_tokens
        self.max_seq_lens[row] = request.final_length - 1
        top = max(request.params.logprobs or 0, request.params.prompt_logprobs or 0)
        if top or request.wants_logprobs:
            self.top_logprobs[row] = top
        return running

    def remove(self, running: Running) -> None:
        request = running.request
        request.running = None
        row = running.row
        self.quick_room[row] = -1
        del self.running[row]
        _count_down(self.client_rows, request.client)
        _count_down(self.priority_rows, request.params.priority)
        _count_down(self._stop_token_rows, request.stop_tokens)
        self.top_logprobs.pop(row, None)
        self.can_decode[row] = False
        self.allocated_lens[row] = 0
        self.free_rows.append(row)
        for index in range(len(running.block_table)) if self._block_table_changes else ():
            self._block_table_changes.pop((row, index), None)
        self._pool.release(running.radix_path, running.block_table[len(running.radix_path) :])

    def note_confirmed(self, running: Running) -> None:
        """After samples that were not simply appended."""
        request = running.request
        if not request.params.logprobs:
            end = request.final_length
            if request.is_promoted:  # which reads `tokens`
                end = min(end, request.promoted_until)
            self.quick_room[running.row] = end - 1 - len(request.tokens)
            self.recent.start(running)

    def may_stop_at(self, tokens: np.ndarray) -> bool:
        """False only if none of them stops a running request. Most often all have the same stop tokens."""
        if len(self._stop_token_rows) != 1:
            return True
        [stop_tokens] = self._stop_token_rows
        return len(stop_tokens) > FEW_STOP_TOKENS or any(token in tokens for token in stop_tokens)

    def decodes(self) -> np.ndarray:
        """By row: whether the next step can decode it."""
        return self.can_decode & (self.seq_lens < self.max_seq_lens)

    def unplanned(self, running: Running) -> int:
        """The tokens of its prompt that no step has yet."""
        return len(running.request.tokens) - int(self.seq_lens[running.row])

    def accept_drafts(self, rows: np.ndarray, accepted: np.ndarray) -> None:
        """These rows' oldest step in flight has landed, and accepted so many of their drafts."""
        self.seq_lens[rows] += accepted

    def extend_by_a_page(self, rows: np.ndarray) -> None:
        for row, page in zip(rows.tolist(), self._pool.allocate_many(len(rows)), strict=True):
            block_table = self.running[row].block_table
            self._block_table_changes[row, len(block_table)] = page
            block_table.append(page)
        self.allocated_lens[rows] += self._page_size

    def replace_page(self, running: Running, index: int, page: int) -> None:
        running.block_table[index] = self._block_table_changes[running.row, index] = page

    def take_block_table_changes(self) -> list[int]:
        """As flat triples: row, index in its block table, page."""
        changes = self._block_table_changes
        self._block_table_changes = {}
        return [value for (row, index), page in changes.items() for value in (row, index, page)]
