"""One replica's KV pages, and the prefix cache: a radix tree that keeps full pages for later requests.

Every page but the null page 0 is in exactly one place: the free list, one request, or a node.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import msgspec


class RadixNode(msgspec.Struct, eq=False, gc=False):
    """A full page. The path from the root spells its tokens and all that came before them.

    A discarded node has no parent, and lives only as long as requests hold it. There are too many nodes for the
    garbage collector to walk, so the pool breaks their cycles.
    """

    parent: "RadixNode | None"
    key: bytes
    page: int
    ref_count: int = 0  # the running requests that hold it
    snapshot: int = 0  # the slot with the per-request state at its end, if any
    # Most nodes have one child, and a dict for it would be over a third of their memory.
    first_child: "RadixNode | None" = None
    other_children: "dict[bytes, RadixNode] | None" = None

    __repr__ = object.__repr__  # not the whole tree

    @property
    def children(self) -> "list[RadixNode]":
        others = list(self.other_children.values()) if self.other_children else []
        return [self.first_child, *others] if self.first_child else others

    def child(self, key: bytes) -> "RadixNode | None":
        if self.first_child and self.first_child.key == key:
            return self.first_child
        return self.other_children.get(key) if self.other_children else None

    def add_child(self, key: bytes, page: int) -> "RadixNode":
        node = RadixNode(self, key, page)
        if not self.first_child:
            self.first_child = node
        elif self.other_children:
            self.other_children[key] = node
        else:
            self.other_children = {key: node}
        return node

    def detach(self) -> None:
        assert self.parent
        if self.parent.first_child is self:
            self.parent.first_child = None
        else:
            assert self.parent.other_children
            del self.parent.other_children[self.key]
        self.parent = None  # or whoever drops it last would free its evicted ancestors by recursion

    def dissolve(self) -> "list[RadixNode]":
        """Cut every link of the subtree that it is the root of. Returns those nodes."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
            node.parent = node.first_child = node.other_children = None
        return nodes


class PagePool:
    """`forget_snapshot` is told of each node that leaves the tree with one."""

    def __init__(self, pages: int, forget_snapshot: Callable[[RadixNode], None] = lambda _: None) -> None:
        self.size = pages
        self._forget_snapshot = forget_snapshot
        self._free = list(range(pages, 0, -1))
        self._root = RadixNode(None, b"", 0)
        # Nodes that no request holds, in LRU order. A node always comes after its children, so the first is a leaf.
        self._evictable: OrderedDict[RadixNode, None] = OrderedDict()

    def __del__(self) -> None:
        self._root.dissolve()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def cached(self) -> int:
        return len(self._evictable)

    def allocate(self) -> int:
        """A free page, or else one evicted from the prefix cache."""
        if self._free:
            return self._free.pop()
        node, _ = self._evictable.popitem(last=False)
        assert not node.first_child and not node.other_children
        node.detach()
        if node.snapshot:
            self._forget_snapshot(node)
        return node.page

    def allocate_many(self, count: int) -> list[int]:
        pages = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - len(pages) :]
        while len(pages) < count:
            pages.append(self.allocate())
        return pages

    def match_prefix(self, keys: Iterable[bytes], after: RadixNode | None = None) -> list[RadixNode]:
        """The longest cached path, from the root or `after` a node. It can be evicted until it is held."""
        path = []
        node = after or self._root
        for key in keys:
            if not (child := node.child(key)):
                break
            path.append(child)
            node = child
        return path

    def hold(self, path: Iterable[RadixNode]) -> None:
        for node in path:
            node.ref_count += 1
            self._evictable.pop(node, None)

    def has_child(self, path: Sequence[RadixNode], key: bytes) -> bool:
        return (path[-1] if path else self._root).child(key) is not None

    def insert(self, path: list[RadixNode], key: bytes, page: int) -> int:
        """Extend a held path by a request's own full page, and return the page to use from now on.

        If the tree has those tokens already, that is the tree's page, and the request's own is freed.
        """
        parent = path[-1] if path else self._root
        node = parent.child(key)
        if path and parent.parent is None:
            node = RadixNode(None, key, page)
        elif node is None:
            node = parent.add_child(key, page)
        else:
            self._free.append(page)
            self._evictable.pop(node, None)
        node.ref_count += 1
        path.append(node)
        return node.page

    def grow(self, path: list[RadixNode], keys: Iterable[bytes], pages: Iterable[int]) -> None:
        """`insert` for each, where the path ends in a leaf of the tree."""
        node = path[-1]
        for key, page in zip(keys, pages, strict=True):
            child = node.first_child = RadixNode(node, key, page, 1)
            path.append(node := child)

    def release(self, path: Sequence[RadixNode], own_pages: Iterable[int]) -> None:
        self._free.extend(own_pages)
        for node in reversed(path):
            node.ref_count -= 1
            if not node.ref_count and node.parent:
                self._evictable[node] = None
            elif not node.ref_count:
                self._free.append(node.page)

    def discard(self, path: Sequence[RadixNode]) -> None:
        """Take a held path out of the tree, with all that was computed from any of its pages."""
        if not path or path[0].parent is None:
            return
        path[0].detach()
        for node in path[0].dissolve():
            if node.snapshot:
                self._forget_snapshot(node)
            if not node.ref_count:
                del self._evictable[node]
                self._free.append(node.page)
