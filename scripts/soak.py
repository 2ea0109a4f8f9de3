"""Mixed requests from many clients against the demo model, with aborts, disconnects and worker kills.

Each answer is checked against the number's spelling. The clients speak the wire protocol, so that they see
every message. Then come the costly neighbours of neighbours.py. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import psutil
import zmq
import zmq.asyncio
from neighbours import check_neighbours

from latentserve import Delta, Engine, SamplingParams, Stats
from latentserve.demo import draw_number, in_words
from latentserve.protocol import Abort, Generate, GetStats, Reply

SILENCE_SECONDS = 300
ABORTS = 0.1  # a share of the requests
LONG = 0.1  # a share of the requests
DISCONNECTS = 0.02  # a share of a client's rounds
KV_TOKENS = 640  # too few for all rows, so requests are preempted
MOST_GROWTH_MIB = 10
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(list[Reply]).decode


@dataclass
class Case:
    request: Generate
    answer: str  # the whole text, unless max_tokens or an abort cuts it short
    abort_after: int | None  # replies
    deltas: list[Delta] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return sum(delta.finish_reason is not None for delta in self.deltas) == self.request.params.n

    def check(self) -> str:
        """Returns how it ended."""
        params = self.request.params
        for index in range(params.n):
            deltas = [delta for delta in self.deltas if delta.index == index]
            text = "".join(delta.text for delta in deltas)
            reason = deltas[-1].finish_reason
            tokens = sum(len(delta.token_ids) for delta in deltas)
            assert reason and not any(delta.finish_reason for delta in deltas[:-1]), self
            if params.ignore_eos:  # what follows the answer has no right value
                text = text[: len(self.answer)]
            whole = reason == "stop" or (params.ignore_eos and reason == "length")
            assert text == self.answer if whole else self.answer.startswith(text), self
            assert reason != "length" or tokens == params.max_tokens, self
            assert reason != "abort" or self.abort_after is not None, self
            assert params.logprobs is None or sum(len(delta.logprobs or ()) for delta in deltas) == tokens, self
            if params.prompt_logprobs is not None and reason != "abort":
                assert len(deltas[0].prompt_logprobs or ()) == deltas[0].prompt_tokens - 1, self
        return "aborted" if any(delta.finish_reason == "abort" for delta in self.deltas) else "right"


def draw_case(rng: random.Random, request_id: int, numbers: list[int]) -> Case:
    number = rng.choice(numbers)
    params = SamplingParams(
        max_tokens=rng.choice([40, 40, 40, 4, 0]),
        n=rng.choice([1, 1, 1, 1, 2]),
        stop=rng.choice([None, None, None, " thousand"]),
        logprobs=rng.choice([None, None, 0, 3]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        **rng.choice([{"temperature": 0}, {"temperature": 0.5, "top_p": 0.1}]),  # both take the likeliest token
    )
    if rng.random() < LONG:
        params = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True)
    request = Generate(request_id, str(number), params=params, stream=rng.random() < 0.6)
    if rng.random() < 0.2:
        request.prompt = None
        request.messages = [{"role": "user", "content": str(number)}]
    answer = in_words(number).partition(" thousand")[0] if params.stop else in_words(number)
    return Case(request, answer, rng.randrange(1 + 4 * request.stream) if rng.random() < ABORTS else None)


class Soak:
    def __init__(self, engine: Engine, args: argparse.Namespace) -> None:
        self._engine = engine
        self._args = args
        self._context = zmq.asyncio.Context()
        self._sent = 0
        self.endings: Counter[str] = Counter()
        self.memory: list[dict[str, float]] = []  # MiB by role, before each kill and at the end
        self.pauses: list[float] = []
        # The model gets a rare number wrong. Those are found on the quiet engine and left out.
        rng = random.Random(args.seed)
        drawn = [draw_number(rng, held_out=False) for _ in range(args.requests // 5)]
        outputs = engine.generate_batch(map(str, drawn), SamplingParams(temperature=0, max_tokens=40))
        self._numbers = [number for number, out in zip(drawn, outputs, strict=True) if out.text == in_words(number)]
        print(f"alone, the model spells {len(self._numbers)} of {len(drawn)} numbers right", flush=True)
        assert len(self._numbers) > 0.98 * len(drawn)

    async def run(self) -> Stats:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._kill_workers())
            for client in range(self._args.clients):
                tasks.create_task(self._client(random.Random(f"{self._args.seed} {client}")))
        async with asyncio.timeout(SILENCE_SECONDS):
            while (stats := await self._stats()).running or stats.waiting or stats.stalled_seconds:
                await asyncio.sleep(0.1)
        self._note_memory(stats)
        return stats

    async def _client(self, rng: random.Random) -> None:
        while self._sent < self._args.requests:
            with self._context.socket(zmq.DEALER) as socket:
                socket.linger = socket.rcvhwm = 0
                socket.connect(self._engine.endpoint)
                while self._sent < self._args.requests and await self._round(socket, rng):
                    pass

    async def _round(self, socket: zmq.asyncio.Socket, rng: random.Random) -> bool:
        """A few requests at once. False: the client vanishes in the middle of them."""
        ids = range(self._sent, min(self._sent + rng.randint(1, 4), self._args.requests))
        cases = {each: draw_case(rng, each, self._numbers) for each in ids}
        self._sent = ids.stop
        for case in cases.values():
            await socket.send(encode(case.request))
        vanishing = rng.random() < DISCONNECTS
        checked = False
        while not checked:
            for case in cases.values():
                if case.abort_after == len(case.deltas):
                    await socket.send(encode(Abort(case.request.id)))
            if all(case.done for case in cases.values()) and ids:
                await socket.send(encode(GetStats(-2)))  # a message too many would come before its answer
                ids = range(0)
            for reply in await self._replies(socket):
                if isinstance(reply, Stats):
                    checked = True
                else:
                    assert isinstance(reply, Delta) and not cases[reply.id].done, reply
                    cases[reply.id].deltas.append(reply)
            if vanishing:
                break
        self.endings.update(case.check() if case.done else "disconnected" for case in cases.values())
        return not vanishing

    @staticmethod
    async def _replies(socket: zmq.asyncio.Socket) -> list[Reply]:
        async with asyncio.timeout(SILENCE_SECONDS):
            while not (replies := decode(await socket.recv())):
                pass
        return replies

    async def _kill_workers(self) -> None:
        rng = random.Random(self._args.seed)
        kills = self._args.kills
        for kill in range(1, kills + 1):
            while self._sent < self._args.requests * kill / (kills + 1):
                await asyncio.sleep(0.05)
            self._note_memory(stats := await self._stats())
            os.kill(rng.choice([each.pid for each in stats.processes if each.role == "worker"]), signal.SIGKILL)
            killed = time.monotonic()
            while (stats := await self._stats()).restarts < kill:
                await asyncio.sleep(0.05)
            while (await self._stats()).steps == stats.steps and self._sent < self._args.requests:
                await asyncio.sleep(0.05)
            self.pauses.append(time.monotonic() - killed)
            print(f"kill {kill}: steps again after {self.pauses[-1]:.1f} s; so far {dict(self.endings)}", flush=True)

    async def _stats(self) -> Stats:
        return await asyncio.to_thread(self._engine.stats, timeout=SILENCE_SECONDS)

    def _note_memory(self, stats: Stats) -> None:
        pids = {"launcher": os.getpid()} | {each.role: each.pid for each in stats.processes}
        self.memory.append({role: psutil.Process(pid).memory_info().rss / 2**20 for role, pid in pids.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("requests", 10_000), ("clients", 50), ("kills", 10), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", default="cpu", help="default: cpu; on cuda the two workers may share a GPU")
    parser.add_argument("--no-neighbours", action="store_true", help="leave out the costly neighbours")
    args = parser.parse_args()
    start = time.monotonic()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    sizes = {"dp": 2, "kv_tokens": KV_TOKENS, "page_size": 2, "max_restarts": args.kills}
    with Engine("demo", device=args.device, dtype="float32", share_gpu=True, quiet=True, **sizes) as engine:
        soak = Soak(engine, args)
        before = engine.stats()
        stats = asyncio.run(soak.run())

    print(f"{soak.endings.total()} requests in {time.monotonic() - start:.0f} s: {dict(soak.endings)}")
    totals = ("restarts", "preemptions", "cached_tokens", "generated_tokens")
    print(", ".join(f"{name} {getattr(stats, name) - getattr(before, name)}" for name in totals))
    problems = [f"{stats.kv_tokens_in_use} KV tokens are still in use"] * bool(stats.kv_tokens_in_use)
    if stats.preemptions == before.preemptions:
        problems.append("no request was preempted")
    if stats.restarts != args.kills:
        problems.append(f"{stats.restarts} restarts for {args.kills} kills")
    for role in soak.memory[0]:
        sizes_mib = [sample[role] for sample in soak.memory]
        print(f"{role:>10} MiB: {' '.join(f'{size:.0f}' for size in sizes_mib)}")
        if sizes_mib[-1] - sizes_mib[0] > MOST_GROWTH_MIB:
            problems.append(f"the {role}'s memory grew")
    if not args.no_neighbours:
        problems += check_neighbours(args.device)
    if problems:
        sys.exit("; ".join(problems))
    print("passed")


if __name__ == "__main__":
    main()
