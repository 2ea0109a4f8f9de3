"""`latentserve status`: what a running server is doing, from two readings of its counters."""

import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from latentserve.client import Client
from latentserve.errors import EngineError, RequestError
from latentserve.protocol import ExpertLoad, Load, Stats

from .heat_map import HeatMap
from .http_client import HttpServer, is_url
from .interruptible import run_interruptibly

ANSWER_SECONDS = 10
STALLED_SECONDS = 5  # no step is as long, unless it is a large one on the CPU
EXPERTS_SECONDS = 5  # between two questions about the experts' load
EXPERTS_WAIT_SECONDS = 2  # for the answer
BAR = 20


class Rates(NamedTuple):
    """Between two readings. None: there was nothing to measure."""

    seconds: float
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    steps_per_second: float
    first_token_ms: float | None  # mean TTFT
    inter_token_ms: float | None  # mean ITL


class Snapshot(NamedTuple):
    stats: Stats
    rates: Rates
    experts: ExpertLoad | None  # None: there are none, or the workers have not answered


def rates_between(before: Stats, after: Stats, seconds: float) -> Rates:
    def gained(counter: str) -> float:
        return max(0, getattr(after, counter) - getattr(before, counter))

    ttft = itl = None
    if gained("first_tokens"):
        ttft = gained("first_token_seconds") / gained("first_tokens") * 1e3
    if before.running and after.running and gained("steps") and gained("decoded_tokens"):  # idle time is no step's
        itl = seconds / gained("steps") * gained("decode_steps") / gained("decoded_tokens") * 1e3
    return Rates(
        seconds=seconds,
        prompt_tokens_per_second=gained("prompt_tokens") / seconds,
        generated_tokens_per_second=gained("generated_tokens") / seconds,
        steps_per_second=gained("steps") / seconds,
        first_token_ms=ttft,
        inter_token_ms=itl,
    )


class _Answer(msgspec.Struct):
    stats: Stats
    expert_load: ExpertLoad | None = None


