"""The `latentserve` command's start and end. Commands import what they need when they run."""

import logging
import os
import pkgutil
import signal
import sys
from argparse import Namespace
from types import FrameType
from typing import NoReturn

from latentserve.errors import EngineError, RequestError
from latentserve.launch.console import log_as_command, printable
from latentserve.runtime import throughput

from .arguments import parse
from .flags import engine_options

logger = logging.getLogger(__name__)


class Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def _terminate(_signal: int, _frame: FrameType | None) -> NoReturn:
    raise Terminated


def run_command(args: Namespace) -> None:
    options = [engine_options(args)] if args.takes_options else []
    pkgutil.resolve_name(f"latentserve.launch.{args.function}")(args, *options)


def _launcher_rank(args: Namespace) -> int:
    under_torchrun = os.environ.get("RANK", "") if "TORCHELASTIC_RUN_ID" in os.environ else ""
    return getattr(args, "node_rank", None) or (int(under_torchrun) if under_torchrun.isdecimal() else 0)


def main() -> None:
    args = parse(sys.argv[1:])
    log_format = getattr(args, "log_format", "text")
    log_as_command(getattr(args, "log_level", "info"), log_format, _launcher_rank(args))
    throughput.logger.disabled = args.command != "serve"  # the others' output is not to be interrupted
    signal.signal(signal.SIGTERM, _terminate)
    try:
        run_command(args)
        sys.stdout.flush()
    except (EngineError, RequestError) as error:
        if log_format == "json":
            logger.error("%s", error)
        else:
            print(printable(f"latentserve: error: {error}", sys.stderr), file=sys.stderr)
        sys.exit(1)
    except (KeyboardInterrupt, Terminated) as stop:
        cause = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
        if log_format == "json":
            logger.warning("stopped by %s", cause.name)
        else:
            print(f"latentserve: stopped by {cause.name}", file=sys.stderr)
        sys.exit(128 + cause)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)
