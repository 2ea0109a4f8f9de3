"""The page pool and its radix tree."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.runtime.scheduler.pages import PagePool


def keys(text):
    return [letter.encode() for letter in text]


def store(pool, text):
    """A held path with one page for each letter."""
    path = []
    for key in keys(text):
        pool.insert(path, key, pool.allocate())
    return path


def cached(pool, text):
    return len(pool.match_prefix(keys(text)))


def test_each_page_is_given_once_and_the_null_page_never():
    pool = PagePool(5)
    pages = [pool.allocate() for _ in range(5)]
    assert sorted(pages) == [1, 2, 3, 4, 5] and pool.available == 0
    pool.release([], pages[:2])
    assert pool.available == 2 and {pool.allocate(), pool.allocate()} == set(pages[:2])


def test_a_page_matches_only_after_the_same_prefix():
    pool = PagePool(5)
    store(pool, "abc")
    assert [cached(pool, text) for text in ("abcd", "abx", "axc", "bc", "")] == [3, 2, 1, 0, 0]


@pytest.mark.parametrize("evicted", "bcd")
def test_a_branch_outlives_its_siblings_whichever_came_first(evicted):
    pool = PagePool(5)
    paths = {leaf: store(pool, "a" + leaf) for leaf in "bcd"}
    pool.release(paths.pop(evicted), [])
    paths["x"] = store(pool, "axy")[:2]
    assert cached(pool, "a" + evicted) == 1
    assert {leaf: pool.match_prefix(keys("a" + leaf)) for leaf in paths} == paths


def test_a_duplicate_is_freed_for_the_page_in_the_tree():
    pool = PagePool(2)
    (node,), own = store(pool, "a"), pool.allocate()
    assert pool.insert([], b"a", own) == node.page != own
    assert pool.allocate() == own


def test_a_shared_page_is_held_until_its_last_user_leaves():
    pool = PagePool(3)
    first, second = store(pool, "ab"), pool.match_prefix(keys("a"))
    pool.hold(second)
    pool.release(first, [])
    assert (pool.available, pool.cached) == (2, 1)
    assert second[0].page not in (pool.allocate(), pool.allocate())
    pool.release(second, [])
    assert (pool.available, pool.cached) == (1, 1)


def test_free_pages_go_first_then_the_least_recently_used_from_the_leaf_up():
    pool = PagePool(5)
    for text in ("ab", "xy"):
        pool.release(store(pool, text), [])
    pool.hold(path := pool.match_prefix(keys("ab")))
    pool.release(path, [])
    left = []
    for _ in range(5):
        pool.allocate()
        left.append((cached(pool, "ab"), cached(pool, "xy")))
    assert left == [(2, 2), (2, 1), (2, 0), (1, 0), (0, 0)]


def test_a_discarded_path_takes_its_branches_along_and_is_freed_by_its_last_user():
    pool = PagePool(8)
    for text in ("ax", "z"):
        pool.release(store(pool, text), [])
    spoiled, neighbour = store(pool, "ab"), store(pool, "a")
    pool.discard(spoiled)
    pool.release(spoiled, [])
    pool.insert(neighbour, b"c", pool.allocate())
    assert [cached(pool, text) for text in ("ab", "ax", "ac", "z")] == [0, 0, 0, 1]
    assert (pool.available, pool.cached) == (6, 1)
    pool.release(neighbour, [])
    assert (pool.available, pool.cached) == (8, 1)


def test_a_pool_takes_its_tree_along_however_deep():
    pool, path, key = PagePool(200_000), [], bytes(8)
    references = sys.getrefcount(key)
    while pool.available:
        pool.insert(path, key, pool.allocate())
    del path, pool
    assert sys.getrefcount(key) == references


def test_an_evicted_node_keeps_no_ancestor_alive():
    pool, path, key = PagePool(3), [], bytes(8)
    references = sys.getrefcount(key)
    while pool.available:
        pool.insert(path, key, pool.allocate())
    pool.release(path, [])
    leaf = path.pop()
    del path
    while pool.available:
        pool.allocate()
    assert sys.getrefcount(key) == references + 1
    assert leaf.key is key


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", min_size=1, max_size=4) | st.tuples(st.integers(0, 9), st.booleans()), min_size=10))
def test_a_match_gives_pages_that_hold_its_prefix_and_no_held_page_is_given_away(actions):
    """An action stores a text, or releases a held one, perhaps discarding it."""
    pool, held, contents = PagePool(8), [], {}
    for action in actions:
        if isinstance(action, str) and pool.available >= len(action):
            pool.hold(path := pool.match_prefix(keys(action)))
            for end in range(len(path) + 1, len(action) + 1):
                contents[page := pool.allocate()] = action[:end]
                pool.insert(path, action[end - 1].encode(), page)
            held.append((action, path))
            assert pool.match_prefix(keys(action)) == path
        elif isinstance(action, tuple) and held:
            text, path = held.pop(action[0] % len(held))
            if action[1]:
                pool.discard(path)
                assert not set(path) & set(pool.match_prefix(keys(text)))
            pool.release(path, [])
        for text, path in held:
            assert [contents[node.page] for node in path] == [text[:end] for end in range(1, len(text) + 1)]
        assert pool.available == 8 - len({node.page for _, path in held for node in path})
    for _, path in held:
        pool.release(path, [])
    assert sorted(pool.allocate() for _ in range(8)) == list(range(1, 9))


def test_many_pages_come_from_the_free_list_and_then_from_the_cache():
    pool, path = PagePool(5), []
    pool.insert(path, b"a", pool.allocate())
    pool.grow(path, [b"b", b"c"], pool.allocate_many(2))
    assert pool.match_prefix([b"a", b"b", b"c"]) == path and pool.available == 2
    pool.release(path, [])
    assert pool.allocate_many(0) == []
    assert pool.allocate_many(3) == [4, 5, 3]
    assert pool.match_prefix([b"a", b"b", b"c"]) == path[:2]
