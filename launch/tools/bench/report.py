"""A benchmark's figures: printed as they come, and kept in a JSON file."""

import json
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import Any

from latentserve.errors import EngineError


def checked_rows(names: list[str], known: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise EngineError(f"--rows: there is no {unknown[0]}; the rows are {', '.join(known)}")
    return names


class Report:
    """The file has `facts`, each row's median under "results" and all its values under "runs"."""

    def __init__(self, path: str | None, **facts: Any) -> None:
        self._path = Path(path) if path else None
        if self._path and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise EngineError(f"--json: {path} is not a file in an existing folder")
        self._content: dict[str, Any] = facts | {"results": {}, "runs": {}}

    def record(self, name: str, values: list[float], summary: str) -> None:
        value = statistics.median(values)
        self._content["results"][name] = value
        self._content["runs"][name] = values
        digits = 0 if value >= 1000 or isinstance(value, int) else 2 if value >= 1 else 3
        print(f"{name:<22}{value:>12,.{digits}f}  {summary}", flush=True)
        self._save()

    def skip(self, name: str, reason: str) -> None:
        self._content.setdefault("skipped", {})[name] = reason
        print(f"{name:<22}{'-':>12}  skipped: {reason}", flush=True)
        self._save()

    def note(self, text: str, **facts: Any) -> None:
        """Print `text`. The file gets `facts` with the next row, or at once if it has rows already."""
        self._content |= facts
        print(text, flush=True)
        if self._content["results"]:  # an engine that fails to start leaves an earlier file alone
            self._save()

    def _save(self) -> None:
        try:
            if self._path:
                self._path.write_text(json.dumps(self._content, indent=2) + "\n")
        except OSError as error:
            raise EngineError(f"--json: cannot write {self._path}: {error.strerror}") from None
