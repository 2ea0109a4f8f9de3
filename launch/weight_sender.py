"""A trainer's side of a weight update: its tensors go into running servers, a bucket at a time."""

import contextlib
import itertools
import os
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Literal, Self

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from latentserve._connection import check_timeout
from latentserve.client import Client
from latentserve.errors import EngineError, RequestError
from latentserve.parallel.cuda_ipc import SharedBuffer
from latentserve.parallel.weight_group import WeightGroup, trainers_store
from latentserve.protocol import Admin, BeginUpdate, EndUpdate, JoinGroup, LeaveGroup, SendWeights, TensorSpec

from .trainer_tensors import BUCKET_BYTES, MOST_TENSORS, Bucket, Tensors, in_buckets, spec_of, whole_tensors

ALIGNMENT = 256  # of a tensor in a shared buffer
FAREWELL_SECONDS = 30  # for the servers to hear of a failure


def announcements(tensors: Tensors) -> list[SendWeights]:
    """Of a mapping all is known beforehand, so the engine can refuse it before anything is written."""
    specs = list(itertools.starmap(spec_of, tensors.items())) if isinstance(tensors, Mapping) else []
    return [SendWeights(0, specs[first : first + MOST_TENSORS]) for first in range(0, len(specs), MOST_TENSORS)]


def _specs(bucket: Bucket) -> list[TensorSpec]:
    return list(itertools.starmap(spec_of, bucket.items()))


class _Servers:
    """They get each command together."""

    def __init__(self, clients: list[Client]) -> None:
        self.clients = clients
        self.timeout: float | None = None  # of one command
        self._replies: list[Future[Any]] = []

    def start(self, actions: Sequence[Admin]) -> None:
        self._replies = [
            client._submit(client._client._command(action, self.timeout))
            for client, action in zip(self.clients, actions, strict=True)
        ]

    def check(self) -> None:
        for reply in self._replies:
            if reply.done():
                reply.result()

    def finish(self) -> None:
        wait(self._replies)
        self.check()

    def ask(self, action: Admin) -> None:
        self.start([action] * len(self.clients))
        self.finish()

    def tell(self, action: Admin) -> None:
        """After a failure, when any of them may be gone."""
        for client in self.clients:
            with contextlib.suppress(EngineError, RequestError, TimeoutError):
                client._run("_command", action, FAREWELL_SECONDS)


class _Transport:
    def __init__(self, servers: _Servers) -> None:
        self._servers = servers

    def send(self, bucket: Bucket) -> None:
        """Returns when the workers have it."""
        raise NotImplementedError

    def rest(self) -> None:
        """An update is over."""

    def close(self) -> None:
        """The next bucket starts afresh."""


class _Files(_Transport):
    def __init__(self, servers: _Servers, folder: str | os.PathLike[str] | None) -> None:
        super().__init__(servers)
        self._folder = folder

    def send(self, bucket: Bucket) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in bucket.items()}
            save_file(copies, f"{scratch}/tensors.safetensors")
            self._servers.ask(SendWeights(0, folder=os.path.abspath(scratch)))


class _CudaIpc(_Transport):
    def __init__(self, servers: _Servers, bucket_bytes: int) -> None:
        super().__init__(servers)
        if not torch.cuda.is_available():
            raise EngineError("CUDA IPC needs a GPU, and torch sees none")
        self._least_bytes = bucket_bytes + MOST_TENSORS * ALIGNMENT
        self._buffers: list[SharedBuffer] = []  # the last is in use; one before it is mapped until the next bucket

    def send(self, bucket: Bucket) -> None:
        sizes = (tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in bucket.values())
        *offsets, size = itertools.accumulate(sizes, initial=0)
        if not self._buffers or self._buffers[-1].size < size:
            device = torch.device("cuda", torch.cuda.current_device())
            self._buffers.append(SharedBuffer(max(size, self._least_bytes), device))
        buffer = self._buffers[-1]
        buffer.write(list(bucket.values()), offsets)
        specs = [replace(spec, offset=offset) for spec, offset in zip(_specs(bucket), offsets, strict=True)]
        self._servers.ask(SendWeights(0, specs, cuda_ipc=buffer.handle))
        while len(self._buffers) > 1:
            self._buffers.pop(0).free()

    def rest(self) -> None:
        while self._buffers:
            self._buffers.pop().free()


