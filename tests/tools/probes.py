"""What runs inside workers, through tests/injection.py."""

import os
from pathlib import Path


def load_a_wrong_shard(tensor):
    """Rank 1 fills its part of one tensor with rank 0's."""
    from latentserve.models.loading.checkpoint import Checkpoint

    load = Checkpoint.load

    def from_the_start(part):
        return slice(0, part.stop - part.start) if isinstance(part, slice) else part

    def load_wrongly(self, weights, *rest):
        [at] = [at for at, copy in enumerate(weights.copies) if copy.name == tensor]
        weights.copies[at] = weights.copies[at]._replace(part=tuple(map(from_the_start, weights.copies[at].part)))
        load(self, weights, *rest)

    if os.environ["RANK"] == "1":
        Checkpoint.load = load_wrongly


def weigh_the_loaded_model(folder):
    """Write to `folder`/RANK the bytes of all the tensors that a worker's assembly leaves alive after loading."""
    import gc

    import torch

    from latentserve.runtime.worker import startup

    def alive():
        gc.collect()
        storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    worker, warm_up, before, seen = startup.Worker, startup.warm_up, alive(), {}

    def make_worker(settings, model):
        others = alive()
        made = worker(settings, model)
        seen["own"] = alive() - others + sum(table.nbytes for table in model.weights.rope_tables.values())
        return made

    def weigh(worker, settings):
        sizes = alive() - before - seen["own"], worker.kv_cache.page_bytes // settings.page_size
        Path(folder, os.environ["RANK"]).write_text(" ".join(map(str, sizes)))
        warm_up(worker, settings)

    startup.Worker, startup.warm_up = make_worker, weigh
