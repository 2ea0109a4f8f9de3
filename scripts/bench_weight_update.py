"""Times updates of a whole model from a trainer's tensors. The GPU must hold the model twice.

python scripts/bench_weight_update.py v2-lite [--via cuda-ipc]. The model is one of `bench`'s, with dummy weights.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from latentserve import Engine, SamplingParams, WeightSender
from latentserve.launch.tools.bench.shapes import CONFIGS
from latentserve.parallel.collectives import Collectives
from latentserve.runtime.worker.assembly import assemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--via", default="cuda-ipc", choices=["cuda-ipc", "broadcast", "files"])
    parser.add_argument("--bucket-mib", type=int, nargs="+", default=[256])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[args.model]))
        measure(folder, args)


def measure(folder: str, args: argparse.Namespace) -> None:
    sizes = {"kv_tokens": 4096, "max_running": 2, "max_step_tokens": 64, "max_model_len": 256}
    with Engine(folder, load_format="dummy", no_cuda_graphs=True, quiet=True, **sizes) as engine:
        settings = engine._supervisor.settings
        model, _ = assemble(settings, Collectives(settings.layout), torch.device("meta"))
        tensors = {
            name: torch.empty(shape, dtype=torch.bfloat16, device=settings.device).normal_(len(shape) == 1, 0.02)
            for name, shape in model.weights.shapes.items()
        }
        gigabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e9

        def logprobs() -> list[float] | None:
            return engine.generate([1, 2, 3], SamplingParams(max_tokens=2, temperature=0, logprobs=0)).logprobs

        dummy = logprobs()
        for mib in args.bucket_mib:
            with WeightSender(engine, args.via, bucket_bytes=mib << 20) as sender:
                for _ in range(3):
                    start = time.perf_counter()
                    sender.send(tensors)
                    seconds = time.perf_counter() - start
                    print(f"{gigabytes:.1f} GB in {len(tensors)} tensors, buckets of {mib} MiB: {seconds:.2f} s")
        if logprobs() == dummy:
            raise SystemExit("the update changed nothing")


if __name__ == "__main__":
    main()
