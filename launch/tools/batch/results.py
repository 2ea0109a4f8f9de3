"""The results of a batch, as JSON Lines. The file is its own record of what is done.

A result names its request by a digest, not by its line, so that lines can be mended, added and moved between runs.
"""

import codecs
import fcntl
import hashlib
import os
import shutil
from collections import defaultdict, deque
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from latentserve.errors import EngineError
from latentserve.protocol import Output

from .prompts import Job

OPENING = b'{"line":'  # of every result


class _Mark(msgspec.Struct):
    line: int
    model: str
    request: str


def _digest(job: Job) -> str:
    request = msgspec.json.encode([job.prompt, job.messages, job.params, job.extra], order="deterministic")
    return hashlib.sha256(request).hexdigest()[:16]


def _fields(output: Output) -> dict[str, Any]:
    return {
        name: value for name, value in msgspec.structs.asdict(output).items() if value is not None and name != "samples"
    }


def result_line(job: Job, output: Output, model: str) -> bytes:
    extra = dict(job.extra)
    result: dict[str, Any] = {"line": job.line} | ({"id": extra.pop("id")} if "id" in extra else {}) | _fields(output)
    if len(output.samples) > 1:
        result["samples"] = [_fields(sample) for sample in output.samples]
    result |= ({"extra": extra} if extra else {}) | {"model": model, "request": _digest(job)}
    return msgspec.json.encode(result) + b"\n"


class ResultFile:
    """Opening it finds the jobs that are `left`. It changes nothing in a file that is not these jobs' results."""

    def __init__(self, path: Path, jobs: list[Job], model: str) -> None:
        self.path = path
        self._jobs = jobs
        self._model = model
        self._file: BinaryIO = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise EngineError(f"--output: another run is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            done = self._read()
        except BaseException:
            self.close()
            raise
        self.left = [job for job in jobs if job.line not in done]

    def write(self, line: bytes) -> None:
        while line:
            line = line[self._file.write(line) :]

    def put_in_order(self) -> None:
        """That of the input, with its present line numbers. The old file stands until the new one is whole."""
        target = self.path.resolve()
        ordered = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with ordered.open("wb") as file:
                for line, result in sorted(self._read().items()):
                    fields = msgspec.json.decode(result, type=dict[str, msgspec.Raw])
                    file.write(msgspec.json.encode({**fields, "line": line}) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(target, ordered)
            ordered.replace(target)
        finally:
            ordered.unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    def _read(self) -> dict[int, bytes]:
        """The results by the line of their job. The end of the file is made ready for the next one."""
        self._file.seek(0)
        content = self._file.read()
        lines_of = defaultdict[str, deque[int]](deque)
        done: dict[int, bytes] = {}
        for job in self._jobs:
            lines_of[_digest(job)].append(job.line)
        lines = content.removeprefix(codecs.BOM_UTF8).split(b"\n")
        for number, text in enumerate(lines, 1):
            if not text.strip():
                continue
            try:
                mark = msgspec.json.decode(text, type=_Mark)
            except (msgspec.DecodeError, UnicodeError) as error:
                cut_short = not isinstance(error, msgspec.ValidationError) and text.startswith(OPENING[: len(text)])
                if number < len(lines) or not cut_short:
                    raise self._foreign(number, "is not a result") from None
                self._file.truncate(len(content) - len(text))
                return done
            if mark.model != self._model:
                raise self._foreign(number, f"is from {mark.model}, not {self._model}")
            if not lines_of[mark.request]:
                raise self._foreign(number, "is for a prompt or for sampling flags that this run does not have")
            done[lines_of[mark.request].popleft()] = text
        if lines[-1]:
            self.write(b"\n")
        return done

    def _foreign(self, number: int, what: str) -> EngineError:
        return EngineError(f"--output: line {number} of {self.path} {what}; name another file, or delete this one")
