from functools import cache

import pytest

from .tiny import write_stateful

pytest.register_assert_rewrite("tests.models.harness")


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    """From a kind to its checkpoint, which tests must leave as it is."""
    return cache(lambda kind: write_stateful(kind, tmp_path_factory.mktemp(kind)))
