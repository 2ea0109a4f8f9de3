"""Times what a trainer asks of rollouts: groups of samples, logprobs after the filters, and routed experts.

python scripts/bench_rollouts.py v2-lite. The model is one of `bench`'s, with dummy weights.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from latentserve import Engine, SamplingParams
from latentserve.launch.tools.bench.checkpoints import CONFIGS

GROUP = 8
REPEATS = 3


def best_seconds(engine: Engine, count: int, length: int, **fields: Any) -> float:
    """For a batch of random prompts, none of which is cached."""
    rng = random.Random(0)
    prompts = [rng.choices(range(engine.stats().vocab_size), k=length) for _ in range(count)]
    params = SamplingParams(ignore_eos=True, logprobs=0, seed=0, **fields)
    times = []
    for _ in range(REPEATS):
        engine.flush_cache()
        start = time.perf_counter()
        engine.generate_batch(prompts, params)
        times.append(time.perf_counter() - start)
    return min(times)


def compare(what: str, seconds: float, against: str, baseline: float) -> None:
    print(f"{what}: {seconds:.3f} s, {seconds / baseline:.3f} times the {baseline:.3f} s {against}", flush=True)


def measure(folder: str, prompts: int, length: int) -> None:
    options: dict[str, Any] = {"load_format": "dummy", "max_model_len": 2 * length, "quiet": True}
    first_tokens: dict[str, Any] = {"count": prompts, "length": length, "max_tokens": 1}
    decode: dict[str, Any] = {"count": 2 * prompts, "length": length // 16, "max_tokens": length // 8, "top_p": 0.9}
    with Engine(folder, **options) as engine:
        prefill_seconds = best_seconds(engine, **first_tokens)
        compare(f"first tokens, n {GROUP}", best_seconds(engine, **first_tokens, n=GROUP), "of n 1", prefill_seconds)
        decode_seconds = best_seconds(engine, **decode)
        for after in ("temperature", "filters"):
            seconds = best_seconds(engine, **decode, logprobs_after=after)
            compare(f"decode, logprobs after {after}", seconds, "without", decode_seconds)
    with Engine(folder, return_routed_experts=True, **options) as engine:
        for name, batch, baseline in (
            ("first tokens", first_tokens, prefill_seconds),
            ("decode", decode, decode_seconds),
        ):
            compare(f"{name}, routed experts", best_seconds(engine, **batch, routed_experts=True), "without", baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--length", type=int, default=1024)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[args.model]))
        measure(folder, args.prompts, args.length)


if __name__ == "__main__":
    main()
