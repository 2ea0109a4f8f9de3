"""Runs the jobs that have no result yet, and writes each result as it comes."""

import asyncio
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from latentserve.async_client import AsyncClient
from latentserve.client import Client
from latentserve.errors import EngineError, RequestError
from latentserve.launch.tools.interruptible import run_interruptibly
from latentserve.params import SamplingParams

from .jobs import Job
from .prompts import read_jobs
from .results import ResultFile, result_line

if TYPE_CHECKING:
    from .answering import Answerer

OPEN_PER_REPLICA = 1024  # twice the rows of a replica with the default limits
BUSY_SECONDS = 0.2


class _Batch:
    def __init__(self, source: str, lines: int, model: str, write: Callable[[bytes], object]) -> None:
        self._source = source
        self._model = model
        self._write = write
        self.failed = self.answered = self.tokens = 0
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        rate = TextColumn("{task.fields[rate]:,.0f} tokens/s")
        columns = BarColumn(), MofNCompleteColumn(), rate, TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=lines, rate=0, start=False)

    def fail(self, line: int, reason: str) -> None:
        self.failed += 1
        self._bar.console.print(f"{self._source}, line {line}: {reason}")

    def summary(self, path: Path, wanted: int) -> str:
        rest = "; the same command does the rest" if self.answered < wanted else ""
        return f"wrote {self.answered:,} results ({self.tokens:,} tokens) to {path}{rest}"

    async def run(self, endpoint: str, jobs: list[Job], shows_bar: bool) -> None:
        from .answering import Answerer  # it brings the tokenizer's libraries, which other commands do without

        self._bar.start_task(self._task)
        self._bar.update(self._task, completed=(self._bar.tasks[0].total or 0) - len(jobs))
        async with AsyncClient(endpoint) as client:
            concurrency = OPEN_PER_REPLICA * len((await client.stats()).replicas)
            answerer = Answerer(client, self._model)
            pending = deque(jobs)
            lanes: set[asyncio.Task[None]] = set()
            lanes |= {asyncio.create_task(self._lane(answerer, pending, lanes)) for _ in jobs[:concurrency]}
            try:
                with self._bar if shows_bar else ExitStack():
                    await asyncio.gather(*lanes)
            finally:
                for lane in lanes:
                    lane.cancel()

    async def _lane(self, answerer: "Answerer", pending: deque[Job], lanes: set[asyncio.Task[None]]) -> None:
        """One request at a time. Where the server's queue is full, all lanes but the last give way."""
        while pending:
            job = pending.popleft()
            try:
                answer = await answerer.answer(job)
            except RequestError as error:
                if error.code == "unavailable":
                    raise EngineError(str(error)) from None
                if error.code == "busy":
                    pending.appendleft(job)
                    if len(lanes) > 1:
                        break
                    await asyncio.sleep(BUSY_SECONDS)
                    continue
                self.fail(job.line, str(error))
            else:
                self._write(result_line(job, answer.fields, self._model))
                self.answered += 1
                self.tokens += answer.tokens
            self._bar.update(self._task, advance=1, rate=self.tokens / max(self._bar.tasks[0].elapsed or 0, 1e-3))
        lanes.discard(asyncio.current_task())


def run_batch(
    source: str,
    output: str | None,
    params: SamplingParams,
    model: str,
    start: Callable[[], Client],
    typed: dict[str, Any] | None = None,
) -> None:
    """`model` is a name or a server's address. An engine is only started once there is work for it.

    `params` are the sampling flags, and `typed` those of them that the command gives.
    """
    jobs, problems = read_jobs(source, params, typed)
    with ExitStack() as cleanup:
        client = cleanup.enter_context(start()) if "://" in model else None
        name = client.stats().model if client else model
        name = os.path.realpath(name) if os.path.isfile(os.path.join(name, "config.json")) else name
        try:
            results, write = _open_output(output, jobs, name, cleanup)
            left = results.left if results else jobs
            batch = _Batch(source, len(jobs), name, write)
            for line, problem in problems.items():
                batch.fail(line, problem)
            if len(left) < len(jobs):
                print(f"{len(jobs) - len(left):,} of {len(jobs):,} prompts are done already", file=sys.stderr)
            if results and results.bodiless:
                _note_bodiless(results, jobs)
            if left:
                endpoint = (client or cleanup.enter_context(start())).endpoint
                shows_bar = sys.stderr.isatty() and bool(results or not sys.stdout.isatty())
                try:
                    run_interruptibly(batch.run(endpoint, left, shows_bar))
                finally:
                    if results:
                        print(batch.summary(results.path, len(left)), file=sys.stderr)
            if results:
                results.put_in_order()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise EngineError(f"--output: cannot write {output or 'the results'}: {error.strerror}") from None
    if batch.failed:
        raise RequestError(f"{batch.failed:,} of {len(jobs) + len(problems):,} lines have no result")


def _note_bodiless(results: ResultFile, jobs: list[Job]) -> None:
    lines = set(results.bodiless)
    names = ", ".join(sorted({name for job in jobs if job.line in lines for name in job.body or ()}))
    print(
        f"note: {len(lines):,} results in {results.path}, the first for line {min(lines)}, are from a version that "
        f"ignored these fields: {names}. They are kept; delete one to have it done again",
        file=sys.stderr,
    )


def _open_output(
    output: str | None, jobs: list[Job], model: str, cleanup: ExitStack
) -> tuple[ResultFile | None, Callable[[bytes], object]]:
    """Only a regular file can be resumed and put in order. Anything else gets results as they finish."""
    stream = sys.stdout.buffer
    if output not in (None, "-", "/dev/stdout"):
        path = Path(str(output))
        if path.is_file() or not path.exists():
            results = cleanup.enter_context(closing(ResultFile(path, jobs, model)))
            return results, results.write
        stream = cleanup.enter_context(path.open("wb", buffering=0))
    shown = _without_controls if stream.isatty() else bytes
    return None, lambda line: (stream.write(shown(line)), stream.flush())


def _without_controls(line: bytes) -> bytes:
    """The same JSON. It escapes only those below the space, and a terminal obeys these too."""
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", line.decode()).encode()
