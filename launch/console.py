"""The launcher's standard error: the log of all its processes, and the progress of start-up."""

import atexit
import contextlib
import logging
import os
import sys
import time
from typing import TextIO

from latentserve.runtime.lifeline import Phase, Ready
from latentserve.runtime.logs import PACKAGE, Formatter, own_root_logger, relay
from latentserve.runtime.settings import Settings

from .options import Options

BAR = 20
WORKER_THREAD = "latentserve-worker"  # the name of an embedded engine's
CLEAR_LINE = "\r\033[K"
DIM = "\033[2m"
PLAIN = "\033[0m"
COLOURS = {"WARNING": "\033[33m", "ERROR": "\033[31m", "CRITICAL": "\033[31m"}
# C0, DEL and C1, but for tab and newline: a terminal would obey them.
ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}

logger = logging.getLogger(__name__)


def printable(text: str, stream: TextIO | None) -> str:
    """For text from a model or a client. A pipe or a file gets it as it is."""
    return text.translate(ESCAPES) if stream and stream.isatty() else text


class _Handler(logging.Handler):
    """Writes lines above a progress bar. It is silent in a program that has handlers of its own."""

    formatter: Formatter

    def __init__(self) -> None:
        super().__init__()
        self.formatter = Formatter("launcher", 0, as_json=False)
        self.stream: TextIO | None = None  # None: whatever `sys.stderr` is at the time
        self.package_level = logging.NOTSET  # what was last set here; any other level is the user's
        self._bar = ""

    @property
    def draws(self) -> bool:
        with contextlib.suppress(AttributeError, ValueError):  # there is no standard error, or it is closed
            return not self.formatter.as_json and sys.stderr.isatty() and self._is_alone()
        return False

    def emit(self, record: logging.LogRecord) -> None:
        if not self._is_alone():
            return
        if record.threadName == WORKER_THREAD or record.name.startswith(f"{PACKAGE}.runtime.worker."):
            vars(record).setdefault("role", "worker")
        try:
            line = self.format(record)
            if not self.formatter.as_json:
                line = line.translate(ESCAPES)  # a log is read on a terminal, sooner or later
            if self.draws:
                line = CLEAR_LINE + self._short_prefix(record) + line.removeprefix(self.formatter.prefix(record))
            # tqdm draws the bars of downloads and of `generate_batch`.
            tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None) if self.draws else None
            with tqdm.external_write_mode(sys.stderr) if tqdm else contextlib.nullcontext():
                self._write(f"{line}\n{self._bar}")
        except Exception:
            self.handleError(record)

    def show_bar(self, text: str) -> None:
        """An empty text takes the bar away."""
        record = logging.makeLogRecord({"levelname": "INFO", "role": "worker", "rank": 0})
        assert self.lock
        with self.lock:
            if text or self._bar:
                self._bar = text and self._short_prefix(record) + text
                self._write(CLEAR_LINE + self._bar)

    def _short_prefix(self, record: logging.LogRecord) -> str:
        prefix = self.formatter.prefix(record, clock="%H:%M:%S")
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return prefix if is_plain else COLOURS.get(record.levelname, DIM) + prefix + PLAIN

    def _is_alone(self) -> bool:
        package = logging.getLogger(PACKAGE)
        handlers = package.handlers + (logging.root.handlers if package.propagate else [])
        return all(each is self or isinstance(each, logging.NullHandler) for each in handlers)

    def _write(self, text: str) -> None:
        stream = self.stream or sys.stderr
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed log is no reason to stop serving
            stream.write(text)
            stream.flush()


_handler = _Handler()


def _configure(level: str, log_format: str, rank: int) -> None:
    """Touches the package's logger alone, and not a level that the user has given it."""
    _handler.formatter = Formatter("launcher", rank, as_json=log_format == "json")
    package = logging.getLogger(PACKAGE)
    if _handler not in logging.root.handlers:
        package.addHandler(_handler)
    if package.level in (logging.NOTSET, _handler.package_level):
        package.setLevel(level.upper())
        _handler.package_level = package.level


