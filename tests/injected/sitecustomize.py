"""The child's side of tests/injection.py."""

import importlib
import json
import os
import sys
import traceback

try:
    for role, module, name, arguments in json.loads(os.environ.get("LATENTSERVE_TEST_INJECTIONS", "[]")):
        if ("latentserve" if role == "launcher" else f"latentserve.runtime.{role}") in sys.orig_argv:
            getattr(importlib.import_module(module), name)(**arguments)
except BaseException:  # Python would carry on, and the test would pass without its injection
    traceback.print_exc()
    os._exit(1)
