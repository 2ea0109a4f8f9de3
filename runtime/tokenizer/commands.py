"""Clients' commands on their way to the workers, until every rank has answered."""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace

from latentserve.errors import ErrorCode, RequestError
from latentserve.protocol import (
    FIRST_WEIGHT_VERSION,
    BeginUpdate,
    Done,
    EndUpdate,
    GetExpertLoad,
    JoinGroup,
    LeaveGroup,
    Refused,
    WorkerCommand,
)
from latentserve.runtime.messages import Command, Outcome, WeightState
from latentserve.runtime.settings import Settings

MOST_ASKERS = 1024


def error_from_engine(text: str, code: ErrorCode) -> RequestError:
    """The scheduler and the workers send an error as one text, `FIELD: REASON`."""
    field, colon, reason = text.partition(": ")
    return RequestError(reason, code, field=field) if colon and field.isidentifier() else RequestError(text, code)


@dataclass
class _Sent:
    askers: list[tuple[bytes, int]] = field(default_factory=list)  # a client and its id
    outcomes: list[Outcome] = field(default_factory=list)


class Commands:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ids = itertools.count()
        self._sent: dict[int, _Sent] = {}
        self._load_command = -1
        self.weights = WeightState(FIRST_WEIGHT_VERSION)  # it changes in step with the scheduler's `Progress`
        # By trainer, what undoes its open update (under None) and its groups (by name), should it go away.
        self.trainers: dict[bytes, dict[str | None, WorkerCommand]] = {}

    def waiting_clients(self) -> set[bytes]:
        return {client for sent in self._sent.values() for client, _ in sent.askers}

    def check_admin(self) -> None:
        if not self._settings.allow_admin:
            raise RequestError("this needs a server started with --allow-admin")

    def open(self, client: bytes, action: WorkerCommand) -> list[Command]:
        """What to send. Anyone may ask for the experts' load, so those who ask together share one command."""
        is_load = isinstance(action, GetExpertLoad)
        if not is_load:
            self.check_admin()
        if is_load and (sent := self._sent.get(self._load_command)):
            if len(sent.askers) >= MOST_ASKERS:
                raise RequestError(f"{MOST_ASKERS} requests wait for the experts' load already", "busy", field="engine")
            sent.askers.append((client, action.id))
            return []
        self._follow_trainer(client, action)
        return [self._command(client, action, [(client, action.id)])]

    def forget(self, client: bytes) -> list[Command]:
        """The client is gone."""
        return [self._command(client, action, []) for action in self.trainers.pop(client, {}).values()]

    def _command(self, client: bytes, action: WorkerCommand, askers: list[tuple[bytes, int]]) -> Command:
        command = Command(next(self._ids), action, client)
        self._sent[command.id] = _Sent(askers)
        # A later asker of the load must see what any other command does.
        self._load_command = command.id if isinstance(action, GetExpertLoad) else -1
        return command

    def _follow_trainer(self, client: bytes, action: WorkerCommand) -> None:
        undoing = self.trainers.pop(client, {})
        match action:
            case BeginUpdate():
                undoing[None] = EndUpdate(0, failure="the trainer has gone")
            case EndUpdate():
                undoing.pop(None, None)
            case JoinGroup():
                undoing[action.name] = LeaveGroup(0, action.name)
            case LeaveGroup():
                undoing.pop(action.name, None)
        if undoing:
            self.trainers[client] = undoing

    def note(self, outcome: Outcome) -> list[tuple[bytes, Done | Refused]]:
        """The replies, once this is the last rank's."""
        sent = self._sent[outcome.id]
        sent.outcomes.append(outcome)
        if len(sent.outcomes) < self._settings.workers:
            return []
        del self._sent[outcome.id]
        sent.outcomes.sort(key=lambda each: each.rank)
        self.weights = sent.outcomes[0].weights or self.weights
        reply: Done | Refused
        if errors := [error_from_engine(each.refusal, each.code) for each in sent.outcomes if each.refusal]:
            reply = Refused.of(0, errors[0])
        else:
            results = [each.done for each in sent.outcomes if each.done]
            reply = replace(results[0], files=[file for result in results for file in result.files])
        return [(client, replace(reply, id=request_id)) for client, request_id in sent.askers]
