"""Which pages of the radix tree a request can start from, and when its own enter the tree.

A prompt's pages enter when their chunk is planned: the device runs steps in order, and within a step each layer
writes its KV before it reads any. Decoded pages enter when their request *catches up* with its recent samples: at its
row's turn, when it leaves, and whenever they could lengthen a match or pages are short.

A request whose prompt another finishes in the same step *forks* from that one. It computes nothing: it shares the
full pages, gets a copy of the last, and samples from the same hidden state.
"""

from dataclasses import dataclass

from latentserve.runtime.settings import Settings

from .batch import RunningBatch
from .pages import PagePool, RadixNode
from .request import Request, Running
from .snapshots import Snapshots
from .step import InFlightStep


@dataclass(slots=True)
class Match:
    """Where a request would start. It is good until the tree or a snapshot changes."""

    path: list[RadixNode]  # the pages that it reuses
    tree_pages: int  # of its pages, those that the tree has; more than `path` for want of a snapshot
    snapshot: int = 0  # the slot that its state is restored from, if any
    is_fork: bool = False


class PrefixCache:
    def __init__(self, settings: Settings, pool: PagePool, batch: RunningBatch, *, has_state: bool) -> None:
        self._is_enabled = settings.prefix_cache
        self._page_size = settings.page_size
        self._lookahead = min(settings.draft_tokens, 1)  # the draft layer's KV entry i is made from token i + 1
        self._pool = pool
        self._batch = batch
        self._has_state = has_state
        self.forks = self._is_enabled and not self._lookahead  # so with drafts, samples differ in their last entry

    def match(self, request: Request, step: InFlightStep) -> Match:
        return self.match_fork(request, step) or self.match_prefix(request)

    def match_prefix(self, request: Request) -> Match:
        pages = request.reusable_pages(self._page_size)
        matched = self._extend([], request, pages)
        path = Snapshots.restorable(matched) if self._has_state else matched
        return Match(path, len(matched), path[-1].snapshot if path else 0)

    def match_fork(self, request: Request, step: InFlightStep) -> Match | None:
        """All its full pages, if it can fork in this step."""
        if not step.forkable or request.unscored or not request.params.max_tokens:
            return None
        if request.prompt_key not in step.forkable:
            return None
        pages = len(request.tokens) // self._page_size
        path = self._extend([], request, pages)
        return Match(path, pages, is_fork=True) if len(path) == pages else None

    def node_ending_at(self, running: Running, end: int) -> RadixNode | None:
        """The tree's node for the request's page that ends there, whether or not the request holds it."""
        depth, rest = divmod(end, self._page_size)
        path = self._extend(running.radix_path[:depth], running.request, depth)
        return path[-1] if not rest and len(path) == depth and path[-1].parent else None

    def _extend(self, path: list[RadixNode], request: Request, pages: int) -> list[RadixNode]:
        """By the request's next pages that the tree has or is owed, to `pages` at most."""
        while True:
            keys = request.page_keys(self._page_size, self._lookahead, range(len(path), pages))
            path = path + self._pool.match_prefix(keys, after=path[-1] if path else None)
            if len(path) == pages or not self._is_enabled or not self.catch_up_rows(len(path)):
                return path

    def catch_up(self, running: Running) -> None:
        """Afterwards its `tokens` have all its confirmed samples, and the tree has their full pages."""
        if self._batch.recent.move(running):
            self.insert(running, len(running.request.tokens) - 1)

    def catch_up_rows(self, page: int | None = None) -> bool:
        """Those that owe the tree their page with that index, or any page. False if there are none."""
        rows = self._batch.recent.rows_that_fill(page)
        for row in rows:
            self.catch_up(self._batch.running[row])
        return bool(rows)

    def insert(self, running: Running, computed: int, *, planned: bool = False) -> None:
        """Insert its full pages within the first `computed` tokens, as far as the tokens of their keys are known.

        A page that is only `planned` is still to be written, so it cannot be traded for the tree's equal.
        """
        request = running.request
        if not self._is_enabled or not request.uses_cache:
            return
        path = running.radix_path
        end = min(computed, len(request.tokens) - self._lookahead) // self._page_size
        if planned and len(path) < end:  # or a decode row might trade for it in the very step that writes it
            self.catch_up_rows(len(path))
        keys = request.page_keys(self._page_size, self._lookahead, range(len(path), end))
        for index, key in enumerate(keys, len(path)):
            if planned and self._pool.has_child(path, key):
                return
            page = self._pool.insert(path, key, running.block_table[index])
            if page != running.block_table[index]:
                self._batch.replace_page(running, index, page)
            elif path[-1].parent:  # a new leaf, so the tree has none of the remaining keys
                self._pool.grow(path, keys, running.block_table[index + 1 : end])
                return

    def discard(self, running: Running) -> None:
        self._pool.discard(running.radix_path)
