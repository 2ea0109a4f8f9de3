"""The log line that a busy engine writes now and then."""

import logging
import time

from latentserve.protocol import Load

INTERVAL_SECONDS = 10

logger = logging.getLogger(__name__)


class ThroughputLog:
    """The scheduler feeds it at each of the supervisor's pings, twice a second, so a step pays nothing for it."""

    def __init__(self, drafts: bool) -> None:
        self._drafts = drafts
        self._before = Load()  # at the start of the interval
        self._since: float | None = None

    def update(self, replicas: list[Load]) -> None:
        load = Load(**{name: sum(getattr(each, name) for each in replicas) for name in Load.__struct_fields__})
        now = time.monotonic()
        before = self._before
        moved = load.prompt_tokens > before.prompt_tokens or load.generated_tokens > before.generated_tokens
        if self._since is None or not (moved or load.running or load.waiting):
            self._since = now  # idle time does not dilute the next line's rates
        elif now - self._since >= INTERVAL_SECONDS:
            self._log(load, now - self._since)
            self._before = load
            self._since = now

    def _log(self, load: Load, seconds: float) -> None:
        before = self._before
        figures = {
            "prompt_tokens_per_second": (load.prompt_tokens - before.prompt_tokens) / seconds,
            "generated_tokens_per_second": (load.generated_tokens - before.generated_tokens) / seconds,
            "running": load.running,
            "waiting": load.waiting,
            "kv_usage": load.kv_tokens_in_use / max(load.kv_tokens, 1),
            # Since the start: a prompt counts when it arrives, and its hits perhaps many intervals later.
            "prefix_cache_hit_rate": load.cached_tokens / max(load.prompt_tokens, 1),
        }
        line = (
            "prompt {prompt_tokens_per_second:,.1f} tok/s, generated {generated_tokens_per_second:,.1f} tok/s, "
            "running {running}, waiting {waiting}, KV cache {kv_usage:.1%}, "
            "prefix cache hits {prefix_cache_hit_rate:.1%}"
        )
        if self._drafts and (steps := load.decode_steps - before.decode_steps):
            figures["accepted_length"] = (load.decoded_tokens - before.decoded_tokens) / steps
            line += ", accepted length {accepted_length:.2f}"
        rounded = {name: round(value, 4) for name, value in figures.items()}
        logger.info(line.format(**figures), extra={"figures": rounded})
