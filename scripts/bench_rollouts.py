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
from latentserve.launch.tools.bench.shapes import CONFIGS

GROUP = 8
REPEATS = 3


def timed(engine: Engine, count: int, length: int, **fields: Any) -> float:
    """For a batch of random prompts, none of which is cached."""
    rng = random.Random(0)
    prompts = [rng.choices(range(engine.stats().vocab_size), k=length) for _ in range(count)]
    engine.flush_cache()
    start = time.perf_counter()
    engine.generate_batch(prompts, SamplingParams(ignore_eos=True, logprobs=0, seed=0, **fields))
    return time.perf_counter() - start


def in_turns(engine: Engine, batches: dict[str, dict[str, Any]]) -> dict[str, list[float]]:
    """So that all meet the same noise. The first round only warms up."""
    rounds = [{name: timed(engine, **batch) for name, batch in batches.items()} for _ in range(1 + REPEATS)]
    return {name: [each[name] for each in rounds[1:]] for name in batches}


def measure(folder: str, prompts: int, length: int) -> None:
    options: dict[str, Any] = {"load_format": "dummy", "max_model_len": 2 * length, "quiet": True}
    plain: dict[str, dict[str, Any]] = {
        "first tokens": {"count": prompts, "length": length, "max_tokens": 1},
        "decode": {"count": 2 * prompts, "length": length // 16, "max_tokens": length // 8, "top_p": 0.9},
    }
    batches = plain | {f"first tokens, n {GROUP}": plain["first tokens"] | {"n": GROUP}}
    for after in ("temperature", "filters"):
        batches[f"decode, logprobs after {after}"] = plain["decode"] | {"logprobs_after": after}
    with Engine(folder, **options) as engine:
        times = in_turns(engine, batches)
    routed = {f"{name}, routed experts": batch | {"routed_experts": True} for name, batch in plain.items()}
    with Engine(folder, return_routed_experts=True, **options) as engine:
        times |= in_turns(engine, routed)
    for name, seconds in times.items():
        ratio = min(seconds) / min(times[name.partition(",")[0]])
        print(f"{name}: {min(seconds):.3f} to {max(seconds):.3f} s, at best {ratio:.3f} times the plain batch")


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
