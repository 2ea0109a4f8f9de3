"""New weights, written in place so that the graphs stay valid. Every rank keeps the same account of them.

There is no room for a second copy, so an update that fails cannot be undone. What it has written is then *stale*, as
is what `sleep` has dropped, and no step runs until later updates have replaced all of that.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from latentserve import protocol
from latentserve.errors import EngineError, RequestError
from latentserve.models.families.registry import read_config
from latentserve.models.loading.checkpoint import Checkpoint, checkpoint_stamps, some_of
from latentserve.models.loading.encoding import CALIBRATED, as_the_model_stores
from latentserve.models.loading.same_model import first_difference
from latentserve.models.loading.weights import Copy
from latentserve.runtime.lifeline import Event, WeightsChanged
from latentserve.runtime.messages import WeightState
from latentserve.runtime.settings import Reload, Settings

from .agreement import on_all_ranks, synchronize
from .buckets import Buckets
from .worker import Worker


def next_version(version: str) -> str:
    """7 gives 8, `best` gives `best+1`, and that gives `best+2`."""
    counted = re.fullmatch(r"(.*\+|)([0-9]{1,18})", version)
    return f"{counted[1]}{int(counted[2]) + 1}" if counted else f"{version}+1"


@dataclass
class _Update:
    client: bytes
    version: str
    partial: bool
    announced: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    cleanup: ExitStack = field(default_factory=ExitStack)


class Updates:
    def __init__(
        self,
        worker: Worker,
        settings: Settings,
        rank: int,
        report: Callable[[Event], None],
        open_folder: Callable[[str], Checkpoint],
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._report = report if rank == 0 else lambda _: None
        self._open_folder = open_folder
        self._model = worker.model
        self._weights = weights = worker.model.weights
        self._buckets = Buckets(settings, rank, weights.device, open_folder)
        self._copies = defaultdict[str, list[Copy]](list)
        for copy in weights.copies:
            self._copies[copy.name].append(copy)
        self._version = protocol.FIRST_WEIGHT_VERSION
        self._update: _Update | None = None
        self._stale: set[str] = set()
        self._failure = ""  # that made tensors stale

    @property
    def is_open(self) -> bool:
        return self._update is not None

    def state(self, asleep: bool) -> WeightState:
        if self._update or not self._stale:
            return WeightState(self._version, "updating" if self._update else "ready")
        cause = self._failure or "sleep has dropped them"
        problem = f"{cause}; nothing runs until an update has brought {some_of(sorted(self._stale))}"
        return WeightState(
            self._version, "failed" if self._failure else "dropped", problem if self._failure or not asleep else ""
        )

    def is_required(self, name: str) -> bool:
        """Whether a whole update must bring it. A trainer has no MTP layer and calibrates no scales."""
        return not self._is_ignorable(name) and not CALIBRATED.fullmatch(name)

    def drop(self) -> None:
        self._stale.update(filter(self.is_required, self._weights.shapes))

    def reload(self, reload: Reload) -> None:
        """After a restart."""
        try:
            self.from_folder(protocol.UpdateWeights(0, reload.folder, weight_version=reload.version), b"")
        except RequestError as error:
            raise EngineError(f"cannot load version {reload.version} again: {error}") from None

    def from_folder(self, action: protocol.UpdateWeights, client: bytes) -> None:
        self.begin(client, action.weight_version, action.partial)
        with self._failing() as update:
            with on_all_ranks(self._model, "weights"):
                folder = Path(action.folder)
                stamps = checkpoint_stamps(folder)
                checkpoint = self._checked(self._open_folder(action.folder))
                if not action.partial:
                    checkpoint.require(filter(self.is_required, self._weights.shapes))
                self._check_config(folder)
            self._write(update, checkpoint)
            with on_all_ranks(self._model, "weights"):
                if checkpoint_stamps(folder) != stamps:
                    raise EngineError(f"{folder} was written to while it was read")
            self._commit(update, None if action.partial else Reload(os.path.abspath(folder), update.version, stamps))

    def begin(self, client: bytes, version: str | None, partial: bool) -> None:
        if self._update and self._update.client != client:
            raise RequestError(f"another client's update, to {self._update.version}, is open", "busy", field="weights")
        if self._update:
            self._fail(self._update, "its client began another")
        self._update = _Update(client, version or next_version(self._version), partial)
        self._update.cleanup.callback(self._buckets.unmap)

    def receive(self, action: protocol.SendWeights, client: bytes) -> None:
        self._check_owner(client)
        with self._failing() as update:
            with on_all_ranks(self._model, "weights"):
                bucket = self._checked(self._buckets.receive(action))
            if action.is_announcement:
                return update.announced.update(bucket.headers)
            if update.announced and not update.written:
                self._check_whole(update, update.announced)
            self._write(update, bucket)

    def end(self, failure: str | None, client: bytes) -> None:
        if failure is None:
            self._check_owner(client)
            with self._failing() as update:
                self._check_whole(update, update.written)
                self._commit(update, None)
        elif self._update and self._update.client == client:
            self._fail(self._update, failure)

    def join(self, action: protocol.JoinGroup) -> None:
        try:
            with on_all_ranks(self._model, "group"):
                self._buckets.join(action)
        except RequestError:
            self.leave(action.name)
            raise

    def leave(self, name: str) -> None:
        self._buckets.leave(name)

    def _is_ignorable(self, name: str) -> bool:
        return any(rule.fullmatch(name) for rule in self._weights.ignored)

    def _check_owner(self, client: bytes) -> None:
        if not self._update or self._update.client != client:
            raise RequestError("this client has no open update: it failed, or the workers restarted", field="weights")

    def _checked(self, source: Checkpoint) -> Checkpoint:
        checkpoint = as_the_model_stores(source, self._weights)
        checkpoint.check(self._weights, partial=True)
        return checkpoint

    def _check_whole(self, update: _Update, names: set[str]) -> None:
        if update.partial:
            return
        if missing := [name for name in self._weights.shapes if name not in names and self.is_required(name)]:
            raise RequestError(f"the update is not partial, and lacks {some_of(missing)}", field="weights")

    def _check_config(self, folder: Path) -> None:
        """Weights that were trained with other settings would run under the old ones, with no error."""
        if (folder / "config.json").exists():
            _, theirs = read_config(folder, self._settings.hf_overrides)
            if changed := first_difference(self._model.config, theirs):
                raise EngineError(f"{folder / 'config.json'} has another {changed} than the running model")

    def _write(self, update: _Update, source: Checkpoint) -> None:
        names = [name for name in source.headers if name in self._weights.shapes]
        if names and not update.written:
            update.cleanup.enter_context(self._worker.eplb.as_loaded())
        update.written.update(names)
        threads = min(8, len(os.sched_getaffinity(0)))
        with on_all_ranks(self._model, "weights"):
            synchronize(self._weights.device)  # the loader has streams of its own
            source.write([copy for name in names for copy in self._copies.get(name, ())], threads)
            synchronize(self._weights.device)  # the trainer may now change its tensors

    def _commit(self, update: _Update, reload: Reload | None) -> None:
        with on_all_ranks(self._model, "weights"):
            for derive in self._weights.after_load:
                derive()
        update.cleanup.close()
        self._update = None
        self._version = update.version
        self._stale -= update.written
        if not self._stale:
            self._failure = ""
        self._report(WeightsChanged(reload))

    @contextmanager
    def _failing(self) -> Iterator[_Update]:
        """A refusal, on which all ranks have agreed, ends the open update."""
        update = self._update
        assert update
        try:
            yield update
        except RequestError as error:
            self._fail(update, error.reason)
            raise

    def _fail(self, update: _Update, reason: str) -> None:
        update.cleanup.close()
        self._update = None
        if mixed := [name for name in update.written if not self._is_ignorable(name)]:
            self._stale.update(mixed)
            self._failure = f"the update to version {update.version} failed halfway ({reason})"
