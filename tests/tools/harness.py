"""Running the command, and the files that it reads and writes."""

import json
import os
from unittest import mock

from latentserve.launch.cli.arguments import parse
from latentserve.launch.cli.main import run_command
from tests.serving.harness import COMMAND, ONE_THREAD, run


def latentserve(*arguments, **options):
    return run(*COMMAND, *arguments, **options)


def run_here(*arguments):
    """In this process, which has torch already. Errors are raised, not printed."""
    with mock.patch.dict(os.environ, ONE_THREAD):
        run_command(parse(list(map(str, arguments))))


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def error_of(result, status=1):
    """The one line that a failed command printed."""
    [line] = result.stderr.splitlines()
    assert result.returncode == status and line.startswith("latentserve: error: "), result.stderr
    return line
