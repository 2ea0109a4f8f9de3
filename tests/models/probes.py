"""Code that is injected into workers: it poisons unwritten KV, logs each step and can hold steps back."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "reduce")


def poison_unwritten_kv(page_size):
    """A slot holds NaN until its present owner writes it, in new and in reused pages, and after a wrong draft.

    So does a row's per-request state.
    """
    from latentserve.runtime.worker.kv_cache import KvCache
    from latentserve.runtime.worker.worker import Worker

    allocate, run, tables = KvCache.allocate, Worker.run, defaultdict(dict)

    def poison(kv_cache, slots):
        for cache, entries in kv_cache.tensors.items():
            entries.view(torch.uint8)[slots // cache.spec.tokens_per_entry] = 255  # NaN in every type

    def allocate_poisoned(self, pages):
        allocate(self, pages)
        poison(self, torch.arange(page_size, (1 + pages) * page_size))  # all but the null page
        self.states.words.fill_(-1)

    def run_poisoned(self, plan):
        for admission in plan.work.admissions:
            tables[admission.row].clear()
            if self.kv_cache.states.slots:
                self.kv_cache.states.words[admission.row] = -1
        for row, index, page in np.reshape(plan.work.block_table_changes, (-1, 3)).tolist():
            tables[row][index] = page
        lengths, rows = self.rows.progress.lengths.tolist(), np.frombuffer(plan.work.decode_rows, np.int32).tolist()
        starts = {row: lengths[row] for row in rows} | {chunk.row: chunk.start for chunk in plan.work.chunks}
        slots = [
            page * page_size + offset
            for row, start in starts.items()
            for index, page in tables[row].items()
            for offset in range(max(0, start - index * page_size), page_size)
            if page
        ]
        poison(self.kv_cache, torch.tensor(slots, dtype=torch.long))
        return run(self, plan)

    KvCache.allocate, Worker.run = allocate_poisoned, run_poisoned


def log_steps(folder):
    """Append a JSON line for each step to `folder`/RANK.log. Steps past the number in `folder`/limit wait."""
    calls = []

    def recording(name, collective):
        def call(*args, **options):
            ragged = name == "all_to_all_single" and len(args) > 2  # ranks send as many rows as they have
            shapes = [(list(arg.shape[ragged:]), str(arg.dtype)) for arg in args if isinstance(arg, Tensor)]
            calls.append((name, dist.get_world_size(options.get("group")), shapes))
            return collective(*args, **options)

        return call

    for name in dir(dist):
        if name.startswith(COLLECTIVES):
            setattr(dist, name, recording(name, getattr(dist, name)))
    from latentserve.runtime.worker.worker import Worker  # binds some collectives as it is imported

    run, limit, log = Worker.run, Path(folder, "limit"), Path(folder, f"{os.environ['RANK']}.log")

    def run_logged(self, plan):
        while plan.header.step > int(limit.read_text()):
            time.sleep(0.002)
        calls.clear()
        result = run(self, plan)
        entry = {
            "number": plan.header.step,
            "live": plan.header.live,
            "queries": plan.header.queries,
            "graph": type(plan.header.form).__name__ == "DecodeGraph",
            "form": type(plan.header.form).__name__,
            "decoding": len(plan.work.decode_rows) // 4,
            "chunks": [(chunk.start, len(chunk.tokens)) for chunk in plan.work.chunks],
            "collectives": calls,
        }
        with log.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        return result

    Worker.run = run_logged
