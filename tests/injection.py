"""Runs test code inside an engine's processes, so that the product needs no hooks for tests.

    def break_rope(factor):              # a module-level function; it runs before the process's own code
        from latentserve.models.layers import mla
        ...

    with injected(break_rope, factor=2):
        engine = Engine(folder)

Children inherit `sys.path` and the environment, so they import `injected/sitecustomize.py` as they start.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

VARIABLE = "LATENTSERVE_TEST_INJECTIONS"
_HERE = Path(__file__).parent


@contextmanager
def injected(function, role="worker", **arguments):
    """Each process of `role` that starts within the block first calls `function(**arguments)`.

    Arguments travel as JSON, and paths as strings. Blocks nest. A worker's rank is in `os.environ["RANK"]`.
    """
    calls = [*json.loads(os.environ.get(VARIABLE, "[]")), [role, function.__module__, function.__name__, arguments]]
    folders = [str(_HERE / "injected"), str(_HERE.parent)]
    with (
        mock.patch.dict(os.environ, {VARIABLE: json.dumps(calls, default=os.fspath)}),
        mock.patch.object(sys, "path", [folders[0], *sys.path, folders[1]]),
    ):
        yield
