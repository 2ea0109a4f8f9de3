import os
import signal
from functools import cache

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a kind to its checkpoint, which tests must leave as it is."""
    from tests.tiny import write_tiny

    return cache(lambda kind: write_tiny(kind, tmp_path_factory.mktemp(kind)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("this test needs a GPU", pytrace=False)
