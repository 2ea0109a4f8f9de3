"""A process group of a trainer, which is its rank 0, and engines' workers. Either side outlives the other's death."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.errors import EngineError

from .groups import break_group, private_group

T = TypeVar("T")
POLL_SECONDS = 0.05
REASON_POLLS = 20
LEAVE_SECONDS = 10
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """torch's watchdog ends the process when an NCCL peer dies. A group that is made in this block has none."""
    before = os.environ.get(BLOCKING_WAIT)
    os.environ[BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[BLOCKING_WAIT]
        else:
            os.environ[BLOCKING_WAIT] = before


def _on_thread(work: Callable[[], T]) -> Future[T]:
    """Not an executor's, which would hold up the process's exit if it never came back."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="latentserve-weights", daemon=True).start()
    return future


def trainers_store(host: str, port: int) -> dist.TCPStore:
    """It listens on `host` alone, where torch's own would take every interface."""
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise EngineError(f"cannot listen at {host}:{port}: {error}") from None
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class WeightGroup:
    """Whatever can block runs on a thread, while the caller's watches the clock and `check`, which raises to give up.

    After a failure the group is left.
    """

    def __init__(self, device: torch.device, timeout: float, check: Callable[[], object]) -> None:
        self.device = device
        self._timeout = timeout
        self._check = check
        self._group: dist.ProcessGroup | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._link: socket.socket | None = None

    @classmethod
    def of_worker(
        cls, name: str, address: tuple[str, int], rank: int, size: int, device: torch.device, timeout: float
    ) -> Self:
        link = _connect(address, timeout)  # it carries nothing, and ends with the trainer's store

        def check() -> None:
            poller = select.poll()
            poller.register(link, select.POLLIN)
            if poller.poll(0):
                raise EngineError("the trainer has gone")

        group = cls(device, timeout, check)
        group._link = link
        store = group._attend(lambda: dist.TCPStore(*address, size, False, timedelta(seconds=timeout)), "joining")
        group.join(name, store, rank, size)
        return group

    def join(self, name: str, store: dist.Store, rank: int, size: int) -> None:
        # The keys of a group that torch makes under this name: frameworks written for SGLang join in that way.
        for prefix in (name, f"{name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        with _without_watchdog() if self._stream else nullcontext():
            self._group = self._attend(lambda: private_group(store, rank, size, self.device), "joining")

    def broadcast(self, tensors: list[Tensor]) -> None:
        """From rank 0, one collective each. They are contiguous, and go as bytes since gloo knows no FP8."""
        group = self._group
        assert group
        options = dist.BroadcastOptions()
        options.rootRank = 0

        def run() -> None:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                works = [group.broadcast([tensor.view(-1).view(torch.uint8)], options) for tensor in tensors]
                for work in works:
                    work.wait()
            if self._stream:
                self._stream.synchronize()

        if self._stream:
            torch.cuda.current_stream(self.device).synchronize()
        self._attend(run, "a broadcast")

    def leave(self) -> None:
        group, self._group = self._group, None
        if group:
            wait([_on_thread(lambda: break_group(group, self.device.type))], LEAVE_SECONDS)
        if self._link:
            self._link.close()

    def _attend(self, work: Callable[[], T], what: str) -> T:
        def run() -> T:
            if self._stream:
                torch.cuda.set_device(self.device)
            return work()

        future = _on_thread(run)
        deadline = time.monotonic() + self._timeout
        try:
            while not wait([future], POLL_SECONDS).done:
                self._check()
                if time.monotonic() > deadline:
                    raise EngineError(f"{what} was not over within {self._timeout:g} s")
            if error := future.exception():
                for _ in range(REASON_POLLS):  # the check soon has a better reason
                    self._check()
                    time.sleep(POLL_SECONDS)
                raise EngineError(f"{what} failed: {str(error).strip().partition(chr(10))[0]}")
            return future.result()
        except BaseException:
            self.leave()
            raise


def _connect(address: tuple[str, int], timeout: float) -> socket.socket:
    """A trainer may ask the workers to join before it listens."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection(address, timeout)
        except (OSError, UnicodeError) as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                raise EngineError(f"no trainer answers at {address[0]}:{address[1]}: {error}") from None
            time.sleep(POLL_SECONDS)
