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
    ("preemptions", "preemptions", "Requests that lost their pages to older ones"),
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

    def __init__(self, name: str, meaning: str) -> None:
        self._name = f"{PREFIX}{name}_seconds"
        self._meaning = meaning
        self._counts = [0] * (len(SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(SECONDS, seconds)] += times
        self._sum += seconds * times

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip([*map(str, SECONDS), "+Inf"], itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics(Collector):
    def __init__(self) -> None:
        self.first_token = _Histogram("time_to_first_token", "From a request's arrival to a sample's first token")
        self.inter_token = _Histogram("inter_token_latency", "Between a sample's tokens")
        self.duration = _Histogram("request_duration", "From a request's arrival to a sample's last token")
        self.responses = Counter[tuple[str, int]]()  # by route and status

    def collect(self) -> Iterator[Metric]:
        for histogram in (self.first_token, self.inter_token, self.duration):
            yield from histogram.collect()
        responses = CounterMetricFamily(PREFIX + "http_responses", "Responses", labels=["route", "status"])
        for (route, status), count in self.responses.items():
            responses.add_metric([route, str(status)], count)
        yield responses

    def render(self, stats: Stats | None, imbalance: float | None) -> bytes:
        return generate_latest(_Snapshot(stats, imbalance)) + generate_latest(self)


class SampleClock:
    """Times one sample's deltas. Tokens that come together share the wait for them."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._latest: float | None = None

    def note(self, delta: Delta) -> None:
        now = time.monotonic()
        if count := len(delta.token_ids):
            if self._latest is None:
                self._metrics.first_token.observe(now - self._arrival)
            else:
                self._metrics.inter_token.observe((now - self._latest) / count, count)
            self._latest = now
        if delta.finish_reason:
            self._metrics.duration.observe(now - self._arrival)
