"""Code that GPU tests inject into workers."""

import os
from pathlib import Path


def watch_serving(folder, forbid_syncs=True):
    """Once the worker is warm: log graph replays and compiles, fill the cache with NaN, forbid host syncs."""
    import torch
    import triton

    from latentserve.runtime.worker import loop

    def log(event):
        with open(Path(folder) / f"rank{os.environ['RANK']}.log", "a") as file:
            print(event, file=file)

    start_worker, replay = loop.start_worker, torch.cuda.CUDAGraph.replay

    def start_and_watch(settings, *arguments):
        worker, pages = start_worker(settings, *arguments)
        for cache, entries in worker.kv_cache.tensors.items():
            entries.view(torch.uint8)[settings.page_size // cache.spec.tokens_per_entry :] = 255  # NaN in every type
        worker.kv_cache.states.words.fill_(-1)
        torch.cuda.CUDAGraph.replay = lambda graph: (log("replay"), replay(graph))
        triton.knobs.runtime.jit_cache_hook = lambda **details: log(f"compile {details['repr']}")
        torch.cuda.set_sync_debug_mode("error" if forbid_syncs else "default")
        return worker, pages

    loop.start_worker = start_and_watch


def events(folder, rank):
    return (Path(folder) / f"rank{rank}.log").read_text().splitlines()


def peers_win_up_to(tokens):
    """`--collectives auto` as on real GPUs: it checks and times the peer kernels, and finds them faster up to here."""
    from latentserve.parallel import peer_memory
    from latentserve.parallel.peer_trial import Trial

    measure = Trial.microseconds

    def microseconds(trial, operation, size):
        assert min(measure(trial, operation, size)) > 0
        return size, tokens + 0.5

    peer_memory._obstacle = lambda *args, **options: None
    Trial.microseconds = microseconds


def give_up_after(seconds):
    """The peer kernels' patience, which is otherwise longer than the watchdog's."""
    from latentserve.runtime.worker import joining

    choose = joining.choose_collectives
    joining.choose_collectives = lambda *args, **options: choose(*args, **options | {"patience": seconds})


def plant_faults(switch):
    """The file `switch` names the fault to commit, if it exists."""
    import msgspec

    from latentserve.models.layers.rope import cos_sin_table
    from latentserve.runtime.worker.worker import Worker

    run = Worker.run

    def faulty_run(worker, plan):
        fault, model = Path(switch).read_text() if Path(switch).exists() else None, worker.model
        if fault == "dropped page" and not plan.work.chunks:
            table = worker.rows.progress.block_table
            table[:, 1] = table[:, 0]
        if fault == "no yarn" and plan.work.admissions:
            plain = msgspec.structs.replace(model.config, rope_scaling=None)
            [cos_sin] = model.weights.rope_tables.values()
            cos_sin.copy_(cos_sin_table(plain, cos_sin.shape[1], len(cos_sin), cos_sin.device))
        return run(worker, plan)

    Worker.run = faulty_run


def log_weight_bytes(path):
    """All that the worker holds on the GPU just before it allocates the KV cache."""
    import torch

    from latentserve.runtime.worker.kv_cache import KvCache

    allocate = KvCache.allocate

    def log_and_allocate(cache, pages):
        Path(path).write_text(str(torch.cuda.memory_allocated()))
        allocate(cache, pages)

    KvCache.allocate = log_and_allocate


def log_reserved_memory(path):
    """What the worker holds on the GPU after each command."""
    import torch

    from latentserve.runtime.worker.controls import Controls

    handle = Controls.handle

    def handle_and_log(controls, command):
        outcome = handle(controls, command)
        Path(path).write_text(str(torch.cuda.memory_reserved()))
        return outcome

    Controls.handle = handle_and_log


def delay_side_stream():
    """All that may run on the side stream does, and starts late: a missing wait or a freed input then shows."""
    import torch

    from latentserve.models.layers import compressor, moe, residual, side_stream

    def late(work, *arguments):
        def after_a_pause():
            torch.cuda._sleep(2_000_000)  # cycles
            return work()

        return side_stream.beside(after_a_pause, *arguments)

    side_stream.MOST_TOKENS = 1 << 30
    compressor.beside = moe.beside = residual.beside = late
