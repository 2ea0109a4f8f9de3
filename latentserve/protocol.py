"""The public wire messages, as MessagePack maps with a `type` key. docs/protocol.md describes them.

A client's DEALER socket sends one request a frame. Each frame from the server is a list of replies.
A client picks its requests' ids, and does not reuse one that is still open.
"""

import re
from typing import Annotated, Any, Literal

import msgspec

from .errors import ContextLengthError, EngineError, ErrorCode, RequestError
from .params import SamplingParams

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5757"
VERSION = 1
MAX_FRAME_BYTES = 64 << 20
HEARTBEAT_MS = 1_000  # ZeroMQ's own thread sends and answers them, however busy Python is
HEARTBEAT_TIMEOUT_MS = 6_000

FinishReason = Literal["stop", "length", "abort"]
FIRST_WEIGHT_VERSION = "0"
WeightVersion = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
WeightStatus = Literal["ready", "updating", "failed", "dropped"]
_Count = Annotated[int, msgspec.Meta(ge=0)]
TopLogprobs = dict[int, float]  # token id: logprob, best first


def check_endpoint(endpoint: object) -> None:
    """ZeroMQ also takes addresses that no other process can reach, and wraps large ports around."""
    found = re.fullmatch(r"ipc://.+|tcp://.+:(?:\*|([0-9]{1,5}))", endpoint) if isinstance(endpoint, str) else None
    if not found or int(found[1] or 0) > 65535:
        raise EngineError(f"{endpoint!r} is not an address like tcp://HOST:PORT or ipc://PATH")


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    id: int


class _Request(Message, kw_only=True):
    version: int = 1  # not VERSION: a request that does not say is of the first


class PromptEmbeds(msgspec.Struct, forbid_unknown_fields=True):
    """What the model's embedding table would give for a prompt."""

    shape: tuple[_Count, _Count]  # tokens, hidden size
    dtype: Literal["float32", "float16", "bfloat16"]
    data: bytes  # row-major, little-endian

    def rows(self, start: int, end: int) -> "PromptEmbeds":
        tokens, width = self.shape
        size = len(self.data) // tokens
        return PromptEmbeds((end - start, width), self.dtype, self.data[start * size : end * size])


class Generate(_Request, forbid_unknown_fields=True):
    """Give `prompt`, `messages` or `prompt_embeds`.

    Answered by `Delta`s until each sample has finished, or a `Refused` comes.
    """

    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    params: SamplingParams = SamplingParams()
    stream: bool = False  # otherwise each sample comes as one Delta
    caller: str = ""  # for a client that serves many: each caller gets a client's share of the engine
    body: dict[str, Any] | None = None  # further fields of a chat, as over HTTP: tools, response_format...
    answer: dict[str, Any] | None = None  # for a chat that the client has rendered: the form of its thinking and calls
    prompt_embeds: PromptEmbeds | None = None


class Abort(_Request):
    """Ends the open samples of request `id` with reason "abort". Does nothing to a finished request."""


class GetStats(_Request):
    """Answered by `Stats` once the engine is ready."""


class Consult(_Request):
    """For `generate --input`, which has no tokenizer of its own. Answered by `Done` or `Refused`."""

    question: dict[str, Any]


class StartProfile(_Request):
    """Every worker starts a torch profiler trace, for `folder` on its machine. Answered by `Done` or `Refused`."""

    folder: str


class StopProfile(_Request):
    """Answered by `Done` with the traces' paths, or by `Refused`."""


class UpdateWeights(_Request):
    """Load the safetensors in `folder`, on the server's machines. Answered by `Done` or `Refused`, as all below are."""

    folder: str
    partial: bool = False  # tensors that are not there stay as they are
    weight_version: WeightVersion | None = None  # by default, the next number


class BeginUpdate(_Request):
    """Opens an update that comes in buckets. Requests wait until `EndUpdate`. It fails if this client goes away."""

    weight_version: WeightVersion | None = None
    partial: bool = False


class TensorSpec(msgspec.Struct, array_like=True):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[_Count, ...]
    offset: _Count = 0  # in bytes, in a buffer shared by CUDA IPC


