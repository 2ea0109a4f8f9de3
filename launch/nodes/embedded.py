"""An engine inside a torchrun job: each of the job's processes is one of its workers."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.async_client import Messages, Prompt
from latentserve.client import Client
from latentserve.errors import RequestError
from latentserve.launch.console import Console
from latentserve.launch.options import Options
from latentserve.models.loading.checkpoint import NamedTensors
from latentserve.params import SamplingParams
from latentserve.protocol import ExpertLoad, Output, Stats

from .calls import Calls
from .launchers import Launcher, launcher_at
from .place import place_in_job
from .thread import HANDED


def _close(launcher: Launcher, reason: str, parts: list[Calls | Client], owner: int) -> None:
    if os.getpid() == owner:  # not in a fork, such as a data loader
        launcher.stop(reason)
        for part in parts:
            part.close()


class TorchrunEngine:
    """What `Engine.from_torchrun` returns. Every rank makes every call with the same arguments, and gets the result.

    When a call returns, the engine has launched all its collectives, so the job's own cannot cross them.
    """

    def __init__(self, model: str, options: Options, group: dist.ProcessGroup | None) -> None:
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        place = place_in_job(options, group, chosen or None)
        self.rank, self.world_size = place.index, place.count
        if options.share_gpu:  # NCCL takes ranks with different host ids for different machines
            os.environ.setdefault("NCCL_HOSTID", f"pid{os.getpid()}")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        self._launcher = launcher_at(place, Console(options, self.rank), embedded=True)
        parts: list[Calls | Client] = []
        self._close = weakref.finalize(self, _close, self._launcher, f"{place} closed the engine", parts, os.getpid())
        threads = torch.get_num_threads()
        try:
            self.endpoint = self._launcher.start(model, options) or None  # this and the next: on rank 0
            self.http_url = self._launcher.http_url
            self._calls = Calls(self._launcher, place, options)
            parts.append(self._calls)
            if self.rank == 0:
                self._client = Client(self._launcher.settings.owner_address)
                parts.append(self._client)
        except BaseException:
            self._close()
            raise
        finally:
            torch.set_num_threads(threads)  # the worker's choice would also hold for the caller's new threads

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, *, timeout: float | None = None) -> Output:
        return self._generate("generate", Output, {"prompt": prompt, "params": params}, timeout=timeout)

    def chat(self, messages: Messages, params: SamplingParams | None = None, *, timeout: float | None = None) -> Output:
        return self._generate("chat", Output, {"messages": messages, "params": params}, timeout=timeout)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool = False,
        timeout: float | None = None,
    ) -> list[Output]:
        if isinstance(prompts, Iterable) and not isinstance(prompts, str):
            prompts = list(prompts)
        arguments = {"prompts": prompts, "params": params}
        return self._generate("generate_batch", list[Output], arguments, progress=progress, timeout=timeout)

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        *,
        partial: bool = False,
        timeout: float | None = None,
    ) -> None:
        """From a folder, or from whole tensors by their checkpoint names: each rank copies its slices of its own."""
        if isinstance(weights, str | os.PathLike):
            return self._ask("update_weights", None, timeout, folder=os.fspath(weights), partial=partial)
        tensors, thread = NamedTensors(dict(weights)), self._launcher.thread
        assert thread
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # they may come from any of the caller's streams
        with self._calls.lock:
            thread.handed = tensors
            try:
                self._calls.make(
                    "update_weights",
                    {"weights": sorted(tensors.headers.items())},
                    lambda: self._client.update_weights(HANDED, partial=True, timeout=timeout),
                    None,
                )
            finally:
                thread.handed = None

    def stats(self, *, timeout: float | None = None) -> Stats:
        return self._ask("stats", Stats, timeout)

    def flush_cache(self, *, timeout: float | None = None) -> None:
        self._ask("flush_cache", None, timeout)

    def pause(self, *, timeout: float | None = None) -> None:
        self._ask("pause", None, timeout)

    def resume(self, *, timeout: float | None = None) -> None:
        self._ask("resume", None, timeout)

    def sleep(self, *, timeout: float | None = None) -> None:
        self._ask("sleep", None, timeout)

    def wake(self, *, timeout: float | None = None) -> None:
        self._ask("wake", None, timeout)

    def expert_load(self, *, timeout: float | None = None) -> ExpertLoad:
        return self._ask("expert_load", ExpertLoad, timeout)

    def rebalance_experts(self, *, timeout: float | None = None) -> int:
        return self._ask("rebalance_experts", int, timeout)

    def start_profile(self, folder: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        self._ask("start_profile", None, timeout, folder=os.fspath(folder))

    def stop_profile(self, *, timeout: float | None = None) -> list[str]:
        return self._ask("stop_profile", list[str], timeout)

    def abort(self) -> None:
        """From another thread. Rank 0's ends the running call, and all ranks get the same partial outputs."""
        if self.rank == 0:
            self._client.abort()

    def close(self) -> None:
        """On any rank, it ends the engine for all."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, result: Any, timeout: float | None, **arguments: Any) -> Any:
        def work() -> Any:
            return getattr(self._client, method)(**arguments, timeout=timeout)

        return self._calls.make(method, arguments, work, result)

    def _generate(self, method: str, result: Any, arguments: dict[str, Any], **own: Any) -> Any:
        def work() -> Any:
            stats = self._client.stats()
            if stats.asleep or stats.paused:  # the call that would end the wait could never be made
                state, cure = ("asleep", "wake") if stats.asleep else ("paused", "resume")
                raise RequestError(f"engine: it is {state}; call {cure} first")
            try:
                return getattr(self._client, method)(**arguments, **own)
            finally:
                self._client.expert_load()  # needs no admin rights, and its answer follows the steps still in flight

        return self._calls.make(method, arguments, work, result)
