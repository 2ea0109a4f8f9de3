"""The embedded engine: a client that brings its own server."""

import os
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from latentserve.client import Client
from latentserve.errors import EngineError

from .nodes.embedded import TorchrunEngine
from .options import Options, checked_options
from .supervisor import Supervisor
from .trainer_tensors import Tensors
from .weight_sender import WeightSender

T = TypeVar("T")


def _checked(options: dict[str, Any], quiet: bool, kind: type[Options] = Options) -> Options:
    return checked_options({"log_level": "warning"} | options if quiet else options, kind)


class Engine(Client):
    """Starts the same processes as `latentserve serve`, and returns once they are warm.

    The keyword arguments are that command's flags: `Engine("demo", tp=2, no_prefix_cache=True)`.
    Other clients can connect to `endpoint`. `close` ends the processes, and so does this process's end.
    """

    _options_type = Options

    def __init__(self, model: str | os.PathLike[str], *, quiet: bool = False, **options: Any) -> None:
        self._supervisor = Supervisor(_checked(options, quiet, self._options_type))
        endpoint = self._supervisor.start(os.fspath(model))
        self.http_url = self._supervisor.http_url  # with `http_port`
        self._stop_engine = weakref.finalize(self, self._supervisor.stop)
        super().__init__(self._supervisor.settings.owner_address)
        self.endpoint = endpoint
        self.wait_ready(timeout=60)

    @staticmethod
    def from_torchrun(
        model: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None, quiet: bool = False, **options: Any
    ) -> TorchrunEngine:
        """Call it on every rank of a torchrun job, or of `group`. These tp x dp processes are the workers."""
        return TorchrunEngine(os.fspath(model), _checked(options, quiet), group)

    def update_weights(
        self,
        folder: str | os.PathLike[str] | Tensors,
        *,
        partial: bool = False,
        version: str | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Also from tensors by their names, in any order. Such a call may always be partial."""
        if isinstance(folder, str | os.PathLike):
            return super().update_weights(folder, partial=partial, version=version, timeout=timeout)
        sender = WeightSender(self, "files", folder=self._supervisor.settings.private_dir, timeout=timeout)
        sender.send(dict(folder), version=version, partial=True)

    def close(self) -> None:
        super().close()
        self._stop_engine()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._supervisor.stop_reason:  # better than the lost connection that an idle client sees
            work.close()
            raise EngineError(self._supervisor.stop_reason)
        return super()._submit(work)
