"""Prometheus metrics: the engine's counters at each scrape, and latencies as this process sees them."""

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from latentserve.protocol import Delta, Stats

PREFIX = "latentserve_"
SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7)]
TOKENS = [float(digit * 10**power) for power in range(7) for digit in (1, 2, 5)]

# Name, field of `Load`, meaning.
REPLICA_GAUGES = (
    ("requests_running", "running", "Samples that hold a row"),
    ("requests_waiting", "waiting", "Samples in the queue"),
    ("kv_tokens", "kv_tokens", "The KV cache's size"),
    ("kv_tokens_in_use", "kv_tokens_in_use", "KV cache held by running requests"),
    ("kv_tokens_cached", "kv_tokens_cached", "KV cache kept for later requests"),
)
REPLICA_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of prompts"),
    ("prefix_hit_tokens", "cached_tokens", "Prompt tokens that were found in the prefix cache"),
    ("generated_tokens", "generated_tokens", "Tokens generated"),
    ("preemptions", "preemptions", "Samples that gave up their row or pages, to be recomputed"),
    ("decode_steps", "decode_steps", "Decode steps, once for each request in them"),
)


class _Snapshot(Collector):
    def __init__(self, stats: Stats | None, imbalance: float | None) -> None:
        self._stats = stats
        self._imbalance = imbalance

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        yield GaugeMetricFamily(PREFIX + "up", "Whether the engine answered this scrape", int(stats is not None))
        if stats is None:
            return
        yield CounterMetricFamily(PREFIX + "steps", "Steps completed", stats.steps)
        yield CounterMetricFamily(PREFIX + "restarts", "Restarts of the workers", stats.restarts)
        yield GaugeMetricFamily(PREFIX + "stalled_seconds", "Age of the oldest step in flight", stats.stalled_seconds)
        yield GaugeMetricFamily(PREFIX + "paused", "Whether a client has paused the engine", stats.paused)
        yield GaugeMetricFamily(PREFIX + "asleep", "Whether the engine has given back its GPUs' memory", stats.asleep)
        if self._imbalance is not None:
            meaning = "The busiest expert group's tokens over the mean; 1 is even"
            yield GaugeMetricFamily(PREFIX + "expert_imbalance", meaning, self._imbalance)

        def by_replica(
            kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, values: list[int]
        ) -> Metric:
            family = kind(PREFIX + name, meaning, labels=["replica"])
            for replica, value in enumerate(values):
                family.add_metric([str(replica)], value)
            return family

        for kind, table in ((GaugeMetricFamily, REPLICA_GAUGES), (CounterMetricFamily, REPLICA_COUNTERS)):
            for name, field, meaning in table:
                yield by_replica(kind, name, meaning, [getattr(load, field) for load in stats.replicas])
        accepted = [load.decoded_tokens - load.decode_steps for load in stats.replicas]
        yield by_replica(CounterMetricFamily, "accepted_draft_tokens", "Drafts that were kept", accepted)


class _Histogram(Collector):
    """The library's own takes two locks and walks its buckets for each value, and we have one for each token."""

    def __init__(self, name: str, meaning: str, bounds: list[float] = SECONDS) -> None:
        self._name = PREFIX + name
        self._meaning = meaning
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics(Collector):
    def __init__(self) -> None:
        self.queue = _Histogram("request_queue_time_seconds", "A sample's wait for a row")
        self.first_token = _Histogram("time_to_first_token_seconds", "From a request's arrival to a first token")
        self.inter_token = _Histogram("inter_token_latency_seconds", "Between a sample's tokens")
        self.duration = _Histogram("request_duration_seconds", "From a request's arrival to a sample's last token")
        self.prompt_length = _Histogram("request_prompt_tokens", "Of a finished sample's prompt", TOKENS)
        self.answer_length = _Histogram("request_generated_tokens", "Of a finished sample", TOKENS)
        self.finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))  # samples
        self.responses = Counter[tuple[str, int]]()  # by route and status

    def collect(self) -> Iterator[Metric]:
        for each in vars(self).values():
            if isinstance(each, _Histogram):
                yield from each.collect()
        finished = CounterMetricFamily(PREFIX + "requests_finished", "Samples that ended", labels=["finish_reason"])
        for reason, count in self.finished.items():
            finished.add_metric([reason], count)
        yield finished
        responses = CounterMetricFamily(PREFIX + "http_responses", "Responses", labels=["route", "status"])
        for (route, status), count in self.responses.items():
            responses.add_metric([route, str(status)], count)
        yield responses

    def render(self, stats: Stats | None, imbalance: float | None) -> bytes:
        return generate_latest(_Snapshot(stats, imbalance)) + generate_latest(self)


class SampleMeter:
    """Measures one sample by its deltas. Tokens that come together share the wait for them."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._latest = arrival
        self.first: Delta | None = None  # it has the prompt's figures
        self.first_token_seconds: float | None = None
        self.generated = 0
        self.finish_reason: str | None = None

    def note(self, delta: Delta) -> None:
        metrics = self._metrics
        now = time.monotonic()
        if self.first is None:
            self.first = delta
            metrics.queue.observe(delta.queue_seconds)
        if count := len(delta.token_ids):
            if self.generated:
                metrics.inter_token.observe((now - self._latest) / count, count)
            else:
                self.first_token_seconds = now - self._arrival
                metrics.first_token.observe(self.first_token_seconds)
            self._latest = now
            self.generated += count
        if delta.finish_reason:
            metrics.duration.observe(now - self._arrival)
            metrics.prompt_length.observe(self.first.prompt_tokens)
            metrics.answer_length.observe(self.generated)
            self.end(delta.finish_reason)

    def end(self, reason: str) -> None:
        if self.finish_reason is None:
            self.finish_reason = reason
            self._metrics.finished[reason] += 1
