"""A torch profiler trace of one worker, between two commands of a client."""

import time
from pathlib import Path

import torch

from latentserve.errors import RequestError


class Profiler:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._running: tuple[torch.profiler.profile, Path] | None = None

    def start(self, folder: str) -> None:
        if self._running:
            raise RequestError("profile: one is running already")
        path = Path(folder).absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-rank{self._rank}.json.gz"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            taken = len(list(path.parent.glob(f"*{path.name}")))
            path = path.with_name(f"{taken}-{path.name}") if taken else path
            path.touch(exist_ok=False)  # better to fail now than after the work was recorded
        except (OSError, ValueError) as error:
            raise RequestError(f"folder: {error}") from None
        self._running = torch.profiler.profile(), path
        self._running[0].start()

    def stop(self) -> str:
        """Write the trace, and return its path."""
        if not self._running:
            raise RequestError("profile: none is running")
        profile, path = self._running
        self._running = None
        profile.stop()
        try:
            profile.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            raise RequestError(f"profile: cannot write {path}: {error}") from None
        return str(path)
