"""Where a launcher stands among an engine's launchers, and how it finds the head."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from latentserve._secret import check_exposure, is_loopback, read_secret
from latentserve.errors import EngineError
from latentserve.launch.options import Options
from latentserve.runtime.settings import NodeSettings

from .links import Hub, Spoke, listed
from .messages import Arrive

RUN_ID = "TORCHELASTIC_RUN_ID"


@dataclass(frozen=True)
class Member:
    """One of an engine's launchers: a node, or a process of a torchrun job."""

    noun: str  # what messages call a launcher
    index: int
    count: int
    ranks: range  # of its workers
    node: NodeSettings
    host: str | None  # the head's; None if all launchers are on one machine
    port: int | None = None  # without one, the head's address comes through `store`
    store: dist.Store | None = None

    def __str__(self) -> str:
        return f"{self.noun} {self.index}"

    def listen_host(self, insecure: bool) -> str | None:
        if self.host is None:
            return None
        address = resolve(self.host)
        # Many systems give their own name a loopback address, while other machines know the real one.
        if is_loopback(address) and self.host not in (address, "localhost") and (insecure or read_secret()):
            return "0.0.0.0"
        check_exposure(address, insecure)
        return address

    def reach(self, address: str) -> str:
        """One of the head's addresses, for this launcher's use."""
        return f"tcp://{resolve(self.host)}:{address.rpartition(':')[2]}" if self.host else address

    def listen(self, name: str, folder: Path, options: Options) -> Hub:
        try:
            host = self.listen_host(options.insecure)
            hub = Hub(f"tcp://{host}:{self.port or '*'}" if host else f"ipc://{folder}/{name}", self.noun, self.count)
        except EngineError as error:
            if self.store:
                self.store.set(name, json.dumps({"error": str(error)}))
            raise
        if self.store:
            self.store.set(name, json.dumps({"endpoint": hub.endpoint}))
        return hub

    def call(self, name: str, options: Options) -> Spoke:
        if self.host:
            check_exposure(resolve(self.host), options.insecure)
        if not self.store:
            return Spoke(self.reach(f":{self.port}"), self.noun)
        with _rendezvous_errors():
            [posted] = _fetch(self.store, [name], options.start_timeout)
        if "error" in posted:
            raise EngineError(f"{self.noun} 0: {posted['error']}")
        return Spoke(self.reach(posted["endpoint"]), self.noun)

    def arrival(self) -> Arrive:
        return Arrive(self.index, self.count, self.host and resolve(self.host))


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise EngineError(f"cannot find an IPv4 address for {host}: {error}") from None


def own_address(towards: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((resolve(towards), 1))  # sends nothing
        except OSError as error:
            raise EngineError(f"cannot reach {towards}: {error.strerror}") from None
        return probe.getsockname()[0]


def interface_towards(host: str | None) -> str:
    address = own_address(host) if host else None
    names = (name for name, entries in psutil.net_if_addrs().items() if any(e.address == address for e in entries))
    return next(names, "lo")


def started_by_torchrun() -> bool:
    """A program that one of the job's processes starts has torchrun's variables too, but so has its parent."""
    try:
        return RUN_ID in os.environ and psutil.Process(os.getppid()).environ().get(RUN_ID) != os.environ[RUN_ID]
    except psutil.Error:
        return True


def member_of_nodes(count: int, index: int | None, address: str | None, options: Options) -> Member:
    world = options.tp * options.dp
    if index is None or address is None:
        raise EngineError(f"--nnodes {count} needs --node-rank and --dist-init-addr")
    if not 0 <= index < count:
        raise EngineError(f"--node-rank {index} is not from 0 to {count - 1}")
    if world % count:
        raise EngineError(f"--nnodes {count} does not divide tp x dp = {world}, the workers of all nodes together")
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise EngineError(f"--dist-init-addr {address} is not HOST:PORT")
    _refuse_restarts(options, "on several nodes")
    ranks = range(index * world // count, (index + 1) * world // count)
    node = NodeSettings(workers=len(ranks), first_rank=ranks.start, share_gpu=options.share_gpu)
    return Member(noun="node", index=index, count=count, ranks=ranks, node=node, host=host, port=int(port))


def member_of_job(options: Options, group: dist.ProcessGroup | None = None, gpu: int | None = None) -> Member:
    """Each process is a launcher with one worker. They meet through a store, so the job's groups see no traffic."""
    _refuse_restarts(options, "under torchrun")
    with _rendezvous_errors():
        store, rank, count = _job_store(group, options.start_timeout)
        if count != (world := options.tp * options.dp):
            raise EngineError(f"tp {options.tp} x dp {options.dp} is {world}, and must be the job's {count} processes")
        store = dist.PrefixStore(f"latentserve/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store = dist.PrefixStore(str(store.add(f"engines-{rank}", 1)), store)
        mine = {
            "machine": f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}",
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        }
        store.set(str(rank), json.dumps(mine | ({"host": _own_host()} if rank == 0 else {})))
        everyone = _fetch(store, [str(each) for each in range(count)], options.start_timeout)
    host = everyone[0].pop("host")
    gpu = int(os.environ.get("LOCAL_RANK", everyone[:rank].count(mine))) if gpu is None else gpu
    node = NodeSettings(workers=everyone.count(mine), first_rank=rank - gpu, share_gpu=options.share_gpu)
    spread = any(each["machine"] != mine["machine"] for each in everyone)
    return Member(
        noun="rank",
        index=rank,
        count=count,
        ranks=range(rank, rank + 1),
        node=node,
        host=host if spread else None,
        store=store,
    )


@contextmanager
def _rendezvous_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise EngineError(f"the job's rendezvous failed: {str(error).splitlines()[0]}") from None


def _refuse_restarts(options: Options, where: str) -> None:
    if options.max_restarts:
        raise EngineError(
            f"--max-restarts does not work {where}: only a launcher that has all workers can replace them. "
            "Restart the whole job instead, as torchrun's own --max-restarts does"
        )


def _job_store(group: dist.ProcessGroup | None, patience: float) -> tuple[dist.Store, int, int]:
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group.get_group_store(), group.rank(), group.size()
    if group is not None:
        raise EngineError("group: give a process group that this rank belongs to")
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise EngineError(f"{missing[0]} is not set: start this script with torchrun, or use Engine(MODEL)")
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))


def _own_host() -> str:
    """What other machines may call this one. A group's first rank need not be on the job's first node."""
    master = os.environ.get("MASTER_ADDR")
    if not master:
        return socket.gethostname()
    return master if "0" in (os.environ.get("GROUP_RANK"), os.environ.get("RANK")) else own_address(master)


def _fetch(store: dist.Store, keys: list[str], patience: float) -> list[dict[str, str]]:
    """What rank i has put under `keys[i]`. The store's own wait would not end at Ctrl-C."""
    deadline = time.monotonic() + patience
    while not store.check(keys):
        if time.monotonic() > deadline and (late := [at for at, key in enumerate(keys) if not store.check([key])]):
            raise EngineError(f"{listed('rank', late)} did not come within --start-timeout, {patience:g} s")
        time.sleep(0.02)
    return [json.loads(store.get(key)) for key in keys]
