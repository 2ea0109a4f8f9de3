"""The `latentserve` command's start and end. Commands import what they need when they run."""

import os
import pkgutil
import signal
import sys
from argparse import Namespace
from types import FrameType
from typing import NoReturn

from latentserve.errors import EngineError, RequestError

from .arguments import parse
from .flags import engine_options


class Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def _terminate(_signal: int, _frame: FrameType | None) -> NoReturn:
    raise Terminated


def run_command(args: Namespace) -> None:
    options = [engine_options(args)] if args.takes_options else []
    pkgutil.resolve_name(f"latentserve.launch.{args.function}")(args, *options)


def main() -> None:
    args = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, _terminate)
    try:
        run_command(args)
        sys.stdout.flush()
    except (EngineError, RequestError) as error:
        sys.exit(f"latentserve: error: {error}")
    except (KeyboardInterrupt, Terminated) as stop:
        cause = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
        print(f"latentserve: stopped by {cause.name}", file=sys.stderr)
        sys.exit(128 + cause)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)
