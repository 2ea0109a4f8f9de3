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

from .jobs import Job

OPENING = b'{"line":'  # of every result


class _Mark(msgspec.Struct):
    line: int
    model: str
    request: str


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:16]


def _digest(job: Job) -> str:
    if job.request:
        return _hashed(job.request, job.extra)
    # msgspec omits a float only if it is the default's own object. Digests have always held these two.
    floats = {name: float(repr(getattr(job.params, name))) for name in ("temperature", "top_p")}
    biases = msgspec.to_builtins(job.params.logit_bias, str_keys=True)
    params = msgspec.structs.replace(job.params, **floats, logit_bias=biases)
    return _hashed(job.prompt, job.messages, params, job.extra, *([job.body] if job.body else []))


def _bodiless_digest(job: Job) -> str | None:
    """That of a result from version 0.1.0, to which the fields of `body` meant nothing."""
    return _digest(job._replace(extra=job.extra | job.body, body=None)) if job.body and not job.request else None


def result_line(job: Job, fields: dict[str, Any], model: str) -> bytes:
    extra = dict(job.extra)
    own_id = {"id": extra.pop("id")} if "id" in extra and "id" not in fields else {}
    result = {"line": job.line} | own_id | fields | ({"extra": extra} if extra else {})
    return msgspec.json.encode(result | {"model": model, "request": _digest(job)}) + b"\n"


class ResultFile:
    """Opening it finds the jobs that are `left`. It changes nothing in a file that is not these jobs' results."""

    def __init__(self, path: Path, jobs: list[Job], model: str) -> None:
        self.path = path
        self._jobs = jobs
        self._model = model
        self.bodiless: list[int] = []  # the lines whose results took no notice of their `body`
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
        digest_of = {}
        for job in self._jobs:
            lines_of[digest := _digest(job)].append(job.line)
            digest_of[_bodiless_digest(job) or digest] = digest
        self.bodiless = []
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
            if not (waiting := lines_of[digest_of.get(mark.request, mark.request)]):
                raise self._foreign(number, "is for a prompt or for sampling flags that this run does not have")
            if digest_of.get(mark.request, mark.request) != mark.request:
                self.bodiless.append(waiting[0])
            done[waiting.popleft()] = text
        if lines[-1]:
            self.write(b"\n")
        return done

    def _foreign(self, number: int, what: str) -> EngineError:
        return EngineError(f"--output: line {number} of {self.path} {what}; name another file, or delete this one")
