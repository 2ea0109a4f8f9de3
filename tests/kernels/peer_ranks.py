"""Runs rounds of the peer kernels, and prints a JSON line of what went wrong.

usage: python -m tests.kernels.peer_ranks RANKS ROUNDS [FAULT]

On a GPU the ranks are streams, and are delayed at random. Elsewhere they are processes in Triton's interpreter,
over shared memory. The faults are "one-buffer", "no-wait" and "absent", where the last rank never comes.
"""

import json
import multiprocessing
import random
import sys
import time

import torch
import triton
import triton.language as tl

from latentserve.kernels.backend import compiling
from latentserve.kernels.peer import mailboxes, reduce
from latentserve.kernels.peer.mailboxes import Mailboxes, buffer_bytes
from latentserve.launch.tools.bench.stream_ranks import Recording, StreamRanks

from .peer_rounds import Round

ROUNDS_A_GRAPH = 4


@triton.jit
def _no_offset(turn, dtype: tl.constexpr, RANKS: tl.constexpr, SLOT: tl.constexpr):
    return turn * 0


@triton.jit
def _nobody_late(flags, peers, turn, RANKS: tl.constexpr):
    return tl.sum(flags * 0)


@triton.jit(do_not_specialize=["index"])
def _delay(delays, index):
    for _ in range(tl.load(delays + index)):
        tl.atomic_max(delays + index, 0)


def plant(fault):
    if fault == "one-buffer":
        mailboxes.round_offset = reduce.round_offset = _no_offset
    if fault == "no-wait":
        mailboxes._late = _nobody_late


def tp_for(ranks, index):
    return 2 if index % 2 and not ranks % 2 else 1


def record(ranks, rounds, present):
    """A function that draws new data and delays, runs the rounds and counts each check's failures."""
    delays = torch.zeros(1024, dtype=torch.int32, device="cuda")

    def between():
        _delay[(1,)](delays, random.randrange(len(delays)), num_warps=1)

    def compare():
        by_round = zip(*recording.results, strict=True)
        return sum(each.errors(outputs[:present]) for each, outputs in zip(rounds, by_round, strict=True))

    between()
    with compiling():
        for each in rounds:
            each.run(ranks.boxes[0])
    recording = Recording(ranks, lambda boxes: [each.run(boxes, between) for each in rounds])
    compare()
    with torch.cuda.graph(comparing := torch.cuda.CUDAGraph()):
        errors = compare()

    def replay():
        for each in rounds:
            each.draw(whole=random.random() < 0.5)
        delays.random_(-40, 40).clamp_(min=0)
        recording.replay(present)
        comparing.replay()
        return errors

    return replay


def as_streams(count, rounds, present):
    width = 7168
    ranks = StreamRanks(count, 2 * width)
    lanes = len(ranks.boxes[0].rounds)
    sizes = [1, 3 * lanes + 1, 2, lanes, 5, 2 * lanes - 1, 1, lanes + 1]
    rounds_of = [Round(count, width, size, torch.bfloat16, "cuda", tp_for(count, at)) for at, size in enumerate(sizes)]
    replays = [record(ranks, rounds_of[at : at + ROUNDS_A_GRAPH], present) for at in (0, ROUNDS_A_GRAPH)]
    wrong = sum(random.choice(replays)() for _ in range(-(-rounds // ROUNDS_A_GRAPH)))
    return wrong.tolist(), [int(boxes.absent) for boxes in ranks.boxes]


def as_processes(count, rounds, present):
    width, lanes = 72, 2
    buffers = [torch.zeros(buffer_bytes(count, lanes, 2 * width), dtype=torch.uint8) for _ in range(count)]
    addresses = [buffer.share_memory_().data_ptr() for buffer in buffers]
    patience = 60 if present == count else 2e-4  # the interpreter polls a thousand times more slowly
    views = [Mailboxes.over(each, addresses, rank, lanes, 2 * width, patience) for rank, each in enumerate(buffers)]
    wrong = torch.zeros(count, 32, dtype=torch.int64).share_memory_()
    absent = torch.zeros(count, dtype=torch.int32).share_memory_()

    def run(rank):
        for at in range(rounds):
            torch.manual_seed(at)
            each = Round(count, width, (3, 1, 5)[at % 3], torch.float16, "cpu", tp_for(count, at))
            each.draw(whole=at % 2)
            errors = each.errors([each.run(views[rank], lambda: time.sleep(random.choice([0, 0.02])))], rank)
            wrong[rank, : len(errors)] += errors
        absent[rank] = views[rank].absent

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(present)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return wrong.sum(0).tolist(), absent.tolist()


if __name__ == "__main__":
    count, rounds, fault = int(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:])
    plant(fault)
    run = as_processes if triton.knobs.runtime.interpret else as_streams
    wrong, absent = run(count, rounds, count - (fault == "absent"))
    print(json.dumps({"wrong": wrong, "absent": absent}))
