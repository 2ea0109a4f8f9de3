"""Open requests, between clients' frames and the scheduler's messages. It holds no socket."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from latentserve.errors import RequestError
from latentserve.protocol import Abort, AbortAll, Consult, Delta, Done, Generate, GetStats, Load, Refused, Reply, Stats
from latentserve.runtime.lifeline import Ready
from latentserve.runtime.messages import (
    Allow,
    AskLoad,
    Cancel,
    Command,
    LoadReport,
    Outcome,
    Progress,
    Submit,
    WeightState,
)
from latentserve.runtime.request_log import MAX_TEXT
from latentserve.runtime.settings import Settings

from .commands import Commands, error_from_engine
from .frames import FrameHead, read_request
from .grammar_quota import GrammarQuota
from .guide import Guide
from .masks import MaskMaker, Masks
from .open_request import OpenRequest, log_ending, new_record
from .prepare import Prepared, Preparer, is_quick
from .quota import Quota
from .relay import relay_id
from .sample import Sample
from .validation import check_caller, check_samples
from .vocabulary import Mask

T = TypeVar("T")

MAX_QUEUED_TOKENS = 1 << 27  # of four bytes: prompts, and as much memory of other kinds
LOGPROB_WEIGHT = 4  # in those, one of the best logprobs that an unstreamed sample has gathered

logger = logging.getLogger(__package__)


def _as_refusal(error: BaseException) -> RequestError:
    """Whatever goes wrong with a request is that request's failure alone."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, RecursionError):
        return RequestError("it is nested too deeply", field="request")
    logger.error("a request failed", exc_info=error)
    return RequestError(f"the server failed on it with a {type(error).__name__}", "failed", field="request")


