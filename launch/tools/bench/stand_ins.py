"""The real scheduler and tokenizer, with workers that answer at once and have no model."""

import contextlib
import select
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
import zmq

from latentserve.errors import EngineError
from latentserve.launch.child import Child, Role
from latentserve.params import SamplingParams
from latentserve.protocol import Delta, Generate, Reply
from latentserve.runtime.lifeline import Event, Fatal, Listening, Ready
from latentserve.runtime.messages import (
    Allow,
    Header,
    Hello,
    Plan,
    Progress,
    Result,
    Scores,
    Submit,
    lossless_socket,
    packed_ids,
    reusing_encoder,
)
from latentserve.runtime.scheduler.scheduler import Scheduler
from latentserve.runtime.settings import Settings

PREFIX_TOKENS = 512
WARM_UP_STEPS = 150  # by then all rows are taken, and requests have begun to end
SILENCE_MS = 60_000
DRAFT_ACCEPTANCE = 0.55
MASK = b"the scheduler only passes it on"


class RequestMix(NamedTuple):
    """Ranges of lengths, in tokens. By default, those of the mixed row."""

    prompt: tuple[int, int] = (100, 1025)
    answer: tuple[int, int] = (100, 1025)
    shared_prefix: int = 0  # before every prompt
    requests: int | None = None  # that are open at any time; by default, one for each row
    grammars: int = 0  # the first requests have one


MIXED = RequestMix()


def answer(plan: Plan, replica: int, vocab_size: int, rng: np.random.Generator) -> bytes:
    """A worker's result, with random tokens."""
    rows, queries = plan.work.num_decodes, plan.header.queries
    samples = rows * queries + sum(chunk.sample for chunk in plan.work.chunks)
    tokens = rng.integers(vocab_size, size=samples, dtype=np.int32)
    accepted = rng.binomial(queries - 1, DRAFT_ACCEPTANCE, size=(rows, 1))
    tokens[: rows * queries].reshape(rows, queries)[np.arange(queries) > accepted] = -1
    result = Result(plan.header.step, replica, tokens.tobytes(), Scores(bytes(4 * samples)), Scores())
    return msgspec.msgpack.encode(result)


class BusyScheduler:
    """A scheduler in this process under a closed loop: a new request arrives for each that ends."""

    def __init__(self, settings: Settings, traffic: RequestMix = MIXED, waiting: int = 0, prefixes: int = 0) -> None:
        self._settings = settings
        self._traffic = traffic
        self._rng = np.random.default_rng(0)
        self._shared_prefix = self._rng.integers(settings.vocab_size, size=traffic.shared_prefix).tolist()
        self._submitted = 0
        # With prefixes the pool is about full, so that new pages evict old ones.
        row_tokens = traffic.shared_prefix + traffic.prompt[1] + (0 if prefixes else traffic.answer[1])
        pages = settings.max_running * settings.pages_for(row_tokens) + prefixes * settings.pages_for(PREFIX_TOKENS)
        self.scheduler = Scheduler(settings, pages)
        self._results: deque[list[bytes]] = deque()  # of the steps in flight
        self._planned: list[Header] = []  # since the last `headers`
        self.stalls = 0  # steps after which the workers had no forward pass to run until a mask was made
        self._encode = msgspec.msgpack.Encoder().encode
        self._encode_updates = reusing_encoder()
        self._decode = msgspec.msgpack.Decoder(Result).decode
        for _ in range(prefixes):
            self._submit(PREFIX_TOKENS, 1)
            self._step()
        self._arrive((traffic.requests or settings.layout.dp * settings.max_running) + waiting)
        self.step_ms(WARM_UP_STEPS)

    def headers(self, steps: int) -> list[Header]:
        """Of the next steps."""
        self._planned = []
        self.step_ms(steps)
        return self._planned

    def step_ms(self, steps: int) -> float:
        """The mean CPU time of a step."""
        total = 0.0
        for _ in range(steps):
            seconds, updates = self._step()
            total += seconds
            self._arrive(sum(update.finish_reason is not None for update in updates))
        return total / steps * 1e3

    def _step(self) -> tuple[float, list[Progress]]:
        """The scheduler loop's work for a step, less its sockets."""
        frames = self._results.popleft() if self._results else []
        updates = []
        steps = []
        start = time.thread_time()
        for frame in frames:
            updates += self.scheduler.commit(self._decode(frame))
        self._encode_updates(updates)
        if self._traffic.grammars:
            self.stalls += bool(frames) and not self._results
            for update in updates:
                if update.id <= self._traffic.grammars:
                    self.scheduler.allow(Allow(update.id, MASK))
            self.scheduler.masks()
        while plans := self.scheduler.plan():
            steps.append(plans)
            for plan in plans:
                self._encode(plan)
        seconds = time.thread_time() - start
        for plans in steps:
            self._planned.append(plans[0].header)
            vocab_size = self._settings.vocab_size
            self._results.append([answer(plan, at, vocab_size, self._rng) for at, plan in enumerate(plans)])
        return seconds, updates

    def _arrive(self, requests: int) -> None:
        for _ in range(requests):
            self._submit(
                *(int(self._rng.integers(*lengths)) for lengths in (self._traffic.prompt, self._traffic.answer))
            )

    def _submit(self, prompt_tokens: int, max_tokens: int) -> None:
        prompt = self._shared_prefix + self._rng.integers(self._settings.vocab_size, size=prompt_tokens).tolist()
        self._submitted += 1
        mask = MASK if self._submitted <= self._traffic.grammars else None
        params = SamplingParams(max_tokens=max_tokens)
        self.scheduler.submit(Submit(self._submitted, packed_ids(prompt), params, mask=mask))


