"""Open requests, between clients' frames and the scheduler's messages. It holds no socket."""

import asyncio
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from latentserve.errors import RequestError
from latentserve.params import SamplingParams
from latentserve.protocol import Abort, Delta, Done, Generate, GetStats, GetTokenBytes, Load, Refused, Reply, Stats
from latentserve.runtime.lifeline import Ready
from latentserve.runtime.messages import Allow, AskLoad, Cancel, Command, LoadReport, Outcome, Progress, Submit
from latentserve.runtime.settings import Settings

from .commands import Commands, error_from_engine
from .grammars import Grammar, Grammars, has_grammar
from .masks import Guide, MaskMaker, Masks
from .quota import Quota
from .sample import Sample
from .text import TextCodec
from .validation import check_params, check_token_list, check_volume, prompt_ids, read_request, resolved_params

MAX_QUEUED_TOKENS = 1 << 27
LONG_TEXT_BYTES = 8192  # a few milliseconds of encoding; more is done beside the loop
ENCODING_THREADS = 4
THREADS_PER_CLIENT = 2
Prepared = tuple[list[int], Grammar | None]  # a request's prompt and grammar


@dataclass(eq=False, slots=True)
class _Open:
    """A request, until its last reply. It holds `n` samples and `tokens` of the quotas."""

    client: bytes
    id: int
    stream: bool
    n: int
    tokens: int = 0
    arrived: float = field(default_factory=time.monotonic)
    samples: set[int] = field(default_factory=set)  # those that have not finished
    encoding: asyncio.Task[Prepared] | None = None


