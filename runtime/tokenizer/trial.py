"""Tries each new grammar in a process of its own.

llguidance cannot be interrupted, and a long chain of references overflows its stack, which ends the process.
"""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import warnings

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .heap import growth, heap_mark

STACK_BYTES = 1 << 20  # less than any thread has that will use the grammar
MEMORY_BYTES = 128 << 20  # for one grammar, which the tokenizer would then hold and cache
TOO_DEEP = "is too deeply nested or too large to compile"
# An object takes four items of a row for each optional property. The defaults end at 500 of them, in mid-answer.
JSON_ROW_ITEMS = 50_000
JSON_STEP_ITEMS = 500_000


def new_matcher(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    if "%json" in definition:
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=JSON_ROW_ITEMS, step_max_items=JSON_STEP_ITEMS)
    return LLMatcher(vocabulary, definition, log_level=0, limits=limits)


def complaint(matcher: LLMatcher) -> str:
    """Without the lines of the grammar that llguidance quotes, which the user may never have seen."""
    lines = matcher.get_error().partition("<non-verbose/>")[0].strip().splitlines()
    reason = " ".join(line.strip() for line in lines if not re.match(r"\s*\d* \| |\s*\^+$", line))
    reason = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", reason)
    return "no text can satisfy it" if reason == "NoExtensionBias" else reason[:500]


class CompileTrial:
    """For one thread. Its process ends with this one, and forks for each grammar, so that a failure costs no start."""

    def __init__(self, cpu_seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(cpu_seconds)]
        self._process: subprocess.Popen[bytes] | None = None

    def verdict(self, definition: str) -> int | str:
        """Its bytes once compiled, or why it must not be compiled here. Any error counts, since the trial may have
        stopped short of worse.

        Raises `TimeoutError` if the CPU time was not enough to tell.
        """
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(definition) + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            process.communicate()
            raise RuntimeError("the process that tries grammars has ended")
        signal_number, verdict = msgspec.json.decode(line, type=tuple[int, int | str])
        if signal_number == signal.SIGPROF:
            raise TimeoutError
        return TOO_DEEP if signal_number else verdict


def _try_in_child(vocabulary: LLTokenizer, definition: str, cpu_seconds: float) -> tuple[int, int | str]:
    """The signal that ended the child, or 0, and its verdict."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with contextlib.suppress(ValueError):  # it is lower already
                resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_BYTES,) * 2)
            os.close(2)  # its last words are no news for the log
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            before = heap_mark()
            matcher = new_matcher(vocabulary, definition)
            matcher.compute_bitmask()
            verdict = (complaint(matcher) or TOO_DEEP) if matcher.is_error() else growth(before, heap_mark())
            os.write(writing, msgspec.json.encode(verdict))
            os._exit(0)
        finally:
            os.abort()
    os.close(writing)
    with open(reading, "rb") as pipe:
        written = pipe.read()
    signal_number = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return signal_number, "" if signal_number else msgspec.json.decode(written)


def _try_each_line(cpu_seconds: float) -> None:
    vocabulary = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        print(json.dumps(_try_in_child(vocabulary, msgspec.json.decode(line), cpu_seconds)), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", DeprecationWarning)  # of fork beside a thread; the main one only waits
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_try_each_line, args=[float(sys.argv[1])]).start()
