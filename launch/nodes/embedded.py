"""An engine inside a torchrun job: each of the job's processes is one of its workers."""

import contextlib
import inspect
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist

from latentserve._blocking import BlockingMethods
from latentserve.async_client import AsyncClient
from latentserve.client import Client
from latentserve.errors import EngineError, RequestError
from latentserve.launch.options import Options
from latentserve.launch.trainer_tensors import BUCKET_BYTES, Tensors, in_buckets, whole_tensors
from latentserve.launch.weight_sender import announcements
from latentserve.models.loading.checkpoint import NamedTensors
from latentserve.protocol import Admin, BeginUpdate, EndUpdate, SendWeights

from .calls import Calls
from .launchers import Launcher, launcher_for
from .member import member_of_job
from .thread import HANDED

GENERATING = {"generate", "chat", "generate_batch"}  # the methods that run steps
RANK_0_ARGUMENTS = {"timeout", "progress"}  # other ranks' values do not count, and may differ


def _close(launcher: Launcher, reason: str, parts: list[Calls | Client], owner: int) -> None:
    if os.getpid() == owner:  # not in a fork, such as a data loader
        launcher.stop(reason)
        for part in parts:
            part.close()


def _comparable(name: str, value: Any) -> Any:
    """An argument in a form whose digest the ranks can compare."""
    if name == "folder":
        return os.fspath(value)
    if name == "prompts" and isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return value


class TorchrunEngine(BlockingMethods):
    """What `Engine.from_torchrun` returns. Every rank makes every call with the same arguments, and gets the result.

    When a call returns, the engine has launched all its collectives, so the job's own cannot cross them.
    """

    def __init__(self, model: str, options: Options, group: dist.ProcessGroup | None) -> None:
        if options.collectives == "peer":  # torch's symmetric memory knows only the job's own process groups
            raise EngineError("collectives: an engine inside a torchrun job has only NCCL's")
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        member = member_of_job(options, group, chosen or None)
        self.rank = member.index
        self.world_size = member.count
        if options.share_gpu:  # NCCL takes ranks with different host ids for different machines
            os.environ.setdefault("NCCL_HOSTID", f"pid{os.getpid()}")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        self._launcher = launcher_for(member, options, embedded=True)
        parts: list[Calls | Client] = []
        self._close = weakref.finalize(self, _close, self._launcher, f"{member} closed the engine", parts, os.getpid())
        threads = torch.get_num_threads()
        try:
            self.endpoint = self._launcher.start(model) or None  # this and the next: on rank 0
            self.http_url = self._launcher.http_url
            self._calls = Calls(self._launcher, member, options)
            parts.append(self._calls)
            if self.rank == 0:
                self._client = Client(self._launcher.settings.owner_address)
                parts.append(self._client)
        except BaseException:
            self._close()
            raise
        finally:
            torch.set_num_threads(threads)  # the worker's choice would also hold for the caller's new threads

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Tensors,
        *,
        partial: bool = False,
        version: str | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """From a folder, or from tensors by their names: each rank copies its slices of its own.

        DTensors are gathered a bucket at a time. A call with tensors may always be partial.
        """
        if isinstance(weights, str | os.PathLike):
            return self._run("update_weights", weights, partial=partial, version=version, timeout=timeout)
        tensors = dict(weights)
        thread = self._launcher.thread
        assert thread

        def command(action: Admin, **shared: Any) -> None:
            self._calls.make("update_weights", shared, lambda: self._client._run("_command", action, timeout), None)

        with self._calls.lock:
            try:
                announced, problem = announcements(tensors), None
            except RequestError as error:  # perhaps on this rank alone
                announced, problem = [], error
            listed = [spec for action in announced for spec in action.tensors]
            listed.sort(key=lambda spec: spec.name)
            self._calls.make("update_weights", {"weights": str(problem or "") or listed}, lambda: None, None)
            if problem:
                raise problem
            command(BeginUpdate(0, None if version is None else str(version), partial=True), version=version)
            try:
                for action in announced:
                    command(action)
                # The ranks may hold them in different orders.
                for bucket in in_buckets(whole_tensors(sorted(tensors.items())), BUCKET_BYTES):
                    if torch.cuda.is_initialized():
                        torch.cuda.synchronize()  # they may come from any of the caller's streams
                    thread.handed = NamedTensors(bucket)
                    command(SendWeights(0, folder=HANDED))
                    thread.handed = None
                    bucket.clear()
                command(EndUpdate(0))
            except (RequestError, TimeoutError) as error:  # all ranks get these alike
                command(EndUpdate(0, failure=str(error)))
                raise
            finally:
                thread.handed = None

    def abort(self, request_id: str | None = None) -> None:
        """From another thread. Rank 0's ends the running call, and all ranks get the same partial outputs."""
        if self.rank == 0:
            self._client.abort(request_id)

    def close(self) -> None:
        """On any rank, it ends the engine for all."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(getattr(AsyncClient, method))
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update(bound.arguments.pop("body", {}))  # `chat` takes its fields as keywords
        arguments = {name: _comparable(name, value) for name, value in bound.arguments.items() if name != "self"}
        arguments |= arguments.pop("body", {})

        def work() -> Any:
            with self._generating() if method in GENERATING else contextlib.nullcontext():
                return getattr(self._client, method)(**arguments)

        shared = {name: value for name, value in arguments.items() if name not in RANK_0_ARGUMENTS}
        return self._calls.make(method, shared, work, signature.return_annotation)

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        stats = self._client.stats()
        if stats.asleep or stats.paused:  # the call that would end the wait could never be made
            state, cure = ("asleep", "wake") if stats.asleep else ("paused", "resume")
            raise RequestError(f"it is {state}; call {cure} first", field="engine")
        try:
            yield
        finally:
            self._client.expert_load()  # needs no admin rights, and its answer follows the steps still in flight
