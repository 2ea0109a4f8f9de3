"""Giving a rank's memory to a trainer, and taking it back. The weights and the cache go and come separately."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from latentserve.errors import EngineError
from latentserve.runtime.settings import Settings

from .agreement import on_all_ranks, synchronize
from .memory import GIB
from .startup import capture_graphs
from .worker import Worker

CGROUP = Path("/sys/fs/cgroup")


def free_host_bytes() -> int:
    """A container's limit may be far below the machine's memory. Cached files give way in both."""
    free = psutil.virtual_memory().available
    try:
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(used["anon"]) - int(used["shmem"]))
    except (OSError, ValueError, KeyError):  # no limit
        return free


def _storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    return {(storage := tensor.untyped_storage()).data_ptr(): storage for tensor in tensors}


class _Parked(NamedTuple):
    """Emptied memory. Every view of it is valid again once it has grown back."""

    storage: UntypedStorage
    size: int
    copy: Tensor | None  # on the host

    @classmethod
    def of(cls, storage: UntypedStorage, keep: bool) -> "_Parked":
        size = storage.nbytes()
        copy = torch.empty(size, dtype=torch.uint8) if keep else None
        if copy is not None:
            copy.untyped_storage().copy_(storage)
        storage.resize_(0)
        return cls(storage, size, copy)

    def restore(self) -> None:
        self.storage.resize_(self.size)
        if self.copy is None:  # capturing the graphs runs the model, which must give no NaN
            torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage).zero_()
        else:
            self.storage.copy_(self.copy.untyped_storage())


class Sleeper:
    """`is_required` says which of the checkpoint's tensors a whole update brings, so which can be dropped."""

    def __init__(
        self, worker: Worker, settings: Settings, rank: int, pages: int, is_required: Callable[[str], bool]
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._rank = rank
        self._pages = pages
        self._is_required = is_required
        self._model = worker.model
        self._device = worker.model.weights.device
        self._weights: list[_Parked] = []
        self._droppable: list[bool] = []  # of those
        self._buffers: list[
            _Parked
        ] = []  # they go with the cache; requests are admitted anew, so nothing in them lasts
        self._weight_bytes = self._cache_bytes = 0  # given back
        self._cache_is_due = False  # it was woken before the weights, and waits for them

    @property
    def weights_asleep(self) -> bool:
        return bool(self._weights)

    @property
    def asleep(self) -> bool:
        return bool(self._weights or self._buffers)

    def sleep(self, weights: str) -> None:
        """The cache and the graphs are given up. `weights` is "copy", "drop" or "keep"."""
        storages, droppable = self._weight_storages() if weights != "keep" and not self._weights else ([], [])
        keeps = [weights == "copy" or not can for can in droppable]
        with on_all_ranks(self._model, "engine"):
            self._check_host(sum(storage.nbytes() for storage, keep in zip(storages, keeps, strict=True) if keep))
        synchronize(self._device)
        self._cache_is_due = False
        if not self._buffers:
            before = self._reserved()
            self._buffers = [_Parked.of(each, keep=False) for each in _storages(self._worker.give_up_memory()).values()]
            self._cache_bytes = before - self._reserved(emptied=True)
        if storages:
            before = self._reserved()
            self._weights = list(map(_Parked.of, storages, keeps))
            self._droppable = droppable
            self._weight_bytes = before - self._reserved(emptied=True)
        elif weights == "drop":
            pairs = zip(self._weights, self._droppable, strict=True)
            self._weights = [parked._replace(copy=None) if can else parked for parked, can in pairs]

    def wake(self, weights: bool, cache: bool) -> None:
        weights = weights and bool(self._weights)
        is_due = (cache or self._cache_is_due) and bool(self._buffers)
        cache = is_due and (weights or not self._weights)  # the graphs hold the weights' addresses
        with on_all_ranks(self._model, "engine"):
            self._check_device(weights * self._weight_bytes + cache * self._cache_bytes)
        self._cache_is_due = is_due and not cache
        while weights and self._weights:
            self._weights.pop().restore()
        if cache:
            while self._buffers:
                self._buffers.pop().restore()
            self._worker.kv_cache.allocate(self._pages)
            capture_graphs(self._worker, self._settings, lambda _: None)

    def _weight_storages(self) -> tuple[list[UntypedStorage], list[bool]]:
        """And for each, whether a whole update fills it."""
        weights = self._model.weights
        filled = _storages(copy.target for copy in weights.copies).keys()
        kept = _storages(copy.target for copy in weights.copies if not self._is_required(copy.name))
        storages = _storages(weights.allocated)
        return list(storages.values()), [address in filled and address not in kept for address in storages]

    def _check_host(self, size: int) -> None:
        needed = size * self._settings.local_workers
        if needed and needed > (free := free_host_bytes()):
            raise EngineError(
                f"a copy of the weights needs {needed / GIB:.1f} GiB on the host of rank {self._rank}, and "
                f'{free / GIB:.1f} GiB are free; sleep(weights="drop") makes none'
            )

    def _check_device(self, needed: int) -> None:
        if needed:
            torch.cuda.empty_cache()
            if needed > (free := torch.cuda.mem_get_info()[0]):
                raise EngineError(
                    f"rank {self._rank} needs {needed / GIB:.1f} GiB to wake, and {free / GIB:.1f} GiB are free"
                )

    def _reserved(self, emptied: bool = False) -> int:
        if self._device.type != "cuda":
            return 0
        if emptied:
            torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()
