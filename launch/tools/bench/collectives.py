"""`latentserve bench collectives`: checks the peer kernels against NCCL on this node's GPUs, and times both."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from importlib.metadata import version

import msgspec
import torch
from torch.distributed import FileStore

from latentserve._version import version as own_version
from latentserve.errors import EngineError
from latentserve.kernels.act_quant import ActQuant
from latentserve.kernels.backend import compiling, has_e4m3
from latentserve.kernels.norm import AddNorm, Norm
from latentserve.kernels.peer.mailboxes import MOST_RANKS, Mailboxes
from latentserve.kernels.peer.reduce import all_reduce
from latentserve.kernels.timing import replay_seconds
from latentserve.launch.machine import check_compiler, interface_variables, sharing_variables
from latentserve.parallel.collectives import Collectives, Scope
from latentserve.parallel.layout import Layout
from latentserve.parallel.peer_memory import map_mailboxes
from latentserve.parallel.peer_trial import PATIENCE, TIMED_TOKENS, Trial, operations_of

from .report import Report
from .stream_ranks import Recording, StreamRanks

DTYPE = torch.bfloat16
DEADLINE = 300.0  # seconds, for a node whose NCCL hangs
STREAM_CALLS = 200
STREAMS_TARGET = 9  # microseconds


class RankJob(msgspec.Struct):
    rank: int
    ranks: int
    width: int
    most_tokens: int
    rendezvous: str
    json: str | None


def bench_collectives(args: Namespace) -> None:
    gpus = torch.cuda.device_count()
    ranks = args.tp or gpus
    if not gpus:
        raise EngineError("bench collectives needs a GPU")
    if not 2 <= ranks <= MOST_RANKS:
        raise EngineError(f"give --tp from 2 to {MOST_RANKS}; with one GPU, add --streams or --share-gpu")
    if ranks > gpus and not (args.share_gpu or args.streams):
        raise EngineError(f"--tp {ranks} needs {ranks} GPUs and torch sees {gpus}. Add --streams or --share-gpu")
    check_compiler()
    if args.streams:
        return _time_streams(ranks, args.hidden_size, Report(args.json, ranks=ranks, hidden_size=args.hidden_size))
    Report(args.json)  # refuses a bad path now
    with ExitStack() as cleanup:
        rendezvous = f"file://{cleanup.enter_context(tempfile.TemporaryDirectory(prefix='latentserve-'))}/rendezvous"
        children = []
        for rank in range(ranks):
            job = msgspec.json.encode(RankJob(rank, ranks, args.hidden_size, args.max_tokens, rendezvous, args.json))
            env = interface_variables("lo") | os.environ | (sharing_variables(rank) if ranks > gpus else {})
            children.append(cleanup.enter_context(subprocess.Popen([sys.executable, "-m", __name__, job], env=env)))
            cleanup.callback(children[-1].kill)
        _await(children)


def _await(children: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + DEADLINE
    while (statuses := [child.poll() for child in children]) != [0] * len(children):
        if failed := [rank for rank, status in enumerate(statuses) if status]:
            raise EngineError(f"rank {failed[0]} failed, with status {statuses[failed[0]]}")
        if time.monotonic() > deadline:
            raise EngineError(f"the ranks are stuck after {DEADLINE:g} s; NCCL_DEBUG=INFO shows how they connect")
        time.sleep(0.1)


def _nvidia_smi(*arguments: str) -> str:
    """What it prints, or why it cannot: a broken node must still get its report."""
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=20).rstrip()
    except (OSError, subprocess.SubprocessError) as error:
        return f"unknown: {error}"


def _facts(job: RankJob) -> dict[str, object]:
    return {
        "ranks": job.ranks,
        "hidden_size": job.width,
        "gpus": [torch.cuda.get_device_name(index) for index in range(min(job.ranks, torch.cuda.device_count()))],
        "latentserve": own_version(),
        **{package: version(package) for package in ("torch", "triton")},
        "driver": _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader", "-i", "0"),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "environment": {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("NCCL_", "CUDA_VISIBLE", "TORCH_SYMM"))
        },
        "topology": "\n" + _nvidia_smi("topo", "-m"),
    }


def _await_the_others(job: RankJob) -> None:
    """Before a rank exits: another may still be in the last collective. So this must not be one."""
    store = FileStore(job.rendezvous.removeprefix("file://") + "-end", job.ranks)
    store.set(str(job.rank), "")
    store.wait([str(rank) for rank in range(job.ranks)], timedelta(seconds=DEADLINE))


def _run_rank(job: RankJob) -> None:
    """Rank 0 prints as it goes, so a report that ends early shows where."""
    if job.rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    torch.cuda.set_device(device := torch.device("cuda", job.rank % torch.cuda.device_count()))
    facts = {} if job.rank else _facts(job)
    report = Report(None if job.rank else job.json)
    report.note("\n".join(f"{name}: {value}" for name, value in facts.items()), **facts)
    tp = Collectives.connect(Layout(tp=job.ranks, rank=job.rank), device, job.rendezvous, batch_invariant=False)
    dp = Collectives(Layout(dp=job.ranks, ep=job.ranks, rank=job.rank, moe_dispatch="all-to-all"), tp.world)
    report.note("NCCL has connected")
    like = torch.empty(0, job.width, dtype=DTYPE, device=device)
    boxes = map_mailboxes(tp, Scope.WORLD, device, job.width * DTYPE.itemsize, PATIENCE, may_share=True)
    wrong = []
    for nccl in (tp, dp):
        trial = Trial(nccl, Scope.WORLD, boxes, like)
        for operation in operations_of(nccl, Scope.WORLD):
            if not trial.agrees(operation):
                report.skip(operation, "the peer kernel DIFFERS from NCCL")
                wrong.append(operation)
                continue
            report.note(f"\n{operation}: the peer kernel equals NCCL. Microseconds, by a rank's tokens:")
            for tokens in (tokens for tokens in TIMED_TOKENS if tokens <= job.most_tokens):
                peer, theirs = trial.microseconds(operation, tokens)
                report.record(f"{operation.name.lower()}_{tokens}_peer", [peer], f"{theirs / peer:.2f}x NCCL's speed")
                report.record(f"{operation.name.lower()}_{tokens}_nccl", [theirs], "")
    intact = trial.is_intact()
    _await_the_others(job)
    if not intact:
        raise EngineError("a peer kernel has waited in vain, so the times are not valid")
    if wrong:
        raise EngineError(f"the peer kernels differ from NCCL in {' and '.join(wrong)}")


def _time_streams(count: int, width: int, report: Report) -> None:
    ranks = StreamRanks(count, width * DTYPE.itemsize)
    act_quant = ActQuant(torch.float8_e4m3fn if has_e4m3() else torch.int8, group=128)
    x = torch.randint(-4, 5, (count, 1, width), device="cuda").to(DTYPE)
    then = AddNorm(torch.zeros_like(x[0]), Norm(torch.ones_like(x[0, 0]), 1e-6), act_quant=act_quant)

    def work(boxes: Mailboxes) -> torch.Tensor | None:
        return [all_reduce(boxes, x[boxes.rank], then, two_shot=False) for _ in range(STREAM_CALLS)][-1].residual

    with compiling():
        all_reduce(ranks.boxes[0], x[0], then, two_shot=False)
    recording = Recording(ranks, work)
    each = statistics.median(replay_seconds(recording.replay, 7)) * 1e6 / STREAM_CALLS
    if not all(total is not None and torch.equal(total, x.sum(0)) for total in recording.results):
        raise EngineError("the sums are wrong")
    report.note(f"{count} streams of one {torch.cuda.get_device_name()}, with no link between them")
    report.note("The sum over ranks, residual, norm and quantisation of one token:")
    report.record("all_reduce_1_streams", [each], f"microseconds; the target for 8 is {STREAMS_TARGET} or less")
    report.record("all_reduce_1_kernels", [round(_kernels_in(recording.replay) / (count * STREAM_CALLS))], "kernels")


def _kernels_in(work: Callable[[], object]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


if __name__ == "__main__":
    status = 1
    try:
        _run_rank(msgspec.json.decode(sys.argv[1], type=RankJob))
        status = 0
    except EngineError as error:
        print(error, flush=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(status)  # a normal exit could wait for a collective