def log_as_command(level: str, log_format: str, rank: int) -> None:
    """The process is ours, so everything in it is logged. With JSON, so is whatever it prints on standard error."""
    own_root_logger(_handler, level)
    _configure(level, log_format, rank)
    if log_format != "json" or sys.stderr is None:
        return
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    _handler.stream = stream = os.fdopen(os.dup(2), "w")
    ours, theirs = os.pipe()
    os.dup2(theirs, 2)
    os.close(theirs)
    thread = relay(ours, "launcher", rank, os.getpid())

    @atexit.register
    def restore() -> None:
        sys.stderr.flush()
        os.dup2(stream.fileno(), 2)
        thread.join(1)


class Console:
    """What one engine's launcher says. `rank` is its node's, or its process's under torchrun."""

    def __init__(self, options: Options, rank: int = 0) -> None:
        _configure(options.log_level, options.log_format, rank)
        self._rank = rank
        self._level = logging.getLevelNamesMapping()[options.log_level.upper()]  # another engine's may be lower
        self._start = time.perf_counter()
        self._quarters: dict[str, int] = {}  # by phase: how many have been logged
        self._drawn: str | None = None  # the phase that has the bar

    def info(self, text: str) -> None:
        self._log(logging.INFO, text)

    def warn(self, text: str) -> None:
        self._log(logging.WARNING, text)

    def layout(self, settings: Settings, weight_bytes: int) -> None:
        layout = settings.layout
        workers = "1 worker" if settings.workers == 1 else f"{settings.workers} workers"
        size = f"{weight_bytes / 1e9:,.1f} GB" if weight_bytes >= 1e9 else f"{weight_bytes / 1e6:.1f} MB"
        self.info(f"{settings.model}, {settings.dtype} on {settings.device}")
        self.info(f"tp {layout.tp} x dp {layout.dp}, ep {layout.ep}: {workers}")
        self.info(f"weights: {size} on rank 0")

    def phase(self, phase: Phase, rank: int) -> None:
        """Rank 0 stands for all workers, except at debug level."""
        name = f"  {phase.name:<22}"
        if phase.done == 1:
            if rank == 0 and phase.name == self._drawn:
                self.clear_bar()
            self._log(logging.INFO if rank == 0 else logging.DEBUG, f"{name}{phase.seconds:6.1f} s", worker=rank)
        elif rank > 0 or not self._shows(logging.INFO):
            return
        elif _handler.draws:
            self._drawn = phase.name
            _handler.show_bar(f"{name}[{'#' * int(phase.done * BAR):<{BAR}}] {phase.done:.0%}")
        elif int(phase.done * 4) > self._quarters.get(phase.name, 0) and time.perf_counter() - self._start > 10:
            self._quarters[phase.name] = int(phase.done * 4)
            self._log(logging.INFO, f"{name}{phase.done:6.0%}", worker=rank)

    def ready(self, settings: Settings, ready: Ready, endpoint: str) -> None:
        self.info(f"KV cache: {ready.kv_tokens:,} tokens a replica")
        if states := ready.states:
            self.info(
                f"per-request state: {states.rows:,} rows and {states.snapshots:,} snapshots of "
                f"{states.slot_bytes / 2**20:,.1f} MiB, {states.bytes / 2**30:,.1f} GiB on each rank"
            )
            if states.rows < settings.max_running:
                self.info(
                    f"--max-running is cut from {settings.max_running:,} to those rows; --kv-tokens moves the split"
                )
        self.info(f"context: {ready.max_model_len:,} tokens")
        if ready.max_model_len < settings.max_model_len:
            self.info(f"the context is cut from {settings.max_model_len:,} tokens to what the cache holds")
        self.info(f"ready at {endpoint} after {time.perf_counter() - self._start:.1f} s")

    def clear_bar(self) -> None:
        if self._drawn:
            self._drawn = None
            _handler.show_bar("")

    def _shows(self, level: int) -> bool:
        return level >= self._level and logger.isEnabledFor(level)

    def _log(self, level: int, text: str, worker: int | None = None) -> None:
        if self._shows(level):
            source = {"role": "launcher", "rank": self._rank} if worker is None else {"role": "worker", "rank": worker}
            logger.log(level, text, extra=source)
