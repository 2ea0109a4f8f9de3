"""A client's commands to a warm worker. All ranks get them in the same order, between the same two steps."""

from collections.abc import Callable
from pathlib import Path

from latentserve import protocol
from latentserve.errors import RequestError
from latentserve.models.loading.checkpoint import Checkpoint
from latentserve.protocol import Done, ExpertLoad
from latentserve.runtime.lifeline import Event
from latentserve.runtime.messages import Command, Outcome
from latentserve.runtime.settings import Settings

from .profiler import Profiler
from .sleep import Sleeper
from .updates import Updates
from .worker import Worker

NEED_WEIGHTS = protocol.UpdateWeights | protocol.BeginUpdate | protocol.RebalanceExperts
NOT_IN_AN_UPDATE = protocol.Sleep | protocol.Wake | protocol.RebalanceExperts


class Controls:
    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        rank: int,
        pages: int,
        report: Callable[[Event], None],
        open_weights: Callable[[str], Checkpoint] = lambda folder: Checkpoint(Path(folder)),
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._rank = rank
        self._profiler = Profiler(rank)
        self._updates = Updates(worker, settings, rank, report, open_weights)
        self._sleeper = Sleeper(worker, settings, rank, pages, self._updates.is_required)
        if settings.reload:
            self._updates.reload(settings.reload)

    def handle(self, command: Command) -> Outcome:
        done = Done(command.id)
        outcome = Outcome(id=command.id, rank=self._rank, done=done)
        try:
            self._check(command.action)
            self._do(command, done)
        except RequestError as error:
            outcome.refusal = str(error)
            outcome.code = error.code
        self._worker.model.collectives.line_up()
        outcome.asleep = self._sleeper.asleep
        outcome.weights = self._updates.state(outcome.asleep)
        return outcome

    def _check(self, action: protocol.WorkerCommand) -> None:
        if self._sleeper.weights_asleep and isinstance(action, NEED_WEIGHTS):
            raise RequestError("it is asleep; wake it first, or only its weights", field="engine")
        if self._updates.is_open and isinstance(action, NOT_IN_AN_UPDATE):
            raise RequestError("an update of the weights is open", "busy", field="engine")
        if self._settings.deterministic and isinstance(action, protocol.RebalanceExperts):
            raise RequestError("moving experts would change the sums that --deterministic keeps", field="engine")

    def _do(self, command: Command, done: Done) -> None:
        match action := command.action:
            case protocol.StartProfile():
                self._profiler.start(action.folder)
            case protocol.StopProfile():
                done.files = [self._profiler.stop()]
            case protocol.UpdateWeights():
                self._updates.from_folder(action, command.client)
            case protocol.BeginUpdate():
                self._updates.begin(command.client, action.weight_version, action.partial)
            case protocol.SendWeights():
                self._updates.receive(action, command.client)
            case protocol.EndUpdate():
                self._updates.end(action.failure, command.client)
            case protocol.JoinGroup():
                self._updates.join(action)
            case protocol.LeaveGroup():
                self._updates.leave(action.name)
            case protocol.Sleep():
                self._sleeper.sleep(action.weights)
                if action.weights == "drop":
                    self._updates.drop()
            case protocol.Wake():
                self._sleeper.wake(action.weights, action.cache)
            case protocol.GetExpertLoad():
                done.load = ExpertLoad(*(table.tolist() for table in self._worker.eplb.load()))
            case protocol.RebalanceExperts():
                done.moved = self._worker.eplb.rebalance()
