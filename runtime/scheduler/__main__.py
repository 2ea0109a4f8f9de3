"""The scheduler's sockets. The loop never waits for a worker, so it answers while they are stuck or starting."""

import gc

import msgspec
import zmq

from latentserve._secret import guard_listener
from latentserve.protocol import (
    BeginUpdate,
    Done,
    FlushCache,
    GetExpertLoad,
    Pause,
    Resume,
    Sleep,
    UpdateWeights,
    WorkerCommand,
)
from latentserve.runtime.lifeline import Lifeline, Listening, Ping, Pulse, Ready, Restart
from latentserve.runtime.messages import (
    Allow,
    AskLoad,
    Cancel,
    Command,
    Hello,
    LoadReport,
    Outcome,
    Progress,
    Result,
    Submit,
    lossless_socket,
    readable,
    reusing_encoder,
)
from latentserve.runtime.settings import StateSlots
from latentserve.runtime.throughput import ThroughputLog

from .scheduler import Scheduler

# A flood of arrivals must not keep the workers waiting.
REQUESTS_PER_TURN = 256
BYTES_PER_TURN = 1 << 20
RESTARTING = "engine: the workers were restarted"
SCHEDULERS_OWN = Pause | Resume | FlushCache  # the workers only confirm these
QUICK = SCHEDULERS_OWN | GetExpertLoad


def _without_workers(command: Command, rank: int) -> Outcome:
    if isinstance(command.action, SCHEDULERS_OWN):
        return Outcome(command.id, rank, done=Done(command.id))
    return Outcome(command.id, rank, RESTARTING, code="unavailable")