class Frontend:
    """Calls leave their messages in `to_clients` and `to_scheduler`, for the caller to send.

    `wake` is called when work beside the loop (a long text, a grammar, masks) has left messages there too.
    A panic in a Rust library is no `Exception`, so it is `BaseException` that fails a request.
    """

    def __init__(self, settings: Settings, preparer: Preparer, ready: Ready, wake: Callable[[], None]) -> None:
        self._settings = settings
        self._preparer = preparer
        self._wake = wake
        self._relay = relay_id(settings)
        self._commands = Commands(settings)
        self._ready = ready
        self.ready = ready
        self.draining = False
        self.to_clients: defaultdict[bytes, list[Reply]] = defaultdict(list)
        self.to_scheduler: list[Submit | Allow | Cancel | AskLoad | Command] = []
        self.requests: dict[bytes, dict[int, OpenRequest]] = {}  # by client and its id; none is empty
        self._next_sample = 0  # the scheduler never sees a client's id
        self._samples: dict[int, tuple[Sample, OpenRequest]] = {}
        self._guides: dict[int, Guide] = {}  # of the samples that have masks
        self._mask_maker = MaskMaker(self._samples.__contains__, self._masks_made)
        self._sample_quota = Quota(settings.max_queue, "samples (--max-queue)")
        self._token_quota = Quota(MAX_QUEUED_TOKENS, "tokens of prompts, parameters and logprobs")
        self._grammar_quota = GrammarQuota()
        self._first_tokens = 0
        self._first_token_seconds = 0.0
        # One question is with the scheduler at a time. Those who come meanwhile share the next.
        self._awaiting_stats: list[tuple[bytes, int]] = []
        self._asking_stats: list[tuple[bytes, int]] = []

    @property
    def ready(self) -> Ready:
        return self._ready

    @ready.setter
    def ready(self, ready: Ready) -> None:
        if ready.restarts != self._ready.restarts:
            self._commands.weights = WeightState(ready.weight_version)
        self._ready = ready
        self._preparer.model.context = ready.max_model_len

    def watched_clients(self) -> set[bytes]:
        """Those whose going away must be noticed."""
        return {*self.requests, *self._commands.trainers}

    def waiting_clients(self) -> set[bytes]:
        askers = (client for client, _ in (*self._awaiting_stats, *self._asking_stats))
        return {*self.requests, *askers, *self._commands.waiting_clients()}

    def from_client(self, client: bytes, frame: bytes) -> None:
        request = None
        try:
            match request := read_request(frame):
                case Generate() | Consult() | FrameHead():
                    self._open(client, request, frame)
                case Abort():
                    if entry := self.requests.get(client, {}).get(request.id):
                        self._abort(entry)
                case AbortAll():
                    self._commands.check_admin()
                    for each in [each for entries in self.requests.values() for each in entries.values()]:
                        self._abort(each)
                    self.to_clients[client].append(Done(request.id))
                case GetStats():
                    self._asking_stats.append((client, request.id))
                    self._ask_load()
                case Refused():
                    self.refuse_unopened(client, request.id, request.as_error())
                case _:
                    self.to_scheduler += self._commands.open(client, request)
        except BaseException as error:
            self.refuse_unopened(client, request.id if request else -1, _as_refusal(error))

    def from_scheduler(self, update: Progress | LoadReport | Outcome) -> None:
        if isinstance(update, Progress):
            if found := self._samples.get(update.id):
                try:
                    self._advance(update, *found)
                except BaseException as error:
                    self._refuse(found[1], error)
        elif isinstance(update, LoadReport):
            for client, request_id in self._awaiting_stats:
                self.to_clients[client].append(self._stats(request_id, update))
            self._awaiting_stats = []
            self._ask_load()
        else:
            for client, reply in self._commands.note(update):
                self.to_clients[client].append(reply)
            if self._commands.weights.status == "failed":  # nobody may ever mend them
                for client in list(self.requests):
                    self.refuse_all(client, self._without_weights())

    def refuse_unopened(self, client: bytes, request_id: int, error: RequestError) -> None:
        self.to_clients[client].append(Refused.of(request_id, error))
        if self._is_logged(client):
            log_ending(new_record(client, request_id), error, self._settings.log_text)

    def refuse_all(self, client: bytes, error: RequestError) -> None:
        for entry in list(self.requests.get(client, {}).values()):
            self._refuse(entry, error)

    def forget(self, client: bytes) -> None:
        """The client is gone: give up all that it had open."""
        for entry in list(self.requests.get(client, {}).values()):
            self._close(entry)
        self.to_clients.pop(client, None)
        self.to_scheduler += self._commands.forget(client)

    # From a frame to the scheduler.

    def _open(self, client: bytes, request: Generate | Consult | FrameHead, frame: bytes) -> None:
        is_consult = request.type == "Consult" if isinstance(request, FrameHead) else isinstance(request, Consult)
        head = FrameHead(request.id) if is_consult or isinstance(request, Consult) else request
        n = head.params.n
        if request.id in self.requests.get(client, ()):
            raise RequestError(f"request {request.id} is still open", field="id")
        if self.draining:
            raise RequestError("it is shutting down, and takes no new requests", "unavailable", field="engine")
        if self._commands.weights.problem and not is_consult:
            raise self._without_weights()
        check_caller(head.caller)
        check_samples(n, self._settings.max_queue)
        caller = bytes([len(client)]) + client + head.caller.encode()
        self._sample_quota.take(caller, n)
        record = new_record(client, request.id, head.caller) if self._is_logged(client) and not is_consult else None
        entry = OpenRequest(client=client, id=request.id, caller=caller, stream=head.stream, n=n, record=record)
        self.requests.setdefault(client, {})[request.id] = entry
        try:
            if isinstance(request, Generate) and is_quick(request):
                return self._submit(entry, self._preparer.at_once(request))
            self._hold_tokens(entry, len(frame))  # a byte stands for a token until the count is known
            if is_consult:
                self._await(entry, self._preparer.consult(frame, caller), self._answer)
            else:
                is_flat = isinstance(request, FrameHead) and request.is_flat
                self._await(entry, self._preparer.aside(frame, caller, is_flat), self._submit)
        except BaseException as error:
            self._refuse(entry, error)

    def _await(self, entry: OpenRequest, work: Coroutine[Any, Any, T], then: Callable[[OpenRequest, T], None]) -> None:
        def done(task: asyncio.Task[T]) -> None:
            if entry.preparing is None:  # it was closed meanwhile
                if not task.cancelled():
                    task.exception()  # asyncio reports an error that nobody has looked at
                return
            entry.preparing = None
            try:
                then(entry, task.result())
            except BaseException as error:
                self._refuse(entry, error)
            self._wake()

        entry.preparing = asyncio.create_task(work)
        entry.preparing.add_done_callback(done)

    def _answer(self, entry: OpenRequest, answer: msgspec.Raw) -> None:
        self.to_clients[entry.client].append(Done(entry.id, answer=answer))
        self._close(entry)

    def _submit(self, entry: OpenRequest, prepared: Prepared) -> None:
        prompt = memoryview(prepared.prompt).cast("i")
        mask = prepared.first_mask
        self._hold_tokens(entry, prepared.weight + entry.n * (len(prompt) + len(mask or b"") // 4))
        if prepared.rules and (grammar := prepared.rules.grammar):
            self._grammar_quota.take(entry.caller, grammar)
            entry.grammar = grammar
        if entry.record:
            entry.record.prompt_tokens = len(prompt)
            if self._settings.log_text and (codec := self._preparer.model.codec).has_tokenizer:
                shown = prompt.tolist() if len(prompt) < MAX_TEXT else [*prompt[:4096], *prompt[-4096:]]
                entry.record.prompt = None if prepared.embedded else codec.decode(shown)
                entry.texts = []
        first = self._next_sample
        self._next_sample += entry.n
        for index, sample_id in enumerate(range(first, self._next_sample)):
            self._samples[sample_id] = Sample(prepared.reading, index), entry
            entry.samples.add(sample_id)
            if prepared.rules:
                self._guides[sample_id] = Guide(prepared.rules)
        is_last = mask is not None and not prepared.rules
        submit = Submit(
            first,
            prepared.prompt,
            prepared.params,
            client=entry.caller,
            mask=mask,
            mask_is_last=is_last,
            embedded=prepared.embedded,
        )
        self.to_scheduler.append(submit)

    def _hold_tokens(self, entry: OpenRequest, tokens: int) -> None:
        if tokens > entry.tokens:
            self._token_quota.check(entry.caller, tokens - entry.tokens)
        self._token_quota.add(entry.caller, tokens - entry.tokens)
        entry.tokens = tokens

    # From the scheduler to the client.

    def _advance(self, update: Progress, sample: Sample, entry: OpenRequest) -> None:
        if update.failure:
            raise error_from_engine(update.failure, "failed")
        if not sample.generated and update.token_bytes:
            waited = time.monotonic() - entry.arrived
            self._first_tokens += 1
            self._first_token_seconds += waited
            if entry.record and entry.record.first_token_seconds is None:
                entry.record.first_token_seconds = waited
        gathers = (update.top_logprobs or update.prompt_top_logprobs) and not entry.stream
        gathered = sample.unsent_top_logprobs if gathers else 0
        sample.add(update, self._commands.weights.version)
        if gathers:
            self._hold_tokens(entry, entry.tokens + LOGPROB_WEIGHT * (sample.unsent_top_logprobs - gathered))
        if sample.finished:
            return self._finish(update.id, cancel=not update.finish_reason)
        if guide := self._guides.get(update.id):
            guide.advance(*update.tokens)
            if guide.unmatched:
                self._grammar_quota.follow(entry.caller, update.id, guide)
                self._mask_maker.ask(update.id, guide, entry.caller)
            else:
                self._allow(update.id, guide, None)
        if entry.stream:
            self._send(entry, sample.take_delta())

    def _allow(self, sample_id: int, guide: Guide, of_matcher: Mask | None) -> None:
        self.to_scheduler.append(Allow(sample_id, guide.mask(of_matcher).tobytes(), last=guide.is_settled))
        if guide.is_settled:
            del self._guides[sample_id]

    def _masks_made(self, masks: Masks) -> None:
        for sample_id, mask in masks.items():
            if found := self._samples.get(sample_id):  # or it has ended meanwhile
                try:
                    if isinstance(mask, BaseException):
                        raise mask
                    self._allow(sample_id, self._guides[sample_id], mask)
                except BaseException as error:
                    self._refuse(found[1], error)
        self._wake()

    def _send(self, entry: OpenRequest, delta: Delta) -> None:
        entry.note(delta)
        self.to_clients[entry.client].append(delta)

    # Endings.

    def _abort(self, entry: OpenRequest) -> None:
        if entry.preparing:
            for index in range(entry.n):
                self._send(entry, Delta(entry.id, index, finish_reason="abort"))
            return self._close(entry)
        try:
            for sample_id in sorted(entry.samples):
                self._samples[sample_id][0].finish("abort")
                self._finish(sample_id, cancel=True)
        except BaseException as error:
            self._refuse(entry, error)

    def _finish(self, sample_id: int, cancel: bool) -> None:
        sample, entry = self._samples[sample_id]
        if not entry.stream and (gathered := sample.unsent_top_logprobs):
            self._hold_tokens(entry, entry.tokens - LOGPROB_WEIGHT * gathered)
        self._send(entry, sample.take_delta())
        entry.samples.remove(sample_id)
        self._drop(sample_id, cancel)
        if not entry.samples:
            self._close(entry)

    def _drop(self, sample_id: int, cancel: bool) -> None:
        _, entry = self._samples.pop(sample_id)
        self._grammar_quota.drop_sample(entry.caller, sample_id)
        self._guides.pop(sample_id, None)
        if cancel:
            self.to_scheduler.append(Cancel(sample_id))

    def _refuse(self, entry: OpenRequest, cause: BaseException) -> None:
        error = _as_refusal(cause)
        self.to_clients[entry.client].append(Refused.of(entry.id, error))
        self._close(entry, error)

    def _close(self, entry: OpenRequest, error: RequestError | None = None) -> None:
        """The one way that a request gives back what it holds."""
        if entry.preparing:
            entry.preparing.cancel()
            entry.preparing = None
        for sample_id in entry.samples:
            self._drop(sample_id, cancel=True)
        self._sample_quota.add(entry.caller, -entry.n)
        self._hold_tokens(entry, 0)
        if entry.grammar:
            self._grammar_quota.give_back(entry.caller, entry.grammar)
        del self.requests[entry.client][entry.id]
        if not self.requests[entry.client]:
            del self.requests[entry.client]
        entry.log(error, self._settings.log_text)

    def _without_weights(self) -> RequestError:
        return RequestError(self._commands.weights.problem, "unavailable", field="weights")

    def _is_logged(self, client: bytes) -> bool:
        """An engine with no address of its own serves one program, which has the outputs."""
        return client != self._relay and self._settings.private_dir not in self._settings.endpoint

    def _ask_load(self) -> None:
        if self._asking_stats and not self._awaiting_stats:
            self._awaiting_stats, self._asking_stats = self._asking_stats, []
            self.to_scheduler.append(AskLoad())

    def _stats(self, request_id: int, report: LoadReport) -> Stats:
        return Stats(
            id=request_id,
            model=self._settings.model,
            vocab_size=self._settings.vocab_size,
            max_model_len=self.ready.max_model_len,
            tp=self._settings.layout.tp,
            ep=self._settings.layout.ep,
            device=self._settings.device,
            dtype=self._settings.dtype,
            processes=self.ready.processes,
            replicas=report.replicas,
            steps=report.steps,
            restarts=report.restarts,
            stalled_seconds=report.stalled_seconds,
            first_tokens=self._first_tokens,
            first_token_seconds=self._first_token_seconds,
            draining=self.draining,
            paused=report.paused,
            asleep=report.asleep,
            weight_version=self._commands.weights.version,
            weights=self._commands.weights.status,
            **{name: sum(getattr(replica, name) for replica in report.replicas) for name in Load.__struct_fields__},
        )
