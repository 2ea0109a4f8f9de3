"""The benchmark's rows. Requests are token ids, greedy, with the EOS ignored, all submitted at once.

Every run draws new prompts, so the prefix cache helps only the rows that send a prompt again on purpose.
"""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from latentserve.client import Client
from latentserve.errors import EngineError
from latentserve.params import SamplingParams
from latentserve.runtime.settings import Settings

from .dp_steps import TRAFFIC
from .gpu_idle import idle_share, trace_traffic
from .stand_ins import RequestMix

DECODE_STEPS = 256
CACHED_DECODE_STEPS = 128
CACHED_SHORT_RUN = 9  # output tokens of the run that is subtracted
WARM_UP_TOKENS = 8
SPECIAL_IDS = 10  # prompts leave out the lowest ids
LAST_ID = 100_000


class Timer:
    """A row's requests are those of all dp replicas. One rank alone runs its own replica's share, rounded up."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._random = random.Random(0)
        self._replicas = settings.layout.dp // settings.replicas  # that each real one stands for
        # Without its all-reduce, a rank embeds the ids of other shards as zeros, and they would all route alike.
        held = settings.layout.vocabulary(settings.vocab_size) if settings.one_rank else range(settings.vocab_size)
        self._ids = held[SPECIAL_IDS:LAST_ID] or held

    def ttft_ms(self, prompt: int, runs: int) -> float:
        return self._median_seconds(1, prompt, 1, runs) * 1e3

    def turn_ttft_ms(self, history: int, turn: int, runs: int) -> float:
        """A new turn after a history that is in the prefix cache."""
        cached = self._draw(history)
        self._seconds([cached], [1])
        return statistics.median(self._seconds([cached + self._draw(turn)], [1]) for _ in range(runs)) * 1e3

    def warm_up_decode(self, batch: int, prompt: int) -> None:
        self._median_seconds(batch, prompt, WARM_UP_TOKENS, runs=1)

    def itl_ms(self, batch: int, prompt: int, runs: int) -> float:
        """A long run less a run that only prefills, over the steps between them."""
        long = self._median_seconds(batch, prompt, 1 + DECODE_STEPS, runs)
        short = self._median_seconds(batch, prompt, 1, runs)
        return (long - short) / DECODE_STEPS * 1e3

    def cached_itl_ms(self, batch: int, prompt: int, runs: int) -> float:
        """A long run less a short one of the same cached prompts, so that no prefill disturbs the subtraction."""
        prompts = self._draw_batch(batch, prompt)

        def seconds(output: int) -> float:
            return self._seconds(prompts, [output] * len(prompts))

        seconds(WARM_UP_TOKENS)
        gaps = [seconds(CACHED_SHORT_RUN + CACHED_DECODE_STEPS) - seconds(CACHED_SHORT_RUN) for _ in range(runs)]
        return statistics.median(gaps) / CACHED_DECODE_STEPS * 1e3

    def prefill_tokens_per_second(self, batch: int, prompt: int, runs: int) -> float:
        return self._replicas * self._share(batch) * prompt / self._median_seconds(batch, prompt, 1, runs)

    def mixed_tokens_per_second(self, requests: int) -> float:
        lengths = random.Random(1)
        prompts = [lengths.randint(100, 1024) for _ in range(requests)][:: self._replicas]
        outputs = [lengths.randint(100, 1024) for _ in range(requests)][:: self._replicas]
        return self._replicas * sum(outputs) / self._seconds(list(map(self._draw, prompts)), outputs)

    def gpu_idle_percent(self, traffic: RequestMix) -> float:
        assert traffic.requests
        trace = asyncio.run(trace_traffic(self._client.endpoint, traffic, self._share(traffic.requests), self._draw))
        return 100 * idle_share(trace)

    def _share(self, requests: int) -> int:
        return math.ceil(requests / self._replicas)

    def _draw(self, tokens: int) -> list[int]:
        return self._random.choices(self._ids, k=tokens)

    def _draw_batch(self, batch: int, tokens: int) -> list[list[int]]:
        return [self._draw(tokens) for _ in range(self._share(batch))]

    def _median_seconds(self, batch: int, prompt: int, output: int, runs: int) -> float:
        outputs = [output] * self._share(batch)
        return statistics.median(self._seconds(self._draw_batch(batch, prompt), outputs) for _ in range(runs))

    def _seconds(self, prompts: list[list[int]], output_lengths: list[int]) -> float:
        params = [SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in output_lengths]
        start = time.perf_counter()
        outputs = self._client.generate_batch(prompts, params)
        elapsed = time.perf_counter() - start
        if [len(output.token_ids) for output in outputs] != output_lengths:
            raise EngineError("the engine's answers were not as long as the benchmark asked")
        return elapsed


class Row(NamedTuple):
    summary: str
    context: int  # the longest request, in tokens
    measure: Callable[[Timer], float]
    warm_up: Callable[[Timer], object] = lambda timer: None  # once, however often the row is measured
    batch: int = 1  # requests that must run at once: in waves, a step would seem to take several times as long
    needs_prefix_cache: bool = False
    needs_gpu: bool = False

    def obstacle(self, settings: Settings, max_model_len: int, kv_tokens: int) -> str | None:
        """Why an engine with this context, and `kv_tokens` on each replica, cannot measure the row."""
        if self.needs_gpu and settings.device != "cuda":
            return "needs a GPU"
        if self.context > max_model_len:
            return f"needs a context of {self.context} tokens"
        if self.needs_prefix_cache and not settings.prefix_cache:
            return "needs the prefix cache"
        rows = math.ceil(self.batch / settings.layout.dp)
        if rows > settings.max_running:
            return f"needs --max-running {rows}"
        pages = settings.pages_for(self.context) + 1  # admission keeps a spare page for each running request
        if (needed := rows * pages * settings.page_size) > kv_tokens:
            return f"needs {needed:,} KV tokens a replica"
        return None


def _ttft_row(prompt: int, runs: int) -> Row:
    return Row(f"TTFT, {prompt}-token prompt", prompt + 1, lambda timer: timer.ttft_ms(prompt, runs))


def _decode_row(batch: int, prompt: int, runs: int) -> Row:
    return Row(
        summary=f"ITL, batch {batch}, {prompt}-token prompts",
        context=prompt + 1 + DECODE_STEPS,
        measure=lambda timer: timer.itl_ms(batch, prompt, runs),
        warm_up=lambda timer: timer.warm_up_decode(batch, prompt),
        batch=batch,
    )


def _cached_decode_row(batch: int, prompt: int) -> Row:
    return Row(
        summary=f"ITL, batch {batch}, cached {prompt}-token prompts",
        context=prompt + CACHED_SHORT_RUN + CACHED_DECODE_STEPS,
        measure=lambda timer: timer.cached_itl_ms(batch, prompt, runs=3),
        batch=batch,
        needs_prefix_cache=True,
    )


def _idle_row(traffic: RequestMix) -> Row:
    return Row(
        summary=f"% of the time that the GPU is idle, {traffic.requests} open requests",
        context=traffic.shared_prefix + traffic.prompt[1] + traffic.answer[1],
        measure=lambda timer: timer.gpu_idle_percent(traffic),
        needs_gpu=True,
    )


ROWS = {
    "decode_b1_ms": _decode_row(1, 1024, runs=3),
    "first_token_1k_ms": _ttft_row(1024, runs=7),
    "decode_b16_ms": _decode_row(16, 1024, runs=3),
    "decode_b128_ms": _decode_row(128, 1024, runs=1),
    "decode_b16_ctx16k_ms": _decode_row(16, 16384, runs=1),
    "prefill_4k_tok_s": Row(
        "prompt tokens/s, 16 x 4096", 4097, lambda timer: timer.prefill_tokens_per_second(16, 4096, runs=3)
    ),
    "mixed_512_out_tok_s": Row(
        "output tokens/s, 512 mixed requests", 2048, lambda timer: timer.mixed_tokens_per_second(512)
    ),
    "decode_b4_ctx3k_ms": _cached_decode_row(4, 3000),
    "decode_b48_ctx3k_ms": _cached_decode_row(48, 3000),
    "decode_b1_ctx2k_ms": _cached_decode_row(1, 2048),
    "decode_b1_ctx32k_ms": _cached_decode_row(1, 32000),
    "decode_b1_ctx128k_ms": _cached_decode_row(1, 131072),
    "first_token_100_ms": _ttft_row(100, runs=7),
    "first_token_3k_ms": _ttft_row(3000, runs=5),
    "first_token_32k_ms": _ttft_row(32000, runs=3),
    "turn_32k_plus_300_ms": Row(
        summary="TTFT, 300 tokens after a cached 32000",
        context=32301,
        measure=lambda timer: timer.turn_ttft_ms(32000, 300, runs=5),
        needs_prefix_cache=True,
    ),
}
# Only when asked for: the profiler can leave a worker's launches slower.
IDLE_ROWS = {f"idle_{name}_percent": _idle_row(traffic) for name, traffic in TRAFFIC.items()}
# At batch 128 the slice's figure is not steady: runs that ought to cancel leave it under its floor.
SLICE_ROWS = [
    "decode_b1_ms",
    "first_token_1k_ms",
    "decode_b16_ms",
    "decode_b16_ctx16k_ms",
    "prefill_4k_tok_s",
    "mixed_512_out_tok_s",
]


def default_rows(model: str) -> list[str]:
    return SLICE_ROWS if model == "v3-slice-fp8" else list(ROWS)