class SendWeights(_Request):
    """One bucket of the open update, from one of three sources. A refusal ends the update."""

    tensors: list[TensorSpec] = []
    group: str | None = None  # its rank 0 broadcasts them one by one
    cuda_ipc: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)] | None = None  # a CUipcMemHandle
    folder: str | None = None  # of safetensors, which list their own tensors

    @property
    def is_announcement(self) -> bool:
        """Without a source, `tensors` are still to come, and are only checked."""
        return self.group is None and self.cuda_ipc is None and self.folder is None


class EndUpdate(_Request):
    failure: str | None = None  # why the client gives it up


class JoinGroup(_Request, kw_only=True):
    """The workers become ranks of a trainer's process group, whose TCPStore is at `host` and `port`."""

    name: str
    host: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    first_rank: Annotated[int, msgspec.Meta(ge=1)] = 1
    world_size: Annotated[int, msgspec.Meta(ge=2, le=1 << 16)]
    backend: Literal["nccl", "gloo"]
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 120  # seconds for joining, and for each bucket


class LeaveGroup(_Request):
    name: str


class AbortAll(_Request):
    """`Abort` for the open requests of every client."""


class FlushCache(_Request):
    """Forget all cached KV. Running requests compute theirs again."""


class Pause(_Request):
    """Run no more steps until `Resume`. Requests wait."""


class Resume(_Request):
    pass


class Sleep(_Request):
    """Give back the GPUs' memory until `Wake`. Requests wait."""

    weights: Literal["copy", "drop", "keep"] = "copy"  # to the host; until an update brings new ones; on the GPUs


class Wake(_Request):
    weights: bool = True
    cache: bool = True


class RebalanceExperts(_Request):
    """Move experts between ranks to even out the load that `GetExpertLoad` gives, and start counting anew."""


class GetExpertLoad(_Request):
    pass


class ExpertLoad(msgspec.Struct):
    """Routed tokens since the start, or the last rebalancing or waking. A row is a layer with experts."""

    experts: list[list[int]]
    groups: list[list[int]]  # the `ep` expert groups

    @property
    def imbalance(self) -> float:
        """The busiest group's tokens over the mean, since each layer waits for its own busiest. 1 is even."""
        mean = sum(sum(layer) / len(layer) for layer in self.groups)
        return sum(map(max, self.groups)) / mean if mean else 1.0


class Done(Message):
    files: list[str] = []  # of `StopProfile`, in the order of the ranks
    moved: int = 0  # by `RebalanceExperts`
    load: ExpertLoad | None = None
    answer: Any = None  # to `Consult`


class RoutedExperts(msgspec.Struct):
    """Logical expert ids, for `numpy.asarray`: [tokens, MoE layers, top-k], best first."""

    shape: tuple[int, int, int]
    dtype: Literal["uint8", "int16"]
    data: bytes  # row-major, little-endian

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy as np

        return np.frombuffer(self.data, self.dtype).reshape(self.shape).astype(dtype or self.dtype)

    def __repr__(self) -> str:
        return f"RoutedExperts(shape={self.shape}, dtype={self.dtype!r})"


class Delta(Message):
    """What one sample gained. The prompt's fields come with its first delta."""

    index: int = 0  # which of the n samples
    text: str = ""
    token_ids: list[int] = []
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    queue_seconds: float = 0.0  # in the first delta: the wait for a row
    reasoning_tokens: int = 0  # how many of `token_ids` are thinking, its tags included
    stop_reason: str | int | None = None  # in the last delta: the stop string or stop token, if not the EOS
    # An index among the sample's tokens, and the weights from there on. Not a map: some decoders refuse integer keys.
    weight_versions: list[tuple[int, str]] = []
    routed_experts: RoutedExperts | None = None  # of the token before each new one; at first, from the prompt's start
    tag_ends: list[int] = []  # offsets in the sample's whole text, after each added token of a call's markup
    # Of a request with `messages`: `text`, taken apart.
    reasoning: str = ""
    content: str | None = None
    tool_calls: list[dict[str, Any]] = []  # `index` and `arguments`; `id` and `name` where a call begins
    tool_calls_whole: bool = False  # in the last delta: it has calls, and the last was not cut short


