"""Starts an engine on a checkpoint that is not in the page cache, and compares what the disk served with its size.

python scripts/bench_loading.py FOLDER --tp 8 [--device cpu]. The folder must be on a disk, not in /dev/shm.
"""

import argparse
import os
import time
from pathlib import Path

import psutil

from latentserve import Engine


def evict(file: Path) -> None:
    """From the page cache. It needs no root, and leaves other files there."""
    with file.open("rb") as opened:
        os.fsync(opened)
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    files = list(args.folder.glob("*.safetensors"))
    if not files:
        parser.error(f"{args.folder} has no safetensors files")
    for file in files:
        evict(file)
    sizes = {"max_running": 1, "max_step_tokens": 64, "kv_tokens": 1024, "max_model_len": 512}
    start = time.perf_counter()
    with Engine(args.folder, tp=args.tp, dp=args.dp, device=args.device, dtype="bfloat16", **sizes) as engine:
        seconds = time.perf_counter() - start
        workers = [psutil.Process(each.pid).io_counters() for each in engine.stats().processes if each.role == "worker"]
    stored = sum(file.stat().st_size for file in files)
    print(f"{len(workers)} workers were ready after {seconds:.0f} s")
    print(f"the checkpoint has {stored / 1e9:.2f} GB")
    print(f"they asked for {sum(each.read_chars for each in workers) / 1e9:.2f} GB")
    print(f"the disk served {sum(each.read_bytes for each in workers) / 1e9:.2f} GB, with any libraries not yet cached")


if __name__ == "__main__":
    main()
