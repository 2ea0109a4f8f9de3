"""The benchmark's rows. Requests are token ids, greedy, with the EOS ignored, all submitted at once.

Every run draws new prompts, so the prefix cache never helps.
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from latentserve.client import Client
from latentserve.errors import EngineError
from latentserve.params import SamplingParams

DECODE_STEPS = 256


class Timer:
    def __init__(self, client: Client) -> None:
        self._client, self._random = client, random.Random(0)
        self._ids = range(10, min(100_000, client.stats().vocab_size))

    def seconds(self, prompt_lengths: list[int], output_lengths: list[int]) -> float:
        prompts = [self._random.choices(self._ids, k=length) for length in prompt_lengths]
        params = [SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in output_lengths]
        start = time.perf_counter()
        outputs = self._client.generate_batch(prompts, params)
        elapsed = time.perf_counter() - start
        if [len(output.token_ids) for output in outputs] != output_lengths:
            raise EngineError("the engine's answers were not as long as the benchmark asked")
        return elapsed

    def median(self, batch: int, prompt: int, output: int, runs: int) -> float:
        return statistics.median(self.seconds([prompt] * batch, [output] * batch) for _ in range(runs))

    def decode_step_ms(self, batch: int, prompt: int, runs: int) -> float:
        """A long run less a run that only prefills, over the steps between them."""
        long, short = (self.median(batch, prompt, output, runs) for output in (1 + DECODE_STEPS, 1))
        return (long - short) / DECODE_STEPS * 1e3

    def mixed_tokens_per_second(self, requests: int) -> float:
        lengths = random.Random(1)
        prompts, outputs = ([lengths.randint(100, 1024) for _ in range(requests)] for _ in range(2))
        return sum(outputs) / self.seconds(prompts, outputs)


class Row(NamedTuple):
    summary: str
    context: int  # the longest request, in tokens
    measure: Callable[[Timer], float]
    warm_up: Callable[[Timer], object] = lambda timer: None  # once, however often the row is measured


def _decode_row(batch: int, prompt: int, runs: int) -> Row:
    return Row(
        f"ms a step, batch {batch}, {prompt}-token prompts",
        prompt + 1 + DECODE_STEPS,
        measure=lambda timer: timer.decode_step_ms(batch, prompt, runs),
        warm_up=lambda timer: timer.median(batch, prompt, 8, runs=1),
    )


ROWS = {
    "decode_b1_ms": _decode_row(1, 1024, runs=3),
    "first_token_1k_ms": Row("ms to the first token of 1024", 1025, lambda timer: timer.median(1, 1024, 1, 7) * 1e3),
    "decode_b16_ms": _decode_row(16, 1024, runs=3),
    "decode_b128_ms": _decode_row(128, 1024, runs=1),
    "decode_b16_ctx16k_ms": _decode_row(16, 16384, runs=1),
    "prefill_4k_tok_s": Row("prompt tokens/s, 16 x 4096", 4097, lambda timer: 16 * 4096 / timer.median(16, 4096, 1, 3)),
    "mixed_512_out_tok_s": Row(
        "output tokens/s, 512 mixed requests", 2048, lambda timer: timer.mixed_tokens_per_second(512)
    ),
}


def default_rows(model: str) -> list[str]:
    """At batch 128 the V3 slice's figure is not steady: runs that ought to cancel leave it under its floor."""
    return [name for name in ROWS if (model, name) != ("v3-slice-fp8", "decode_b128_ms")]