class HttpClient:
    """The two methods of `Client` that are needed here, through `GET /stats`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.endpoint = url
        self._server = HttpServer(url, api_key)
        self._experts: ExpertLoad | None = None

    def stats(self, timeout: float) -> Stats:
        async def ask() -> _Answer | None:
            async with self._server.reaching(timeout) as session:
                return await self._server.get(session, "/stats", _Answer)

        if not (answer := run_interruptibly(ask())):
            raise EngineError(f"{self._server.root} has no /stats: it is not a latentserve server, or an older one")
        self._experts = answer.expert_load
        return answer.stats

    def expert_load(self, timeout: float) -> ExpertLoad | None:
        return self._experts


def _connect(args: Namespace) -> AbstractContextManager[Client | HttpClient]:
    if is_url(args.endpoint):
        return nullcontext(HttpClient(args.endpoint, args.api_key))
    if args.api_key:
        args.complain("--api-key is for an http:// address")
    return Client(args.endpoint, connect_timeout=ANSWER_SECONDS / 2)


def status(args: Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    with _connect(args) as client:
        readings = _readings(client, args.interval, args.watch)
        if args.json:
            for reading in readings:
                print(json.dumps(_as_json(reading, args.endpoint), indent=None if args.watch else 2), flush=True)
        elif args.watch and sys.stdout.isatty():
            # On a screen of its own, since redrawing in place leaves old copies behind when the window is resized.
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_view(reading, args.endpoint, console), refresh=True)
        else:
            for reading in readings:
                console.print(_view(reading, args.endpoint, console), end="")
                if args.watch:
                    console.line()


def _ask(client: Client | HttpClient) -> tuple[Stats, float]:
    try:
        return client.stats(timeout=ANSWER_SECONDS), time.monotonic()
    except TimeoutError:
        raise EngineError(f"the engine at {client.endpoint} does not answer; it may still be loading") from None


def _ask_experts(client: Client | HttpClient, stats: Stats) -> ExpertLoad | None:
    """This makes every worker wait for its GPU, and waits behind a stuck step."""
    try:
        load = client.expert_load(timeout=EXPERTS_WAIT_SECONDS) if stats.is_stepping else None
    except (TimeoutError, RequestError, EngineError):  # the next reading says what is wrong
        return None
    return load if load and load.experts else None


def _readings(client: Client | HttpClient, interval: float, watch: bool) -> Iterator[Snapshot | EngineError]:
    """One, or without end. A watch outlives the server that it first saw, and goes on with the next."""
    last: tuple[Stats, float] | None = _ask(client)
    experts = None
    asked = -math.inf  # when, for the experts' load
    while True:
        time.sleep(interval)
        try:
            stats, now = _ask(client)
        except EngineError as error:
            if not watch:
                raise
            last = None
            asked = -math.inf
            yield error
            continue
        if now - asked >= EXPERTS_SECONDS:
            experts = _ask_experts(client, stats)
            asked = now
        if last:
            yield Snapshot(stats, rates_between(last[0], stats, now - last[1]), experts)
        if not watch:
            return
        last = stats, now


def _state(stats: Stats) -> str:
    if stats.draining:
        return "draining"
    if stats.stalled_seconds > STALLED_SECONDS:
        return "stalled"
    if stats.asleep or stats.paused:
        return "asleep" if stats.asleep else "paused"
    return "busy" if stats.running or stats.waiting else "idle"


def _as_json(reading: Snapshot | EngineError, endpoint: str) -> dict[str, Any]:
    if isinstance(reading, EngineError):
        return {"endpoint": endpoint, "state": "unreachable", "reason": str(reading)}
    counters = {name: value for name, value in msgspec.to_builtins(reading.stats).items() if name not in ("id", "type")}
    experts = reading.experts and {"imbalance": reading.experts.imbalance, **msgspec.to_builtins(reading.experts)}
    measured = {"rates": reading.rates._asdict(), "expert_load": experts}
    return {"endpoint": endpoint, "state": _state(reading.stats), **counters, **measured}


def _view(reading: Snapshot | EngineError, endpoint: str, console: Console) -> RenderableType:
    if isinstance(reading, EngineError):
        return Text(f"{endpoint} is unreachable: {reading}", "red")
    stats, rates, experts = reading
    state = _state(stats)
    colour = {"busy": "green", "idle": "green", "stalled": "red"}.get(state, "yellow")
    if state == "stalled":
        state += f" for {stats.stalled_seconds:,.0f} s"
    latencies = ("to the first token (TTFT)", rates.first_token_ms), ("between tokens (ITL)", rates.inter_token_ms)
    drafts = f"; drafts give {stats.mean_accepted_length:.2f} tokens a step" if stats.mean_accepted_length > 1 else ""
    rows = {
        "model": f"{stats.model}, {stats.dtype} on {stats.device}, context {stats.max_model_len:,}",
        "layout": f"tp {stats.tp} x dp {len(stats.replicas)}, ep {stats.ep}{drafts}",
        "processes": _processes(stats),
        "tokens/s": f"{rates.generated_tokens_per_second:,.0f} generated, {rates.prompt_tokens_per_second:,.0f} "
        f"of prompts; {rates.steps_per_second:,.1f} steps/s",
        "latency": ", ".join(f"{ms:,.1f} ms {what}" for what, ms in latencies if ms is not None) or "-",
        "in all": f"{stats.generated_tokens:,} tokens generated, {stats.steps:,} steps, {stats.restarts} restarts",
    }
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for name, value in rows.items():
        facts.add_row(name, Text(value))
    title = Text.assemble((endpoint, "bold"), " is ", (state, f"bold {colour}"))
    view = Group(title, facts, "", _replicas(stats))
    return Group(view, "", HeatMap(experts, len(console.render_lines(view)) + 1)) if experts else view


def _processes(stats: Stats) -> str:
    """Each role with its pids, in the order of the ranks."""
    ordered = sorted(stats.processes, key=lambda process: process.rank)
    roles = dict.fromkeys(process.role for process in stats.processes)
    return ", ".join(" ".join([role, *(str(each.pid) for each in ordered if each.role == role)]) for role in roles)


def _replicas(stats: Stats) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in ("replica", "running", "waiting", "KV in use, cached", "", "of", "hits", "preempted"):
        table.add_column(title, justify="left" if "KV" in title else "right", no_wrap=True)
    loads: list[tuple[object, Load]] = list(enumerate(stats.replicas))
    if len(stats.replicas) > 1:
        loads.append(("all", stats))
    for name, load in loads:
        size = max(load.kv_tokens, 1)
        used, kept = (
            max(round(BAR * tokens / size), min(tokens, 1))  # a little is not nothing
            for tokens in (load.kv_tokens_in_use, load.kv_tokens_in_use + load.kv_tokens_cached)
        )
        table.add_row(
            str(name),
            f"{load.running:,}",
            f"{load.waiting:,}",
            Text.assemble(("#" * used, "cyan"), ("+" * (kept - used), "blue"), ("." * (BAR - kept), "dim")),
            f"{load.kv_tokens_in_use / size:.0%}",
            f"{size / 1e6:.1f}M" if size >= 1e6 else f"{size:,}",
            f"{load.cached_tokens / load.prompt_tokens:.0%}" if load.prompt_tokens else "-",
            f"{load.preemptions:,}",
        )
    return table