class _Broadcast(_Transport):
    def __init__(self, servers: _Servers, host: str, port: int, backend: str | None, timeout: float) -> None:
        super().__init__(servers)
        self._address = host, port
        self._backend = backend
        self._timeout = timeout
        self._name = ""
        self._group: WeightGroup | None = None

    def send(self, bucket: Bucket) -> None:
        group = self._group or self._join()
        tensors = [tensor.to(group.device).contiguous() for tensor in bucket.values()]
        action = SendWeights(0, _specs(bucket), group=self._name)
        self._beside([action] * len(self._servers.clients), lambda: group.broadcast(tensors))

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.leave()
            self._servers.tell(LeaveGroup(0, self._name))

    def _join(self) -> WeightGroup:
        stats = [client.stats() for client in self._servers.clients]
        on_gpus = torch.cuda.is_available() and all(each.device == "cuda" for each in stats)
        backend: Any = self._backend or ("nccl" if on_gpus else "gloo")
        if backend == "nccl" and not on_gpus:
            raise RequestError("nccl needs GPUs in the trainer and in every server", field="backend")
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        workers = (sum(process.role == "worker" for process in each.processes) for each in stats)
        *firsts, size = itertools.accumulate(workers, initial=1)
        host = self._address[0]
        store = trainers_store(*self._address)
        name = self._name = f"weights-{uuid.uuid4().hex}"
        group = self._group = WeightGroup(device, self._timeout, self._servers.check)
        join = JoinGroup(
            0, name=name, host=host, port=store.port, world_size=size, backend=backend, timeout=self._timeout
        )
        self._beside([replace(join, first_rank=first) for first in firsts], lambda: group.join(name, store, 0, size))
        return group

    def _beside(self, actions: Sequence[Admin], own_part: Callable[[], None]) -> None:
        self._servers.start(actions)
        try:
            own_part()
        except EngineError:
            self._servers.finish()  # the group is left, so they answer, and may know the cause
            raise
        self._servers.finish()


class WeightSender:
    """Sends a trainer's tensors into one or several running servers. docs/rl.md has the details.

    `via` is "broadcast" (a process group of this process and all workers, which meet at `host` and `port`),
    "cuda-ipc" (the workers read a buffer on this process's GPU) or "files" (one bucket at a time, in `folder`).
    A trainer with DTensors calls `send` on every rank, and all but one of them give None for `clients`.
    """

    def __init__(
        self,
        clients: Client | Sequence[Client] | None,
        via: Literal["broadcast", "cuda-ipc", "files"] = "broadcast",
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        backend: Literal["nccl", "gloo"] | None = None,
        folder: str | os.PathLike[str] | None = None,
        bucket_bytes: int = BUCKET_BYTES,
        timeout: float | None = 120,
    ) -> None:
        """`timeout` is for joining, and for each bucket."""
        check_timeout(timeout)
        listed = list(clients) if isinstance(clients, Sequence) else [] if clients is None else [clients]
        if not all(isinstance(client, Client) for client in listed):
            raise RequestError("give a Client or an Engine, a list of them, or None", field="clients")
        if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
            raise RequestError(f"{bucket_bytes!r} is not a number of bytes", field="bucket_bytes")
        self._servers = _Servers(listed)
        self._bucket_bytes = bucket_bytes
        self._transport: _Transport
        if via == "broadcast":  # the workers keep this time, and say what they waited for
            self._transport = _Broadcast(self._servers, host, port, backend, timeout or 1e6)
            timeout = timeout and timeout + FAREWELL_SECONDS
        elif via == "cuda-ipc":
            self._transport = _CudaIpc(self._servers, bucket_bytes)
        elif via == "files":
            self._transport = _Files(self._servers, folder)
        else:
            raise RequestError(f'{via!r} is not "broadcast", "cuda-ipc" or "files"', field="via")
        self._servers.timeout = timeout

    def send(self, tensors: Tensors, *, version: str | int | None = None, partial: bool = False) -> None:
        """One update, from a `state_dict()` or any pairs of names and tensors. Requests wait until it is over.

        Without `partial` it must bring the whole model. Pairs may be made lazily, but must stay as they are until
        their bucket has gone.
        """
        whole = whole_tensors(tensors)
        try:
            if self._servers.clients:
                self._update(tensors, whole, BeginUpdate(0, None if version is None else str(version), partial))
        except Exception:
            deque(whole, maxlen=0)  # the trainer's other ranks are waiting in the gathers
            raise
        deque(whole, maxlen=0)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _update(self, tensors: Tensors, whole: Iterator[tuple[str, Any]], begin: BeginUpdate) -> None:
        announced = announcements(tensors)
        try:
            self._servers.ask(begin)
            for action in announced:
                self._servers.ask(action)
            for bucket in in_buckets(whole, self._bucket_bytes):
                self._transport.send(bucket)
                bucket.clear()  # before the next is gathered
            self._servers.ask(EndUpdate(0))
        except BaseException as error:
            self._transport.close()
            self._servers.tell(EndUpdate(0, failure=f"the trainer raised {type(error).__name__}: {error}"[:1000]))
            raise
        finally:
            self._transport.rest()
