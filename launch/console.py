"""What the launcher prints while an engine starts and recovers, on standard error."""

import contextlib
import sys
import time

from latentserve.runtime.lifeline import Phase, Ready
from latentserve.runtime.settings import Settings

BAR = 20


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._start = quiet, time.perf_counter()
        self._redraws = sys.stderr.isatty()
        self._quarters: dict[str, int] = {}
        self._indent = ""  # notices come under the heading, once there is one

    def layout(self, settings: Settings, weight_bytes: int) -> None:
        layout = settings.layout
        workers = f"{settings.workers} worker{'s' * (settings.workers > 1)}"
        size = f"{weight_bytes / 1e9:,.1f} GB" if weight_bytes >= 1e9 else f"{weight_bytes / 1e6:.1f} MB"
        self._line(f"latentserve: {settings.model}, {settings.dtype} on {settings.device}")
        self._line(f"  tp {layout.tp} x dp {layout.dp}, ep {layout.ep}: {workers}, {size} of weights on rank 0")
        self._indent = "  "

    def notice(self, text: str) -> None:
        self._line(f"{self._indent}note: {text}")

    def warn(self, text: str) -> None:
        """Printed even when quiet."""
        self._print(f"latentserve: {text}", "\n")

    def phase(self, phase: Phase) -> None:
        if phase.done == 1:
            self._line(f"  {phase.name:<22}{phase.seconds:6.1f} s")
        elif self._redraws:
            self._line(f"  {phase.name:<22}[{'#' * int(phase.done * BAR):<{BAR}}] {phase.done:.0%}", end="")
        elif int(phase.done * 4) > self._quarters.get(phase.name, 0) and time.perf_counter() - self._start > 10:
            self._quarters[phase.name] = int(phase.done * 4)
            self._line(f"  {phase.name:<22}{phase.done:6.0%}")

    def ready(self, settings: Settings, ready: Ready, endpoint: str) -> None:
        self._line(f"  KV cache: {ready.kv_tokens:,} tokens a replica; context: {ready.max_model_len:,} tokens")
        if ready.max_model_len < settings.max_model_len:
            self.notice(f"the context is cut from {settings.max_model_len:,} tokens to what the cache holds")
        self._line(f"ready at {endpoint} after {time.perf_counter() - self._start:.1f} s")

    def _line(self, text: str, end: str = "\n") -> None:
        if not self._quiet:
            self._print(text, end)

    def _print(self, text: str, end: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed log is no reason to stop serving
            print("\r\033[K" * self._redraws + text, end=end, file=sys.stderr, flush=True)
