"""A client's commands to a warm worker. All ranks get them in the same order, between the same two steps."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from latentserve import protocol
from latentserve.errors import EngineError, RequestError
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.models.loading.same_model import first_difference
from latentserve.protocol import Done, ExpertLoad
from latentserve.runtime.lifeline import Event, WeightsChanged
from latentserve.runtime.messages import Command, Outcome
from latentserve.runtime.settings import Settings

from .memory import GIB
from .profiler import Profiler
from .startup import capture_graphs
from .worker import Worker


class Controls:
    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        rank: int,
        pages: int,
        report: Callable[[Event], None],
        open_weights: Callable[[str], Checkpoint] = lambda folder: Checkpoint(Path(folder)),
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._rank = rank
        self._pages = pages
        self._report = report
        self._open_weights = open_weights
        self._weights = worker.model.weights
        self._device = self._weights.device
        self._profiler = Profiler(rank)
        self._parked: list[tuple[torch.UntypedStorage, Tensor]] = []  # asleep: emptied memory, and what it held
        self._given_back = 0  # bytes

    def handle(self, command: Command) -> Outcome:
        done = Done(command.id)
        refusal = None
        try:
            self._do(command.action, done)
        except RequestError as error:
            refusal = str(error)
        return Outcome(id=command.id, rank=self._rank, refusal=refusal, done=done, asleep=bool(self._parked))

    def _do(self, action: protocol.WorkerCommand, done: Done) -> None:
        if self._parked and isinstance(action, protocol.UpdateWeights | protocol.RebalanceExperts):
            raise RequestError("engine: it is asleep; wake it first")
        match action:
            case protocol.StartProfile():
                self._profiler.start(action.folder)
            case protocol.StopProfile():
                done.files = [self._profiler.stop()]
            case protocol.UpdateWeights():
                self._update_weights(action.folder, action.partial)
            case protocol.Sleep() if not self._parked:
                self._sleep()
            case protocol.Wake() if self._parked:
                self._wake()
            case protocol.GetExpertLoad():
                done.load = ExpertLoad(*(table.tolist() for table in self._worker.eplb.load()))
            case protocol.RebalanceExperts() if self._settings.deterministic:
                raise RequestError("engine: moving experts would change the sums that --deterministic keeps")
            case protocol.RebalanceExperts():
                done.moved = self._worker.eplb.rebalance()

    def _agree(self, refusal: str | None) -> None:
        """Go on only if every rank can."""
        if not self._worker.model.collectives.least(int(refusal is None), self._device):
            raise RequestError(refusal or "")  # the client hears the first reason that is not empty

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _update_weights(self, folder: str, partial: bool) -> None:
        refusal = None
        try:
            checkpoint = self._open_weights(folder)
            checkpoint.check(self._weights, partial=True)
            if not partial:  # transformers neither trains nor saves the MTP layer, and an old one only drafts worse
                optional = self._weights.ignored
                checkpoint.require(
                    name for name in self._weights.shapes if not any(r.fullmatch(name) for r in optional)
                )
            self._check_config(Path(folder))
        except (EngineError, OSError, ValueError) as error:
            refusal = f"weights: {error}"
        self._agree(refusal)
        self._report(WeightsChanged())
        with self._worker.eplb.as_loaded():
            self._synchronize()  # the loader has streams of its own
            checkpoint.load(self._weights, min(8, len(os.sched_getaffinity(0))), lambda _: None)
        self._synchronize()  # an embedded caller may now change its tensors

    def _check_config(self, folder: Path) -> None:
        """Weights that were trained with other settings would run under the old ones, with no error."""
        if not (folder / "config.json").exists():
            return
        _, theirs = read_config(folder, self._settings.hf_overrides)
        if changed := first_difference(self._worker.model.config, theirs):
            raise EngineError(f"{folder / 'config.json'} has another {changed} than the running model")

    def _sleep(self) -> None:
        """Weights go to the host; the KV cache and the graphs are given up."""
        self._synchronize()
        before = torch.cuda.memory_reserved() if self._device.type == "cuda" else 0
        tensors = [*self._weights.allocated, *self._worker.give_up_memory()]
        for storage in {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}.values():
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8)
            copy.untyped_storage().copy_(storage)
            storage.resize_(0)  # every view of it stays valid once it is grown again
            self._parked.append((storage, copy))
        torch.cuda.empty_cache()
        self._given_back = before - torch.cuda.memory_reserved() if before else 0

    def _wake(self) -> None:
        torch.cuda.empty_cache()
        needed = self._given_back / GIB
        free = self._free_bytes() / GIB
        shortage = f"engine: rank {self._rank} needs {needed:.1f} GiB to wake, and {free:.1f} GiB are free"
        self._agree(shortage if free < needed else None)
        while self._parked:
            storage, copy = self._parked.pop()
            storage.resize_(len(copy)).copy_(copy.untyped_storage())
        self._worker.kv_cache.allocate(self._pages)
        capture_graphs(self._worker, self._settings, lambda _: None)

    def _free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._device.type == "cuda" else 0
