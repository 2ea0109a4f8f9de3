"""Clients' commands on their way to the workers, until every rank has answered."""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace

from latentserve.errors import ErrorCode, RequestError
from latentserve.protocol import Done, GetExpertLoad, Refused, WorkerCommand
from latentserve.runtime.messages import Command, Outcome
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

    def waiting_clients(self) -> set[bytes]:
        return {client for sent in self._sent.values() for client, _ in sent.askers}

    def open(self, client: bytes, action: WorkerCommand) -> list[Command]:
        """What to send. Anyone may ask for the experts' load, so those who ask together share one command."""
        is_load = isinstance(action, GetExpertLoad)
        if not is_load and not self._settings.allow_admin:
            raise RequestError("this needs a server started with --allow-admin")
        if is_load and (sent := self._sent.get(self._load_command)):
            if len(sent.askers) >= MOST_ASKERS:
                raise RequestError(f"{MOST_ASKERS} requests wait for the experts' load already", "busy", field="engine")
            sent.askers.append((client, action.id))
            return []
        if len(self._sent) >= MOST_ASKERS:
            raise RequestError(f"{MOST_ASKERS} commands wait for the workers already", "busy", field="engine")
        command = Command(next(self._ids), action)
        self._sent[command.id] = _Sent([(client, action.id)])
        self._load_command = command.id if is_load else -1  # a later asker must see what this command does
        return [command]

    def note(self, outcome: Outcome) -> list[tuple[bytes, Done | Refused]]:
        """The replies, once this is the last rank's."""
        sent = self._sent[outcome.id]
        sent.outcomes.append(outcome)
        if len(sent.outcomes) < self._settings.workers:
            return []
        del self._sent[outcome.id]
        sent.outcomes.sort(key=lambda each: each.rank)
        reply: Done | Refused
        if errors := [error_from_engine(each.refusal, each.code) for each in sent.outcomes if each.refusal]:
            reply = Refused.of(0, errors[0])
        else:
            results = [each.done for each in sent.outcomes if each.done]
            reply = replace(results[0], files=[file for result in results for file in result.files])
        return [(client, replace(reply, id=request_id)) for client, request_id in sent.askers]