class Frontend:
    """Calls leave their messages in `to_clients` and `to_scheduler`, for the caller to send.

    `wake` is called when work beside the loop (a long text, a grammar, masks) has left messages there too.
    """

    def __init__(
        self, settings: Settings, codec: TextCodec, grammars: Grammars, ready: Ready, wake: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._codec = codec
        self._grammars = grammars
        self._wake = wake
        self.ready = ready
        self.draining = False
        self.to_clients: defaultdict[bytes, list[Reply]] = defaultdict(list)
        self.to_scheduler: list[Submit | Allow | Cancel | AskLoad | Command] = []
        self.requests: dict[bytes, dict[int, _Open]] = {}  # by client and its id; none is empty
        self._sample_ids = itertools.count()  # the scheduler never sees a client's id
        self._samples: dict[int, tuple[Sample, _Open]] = {}
        self._guides: dict[int, Guide] = {}  # of the samples that have a grammar
        self._mask_maker = MaskMaker(self._allow)
        self._sample_quota = Quota(settings.max_queue, "samples (--max-queue)")
        self._token_quota = Quota(MAX_QUEUED_TOKENS, "prompt tokens")
        self._threads = ThreadPoolExecutor(ENCODING_THREADS)
        self._thread_shares: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()
        self._first_tokens = 0
        self._first_token_seconds = 0.0
        self._asking_stats: deque[tuple[bytes, int]] = deque()
        self._commands = Commands(settings)

    def waiting_clients(self) -> set[bytes]:
        return {*self.requests, *(ask[0] for ask in self._asking_stats), *self._commands.waiting_clients()}

    def from_client(self, client: bytes, frame: bytes) -> None:
        request = read_request(frame)
        try:
            match request:
                case Generate():
                    self._open(client, request, len(frame))
                case Abort():
                    if entry := self.requests.get(client, {}).get(request.id):
                        self._abort(entry)
                case GetStats():
                    self._asking_stats.append((client, request.id))
                    self.to_scheduler.append(AskLoad())
                case GetTokenBytes():
                    check_token_list(request.token_ids, self._settings.vocab_size)
                    spelled = list(map(self._codec.token_bytes, request.token_ids))
                    self.to_clients[client].append(Done(request.id, token_bytes=spelled))
                case Refused():
                    self.to_clients[client].append(request)
                case _:
                    self.to_scheduler += self._commands.open(client, request)
        except RequestError as error:
            self.to_clients[client].append(Refused.of(request.id, error))

    def from_scheduler(self, update: Progress | LoadReport | Outcome) -> None:
        if isinstance(update, Progress):
            if not (found := self._samples.get(update.id)):
                return
            sample, entry = found
            if update.failure:
                return self._refuse(entry, error_from_engine(update.failure, "failed"))
            if not sample.generated and update.tokens:
                self._first_tokens += 1
                self._first_token_seconds += time.monotonic() - entry.arrived
            sample.add(update)
            if sample.finished:
                return self._finish(update.id, cancel=not update.finish_reason)
            if guide := self._guides.get(update.id):
                self._mask_maker.ask(update.id, guide, *update.tokens)
            if entry.stream:
                self.to_clients[entry.client].append(sample.take_delta())
        elif isinstance(update, LoadReport):
            client, request_id = self._asking_stats.popleft()
            self.to_clients[client].append(self._stats(request_id, update))
        else:
            for client, reply in self._commands.note(update):
                self.to_clients[client].append(reply)

    def refuse_all(self, client: bytes, error: RequestError) -> None:
        for entry in list(self.requests.get(client, {}).values()):
            self._refuse(entry, error)

    def forget(self, client: bytes) -> None:
        """The client is gone: give up all that it had open."""
        for entry in list(self.requests.get(client, {}).values()):
            self._close(entry)
        self.to_clients.pop(client, None)

    def _open(self, client: bytes, request: Generate, size: int) -> None:
        if request.id in self.requests.get(client, ()):
            raise RequestError(f"request {request.id} is still open", field="id")
        if self.draining:
            raise RequestError("it is shutting down, and takes no new requests", "unavailable", field="engine")
        check_params(request.params, self._settings.vocab_size, self._settings.max_queue)
        self._sample_quota.check(client, request.params.n)
        self._sample_quota.add(client, request.params.n)
        entry = _Open(client=client, id=request.id, stream=request.stream, n=request.params.n)
        self.requests.setdefault(client, {})[request.id] = entry
        encode = partial(prompt_ids, request, self._codec, self._settings.vocab_size, self.ready.max_model_len)
        try:
            if not has_grammar(request.params) and (size <= LONG_TEXT_BYTES or isinstance(request.prompt, list)):
                return self._submit(entry, request, encode(), None)
            self._hold_tokens(entry, size)  # a byte stands for a token until the count is known
            entry.encoding = asyncio.create_task(self._prepare_aside(client, encode, request.params))
            entry.encoding.add_done_callback(partial(self._encoded, entry, request))
        except RequestError as error:
            self._refuse(entry, error)

    async def _prepare_aside(self, client: bytes, encode: Callable[[], list[int]], params: SamplingParams) -> Prepared:
        async with self._thread_shares.setdefault(client, asyncio.Semaphore(THREADS_PER_CLIENT)):
            prompt = await asyncio.get_running_loop().run_in_executor(self._threads, encode)
        return prompt, await self._grammars.of(params) if has_grammar(params) else None

    def _encoded(self, entry: _Open, request: Generate, task: asyncio.Task[Prepared]) -> None:
        if entry.encoding is None:  # it was closed meanwhile
            if not task.cancelled():
                task.exception()  # asyncio reports an error that nobody has looked at
            return
        entry.encoding = None
        try:
            self._submit(entry, request, *task.result())
        except RequestError as error:
            self._refuse(entry, error)
        self._wake()

    def _submit(self, entry: _Open, request: Generate, prompt: list[int], grammar: Grammar | None) -> None:
        context = self.ready.max_model_len
        params = resolved_params(request.params, self._codec, self._settings.vocab_size, context, len(prompt))
        check_volume(params, len(prompt))
        self._hold_tokens(entry, params.n * (len(prompt) + (len(grammar.first_mask) // 4 if grammar else 0)))
        for index in range(params.n):
            sample_id = next(self._sample_ids)
            entry.samples.add(sample_id)
            sample = Sample(request.id, index, len(prompt), params, self._codec.new_detokenizer())
            self._samples[sample_id] = sample, entry
            submit = Submit(id=sample_id, prompt=prompt, params=params, index=index, client=entry.client)
            if grammar:
                guide = self._guides[sample_id] = Guide(grammar, params)
                submit.mask = guide.with_min_tokens(grammar.first_mask)
            self.to_scheduler.append(submit)

    def _allow(self, masks: Masks) -> None:
        for sample_id, mask in masks.items():
            if sample_id not in self._samples:  # it has ended meanwhile
                continue
            if isinstance(mask, RequestError):
                self._refuse(self._samples[sample_id][1], mask)
            else:
                self.to_scheduler.append(Allow(sample_id, mask))
        self._wake()

    def _hold_tokens(self, entry: _Open, tokens: int) -> None:
        if tokens > entry.tokens:
            self._token_quota.check(entry.client, tokens - entry.tokens)
        self._token_quota.add(entry.client, tokens - entry.tokens)
        entry.tokens = tokens

    def _abort(self, entry: _Open) -> None:
        if entry.encoding:
            self.to_clients[entry.client] += [Delta(entry.id, index, finish_reason="abort") for index in range(entry.n)]
            return self._close(entry)
        for sample_id in sorted(entry.samples):
            self._samples[sample_id][0].finish("abort")
            self._finish(sample_id, cancel=True)

    def _finish(self, sample_id: int, cancel: bool) -> None:
        sample, entry = self._samples.pop(sample_id)
        self.to_clients[entry.client].append(sample.take_delta())
        entry.samples.remove(sample_id)
        self._guides.pop(sample_id, None)
        if cancel:
            self.to_scheduler.append(Cancel(sample_id))
        if not entry.samples:
            self._close(entry)

    def _refuse(self, entry: _Open, error: RequestError) -> None:
        self.to_clients[entry.client].append(Refused.of(entry.id, error))
        self._close(entry)

    def _close(self, entry: _Open) -> None:
        """The one way that a request gives back what it holds."""
        if entry.encoding:
            entry.encoding.cancel()
            entry.encoding = None
        for sample_id in entry.samples:
            del self._samples[sample_id]
            self._guides.pop(sample_id, None)
            self.to_scheduler.append(Cancel(sample_id))
        self._sample_quota.add(entry.client, -entry.n)
        self._hold_tokens(entry, 0)
        del self.requests[entry.client][entry.id]
        if not self.requests[entry.client]:
            del self.requests[entry.client]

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
            **{name: sum(getattr(replica, name) for replica in report.replicas) for name in Load.__struct_fields__},
        )
