"""Tries each new grammar in a process of its own.

llguidance cannot be interrupted, and a long chain of references overflows its stack, which ends the process.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 3
STACK_BYTES = 1 << 20  # less than any thread has that will use the grammar
MEMORY_BYTES = 4 << 30


def complaint(matcher: LLMatcher) -> str:
    reason = matcher.get_error().partition("<non-verbose/>")[0].strip()
    return "no text can satisfy it" if reason == "NoExtensionBias" else reason[:500]


class Trial:
    """For one thread. The process starts at the first use, and ends with this one."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def objection(self, definition: str) -> str | None:
        """Why this must not be compiled here. Any error counts, since the trial may have stopped short of worse."""
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(definition) + b"\n")
            process.stdin.flush()
        if line := process.stdout.readline():
            return msgspec.json.decode(line, type=str | None)
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            return f"takes more than {CPU_SECONDS} s to compile"
        return "is too deeply nested or too large to compile"


def _try_each_line() -> None:
    vocabulary = LLTokenizer("byte")
    limits = LLParserLimits(verbose_errors=False)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        matcher = LLMatcher(vocabulary, msgspec.json.decode(line), log_level=0, limits=limits)
        matcher.compute_bitmask()
        print(json.dumps(complaint(matcher) if matcher.is_error() else None), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_try_each_line).start()
