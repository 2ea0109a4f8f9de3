"""Log lines, and their way from a child process to its launcher.

A child's standard error is a pipe. It logs JSON lines there, and the launcher hands each to its own `logging`. So
one process writes for a node, in one format, and what native code prints in a child becomes a record too.
"""

import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime

PACKAGE = "latentserve"
STDERR = f"{PACKAGE}.stderr"  # the logger of lines that were printed, not logged


class Formatter(logging.Formatter):
    """`role` and `rank` are this process's. A record with attributes of those names keeps its own."""

    def __init__(self, role: str, rank: int, *, as_json: bool) -> None:
        super().__init__()
        self.role = role
        self.rank = rank
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record).rstrip()  # with any traceback
        if not self.as_json:
            return f"{self.prefix(record)}{message}"
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "role": getattr(record, "role", self.role),
            "rank": getattr(record, "rank", self.rank),
            "pid": record.process,
            "logger": record.name,
            "message": message,
        }
        if figures := getattr(record, "figures", None):
            entry["figures"] = figures
        return json.dumps(entry)

    def prefix(self, record: logging.LogRecord, clock: str = "%Y-%m-%d %H:%M:%S") -> str:
        source = f"{getattr(record, 'role', self.role)} {getattr(record, 'rank', self.rank)}"
        return f"{self.formatTime(record, clock)} {record.levelname} {source:<11} "


def own_root_logger(handler: logging.Handler, level: str) -> None:
    """For our own processes. Other libraries' records, warnings and uncaught errors go to `handler` too."""
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    logging.captureWarnings(True)
    logger = logging.getLogger(PACKAGE)

    def log_uncaught(error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            logger.error("uncaught error", exc_info=error)

    sys.excepthook = lambda _kind, error, _traceback: log_uncaught(error)
    threading.excepthook = lambda hook: log_uncaught(hook.exc_value)


def log_to_launcher(role: str, rank: int, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(role, rank, as_json=True))
    own_root_logger(handler, level)
    for name in (PACKAGE, "__main__"):
        logging.getLogger(name).setLevel(level.upper())


def relay(pipe: int, role: str, rank: int, pid: int) -> threading.Thread:
    """Log each line from `pipe`, the standard error of that process, on a thread that ends with the pipe."""

    def log(line: bytes) -> None:
        if line.strip():
            record = _record(line.decode(errors="replace"))
            vars(record).update(role=role, rank=rank, process=pid)
            logger = logging.getLogger(record.name if record.name.startswith(f"{PACKAGE}.") else PACKAGE)
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)

    def read() -> None:
        unread = b""
        while data := os.read(pipe, 1 << 16):  # a file object's lock would be held in a fork of this process
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                log(line)
        log(unread)
        os.close(pipe)

    thread = threading.Thread(target=read, name=f"latentserve-log-{role}-{rank}", daemon=True)
    thread.start()
    return thread


def _record(line: str) -> logging.LogRecord:
    try:
        entry = json.loads(line)
        created = datetime.fromisoformat(entry["time"]).timestamp()
        fields = {
            "name": str(entry["logger"]),
            "levelno": logging.getLevelNamesMapping()[entry["level"]],
            "msg": entry["message"],
            "created": created,
            "msecs": created % 1 * 1000,
            "figures": entry.get("figures"),
        }
    except (ValueError, TypeError, KeyError):
        fields = {"name": STDERR, "levelno": logging.WARNING, "msg": line}
    return logging.makeLogRecord(fields | {"levelname": logging.getLevelName(fields["levelno"])})