class TextStreams:
    """A tokenizer process and a scheduler process. This process is their worker and their client."""

    def __init__(self, settings: Settings, tokenizer: psutil.Process, worker: zmq.Socket, client: zmq.Socket) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._worker = worker
        self._client = client
        self._rng = np.random.default_rng(0)

    def rates(self, streams: int, length: int) -> tuple[float, float]:
        """Tokens for each second of the tokenizer process's CPU time, and for each second on the clock."""
        decode_plan = msgspec.msgpack.Decoder(Plan).decode
        decode_replies = msgspec.msgpack.Decoder(list[Reply]).decode
        poller = zmq.Poller()
        poller.register(self._worker, zmq.POLLIN)
        poller.register(self._client, zmq.POLLIN)
        params = SamplingParams(max_tokens=length, ignore_eos=True)
        tokens = 0
        characters = 0
        cpu = cpu_seconds(self._tokenizer)
        start = time.perf_counter()
        for request in range(streams):
            self._client.send(msgspec.msgpack.encode(Generate(request, f"{request}", params=params, stream=True)))
        while tokens < streams * length:
            ready = dict(poller.poll(SILENCE_MS))
            if not ready:
                raise EngineError("the tokenizer or the scheduler has stopped answering")
            if self._worker in ready:
                self._worker.send(answer(decode_plan(self._worker.recv()), 0, self._settings.vocab_size, self._rng))
            for reply in decode_replies(self._client.recv()) if self._client in ready else ():
                if not isinstance(reply, Delta):
                    raise EngineError(f"cannot stream text from {self._settings.model}: {reply}")
                tokens += len(reply.token_ids)
                characters += len(reply.text)
        seconds = time.perf_counter() - start
        if not characters:
            raise EngineError("the streams had no text")
        return tokens / (cpu_seconds(self._tokenizer) - cpu), tokens / seconds


def _wait_for(child: Child, wanted: type[Event]) -> Event:
    while select.select([child], [], [], SILENCE_MS / 1e3)[0]:
        for event in child.read():
            if isinstance(event, Fatal):
                raise EngineError(event.reason)
            if isinstance(event, wanted):
                return event
    raise EngineError(f"{child} did not start")


@contextlib.contextmanager
def _running(settings: Settings, role: Role) -> Iterator[Child]:
    with contextlib.closing(Child(settings, role, 0)) as child:
        try:
            yield child
        finally:
            child.kill()
            child.process.wait()


@contextlib.contextmanager
def text_streams(settings: Settings) -> Iterator[TextStreams]:
    with contextlib.ExitStack() as cleanup:
        tokenizer = cleanup.enter_context(_running(settings, "tokenizer"))
        _wait_for(tokenizer, Listening)
        scheduler = cleanup.enter_context(_running(settings, "scheduler"))
        context = zmq.Context()
        cleanup.callback(context.destroy, linger=0)
        worker, client = (lossless_socket(context, zmq.DEALER) for _ in range(2))
        worker.connect(settings.steps_address)
        client.connect(settings.endpoint)
        worker.send(msgspec.msgpack.encode(Hello(0, settings.max_running * settings.pages_for(settings.max_model_len))))
        tokenizer.send(_wait_for(scheduler, Ready))
        yield TextStreams(settings, psutil.Process(tokenizer.pid), worker, client)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads."""
    times = process.cpu_times()
    return times.user + times.system