class Refused(Message):
    """Ends a request with all its samples. `id` is -1 where the frame was too broken to hold one."""

    reason: str
    code: ErrorCode = "invalid"
    field: str | None = None  # the field or limit at fault, with which `reason` starts
    exceeds_context: bool = False  # not a code: clients of version 1 take no others

    @classmethod
    def of(cls, request_id: int, error: RequestError) -> "Refused":
        exceeds_context = isinstance(error, ContextLengthError)
        return cls(request_id, str(error), code=error.code, field=error.field, exceeds_context=exceeds_context)

    def as_error(self) -> RequestError:
        reason = self.reason.removeprefix(f"{self.field}: ") if self.field else self.reason
        return (ContextLengthError if self.exceeds_context else RequestError)(reason, self.code, field=self.field)


class Failed(Message):
    """The engine is going down, and every open request with it. `id` is -1."""

    reason: str


class ProcessInfo(msgspec.Struct):
    role: Literal["tokenizer", "scheduler", "worker", "http"]
    rank: int
    pid: int


class Load(msgspec.Struct):
    """One replica's counters, or their sums."""

    running: int = 0
    waiting: int = 0
    kv_tokens: int = 0
    kv_tokens_in_use: int = 0  # held by running requests, in whole pages
    kv_tokens_cached: int = 0  # kept for later requests, and free to evict
    prompt_tokens: int = 0  # from here on: totals since the start
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    decode_steps: int = 0  # a step counts once for each request that it decodes
    decoded_tokens: int = 0  # the generated tokens that came from those steps

    @property
    def mean_accepted_length(self) -> float:
        """Tokens that a request gains in a decode step: its accepted drafts and one. 0 before the first."""
        return self.decoded_tokens / max(self.decode_steps, 1)


class Stats(Load, tag=True, kw_only=True):
    id: int
    model: str
    vocab_size: int
    max_model_len: int
    tp: int
    ep: int
    device: str
    dtype: str
    processes: list[ProcessInfo]
    replicas: list[Load]
    steps: int = 0  # completed
    restarts: int = 0  # of the workers
    stalled_seconds: float = 0.0  # how long the oldest step in flight, or a restart, has taken so far
    first_tokens: int = 0  # samples that have got theirs, and
    first_token_seconds: float = 0.0  # the sum of their waits since their requests arrived
    draining: bool = False  # it is shutting down, and refuses new requests
    paused: bool = False
    asleep: bool = False
    weight_version: str = FIRST_WEIGHT_VERSION  # of the last update that was completed
    weights: WeightStatus = "ready"  # otherwise no step runs

    @property
    def is_stepping(self) -> bool:
        """Whether a monitor may ask for the experts' load, which is a collective that waits behind every step."""
        return not self.paused and not self.asleep and self.weights == "ready" and self.stalled_seconds < 1


_Updating = UpdateWeights | BeginUpdate | SendWeights | EndUpdate | JoinGroup | LeaveGroup
Admin = StartProfile | StopProfile | _Updating | FlushCache | Pause | Resume | Sleep | Wake | RebalanceExperts
WorkerCommand = Admin | GetExpertLoad  # a public socket takes the first kind only with --allow-admin
Request = Generate | Abort | AbortAll | GetStats | Consult | WorkerCommand
Reply = Delta | Refused | Failed | Stats | Done


class Output(msgspec.Struct, kw_only=True):
    """A finished sample. A request's result is its first sample, and `samples` lists all n."""

    text: str
    token_ids: list[int]  # a stop token is here, but not in the text
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    prompt_tokens: int
    cached_tokens: int
    prompt_logprobs: list[float] | None  # one for each prompt token after the first
    prompt_top_logprobs: list[TopLogprobs] | None
    queue_seconds: float = 0.0
    reasoning_tokens: int = 0
    stop_reason: str | int | None = None
    weight_versions: dict[int, str] = {}  # {0: "7", 40: "8"}: version 8 made the tokens from index 40 on
    routed_experts: RoutedExperts | None = None  # of the prompt and the generated tokens, but for the last token
    reasoning: str = ""  # this and the next three are a chat's `text`, taken apart
    content: str | None = None
    tool_calls: list[dict[str, Any]] = []  # each has `index`, `id`, `name` and `arguments`, which is JSON text
    tool_calls_whole: bool = False
    samples: list["Output"] = []