class SchedulerLoop:
    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline = lifeline
        self._settings = lifeline.settings
        self._context = zmq.Context()
        self._scheduler = Scheduler(self._settings, pages=0)
        self._throughput = ThroughputLog(drafts=self._settings.draft_tokens > 0)
        self._tokenizer = lossless_socket(self._context, zmq.DEALER)
        self._tokenizer.connect(self._settings.requests_address)
        self._poller = zmq.Poller()
        self._poller.register(self._tokenizer, zmq.POLLIN)
        self._poller.register(lifeline.fileno(), zmq.POLLIN)
        self._encode = msgspec.msgpack.Encoder().encode
        self._encode_updates = reusing_encoder()
        self._decode_request = msgspec.msgpack.Decoder(Submit | Allow | Cancel | AskLoad | Command).decode
        self._decode_answer = msgspec.msgpack.Decoder(Result | Outcome | Hello).decode
        self._updates: list[Progress | LoadReport | Outcome] = []
        self._owed: dict[tuple[int, int], tuple[Command, int]] = {}  # by its id and rank; with the step before it
        self._await_workers()

    def run(self) -> None:
        # A full collection walks every request and its pages, and nothing here leaves cycles behind.
        gc.set_threshold(50_000, 50, 1000)
        link = self._lifeline.fileno()
        while True:
            ready = dict(self._poller.poll(self._scheduler.retry_ms))
            while readable(self._workers):
                self._from_worker(self._workers.recv(), self._workers.recv())
            if link in ready and not self._from_supervisor():
                return
            self._from_tokenizer()
            if self._updates:
                self._tokenizer.send(self._encode_updates(self._updates))
                self._updates.clear()
            while by_replica := self._scheduler.masks() or self._scheduler.plan():
                frames = [None if message is None else self._encode(message) for message in by_replica]
                for peer, hello in self._hellos.items():
                    if frame := frames[hello.rank // self._settings.layout.tp]:
                        self._to_worker(peer, frame)

    def _await_workers(self) -> None:
        """Each set of workers has an address of its own, so nothing of the last set can come late."""
        self._updates += self._scheduler.halt()
        self._scheduler.asleep = False
        self._scheduler.weights_whole = True
        self._hellos: dict[bytes, Hello] = {}
        self._workers = lossless_socket(self._context, zmq.ROUTER)
        self._workers.bind(self._settings.steps_address)
        if self._settings.node and (host := self._settings.node.listen_host):
            guard_listener(self._workers)
            self._workers.bind(f"tcp://{host}:*")
            self._lifeline.send(Listening(self._workers.getsockopt_string(zmq.LAST_ENDPOINT)))
        self._poller.register(self._workers, zmq.POLLIN)

    def _resume(self) -> None:
        self._updates += self._scheduler.resume(self._pages(), self._states())

    def _states(self) -> StateSlots | None:
        """The ranks agree on the counts. Rank 0 has the largest share of the heads."""
        return min(self._hellos.values(), key=lambda hello: hello.rank).states

    def _pages(self) -> int:
        return min(hello.pages for hello in self._hellos.values())

    def _to_worker(self, peer: bytes, frame: bytes) -> None:
        self._workers.send(peer, zmq.SNDMORE)
        self._workers.send(frame)

    def _from_worker(self, peer: bytes, frame: bytes) -> None:
        settings = self._settings
        match self._decode_answer(frame):
            case Result() as result:
                self._updates += self._scheduler.commit(result)
            case Outcome() as outcome:
                del self._owed[outcome.id, outcome.rank]
                self._updates.append(outcome)
                if not self._owed:  # a wake can be refused, so the workers have the last word
                    self._scheduler.asleep = outcome.asleep
                    self._scheduler.weights_whole = not outcome.weights or outcome.weights.status == "ready"
            case Hello() as hello:
                self._hellos[peer] = hello
                if len(self._hellos) == settings.workers:
                    tokens = self._pages() * settings.page_size
                    context = min(tokens, settings.max_model_len)
                    self._lifeline.send(Ready(tokens, context, restarts=settings.restarts, states=self._states()))
                    if not settings.restarts:  # later, the supervisor first checks what the workers have loaded
                        self._resume()

    def _from_supervisor(self) -> bool:
        """False once it is gone."""
        match self._lifeline.receive():
            case None:
                return False
            case Ping():
                step = self._scheduler.awaited_step
                slow = [  # a step is excused only by a slow command that runs before it
                    command.id
                    for command, before in self._owed.values()
                    if step is None or (before < step and not isinstance(command.action, QUICK))
                ]
                self._lifeline.send(Pulse(step, min(slow, default=None)))
                self._throughput.update(self._scheduler.load())
            case Restart(restarts):
                self._settings = msgspec.structs.replace(self._settings, restarts=restarts)
                self._updates += [_without_workers(command, rank) for (_, rank), (command, _) in self._owed.items()]
                self._owed.clear()
                self._poller.unregister(self._workers)
                self._workers.close(linger=0)
                self._await_workers()
            case Ready():
                self._resume()
        return True

    def _from_tokenizer(self) -> None:
        scheduler = self._scheduler
        size = 0
        for _ in range(REQUESTS_PER_TURN):
            if size > BYTES_PER_TURN or not readable(self._tokenizer):
                return
            size += len(frame := self._tokenizer.recv())
            match self._decode_request(frame):
                case Submit() as submit:
                    self._updates += scheduler.submit(submit)
                case Allow() as allow:
                    scheduler.allow(allow)
                case Cancel(request_id):
                    scheduler.cancel(request_id)
                case AskLoad():
                    self._updates.append(self._load_report())
                case Command() as command if scheduler.halted:
                    if isinstance(command.action, SCHEDULERS_OWN):
                        self._prepare_for(command.action)
                    self._updates += [_without_workers(command, rank) for rank in range(self._settings.workers)]
                case Command() as command:
                    self._prepare_for(command.action)
                    for peer, hello in self._hellos.items():
                        self._owed[command.id, hello.rank] = command, scheduler.last_step
                        self._to_worker(peer, frame)

    def _load_report(self) -> LoadReport:
        scheduler = self._scheduler
        return LoadReport(
            replicas=scheduler.load(),
            steps=scheduler.steps,
            restarts=self._settings.restarts,
            stalled_seconds=scheduler.stalled_seconds,
            paused=scheduler.paused,
            asleep=scheduler.asleep,
        )

    def _prepare_for(self, action: WorkerCommand) -> None:
        """Workers get every command, even those with nothing to do: their answers follow the steps in flight."""
        if isinstance(action, Pause | Resume):
            self._scheduler.paused = isinstance(action, Pause)
        if isinstance(action, FlushCache | UpdateWeights | BeginUpdate | Sleep):
            self._scheduler.forget_kv()
        if isinstance(action, UpdateWeights | BeginUpdate):
            self._scheduler.weights_whole = False
        if isinstance(action, Sleep):
            self._scheduler.asleep = True


if __name__ == "__main__":
    lifeline = Lifeline()
    lifeline.run(lambda: SchedulerLoop(lifeline).run())
